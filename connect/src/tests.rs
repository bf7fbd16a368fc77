use std::net::TcpListener;

use axum::http::HeaderMap;
use axum_server::tls_rustls::RustlsConfig;
use rcgen::{BasicConstraints, CertificateParams, IsCa, KeyPair, date_time_ymd};

use super::*;

struct Authority {
    certificate: Vec<u8>,
    key: Vec<u8>,
}

fn authority(name: &str, last_year: i32) -> Authority {
    let mut params = CertificateParams::new([name.to_owned()]).unwrap();
    params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    params.not_after = date_time_ymd(last_year, 1, 1);
    let key = KeyPair::generate().unwrap();
    let certificate = params.self_signed(&key).unwrap().der().to_vec();
    Authority { certificate, key: key.serialize_der() }
}

/// The credentials that the server saw, or the error.
async fn call(presented: &Authority, trusted: &[&Authority]) -> String {
    let tls = RustlsConfig::from_der(vec![presented.certificate.clone()], presented.key.clone());
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    listener.set_nonblocking(true).unwrap();
    let url = format!("https://{}", listener.local_addr().unwrap());
    let echo = async |headers: HeaderMap| headers["authorization"].to_str().unwrap().to_owned();
    let server = axum_server::from_tcp_rustls(listener, tls.await.unwrap()).unwrap();
    tokio::spawn(server.serve(axum::Router::new().fallback(echo).into_make_service()));

    let mut config = Config::new(url.parse().unwrap());
    config.proxy_url = None;
    config.root_cert = Some(trusted.iter().map(|one| one.certificate.clone()).collect());
    config.auth_info.token = Some("secret".into());
    let client = client(config).unwrap();
    let reply = client.request_text(http::Request::get("/").body(Vec::new()).unwrap());
    let reply = tokio::time::timeout(std::time::Duration::from_secs(30), reply).await.unwrap();
    reply.unwrap_or_else(|error| format!("{error:?}"))
}

#[tokio::test]
async fn a_server_may_present_the_very_authority_that_is_trusted() {
    let own = authority("127.0.0.1", 3000);
    assert_eq!(call(&own, &[&own]).await, "Bearer secret");
}

#[tokio::test]
async fn an_authority_that_is_untrusted_misnamed_or_expired_is_refused() {
    let [own, stranger] = [(); 2].map(|()| authority("127.0.0.1", 3000));
    let (misnamed, expired) = (authority("elsewhere", 3000), authority("127.0.0.1", 2000));
    for (presented, cause) in
        [(&stranger, "CaUsedAsEndEntity"), (&misnamed, "CaUsedAsEndEntity"), (&expired, "Expired")]
    {
        let error = call(presented, &[&own, &misnamed, &expired]).await;
        assert!(error.contains(cause), "{error}");
    }
}
