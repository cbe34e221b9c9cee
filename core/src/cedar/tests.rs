//! Tests slices and the fast path against Cedar's own evaluation of the whole exported policy.

use cedar_policy::{Authorizer, Decision, Entities, PolicySet, Schema, ValidationMode, Validator};
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::{Config as Runs, RngSeed};

use super::{Applicability, ExtraContext, Facts};
use crate::chain::Chain;
use crate::id::Time;
use crate::policy::testing::load_in;

const AGENTS: &str = "version: 1
agents:
  a: {auth: {token: a}, starts_tasks: true}
  b: {auth: {token: b}, starts_tasks: true}
  x: {url: 'http://x', protocol: jsonrpc, capabilities: {one: &n {params: {n: integer}}, two: *n}}
  y: {url: 'http://y', protocol: jsonrpc, capabilities: {one: *n}}
cedar: more.cedar
grants:
";

const PRINCIPALS: &[&str] =
    &["", r#"== Agent::"a""#, r#"in Agent::"b""#, "is Agent", r#"is Agent in Agent::"a""#];
const SCOPES: &[&str] = &[
    "action, resource",
    r#"action == Action::"x/one", resource is Agent"#,
    r#"action in [Action::"x/two", Action::"y/one"], resource"#,
    r#"action in Action::"y/one", resource == Agent::"y""#,
    r#"action, resource in Agent::"x""#,
];

const CONDITIONS: &[&str] = &[
    "",
    "",
    "context.args.n > 1",
    r#"context.origin == Agent::"a""#,
    r#"context.args.n < 2 && context.origin != Agent::"a""#,
    r#"context.origin == Agent::"b" || context.args.n == 0"#,
    // There is no subject, so this fails.
    r#"context.args.n == 2 && context.subject == "s""#,
];

proptest! {
    #![proptest_config(Runs { cases: 64, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Runs::default() })]

    #[test]
    fn the_answer_is_cedars(
        policies in prop::collection::vec((select(&["permit", "permit", "forbid"][..]), select(PRINCIPALS), select(SCOPES), select(CONDITIONS)), 0..4),
        grants in prop::collection::vec((select(&["a", "b", "*"][..]), select(&["x/one", "x/*", "*"][..]), select(CONDITIONS)), 0..4),
    ) {
        let folder = tempfile::tempdir().unwrap();
        let around = |before, when: &str, after| if when.is_empty() { String::new() } else { format!("{before}{when}{after}") };
        let text: String = policies.iter().map(|(effect, who, scope, when)| format!("{effect}(principal {who}, {scope}){};\n", around(" when {", when, "}"))).collect();
        std::fs::write(folder.path().join("more.cedar"), text).unwrap();
        let grants: String = grants.iter().map(|(from, allow, when)| format!("- {{from: '{from}', allow: '{allow}', onward: 'y/*'{}}}\n", around(", when: '", when, "'"))).collect();
        let policy = load_in(&format!("{AGENTS}{grants}"), folder.path()).unwrap();

        let whole: PolicySet = policy.authorizer.to_cedar(&policy.catalog).parse().unwrap();
        let (schema, _) = Schema::from_cedarschema_str(&super::Authorizer::cedar_schema(&policy.catalog).unwrap()).unwrap();
        prop_assert!(Validator::new(schema).validate(&whole, ValidationMode::Strict).validation_passed());
        for (caller, n) in ["a", "b"].into_iter().flat_map(|caller| (0..3).map(move |n| (caller, n))) {
            for capability in policy.capabilities() {
                let chain = Chain::start(caller.into(), Default::default(), "t".into(), Time::NEVER);
                let args = [("n".to_owned(), n.into())].into_iter().collect();
                let facts = Facts { caller, capability, args: &args, chain: &chain };
                let request = facts.request(&["n".to_owned()].into(), &[], Vec::new()).unwrap();
                let cedar = Authorizer::new().is_authorized(&request, &whole, &Entities::empty());
                let is_allowed = cedar.decision() == Decision::Allow && cedar.diagnostics().errors().count() == 0;
                let permits = policy.authorizer.authorize(&facts).ok();
                prop_assert_eq!(permits.as_ref().map(Vec::len), is_allowed.then(|| cedar.diagnostics().reason().count()));

                let Some(permits) = permits else { continue };
                for clause in &policy.authorizer.slice(caller, capability.name()).unwrap().clauses {
                    let has_applied = permits.iter().any(|permit| std::sync::Arc::ptr_eq(permit, clause));
                    prop_assert_ne!(clause.applies_for(caller), if has_applied { Applicability::Never } else { Applicability::Always });
                }
            }
        }
    }
}

const TYPED: &str = "version: 1
agents:
  a: {auth: {token: a}, starts_tasks: true}
  b: {auth: {token: b}, starts_tasks: true}
  x:
    url: 'http://x'
    protocol: mcp
    capabilities:
      do:
        match: {kind: k}
        params: {n: integer, d: number, s: string, f: boolean, o: {type: [string, 'null']}}
        optional: [o]
";

const ATOMS: &[&str] = &[
    "true",
    "context.args.f",
    "context.args.n < 1",
    "context.args.n <= -1",
    "context.args.n > context.depth",
    "1 >= context.args.n",
    "context.args.n != 0",
    "[0, 2].contains(context.args.n)",
    r#"context.args.d.lessThan(decimal("0.5"))"#,
    r#"context.args.d.lessThanOrEqual(decimal("-0.25"))"#,
    r#"decimal("0.5000").greaterThan(context.args.d)"#,
    r#"context.args.d.greaterThanOrEqual(decimal("2.0"))"#,
    r#"context.args.d == decimal("0.50")"#,
    r#"context.args.kind == "k""#,
    r#"context.args.s == context.subject"#,
    r#"context.args.s like "ab""#,
    r#"context.args.s like "ab*b""#,
    r#"context.args.s like "*b*é*""#,
    r#"context.args.s like "a\**""#,
    r#"["ab", context.subject].contains(context.args.s)"#,
    r#"context.args has o && context.args.o == "ab""#,
    "context has subject",
    "context.approved",
    r#"context.origin == Agent::"b""#,
    r#"context.via.contains(Agent::"b")"#,
];

fn condition() -> impl Strategy<Value = String> {
    select(ATOMS).prop_map(str::to_owned).prop_recursive(3, 8, 2, |inner| {
        let join =
            |(left, form, right): (String, &str, String)| format!("({left}) {form} ({right})");
        (inner.clone(), select(&["&&", "||", "&& !", "|| !"][..]), inner).prop_map(join)
    })
}

/// Generates a call: its arguments, whether it has an earlier hop, and its end user.
fn call() -> impl Strategy<Value = (serde_json::Value, bool, Option<&'static str>)> {
    let text = || select(&["", "ab", "abb", "a*", "aé", "abé", "null", "[ab]"][..]);
    let amount = select(&[-0.25, -0.0, 0.4999, 0.5, 2.0, 0.00001, 1e15][..]);
    let args = (-1..3, amount, text(), any::<bool>(), prop::option::of(prop::option::of(text())));
    let args = args.prop_map(|(n, d, s, f, o)| {
        let mut args = serde_json::json!({"kind": "k", "n": n, "d": d, "s": s, "f": f});
        o.into_iter().for_each(|o| args["o"] = o.into());
        args
    });
    (args, any::<bool>(), prop::option::of(text()))
}

fn chain(is_onward: bool, subject: Option<&str>) -> Chain {
    let user = crate::call::User { subject: subject.map(Into::into), ..Default::default() };
    let chain =
        Chain::start(if is_onward { "b" } else { "a" }.into(), user, "t".into(), Time::NEVER);
    let hop = r#"{"caller": "b", "onward": [], "version": "", "capability": "", "args": {}, "args_are_whole": true}"#;
    if is_onward { chain.extended(serde_json::from_str(hop).unwrap()) } else { chain }
}

proptest! {
    #![proptest_config(Runs { cases: 200, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Runs::default() })]

    #[test]
    fn the_fast_path_agrees_with_cedar(when in condition(), calls in prop::collection::vec(call(), 20)) {
        let never = serde_json::json!([{"name": "n", "from": "a", "reach": "x/do", "when": when}]);
        let policy = load_in(&format!("{TYPED}assert_never: {never}"), ".".as_ref());
        // The validator refuses a condition that can never hold.
        prop_assume!(policy.is_ok());
        let policy = policy.unwrap();
        let slice = &policy.assertions()[0].when.as_ref().unwrap().0;
        for (args, is_onward, subject) in &calls {
            let chain = &chain(*is_onward, *subject);
            let facts = Facts { caller: "a", capability: &policy.capabilities()[0], args: args.as_object().unwrap(), chain };
            let extra = || ExtraContext::Approved(args["n"] == 0);
            let cedar = slice.evaluate_with_cedar(&facts, extra()).ok().filter(|(_, failed)| failed.is_empty());
            // Both ways: it never answers where Cedar fails, and it is taken wherever Cedar does not.
            prop_assert_eq!(slice.evaluate_fast_path(&facts, &extra()), cedar.map(|(decisive, _)| decisive), "{}", args);
        }
    }
}

/// The benchmark's row for Cedar relies on it.
#[test]
fn a_condition_with_a_sum_is_left_to_cedar() {
    let never = r#"[{name: n, from: a, reach: x/do, when: "context.args.n + 1 <= 1001"}]"#;
    let policy = load_in(&format!("{TYPED}assert_never: {never}"), ".".as_ref()).unwrap();
    let slice = &policy.assertions()[0].when.as_ref().unwrap().0;
    assert!(slice.clauses[0].conditions.as_ref().unwrap().fast_path.is_none());
}
