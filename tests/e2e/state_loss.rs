//! No budget is reset and no block is lifted without an operator's word.

use serde_json::json;

use crate::support::{Bank, Call, Redis};

const BUDGET: &str = "rules:
  - {name: day, kind: budget, calls: bank/pay, sum: args.amount, by: [caller, args.to], limit: 300, per: 1d}
";

fn pay(bank: &Bank, amount: u32) -> Call {
    bank.call("pay", json!({"amount": amount, "to": "DE02"}))
}

async fn spend_and_block(bank: &Bank) {
    bank.expect_allowed(pay(bank, 300)).await;
    bank.gateway.run_as_operator("oncall", &["block", "--agent", "bob"]).await.expect(0, "");
}

async fn refuses_until_the_loss_is_accepted(bank: &Bank) {
    let bobs = || bank.call("look", json!({})).by("bob");
    assert!(
        bank.expect_refused(pay(bank, 1), "UNAVAILABLE").await.message().contains("accept-loss")
    );
    bank.expect_refused(bobs(), "NOT_ALLOWED").await;
    bank.expect_allowed(bank.call("look", json!({}))).await;

    bank.gateway.wait_for_log("state accept-loss", 1).await;
    let accepted = bank.gateway.project.run(&["state", "accept-loss", "--reason", "disk"]).await;
    accepted.expect(0, "Accepted");
    let record = bank.gateway.last_record().await;
    assert_eq!((&record["method"], &record["reason"]), (&json!("accept loss"), &json!("disk")));
    bank.expect_allowed(pay(bank, 1)).await;
    bank.expect_refused(bobs(), "NOT_ALLOWED").await;
}

#[tokio::test]
async fn the_order_of_by_makes_no_difference() {
    let bank = Bank::open(BUDGET).await;
    bank.expect_allowed(pay(&bank, 300)).await;
    bank.gateway.reload("[caller, args.to]", "[args.to, caller]").await;
    bank.expect_refused(pay(&bank, 1), "RATE_LIMITED").await;
}

#[tokio::test]
async fn a_journal_that_is_gone_or_older_is_noticed() {
    for is_restored in [false, true] {
        let bank = Bank::open(BUDGET).await;
        let journal = bank.gateway.project.path(".reachgate/state.jsonl");
        // With Redis there is none.
        let Ok(backup) = std::fs::read(&journal) else { return };
        spend_and_block(&bank).await;
        let project = bank.gateway.crash().await;
        match is_restored {
            true => std::fs::write(journal, backup).unwrap(),
            false => std::fs::remove_file(journal).unwrap(),
        }
        // A restart is no acceptance.
        let bank = Bank { gateway: project.serve().await, ..bank }.restart().await;
        refuses_until_the_loss_is_accepted(&bank).await;
        let bank = bank.restart().await;
        bank.expect_allowed(pay(&bank, 1)).await;
    }
}

#[tokio::test]
async fn a_redis_that_comes_back_empty_or_older_is_noticed_by_every_replica() {
    for (has_snapshot, gateway_restarts) in [(false, false), (true, false), (true, true)] {
        let mut redis = Redis::start_with("--port PORT --appendonly no").await;
        let mut bank = Bank::open(&format!("{BUDGET}{}", redis.setting())).await;
        let other = bank.replica().await;
        if has_snapshot {
            bank.expect_allowed(bank.call("pay", json!({"amount": 1, "to": "FR01"}))).await;
            redis.command("SAVE").await;
        }
        spend_and_block(&bank).await;
        redis.crash().await;
        if gateway_restarts {
            bank = bank.restart().await;
        }
        redis.resume().await;
        bank.gateway.wait_for_log("state accept-loss", 1).await;
        other.wait_for_log("state accept-loss", 1).await;
        refuses_until_the_loss_is_accepted(&bank).await;
    }
}
