//! Arguments that do not fit, and requests that could be read two ways, never arrive.

use serde_json::json;

use crate::chain::Shop;
use crate::support::{Gateway, Upstream};

#[tokio::test]
async fn only_declared_arguments_arrive() {
    let shop = Shop::open("").await;
    shop.gateway.post("inventory").by("ops").text_message("hello").start();
    let held = shop.inventory.next().await;
    let send = async |arguments: &str| {
        let body = format!(
            r#"{{"jsonrpc":"2.0","method":"tools/call","params":{{"name":"stock","arguments":{{{arguments}}}}},"id":7}}"#
        );
        shop.query().body(body).chain(held.request.token()).send().await
    };
    #[rustfmt::skip]
    let cases = [
        (r#""action":"modify","sku":"SKU-1","quantity":1,"reason":"theft""#, "INVALID_PARAM", "`reason`"),
        (r#""action":"modify","sku":"SKU-1","quantity":"1""#, "INVALID_PARAM", "integer"),
        (r#""action":"modify","sku":"SKU-1","quantity":1.5"#, "INVALID_PARAM", "integer"),
        (r#""action":"modify","sku":"SKU-1","quantity":-1"#, "INVALID_PARAM", "minimum"),
        (r#""action":"modify","sku":"SKU-1","quantity":18446744073709551617"#, "INVALID_PARAM", "64 bits"),
        (r#""action":"modify","sku":"SKU-1","quantity":1,"reason":null"#, "INVALID_PARAM", "`reason`"),
        (r#""action":"modify","sku":"SKU-1""#, "INVALID_PARAM", "`quantity` is missing"),
        (r#""action":"query","sku":"SKU-1","quantity":0"#, "INVALID_PARAM", "no argument `quantity`"),
        (r#""action":"query","Action":"modify","sku":"SKU-1""#, "INVALID_PARAM", "`Action`"),
        (r#""action":"query","sku":"SKU-1\n""#, "INVALID_PARAM", "`sku`"),
        (r#""action":"query","sku":"SKU-١""#, "INVALID_PARAM", "`sku`"),
        (r#""action":["query"],"sku":"SKU-1""#, "NOT_ALLOWED", "fits no capability"),
        (r#""sku":"SKU-1""#, "NOT_ALLOWED", "fits no capability"),
        (r#""action":"query","sku":"SKU-1","action":"modify""#, "BAD_REQUEST", "appears twice"),
        (r#""action":"modify","sku":"SKU-1","\u0061ction":"query""#, "BAD_REQUEST", "appears twice"),
    ];
    for (arguments, code, cause) in cases {
        let reply = send(arguments).await;
        assert_eq!((reply.code(), &reply.json["id"]), (code, &json!(7)), "{arguments}");
        assert!(reply.message().contains(cause), "{}", reply.text);
    }
    assert_eq!(shop.warehouse.count(), 0);

    // The Python A2A client writes 5 as 5.0.
    let fitting = r#""action":"modify","sku":"SKU-1","quantity":5.0,"reason":"damage""#;
    assert_eq!(send(fitting).await.code(), "ok");
    assert!(String::from_utf8_lossy(&shop.warehouse.last().body).contains(fitting));
}

async fn service(upstream: &Upstream) -> Gateway {
    Gateway::start(&format!(
        "limits: {{body_size: 10kB}}
agents:
  user: {{auth: {{token: user-token}}, starts_tasks: true}}
  service:
    url: {}/rpc
    protocol: jsonrpc
    capabilities:
      admin: {{}}
      look: {{method: stock, match: {{action: query}}}}
      others: {{method: '*'}}
grants: {{from: user, allow: [service/look, service/others]}}",
        upstream.url
    ))
    .await
}

#[tokio::test]
async fn a_wildcard_takes_only_the_methods_that_nothing_else_names() {
    let upstream = Upstream::always_ok().await;
    let gateway = service(&upstream).await;
    let call =
        |method: &str| gateway.post("service").by("user").rpc(method, json!({"action": "modify"}));
    for method in ["admin", "Admin", "ad_min", " admin", "stock"] {
        assert_eq!(call(method).send().await.code(), "NOT_ALLOWED", "{method}");
    }
    assert_eq!(upstream.count(), 0);
    assert_eq!(call("anything").send().await.code(), "ok");
}

#[tokio::test]
async fn requests_that_servers_read_differently_are_refused() {
    let upstream = Upstream::always_ok().await;
    let gateway = service(&upstream).await;
    let post = || gateway.post("service").by("user");
    let fine = json!({"jsonrpc": "2.0", "id": 1, "method": "x"});
    let attempts = [
        post().json(json!([fine])),
        post().json(json!({"jsonrpc": "2.0", "id": 1, "method": "x", "METHOD": "admin"})),
        post().json(json!({"jsonrpc": "2.0", "id": 1, "method": "x", "result": {}})),
        post().json(json!({"jsonrpc": "2.0", "method": "x"})),
        post().json(json!({"jsonrpc": "2.0", "id": 1.5, "method": "x"})),
        post().rpc("x", json!(["positional"])),
        post().rpc("stock", json!({"action": "query", "ACTION": "modify"})),
        post().body(format!("{fine}{fine}")),
        post().body(format!("\u{feff}{fine}")),
        post().json(fine.clone()).header("content-type", "text/plain"),
        post().json(fine.clone()).header("content-type", "application/json; charset=utf-7"),
        post().json(fine.clone()).header("content-encoding", "gzip"),
    ];
    for (position, attempt) in attempts.into_iter().enumerate() {
        assert_eq!(attempt.send().await.code(), "BAD_REQUEST", "attempt {position}");
    }
    assert_eq!(upstream.count(), 0);
}

#[tokio::test]
async fn a_body_past_the_limit_is_refused_under_its_own_id() {
    let upstream = Upstream::always_ok().await;
    let gateway = service(&upstream).await;
    let of_size = |size: usize| {
        let empty = r#"{"method":"x","params":{"a":""},"id":"last"}"#;
        let body = empty.replace("\"\"", &format!("\"{}\"", "x".repeat(size - empty.len())));
        gateway.post("service").by("user").body(body).send()
    };
    for size in [10_001, 5_000_000] {
        let reply = of_size(size).await;
        assert_eq!((reply.code(), &reply.json["id"]), ("TOO_LARGE", &json!("last")));
    }
    assert_eq!(upstream.count(), 0);
    assert_eq!(of_size(10_000).await.code(), "ok");
}
