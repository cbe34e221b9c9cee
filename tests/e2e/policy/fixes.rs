//! A fix is applied here as a person would apply it, and must then hold.

use serde_json::{Value, json};

use super::{Office, PER_HOP, project_of, report};
use crate::support::Project;

const MODIFY: &str = "reach: warehouse/stock.modify}";

/// Each grant and rule of these files is on one line.
fn apply(project: &Project, fix: &Value) {
    let mut lines: Vec<String> =
        project.read("reachgate.yaml").lines().map(str::to_owned).collect();
    for edit in fix["edits"].as_array().unwrap_or_else(|| panic!("no fix")).iter().rev() {
        let line: usize =
            edit["place"].as_str().unwrap().rsplit(':').next().unwrap().parse().unwrap();
        let new = edit["add"]
            .as_array()
            .unwrap()
            .iter()
            .map(|text| format!("  {}", text.as_str().unwrap()));
        lines.splice(line - usize::from(edit["remove"].is_string())..line, new);
    }
    project.write("reachgate.yaml", &lines.join("\n"));
}

async fn fix_of_check(project: &Project) -> Value {
    report(project, &["check"]).await.1["assertions"][0]["breaches"][0]["fix"].clone()
}

#[tokio::test]
async fn the_origins_own_onward_is_narrowed_and_no_other_origin_loses() {
    let project =
        project_of(&PER_HOP.replace("{from: customer, allow", "{from: [customer, ops], allow"));
    project.write("old.yaml", &project.read("reachgate.yaml"));
    let fix = fix_of_check(&project).await;
    apply(&project, &fix);
    project.run(&["check"]).await.expect(0, "PROVED");
    let (_, difference) = report(&project, &["diff", "old.yaml", "reachgate.yaml"]).await;
    let origins = difference["origins"].as_array().unwrap();
    assert_eq!(origins[0]["lost"], json!(["warehouse/stock.modify"]));
    assert!(origins[1..].iter().all(|other| other["lost"] == json!([])), "{difference}");

    let added = &fix_of_check(&project_of(PER_HOP)).await["edits"][0]["add"];
    assert_eq!(
        *added,
        json!([
            "- {from: customer, allow: guide/message, onward: [inventory/message, warehouse/stock.query]}"
        ])
    );
}

#[tokio::test]
async fn a_fix_keeps_the_calls_of_the_log_or_there_is_none() {
    let policy = "grants:
  - {from: customer, allow: agent/message, onward: tools/pay}
  - {from: agent, allow: tools/pay}
assert_never:
  - {name: large, from: customer, reach: tools/pay, when: context.args.sum > 100}";
    let office = Office::open("capabilities: {pay: {params: {sum: integer}}}", policy).await;
    for sum in [100, 101] {
        assert_eq!(office.ask("customer", "pay", json!({"sum": sum})).await, "ok");
    }
    let (project, loose) = (office.project(), office.project().read("reachgate.yaml"));
    let fix = fix_of_check(project).await;
    assert_eq!(fix["benign_calls"], 3);
    apply(project, &fix);
    office.gateway.wait_for_log("INFO reloaded", 1).await;
    for (sum, expected) in [(100, "ok"), (101, "NOT_ALLOWED")] {
        assert_eq!(office.ask("customer", "pay", json!({"sum": sum})).await, expected);
    }

    project.write("other.yaml", &format!("{loose}\ntests: {{chain: [customer, agent], call: tools/pay, args: {{sum: 101}}, expect: allow}}"));
    project.run(&["check", "-c", "other.yaml"]).await.expect(1, "No fix:");
}

#[tokio::test]
async fn the_worst_case_gets_a_rule_that_holds() {
    let total =
        "total: {calls: warehouse/stock.modify, sum: args.quantity, above: 2000}, within: 1h}";
    let by_task = "rules:\n  - {name: cap, kind: budget, calls: warehouse/stock.modify, sum: args.quantity, limit: 2000, per: 1h, by: task}";
    for (assertion, rules, summary) in [
        (total, "rules:", "Add a rule of the kind `budget`"),
        (total, by_task, "Change `by` of the rule `cap`"),
        (
            "sequence: [warehouse/stock.query, warehouse/stock.modify], same: args.sku}",
            "rules:",
            "Add a rule of the kind `not_after`",
        ),
        (
            "reach: warehouse/stock.modify, when: context.args.quantity > 10 && !context.approved}",
            "rules:",
            "Add a rule of the kind `approval`",
        ),
    ] {
        let project = project_of(&PER_HOP.replace(MODIFY, assertion).replace("rules:", rules));
        let search = ["fuzz", "--worst-case", "--seed", "1", "--trials", "60", "--out", "out"];
        project.run(&search).await.expect(1, &format!("Fix: {summary}"));
        apply(
            &project,
            &serde_json::from_str::<Value>(&project.read("out/report.json")).unwrap()["findings"]
                [0]["fix"],
        );
        project.run(&search).await.expect(0, "No breach");
    }
}

#[tokio::test]
async fn a_rule_is_never_loosened_to_close_another_hole() {
    let total = "total: {calls: bank/refund, sum: args.amount";
    let project = Project::new(&format!(
        "agents:
  customer: {{auth: {{token: c}}, starts_tasks: true}}
  bank: {{url: 'http://127.0.0.1:1', protocol: jsonrpc, capabilities: {{refund: {{params: {{order: integer, amount: {{type: integer, minimum: 1}}}}}}}}}}
grants: {{from: customer, allow: bank/refund}}
rules:
  - {{name: per-order, kind: budget, calls: bank/refund, sum: args.amount, limit: 100, per: 30d, by: args.order}}
assert_never:
  - {{name: one-order, from: customer, {total}, above: 100}}, same: args.order}}
  - {{name: in-all, from: customer, {total}, above: 500}}}}
tests:
  - {{chain: customer, after: {{call: bank/refund, args: {{order: 1, amount: 80}}}}, call: bank/refund, args: {{order: 2, amount: 80}}, expect: allow}}"
    ));
    let search = ["fuzz", "--worst-case", "--seed", "1", "--trials", "100", "--out", "out"];
    project.run(&search).await.expect(1, "Fix: Add a rule of the kind `budget`");
    let found: Value = serde_json::from_str(&project.read("out/report.json")).unwrap();
    apply(&project, &found["findings"][0]["fix"]);
    project.run(&search).await.expect(0, "No breach");
}
