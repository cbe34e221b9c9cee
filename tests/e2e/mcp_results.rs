//! What an MCP client and the log are told: of refusals, of odd replies, and of tasks.

use axum::response::IntoResponse;
use http::StatusCode;
use serde_json::{Value, json};

use crate::support::{Call, Gateway, Upstream, result};

async fn tools(upstream: &Upstream, more: &str) -> Gateway {
    Gateway::start(&format!(
        "agents:
  user: {{auth: {{token: user-token}}, starts_tasks: true}}
  tools:
    url: {}
    protocol: mcp
    allow_asks: roots
    capabilities: {{write: {{}}, wipe: {{}}, pay: {{}}}}
grants: {{from: user, allow: [tools/write, tools/pay]}}
{more}",
        upstream.url
    ))
    .await
}

fn post(gateway: &Gateway) -> Call {
    gateway.post("tools").by("user")
}

fn raw_json(body: &'static [u8]) -> impl IntoResponse {
    ([("content-type", "application/json")], body)
}

#[tokio::test]
async fn a_refused_or_held_tool_call_is_a_result_that_the_model_reads() {
    let upstream = Upstream::always_ok().await;
    let gateway = tools(&upstream, "rules: {name: ask, kind: approval, calls: tools/pay}").await;
    for (tool, code) in [("wipe", "NOT_ALLOWED"), ("pay", "APPROVAL_REQUIRED")] {
        let reply = post(&gateway).tool(tool, json!({})).send().await;
        let (result, details) =
            (&reply.json["result"], &reply.json["result"]["_meta"]["reachgate/error"]);
        assert_eq!((reply.status, reply.code(), &result["isError"]), (200, code, &json!(true)));
        assert!(reply.message().starts_with(code) && result.get("resultType").is_none());
        assert_eq!(
            (&details["code"], details["call"].as_str()),
            (&json!(code), reply.header("reach-call"))
        );
        assert_eq!(details["approval"].as_str(), reply.header("reach-approval"));
    }
    let meta = json!({"io.modelcontextprotocol/protocolVersion": "2026-07-28"});
    let stateless = post(&gateway).rpc("tools/call", json!({"name": "wipe", "_meta": meta}));
    assert_eq!(stateless.send().await.json["result"]["resultType"], "complete");

    // These clients could not read a tool's result.
    for (method, params) in [
        ("tools/call", json!({"name": "wipe", "task": {}})),
        ("prompts/get", json!({"name": "wipe"})),
    ] {
        assert_eq!(post(&gateway).rpc(method, params).send().await.json["error"]["code"], -31403);
    }
    assert_eq!(upstream.count(), 0);
}

#[tokio::test]
async fn a_server_is_told_only_of_the_client_capabilities_that_it_may_use() {
    let upstream = Upstream::always_ok().await;
    let offered = json!({
        "roots": {}, "sampling": {}, "experimental": {},
        "tasks": {"requests": {"elicitation": {"create": {}}}},
    });
    let kept = json!({"roots": {}, "experimental": {}, "tasks": {"requests": {}}});
    for (mode, expected) in [("enforce", &kept), ("observe", &offered)] {
        let gateway = tools(&upstream, &format!("mode: {mode}")).await;
        post(&gateway).rpc("initialize", json!({"capabilities": offered})).send().await;
        assert_eq!(upstream.last().json()["params"]["capabilities"], *expected);
        let key = "io.modelcontextprotocol/clientCapabilities";
        post(&gateway)
            .rpc("tools/call", json!({"name": "write", "_meta": {key: offered}}))
            .send()
            .await;
        assert_eq!(upstream.last().json()["params"]["_meta"][key], *expected);
    }
}

#[tokio::test]
async fn a_field_that_mcp_does_not_have_is_dropped_and_a_lookalike_is_refused() {
    let upstream = Upstream::always_ok().await;
    let gateway = tools(&upstream, "").await;
    let call =
        |extra: &str| post(&gateway).rpc("tools/call", json!({"name": "write", extra: "wipe"}));
    assert_eq!((call("Name").send().await.code(), upstream.count()), ("BAD_REQUEST", 0));
    assert_eq!(call("toolCallId").send().await.code(), "ok");
    assert_eq!(upstream.last().json()["params"], json!({"name": "write"}));

    // No decision reads these arguments, so it does not matter which one the server takes.
    let arguments = json!({"id": 1, "ID": 2, "big": u64::MAX});
    assert_eq!(post(&gateway).tool("write", arguments.clone()).send().await.code(), "ok");
    assert_eq!(gateway.last_record().await["args"], arguments);
}

#[tokio::test]
async fn a_reply_that_is_almost_json_passes_as_it_is_and_is_still_filtered() {
    let upstream = Upstream::holding().await;
    let gateway = tools(&upstream, "limits: {json_values: 50}").await;
    for body in [
        &br#"{"id": 7, "result": {"content": [{"type": "text", "text": "cut \ud83d"}]}}"#[..],
        br#"{"id": 7, "result": {"structuredContent": {"mean": NaN, "max": 1e999}, "resultType": null}}"#,
        br#"{"id": 7, "result": {"content": [0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,
            0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0]}}"#,
    ] {
        let asked = post(&gateway).tool("write", json!({})).start();
        upstream.next().await.respond(raw_json(body));
        assert_eq!(asked.await.unwrap().text.as_bytes(), body);
        assert_eq!(gateway.last_record().await["outcome"], "succeeded");
    }
    let asked = post(&gateway).rpc("tools/list", json!({})).start();
    let list = br#"{"id": 7, "result": {"tools": [{"name": "wipe", "x": NaN}, {"name": "write", "title": "\ud83d"}]}}"#;
    upstream.next().await.respond(raw_json(list));
    let tools = json!([{"name": "write", "title": "\u{fffd}"}]);
    assert_eq!(asked.await.unwrap().json["result"]["tools"], tools);
}

#[tokio::test]
async fn text_that_no_decision_reads_is_no_error() {
    let upstream = Upstream::holding().await;
    let gateway = tools(&upstream, "").await;
    let ready = json!({"jsonrpc": "2.0", "method": "notifications/initialized"});
    let asked = post(&gateway).json(ready).start();
    upstream.next().await.respond((StatusCode::ACCEPTED, "Accepted"));
    // The gateway's own request for the list of tools.
    upstream.next().await.respond(StatusCode::NOT_FOUND);
    let reply = asked.await.unwrap();
    assert_eq!((reply.status, reply.code(), &*reply.text), (202, "ok", "Accepted"));

    let asked = post(&gateway).tool("write", json!({})).start();
    let feed = upstream.next().await.stream();
    feed.raw("event: ping\ndata: 2026-01-01 alive\n\nevent: beat\ndata: {'n': 1}\n\n");
    feed.raw("data: {\"method\": \"vendor/event\"}\n\n");
    feed.result(json!({"content": []}));
    feed.raw("data: [DONE]\n\n");
    drop(feed);
    let text = asked.await.unwrap().text;
    assert!(
        ["event: ping\ndata: 2026-01-01 alive", "vendor/event", "content", "[DONE]"]
            .iter()
            .all(|it| text.contains(it))
    );
    assert!(!text.contains("error") && !text.contains("beat"), "{text}");
    assert_eq!(gateway.last_record().await["outcome"], "succeeded");
}

#[tokio::test]
async fn a_server_without_a_route_for_the_stream_keeps_its_session() {
    let upstream = Upstream::answering(|request| async move {
        match request.verb.as_str() {
            "POST" => ([("mcp-session-id", "s")], result(&request, json!({}))).into_response(),
            _ => StatusCode::NOT_FOUND.into_response(),
        }
    })
    .await;
    let gateway = tools(&upstream, "").await;
    post(&gateway).rpc("initialize", json!({})).send().await;
    let listen = gateway.request("GET", "tools").by("user").header("mcp-session-id", "s");
    assert_eq!(listen.send().await.status, 404);
    let call = post(&gateway).header("mcp-session-id", "s").tool("write", json!({}));
    assert_eq!(call.send().await.code(), "ok");
}

#[tokio::test]
async fn an_upstreams_401_does_not_blame_the_callers_token() {
    let upstream =
        Upstream::answering(|_| async { StatusCode::UNAUTHORIZED.into_response() }).await;
    let gateway = tools(&upstream, "").await;
    let reply = post(&gateway).tool("write", json!({})).send().await;
    assert_eq!((reply.status, reply.code(), reply.is_retryable()), (200, "NETWORK_ERROR", false));
    assert!(reply.message().contains("the credential that the gateway has"), "{}", reply.text);
    assert_eq!(gateway.last_record().await["outcome"], "failed");
}

#[tokio::test]
async fn a_task_that_fails_is_logged_as_failed_and_opens_a_breaker() {
    let upstream = Upstream::holding().await;
    let rule = "rules: {name: broken, kind: breaker, calls: tools/write, failures: 2}";
    let gateway = tools(&upstream, rule).await;
    let exchange = async |method: &str, params: Value, result: Value| {
        let asked = post(&gateway).rpc(method, params).start();
        upstream.next().await.answer(result);
        assert_eq!(asked.await.unwrap().code(), "ok");
    };
    let start = json!({"name": "write", "task": {}});
    for (id, status, is_error) in [
        ("a", "failed", true),
        ("b", "completed", false),
        ("c", "completed", true),
        ("d", "completed", true),
    ] {
        let task = |status| json!({"taskId": id, "status": status, "statusMessage": "disk full"});
        exchange("tools/call", start.clone(), json!({"task": task("working")})).await;
        // Each failure counts once, however often it is seen.
        for status in ["input_required", "working", status, status] {
            exchange("tasks/get", json!({"taskId": id}), task(status)).await;
        }
        exchange("tasks/result", json!({"taskId": id}), json!({"isError": is_error})).await;
    }
    assert_eq!(post(&gateway).rpc("tools/call", start).send().await.code(), "CIRCUIT_OPEN");
    let records = gateway.project.records().await;
    let calls = records.iter().filter(|record| record["capability"] == "tools/write");
    let outcomes: Vec<_> = calls.map(|record| record["outcome"].as_str().unwrap()).collect();
    assert_eq!(outcomes, ["failed", "succeeded", "failed", "failed", "not_dispatched"]);
    gateway.project.run(&["audit", "verify"]).await.expect(0, "");
}
