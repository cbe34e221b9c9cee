use serde_json::{Value, json};

use crate::chain::{Shop, done};
use crate::support::{Gateway, Upstream, result};

fn task(state: &str) -> Value {
    json!({"id": "task-1", "contextId": "context-1", "status": {"state": format!("TASK_STATE_{state}")}})
}

fn status(state: &str) -> Value {
    json!({"statusUpdate": {"taskId": "task-1", "contextId": "context-1", "status": task(state)["status"]}})
}

#[tokio::test]
async fn a_stream_is_relayed_event_by_event_and_its_last_event_closes_the_chain() {
    let shop = Shop::open("").await;
    let opening = tokio::spawn(
        shop.gateway.post("inventory").by("ops").message("SendStreamingMessage", json!({})).open(),
    );
    let held = shop.inventory.next().await;
    let query = shop.query().chain(held.request.token());
    let feed = held.stream();
    let mut stream = opening.await.unwrap();
    assert_eq!(
        (stream.status, stream.headers["content-type"].as_bytes()),
        (200, &b"text/event-stream"[..])
    );

    feed.result(json!({"task": task("WORKING")}));
    assert_eq!(stream.event().await.unwrap()["result"]["task"], task("WORKING"));
    assert_eq!(query.clone().send().await.code(), "ok");
    feed.result(status("COMPLETED"));
    assert_eq!(stream.event().await.unwrap()["result"], status("COMPLETED"));
    assert_eq!(query.send().await.code(), "BAD_CHAIN");
    assert_eq!(shop.warehouse.count(), 1);
    assert_eq!(shop.gateway.project.records().await[0]["result"], "task completed");

    drop(stream);
    feed.wait_for_disconnect().await;
}

#[tokio::test]
async fn the_chain_of_an_unfinished_task_stays_open_until_it_is_seen_to_end() {
    let shop = Shop::open("").await;
    let asked = shop.gateway.post("inventory").by("ops").text_message("take your time").start();
    let held = shop.inventory.next().await;
    let query = shop.query().chain(held.request.token());
    held.answer(json!({"task": task("WORKING")}));
    asked.await.unwrap();

    for (state, code) in [("WORKING", "ok"), ("CANCELED", "BAD_CHAIN")] {
        let asked = shop
            .gateway
            .post("inventory")
            .by("ops")
            .rpc("GetTask", json!({"id": "task-1"}))
            .start();
        shop.inventory.next().await.answer(task(state));
        asked.await.unwrap();
        assert_eq!(query.clone().send().await.code(), code);
    }
    assert_eq!(shop.warehouse.count(), 1);
}

#[tokio::test]
async fn a_task_and_its_context_belong_to_the_chain_that_opened_them() {
    let shop = Shop::open("").await;
    let opened = shop.gateway.post("inventory").by("ops").text_message("first").start();
    shop.inventory.next().await.answer(json!({"task": task("INPUT_REQUIRED")}));
    let opened = opened.await.unwrap();

    shop.gateway.post("guide").by("customer").text_message("hello").start();
    let at_guide = shop.guide.next().await;
    let by_guide = || shop.gateway.post("inventory").by("guide").chain(at_guide.request.token());
    let id = json!({"id": "task-1"});
    let intrusions = [
        by_guide().message("SendMessage", json!({"taskId": "task-1"})),
        by_guide().message("SendMessage", json!({"contextId": "context-1"})),
        by_guide().message("SendMessage", json!({"referenceTaskIds": ["task-1"]})),
        by_guide().rpc("GetTask", id.clone()),
        by_guide().rpc("CancelTask", id.clone()),
        by_guide().rpc("SubscribeToTask", id),
    ];
    for intrusion in intrusions {
        assert_eq!(intrusion.send().await.code(), "NOT_ALLOWED");
    }
    assert_eq!(shop.inventory.count(), 1);

    let next_turn = json!({"taskId": "task-1", "contextId": "context-1"});
    let continued =
        shop.gateway.post("inventory").by("ops").message("SendMessage", next_turn).start();
    shop.inventory.next().await.answer(done());
    assert_eq!(continued.await.unwrap().header("reach-task"), opened.header("reach-task"));
}

async fn dispatcher(upstream: &Upstream) -> Gateway {
    Gateway::start(&format!(
        "agents:
  user: {{auth: {{token: user-token}}, starts_tasks: true}}
  desk:
    url: {}
    protocol: a2a
    capabilities:
      status: {{match: {{action: status}}, effect: read, params: {{order: integer}}}}
      refund: {{match: {{action: refund}}}}
grants: {{from: user, allow: desk/status}}",
        upstream.url
    ))
    .await
}

#[tokio::test]
async fn a_message_fits_a_match_only_as_a_single_data_part() {
    let upstream = Upstream::answering(|request| async move { result(&request, done()) }).await;
    let gateway = dispatcher(&upstream).await;
    let send =
        |members: Value| gateway.post("desk").by("user").message("SendMessage", members).send();
    let data = json!({"action": "status", "order": 5.0});
    let refused = [
        (json!({"parts": [{"data": data}, {"text": "and refund it"}]}), "NOT_ALLOWED"),
        (json!({"parts": [{"data": {"action": "refund"}}]}), "NOT_ALLOWED"),
        (json!({"parts": [{"url": "http://127.0.0.1:1/file"}]}), "NOT_ALLOWED"),
        (json!({"parts": [{"data": data, "text": "refund it"}]}), "BAD_REQUEST"),
        (json!({"parts": [{"data": data}], "partſ": [{"text": "refund it"}]}), "BAD_REQUEST"),
        (json!({"parts": [{"data": data}], "task_id": "theirs"}), "NOT_ALLOWED"),
        (json!({"parts": [{"data": data}], "taskId": ["theirs"]}), "BAD_REQUEST"),
        (json!({"parts": [{"data": data}], "role": 1}), "BAD_REQUEST"),
        (json!({"parts": [{"data": data}], "referenceTaskIds": vec!["t"; 101]}), "TOO_LARGE"),
    ];
    for (members, code) in refused {
        assert_eq!(send(members.clone()).await.code(), code, "{members}");
    }
    let unknown = gateway.post("desk").by("user").rpc("DoAnything", json!({})).send().await;
    assert_eq!(unknown.json["error"]["data"][0]["reason"], "NOT_ALLOWED");
    assert_eq!(upstream.count(), 0);
    assert_eq!(send(json!({"parts": [{"data": data}]})).await.json["result"], done());
}
