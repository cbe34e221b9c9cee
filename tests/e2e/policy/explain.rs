//! Each step of a decision, for a call that is imagined and for one that was recorded.

use serde_json::{Value, json};

use super::{NARROWED, Office, project_of, report};

/// `step verdict place`, for each step.
fn steps(explanation: &Value) -> Vec<String> {
    let told = |step: &Value| {
        format!(
            "{} {} {}",
            step["step"],
            step["verdict"],
            step["places"][0].as_str().unwrap_or("").replace("reachgate.yaml", "")
        )
    };
    explanation["steps"]
        .as_array()
        .unwrap()
        .iter()
        .map(|step| told(step).replace('"', "").trim().to_owned())
        .collect()
}

#[tokio::test]
async fn every_step_has_its_verdict_and_its_line() {
    let project = project_of(NARROWED);
    let ask = |chain, args| {
        ["explain", "--chain", chain, "--call", "warehouse/stock.modify", "--args", args]
    };
    let (_, refused) =
        report(&project, &ask("customer,guide,inventory", r#"{"sku": "SKU-1", "quantity": 1001}"#))
            .await;
    let expected = [
        "chain pass :7",
        "classify pass :22",
        "grant pass :36",
        "onward fail :32",
        "onward fail :33",
        "parameters pass :25",
        "condition fail :36",
        "rule skip :39",
    ];
    assert_eq!(steps(&refused), expected);
    assert_eq!(refused["path"][2]["code"], "NOT_ALLOWED");

    project
        .run(&ask("ops, inventory", r#"{"sku": "SKU-1", "quantity": 1}"#))
        .await
        .expect(0, "Decision: allow");
    project.run(&ask("ops,inventory", r#"{"sku": 1}"#)).await.expect(0, "FAIL  parameters");
    project.run(&ask("customer,inventory", "{}")).await.expect(0, "The chain stops at hop 1 of 2");
    project.run(&ask("inventory", "{}")).await.expect(0, "Decision: deny BAD_CHAIN");
    project.run(&ask("ops,inventory", "[1]")).await.expect(2, "write an object");
    project.run(&ask("ops,inventroy", "{}")).await.expect(2, "did you mean `inventory`?");
}

#[tokio::test]
async fn a_recorded_call_is_explained_with_what_the_rules_remembered() {
    let policy = "grants:
  - {from: '*', allow: agent/message, onward: tools/pay}
  - {from: agent, allow: tools/pay}
rules: {name: once, kind: rate, calls: tools/pay, limit: 1, per: 1h}";
    let office =
        Office::open("capabilities: {pay: {params: {pin: integer}, redact: pin}}", policy).await;
    for expected in ["ok", "RATE_LIMITED"] {
        assert_eq!(office.ask("customer", "pay", json!({"pin": 4242})).await, expected);
    }
    let (project, last) = (office.project(), office.gateway.last_record().await);
    let id = last["call"].as_str().unwrap();
    let (_, explained) = report(project, &["explain", id]).await;
    assert_eq!(steps(&explained)[3..], ["onward pass :10", "parameters pass :8", "rule fail :12"]);
    assert_eq!(
        (&explained["path"][1]["code"], &explained["path"][1]["args"]),
        (&json!("RATE_LIMITED"), &json!({"pin": "[redacted]"}))
    );

    office.gateway.reload(", onward: tools/pay", "").await;
    let later = project.run(&["explain", id]).await;
    for text in ["Recorded: deny RATE_LIMITED by rule once", "FAIL  onward", "The file has changed"]
    {
        later.expect(0, text);
    }
    project.run(&["explain", "c-0"]).await.expect(2, "no call `c-0`");
}
