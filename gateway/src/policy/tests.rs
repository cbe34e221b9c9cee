//! The short cut for policies without conditions, against Cedar itself.

use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::{Config as Runs, RngSeed};

use super::{Answer, Facts};
use crate::chain::Chain;
use crate::config::tests::load_in;
use crate::id::Time;

const AGENTS: &str = "version: 1
agents:
  a: {auth: {token: a}, starts_tasks: true}
  b: {auth: {token: b}, starts_tasks: true}
  x: {url: 'http://x', protocol: jsonrpc, capabilities: {one: {}, two: {}}}
  y: {url: 'http://y', protocol: jsonrpc, capabilities: {one: {}}}
cedar: more.cedar";

const PRINCIPALS: &[&str] =
    &["", r#"== Agent::"a""#, r#"in Agent::"b""#, "is Agent", r#"is Agent in Agent::"a""#];
const SCOPES: &[&str] = &[
    "action, resource",
    r#"action == Action::"x/one", resource is Agent"#,
    r#"action in [Action::"x/two", Action::"y/one"], resource"#,
    r#"action in Action::"y/one", resource == Agent::"y""#,
    r#"action, resource in Agent::"x""#,
];

fn sorted(mut answer: Answer) -> Answer {
    if let Answer::Permitted(ids) | Answer::Forbidden(ids) = &mut answer {
        ids.sort_by_key(ToString::to_string);
    }
    answer
}

proptest! {
    #![proptest_config(Runs { cases: 64, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Runs::default() })]

    #[test]
    fn without_conditions_the_answer_is_cedars(
        policies in prop::collection::vec((select(&["permit", "permit", "forbid"][..]), select(PRINCIPALS), select(SCOPES)), 1..5),
    ) {
        let folder = tempfile::tempdir().unwrap();
        let text: String = policies.iter().map(|(effect, who, scope)| format!("{effect}(principal {who}, {scope});\n")).collect();
        std::fs::write(folder.path().join("more.cedar"), text).unwrap();
        let config = load_in(AGENTS, folder.path()).unwrap();
        for (caller, capability) in ["a", "b"].into_iter().flat_map(|caller| config.capabilities().iter().map(move |c| (caller, c))) {
            let Some(slice) = config.policy.slice(caller, capability.name()) else { continue };
            let chain = Chain::start(caller.into(), Default::default(), "t".into(), Time::NEVER);
            let facts = Facts { caller, capability, args: &Default::default(), chain: &chain };
            prop_assert!(slice.mentioned.is_empty());
            prop_assert_eq!(sorted(slice.evaluate(&facts).unwrap()), sorted(slice.evaluate_with(&facts, Vec::new()).unwrap()));
        }
    }
}
