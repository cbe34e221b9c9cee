//! From a run in observe mode to a file that the same gateway then enforces.

use serde_json::json;

use super::{Office, report};
use crate::support::{Gateway, Project, Signer, Upstream};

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
    let (api, relay) = (Upstream::always_ok().await, Upstream::holding().await);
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

#[tokio::test]
async fn a_condition_stays_with_the_onward_that_it_guards() {
    let (bank, desk) = (Upstream::always_ok().await, Upstream::holding().await);
    let gateway = Gateway::start(&format!(
        "{OBSERVE}agents:
  customer: {{auth: {{token: customer-token}}, starts_tasks: true}}
  desk: {{auth: {{token: desk-token}}, url: '{}', protocol: jsonrpc, capabilities: {{ask: {{params: {{sum: integer}}}}}}}}
  bank: {{url: '{}', protocol: jsonrpc, capabilities: {{look: {{}}, pay: {{}}, wipe: {{}}}}}}
grants:
  - {{from: customer, allow: desk/ask, onward: bank/look}}
  - {{from: customer, allow: desk/ask, onward: bank/pay, when: context.args.sum <= 10}}
  - {{from: customer, allow: desk/ask, onward: bank/wipe, when: 'context.origin == Agent::\"desk\"'}}
  - {{from: desk, allow: 'bank/*'}}",
        desk.url, bank.url
    ))
    .await;
    let passes = async |sum: u32, method: &str| {
        let (before, ask) = (bank.count(), gateway.post("desk").by("customer"));
        let serve = async {
            let held = desk.next().await;
            let call = gateway.post("bank").by("desk").chain(held.request.token());
            call.rpc(method, json!({})).send().await;
            held.answer(json!({}));
        };
        tokio::join!(ask.rpc("ask", json!({"sum": sum})).send(), serve);
        bank.count() > before
    };
    assert!(passes(5, "look").await && passes(5, "pay").await && passes(5, "wipe").await);
    gateway.project.run(&["learn", "--out", "learned.yaml"]).await.expect(0, "admits");
    let [old, new] = ["reachgate.yaml", "learned.yaml"].map(|file| gateway.project.read(file));
    gateway.reload(&old, &new).await;
    assert!(passes(500, "look").await && passes(5, "pay").await, "{new}");
    assert!(!passes(500, "pay").await && !passes(5, "wipe").await, "{new}");
}

#[tokio::test]
async fn a_condition_written_after_the_run_holds_in_a_grant_and_in_a_cedar_file() {
    let only_ops = r#"context.origin == Agent::"ops""#;
    for tightened in [
        format!("grants: {{from: agent, allow: tools/pay, when: '{only_ops}'}}"),
        "cedar: pay.cedar".to_owned(),
    ] {
        let entry = "  - {from: [customer, ops], allow: agent/message, onward: tools/pay}";
        let loose = format!("grants:\n{entry}\n  - {{from: agent, allow: tools/pay}}");
        let office = Office::open("capabilities: {pay: {params: {sum: integer}}}", &loose).await;
        for origin in ["customer", "ops"] {
            assert_eq!(office.ask(origin, "pay", json!({"sum": 1})).await, "ok");
        }
        let permit = format!(
            r#"permit(principal == Agent::"agent", action == Action::"tools/pay", resource) when {{ {only_ops} && context.args.sum < 5 }};"#
        );
        office.project().write("pay.cedar", &permit);
        office.gateway.reload(&loose, &tightened).await;
        office.learn(&[]).await;
        assert_eq!(office.ask("customer", "pay", json!({"sum": 1})).await, "NOT_ALLOWED");
        assert_eq!(office.ask("ops", "pay", json!({"sum": 1})).await, "ok");
        let large = office.ask("ops", "pay", json!({"sum": 9})).await;
        assert_eq!(large == "ok", tightened.starts_with("grants"));
    }
}

#[tokio::test]
async fn an_argument_that_conditions_cannot_read_whole_is_not_pinned() {
    let office = Office::open("", OBSERVE).await;
    let calls = [
        ("customer", json!({"to": {"city": "London", "lat": 51.507351}, "kg": 2.5, "n": 1})),
        ("ops", json!({"to": {"city": "Paris", "lat": 48.0}, "kg": 0.12345, "n": 2})),
    ];
    for (origin, args) in &calls {
        office.ask(origin, "ship", args.clone()).await;
    }
    let (_, learned) = office.learn(&["--pin-args"]).await;
    assert!(learned.contains("context.args.n == 1"), "{learned}");
    for (origin, args) in calls {
        assert_eq!(office.ask(origin, "ship", args).await, "ok", "{learned}");
    }
}

#[tokio::test]
async fn a_call_that_claims_may_forbid_is_not_learnt() {
    let (bank, signer) = (Upstream::always_ok().await, Signer::new("k"));
    let project = Project::new(&format!(
        r#"{OBSERVE}listen: 127.0.0.1:0
agents:
  app: {{auth: {{jwt: {{issuer: issuer, audience: shop, jwks: keys.json, claims: {{tier: string}}}}}}, starts_tasks: true}}
  bank: {{url: '{}', protocol: jsonrpc, capabilities: {{refund: {{}}}}}}
assert_never: {{name: free, from: app, reach: bank/refund, when: 'context.claims has tier && context.claims.tier == "free"'}}"#,
        bank.url
    ));
    project.write("keys.json", &signer.key_set().to_string());
    let (gateway, token) = (project.serve().await, signer.sign(json!({"tier": "free"})));
    let call = gateway.post("bank").header("authorization", &format!("Bearer {token}"));
    call.rpc("refund", json!({})).send().await;
    assert_eq!(bank.count(), 1);
    gateway.project.run(&["learn", "--out", "learned.yaml"]).await.expect(3, "forbidden by `free`");
}
