//! Tests of loading a configuration, and of the errors that it reports.

use std::path::Path;
use std::sync::Arc;

use reachgate_core::document::{Document, Variables};
use reachgate_core::policy::Policy;
use reachgate_core::test_plan::TestPlan;
use reachgate_core::yaml::{Diagnostic, Source};

use super::Deployment;

/// Loads `text` with every variable set to `secret-of-NAME`, except those named `UNSET…`.
fn load(text: &str) -> Result<Arc<Policy>, Diagnostic> {
    load_in(text, Path::new(""))
}

fn load_in(text: &str, folder: &Path) -> Result<Arc<Policy>, Diagnostic> {
    let source = Source::new("reachgate.yaml", text);
    let document =
        Document::parse(source, &folder.join("reachgate.yaml"), Variables::from_fn(variable))?;
    let Deployment { policy, .. } = Deployment::read(&document)?;
    TestPlan::read(&document, &policy).map(|_| policy)
}

fn variable(name: &str) -> Option<String> {
    (!name.starts_with("UNSET")).then(|| format!("secret-of-{name}"))
}

const SHOP: &str = r#"version: 1
agents:
  customer: {auth: {token: "${CUSTOMER}"}, starts_tasks: true}
  guide: {auth: {token: "${GUIDE}"}, url: "http://127.0.0.1:1", protocol: a2a}
  shop:
    url: http://127.0.0.1:2
    protocol: jsonrpc
    capabilities:
      query: {method: stock, match: {action: query}, effect: read}
      modify:
        method: stock
        match: {action: modify}
        params:
          quantity: {type: integer, minimum: 0}
          price: {maximum: 100}
          reason: {enum: [recount, damage]}
        optional: [price, reason]
grants:
  - {from: customer, allow: guide/message, onward: shop/query}
  - {from: guide, allow: shop/modify, when: "context.args.quantity <= 9"}
rules:
  - {name: pace, kind: rate, calls: "shop/*", limit: 5, per: 1m, by: caller}
assert_never:
  - {name: never, from: customer, reach: shop/modify}
fuzz:
  entries: {as: customer, call: guide/message, prompts: 有货吗？}
"#;

fn load_error(text: &str) -> String {
    load(text).err().unwrap_or_else(|| panic!("this should not load:\n{text}")).to_string()
}

#[test]
fn an_error_shows_file_line_excerpt_and_suggestion() {
    let expected = "\
unknown key `onwards`
  --> reachgate.yaml:19:44
   |
19 |   - {from: customer, allow: guide/message, onwards: shop/query}
   |                                            ^^^^^^^
  help: did you mean `onward`?";
    assert_eq!(load_error(&SHOP.replace("onward:", "onwards:")), expected);
}

#[test]
fn each_mistake_is_named_at_its_line() {
    const PACE: &str = r#"kind: rate, calls: "shop/*", limit: 5, per: 1m, by: caller"#;
    #[rustfmt::skip]
    let cases = [
        ("version: 1", "version: 2", 1, "cannot read version 2"),
        ("${GUIDE}", "${UNSET_ONE}", 4, "`UNSET_ONE` is not set"),
        ("${GUIDE}", "${GUIDE:-x}", 4, "does not start a reference"),
        ("\"${GUIDE}\"", "${GUIDE}", 4, "put quotes around"),
        ("${GUIDE}", "${CUSTOMER}", 4, "the same token"),
        ("protocol: a2a", "protocol: a2a, starts_tasks: true", 4, "second identity"),
        ("protocol: a2a", "protocol: a2a, allow_asks: roots", 4, "only with `protocol: mcp`"),
        ("protocol: a2a", "protocol: a2a, allow_webhooks: hooks.example", 4, "not an http"),
        ("protocol: a2a", "protocol: a2a, headers: {X-User: '{{user}}'}", 4, "only {{subject}}"),
        ("protocol: a2a", "protocol: a2a, tls: {ca: ca.pem}", 4, "no file ca.pem"),
        ("url: \"http://127.0.0.1:1\", protocol: a2a", "command: no-such-program --flag, capabilities: {message: {effect: delegate}}", 4, "no program"),
        ("{token: \"${GUIDE}\"}", "{certificate: guide.internal}", 4, "client_ca"),
        ("{token: \"${GUIDE}\"}", "{token: a, certificate: b}", 4, "exactly one"),
        ("{token: \"${GUIDE}\"}", "{jwt: {issuer: i, audience: a, jwks: 'http://keys.example'}}", 4, "over https"),
        ("args.quantity <= 9", "claims.tier == \\\"gold\\\"", 20, "under `claims`"),
        ("protocol: a2a", "protocol: A2A", 4, "did you mean `a2a`?"),
        (", protocol: a2a", "", 4, "no `protocol`"),
        ("http://127.0.0.1:2", "127.0.0.1:2", 6, "not an http or https address"),
        ("http://127.0.0.1:2", "http://127.0.0.1:99999", 6, "not an http or https address"),
        ("    protocol: jsonrpc", "\tprotocol: jsonrpc", 7, "indent with ordinary spaces"),
        ("protocol: jsonrpc", "protocol:\u{a0}jsonrpc", 7, "no-break space"),
        ("version: 1", "```yaml\nversion: 1", 1, "Markdown"),
        ("protocol: jsonrpc", "protocol: http", 9, "not a route"),
        ("{action: query}", "{action: [a, b]}", 9, "`enum`"),
        ("{action: modify}", "{kind: modify}", 10, "could fit both"),
        ("minimum: 0", "minimun: 0", 14, "did you mean `minimum`?"),
        ("type: integer", "type: string", 14, "`minimum` has no effect"),
        ("{maximum: 100}", "{pattern: '(?=a)'}", 15, "look-around"),
        ("{maximum: 100}", "{format: emial}", 15, "emial"),
        ("[price, reason]", "[prize]", 17, "did you mean `price`?"),
        ("optional: [price, reason]", "redact: resaon", 17, "did you mean `reason`?"),
        ("from: guide", "from: shop", 20, "not an agent with `auth`"),
        ("onward: shop/query", "onward: shop/qeury", 19, "did you mean `shop/query`?"),
        ("onward: shop/query", "onward: shop", 19, "did you mean `shop/*`?"),
        ("args.quantity <= 9", "args.quantiy <= 9", 20, "quantity"),
        ("args.quantity <= 9", "args.quantity <= \\\"9\\\"", 20, "Long"),
        ("args.quantity <= 9", "args.reason == \\\"damage\\\"", 20, "has"),
        ("args.quantity <= 9", "args has price && context.args.price <= 9", 20, "lessThanOrEqual"),
        ("args.quantity <= 9", "origin == Agent::\\\"custmer\\\"", 20, "custmer"),
        ("args.quantity <= 9", "depth > 0 } unless { false", 20, "Cedar"),
        ("kind: rate", "kind: rat", 22, "did you mean `rate`?"),
        ("per: 1m", "per: 60", 22, "not a duration"),
        ("per: 1m", "per: 1M", 22, "minutes or months"),
        ("per: 1m", "within: 1m", 22, "unknown key `within`"),
        ("limit: 5", "limit: -5", 22, "whole number"),
        ("limit: 5", "limit: 5, limit: 6", 22, "once"),
        ("by: caller", "by: args.sku", 22, "would refuse every call"),
        ("by: caller", "approvers: ann", 22, "add `then: approve`"),
        (PACE, "kind: budget, calls: shop/modify, sum: quantity, limit: 5, per: 1m", 22, "write `args.quantity`"),
        (PACE, "kind: budget, calls: shop/modify, sum: args.qty, limit: 5, per: 1m", 22, "no argument `qty`"),
        (PACE, "kind: budget, calls: shop/modify, sum: args.price, limit: '1,000', per: 1m", 22, "no other separator"),
        (PACE, "kind: requires, calls: shop/modify, within: 1m", 22, "`after` is missing"),
        (PACE, "kind: requires, calls: shop/modify, after: shop/query, within: 1m, by: capability", 22, "could never count"),
        (PACE, "kind: fresh, calls: shop/modify, after: shop/query, within: 1m, seen: version, sent: args.price", 22, "`result.version`"),
        (PACE, "kind: risk, calls: shop/modify, scorer: 'http://127.0.0.1:1', above: 80", 22, "from 0 to 1"),
        (PACE, "kind: approval, calls: shop/modify, then: deny", 22, "never ask"),
        ("by: caller}", "then: approve, approvers: an}\nadmin: {operators: {ann: {token: t}}}", 22, "did you mean `ann`?"),
        ("by: caller}", "}\nadmin: {operators: {ann: {token: '${GUIDE}'}}}", 23, "used elsewhere"),
        ("by: caller}", "}\nstate: {redis: 'localhost:6379', key: '${KEY_OF_REPLICAS}'}", 23, "`redis://HOST:PORT`"),
        ("by: caller}", "}\nstate: {redis: 'redis://localhost', key: short}", 23, "at least 16"),
        ("by: caller}", "}\naudit: {rotate_size: 1MB, keep_size: 1MB}", 23, "twice"),
        ("effect: read", "reply_when: 'true'", 9, "is for reads"),
        ("effect: read", "effect: read, reply_when: context.result.owner == context.subjct", 9, "subjct"),
        ("from: customer, reach", "from: guide, reach", 24, "never starts a chain"),
        ("call: guide/message", "call: shop/modify", 26, "cannot be an entry"),
        ("call: guide/message", "call: shop/query", 26, "needs `args`"),
    ];
    for (right, wrong, line, hint) in cases {
        assert!(SHOP.contains(right), "{right}");
        let error = load_error(&SHOP.replacen(right, wrong, 1));
        assert!(error.contains(&format!("reachgate.yaml:{line}:")), "{wrong}:\n{error}");
        assert!(error.contains(hint), "{wrong}:\n{error}");
    }
}

#[test]
fn a_deeply_nested_condition_is_an_error_and_not_a_crash() {
    let nested = format!("{}true{}", "(".repeat(5000), ")".repeat(5000));
    assert!(load_error(&SHOP.replace("context.args.quantity <= 9", &nested)).contains(":20:"));
}

#[test]
fn errors_do_not_show_credentials() {
    let typed_in = SHOP.replace("${CUSTOMER}", "hunter2-hunter2");
    let mistakes = [
        typed_in.replace("starts_tasks", "start_tasks"),
        typed_in.replace("{token: \"hunter2-hunter2\"}", "{toekn: hunter2-hunter2}"),
        typed_in.replace("{token: \"hunter2-hunter2\"}", "{token:hunter2-hunter2}"),
        typed_in.replace("{token: \"hunter2-hunter2\"}", "hunter2-hunter2"),
        typed_in.replace("hunter2\"}, starts", "hunter2\"}}, starts"),
        SHOP.replace(
            "    protocol: jsonrpc",
            "    headers:\n      Cookie: \"hunter2\" x\n    protocol: jsonrpc",
        ),
        SHOP.replace("http://127.0.0.1:2", "http://me:hunter2@127.0.0.1:2"),
        SHOP.replace("protocol: a2a", "headers: {X-Pass: hunter2}, protocol: a3a"),
        format!("{SHOP}state: {{redis: 'redis://:hunter2/@host', key: x}}"),
        format!("{SHOP}admin: {{notify: 'https://chat.example/hunter2', listen: nowhere}}"),
        format!("{SHOP}admin: {{operators: {{ann: hunter2}}}}"),
    ];
    for mistake in mistakes {
        let error = load_error(&mistake);
        assert!(!error.contains("hunter2"), "{error}");
    }
}

#[test]
fn a_file_means_the_same_however_it_was_saved() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("reachgate.yaml");
    let windows = format!("\u{feff}{}", SHOP.replace('\n', "\r\n"));
    let utf16: Vec<u8> = windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
    for bytes in [windows.as_bytes(), &utf16] {
        std::fs::write(&path, bytes).unwrap();
        let document =
            Document { variables: Variables::from_fn(variable), ..Document::load(&path).unwrap() };
        let Deployment { policy, settings } = Deployment::read(&document).unwrap();
        assert_eq!(policy.version, load(SHOP).unwrap().version);
        assert_eq!(
            TestPlan::read(&document, &policy).unwrap().entry_points[0].prompts,
            ["有货吗？"]
        );
        assert_eq!(settings.data_dir, folder.path().join(".reachgate"));
    }
    std::fs::write(&path, b"version: 1\n# caf\xe9\n").unwrap();
    let error = Deployment::load(&path).err().unwrap().to_string();
    assert!(error.contains("reachgate.yaml:2 is not UTF-8"), "{error}");
}

#[test]
fn anchors_merge_keys_json_and_spelled_out_units_are_read() {
    let merged = SHOP.replace("  - {name: pace,", "  - &pace {name: pace,").replace(
        "assert_never:",
        "  - {<<: *pace, name: slow, per: 1 min, limit: \"2\"}\nassert_never:",
    );
    let policy = load(&merged).unwrap();
    let reachgate_core::rules::RuleKind::Rate(rate) = &policy.rules[1].kind else {
        panic!("not a rate")
    };
    assert_eq!((rate.limit, rate.per.as_secs()), (2, 60));

    let json = reachgate_core::yaml::Node::parse(&Source::new("", SHOP)).unwrap().to_json();
    let policy = load(&serde_json::to_string_pretty(&json).unwrap().replace("  ", "\t")).unwrap();
    assert_eq!(policy.capabilities().len(), 3);
}

#[test]
fn a_keyword_implies_its_type() {
    let policy = load(SHOP).unwrap();
    let modify = policy.catalog.capability("shop/modify").unwrap();
    assert!(modify.accepts("price", &99.5.into()));
    assert!(!modify.accepts("price", &"101".into()));
}

#[test]
fn cedar_files_are_checked_at_their_own_lines() {
    let folder = tempfile::tempdir().unwrap();
    let modify = "action == Action::\"shop/modify\"";
    let cases = [
        (
            format!("forbid(principal, {modify}, resource)\nwhen {{ context.args.qty > 1 }};"),
            3,
            "qty",
        ),
        (
            "forbid(principal, action == Action::\"shop/modfy\", resource);".to_owned(),
            2,
            "shop/modify",
        ),
        (
            format!("forbid(principal, {modify}, resource == Agent::\"guide\");"),
            2,
            "no call can fit",
        ),
        (
            format!("forbid(principal, {modify}, resource) when {{ context.args has qty }};"),
            2,
            "never stop",
        ),
        (format!("@onward(\"shop/x\") permit(principal, {modify}, resource);"), 2, "matches no"),
        (format!("@onwards(\"shop/*\") permit(principal, {modify}, resource);"), 2, "`@onward`"),
        (format!("permit(principal == ?principal, {modify}, resource);"), 2, "template"),
        ("permit(principal, action, resource)".to_owned(), 2, "end of input"),
    ];
    for (policy, line, hint) in cases {
        std::fs::write(folder.path().join("more.cedar"), format!("// More.\n{policy}")).unwrap();
        let loaded = load_in(&format!("{SHOP}cedar: more.cedar\n"), folder.path());
        let error = loaded.err().unwrap_or_else(|| panic!("{policy} loaded")).to_string();
        assert!(error.contains(&format!("more.cedar:{line}:")) && error.contains(hint), "{error}");
    }
}
