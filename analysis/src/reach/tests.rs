//! Checks the search against a brute-force evaluation of every chain in the simulator.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use reachgate_core::catalog::Capability;
use reachgate_core::document::{Document, Variables};
use reachgate_core::generate::Rng;
use reachgate_core::policy::Policy;
use reachgate_core::simulate::{CallHandle, SimulatedCall, Simulator};
use reachgate_core::yaml::{Diagnostic, Source};

use super::{Bound, GrantIndex};
use crate::check::AssertionVerdict;
use crate::policy_file::PolicyFile;

const CONDITIONS: &[&str] = &[
    r#"context.origin == Agent::"o0""#,
    r#"context.origin != Agent::"o1" && context.args.n == 1"#,
    "context.args.n == 0",
    "context.args.n > 5",
    "context.depth == 2",
];

/// Two origins, four agents that call each other, and a tool. Returns the file and its Cedar file.
fn random_policy(rng: &mut Rng, has_conditions: bool) -> (String, String) {
    let mut text = format!(
        "version: 1\nlimits: {{chain_depth: {}}}\ncedar: more.cedar\nagents:\n",
        3 + rng.below(3)
    );
    let callers = ["o0", "o1", "a0", "a1", "a2", "a3"];
    let mut names = Vec::new();
    for origin in &callers[..2] {
        text += &format!("  {origin}: {{auth: {{token: {origin}}}, starts_tasks: true}}\n");
    }
    for agent in callers[2..].iter().chain(&["tool"]) {
        let auth =
            if *agent == "tool" { String::new() } else { format!("auth: {{token: {agent}}}, ") };
        let params = "{params: {n: {enum: [0, 1]}}}";
        text += &format!(
            "  {agent}: {{{auth}url: 'http://x', protocol: jsonrpc, capabilities: {{x: {params}, y: {params}}}}}\n"
        );
        names.extend(["x", "y"].map(|name| format!("{agent}/{name}")));
    }
    let when = |rng: &mut Rng| rng.pick(CONDITIONS).filter(|_| has_conditions && rng.chance(30));
    text += "grants:\n";
    for number in 0..8 + rng.below(10) {
        let from = if number < 6 { number } else { rng.below(6) };
        // Mostly of the next agent, so that there are long chains.
        let next = 2 * from.saturating_sub(1);
        let mut name = || &*names[if rng.chance(80) { next + rng.below(2) } else { rng.below(10) }];
        let (from, allow) = (callers[from], [name(), name()].join(", "));
        let onward: Vec<&str> =
            names.iter().map(String::as_str).filter(|_| rng.chance(75)).collect();
        let when = when(rng).map(|when| format!(", when: '{when}'")).unwrap_or_default();
        text += &format!(
            "- {{from: {from}, allow: [{allow}], onward: [{}]{when}}}\n",
            onward.join(", ")
        );
    }
    text += "assert_never:\n";
    for (origin, name) in
        callers[..2].iter().flat_map(|origin| names.iter().map(move |name| (origin, name)))
    {
        text += &format!("- {{name: {origin} {name}, from: {origin}, reach: {name}}}\n");
    }
    let (caller, name) = (rng.pick(&callers).unwrap(), rng.pick(&names).unwrap());
    let when = when(rng).map(|when| format!(" when {{ {when} }}")).unwrap_or_default();
    (
        text,
        format!(
            "forbid (principal == Agent::\"{caller}\", action == Action::\"{name}\", resource){when};"
        ),
    )
}

/// Tries every chain, and records the length of the shortest one to each capability.
fn brute_force(
    simulator: &mut Simulator,
    policy: &Policy,
    (caller, parent, depth): (&str, Option<&CallHandle>, usize),
    shortest: &mut BTreeMap<String, usize>,
) {
    let values = if policy.authorizer.mentions("n") { 0..2 } else { 0..1 };
    let granted =
        |capability: &&Arc<Capability>| policy.authorizer.could_admit(caller, capability.name());
    for (capability, n) in policy
        .capabilities()
        .iter()
        .filter(granted)
        .flat_map(|c| values.clone().map(move |n| (c, n)))
    {
        let args = &[("n".to_owned(), n.into())].into_iter().collect();
        let request = SimulatedCall {
            caller,
            capability,
            args,
            task: "t",
            parent,
            is_approved: false,
            planted: &[],
        };
        if let Some(ticket) = simulator.call(&request).unwrap().handle {
            let known = shortest.entry(capability.name().to_owned()).or_insert(depth);
            *known = depth.min(*known);
            brute_force(
                simulator,
                policy,
                (capability.agent(), Some(&ticket), depth + 1),
                shortest,
            );
            simulator.complete(ticket, reachgate_core::simulate::SimulatedOutcome::Succeeded, None);
        }
    }
}

#[test]
fn check_agrees_with_brute_force() {
    let folder = tempfile::tempdir().unwrap();
    let mut seen = BTreeMap::new();
    for seed in 0..60 {
        let has_conditions = seed % 3 == 0;
        let (text, cedar) = random_policy(&mut Rng::new(seed, 0), has_conditions);
        std::fs::write(folder.path().join("more.cedar"), cedar).unwrap();
        let policy = Arc::new(load_in(&text, folder.path()).unwrap());
        let file =
            PolicyFile::from_source(Source::new("f", &text), &folder.path().join("f")).unwrap();
        let (index, results) =
            (GrantIndex::new(&policy), file.check_assertions(&GrantIndex::new(&file.enforced)));
        for origin in ["o0", "o1"] {
            let mut shortest = BTreeMap::new();
            brute_force(
                &mut Simulator::new(Arc::clone(&policy)),
                &policy,
                (origin, None, 1),
                &mut shortest,
            );
            let [lower, upper] = [Bound::Lower, Bound::Upper]
                .map(|bound| index.search(origin, bound, &index.full_set(), usize::MAX));
            for (position, capability) in policy.capabilities().iter().enumerate() {
                let (name, length) =
                    (format!("{origin} {}", capability.name()), shortest.get(capability.name()));
                let verdict = results.iter().find(|results| results.name == name).unwrap().verdict;
                let expected: &[AssertionVerdict] =
                    match (lower.reached.contains(position), length, has_conditions) {
                        (true, ..) => &[AssertionVerdict::Violated],
                        (false, None, false) => &[AssertionVerdict::Proved],
                        (false, None, true) => {
                            &[AssertionVerdict::Proved, AssertionVerdict::Depends]
                        }
                        (false, Some(_), _) => {
                            &[AssertionVerdict::Violated, AssertionVerdict::Depends]
                        }
                    };
                assert!(expected.contains(&verdict), "{name} is {verdict:?}\n{text}");
                assert!(length.is_some() || !lower.reached.contains(position), "{name}\n{text}");
                if !has_conditions {
                    assert_eq!(
                        upper.path(position).len(),
                        length.copied().unwrap_or(0),
                        "{name}\n{text}"
                    );
                }
                *seen
                    .entry(format!("{verdict:?} {}", length.map_or(0, |length| *length.min(&4))))
                    .or_insert(0) += 1;
            }
        }
    }
    for kind in ["Proved 0", "Depends 0", "Violated 1", "Violated 4"] {
        assert!(seen.get(kind) > Some(&5), "{seen:?}");
    }
}

#[test]
fn a_search_that_runs_out_of_budget_rules_nothing_out() {
    let (text, _) = random_policy(&mut Rng::new(1, 0), false);
    let policy = load_in(&text.replace("cedar: more.cedar", ""), Path::new("")).unwrap();
    let index = GrantIndex::new(&policy);
    let [partial, complete] =
        [0, usize::MAX].map(|budget| index.search("o0", Bound::Upper, &index.full_set(), budget));
    let missed = complete.reached.difference(&partial.reached);
    assert!(!missed.is_empty() && partial.undecided.is_superset(&missed));
}

fn load_in(text: &str, folder: &Path) -> Result<Policy, Diagnostic> {
    let source = Source::new("reachgate.yaml", text);
    Policy::read(&Document::parse(source, &folder.join("reachgate.yaml"), Variables::default())?)
}
