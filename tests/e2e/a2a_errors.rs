//! A2A as its specification and its SDKs have it: errors, spellings, unknown fields and cached cards.

use serde_json::json;

use crate::support::{Gateway, Upstream, json_reply, result};

async fn desk() -> (Upstream, Gateway) {
    let upstream = Upstream::answering(|request| async move {
        let task =
            json!({"id": "t1", "context_id": "c1", "status": {"state": "TASK_STATE_WORKING"}});
        match (request.target.as_str(), request.json()["method"].as_str()) {
            ("/.well-known/agent-card.json", _) => {
                json_reply(json!({"name": "Desk", "url": "http://desk/"}))
            }
            (_, Some("SendMessage")) => result(&request, json!({"task": task})),
            (_, Some(_)) => {
                result(&request, json!({"id": "t1", "status": {"state": "TASK_STATE_FAILED"}}))
            }
            ("/message:send", None) => json_reply(json!({"task": task})),
            _ => json_reply(task),
        }
    })
    .await;
    let gateway = Gateway::start(&format!(
        "agents:
  ann: {{auth: {{token: ann-token}}, starts_tasks: true}}
  bob: {{auth: {{token: bob-token}}, starts_tasks: true}}
  desk: {{url: '{}', protocol: a2a}}
grants: {{from: [ann, bob], allow: desk/message}}",
        upstream.url
    ))
    .await;
    (upstream, gateway)
}

#[tokio::test]
async fn refusals_use_the_errors_of_the_specification() {
    let (upstream, gateway) = desk().await;
    gateway.post("desk").by("ann").text_message("hello").send().await;
    let rpc = |method, params| gateway.post("desk").by("bob").rpc(method, params);
    let webhook = json!({"task_id": "t1", "url": "http://127.0.0.1:1/"});
    for (call, code, reason) in [
        (rpc("GetTask", json!({"id": "t1"})), -32001, "TASK_NOT_FOUND"),
        (rpc("tasks/cancel", json!({"id": "never"})), -32001, "TASK_NOT_FOUND"),
        (
            rpc("CreateTaskPushNotificationConfig", webhook),
            -32003,
            "PUSH_NOTIFICATION_NOT_SUPPORTED",
        ),
        (
            rpc("GetTask", json!({"id": "t1"})).header("a2a-version", "99.0"),
            -32009,
            "VERSION_NOT_SUPPORTED",
        ),
        (
            rpc("GetTask", json!({})).header("content-type", "text/plain"),
            -32005,
            "CONTENT_TYPE_NOT_SUPPORTED",
        ),
        (rpc("SendMessage", json!({})), -32602, "BAD_REQUEST"),
        (rpc("Unknown", json!({})), -32601, "NOT_ALLOWED"),
    ] {
        let reply = call.send().await;
        let error = &reply.json["error"];
        assert_eq!((&error["code"], &error["data"][0]["reason"]), (&json!(code), &json!(reason)));
        assert_eq!(error["data"].as_array().unwrap().last().unwrap()["reason"], reply.code());
    }
    let reply = gateway.request("GET", "desk/tasks/t1").by("bob").send().await;
    let error = &reply.json["error"];
    assert_eq!((reply.status, &error["status"]), (404, &json!("NOT_FOUND")));
    assert_eq!(error["details"][0]["domain"], "a2a-protocol.org");
    assert_eq!(upstream.count(), 1);
}

#[tokio::test]
async fn snake_case_is_checked_like_camel_case_and_unknown_fields_are_dropped() {
    let (upstream, gateway) = desk().await;
    let given = json!({
        "message_id": "m", "role": "ROLE_USER", "TaskId": "theirs", "kind": "message",
        "parts": [{"data": {"order_id": 1}, "media_type": "a/b", "new": 1, "text": null}],
    });
    let sent = json!({
        "messageId": "m", "role": "ROLE_USER", "parts": [{"data": {"order_id": 1}, "mediaType": "a/b"}],
    });
    let params = json!({"message": given, "new": 1});
    let request =
        json!({"jsonrpc": "2.0", "id": 7, "method": "SendMessage", "params": params, "new": 1});
    assert_eq!(gateway.post("desk").by("ann").json(request).send().await.code(), "ok");
    let expected =
        json!({"jsonrpc": "2.0", "id": 7, "method": "SendMessage", "params": {"message": sent}});
    assert_eq!(upstream.last().json(), expected);
    gateway.post("desk/message:send").by("ann").json(params).send().await;
    assert_eq!(upstream.last().json(), json!({"message": sent}));
    gateway.request("GET", "desk/tasks/t1?history_length=2&new=1").by("ann").send().await;
    assert_eq!(upstream.last().target, "/tasks/t1?historyLength=2");

    for (caller, members, code) in [
        ("bob", json!({"task_id": "t1"}), "NOT_ALLOWED"),
        ("bob", json!({"context_id": "c1"}), "NOT_ALLOWED"),
        ("bob", json!({"reference_task_ids": ["t1"]}), "NOT_ALLOWED"),
        ("ann", json!({"contextId": "c1", "context_id": "c1"}), "BAD_REQUEST"),
    ] {
        let reply = gateway.post("desk").by(caller).message("SendMessage", members).send().await;
        assert_eq!(reply.code(), code, "{}", reply.text);
    }
    assert_eq!(upstream.count(), 3);
}

#[tokio::test]
async fn a_task_that_is_seen_to_fail_later_fails_its_call() {
    let (_upstream, gateway) = desk().await;
    gateway.post("desk").by("ann").text_message("hello").send().await;
    gateway.post("desk").by("ann").rpc("GetTask", json!({"id": "t1"})).send().await;
    let call = &gateway.project.records().await[0];
    assert_eq!((&call["outcome"], &call["result"]), (&json!("failed"), &json!("task failed")));
}

#[tokio::test]
async fn a_card_has_a_tag_of_its_own() {
    let (_upstream, gateway) = desk().await;
    let card = || gateway.request("GET", "desk/.well-known/agent-card.json").by("ann");
    let first = card().send().await;
    assert_eq!(first.header("cache-control"), Some("private, max-age=0"));
    let again = card().header("if-none-match", first.header("etag").unwrap()).send().await;
    assert_eq!((again.status, &*again.text), (304, ""));
    // Under another name, the card has other addresses.
    let renamed =
        card().header("host", "localhost").header("if-none-match", first.header("etag").unwrap());
    assert_eq!(renamed.send().await.status, 200);
}
