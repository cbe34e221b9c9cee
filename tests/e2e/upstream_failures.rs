//! What the caller is told, and what the log says, when the upstream does not answer properly.

use serde_json::{Value, json};

use crate::support::{Gateway, Reply, ReservedPort, Upstream, json_reply};

async fn service(url: &str, timeout: &str) -> Gateway {
    Gateway::start(&format!(
        "limits: {{reply_size: 1kB, stream_idle: {timeout}}}
agents:
  user: {{auth: {{token: user-token}}, starts_tasks: true}}
  service:
    url: {url}
    protocol: jsonrpc
    timeout: {timeout}
    capabilities: {{look: {{effect: read}}, pay: {{}}}}
grants: {{from: user, allow: 'service/*'}}"
    ))
    .await
}

/// The code, whether a retry is invited, and the outcome in the log.
async fn ending(gateway: &Gateway, reply: Reply) -> Value {
    json!([
        reply.code(),
        reply.json["error"]["data"]["retryable"],
        gateway.last_record().await["outcome"]
    ])
}

#[tokio::test]
async fn a_write_of_unknown_outcome_is_never_retryable() {
    let (silent, nobody) = (Upstream::holding().await, ReservedPort::new());
    let cases = [
        (silent.url.clone(), "100ms", "look", json!(["TIMEOUT", true, "unknown"])),
        (silent.url.clone(), "100ms", "pay", json!(["TIMEOUT", false, "unknown"])),
        (
            format!("http://{}", nobody.address()),
            "1m",
            "pay",
            json!(["NETWORK_ERROR", true, "not_dispatched"]),
        ),
    ];
    for (url, timeout, method, expected) in cases {
        let gateway = service(&url, timeout).await;
        let reply = gateway.post("service").by("user").rpc(method, json!({})).send().await;
        assert_eq!(ending(&gateway, reply).await, expected);
    }
}

#[tokio::test]
async fn each_kind_of_reply_has_its_outcome() {
    use axum::response::IntoResponse;
    let upstream = Upstream::holding().await;
    let gateway = service(&upstream.url, "1m").await;
    let cases = [
        (json_reply(json!({"result": {"success": true}})), json!(["ok", null, "succeeded"])),
        (json_reply(json!({"result": {"success": false}})), json!(["ok", null, "failed"])),
        (json_reply(json!({"error": {"code": -1}})), json!(["ok", null, "failed"])),
        (http::StatusCode::GATEWAY_TIMEOUT.into_response(), json!(["ok", null, "unknown"])),
        (http::StatusCode::OK.into_response(), json!(["ok", null, "unknown"])),
        ("<html>".into_response(), json!(["NETWORK_ERROR", false, "unknown"])),
        (json_reply(json!({"result": "x".repeat(1000)})), json!(["TOO_LARGE", false, "unknown"])),
    ];
    for (response, expected) in cases {
        // The bare form, without `jsonrpc` or `id`.
        let asked =
            gateway.post("service").by("user").json(json!({"method": "pay", "params": {}})).start();
        upstream.next().await.respond(response);
        assert_eq!(ending(&gateway, asked.await.unwrap()).await, expected);
    }
}

#[tokio::test]
async fn a_stream_that_goes_wrong_ends_with_an_error_event() {
    let upstream = Upstream::holding().await;
    let gateway = service(&upstream.url, "1m").await;
    let faults = [
        (format!("data: {}", "x".repeat(2000)), "TOO_LARGE"),
        ("data: {\n\n".to_owned(), "NETWORK_ERROR"),
    ];
    for (fault, code) in faults {
        let opening = tokio::spawn(gateway.post("service").by("user").rpc("pay", json!({})).open());
        let feed = upstream.next().await.stream();
        let mut stream = opening.await.unwrap();
        feed.raw(fault);
        let last = stream.event().await.unwrap();
        assert_eq!((&last["id"], &last["error"]["data"]["code"]), (&json!(7), &json!(code)));
        assert_eq!(stream.event().await, None);
        assert_eq!(gateway.last_record().await["outcome"], "unknown");
        feed.wait_for_disconnect().await;
    }
}
