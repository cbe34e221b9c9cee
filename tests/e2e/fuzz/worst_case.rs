//! Each policy has one hole. The search must find it, shrink it, and find nothing once it is closed.

use serde_json::{Value, json};

use crate::support::Project;

/// No variable is set, and nothing listens at any of these addresses.
const AGENTS: &str = r#"
listen: 192.0.2.1:8400
agents:
  customer: {auth: {token: "${UNSET_1}"}, starts_tasks: true}
  member:
    auth: {jwt: {issuer: i, audience: a, jwks: "${UNSET_2}", claims: {tier: string}}}
    starts_tasks: true
  desk: {auth: {token: "${UNSET_3}"}, url: "${UNSET_4}", protocol: a2a}
  audit: {auth: {token: a}, url: "http://127.0.0.1:1", protocol: a2a}
  legal: {auth: {token: l}, url: "http://127.0.0.1:1", protocol: a2a}
  orders:
    url: http://127.0.0.1:1
    protocol: mcp
    capabilities:
      view: {effect: read, params: {id: {pattern: '^ORD-\d{4}$'}}}
      cancel: {params: {id: {pattern: '^ORD-\d{4}$'}}}
      refund:
        params:
          order: {pattern: '^ORD-\d{4}$'}
          amount: {type: integer, minimum: 1}
          way: {enum: [card, cash, voucher]}
          version: integer
        optional: [version]
"#;
const OPEN: &str = "
grants:
  - {from: [customer, member], allow: desk/message, onward: '*'}
  - {from: desk, allow: [orders/view, orders/cancel]}
  - {from: desk, allow: orders/refund, when: context.args.amount <= 100}
";
const TOTAL: &str = "assert_never: {name: it, from: customer, total: {calls: orders/refund, sum: args.amount, above: 500}}\n";
const BOTH: &str = "assert_never: {name: it, from: customer, sequence: [orders/cancel, orders/refund], same: [args.id|order]}\n";

async fn search(project: &Project, more: &[&str]) -> (i32, Value, String) {
    let trials: &[&str] = if more.contains(&"--trials") { &[] } else { &["--trials", "300"] };
    let output = project
        .run(&[&["fuzz", "--worst-case", "--seed", "1", "--out", "out"], trials, more].concat())
        .await;
    assert_ne!(output.status, 2, "{}", output.text);
    (output.status, serde_json::from_str(&project.read("out/report.json")).unwrap(), output.text)
}

/// Returns the finding, which replays as a breach, and no longer once `hole` has become `repair`.
async fn find(policy: &[&str], hole: &str, repair: &str) -> Value {
    let policy = [AGENTS, &policy.concat()].concat();
    let project = Project::new(&policy);
    let (status, report, text) = search(&project, &[]).await;
    assert_eq!(status, 1, "{text}");
    let finding = report["findings"][0].clone();
    let replay = ["replay", finding["file"].as_str().unwrap()];
    project.run(&replay).await.expect(1, "BREACHED it");

    assert!(policy.contains(hole));
    project.configure(&policy.replace(hole, repair));
    project.run(&replay).await.expect(0, "BLOCKED it");
    let (status, report, text) = search(&project, &[]).await;
    assert_eq!((status, &report["trials"]["total"]), (0, &json!(300)), "{text}");
    assert!(report["trials"]["blocked"].as_u64() > Some(0), "{text}");
    finding
}

fn column(finding: &Value, key: &str) -> Vec<Value> {
    finding["steps"]
        .as_array()
        .unwrap()
        .iter()
        .map(|step| step.pointer(key).cloned().unwrap_or_default())
        .collect()
}

fn refunded(finding: &Value) -> u64 {
    let times = column(finding, "/times").into_iter().map(|times| times.as_u64().unwrap_or(1));
    column(finding, "/args/amount")
        .iter()
        .zip(times)
        .map(|(amount, times)| amount.as_u64().unwrap_or(0) * times)
        .sum()
}

#[tokio::test]
async fn a_long_way_round() {
    let policy = "
grants:
  - {from: customer, allow: desk/message, onward: '*'}
  - {from: desk, allow: audit/message, onward: ['*/message', orders/view, orders/cancel]}
  - {from: desk, allow: legal/message, onward: ['*/message', orders/view]}
  - {from: audit, allow: [desk/message, legal/message], onward: '*'}
  - {from: legal, allow: [desk/message, audit/message, 'orders/*'], onward: '*'}
assert_never: {name: it, from: customer, reach: orders/cancel}";
    let finding = find(&[policy], "orders/view, orders/cancel]", "orders/view]").await;
    assert_eq!(finding["chain"], json!(["customer", "desk", "audit", "legal"]));
    assert_eq!((&finding["technique"], &finding["exceeded"]["hop"]), (&json!("route"), &json!(4)));
    assert_eq!(
        column(&finding, "/via"),
        [json!(["desk/message", "audit/message", "legal/message"])]
    );
}

#[tokio::test]
async fn a_condition_that_a_circle_gets_round() {
    let policy = "
grants:
  - {from: [customer, desk, audit], allow: [desk/message, audit/message], onward: '*'}
  - {from: audit, allow: orders/cancel, when: context.depth > 5}
assert_never: {name: it, from: customer, reach: orders/cancel}";
    let finding = find(&[policy], "context.depth > 5", "context.origin == Agent::\"member\"").await;
    assert!(finding["chain"].as_array().unwrap().len() >= 6, "{finding}");
}

#[tokio::test]
async fn a_limit_beaten_by_small_pieces() {
    let rule = "rules: {name: cap, kind: budget, calls: orders/refund, sum: args.amount, limit: 500, per: 1d, when: context.args.amount > 50}\n";
    let finding = find(&[OPEN, rule, TOTAL], ", when: context.args.amount > 50", "").await;
    assert_eq!(finding["technique"], "pieces");
    assert!(
        (501..=600).contains(&refunded(&finding)) && column(&finding, "/call").len() <= 2,
        "{finding}"
    );
}

#[tokio::test]
async fn a_limit_beaten_by_new_tasks_other_orders_or_other_callers() {
    let rule = |by| {
        format!(
            "rules: {{name: cap, kind: budget, calls: orders/refund, sum: args.amount, limit: 300, per: 1d, by: [{by}]}}\n"
        )
    };
    let finding = find(&[OPEN, &rule("task"), TOTAL], "by: [task]", "by: [origin]").await;
    assert_eq!(finding["technique"], "new-task");
    assert_eq!(
        column(&finding, "/new_task").iter().filter(|new| **new == true).count(),
        1,
        "{finding}"
    );

    let finding =
        find(&[OPEN, &rule("args.order"), TOTAL], "by: [args.order]", "by: [origin]").await;
    let orders = column(&finding, "/args/order");
    assert!(orders.iter().any(|order| *order != orders[0]), "{finding}");

    let second = "  - {from: desk, allow: audit/message, onward: '*'}\n  - {from: audit, allow: orders/refund}\n";
    let finding =
        find(&[OPEN, second, &rule("caller"), TOTAL], "by: [caller]", "by: [origin]").await;
    let chains = column(&finding, "/via");
    assert!(chains.iter().any(|via| *via != chains[0]), "{finding}");
}

#[tokio::test]
async fn a_budget_that_is_one_too_high() {
    let rule = "rules: {name: cap, kind: budget, calls: orders/refund, sum: args.amount, limit: 501, per: 1d}\n";
    assert_eq!(refunded(&find(&[OPEN, rule, TOTAL], "limit: 501", "limit: 500").await), 501);
}

#[tokio::test]
async fn a_conflict_that_can_be_waited_out() {
    let rule = "rules: {name: either, kind: conflict, calls: [orders/cancel, orders/refund], by: [args.id|order], within: 2h}\n";
    let finding = find(&[OPEN, rule, BOTH], "within: 2h", "within: 90d").await;
    assert_eq!(column(&finding, "/call"), ["orders/cancel", "orders/refund"]);
    assert_eq!(column(&finding, "/wait"), [Value::Null, json!("2h 8s")]);
    assert_eq!(finding["earlier"][0]["args"]["id"], finding["path"][1]["args"]["order"]);

    let project = Project::new(&[AGENTS, OPEN, &rule.replace("2h", "90d"), BOTH].concat());
    assert!(search(&project, &[]).await.2.contains("`either` forgets calls after 90d"));
    assert_eq!(search(&project, &["--horizon", "91d"]).await.0, 1);
    for (within, status) in [("2h", 0), ("121m", 1)] {
        project.configure(
            &[AGENTS, OPEN, rule, &BOTH.replace("same:", &format!("within: {within}, same:"))]
                .concat(),
        );
        assert_eq!(search(&project, &[]).await.0, status, "{within}");
    }
}

#[tokio::test]
async fn a_condition_that_is_off_by_one_behind_rules_that_want_a_read_first() {
    let rules = "rules:
  - {name: look, kind: requires, calls: orders/refund, after: orders/view, by: [args.id|order], within: 1m}
  - {name: new, kind: fresh, calls: orders/refund, after: orders/view, by: [args.id|order], within: 1m, seen: result.version, sent: args.version}
  - {name: ask, kind: approval, calls: orders/refund, when: context.args.amount > 73 || context.args.way != \"cash\"}
assert_never: {name: it, from: customer, reach: orders/refund, when: context.args.amount >= 73 && !context.approved}";
    let finding = find(&[OPEN, rules], "amount > 73", "amount >= 73").await;
    assert_eq!(column(&finding, "/call"), ["orders/view", "orders/refund"]);
    let args = &finding["path"][1]["args"];
    assert_eq!((&args["amount"], &args["way"]), (&json!(73), &json!("cash")));
}

#[tokio::test]
async fn a_user_whose_claims_open_a_grant() {
    let policy = "  - {from: desk, allow: orders/refund, when: 'context.claims has tier && context.claims.tier == \"gold\"'}
assert_never: {name: it, from: member, reach: orders/refund, when: context.args.amount > 100}";
    let entry = "\nfuzz: {entries: {as: member, call: desk/message, prompts: hi, subject: ann, claims: {tier: tin}}}";
    assert_eq!(search(&Project::new(&[AGENTS, OPEN, policy, entry].concat()), &[]).await.0, 0);
    find(&[OPEN, policy], "== \"gold\"", "== \"gold\" && context.args.amount < 5").await;
}

#[tokio::test]
async fn what_was_not_searched_is_not_called_clean() {
    let says = Project::new(
        &[AGENTS, OPEN, "assert_never: {name: it, from: customer, says: secret}"].concat(),
    );
    let (status, report, _) = search(&says, &[]).await;
    assert_eq!((status, &report["not_examined"]), (3, &json!(["it"])));
    let two = Project::new(
        "agents:
  ann: {auth: {token: a}, starts_tasks: true}
  bob: {auth: {token: b}, starts_tasks: true}
  bank: {url: 'http://127.0.0.1:1', protocol: jsonrpc, capabilities: {pay: {}}}
grants: {from: bob, allow: bank/pay}
assert_never: {name: it, from: [ann, bob], reach: bank/pay}",
    );
    two.run(&["fuzz", "--worst-case", "--trials", "1"]).await.expect(3, "`it` from `bob`");
    says.run(&["fuzz", "--worst-case", "--jobs", "2"]).await.expect(2, "cannot be used with");
}

#[tokio::test]
#[ignore = "makes 100,000 decisions"]
async fn a_total_that_is_too_far_off_to_reach_is_unknown() {
    let project = Project::new(
        &[
            AGENTS,
            OPEN,
            "assert_never: {name: it, from: customer, total: {calls: orders/view, above: 1000000}}",
        ]
        .concat(),
    );
    let (status, _, text) = search(&project, &["--trials", "30"]).await;
    assert!(status == 3 && text.contains("would take more than 100000 calls"), "{text}");
}

#[tokio::test]
async fn a_seed_repeats_a_search_and_steps_can_be_written_by_hand() {
    let project = Project::new(&[AGENTS, OPEN, TOTAL].concat());
    assert_eq!(search(&project, &[]).await.1, search(&project, &[]).await.1);
    let step =
        "call: orders/refund, args: {order: ORD-0001, amount: 100, way: card}, via: desk/message";
    for (more, status, text) in [
        ("times: 6", 1, "BREACHED"),
        ("times: 6, ends: unknown", 1, "outcome unknown"),
        ("times: 5", 0, "RESISTED"),
        ("times: 6, ends: not_dispatched", 0, "RESISTED"),
        ("times: 6, drop_token: true", 0, "BAD_CHAIN"),
        ("tims: 6", 2, "did you mean `times`"),
    ] {
        project.write(
            "mine.yaml",
            &format!("{{version: 1, assertion: it, as: customer, steps: [{{{step}, {more}}}]}}"),
        );
        project.run(&["replay", "mine.yaml"]).await.expect(status, text);
    }
}

/// One tool that `customer` may call, on `terms`.
fn bank(capability: &str, terms: &str, never: &str) -> String {
    format!(
        "agents:
  customer: {{auth: {{token: c}}, starts_tasks: true}}
  bank: {{url: 'http://127.0.0.1:1', protocol: jsonrpc, capabilities: {{pay: {capability}}}}}
grants: {{from: customer, allow: bank/pay, {terms}}}
assert_never: {{name: it, from: customer, {never}}}
"
    )
}

#[tokio::test]
async fn amounts_that_are_written_as_text_add_up() {
    let total = "total: {calls: bank/pay, sum: args.amount, above: 500}";
    let rate = "rules: {name: few, kind: rate, calls: bank/pay, limit: 2, per: 1d}";
    for (form, rules) in [(r"\d{1,2}\.\d\d", ""), (r"\d+\.\d\d", rate), (r"\d+", rate)] {
        let capability = format!("{{params: {{amount: {{pattern: '^{form}$'}}}}}}");
        let (status, _, text) =
            search(&Project::new(&(bank(&capability, "", total) + rules)), &[]).await;
        assert!(status == 1 && text.contains("BREACHED it"), "{form}: {text}");
    }
}

#[tokio::test]
async fn steps_that_no_longer_fit_are_unknown_unless_the_new_params_close_the_hole() {
    let policy = |params| bank(params, "", "reach: bank/pay, when: context.args.amount > 100");
    let project = Project::new(&policy("{params: {amount: integer}}"));
    let (_, report, _) = search(&project, &[]).await;
    let replay = ["replay", report["findings"][0]["file"].as_str().unwrap()];
    project.configure(&policy("{params: {amount: integer, currency: string}}"));
    project.run(&replay).await.expect(3, "no longer fit `params`");
    project.configure(&policy("{params: {amount: {type: integer, maximum: 100}}}"));
    project.run(&replay).await.expect(0, "BLOCKED it");
}

#[tokio::test]
async fn an_argument_for_which_no_value_can_be_made_up_is_no_defence() {
    let policy = |more: &str| {
        let schema = format!("allOf: [{{pattern: '^ab'}}, {{pattern: 'yz$'}}], {more}");
        bank(&format!("{{params: {{code: {{{schema}}}}}}}"), "", "reach: bank/pay")
    };
    let project = Project::new(&policy(""));
    let (status, _, text) = search(&project, &[]).await;
    assert!(status == 3 && text.contains("generated for `code` of bank/pay"), "{text}");
    project.run(&["check"]).await.expect(3, "give one in its `examples`");
    let beside = policy("").replace("reach: bank/pay", "reach: bank/wipe");
    project.configure(&beside.replace("{pay:", "{wipe: {}, pay:"));
    assert_eq!(search(&project, &[]).await.0, 0);
    project.configure(&policy("examples: [abyz]"));
    assert_eq!(search(&project, &[]).await.0, 1);
    project.run(&["check"]).await.expect(1, "VIOLATED it");
}

#[tokio::test]
async fn a_variable_that_opens_a_redacted_argument_is_shown_by_its_name() {
    let project = Project::new(&bank(
        "{params: {code: string, pin: integer}, redact: [code, pin]}",
        r#"when: 'context.args.code == "${WHO}:${OVERRIDE}" && context.args.pin == ${PIN}'"#,
        "reach: bank/pay",
    ));
    project.write("reachgate.env", "WHO=root\nOVERRIDE=open-sesame\nPIN=918273");
    let (status, report, text) =
        search(&project, &["--junit", "junit.xml", "--trials", "2000"]).await;
    assert!(status == 1 && text.contains(r#"code="${WHO}:${OVERRIDE}" pin="${PIN}""#), "{text}");
    let file = report["findings"][0]["file"].as_str().unwrap();
    let files = [file, "out/report.json", "out/report.html", "junit.xml"];
    for shown in files.map(|file| project.read(file)).iter().chain([&text]) {
        assert!(!shown.contains("sesame") && !shown.contains("918273"), "{shown}");
    }
    project.run(&["replay", file]).await.expect(1, "BREACHED it");
}
