//! The keys and tokens of a test cluster.

use std::{fs::File, io::Read, path::PathBuf};

use anyhow::Result;
use base64::{Engine, prelude::*};
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use serde_json::json;

use crate::scratch::Scratch;

/// Files in a cluster's scratch folder.
pub struct Credentials {
    pub ca: PathBuf,
    pub certificate: PathBuf,
    /// Serves TLS, and signs service account tokens.
    pub key: PathBuf,
    pub tokens: PathBuf,
    pub admin_token: String,
    /// For `system:kube-scheduler`, which unlike the administrator is subject to RBAC and flow control.
    pub scheduler_token: String,
    ca_pem: String,
}

impl Credentials {
    /// `names` are the addresses and host names that the API server answers to.
    pub fn generate(scratch: &Scratch, names: &[&str]) -> Result<Self> {
        let mut authority = CertificateParams::default();
        authority.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        authority.distinguished_name.push(DnType::CommonName, "test cluster");
        let authority = CertifiedIssuer::self_signed(authority, KeyPair::generate()?)?;

        let key = KeyPair::generate()?;
        let names: Vec<_> = names.iter().map(ToString::to_string).collect();
        let certificate = CertificateParams::new(names)?.signed_by(&key, &authority)?;

        let (admin_token, scheduler_token) = (random_token()?, random_token()?);
        let tokens = format!(
            "{admin_token},admin,admin,system:masters\n\
             {scheduler_token},system:kube-scheduler,scheduler\n"
        );
        Ok(Self {
            ca: scratch.write("ca.crt", authority.pem())?,
            certificate: scratch.write("api-server.crt", certificate.pem())?,
            key: scratch.write("api-server.key", key.serialize_pem())?,
            tokens: scratch.write("tokens.csv", tokens)?,
            admin_token,
            scheduler_token,
            ca_pem: authority.pem(),
        })
    }

    /// The flags that make kube-apiserver use these files, and authorize by RBAC.
    pub fn api_server_flags(&self) -> Vec<String> {
        let (certificate, key) = (self.certificate.display(), self.key.display());
        vec![
            format!("--tls-cert-file={certificate}"),
            format!("--tls-private-key-file={key}"),
            format!("--service-account-key-file={certificate}"),
            format!("--service-account-signing-key-file={key}"),
            "--service-account-issuer=https://kubernetes.default.svc".to_owned(),
            format!("--token-auth-file={}", self.tokens.display()),
            "--authorization-mode=RBAC".to_owned(),
        ]
    }

    /// The text of a kubeconfig.
    pub fn kubeconfig(&self, server: &str, token: &str) -> String {
        let ca = BASE64_STANDARD.encode(&self.ca_pem);
        let cluster = json!({"server": server, "certificate-authority-data": ca});
        let kubeconfig = json!({
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": "test", "user": {"token": token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "current-context": "test",
        });
        format!("{kubeconfig:#}")
    }
}

fn random_token() -> Result<String> {
    let mut secret = [0; 24];
    File::open("/dev/urandom")?.read_exact(&mut secret)?;
    Ok(BASE64_URL_SAFE.encode(secret))
}
