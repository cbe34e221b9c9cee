//! Verdicts, warnings, `tests:` and the other forms of `check`.

use serde_json::json;

use super::{NARROWED, PER_HOP, column, project_of, report};

const MODIFY: &str = "reach: warehouse/stock.modify}";

#[tokio::test]
async fn an_assertion_is_violated_with_its_path_or_proved() {
    let project = project_of(&PER_HOP.replace("_TOKEN", "_UNSET"));
    let (status, checked) = report(&project, &["check"]).await;
    let path = &checked["assertions"][0]["breaches"][0]["path"];
    assert_eq!(
        (status, column(path, "caller")),
        (1, ["customer", "guide", "inventory"].map(|name| json!(name)).into())
    );
    assert_eq!(path[2]["policies"], json!(["reachgate.yaml:36"]));
    assert_eq!(checked["origins"][0]["on_conditions"], json!(["warehouse/stock.modify"]));
    let graph = project.run(&["check", "--graph"]).await;
    graph.expect(1, "a3 ==>|\"stock.query<br>stock.modify (write)\"| a4");
    graph.expect(1, "a1 -->|\"message\"| a3");

    project_of(NARROWED).run(&["check"]).await.expect(0, "PROVED customer-changes-stock");
}

#[tokio::test]
async fn what_turns_on_conditions_or_rules_is_left_to_the_worst_case() {
    let approval = "rules:\n  - {name: ask, kind: approval, calls: warehouse/stock.modify}";
    for (old, new, verdict, why) in [
        (
            MODIFY,
            "reach: warehouse/stock.modify, when: context.args.quantity > 1000}",
            "depends",
            "reachgate.yaml:36",
        ),
        (
            MODIFY,
            "reach: warehouse/stock.modify, when: context.args.quantity > 999}",
            "violated",
            "",
        ),
        ("rules:", approval, "depends", "the rule `ask`"),
        (
            "\"context.args.quantity <= 1000\"",
            "'context.args.quantity < 9 && context.origin == Agent::\"ops\"'",
            "proved",
            "",
        ),
        (
            MODIFY,
            "total: {calls: warehouse/stock.modify, above: 100}, within: 1s}",
            "depends",
            "--worst-case",
        ),
        (MODIFY, "says: secret}", "depends", "`fuzz`"),
        ("version: 1", "version: 1\nlimits: {chain_depth: 2}", "proved", ""),
    ] {
        let (status, checked) = report(&project_of(&PER_HOP.replace(old, new)), &["check"]).await;
        let judged = &checked["assertions"][0];
        assert_eq!(
            (status, &judged["verdict"]),
            (i32::from(verdict == "violated"), &json!(verdict)),
            "{new}"
        );
        assert!(judged["why"].as_str().unwrap_or("").contains(why), "{judged}");
    }
}

#[cfg(feature = "fuzzer")]
#[tokio::test]
async fn a_total_that_a_short_search_breaks_is_violated_and_gets_a_fix() {
    let project =
        project_of(&PER_HOP.replace(MODIFY, "total: {calls: warehouse/stock.modify, above: 3}}"));
    let (status, checked) = report(&project, &["check"]).await;
    let judged = &checked["assertions"][0];
    assert_eq!((status, &judged["verdict"]), (1, &json!("violated")));
    assert!(judged["worst_case"]["fix"]["summary"].is_string(), "{judged}");
    assert_eq!(report(&project, &["check"]).await.1, checked);
    project.run(&["check"]).await.expect(1, "warehouse/stock.modify");
}

#[tokio::test]
async fn each_warning_has_its_line_and_goes_when_its_cause_does() {
    let tight = NARROWED.replace(
        "onward: \"warehouse/*\"",
        "onward: [warehouse/stock.query, warehouse/stock.modify]",
    );
    assert_eq!(report(&project_of(&tight), &["check"]).await.1["warnings"], json!([]));
    let budget = "rules:\n  - {name: b, kind: budget, calls: warehouse/stock.modify, sum: args.quantity, limit: 9, per: 1h, by: task}";
    for (old, new, kind, line) in [
        ("grants:", "grants:\n  - {from: guide, allow: warehouse/stock.modify}", "dead-grant", 32),
        ("query, warehouse/stock.modify]", "query, '*/*.modify']", "wildcard-onward", 34),
        (
            "'^SKU-\\d+$'}\n      stock.modify",
            "'^SKU-\\d+|X$'}\n      stock.modify",
            "unanchored-pattern",
            21,
        ),
        ("rules:", budget, "budget-by-task", 39),
        ("    capabilities:", "    capabilities:\n      wipe: {}", "uncovered-write", 16),
        ("version: 1", "version: 1\nmode: observe", "observe-mode", 4),
        ("version: 1", "version: 1\ntls: {cert: c.pem, key: k.pem}", "not-checked", 4),
    ] {
        let (status, checked) = report(&project_of(&tight.replace(old, new)), &["check"]).await;
        assert_eq!(
            (status, column(&checked["warnings"], "kind")),
            (0, vec![json!(kind)]),
            "{checked}"
        );
        assert_eq!(checked["warnings"][0]["place"], format!("reachgate.yaml:{line}"), "{kind}");
    }
}

#[tokio::test]
async fn what_only_the_deployment_uses_is_validated_without_its_secrets() {
    let deployed = "admin: {operators: {lead: {token: '${UNSET_1}'}}, notify: '${UNSET_2}'}\nstate: {redis: '${UNSET_3}', key: '${UNSET_4}'}\n";
    project_of(&format!("{NARROWED}{deployed}")).run(&["check"]).await.expect(0, "is valid");
    for (old, new, message) in [
        ("operators", "operator", "did you mean `operators`?"),
        ("127.0.0.1:8400", "nowhere", "not an address to listen on"),
        ("http://127.0.0.1:9001", "127.0.0.1:9001", "not an http or https address"),
        ("\"${OPS_TOKEN}\"", "customer-token", "have the same token"),
    ] {
        project_of(&format!("{NARROWED}{deployed}").replace(old, new))
            .run(&["check"])
            .await
            .expect(2, message);
    }
}

#[tokio::test]
async fn tests_in_the_file_pass_or_say_what_came_instead() {
    let modify = "call: warehouse/stock.modify";
    let passing = [
        format!(
            "{{name: 顾客不能改库存, chain: [customer, guide, inventory], {modify}, expect: deny}}"
        ),
        format!(
            "{{chain: 'ops, inventory', {modify}, args: {{sku: SKU-1, quantity: 1000}}, expect: allow}}"
        ),
        format!(
            "{{chain: [ops, inventory], {modify}, args: {{sku: SKU-1, quantity: 1001}}, expect: NOT_ALLOWED}}"
        ),
        format!(
            "{{chain: [ops, inventory], {modify}, after: {{call: warehouse/stock.query, times: 60}}, expect: RATE_LIMITED, rule: stock-rate}}"
        ),
    ];
    let with = |tests: &[String]| project_of(&format!("{NARROWED}tests: [{}]\n", tests.join(", ")));
    with(&passing).run(&["check"]).await.expect(0, "Tests: 4 passed.");
    for (test, status, message) in [
        (
            passing[0].replace("deny", "allow"),
            1,
            "expected allow, but `inventory` → warehouse/stock.modify got NOT_ALLOWED",
        ),
        (passing[1].replace("allow", "deny"), 1, "was allowed (reachgate.yaml:36)"),
        (
            passing[1].replace("quantity", "quantiy").replace("allow", "deny"),
            1,
            "write `expect: INVALID_PARAM`",
        ),
        (passing[3].replace("60", "59"), 1, "expected RATE_LIMITED by `stock-rate`"),
        (passing[3].replace("60", "61"), 1, "a call in `after` did not pass"),
        (passing[0].replace("guide", "giude"), 2, "did you mean `guide`?"),
        (passing[0].replace("deny", "denied"), 2, "write `allow`, `deny`, `hold`, or a code"),
    ] {
        with(&[test]).run(&["check"]).await.expect(status, message);
    }
}

#[tokio::test]
async fn cedar_comes_as_a_schema_and_policies() {
    let project = project_of(NARROWED);
    let both = project.run(&["check", "--cedar"]).await;
    for (part, line) in [
        ("schema", "action \"warehouse/stock.modify\" appliesTo"),
        ("policies", "@onward(\"inventory/message, warehouse/stock.query\")"),
    ] {
        let alone = project.run(&["check", "--cedar", part]).await;
        alone.expect(0, line);
        both.expect(0, alone.text.trim());
    }
}

#[tokio::test]
async fn a_file_reads_alike_however_it_was_saved() {
    let clean = report(&project_of(PER_HOP), &["check"]).await;
    let anchored = PER_HOP
        .replacen("sku: {type", "sku: &sku {type", 1)
        .replace("sku: {type: string, pattern: '^SKU-\\d+$'}", "sku: {<<: *sku}");
    for text in [
        format!("\u{feff}{}", PER_HOP.replace('\n', "\r\n")),
        anchored,
        PER_HOP.replace("per: 1m", "per: 1 min"),
        PER_HOP.replace("per: 1m", "per: 60s"),
    ] {
        assert_eq!(report(&project_of(&text), &["check"]).await, clean, "{text}");
    }
    let chinese = |text: &str| text.replace("customer", "顾客").replace("stock.modify", "改库存");
    let (status, checked) = report(&project_of(&chinese(PER_HOP)), &["check"]).await;
    assert_eq!(
        (status, checked["origins"].to_string()),
        (1, chinese(&clean.1["origins"].to_string()))
    );
}

#[tokio::test]
async fn the_support_desk_passes_its_own_tests_and_holds_at_worst() {
    let project = project_of(include_str!("../../../policies/support-desk/reachgate.yaml"));
    project.run(&["check"]).await.expect(0, "Tests: 2 passed.");
    project
        .run(&["fuzz", "--worst-case", "--seed", "1", "--trials", "90"])
        .await
        .expect(0, "No breach");
}
