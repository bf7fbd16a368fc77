//! A client that trusts the same API servers as kubectl.
//!
//! `openssl req -x509` makes a certificate that is its own authority. Go lets a server present it
//! if the client trusts that very certificate; rustls by itself does not.

#[cfg(test)]
mod tests;
mod verifier;

use std::sync::Arc;

use anyhow::Result;
use hyper_rustls::{FixedServerNameResolver, HttpsConnectorBuilder};
use hyper_util::client::legacy::{self, connect::HttpConnector};
use hyper_util::rt::{TokioExecutor, TokioTimer};
use kube::client::ConfigExt;
use kube::{Client, Config};
use rustls::pki_types::ServerName;
use tower::{BoxError, ServiceBuilder};

use verifier::Verifier;

/// kube's own client, unless one of the trusted authorities is also the server's certificate.
pub fn client(config: Config) -> Result<Client> {
    let special = server_name(&config)
        .filter(|_| config.proxy_url.is_none())
        .and_then(|name| Some((Verifier::if_needed(config.root_cert.as_deref()?, &name)?, name)));
    let Some((verifier, name)) = special else { return Ok(config.try_into()?) };

    let mut tls = config.rustls_client_config()?;
    tls.dangerous().set_certificate_verifier(Arc::new(verifier));
    let mut tcp = HttpConnector::new();
    tcp.enforce_http(false);
    tcp.set_connect_timeout(config.connect_timeout);
    let connector = HttpsConnectorBuilder::new()
        .with_tls_config(tls)
        .https_or_http()
        .with_server_name_resolver(FixedServerNameResolver::new(name))
        .enable_http1()
        .wrap_connector(tcp);
    let service = ServiceBuilder::new()
        .layer(config.base_uri_layer())
        .option_layer(config.auth_layer()?)
        .layer(config.extra_headers_layer()?)
        .map_err(BoxError::from)
        .service(
            legacy::Builder::new(TokioExecutor::new())
                .pool_timer(TokioTimer::new())
                .build(connector),
        );
    Ok(Client::new(service, config.default_namespace))
}

fn server_name(config: &Config) -> Option<ServerName<'static>> {
    let host = config.tls_server_name.as_deref().or(config.cluster_url.host())?;
    host.trim_matches(['[', ']']).to_owned().try_into().ok()
}
