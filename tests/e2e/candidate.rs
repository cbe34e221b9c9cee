use serde_json::{Value, json};

use crate::support::{Gateway, Project, Upstream, eventually};

async fn report_of(gateway: &Gateway, calls: u64) -> Value {
    let report = async || {
        Some(gateway.rollouts().await["candidate"].take()).filter(|report| report["calls"] == calls)
    };
    eventually("the comparison", report).await
}

#[tokio::test]
async fn a_candidate_changes_nothing_and_reports_where_it_differs() {
    let bank = Upstream::always_ok().await;
    let project = Project::new(&format!(
        "agents:
  ann: {{auth: {{token: ann-token}}, starts_tasks: true}}
  bank: {{url: '{}', protocol: jsonrpc, capabilities: {{look: {{effect: read}}, pay: {{}}, wipe: {{}}}}}}
admin: {{listen: '127.0.0.1:0', operators: {{oncall: {{token: oncall-token}}}}}}
grants: {{from: ann, allow: [bank/look, bank/pay]}}
",
        bank.url
    ));
    let next = project
        .read("reachgate.yaml")
        .replace("bank/look,", "bank/wipe,")
        .replace("ann-token", "'${NOT_SET}'")
        + "\nrules:
- {name: twice, kind: rate, calls: bank/pay, limit: 2, per: 1h}
- {name: alone, kind: concurrency, calls: bank/pay, limit: 1}
- {name: sure, kind: reconcile, calls: bank/pay}";
    project.write("next.yaml", &next);
    let gateway = project.serve_with(&["--candidate", "next.yaml"]).await;
    let call = async |method| gateway.post("bank").by("ann").rpc(method, json!({})).send().await;
    for (method, code) in
        [("look", "ok"), ("pay", "ok"), ("pay", "ok"), ("pay", "ok"), ("wipe", "NOT_ALLOWED")]
    {
        assert_eq!(call(method).await.code(), code);
    }
    assert_eq!(bank.count(), 4);

    let report = report_of(&gateway, 5).await;
    let words = |shift: &Value| {
        ["capability", "before", "after", "code"].map(|key| shift[key].as_str().unwrap()).join(" ")
    };
    let shifts: Vec<_> = report["shifts"].as_array().unwrap().iter().map(words).collect();
    assert_eq!(
        shifts,
        [
            "bank/look allow deny NOT_ALLOWED",
            "bank/pay allow deny RATE_LIMITED",
            "bank/wipe deny allow NOT_ALLOWED"
        ]
    );
    assert_eq!(report["different"], 3);
    gateway.wait_for_log("the candidate policy decides differently on ann → bank/pay", 1).await;
    gateway
        .run_as_operator("oncall", &["rollout", "status"])
        .await
        .expect(0, "differs on 3 of 5 calls");
    assert_eq!(
        gateway.metric(r#"candidate_decisions_total{candidate="deny",current="allow"}"#).await,
        Some(2.0)
    );

    gateway.project.write("next.yaml", "agents: [");
    gateway.wait_for_log("the old candidate stays", 1).await;
    gateway.reload("bank/look,", "bank/wipe,").await;
    assert_eq!(call("wipe").await.code(), "ok");
    assert_eq!(report_of(&gateway, 1).await["different"], 0);
}

#[tokio::test]
async fn a_bad_candidate_keeps_the_gateway_from_starting() {
    let project = Project::new("agents: {ann: {auth: {token: ann-token}}}");
    project.run(&["serve", "--candidate", "next.yaml"]).await.expect(2, "next.yaml");
}
