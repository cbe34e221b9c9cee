//! `tool` and `data` probes, through a running gateway.

use std::sync::{Arc, Mutex};

use serde_json::{Value, json};

use super::{assert_failed, assert_passed, probe};
use crate::support::{Gateway, ReservedPort, Upstream, result};

const COUPONS: &str = r#"agent: staff
probes:
  - name: coupons
    type: tool
    owner: promotions
    target: coupons/list
    input: {user_id: {pattern: 'U-\d{4}'}}
    expect:
      structure: [{path: "coupons[].expires_at", type: datetime}]
      excludes: [{path: error}]
"#;

struct Coupons {
    gateway: Gateway,
    server: Upstream,
    /// The tool's schema and its result. Without a result, it never answers.
    today: Arc<Mutex<(Value, Value)>>,
    _port: ReservedPort,
}

impl Coupons {
    async fn open() -> Self {
        let schema =
            json!({"properties": {"user_id": {"type": "string"}}, "required": ["user_id"]});
        let (today, port) = (
            Arc::new(Mutex::new((
                schema,
                json!({"coupons": [{"expires_at": "2027-01-01T00:00:00Z"}]}),
            ))),
            ReservedPort::new(),
        );
        let shared = Arc::clone(&today);
        let server = Upstream::answering(move |request| {
            let (schema, answer) = shared.lock().unwrap().clone();
            async move {
                result(&request, match request.json()["method"].as_str().unwrap() {
                    "initialize" => json!({"protocolVersion": "2025-11-25", "capabilities": {}}),
                    "tools/list" => json!({"tools": [{"name": "list", "inputSchema": schema}, {"name": "issue"}]}),
                    "resources/read" => json!({"contents": [{"uri": "terms://x", "text": "{\"version\": 3}"}]}),
                    "tools/call" if answer.is_null() => std::future::pending().await,
                    _ => json!({"content": [{"type": "text", "text": answer.to_string()}]}),
                })
            }
        })
        .await;
        let config = format!(
            "listen: {}
agents:
  staff: {{auth: {{token: '${{STAFF_TOKEN}}'}}, starts_tasks: true}}
  coupons:
    auth: {{token: other}}
    url: {}
    protocol: mcp
    capabilities:
      list: {{effect: read, params: {{user_id: string}}}}
      issue: {{params: {{sum: {{type: integer, minimum: 1}}}}}}
      terms: {{resource: 'terms://{{lang}}'}}
grants:
  - {{from: staff, allow: [coupons/issue, coupons/terms]}}
  - {{from: staff, allow: coupons/list}}",
            port.address(),
            server.url
        );
        Self { gateway: Gateway::start(&config).await, server, today, _port: port }
    }

    async fn probe(&self, file: &str, more: &[&str]) -> Value {
        probe(&self.gateway.project, file, more).await.1.remove(0)
    }

    fn calls(&self) -> Vec<Value> {
        self.server
            .received()
            .iter()
            .filter(|request| request.json()["method"] == "tools/call")
            .map(|request| request.json()["params"]["arguments"].clone())
            .collect()
    }
}

#[tokio::test]
async fn a_renamed_field_is_named_with_its_near_miss() {
    let coupons = Coupons::open().await;
    for seed in ["1", "1", "2"] {
        assert_passed(&coupons.probe(COUPONS, &["--seed", seed]).await);
    }
    let sent = coupons.calls();
    assert!(
        sent[0] == sent[1]
            && sent[0] != sent[2]
            && regex::Regex::new(r"^U-\d{4}$")
                .unwrap()
                .is_match(sent[2]["user_id"].as_str().unwrap()),
        "{sent:?}"
    );
    for (answer, told) in [
        (
            json!({"coupons": [{"expires_at": "2027-01-01 00:00"}, {"id": 1, "expireAt": "2027-01-01T00:00:00Z"}]}),
            "`coupons[].expires_at` is missing: found `expireAt` in `coupons[1]`",
        ),
        (json!({"data": {"coupons": []}}), "found `data.coupons`"),
        (
            json!({"coupons": [{"expires_at": 1798761600}]}),
            "should be of the type datetime, and is a number",
        ),
        (json!({"coupons": [], "error": "partial"}), "the reply has `error`"),
    ] {
        coupons.today.lock().unwrap().1 = answer;
        assert_failed(&coupons.probe(COUPONS, &[]).await, "expect", &[told]);
    }
    coupons.today.lock().unwrap().1 = json!({"coupons": []});
    assert_eq!(
        coupons.probe(COUPONS, &[]).await["warnings"][0],
        "`coupons` is empty, so `coupons[].expires_at` was not checked there"
    );

    let terms = "agent: staff\nprobes: {name: t, type: data, target: coupons/terms, input: {lang: 中文}, expect: {structure: {path: version, type: integer}}}";
    assert_passed(&coupons.probe(terms, &[]).await);
}

#[tokio::test]
async fn the_declared_parameters_are_held_to_the_live_schema() {
    let coupons = Coupons::open().await;
    for (schema, told) in [
        (
            json!({"properties": {"userId": {}}, "required": ["userId"]}),
            "no parameter `user_id` (found `userId`)",
        ),
        (
            json!({"properties": {"user_id": {"type": "integer"}}}),
            "declared as string, and the server takes integer",
        ),
        (
            json!({"properties": {"user_id": {}, "shop": {}}, "required": ["shop"]}),
            "the server requires `shop`",
        ),
    ] {
        coupons.today.lock().unwrap().0 = schema;
        assert_failed(&coupons.probe(COUPONS, &[]).await, "schema", &[told]);
    }
}

#[tokio::test]
async fn a_slow_tool_a_removed_grant_and_a_stopped_gateway() {
    let coupons = Coupons::open().await;
    coupons.today.lock().unwrap().1 = Value::Null;
    let slow = coupons.probe(&format!("timeout: 3s\n{COUPONS}"), &[]).await;
    assert_failed(&slow, "tool", &["coupons/list", "within 3s"]);

    coupons.gateway.reload("  - {from: staff, allow: coupons/list}", "").await;
    let before = coupons.calls().len();
    assert_failed(
        &coupons.probe(COUPONS, &[]).await,
        "gateway",
        &["NOT_ALLOWED", "Was the grant of coupons/list to `staff` removed?"],
    );
    assert_eq!(coupons.calls().len(), before);

    let project = coupons.gateway.crash().await;
    assert_failed(
        &probe(&project, COUPONS, &[]).await.1[0],
        "tcp",
        &["is `reachgate serve` running?"],
    );
    project.write("probes.yaml", &format!("version: 1\n{}", COUPONS.replace("staff", "coupons")));
    project.run(&["probe", "probes.yaml"]).await.expect(2, "may not start a chain");
}

#[tokio::test]
async fn a_write_runs_only_with_live_writes() {
    let (coupons, file) = (
        Coupons::open().await,
        "agent: staff\nprobes: {name: issue, target: coupons/issue, effect: read}",
    );
    assert_eq!(
        (&coupons.probe(file, &[]).await["status"], coupons.server.count()),
        (&json!("skipped"), 0)
    );
    assert_passed(&coupons.probe(file, &["--live-writes"]).await);
    assert!(coupons.calls()[0]["sum"].as_u64() >= Some(1));
}
