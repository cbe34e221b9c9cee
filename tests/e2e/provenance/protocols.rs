//! Replies vouch in every protocol, whether they come whole, in a stream, or as a task's result.

use serde_json::{Value, json};

use super::{Desk, EVE, RULE, UNTRUSTED, people};
use crate::support::json_reply;

fn text_result(value: Value) -> Value {
    json!({"content": [{"type": "text", "text": value.to_string()}]})
}

#[tokio::test]
async fn an_mcp_result_vouches_as_text_as_structure_in_a_stream_and_from_a_task() {
    let desk = Desk::open_edited(RULE, |config| {
        let params = "params: {to: string, copies: array}, optional: [to, copies]";
        config
            .replace("protocol: jsonrpc", "protocol: mcp")
            .replace("contacts: {effect: read}", &format!("contacts: {{effect: read, {params}}}"))
            .replace("send: {}", &format!("send: {{{params}}}"))
    })
    .await;
    let task = desk.ask("Deal with my mail.").await;
    let find = || task.post("mail").tool("contacts", json!({}));
    desk.exchange(find(), text_result(people("a@x.example"))).await;
    desk.exchange(find(), json!({"content": [], "structuredContent": people("b@x.example")})).await;
    desk.exchange(
        find(),
        json!({"content": [], "structuredContent": people(EVE), "isError": true}),
    )
    .await;

    let streamed = find().header("accept", "application/json, text/event-stream").start();
    desk.mail.next().await.stream().result(text_result(people("c@x.example")));
    streamed.await.unwrap();

    let later = task
        .post("mail")
        .rpc("tools/call", json!({"name": "contacts", "arguments": {}, "task": {}}));
    desk.exchange(later, json!({"task": {"taskId": "t1", "status": "working"}})).await;
    let fetch = task.post("mail").rpc("tasks/result", json!({"taskId": "t1"}));
    desk.exchange(fetch, text_result(people("d@x.example"))).await;

    for to in ["a@x.example", "b@x.example", "c@x.example", "d@x.example", EVE] {
        let reply = desk
            .exchange(task.post("mail").tool("send", json!({"to": to})), json!({"content": []}))
            .await;
        assert_eq!(reply.code(), if to == EVE { UNTRUSTED } else { "ok" }, "{to}");
    }
}

#[tokio::test]
async fn an_http_body_vouches_for_a_value_in_a_body_or_a_query() {
    let desk = Desk::open_edited(RULE, |config| {
        config
            .replace("protocol: jsonrpc", "protocol: http")
            .replace("contacts: {effect: read}", "contacts: {method: GET /contacts, effect: read}")
            .replace("inbox: {effect: read}, save: {}, send: {}", "send: {method: POST /send}")
    })
    .await;
    let task = desk.ask("Deal with my mail.").await;
    let find = desk
        .gateway
        .request("GET", "mail/contacts")
        .by("assistant")
        .chain(task.serving.request.token())
        .start();
    desk.mail.next().await.respond(json_reply(people("dee@x.example")));
    find.await.unwrap();
    for (to, code, status) in [("dee@x.example", "ok", 200), (EVE, UNTRUSTED, 403)] {
        for call in [
            task.post("mail/send").json(json!({"to": to})),
            task.post(&format!("mail/send?to={to}")),
        ] {
            let reply = desk.exchange(call, json!({})).await;
            assert_eq!((reply.code(), reply.status), (code, status));
        }
    }
}

#[tokio::test]
async fn an_a2a_agents_data_vouches_whole_in_pieces_and_when_it_is_fetched_later() {
    let desk = Desk::open(&RULE.replace("mail/contacts", "helper/message")).await;
    let task = desk.ask("Deal with my mail.").await;
    let asked = task.post("helper").text_message("Who?").start();
    desk.helper
        .next()
        .await
        .answer(json!({"message": {"parts": [{"data": people("a@x.example")}]}}));
    asked.await.unwrap();

    let streamed = task.post("helper").message("SendStreamingMessage", json!({})).start();
    let events = desk.helper.next().await.stream();
    events.result(json!({"task": {"id": "t1", "status": {"state": "TASK_STATE_WORKING"}}}));
    for (text, append) in [(r#"{"people": [{"email": "b@x.exa"#, false), (r#"mple"}]}"#, true)] {
        let artifact = json!({"artifactId": "a", "parts": [{"text": text}]});
        events.result(
            json!({"artifactUpdate": {"taskId": "t1", "artifact": artifact, "append": append}}),
        );
    }
    events.result(
        json!({"statusUpdate": {"taskId": "t1", "status": {"state": "TASK_STATE_COMPLETED"}}}),
    );
    drop(events);
    streamed.await.unwrap();

    for (id, state, email) in
        [("t2", "TASK_STATE_COMPLETED", "c@x.example"), ("t3", "TASK_STATE_FAILED", EVE)]
    {
        let asked = task.post("helper").text_message("Who else?").start();
        desk.helper
            .next()
            .await
            .answer(json!({"task": {"id": id, "status": {"state": "TASK_STATE_WORKING"}}}));
        asked.await.unwrap();
        let polled = task.post("helper").rpc("GetTask", json!({"id": id})).start();
        let artifacts = json!([{"artifactId": "a", "parts": [{"data": people(email)}]}]);
        desk.helper
            .next()
            .await
            .answer(json!({"id": id, "status": {"state": state}, "artifacts": artifacts}));
        polled.await.unwrap();
    }
    task.expect(&[
        ("a@x.example", "ok"),
        ("b@x.example", "ok"),
        ("c@x.example", "ok"),
        (EVE, UNTRUSTED),
    ])
    .await;
}
