//! What a change does to each origin, and to recorded calls.

use serde_json::json;

use super::{NARROWED, Office, PER_HOP, column, project_of, report};

#[tokio::test]
async fn reach_gained_lost_and_on_other_terms() {
    let project = project_of(NARROWED);
    project.write("loose.yaml", PER_HOP);
    let (status, closing) = report(&project, &["diff", "loose.yaml", "reachgate.yaml"]).await;
    let lost = json!([{"origin": "customer", "gained": [], "lost": ["warehouse/stock.modify"], "changed": [], "on_conditions": []}]);
    assert_eq!((status, &closing["origins"]), (0, &lost));
    project
        .run(&["diff", "reachgate.yaml", "loose.yaml"])
        .await
        .expect(0, "+ gained warehouse/stock.modify, on conditions");
    project
        .run(&["diff", "reachgate.yaml", "reachgate.yaml"])
        .await
        .expect(0, "the same as before");
    for (old, new, told) in [
        ("<= 1000", "<= 5000", "warehouse/stock.modify: the conditions have changed"),
        (", when: \"context.args.quantity <= 1000\"", "", "it no longer has conditions"),
        ("limit: 60", "limit: 600", "the rule `stock-rate` has changed"),
        ("minimum: 0", "minimum: -5", "the capability `warehouse/stock.modify` has changed"),
    ] {
        project.write("new.yaml", &NARROWED.replace(old, new));
        project.run(&["diff", "reachgate.yaml", "new.yaml"]).await.expect(0, told);
    }
}

#[tokio::test]
async fn recorded_calls_are_decided_again_with_their_rules() {
    let policy = "grants:
  - {from: [customer, ops], allow: agent/message, onward: 'tools/*'}
  - {from: agent, allow: tools/pay, when: context.args.sum <= 100}";
    let office = Office::open(
        "capabilities: {pay: {params: {sum: integer, pin: integer}, redact: pin}}",
        policy,
    )
    .await;
    for (origin, sum) in [("customer", 10), ("customer", 60), ("ops", 70), ("ops", 500)] {
        office.ask(origin, "pay", json!({"sum": sum, "pin": 1})).await;
    }
    let (project, records) = (office.project(), office.project().records().await);
    let decide = async |old: &str, new: &str| {
        project.write("new.yaml", &project.read("reachgate.yaml").replace(old, new));
        report(project, &["diff", "reachgate.yaml", "new.yaml", "--audit"]).await.1["audit"].clone()
    };
    assert_eq!(
        decide("100", "100").await,
        json!({"calls": 8, "different": 0, "shifts": [], "unsure": {}})
    );
    let ids = |positions: &[usize]| {
        json!(positions.iter().map(|position| &records[*position]["call"]).collect::<Vec<_>>())
    };
    assert_eq!(column(&decide("<= 100", "<= 50").await["shifts"], "calls"), [ids(&[3]), ids(&[5])]);
    assert_eq!(column(&decide("<= 100", "<= 500").await["shifts"], "after"), ["allow"]);
    assert_eq!(
        column(&decide("[customer, ops]", "customer").await["shifts"], "calls"),
        [ids(&[4, 6]), ids(&[5])]
    );

    let budget = "rules: {name: cap, kind: budget, calls: tools/pay, sum: args.sum, limit: 100, per: 1h}\ngrants:";
    let shifts = &decide("grants:", budget).await["shifts"];
    assert_eq!(
        (column(shifts, "calls"), &shifts[0]["code"]),
        (vec![ids(&[5])], &json!("RATE_LIMITED"))
    );
    let hidden = decide("args.sum <= 100", "args.pin == 7").await;
    assert_eq!(
        (&hidden["different"], &hidden["unsure"]),
        (&json!(0), &json!({"the decision depends on an argument that the log hides": 4}))
    );
}

#[tokio::test]
async fn a_condition_on_the_way_a_redaction_and_a_shared_cedar_file_are_told() {
    let policy = "version: 1
cedar: more.cedar
agents:
  customer: {auth: {token: c}, starts_tasks: true}
  ops: {auth: {token: o}, starts_tasks: true}
  desk: {auth: {token: d}, url: 'http://127.0.0.1:1', protocol: jsonrpc, capabilities: {ask: {params: {amount: integer}}}}
  bank: {url: 'http://127.0.0.1:1', protocol: jsonrpc, capabilities: {refund: {params: {card: string}, redact: card}}}
grants:
  - {from: customer, allow: desk/ask}
  - {from: customer, allow: desk/ask, onward: bank/refund, when: context.args.amount <= 10}
  - {from: ops, allow: desk/ask, onward: bank/refund, when: context.args.amount <= 99}
  - {from: desk, allow: bank/refund}";
    let project = project_of(policy);
    project.write("more.cedar", "");
    for (old, new, told) in [
        ("<= 10", "<= 1000", "bank/refund: the conditions have changed"),
        (", redact: card", "", "the capability `bank/refund` has changed"),
        ("", "", "Both sides read the same more.cedar"),
    ] {
        project.write("new.yaml", &policy.replace(old, new));
        project.run(&["diff", "reachgate.yaml", "new.yaml"]).await.expect(0, told);
    }
    project.write("new.yaml", &policy.replace("<= 99", "<= 999"));
    let (_, compared) = report(&project, &["diff", "reachgate.yaml", "new.yaml"]).await;
    assert_eq!(column(&compared["origins"], "origin"), ["ops"]);
}
