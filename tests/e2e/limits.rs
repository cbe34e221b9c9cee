//! Past a limit, a caller is refused clearly, and its next call still works.

use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::support::{Gateway, Upstream, client, eventually, with_timeout};

async fn service(upstream: &Upstream, limits: &str) -> Gateway {
    Gateway::start(&format!(
        "limits: {{{limits}}}
agents:
  user: {{auth: {{token: user-token}}, starts_tasks: true}}
  service: {{url: '{0}', protocol: jsonrpc, capabilities: {{look: {{effect: read}}}}}}
  files: {{url: '{0}', protocol: http, capabilities: {{get: {{method: GET /, effect: read}}}}}}
  desk: {{url: '{0}', protocol: a2a}}
grants: {{from: user, allow: '*'}}",
        upstream.url
    ))
    .await
}

const HEAD: &str = "POST /service HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer user-token\r\nContent-Type: application/json\r\n";

/// Sends `text`, and returns all that comes back before the gateway hangs up.
async fn until_closed(mut stream: TcpStream, text: &str) -> String {
    stream.write_all(text.as_bytes()).await.unwrap();
    let mut reply = Vec::new();
    let _ = with_timeout("the gateway to hang up", stream.read_to_end(&mut reply)).await;
    String::from_utf8_lossy(&reply).into_owned()
}

#[tokio::test]
async fn size_depth_and_headers_are_refused_under_the_requests_id_on_a_connection_that_lives_on() {
    let upstream = Upstream::always_ok().await;
    let gateway = service(&upstream, "").await;
    let nested = |depth: usize| (2..depth).fold(json!(1), |inner, _| json!([inner]));
    for http2 in [false, true] {
        let one_client = client(None, http2);
        let look = |value: Value| {
            gateway
                .post("service")
                .by("user")
                .rpc("look", json!({"a": value}))
                .with_client(&one_client)
        };
        let cases = [
            (
                look("x".repeat(4 << 20).into()),
                look("x".repeat((4 << 20) - 100).into()),
                "TOO_LARGE",
            ),
            (look(vec![0; 250_000].into()), look(",[{".repeat(250_000).into()), "TOO_LARGE"),
            (look(nested(65)), look(nested(64)), "BAD_REQUEST"),
            (
                look(json!(1)).header("x-pad", &"x".repeat(66_000)),
                look(json!(1)).header("x-pad", &"x".repeat(65_000)),
                "TOO_LARGE",
            ),
        ];
        for (past, within, code) in cases {
            let before = upstream.count();
            let reply = past.send().await;
            assert_eq!(
                (reply.status, reply.code(), &reply.json["id"], upstream.count()),
                (200, code, &json!(7), before)
            );
            assert_eq!(within.send().await.code(), "ok");
        }
    }
}

#[tokio::test]
async fn other_encodings_and_framings_never_arrive() {
    let upstream = Upstream::always_ok().await;
    let gateway = service(&upstream, "").await;
    let call = r#"{"jsonrpc":"2.0","id":1,"method":"look"}"#;
    let utf16: Vec<u8> = call.encode_utf16().flat_map(u16::to_le_bytes).collect();
    let utf32: Vec<u8> = call.chars().flat_map(|c| u32::from(c).to_be_bytes()).collect();
    for body in [utf16, utf32] {
        assert_eq!(
            gateway.post("service").by("user").body(body).send().await.code(),
            "BAD_REQUEST"
        );
    }
    let length = format!("Connection: close\r\nContent-Length: {}\r\n", call.len());
    let heads = [
        format!("{HEAD}{length}Content-Length: 2\r\n"),
        format!("{HEAD}{length}Content-Type: application/json; charset=utf-7\r\n"),
        format!("{HEAD}{length}Authorization: Bearer other\r\n"),
        format!("{HEAD}{length}Host: 127.0.0.1\r\n"),
        format!("{}{length}", HEAD.replace("Content-Type: application/json\r\n", "")),
    ];
    for head in heads {
        let reply = until_closed(gateway.connect().await, &format!("{head}\r\n{call}")).await;
        assert!(
            reply.starts_with("HTTP/1.1 4") || reply.contains("BAD_REQUEST"),
            "{head}\n{reply}"
        );
    }
    assert_eq!(upstream.count(), 0);
}

#[tokio::test]
async fn a_connection_beyond_the_limit_is_told_so() {
    let upstream = Upstream::holding().await;
    let gateway = service(&upstream, "connections: 1").await;
    let look = || gateway.post("service").by("user").rpc("look", json!({}));
    let first = look().start();
    let held = upstream.next().await;
    let reply = look().send().await;
    assert_eq!((reply.code(), &reply.json["id"], upstream.count()), ("UNAVAILABLE", &json!(7), 1));
    held.answer(json!({}));
    first.await.unwrap();
    let undeclared = || gateway.post("service").by("user").rpc("other", json!({}));
    eventually("room", async || (undeclared().send().await.code() == "NOT_ALLOWED").then_some(()))
        .await;
}

#[tokio::test]
async fn bodies_in_memory_are_bounded_together() {
    let upstream = Upstream::always_ok().await;
    let gateway = service(&upstream, "body_size: 1000, body_memory: 1000").await;
    let other = || gateway.post("service").by("user").rpc("other", json!({}));
    let unfinished = format!("{HEAD}Content-Length: 1000\r\n\r\n{}", " ".repeat(990));
    // If the two bodies arrive together, it may be the large one that finds no room.
    let hoarder = eventually("no room", async || {
        let mut hoarder = gateway.connect().await;
        hoarder.write_all(unfinished.as_bytes()).await.unwrap();
        (other().send().await.code() == "UNAVAILABLE").then_some(hoarder)
    })
    .await;
    drop(hoarder);
    eventually("room", async || (other().send().await.code() == "NOT_ALLOWED").then_some(())).await;
    assert_eq!(upstream.count(), 0);
}

#[tokio::test]
async fn idle_and_slow_callers_are_dropped() {
    let upstream = Upstream::always_ok().await;
    let gateway = service(&upstream, "request_timeout: 1s").await;
    let silent = ["", "PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n", HEAD];
    futures_util::future::join_all(
        silent.map(async |text| until_closed(gateway.connect().await, text).await),
    )
    .await;
    let reply =
        until_closed(gateway.connect().await, &format!("{HEAD}Content-Length: 99\r\n\r\n{{")).await;
    assert!(reply.starts_with("HTTP/1.1 408 TIMEOUT"), "{reply}");
    assert_eq!(upstream.count(), 0);
}

#[tokio::test]
async fn a_caller_that_stops_reading_loses_its_stream() {
    let upstream = Upstream::holding().await;
    let gateway = service(&upstream, "request_timeout: 2s").await;
    for http2 in [false, true] {
        let opening = tokio::spawn(
            gateway.request("GET", "files").by("user").with_client(&client(None, http2)).open(),
        );
        let feed = upstream.next().await.stream();
        let _unread = opening.await.unwrap();
        (0..40).for_each(|_| feed.raw("x".repeat(1 << 20)));
        feed.wait_for_disconnect().await;
    }
}

#[tokio::test]
async fn a_silent_upstream_stream_ends_with_a_timeout() {
    let upstream = Upstream::holding().await;
    let gateway = service(&upstream, "stream_idle: 100ms").await;
    let opening = tokio::spawn(gateway.post("service").by("user").rpc("look", json!({})).open());
    let feed = upstream.next().await.stream();
    assert_eq!(opening.await.unwrap().event().await.unwrap()["error"]["data"]["code"], "TIMEOUT");
    feed.wait_for_disconnect().await;
}

#[cfg(target_os = "linux")]
#[tokio::test(flavor = "multi_thread")]
async fn a_thousand_open_streams_cost_under_100_mb_and_each_first_event_arrives_alone() {
    let upstream = Upstream::holding().await;
    let gateway = service(&upstream, "").await;
    let mut open = Vec::new();
    for number in 0..1000 {
        let opening = tokio::spawn(
            gateway.post("desk").by("user").message("SendStreamingMessage", json!({})).open(),
        );
        let feed = upstream.next().await.stream();
        feed.result(
            json!({"task": {"id": number.to_string(), "status": {"state": "TASK_STATE_WORKING"}}}),
        );
        let mut stream = opening.await.unwrap();
        assert_eq!(stream.event().await.unwrap()["result"]["task"]["id"], number.to_string());
        open.push((feed, stream));
    }
    let resident = crate::support::memory_of(gateway.process_id(), "VmRSS");
    println!("resident with 1,000 open streams: {:.1} MB", resident as f64 / 1e6);
    assert!(resident < 100_000_000);
}
