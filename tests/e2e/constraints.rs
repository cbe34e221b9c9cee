//! The `args` of a grant, and paths into the arguments in other rules.

use serde_json::{Value, json};

use crate::support::{Bank, Gateway, Project, Upstream};

#[tokio::test]
async fn a_constraint_admits_what_it_names_and_nothing_that_only_looks_like_it() {
    let tools = Upstream::always_ok().await;
    let gateway = Gateway::start(&format!(
        "agents:
  ann: {{auth: {{token: ann-token}}, starts_tasks: true}}
  tools:
    url: {}
    protocol: jsonrpc
    capabilities: {{read: {{}}, fetch: {{}}, send: {{}}, pay: {{params: {{currency: string}}, optional: currency}}}}
grants:
  - {{from: ann, allow: tools/read, args: {{path: {{under: /docs}}}}}}
  - {{from: ann, allow: tools/fetch, args: {{url: {{host: [docs.example, '*.wiki.example']}}}}}}
  - {{from: ann, allow: tools/send, args: {{'message.to[].email': {{domain: shop.example}}}}}}
  - {{from: ann, allow: tools/pay, args: {{currency: {{one_of: [EUR]}}}}}}",
        tools.url
    ))
    .await;
    let to = |emails: &[&str]| json!({"message": {"to": emails.iter().map(|it| json!({"email": it})).collect::<Value>()}});
    for (method, args, is_allowed) in [
        ("read", json!({"path": "/docs/a/b"}), true),
        ("read", json!({"path": ["/docs/a", "/docs"]}), true),
        ("read", json!({"path": ["/docs/a", "/etc"]}), false),
        ("read", json!({"path": "/docs-private/a"}), false),
        ("read", json!({"path": "/docs/%2e%2e/secret"}), false),
        ("read", json!({"path": 7}), false),
        ("read", json!({}), false),
        ("read", json!({"path": []}), false),
        ("fetch", json!({"url": "https://docs.example/ https://evil.example"}), false),
        ("fetch", json!({"url": "https://DOCS.example/a?b"}), true),
        ("fetch", json!({"url": "http://en.wiki.example"}), true),
        ("fetch", json!({"url": "https://docs.example@evil.example/"}), false),
        ("fetch", json!({"url": "https://docs.example.evil.example/"}), false),
        ("fetch", json!({"url": "file://docs.example/etc/passwd"}), false),
        ("send", to(&["a@shop.example", "B@Shop.example"]), true),
        ("send", to(&["a@shop.example", "e@evil.example"]), false),
        ("send", to(&["e@evil.example,a@shop.example"]), false),
        ("pay", json!({"currency": "EUR"}), true),
        ("pay", json!({}), true),
        ("pay", json!({"currency": "eur"}), false),
    ] {
        let before = tools.count();
        let reply = gateway.post("tools").by("ann").rpc(method, args.clone()).send().await;
        let expected = if is_allowed { ("ok", 1) } else { ("NOT_ALLOWED", 0) };
        assert_eq!((reply.code(), tools.count() - before), expected, "{args}");
    }
}

#[tokio::test]
async fn a_budget_adds_up_a_list_and_a_rate_counts_each_of_its_elements() {
    let bank = Bank::open(
        "rules:
  - {name: total, kind: budget, calls: bank/pay, sum: 'args.lines[].cents', limit: 100, per: 1h}
  - {name: each, kind: rate, calls: bank/cancel, by: args.order.ids, limit: 1, per: 1h}",
    )
    .await;
    let pay = |first: u8, second: u8| {
        bank.call("pay", json!({"lines": [{"cents": first}, {"cents": second}]}))
    };
    bank.expect_refused(pay(60, 60), "RATE_LIMITED").await;
    bank.expect_allowed(pay(40, 50)).await;
    bank.expect_refused(pay(5, 6), "RATE_LIMITED").await;
    let cancel = |ids: Value| bank.call("cancel", json!({"order": {"ids": ids}}));
    bank.expect_allowed(cancel(json!(["a", "b"]))).await;
    bank.expect_refused(cancel(json!(["c", "b"])), "RATE_LIMITED").await;
    bank.expect_allowed(cancel(json!(["c"]))).await;
}

#[tokio::test]
async fn check_warns_of_a_like_that_should_be_a_constraint() {
    let project = Project::new(
        r#"agents:
  ann: {auth: {token: ann-token}, starts_tasks: true}
  web: {url: 'http://127.0.0.1:1', protocol: jsonrpc, capabilities: {fetch: {params: {url: string}}}}
grants: {from: ann, allow: web/fetch, when: 'context.args.url like "https://docs.example*"'}"#,
    );
    project.run(&["check"]).await.expect(0, "host");
}
