//! Whose an A2A context or task is, and what a read-only chain may do with it.

use serde_json::json;

use crate::support::{Gateway, Upstream, result};

async fn before_an_agent(more: &str) -> (Gateway, Upstream) {
    let agent = Upstream::answering(|request| async move {
        let context = request.json()["params"]["message"]["contextId"].clone();
        let context = context.as_str().unwrap_or("none");
        let status = json!({"state": "TASK_STATE_COMPLETED"});
        result(
            &request,
            json!({"task": {"id": format!("t-{context}"), "contextId": context, "status": status}}),
        )
    })
    .await;
    let gateway = Gateway::start(&format!(
        "agents:
  alice: {{auth: {{token: alice-token}}, starts_tasks: true}}
  bob: {{auth: {{token: bob-token}}, starts_tasks: true}}
  agent: {{url: '{}', protocol: a2a}}
grants: {{from: [alice, bob], allow: agent/message}}
{more}",
        agent.url
    ))
    .await;
    (gateway, agent)
}

async fn say(gateway: &Gateway, by: &str, context: &str) -> String {
    let call = gateway.post("agent").by(by).message("SendMessage", json!({"contextId": context}));
    call.send().await.code().to_owned()
}

#[tokio::test]
async fn a_context_stays_its_owners_after_it_has_made_room_for_others() {
    let (gateway, agent) = before_an_agent("limits: {state_per_origin: 4}").await;
    for number in 0..10 {
        assert_eq!(say(&gateway, "alice", &format!("c{number}")).await, "ok");
    }
    let gateway = gateway.stop().await.serve().await;
    assert_eq!((&*say(&gateway, "bob", "c0").await, agent.count()), ("NOT_ALLOWED", 10));
    assert_eq!(say(&gateway, "alice", "c0").await, "ok");
    assert_eq!(say(&gateway, "bob", "his own").await, "ok");
}

#[tokio::test]
async fn a_read_only_chain_cancels_no_task_and_sends_nothing_to_an_agent_that_acts_by_itself() {
    let (gateway, agent) = before_an_agent("").await;
    say(&gateway, "alice", "c").await;
    let read_only = || {
        let call = gateway.post("agent").by("alice").header("a2a-version", "1.0");
        call.header("reach-read-only", "true")
    };
    for call in
        [read_only().rpc("CancelTask", json!({"id": "t-c"})), read_only().text_message("refund")]
    {
        assert!(call.send().await.message().contains("read-only"));
    }
    assert_eq!(agent.count(), 1);
    read_only().rpc("GetTask", json!({"id": "t-c"})).send().await;
    assert_eq!(agent.count(), 2);
}
