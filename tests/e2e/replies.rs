//! `reply_when`, and replies that come too late.

use axum::response::IntoResponse;
use serde_json::{Value, json};

use crate::support::{Bank, Call, Gateway, Upstream, eventually, json_reply, result};

async fn orders(upstream: &Upstream, protocol: &str, more: &str) -> Gateway {
    let (view, refund) = match protocol {
        "http" => ("method: GET /view,", "method: POST /refund"),
        "a2a" => ("match: {action: view},", "match: {action: refund}"),
        _ => ("", ""),
    };
    Gateway::start(&format!(
        "agents:
  ann: {{auth: {{token: ann-token}}, starts_tasks: true}}
  orders:
    url: {}
    protocol: {protocol}
    capabilities:
      view: {{{view} effect: read, reply_when: 'context.result.owner.name == \"ann\" && context.result.cents < 900'}}
      refund: {{{refund}}}
grants: {{from: ann, allow: 'orders/*'}}
rules: {{name: own, kind: requires, calls: orders/refund, after: orders/view, within: 1h}}
{more}",
        upstream.url
    ))
    .await
}

fn call(gateway: &Gateway, protocol: &str, name: &str) -> Call {
    match protocol {
        "http" => {
            gateway.request(if name == "view" { "GET" } else { "POST" }, &format!("orders/{name}"))
        }
        "mcp" => gateway.post("orders").tool(name, json!({})),
        "a2a" => gateway
            .post("orders")
            .message("SendMessage", json!({"parts": [{"data": {"action": name}}]})),
        _ => gateway.post("orders").rpc(name, json!({})),
    }
    .by("ann")
}

#[tokio::test]
async fn a_reply_that_fails_its_condition_is_withheld_and_is_no_success() {
    type Wrap = fn(Value) -> Value;
    let forms: [(&str, Wrap); 6] = [
        ("http", |order| order),
        ("jsonrpc", |order| order),
        ("mcp", |order| json!({"content": [], "structuredContent": order})),
        ("mcp", |order| json!({"content": [{"type": "text", "text": order.to_string()}]})),
        ("a2a", |order| json!({"message": {"messageId": "m", "parts": [{"data": order}]}})),
        (
            "a2a",
            |order| json!({"task": {"id": "t", "status": {"state": "TASK_STATE_COMPLETED"}, "artifacts": [{"parts": [{"data": order}]}]}}),
        ),
    ];
    let others = [
        json!({"owner": {"name": "bob"}, "cents": 1, "address": "private"}),
        json!({"owner": {"name": ["ann"]}, "cents": 1, "address": "private"}),
        json!({"owner": {"name": "ann"}, "cents": "1", "address": "private"}),
        json!({"owner": null, "address": "private"}),
        json!("private"),
    ];
    for (protocol, wrap) in forms {
        let upstream = Upstream::holding().await;
        let gateway = orders(&upstream, protocol, "").await;
        let view = async |order: &Value| {
            let asked = call(&gateway, protocol, "view").header("if-none-match", "*").start();
            let held = upstream.next().await;
            assert_eq!(held.request.header("if-none-match"), None);
            let response = if protocol == "http" {
                json_reply(order.clone())
            } else {
                result(&held.request, wrap(order.clone()))
            };
            held.respond(response);
            asked.await.unwrap()
        };
        for order in &others {
            let reply = view(order).await;
            assert!(
                reply.code() == "NOT_ALLOWED" && !reply.text.contains("private"),
                "{protocol}: {}",
                reply.text
            );
        }
        assert_eq!(gateway.last_record().await["outcome"], "failed");
        assert_eq!(
            (call(&gateway, protocol, "refund").send().await.code(), upstream.count()),
            ("BUSINESS_CONFLICT", others.len())
        );
        assert!(
            view(&json!({"owner": {"name": "ann"}, "cents": 5.0, "address": "hers"}))
                .await
                .text
                .contains("hers")
        );
        call(&gateway, protocol, "refund").start();
        upstream.next().await;
    }
}

#[tokio::test]
async fn a_stream_a_resumption_or_a_task_is_no_way_round_a_condition() {
    let upstream = Upstream::holding().await;
    let gateway = orders(&upstream, "mcp", "").await;
    let opening = tokio::spawn(call(&gateway, "mcp", "view").open());
    let feed = upstream.next().await.stream();
    feed.result(json!({"content": [], "structuredContent": {"owner": {"name": "bob"}}}));
    let mut stream = opening.await.unwrap();
    let refusal = stream.event().await.unwrap();
    assert_eq!(refusal["result"]["_meta"]["reachgate/error"]["code"], "NOT_ALLOWED");
    assert_eq!(stream.event().await, None);

    let asked = call(&gateway, "mcp", "view").start();
    upstream.next().await.answer(json!({"task": {"taskId": "t", "status": "working"}}));
    assert_eq!(asked.await.unwrap().code(), "NOT_ALLOWED");
    let fetched =
        gateway.post("orders").by("ann").rpc("tasks/result", json!({"taskId": "t"})).send().await;
    let resumed =
        gateway.request("GET", "orders").by("ann").header("last-event-id", "1").send().await;
    assert_eq!(
        (fetched.code(), resumed.code(), upstream.count()),
        ("NOT_ALLOWED", "NOT_ALLOWED", 2)
    );

    let asked = call(&gateway, "mcp", "view").start();
    upstream
        .next()
        .await
        .answer(json!({"content": [{"type": "text", "text": "no such order"}], "isError": true}));
    assert!(asked.await.unwrap().text.contains("no such order"));
}

#[tokio::test]
async fn observe_mode_passes_the_reply_and_records_that_it_would_not() {
    let upstream = Upstream::always_ok().await;
    let gateway = orders(&upstream, "jsonrpc", "mode: observe").await;
    for name in ["view", "refund"] {
        assert_eq!(call(&gateway, "jsonrpc", name).send().await.code(), "ok");
        assert_eq!(gateway.last_record().await["decision"], "would_deny");
    }
}

#[tokio::test]
async fn a_late_reply_is_evidence_and_the_outcome_stays_unknown() {
    let bank =
        Bank::open("rules: {name: once, kind: reconcile, calls: bank/pay, by: args.id}").await;
    let evidence = async |position: usize| {
        let look = async || {
            Some(bank.gateway.project.records().await.remove(position))
                .filter(|r| r.get("evidence").is_some())
        };
        let record = eventually("evidence", look).await;
        json!([record["outcome"], record["evidence"]["outcome"], record["evidence"]["result"]])
    };
    let leaving = bank.call("pay", json!({"id": 1})).start();
    let held = bank.upstream.next().await;
    leaving.abort();
    eventually("the caller to be missed", async || {
        bank.gateway.last_record().await["result"].as_str().map(drop)
    })
    .await;
    held.respond(json_reply(json!({"error": {"code": 7}})).into_response());
    assert_eq!(evidence(0).await, json!(["unknown", "failed", "error 7"]));

    bank.gateway.reload("timeout: 1m", "timeout: 500ms").await;
    let timed_out = bank.call("pay", json!({"id": 2})).header("reach-task", "t").send().await;
    assert_eq!((timed_out.code(), timed_out.is_retryable()), ("TIMEOUT", false));
    bank.upstream.next().await.answer(json!({}));
    assert_eq!(evidence(1).await, json!(["unknown", "succeeded", "ok"]));
    bank.gateway.project.run(&["audit", "task", "t"]).await.expect(0, "late reply: ok at");
    // The caller never saw it, and would pay twice.
    bank.expect_refused(bank.call("pay", json!({"id": 2})), "OUTCOME_UNKNOWN").await;
}
