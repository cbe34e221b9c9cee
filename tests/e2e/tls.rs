//! TLS on both sides, HTTP/2, and client certificates.

use std::convert::Infallible;
use std::sync::{Arc, Mutex};

use http_body_util::Full;
use hyper_util::rt::{TokioExecutor, TokioIo};
use rustls::ServerConfig;
use rustls::server::WebPkiClientVerifier;
use serde_json::json;

use crate::support::{Authority, Project, Upstream, client, provider};

#[tokio::test]
async fn a_certificate_identifies_its_agent_over_http1_and_http2() {
    let (authority, upstream) = (Authority::new(), Upstream::always_ok().await);
    let project = Project::new(&format!(
        "tls: {{cert: gate.pem, key: gate.key, client_ca: ca.pem}}
agents:
  dns: {{auth: {{certificate: Guide.Internal}}, starts_tasks: true}}
  spiffe: {{auth: {{certificate: 'spiffe://shop/guide'}}, starts_tasks: true}}
  user: {{auth: {{token: user-token}}, starts_tasks: true}}
  public: {{auth: anonymous, starts_tasks: true}}
  service: {{url: '{}', protocol: jsonrpc, capabilities: {{look: {{}}}}}}
grants: {{from: '*', allow: service/look}}",
        upstream.url
    ));
    project.write("ca.pem", &authority.0.pem());
    authority.issue("127.0.0.1").save(&project, "gate");
    let gateway = project.serve().await;
    let look = |leaf, http2| {
        gateway
            .post("service")
            .rpc("look", json!({}))
            .with_client(&client(authority.client(leaf), http2))
    };

    assert!(look(Some(Authority::new().issue("guide.internal")), false).try_open().await.is_err());
    assert_eq!(look(Some(authority.issue("spiffe://shop/Guide")), false).send().await.status, 401);
    assert_eq!(
        look(Some(authority.issue("guide.internal")), false).by("user").send().await.status,
        401
    );
    assert_eq!(upstream.count(), 0);
    for http2 in [false, true] {
        let calls = [
            (look(Some(authority.issue("guide.internal")), http2), "dns"),
            (look(Some(authority.issue("spiffe://shop/guide")), http2), "spiffe"),
            (look(None, http2).by("user"), "user"),
        ];
        for (call, caller) in calls {
            assert_eq!(call.send().await.json["result"]["ok"], true);
            assert_eq!(gateway.last_record().await["caller"], caller);
        }
    }

    let kept_open = look(Some(authority.issue("guide.internal")), true);
    assert_eq!(kept_open.clone().send().await.code(), "ok");
    let renewed = Authority::new();
    gateway.project.write("ca.pem", &renewed.0.pem());
    gateway.wait_for_log("INFO reloaded", 1).await;
    assert_eq!((kept_open.send().await.status, upstream.count()), (401, 7));
    renewed.issue("127.0.0.1").save(&gateway.project, "gate");
    gateway.wait_for_log("INFO reloaded", 2).await;
    let trusting_the_new = client(renewed.client(None), false);
    assert_eq!(
        gateway
            .post("service")
            .rpc("look", json!({}))
            .with_client(&trusting_the_new)
            .send()
            .await
            .code(),
        "ok"
    );
}

#[tokio::test]
async fn an_upstream_is_verified_and_shown_the_gateways_certificate() {
    let authority = Authority::new();
    let (chain, key) = authority.issue("127.0.0.1").der();
    let verifier =
        WebPkiClientVerifier::builder_with_provider(authority.roots().into(), provider())
            .build()
            .unwrap();
    let mut tls = ServerConfig::builder_with_provider(provider())
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_client_cert_verifier(verifier)
        .with_single_cert(chain, key)
        .unwrap();
    tls.alpn_protocols = vec![b"h2".to_vec()];
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let (address, versions) = (listener.local_addr().unwrap(), Arc::new(Mutex::new(Vec::new())));
    let (acceptor, seen) = (tokio_rustls::TlsAcceptor::from(Arc::new(tls)), Arc::clone(&versions));
    tokio::spawn(async move {
        while let Ok((stream, _)) = listener.accept().await {
            let Ok(stream) = acceptor.accept(stream).await else { continue };
            let seen = Arc::clone(&seen);
            let service = hyper::service::service_fn(move |request: http::Request<_>| {
                seen.lock().unwrap().push(request.version());
                async {
                    Ok::<_, Infallible>(http::Response::new(Full::new(&b"{\"result\": 1}"[..])))
                }
            });
            tokio::spawn(
                hyper::server::conn::http2::Builder::new(TokioExecutor::new())
                    .serve_connection(TokioIo::new(stream), service),
            );
        }
    });
    let project = Project::new(&format!(
        "agents:
  user: {{auth: {{token: user-token}}, starts_tasks: true}}
  unverified: &service {{url: 'https://{address}', protocol: jsonrpc, capabilities: {{look: {{}}}}}}
  verified: {{<<: *service, tls: {{ca: ca.pem, cert: own.pem, key: own.key}}}}
grants: {{from: user, allow: '*'}}"
    ));
    project.write("ca.pem", &authority.0.pem());
    authority.issue("gate.internal").save(&project, "own");
    let gateway = project.serve().await;
    // Plain HTTP/2, from a caller that knows the gateway speaks it.
    let look = |agent| {
        gateway
            .post(agent)
            .by("user")
            .rpc("look", json!({}))
            .with_client(&client(None, true))
            .send()
    };

    assert_eq!(look("unverified").await.code(), "NETWORK_ERROR");
    assert_eq!(gateway.last_record().await["outcome"], "not_dispatched");
    assert_eq!(look("verified").await.json["result"], 1);
    assert_eq!(*versions.lock().unwrap(), [http::Version::HTTP_2]);
}
