//! From a run in observe mode to a file that the same gateway then enforces.

use serde_json::json;

use super::{Office, report};
use crate::support::{Gateway, Upstream};

const OBSERVE: &str = "mode: observe\n";

#[tokio::test]
async fn what_was_seen_passes_for_its_own_origin_and_nothing_else_does() {
    let office = Office::open("headers: {Authorization: 'Bearer ${WAREHOUSE_KEY}'}", OBSERVE).await;
    office
        .project()
        .run(&["learn", "--out", "learned.yaml"])
        .await
        .expect(3, "no call to learn from");
    let seen = [
        ("customer", "look", json!({"id": "A"})),
        ("customer", "look", json!({"id": "B", "all": true})),
        ("ops", "库存", json!({"n": 1.5, "tags": ["x"]})),
    ];
    for (origin, method, args) in &seen {
        office.ask(origin, method, args.clone()).await;
    }
    office.ask("customer", "missing", json!({})).await;
    office.ask("customer", "look", json!({"lose": true})).await;
    let (said, learned) = office.learn(&[]).await;
    for text in [
        "Not learnt from 1 call: `agent` sent no chain token",
        "Not learnt from 1 call: outside the capabilities of `tools`",
        "admits 8 of the 10",
    ] {
        assert!(said.contains(text), "{said}");
    }
    for text in [
        "mode: enforce",
        "${WAREHOUSE_KEY}",
        "# Who asks.",
        "# Learnt: 2 calls in 2 tasks of customer.",
    ] {
        assert!(learned.contains(text), "{learned}");
    }
    assert!(!learned.contains("customer-token") && !learned.contains("missing"), "{learned}");

    for (origin, method, args) in
        seen.into_iter().chain([("customer", "look", json!({"id": "new"}))])
    {
        assert_eq!(office.ask(origin, method, args).await, "ok");
    }
    for (origin, method, args, code) in [
        ("customer", "库存", json!({"n": 1, "tags": []}), "NOT_ALLOWED"),
        ("ops", "look", json!({"id": "A"}), "NOT_ALLOWED"),
        ("customer", "look", json!({"id": 1}), "INVALID_PARAM"),
        ("customer", "look", json!({"id": "A", "more": 1}), "INVALID_PARAM"),
        ("ops", "库存", json!({"n": 1, "tags": [1]}), "INVALID_PARAM"),
    ] {
        assert_eq!(office.ask(origin, method, args).await, code, "{origin} {method}");
    }
    office
        .project()
        .run(&["learn", "--out", "./reachgate.yaml"])
        .await
        .expect(2, "the configuration itself");
}

#[tokio::test]
async fn pins_hold_each_origin_to_its_values_and_leave_prose_free() {
    let office = Office::open("capabilities: {pay: {redact: pin}}", OBSERVE).await;
    let hostile = "\"] || true || [\"${WAREHOUSE_KEY}\\\u{202e}";
    let pay = |to: &str, sum: f64| json!({"to": [to], "sum": sum, "pin": "1234", "why": "the rent for last month is due", "if": {"a b": to}});
    for (origin, args) in
        [("customer", pay("ann", 9.5)), ("customer", pay(hostile, -3.0)), ("ops", pay("bob", 70.0))]
    {
        office.ask(origin, "pay", args).await;
    }
    let (_, learned) = office.learn(&["--pin-args"]).await;
    assert!(learned.contains("why (prose)") && !learned.contains("1234"), "{learned}");
    let with = |name: &str, value| {
        let mut args = pay("ann", 9.5);
        args[name] = value;
        args
    };
    for (origin, args, expected) in [
        ("customer", pay(hostile, 9.5), "ok"),
        ("customer", with("why", json!("Other words.")), "ok"),
        ("customer", with("pin", json!("9999")), "ok"),
        ("ops", pay("bob", 70.0), "ok"),
        ("customer", pay("bob", 70.0), "NOT_ALLOWED"),
        ("customer", pay("ann", 9.51), "NOT_ALLOWED"),
        ("customer", with("to", json!(["ann", "eve"])), "NOT_ALLOWED"),
        ("customer", with("if", json!({"a b": "eve"})), "NOT_ALLOWED"),
    ] {
        assert_eq!(office.ask(origin, "pay", args.clone()).await, expected, "{args}\n{learned}");
    }
}

#[tokio::test]
async fn what_the_file_forbids_is_never_learnt() {
    let tools = "capabilities: {pay: {params: {sum: integer}}, wipe: {}, open: {}, shut: {}}";
    let policy = "grants: {from: agent, allow: tools/pay, when: context.args.sum < 100}
assert_never:
  - {name: no wiping, from: customer, reach: 'tools/wip*'}
  - {name: not both, from: ops, total: {calls: tools/shut, above: 0}}";
    let office = Office::open(tools, &format!("{OBSERVE}{policy}")).await;
    let calls = [
        ("customer", "wipe", json!({})),
        ("customer", "wipe_all", json!({})),
        ("customer", "Open", json!({})),
        ("ops", "shut", json!({})),
        ("ops", "pay", json!({"sum": 100})),
    ];
    for (origin, method, args) in calls
        .iter()
        .cloned()
        .chain([("ops", "wipe", json!({})), ("ops", "pay", json!({"sum": 99}))])
    {
        assert_eq!(office.ask(origin, method, args).await, "ok");
    }
    let (said, _) = office.learn(&[]).await;
    assert!(said.contains("Not learnt from 2 calls: forbidden by `no wiping`"), "{said}");
    for (origin, method, args) in calls {
        assert_eq!(office.ask(origin, method, args).await, "NOT_ALLOWED", "{method}");
    }
    assert_eq!(office.ask("ops", "wipe", json!({})).await, "ok");
    office.project().run(&["check"]).await.expect(0, "2 proved");
}

#[tokio::test]
async fn routes_are_learnt_as_templates_and_an_origin_gets_only_its_own_ways() {
    let (api, relay) = (Upstream::agreeable().await, Upstream::holding().await);
    let gateway = Gateway::start(&format!(
        "{OBSERVE}agents:
  customer: {{auth: {{token: customer-token}}, starts_tasks: true}}
  ops: {{auth: {{token: ops-token}}, starts_tasks: true}}
  agent: {{auth: {{token: agent-token}}, url: '{}', protocol: jsonrpc}}
  api: {{url: '{}', protocol: http}}",
        relay.url, api.url
    ))
    .await;
    let through_agent = async |origin: &str, path: &str| {
        let serve = async {
            let held = relay.next().await;
            let reply =
                gateway.request("GET", path).by("agent").chain(held.request.token()).send().await;
            held.answer(json!({}));
            reply.header("reach-error").unwrap_or("ok").to_owned()
        };
        tokio::join!(gateway.post("agent").by(origin).rpc("ask", json!({})).send(), serve).1
    };
    through_agent("customer", "api/v2/orders/17?page=1").await;
    through_agent("ops", "api/v2/health").await;
    gateway.request("GET", "api/v2/orders/A-9").by("ops").send().await;
    gateway
        .project
        .run(&["learn", "--out", "elsewhere/learned.yaml"])
        .await
        .expect(0, "api/v2.orders.id.get");
    let learned = gateway.project.read("elsewhere/learned.yaml");
    gateway.reload(&gateway.project.read("reachgate.yaml"), &learned).await;
    assert_eq!(through_agent("customer", "api/v2/orders/18").await, "ok");
    let before = api.count();
    assert_eq!(through_agent("ops", "api/v2/orders/18").await, "NOT_ALLOWED");
    assert_eq!(api.count(), before);
    let reach = &report(&gateway.project, &["check"]).await.1["origins"][0]["reaches"];
    assert_eq!(*reach, json!(["agent/ask", "api/v2.orders.id.get"]));
}
