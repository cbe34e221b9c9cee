//! A quiet caller gets through beside one that takes all that it can.

use axum::response::IntoResponse;
use serde_json::json;
use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;

use crate::support::{Gateway, Upstream, eventually};

async fn gateway(limits: &str, other: &Upstream) -> (Gateway, Upstream) {
    let healthy = Upstream::always_ok().await;
    let gateway = Gateway::start(&format!(
        "limits: {{request_timeout: 10m, {limits}}}
admin: {{listen: '127.0.0.1:0'}}
agents:
  quiet: {{auth: {{token: quiet-token}}, starts_tasks: true}}
  greedy: {{auth: {{token: greedy-token}}, starts_tasks: true}}
  stranger: {{auth: {{token: stranger-token}}}}
  healthy: {{url: '{}', protocol: jsonrpc, capabilities: {{look: {{effect: read}}}}}}
  other: {{url: '{}', protocol: jsonrpc, timeout: 10m, capabilities: {{look: {{effect: read}}}}}}
grants: {{from: [quiet, greedy], allow: '*/look'}}",
        healthy.url, other.url
    ))
    .await;
    (gateway, healthy)
}

async fn expect_served(gateway: &Gateway, caller: &str) {
    for _ in 0..20 {
        let reply =
            gateway.post("healthy").by(caller).rpc("look", json!({"text": "x".repeat(999)}));
        assert_eq!(reply.send().await.code(), "ok");
    }
}

/// Sends the head of a request of `length` bytes and `body`, and reads nothing.
async fn send_raw(
    gateway: &Gateway,
    caller: &str,
    agent: &str,
    length: usize,
    body: &str,
) -> TcpStream {
    let mut stream = gateway.connect().await;
    let request = format!(
        "POST /{agent} HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {caller}-token\r\n\
         Content-Type: application/json\r\nContent-Length: {length}\r\n\r\n{body}"
    );
    stream.write_all(request.as_bytes()).await.unwrap();
    stream
}

async fn wait_for_use(gateway: &Gateway, kind: &str, limit: &str, at_least: f64) -> f64 {
    let series = format!(r#"limit_used{{agent="",kind="{kind}",limit="{limit}",rule=""}}"#);
    eventually(kind, async || gateway.metric(&series).await.filter(|used| *used >= at_least)).await
}

const LOOK: &str = r#"{"jsonrpc": "2.0", "id": 1, "method": "look"}"#;

#[tokio::test]
async fn connections_without_a_credential_are_closed_first() {
    let (gateway, _healthy) = gateway("connections: 16", &Upstream::holding().await).await;
    let mut idle = Vec::new();
    for _ in 0..40 {
        idle.push(gateway.connect().await);
    }
    expect_served(&gateway, "quiet").await;
}

#[tokio::test]
async fn idle_connections_of_the_caller_with_the_most_make_room() {
    let (gateway, healthy) = gateway("connections: 16", &Upstream::holding().await).await;
    let mut idle = Vec::new();
    for number in 1..=40 {
        idle.push(send_raw(&gateway, "greedy", "healthy", LOOK.len(), LOOK).await);
        eventually("the call", async || (healthy.count() == number).then_some(())).await;
    }
    expect_served(&gateway, "quiet").await;
}

#[tokio::test]
async fn slow_bodies_take_only_their_callers_share_of_the_memory() {
    let (gateway, _healthy) =
        gateway("body_size: 10001, body_memory: 100000", &Upstream::holding().await).await;
    let mut slow = Vec::new();
    for _ in 0..20 {
        slow.push(send_raw(&gateway, "stranger", "healthy", 10_001, &" ".repeat(10_000)).await);
    }
    wait_for_use(&gateway, "open requests", "connections", 20.0).await;
    assert!(wait_for_use(&gateway, "request bodies", "body_memory", 60_000.0).await <= 80_000.0);
    expect_served(&gateway, "quiet").await;
}

#[tokio::test]
async fn calls_to_a_hung_upstream_leave_room_for_other_calls_even_of_the_same_caller() {
    let hung = Upstream::holding().await;
    let (gateway, _healthy) = gateway("connections: 24", &hung).await;
    let mut waiting = Vec::new();
    for _ in 0..17 {
        let call = gateway.post("other").by("greedy").rpc("look", json!({})).start();
        waiting.push((call, hung.next().await));
    }
    let refused = gateway.post("other").by("greedy").rpc("look", json!({})).send().await;
    assert_eq!((refused.code(), refused.is_retryable(), hung.count()), ("UNAVAILABLE", true, 17));
    expect_served(&gateway, "quiet").await;
    expect_served(&gateway, "greedy").await;
}

#[tokio::test]
async fn slow_readers_hold_a_bounded_amount_of_replies_and_the_rest_wait_their_turn() {
    const SIZE: usize = 12 << 20;
    let large = Upstream::answering(|request| async move {
        let body = format!(
            r#"{{"jsonrpc": "2.0", "id": {}, "result": "{}"}}"#,
            request.json()["id"],
            "x".repeat(SIZE)
        );
        ([("content-type", "application/json")], body).into_response()
    })
    .await;
    let (gateway, _healthy) = gateway("reply_memory: 48MiB", &large).await;
    let mut readers = Vec::new();
    for _ in 0..6 {
        readers.push(send_raw(&gateway, "greedy", "other", LOOK.len(), LOOK).await);
    }
    eventually("the calls", async || (large.count() == 6).then_some(())).await;
    let patient = gateway.post("other").by("greedy").rpc("look", json!({})).start();
    assert!(
        wait_for_use(&gateway, "replies", "reply_memory", 2.0 * SIZE as f64).await
            < 3.0 * SIZE as f64
    );
    expect_served(&gateway, "quiet").await;
    drop(readers);
    assert_eq!(patient.await.unwrap().json["result"].as_str().unwrap().len(), SIZE);
}

#[tokio::test]
async fn a_large_event_counts_against_the_memory_for_replies() {
    let streaming = Upstream::holding().await;
    let (gateway, _healthy) = gateway("reply_size: 1MiB, reply_memory: 1MiB", &streaming).await;
    let mut streams = Vec::new();
    for _ in 0..2 {
        let call = gateway.post("other").by("greedy").rpc("look", json!({})).start();
        let events = streaming.next().await.stream();
        events.raw(format!("data: {}", "x".repeat(600_000)));
        wait_for_use(&gateway, "replies", "reply_memory", 600_000.0).await;
        streams.push((call, events));
    }
    let text = streams.pop().unwrap().0.await.unwrap().text;
    assert!(text.contains("UNAVAILABLE") && text.contains("memory for the replies"), "{text}");
}

#[tokio::test]
async fn requests_over_their_share_give_up_their_connections() {
    let (gateway, _healthy) = gateway("connections: 24", &Upstream::holding().await).await;
    let mut slow = Vec::new();
    for number in 1..=24 {
        slow.push(send_raw(&gateway, "stranger", "healthy", 1000, "{").await);
        wait_for_use(&gateway, "open requests", "connections", f64::from(number.min(17))).await;
    }
    expect_served(&gateway, "quiet").await;
}

#[tokio::test]
async fn a_download_goes_on_if_the_copy_that_observe_mode_traces_has_no_room() {
    let files = Upstream::holding().await;
    let gateway = Gateway::start(&format!(
        "mode: observe
limits: {{reply_size: 1MiB, reply_memory: 1MiB}}
agents:
  ann: {{auth: {{token: ann-token}}, starts_tasks: true}}
  files: {{url: '{}', protocol: http}}",
        files.url
    ))
    .await;
    let mut downloads = Vec::new();
    for _ in 0..3 {
        let download = gateway.request("GET", "files/large").by("ann").start();
        let body = files.next().await.stream();
        body.raw("x".repeat(700_000));
        downloads.push((download, body));
    }
    for (download, body) in downloads.into_iter().rev() {
        drop(body);
        assert_eq!(download.await.unwrap().text.len(), 700_000);
    }
}
