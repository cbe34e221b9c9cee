//! Checks that the published JSON Schema agrees with the configuration loader.

use std::collections::BTreeSet;
use std::path::Path;

use reachgate_analysis::init::{SCHEMA, generate};
use reachgate_core::document::{Document, Variables};
use reachgate_core::test_plan::TestPlan;
use reachgate_core::yaml::{Diagnostic, Node, Source};
use reachgate_gateway::settings::Deployment;
use serde_json::{Value, json};

/// Together these use every mapping that the loader knows. The first two stop at a missing file.
const SAMPLES: &[&str] = &[
    "tls: {cert: c, key: k}",
    "state: {sentinel: {master: m}, redis: 'rediss://r', key: 0123456789abcdef, tls: {ca: c}}",
    "limits: {}\naudit: {}\ntelemetry: {otlp: 'http://t'}\nadmin: {operators: {o: {token: o}}, notify: {url: 'http://n'}}
grants: {from: a, allow: 'b/*', args: {n: {under: /docs}}}
rules:
- {name: r1, kind: rate, calls: b/x, limit: 1, per: 1s}
- {name: r2, kind: budget, calls: b/x, limit: 1, per: 1s, sum: args.n}
- {name: r3, kind: fresh, calls: b/x, after: b/x, within: 1s, seen: result.n, sent: args.n}
- {name: r4, kind: breaker, calls: b/x}
- {name: r5, kind: risk, calls: b/x, scorer: 'http://s', above: 0.5}
- {name: r6, kind: provenance, calls: b/x, args: n, from: [request, {reply: b/x, fields: n}], allow: 1}
assert_never: [{name: n, from: a, total: {calls: b/x, above: 1}}, {name: f, from: a, flow: {calls: b/x, args: n}}]
fuzz: {entries: {as: a, call: b/x, args: {n: '{{prompt}}'}, prompts: p}}
tests: {chain: a, call: b/x, expect: allow, after: {call: b/x}}",
];
const AGENTS: &str = "version: 1
agents:
  a: {auth: {jwt: {issuer: i, audience: a, jwks: 'https://k'}}, starts_tasks: true}
  b: {url: 'http://b', protocol: mcp, token_exchange: {url: 'https://t', client_id: i, client_secret: s, audience: a}, canary: {url: 'http://c', percent: 5}, capabilities: {x: {effect: read}}}
";

fn collect_key_sets(schema: &Value, sets: &mut Vec<BTreeSet<String>>) {
    if schema.get("additionalProperties") == Some(&json!(false)) {
        sets.push(schema["properties"].as_object().unwrap().keys().cloned().collect());
    }
    let parts: Vec<&Value> = schema
        .as_object()
        .into_iter()
        .flat_map(|members| members.values())
        .chain(schema.as_array().into_iter().flatten())
        .collect();
    for part in parts {
        collect_key_sets(part, sets);
    }
}

fn load(file: &Value) -> Result<(), Diagnostic> {
    let source = Source::new("f", &file.to_string());
    let document = Document::parse(source, Path::new("nowhere/f"), Variables::default())?;
    TestPlan::read(&document, &Deployment::read(&document)?.policy).map(drop)
}

/// Adds an unknown key to each mapping at or below `pointer` in turn, and collects the keys that the
/// loader's error lists in its place.
fn collect_accepted_keys(file: &Value, pointer: &str, sets: &mut Vec<BTreeSet<String>>) {
    let children: Vec<String> = match file.pointer(pointer).unwrap() {
        Value::Object(members) => members.keys().cloned().collect(),
        Value::Array(items) => (0..items.len()).map(|index| index.to_string()).collect(),
        _ => return,
    };
    let mut edited = file.clone();
    if let Some(members) = edited.pointer_mut(pointer).unwrap().as_object_mut() {
        members.insert("qqqqqqqqqq".to_owned(), Value::Null);
        let error = load(&edited).err().map(|error| error.to_string()).unwrap_or_default();
        if let Some((_, listed)) =
            error.split_once("expected one of ").filter(|_| error.starts_with("unknown key"))
        {
            sets.push(listed.split(", ").map(|key| key.trim_matches('`').to_owned()).collect());
        }
    }
    for child in children {
        collect_accepted_keys(file, &format!("{pointer}/{child}"), sets);
    }
}

#[test]
fn the_schema_and_the_loader_know_the_same_keys() {
    let (mut published, mut asked, mut loaded) = (Vec::new(), Vec::new(), Vec::new());
    collect_key_sets(&serde_json::from_str(SCHEMA).unwrap(), &mut published);
    for sample in SAMPLES {
        let file = Node::parse(&Source::new("f", &format!("{AGENTS}{sample}"))).unwrap().to_json();
        loaded.push(load(&file).is_ok());
        collect_accepted_keys(&file, "", &mut asked);
    }
    assert_eq!(loaded, [false, false, true]);
    for keys in &asked {
        assert!(
            published.iter().any(|set| set.is_superset(keys)),
            "the schema lacks one of {keys:?}"
        );
    }
    for set in &published {
        let known: BTreeSet<String> =
            asked.iter().filter(|keys| keys.is_subset(set)).flatten().cloned().collect();
        assert_eq!(*set, known);
    }
}

#[test]
fn the_schema_accepts_what_loads_and_rejects_a_typo() {
    let validator = jsonschema::validator_for(&serde_json::from_str(SCHEMA).unwrap()).unwrap();
    let errors = |text: &str| {
        validator
            .iter_errors(&Node::parse(&Source::new("f", text)).unwrap().to_json())
            .map(|error| error.to_string())
            .collect::<Vec<_>>()
    };
    let starter = generate(Path::new("nowhere/f"), "127.0.0.1:1", &["用户".to_owned()], None, &[])
        .unwrap()
        .text;
    let seeds = [
        include_str!("../../../gateway/seeds/config/everything"),
        include_str!("../../../gateway/seeds/config/shop"),
        &starter,
    ];
    for text in
        SAMPLES.iter().map(|sample| format!("{AGENTS}{sample}")).chain(seeds.map(str::to_owned))
    {
        assert_eq!(errors(&text), [""; 0], "{text}");
    }
    for typo in [
        "mode: enforcing",
        "grants: {from: a, alow: b/x}",
        "rules: [{name: r, kind: rates, calls: b/x}]",
    ] {
        assert_ne!(errors(&format!("{AGENTS}{typo}")), [""; 0], "{typo}");
    }
}
