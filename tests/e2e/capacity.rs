//! What fills up refuses only what depends on it, and operators hear of it first.

use serde_json::json;

use crate::support::{Bank, Upstream, eventually};

const RULES: &str = "rules:
  - {name: pays, kind: rate, calls: bank/pay, by: args.id, limit: 1, per: 1h}
  - {name: cancels, kind: rate, calls: bank/cancel, by: args.id, limit: 1, per: 1h}";
const USED: &str = r#"limit_used{agent="ann",kind="entries",limit="state_per_rule",rule="pays"}"#;

async fn bank(settings: &str) -> Bank {
    Bank::with_upstream(Upstream::always_ok().await, settings).await
}

async fn code(bank: &Bank, method: &str, id: usize) -> String {
    bank.call(method, json!({"id": id})).send().await.code().to_owned()
}

#[tokio::test]
async fn a_full_rule_warns_first_and_refuses_only_its_own_new_entries() {
    let hook = Upstream::always_ok().await;
    let notify = format!("  notify: {{url: '{}', min_interval: 1ms}}", hook.url);
    let bank = bank(&format!("{notify}\nlimits: {{state_per_rule: 4}}\n{RULES}")).await;
    for id in 0..3 {
        assert_eq!(code(&bank, "pay", id).await, "ok");
    }
    let warning = "The entries of rule pays for ann have reached 75% of limits.state_per_rule";
    bank.gateway.wait_for_log(warning, 1).await;
    let event = eventually("the webhook", async || hook.received().pop()).await.json();
    assert_eq!((&event["event"], &event["rule"]), (&json!("limit"), &json!("pays")));
    assert_eq!(bank.gateway.metric(USED).await, Some(3.0));

    assert_eq!(code(&bank, "pay", 3).await, "ok");
    assert_eq!((&*code(&bank, "pay", 4).await, bank.upstream.count()), ("UNAVAILABLE", 4));
    assert_eq!(code(&bank, "pay", 0).await, "RATE_LIMITED");
    assert_eq!([code(&bank, "cancel", 4).await, code(&bank, "look", 4).await], ["ok", "ok"]);
}

#[tokio::test]
async fn one_user_cannot_fill_a_rule_for_the_others() {
    let bank = bank(&format!("limits: {{state_per_rule: 10}}\n{RULES}")).await;
    let signer = bank.accept_users().await;
    let pay = async |user: &str, id: usize| {
        let subject = signer.sign(json!({"sub": user}));
        let call = bank.call("pay", json!({"id": id})).header("reach-subject", &subject);
        call.send().await.code().to_owned()
    };
    for id in 0..12 {
        assert_eq!(pay("eve", id).await, if id < 6 { "ok" } else { "UNAVAILABLE" });
    }
    assert_eq!((&*pay("amy", 20).await, bank.upstream.count()), ("ok", 7));
}

#[tokio::test]
async fn a_full_rule_refuses_nothing_in_observe_mode_or_if_it_only_logs() {
    let logging = RULES.replace("per: 1h}", "per: 1h, then: log}");
    for rules in [format!("mode: observe\n{RULES}"), logging] {
        let bank = bank(&format!("limits: {{state_per_rule: 2}}\n{rules}")).await;
        for id in 0..5 {
            assert_eq!(code(&bank, "pay", id).await, "ok");
        }
        assert_eq!(bank.gateway.metric(USED).await, Some(2.0));
    }
}

#[tokio::test]
async fn a_deleted_rule_gives_its_room_back() {
    let bank = bank(&format!("limits: {{state_per_rule: 1, chain_ttl: 1s}}\n{RULES}")).await;
    assert_eq!([code(&bank, "pay", 0).await, code(&bank, "cancel", 0).await], ["ok", "ok"]);
    bank.gateway.reload("name: pays", "name: other").await;
    assert_eq!(code(&bank, "pay", 1).await, "ok");
    bank.gateway.wait_for_log("removed the entries of ann/pays", 1).await;
    bank.gateway.reload("name: other", "name: pays").await;
    assert_eq!(bank.gateway.metric(USED).await.unwrap_or(0.0), 0.0);
    assert_eq!(code(&bank, "cancel", 0).await, "RATE_LIMITED");
}

#[tokio::test]
async fn abandoned_tasks_make_room_and_a_user_loses_only_their_own() {
    let bank = bank("limits: {state_per_origin: 6}").await;
    let signer = bank.accept_users().await;
    let start = async |user: &str, number: usize| {
        let subject = signer.sign(json!({"sub": user}));
        let message = bank.gateway.post("clerk").by("ann").header("reach-subject", &subject);
        bank.start_task(message, &format!("{user}-{number}")).await
    };
    let (amys, mut eves) = (start("amy", 0).await, Vec::new());
    for number in 0..20 {
        eves.push(start("eve", number).await);
    }
    let mut codes = Vec::new();
    for token in [&amys, &eves[5], &eves[19]] {
        codes.push(bank.clerk_call(token, "look").send().await.code().to_owned());
    }
    assert_eq!(codes, ["ok", "BAD_CHAIN", "ok"]);
    assert_eq!(code(&bank, "pay", 0).await, "ok");
}

#[tokio::test]
async fn a_running_task_keeps_its_owner_however_many_other_tasks_finish() {
    let bank = bank("limits: {state_per_origin: 2}").await;
    let clerk = |caller| bank.gateway.post("clerk").by(caller);
    let done = |id: &str| json!({"id": id, "status": {"state": "TASK_STATE_COMPLETED"}});
    bank.start_task(clerk("ann"), "long").await;
    for id in ["a", "b", "c", "d"] {
        let reply = clerk("ann").text_message("quick").start();
        bank.clerk.next().await.answer(json!({"task": done(id)}));
        reply.await.unwrap();
    }
    let poll = |caller| clerk(caller).rpc("GetTask", json!({"id": "long"}));
    assert_eq!((poll("bob").send().await.code(), bank.clerk.count()), ("NOT_ALLOWED", 5));
    let polled = poll("ann").start();
    bank.clerk.next().await.answer(done("long"));
    assert_eq!(polled.await.unwrap().code(), "ok");
}
