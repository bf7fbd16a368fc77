//! The usual checks of a server's certificate, with one more way to pass them.

use std::sync::Arc;

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{WebPkiServerVerifier, verify_server_name};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::{CertificateError, DigitallySignedStruct, Error, RootCertStore, SignatureScheme};

#[derive(Debug)]
pub struct Verifier {
    usual: Arc<WebPkiServerVerifier>,
    trusted: Vec<CertificateDer<'static>>,
}

impl Verifier {
    /// `None` unless the server could present one of the `trusted` authorities as its certificate.
    pub fn if_needed(trusted: &[Vec<u8>], server: &ServerName) -> Option<Self> {
        let trusted: Vec<CertificateDer> = trusted.iter().cloned().map(Into::into).collect();
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(trusted.iter().cloned());
        #[expect(deprecated, reason = "ring has no post-quantum algorithms, but kube uses it too")]
        let provider = rustls::crypto::ring::default_provider().into();
        let usual =
            WebPkiServerVerifier::builder_with_provider(roots.into(), provider).build().ok()?;
        let verifier = Self { usual, trusted };
        let serves = |own| verifier.is_serving_authority(own, server, UnixTime::now());
        verifier.trusted.iter().any(serves).then_some(verifier)
    }

    fn is_serving_authority(
        &self,
        own: &CertificateDer,
        server: &ServerName,
        now: UnixTime,
    ) -> bool {
        // The dates are checked before this error can arise, and the name would be checked after.
        let is_authority = matches!(
            self.usual.verify_server_cert(own, &[], server, &[], now),
            Err(Error::InvalidCertificate(CertificateError::Other(cause)))
                if cause.0.downcast_ref() == Some(&webpki::Error::CaUsedAsEndEntity)
        );
        let named =
            ParsedCertificate::try_from(own).and_then(|own| verify_server_name(&own, server));
        is_authority && named.is_ok() && self.trusted.contains(own)
    }
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        own: &CertificateDer,
        chain: &[CertificateDer],
        server: &ServerName,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        if self.is_serving_authority(own, server, now) {
            return Ok(ServerCertVerified::assertion());
        }
        self.usual.verify_server_cert(own, chain, server, ocsp, now)
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        own: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.usual.verify_tls12_signature(message, own, signature)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        own: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.usual.verify_tls13_signature(message, own, signature)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.usual.supported_verify_schemes()
    }
}
