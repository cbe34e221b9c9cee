//! `kill -9`, again and again, under load.

use std::collections::{HashMap, HashSet};

use serde_json::{Value, json};

use crate::support::{Bank, Call, Upstream, eventually};

const KILLS: usize = 55;
const BUDGET: usize = 12;

#[tokio::test(flavor = "multi_thread")]
async fn kills_under_load_lose_no_write_reset_no_budget_and_revive_no_approval() {
    let rules = format!(
        "audit: {{rotate_size: 32KiB}}
rules:
  - {{name: cap, kind: budget, calls: bank/pay, sum: args.cents, by: args.account, limit: {BUDGET}, per: 1d}}
  - {{name: ask, kind: approval, calls: bank/cancel}}"
    );
    let mut bank = Bank::with_upstream(Upstream::always_ok().await, &rules).await;
    for round in 0..KILLS {
        let held = bank.call("cancel", json!({"order": round})).send().await;
        let approve = format!(
            "{}/api/approvals/{}/approve",
            bank.gateway.admin_url(),
            held.header("reach-approval").unwrap()
        );
        assert_eq!(Call::new("POST", approve).by("oncall").send().await.status, 200);

        // Each account and each approval is in play over several lives of the gateway.
        let workers = (0..8).map(|worker| {
            let post = bank.gateway.post("bank").by("ann");
            tokio::spawn(async move {
                for step in 0.. {
                    let (id, earlier) = (
                        format!("{round}-{worker}-{step}"),
                        round.saturating_sub((worker + step) % 4),
                    );
                    let call = match (worker + 2 * step) % 5 {
                        0 => post.clone().rpc("cancel", json!({"order": earlier})),
                        1 => post.clone().rpc("pay", json!({"id": id, "account": id, "cents": 1})),
                        _ => post
                            .clone()
                            .rpc("pay", json!({"id": id, "account": earlier, "cents": 1})),
                    };
                    if call.try_open().await.is_err() {
                        break;
                    }
                }
            })
        });
        let (workers, enough): (Vec<_>, _) =
            (workers.collect(), bank.upstream.count() + 3 + round * 7 % 30);
        eventually("load", async || (bank.upstream.count() >= enough).then_some(())).await;
        let project = bank.gateway.crash().await;
        futures_util::future::join_all(workers).await;
        bank.gateway = project.serve().await;
    }

    let project = &bank.gateway.project;
    project.run(&["audit", "verify"]).await.expect(0, "Verified");
    let records = project.records().await;
    let admitted = records.iter().filter(|record| record["decision"] == "allow");
    let logged: HashSet<String> = admitted.map(|record| record["args"].to_string()).collect();
    let mut arrivals: HashMap<(&str, String), usize> = HashMap::new();
    for request in bank.upstream.received() {
        let params: Value = request.json()["params"].take();
        assert!(logged.contains(&params.to_string()), "{params} arrived, and is not in the log");
        let key = if params["order"].is_null() { "account" } else { "order" };
        *arrivals.entry((key, params[key].to_string())).or_default() += 1;
    }
    let most =
        |kind| arrivals.iter().filter(|((key, _), _)| *key == kind).map(|(_, count)| *count).max();
    assert_eq!((most("account"), most("order")), (Some(BUDGET), Some(1)));
    let count =
        |field: &str, value: &str| records.iter().filter(|record| record[field] == value).count();
    println!(
        "{} writes arrived; {} are unknown; {} were over a budget",
        bank.upstream.count(),
        count("outcome", "unknown"),
        count("rule", "cap")
    );
    assert!(count("outcome", "unknown") > 0 && count("rule", "cap") > 0);
}
