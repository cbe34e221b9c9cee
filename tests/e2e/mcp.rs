use axum::response::IntoResponse;
use serde_json::{Value, json};

use crate::support::{Gateway, Upstream, result};

async fn tools(upstream: &Upstream) -> Gateway {
    Gateway::start(&format!(
        "agents:
  ann: {{auth: {{token: ann-token}}, starts_tasks: true}}
  bob: {{auth: {{token: bob-token}}, starts_tasks: true}}
  eve: {{auth: {{token: eve-token}}, starts_tasks: true}}
  tools:
    url: {}/mcp
    protocol: mcp
    capabilities:
      look: {{method: stock, match: {{action: query}}, effect: read}}
      change: {{method: stock, match: {{action: modify}}}}
      wipe: {{}}
grants: {{from: [ann, bob], allow: tools/look}}",
        upstream.url
    ))
    .await
}

fn listing() -> Value {
    let tools = ["stock", "wipe", "undeclared"].map(|name| json!({"name": name}));
    json!({"tools": tools, "nextCursor": "2", "cacheScope": "public", "ttlMs": 86_400_000})
}

#[tokio::test]
async fn a_list_shows_only_what_the_caller_could_use_in_json_and_in_events() {
    let upstream = Upstream::holding().await;
    let gateway = tools(&upstream).await;
    let list = |caller| gateway.post("tools").by(caller).rpc("tools/list", json!({}));
    assert_eq!(list("eve").send().await.code(), "NOT_ALLOWED");
    assert_eq!(upstream.count(), 0);
    let filtered = json!({"tools": [{"name": "stock"}], "nextCursor": "2", "cacheScope": "private", "ttlMs": 60_000});

    let asked = list("ann").start();
    upstream.next().await.answer(listing());
    assert_eq!(asked.await.unwrap().json["result"], filtered);

    for call in
        [list("ann"), gateway.request("GET", "tools").by("ann").header("last-event-id", "3")]
    {
        let opening = tokio::spawn(call.open());
        let feed = upstream.next().await.stream();
        feed.raw("id: 1\ndata:\n\n");
        feed.result(listing());
        assert_eq!(opening.await.unwrap().event().await.unwrap()["result"], filtered);
    }
}

#[tokio::test]
async fn a_session_belongs_to_its_caller() {
    let upstream = Upstream::answering(|request| async move {
        ([("mcp-session-id", "s-1")], result(&request, json!({}))).into_response()
    })
    .await;
    let gateway = tools(&upstream).await;
    let opened = gateway.post("tools").by("ann").rpc("initialize", json!({})).send().await;
    assert_eq!(opened.header("mcp-session-id"), Some("s-1"));
    assert_eq!(upstream.last().header("reach-chain"), None);

    let in_session =
        |verb, caller| gateway.request(verb, "tools").by(caller).header("mcp-session-id", "s-1");
    let look = |caller| in_session("POST", caller).tool("stock", json!({"action": "query"}));
    for intrusion in [look("bob"), in_session("GET", "bob"), in_session("DELETE", "bob")] {
        let reply = intrusion.send().await;
        assert!(reply.code() == "NOT_ALLOWED" && reply.status != 404, "{reply:?}");
    }
    assert_eq!(upstream.count(), 1);

    assert_eq!(look("ann").send().await.code(), "ok");
    assert_eq!(in_session("DELETE", "ann").send().await.code(), "ok");
    // Which tells a client to open a new one.
    assert_eq!(look("ann").send().await.status, 404);
    assert_eq!(upstream.count(), 3);
}

#[tokio::test]
async fn headers_must_agree_with_the_body() {
    let upstream = Upstream::always_ok().await;
    let gateway = tools(&upstream).await;
    let meta = json!({"io.modelcontextprotocol/protocolVersion": "2026-07-28"});
    let call = (gateway.post("tools").by("ann"))
        .rpc(
            "tools/call",
            json!({"name": "stock", "arguments": {"action": "query"}, "_meta": meta}),
        )
        .header("mcp-protocol-version", "2026-07-28")
        .header("mcp-method", "tools/call")
        .header("mcp-param-action", "query")
        .header("mcp-name", "=?base64?c3RvY2s=?=");
    for (name, value) in [
        ("mcp-name", "wipe"),
        ("mcp-param-action", "modify"),
        ("mcp-param-other", "modify"),
        ("mcp-method", "tools/list"),
        ("mcp-protocol-version", "2025-11-25"),
    ] {
        let reply = call.clone().header(name, value).send().await;
        assert_eq!((reply.status, &reply.json["error"]["code"]), (400, &json!(-32020)), "{name}");
    }
    let unknown = gateway.post("tools").by("ann").rpc("tools/wipe", json!({}));
    assert_eq!(unknown.send().await.code(), "NOT_ALLOWED");
    assert_eq!(upstream.count(), 0);
    assert_eq!(call.send().await.code(), "ok");
    assert_eq!(upstream.last().header("mcp-method"), Some("tools/call"));
}

#[tokio::test]
async fn a_tool_error_is_a_failure_in_the_log() {
    let upstream =
        Upstream::answering(|request| async move { result(&request, json!({"isError": true})) })
            .await;
    let gateway = tools(&upstream).await;
    gateway.post("tools").by("ann").tool("stock", json!({"action": "query"})).send().await;
    assert_eq!(gateway.last_record().await["outcome"], "failed");
}
