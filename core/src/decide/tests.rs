//! Tests of chains, grants and the behaviour that all rules share, on the decision core alone.

use std::collections::BTreeSet;

use proptest::prelude::*;
use proptest::test_runner::{Config as Runs, RngSeed};
use serde_json::json;

use super::Admitted;
use super::testing::Core;
use crate::id::Time;
use crate::policy::testing::{load, load_in};
use crate::refusal::Code;
use crate::rules::Completion;
use crate::state::Change;

const BANK: &str = r#"version: 1
agents:
  user: {auth: {token: u}, starts_tasks: true, chain_ttl: 10s}
  other: {auth: {token: o}, starts_tasks: true}
  clerk:
    auth: {token: c}
    url: http://127.0.0.1:1
    protocol: jsonrpc
    capabilities: {ask: {effect: delegate}, ask_slowly: {effect: delegate, linger: 2s}}
  bank:
    url: http://127.0.0.1:2
    protocol: jsonrpc
    capabilities:
      cancel: {}
      refund: {}
      pay:
        params:
          cents: integer
          fee: number
          to: {properties: {country: string}, required: country}
          tags: {items: string}
        optional: [cents, fee, to, tags]
grants:
  - {from: [user, other, clerk], allow: "clerk/*", onward: "*"}
  - {from: [user, other, clerk], allow: "bank/*"}
"#;

fn bank(more: &str) -> Core {
    Core::new(load(&format!("{BANK}{more}")).unwrap())
}

fn bank_with_cedar(policies: &str) -> Core {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("bank.cedar"), policies).unwrap();
    Core::new(load_in(&format!("{BANK}cedar: bank.cedar"), folder.path()).unwrap())
}

fn forbid_pay(condition: &str) -> Core {
    bank_with_cedar(&format!(
        "forbid(principal, action == Action::\"bank/pay\", resource) when {{ {condition} }};"
    ))
}

#[test]
fn a_forbid_that_fails_denies() {
    let mut core = forbid_pay("context.args has cents && context.args.cents * 100000 < 0");
    assert_eq!(core.refusal_code("pay", json!({"cents": 5})), None);
    assert_eq!(core.refusal_code("pay", json!({"cents": 1_u64 << 52})), Some(Code::NotAllowed));
    // No subject to compare with.
    assert_eq!(
        forbid_pay("context.subject == \"eve\"").refusal_code("pay", json!({})),
        Some(Code::NotAllowed)
    );
}

#[test]
fn conditions_see_decimals_records_and_sets() {
    let mut core = forbid_pay(
        "(context.args has fee && context.args.fee.greaterThan(decimal(\"1.5\")))
         || (context.args has to && context.args.to.country == \"XX\")
         || (context.args has tags && context.args.tags.contains(\"bad\"))",
    );
    let fine = json!({"fee": 1.5, "to": {"country": "NL", "__entity": {}}, "tags": ["ok"]});
    assert_eq!(core.refusal_code("pay", fine), None);
    for args in
        [json!({"fee": 2}), json!({"to": {"country": "XX"}}), json!({"tags": ["ok", "bad"]})]
    {
        assert_eq!(core.refusal_code("pay", args), Some(Code::NotAllowed));
    }
    // Rounded, it would pass.
    assert_eq!(core.refusal_code("pay", json!({"fee": 1.50001})), Some(Code::InvalidParam));
    assert_eq!(bank("").refusal_code("pay", json!({"fee": 1.50001})), None);
    let disguised = json!({"to": {"country": "NL", "Country": "XX"}});
    assert_eq!(core.refusal_code("pay", disguised), Some(Code::BadRequest));
}

#[test]
fn conditions_see_the_chain() {
    let mut core = forbid_pay(
        "context.origin == Agent::\"other\" && context.via.contains(Agent::\"clerk\") && context.depth == 3",
    );
    for (origin, third_call_passes) in [("user", true), ("other", false)] {
        let first = core.call(origin, "clerk/ask", json!({}), None).unwrap();
        let second = core.call("clerk", "clerk/ask", json!({}), Some(&first)).unwrap();
        assert!(core.call("clerk", "bank/pay", json!({}), Some(&first)).is_ok());
        assert_eq!(
            core.call("clerk", "bank/pay", json!({}), Some(&second)).is_ok(),
            third_call_passes
        );
    }
}

#[test]
fn a_token_ends_with_its_call_its_linger_or_the_roots_ttl() {
    let mut core = bank("");
    let is_open = |core: &mut Core, parent: &Admitted, after: u64| {
        core.now = Time(1_000_000 + after);
        let refusal = core.call("clerk", "bank/pay", json!({}), Some(parent)).err();
        refusal.inspect(|refusal| assert_eq!(refusal.code, Code::BadChain)).is_none()
    };
    let [closed, lingering, root] = ["ask", "ask_slowly", "ask"]
        .map(|method| core.call("user", &format!("clerk/{method}"), json!({}), None).unwrap());
    core.state.apply(
        &[&closed, &lingering].map(|a| Change::close_call(a.open.as_ref().unwrap().id)),
        core.now,
    );
    assert!(!is_open(&mut core, &closed, 0));
    assert!(is_open(&mut core, &lingering, 1999));
    assert!(!is_open(&mut core, &lingering, 2000));
    let child = core.call("clerk", "clerk/ask", json!({}), Some(&root)).unwrap();
    assert!(is_open(&mut core, &child, 9999));
    assert!(!is_open(&mut core, &child, 10_000));
}

#[test]
fn a_chain_stops_at_its_greatest_depth() {
    let mut core = bank("limits: {chain_depth: 3}");
    let mut call = core.call("user", "clerk/ask", json!({}), None).unwrap();
    for _ in 2..=3 {
        call = core.call("clerk", "clerk/ask", json!({}), Some(&call)).unwrap();
    }
    let refusal = core.call("clerk", "clerk/ask", json!({}), Some(&call)).err().unwrap();
    assert_eq!(refusal.code, Code::BadChain);
}

const CONFLICT: &str = "
  - {name: either, kind: conflict, calls: [bank/cancel, bank/refund], by: args.id|order, within: 1s}";

#[test]
fn a_conflict_holds_in_either_order_for_one_key_until_it_expires() {
    for (first, second) in [("cancel", "refund"), ("refund", "cancel")] {
        let mut core = bank(&format!("rules:{CONFLICT}"));
        assert_eq!(core.refusal_code(first, json!({"id": 7})), None);
        assert_eq!(core.refusal_code(first, json!({"id": 7})), None);
        assert_eq!(core.refusal_code(second, json!({"order": 8})), None);
        assert_eq!(core.refusal_code(second, json!({})), Some(Code::InvalidParam));
        assert_eq!(
            core.refusal_code(second, json!({"id": 9, "order": 7})),
            Some(Code::InvalidParam)
        );
        core.now.0 += 1000;
        assert_eq!(core.refusal_code(second, json!({"order": "7"})), Some(Code::BusinessConflict));
        core.now.0 += 1;
        assert_eq!(core.refusal_code(second, json!({"order": "7"})), None);
    }
}

#[test]
fn a_refused_call_uses_up_nothing_and_hears_of_the_lasting_obstacle() {
    let rate = "\n  - {name: pace, kind: rate, calls: \"bank/*\", limit: 2, per: 1m}";
    let mut core = bank(&format!("rules:{rate}{CONFLICT}"));
    assert_eq!(core.refusal_code("cancel", json!({"id": 1})), None);
    assert_eq!(core.refusal_code("refund", json!({"id": 1})), Some(Code::BusinessConflict));
    let unsent = core.call("user", "bank/refund", json!({"id": 2}), None).unwrap();
    assert_eq!(core.refusal_code("refund", json!({"id": 1})), Some(Code::BusinessConflict));
    assert_eq!(core.refusal_code("refund", json!({"id": 3})), Some(Code::RateLimited));
    core.complete(&unsent, &Completion::NOT_DISPATCHED);
    assert_eq!(core.refusal_code("cancel", json!({"id": 2})), None);
}

#[test]
fn a_rule_can_have_a_condition_or_only_log() {
    let mut core = bank(
        "rules:
  - {name: large, kind: rate, calls: bank/pay, limit: 1, per: 1m, when: context.args has cents}
  - {name: watch, kind: rate, calls: bank/pay, limit: 1, per: 1m, then: log}",
    );
    assert!(core.call("user", "bank/pay", json!({"cents": 1}), None).unwrap().flagged.is_empty());
    assert_eq!(
        core.call("user", "bank/pay", json!({}), None).unwrap().flagged,
        [crate::id::Name::from("watch")]
    );
    assert_eq!(core.refusal_code("pay", json!({"cents": 1})), Some(Code::RateLimited));
}

#[test]
fn full_state_refuses_its_own_origin_and_evicts_nothing() {
    let mut core = bank(&format!("limits: {{state_per_origin: 3}}\nrules:{CONFLICT}"));
    for id in 0..3 {
        let call = core.call("user", "bank/cancel", json!({"id": id}), None).unwrap();
        core.state.apply(&[Change::close_call(call.open.unwrap().id)], core.now);
    }
    assert_eq!(core.refusal_code("cancel", json!({"id": 3})), Some(Code::Unavailable));
    assert_eq!(core.refusal_code("refund", json!({"id": 0})), Some(Code::BusinessConflict));
    assert!(core.call("other", "bank/cancel", json!({"id": 3}), None).is_ok());
}

const AGENTS: usize = 4;

/// Who may call whom, and whom that may lead to. Caller 0 is the origin.
type Grant = (usize, usize, BTreeSet<usize>);

fn network(grants: &[Grant]) -> Core {
    let mut file =
        "version: 1\nagents:\n  a0: {auth: {token: t0}, starts_tasks: true}\n".to_owned();
    for n in 1..=AGENTS {
        file += &format!(
            "  a{n}: {{auth: {{token: t{n}}}, url: 'http://127.0.0.1:1', protocol: a2a}}\n"
        );
    }
    file += "grants:\n";
    for (from, to, onward) in grants {
        let onward: Vec<_> = onward.iter().map(|n| format!("a{n}/message")).collect();
        file += &format!("  - {{from: a{from}, allow: a{to}/message, onward: {onward:?}}}\n");
    }
    Core::new(load(&file).unwrap())
}

proptest! {
    #![proptest_config(Runs { cases: 128, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Runs::default() })]

    #[test]
    fn a_call_needs_a_grant_and_the_onward_of_every_earlier_hop(
        grants in prop::collection::vec(
            (0..=AGENTS, 1..=AGENTS, prop::collection::btree_set(1..=AGENTS, 0..=AGENTS)), 10..30),
        walk in prop::collection::vec(1..=AGENTS, 12),
    ) {
        let mut core = network(&grants);
        let (mut caller, mut parent) = (0, None);
        let mut within_reach: BTreeSet<usize> = (1..=AGENTS).collect();
        for callee in walk {
            let admitting = || grants.iter().filter(|(from, to, _)| (*from, *to) == (caller, callee));
            let expected = admitting().count() > 0 && within_reach.contains(&callee);
            let decision = core.call(&format!("a{caller}"), &format!("a{callee}/message"), json!({}), parent.as_ref());
            prop_assert_eq!(decision.is_ok(), expected);
            if let Ok(admitted) = decision {
                within_reach.retain(|next| admitting().any(|(_, _, onward)| onward.contains(next)));
                (caller, parent) = (callee, Some(admitted));
            }
        }
    }

    #[test]
    fn a_rate_holds_in_every_window_and_refuses_no_more_than_that(
        limit in 1_usize..6,
        pauses in prop::collection::vec(0_u64..4000, 60),
    ) {
        let mut core = bank(&format!("rules: {{name: r, kind: rate, calls: bank/pay, limit: {limit}, per: 10s}}"));
        let mut admitted: Vec<u64> = Vec::new();
        for pause in pauses {
            core.now.0 += pause;
            let now = core.now.0;
            let within = |length: u64| admitted.iter().filter(|then| now - **then <= length).count();
            if core.refusal_code("pay", json!({})).is_none() {
                prop_assert!(within(10_000) < limit);
                admitted.push(now);
            } else {
                // A window may run over by a thousandth.
                prop_assert!(within(10_010) >= limit);
            }
        }
    }
}
