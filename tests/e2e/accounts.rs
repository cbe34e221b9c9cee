//! The console's API, `audit task` and `explain` give one account of what stopped a call.

use serde_json::{Value, json};

use crate::support::{Bank, Call, Gateway, Reply, Upstream, eventually};

async fn admin(gateway: &Gateway, operator: &str, verb: &str, route: &str) -> Reply {
    Call::new(verb, format!("{}/api/{route}", gateway.admin_url())).by(operator).send().await
}

/// Checks that all three begin with the same heading and text.
async fn expect_account(bank: &Bank, reply: &Reply, heading: &str, text: &str) {
    let (call, task) = (reply.header("reach-call").unwrap(), reply.header("reach-task").unwrap());
    let shown = admin(&bank.gateway, "lead", "GET", &format!("tasks/{task}?all")).await.json;
    let first = &shown["calls"][0]["account"][0];
    assert_eq!((&first["stops"], &first["heading"]), (&json!(true), &json!(heading)), "{shown}");
    assert!(first["text"].as_str().unwrap().contains(text), "{first}");
    for command in [&["audit", "task", task][..], &["explain", call]] {
        let output = bank.gateway.project.run(command).await;
        output.expect(0, heading);
        let after = output.text.split_once(heading).unwrap().1;
        assert!(after.lines().nth(1).unwrap().contains(text), "{}", output.text);
        assert!(after.lines().next().unwrap().contains(first["at"][0].as_str().unwrap_or("")));
    }
}

#[tokio::test]
async fn the_rule_the_hold_or_the_block_comes_first_with_its_text() {
    let rules = "rules:
  - {name: pace, kind: rate, calls: bank/look, limit: 1, per: 1h}
  - {name: ask, kind: approval, calls: bank/pay}";
    let bank = Bank::with_upstream(Upstream::always_ok().await, rules).await;
    bank.call("look", json!({})).send().await;
    let refused = bank.call("look", json!({})).send().await;
    let held = bank.call("pay", json!({})).send().await;
    for reason in ["a leak", "again"] {
        let block = ["block", "--agent", "ann", "--reason", reason];
        bank.gateway.run_as_operator("lead", &block).await.expect(0, "Blocked");
    }
    let blocked = bank.call("cancel", json!({})).send().await;
    assert!(!blocked.text.contains("a leak") && !refused.text.contains("per:"));

    // The account is of the file as it was then.
    bank.gateway.reload("limit: 1,", "limit: 9,").await;
    expect_account(&bank, &refused, "Refused by the rule `pace`", "limit: 1,").await;
    expect_account(&bank, &held, "Held by the rule `ask`", "kind: approval").await;
    expect_account(&bank, &blocked, "Refused by a block", ": a leak").await;
}

#[tokio::test]
async fn an_approval_says_who_is_awaited_and_can_be_followed_to_its_retry() {
    let rules = "rules:
  - {name: one, kind: approval, calls: bank/pay, approvers: oncall}
  - {name: two, kind: approval, calls: bank/pay, approvers: lead}";
    let bank = Bank::with_upstream(Upstream::always_ok().await, rules).await;
    let held = bank.call("pay", json!({})).send().await;
    bank.gateway.approve("oncall", &held).await.expect(0, "");
    bank.gateway.approve("oncall", &held).await.expect(1, "still waits for lead (rule two)");
    bank.gateway.approve("lead", &held).await.expect(0, "");
    assert_eq!(bank.call("pay", json!({})).send().await.code(), "ok");

    let list = async |query: &str, field: &str| -> Vec<Value> {
        let calls = admin(&bank.gateway, "lead", "GET", &format!("calls?{query}")).await.json;
        calls["calls"].as_array().unwrap().iter().map(|call| call[field].clone()).collect()
    };
    assert_eq!(list("action=approve", "about").await, ["ann → bank/pay"; 3]);
    assert_eq!(list("decision=allow", "method").await, ["pay"]);
    let approval = format!("approval={}", held.header("reach-approval").unwrap());
    assert_eq!(list(&approval, "method").await, ["pay", "approve", "approve", "approve", "pay"]);
}

#[tokio::test]
#[ignore = "needs redis-server: tests/run runs it"]
async fn any_replica_shows_the_whole_task() {
    let redis = crate::support::Redis::start().await;
    let bank = Bank::with_upstream(Upstream::always_ok().await, &redis.setting()).await;
    let replica = bank.replica().await;
    let token =
        bank.start_task(bank.gateway.post("clerk").by("ann").header("reach-task", "t"), "1").await;
    let onward = replica.post("bank").by("clerk").chain(&token).rpc("look", json!({}));
    assert_eq!(onward.send().await.code(), "ok");
    for gateway in [&bank.gateway, &replica] {
        let shown = eventually("both logs", async || {
            Some(admin(gateway, "lead", "GET", "tasks/t?all").await.json)
                .filter(|it| it["answered"] == 2)
        })
        .await;
        let hops: Vec<_> = shown["calls"][1]["account"]
            .as_array()
            .unwrap()
            .iter()
            .map(|it| &it["heading"])
            .collect();
        assert_eq!(
            hops,
            ["A grant allowed ann → clerk/message", "A grant allowed clerk → bank/look"]
        );
    }
}

#[tokio::test]
async fn every_rule_that_holds_a_call_is_named_and_a_denial_names_who_gave_it() {
    let rules = "rules:
  - {name: ask, kind: approval, calls: bank/pay, approvers: oncall}
  - {name: cap, kind: budget, calls: bank/pay, sum: args.cents, limit: 5, per: 1h, then: approve, approvers: lead}";
    let bank = Bank::with_upstream(Upstream::always_ok().await, rules).await;
    let held = bank.call("pay", json!({"cents": 9})).send().await;
    let (id, task) = (held.header("reach-approval").unwrap(), held.header("reach-task").unwrap());
    let second =
        admin(&bank.gateway, "lead", "GET", &format!("approvals/{id}")).await.json["account"][1]
            .take();
    assert!(
        second["heading"].as_str().unwrap().starts_with("Also held by the rule `cap`, because"),
        "{second}"
    );
    assert!(second["text"].as_str().unwrap().contains("limit: 5"), "{second}");

    bank.gateway.approve("oncall", &held).await.expect(0, "");
    bank.gateway.run_as_operator("lead", &["approvals", "deny", id]).await.expect(0, "");
    let denied = bank.call("pay", json!({"cents": 9})).send().await;
    assert!(!denied.text.contains("lead") && bank.upstream.count() == 0);
    expect_account(&bank, &denied, "Refused by the denial of its approval", "lead denied").await;
    let printed = bank.gateway.project.run(&["audit", "task", task]).await;
    for text in ["Also held by the rule `cap`", "deny  action", "1 call, 0 refused, 1 held"] {
        printed.expect(0, text);
    }
}
