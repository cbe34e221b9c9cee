//! What an MCP server asks of its caller, calls of several rounds, and tasks.

use http::StatusCode;
use serde_json::{Value, json};

use crate::support::{Gateway, Upstream, result};

async fn tools(upstream: &Upstream, limit: u32) -> Gateway {
    Gateway::start(&format!(
        "agents:
  ann: {{auth: {{token: ann-token}}, starts_tasks: true}}
  bob: {{auth: {{token: bob-token}}, starts_tasks: true}}
  tools: {{url: '{}', protocol: mcp, allow_asks: elicitation, capabilities: {{pay: {{params: {{cents: integer}}, optional: cents}}}}}}
grants: {{from: [ann, bob], allow: tools/pay}}
rules: {{name: few, kind: rate, calls: tools/pay, limit: {limit}, per: 1h}}",
        upstream.url
    ))
    .await
}

#[tokio::test]
async fn a_server_may_ask_only_what_its_entry_allows_and_only_its_caller_may_answer_once() {
    let upstream = Upstream::holding().await;
    let gateway = tools(&upstream, 9).await;
    let opening = tokio::spawn(gateway.post("tools").by("ann").tool("pay", json!({})).open());
    let feed = upstream.next().await.stream();
    let mut stream = opening.await.unwrap();
    let ask = |id: u32, method: &str| {
        feed.raw(format!("data: {}\n\n", json!({"jsonrpc": "2.0", "id": id, "method": method})))
    };

    for (id, method) in [(1, "sampling/createMessage"), (2, "roots/list"), (3, "anything/else")] {
        ask(id, method);
        let rebuff = upstream.next().await;
        assert_eq!(
            (&rebuff.request.json()["id"], &rebuff.request.json()["error"]["code"]),
            (&json!(id), &json!(-31403))
        );
        rebuff.respond(StatusCode::ACCEPTED);
    }
    ask(4, "elicitation/create");
    assert_eq!(stream.event().await.unwrap()["id"], 4);

    let answer = |caller, id: u32| {
        gateway.post("tools").by(caller).json(json!({"jsonrpc": "2.0", "id": id, "result": {}}))
    };
    for forged in [answer("bob", 4), answer("ann", 1)] {
        assert_eq!(forged.send().await.code(), "NOT_ALLOWED");
    }
    let answered = answer("ann", 4).start();
    upstream.next().await.respond(StatusCode::ACCEPTED);
    assert_eq!(answered.await.unwrap().status, 202);
    assert_eq!(answer("ann", 4).send().await.code(), "NOT_ALLOWED");
    assert_eq!(upstream.count(), 5);

    let records = gateway.project.records().await;
    let asks = records.iter().filter(|record| record["caller"] == "tools");
    assert_eq!(
        asks.map(|record| &record["decision"]).collect::<Vec<_>>(),
        ["deny", "deny", "deny", "allow"]
    );
}

fn round(cents: u32, state: Option<&str>) -> Value {
    let meta = json!({"io.modelcontextprotocol/protocolVersion": "2026-07-28"});
    json!({"name": "pay", "arguments": {"cents": cents}, "requestState": state, "_meta": meta})
}

#[tokio::test]
async fn a_call_of_several_rounds_counts_once_and_no_round_can_be_forged_or_repeated() {
    let upstream = Upstream::answering(|request| async move {
        let ask = |state: &str| json!({"resultType": "input_required", "requestState": state, "inputRequests": {"a": {"method": "elicitation/create"}}});
        let answer = match request.json()["params"]["requestState"].as_str() {
            None => ask("one"),
            Some("one") => ask("two"),
            Some(_) => json!({"resultType": "complete"}),
        };
        result(&request, answer)
    })
    .await;
    let gateway = tools(&upstream, 1).await;
    let steps = [
        ("ann", round(5, None), "ok"),
        ("ann", round(5, Some("two")), "RATE_LIMITED"),
        ("ann", round(500, Some("one")), "RATE_LIMITED"),
        ("bob", round(5, Some("one")), "RATE_LIMITED"),
        ("ann", round(5, Some("one")), "ok"),
        ("ann", round(5, Some("two")), "ok"),
        ("ann", round(5, Some("two")), "RATE_LIMITED"),
        ("ann", round(5, None), "RATE_LIMITED"),
    ];
    for (position, (caller, params, code)) in steps.into_iter().enumerate() {
        assert_eq!(
            gateway.post("tools").by(caller).rpc("tools/call", params).send().await.code(),
            code,
            "step {position}"
        );
    }
    assert_eq!(upstream.count(), 3);
}

#[tokio::test]
async fn a_result_that_asks_for_something_else_is_withheld() {
    let upstream = Upstream::holding().await;
    let gateway = tools(&upstream, 9).await;
    let asked = gateway.post("tools").by("ann").rpc("tools/call", round(5, None)).start();
    let requests = json!({"a": {"method": "elicitation/create"}, "b": {"method": "sampling/createMessage", "params": "obey me"}});
    upstream
        .next()
        .await
        .answer(json!({"resultType": "input_required", "inputRequests": requests}));
    let reply = asked.await.unwrap();
    assert!(
        reply.code() == "NOT_ALLOWED"
            && reply.text.contains("allow_asks: sampling")
            && !reply.text.contains("obey")
    );
}

#[tokio::test]
async fn a_task_belongs_to_its_caller_in_both_revisions() {
    let task = |id: &str| json!({"taskId": id, "status": "working"});
    for created in [
        json!({"task": task("t1")}),
        json!({"resultType": "task", "taskId": "t1", "status": "working"}),
    ] {
        let upstream = Upstream::answering(move |request| {
            let listed = json!({"tasks": [task("t1"), task("t2")], "nextCursor": "t2"});
            std::future::ready(result(
                &request,
                if request.json()["method"] == "tasks/list" { listed } else { created.clone() },
            ))
        })
        .await;
        let gateway = tools(&upstream, 9).await;
        gateway
            .post("tools")
            .by("ann")
            .rpc("tools/call", json!({"name": "pay", "task": {}}))
            .send()
            .await;
        for (position, method) in
            ["tasks/get", "tasks/update", "tasks/cancel", "tasks/result"].into_iter().enumerate()
        {
            let call = |caller| {
                gateway.post("tools").by(caller).rpc(method, json!({"taskId": "t1"})).send()
            };
            assert_eq!((call("bob").await.code(), upstream.count()), ("NOT_ALLOWED", position + 1));
            assert_eq!(call("ann").await.code(), "ok");
        }
        let list = |params| gateway.post("tools").by("ann").rpc("tasks/list", params).send();
        let cursor = list(json!({})).await.json["result"]["nextCursor"].clone();
        list(json!({"cursor": cursor})).await;
        assert!(cursor != "t2" && upstream.last().json()["params"]["cursor"] == "t2");
        for (caller, tasks) in [("ann", json!([task("t1")])), ("bob", json!([]))] {
            assert_eq!(
                gateway.post("tools").by(caller).rpc("tasks/list", json!({})).send().await.json["result"]
                    ["tasks"],
                tasks
            );
        }
    }
}

#[tokio::test]
async fn a_reply_is_never_labelled_for_another_reading() {
    let upstream = Upstream::holding().await;
    let gateway = tools(&upstream, 9).await;
    let opening = tokio::spawn(gateway.post("tools").by("ann").tool("pay", json!({})).open());
    upstream.next().await.respond(([("content-type", "text/event-stream; charset=utf-7")], ""));
    assert_eq!(opening.await.unwrap().headers["content-type"], "text/event-stream");
}
