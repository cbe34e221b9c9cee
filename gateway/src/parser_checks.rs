//! Properties that each of the gateway's own parsers must satisfy for any input.
//!
//! The targets in tests/parsers drive these checks with libFuzzer. The test below drives them with
//! mutations of the same seeds.

#![allow(
    clippy::unwrap_used,
    clippy::panic,
    clippy::indexing_slicing,
    reason = "a check fails by panicking"
)]

use std::path::Path;
use std::sync::{Arc, LazyLock};

use bytes::{Bytes, BytesMut};
use http::{HeaderMap, HeaderName, HeaderValue};
use reachgate_core::call::{Handle, Operation};
use reachgate_core::catalog::{Endpoint, Method, UriPattern};
use reachgate_core::chain::headers::{self, ChainHeaders};
use reachgate_core::decide::{CallDecision, CallRequest};
use reachgate_core::document::{Document, Variables};
use reachgate_core::id::{CallId, Time};
use reachgate_core::keys::Keys;
use reachgate_core::policy::Policy;
use reachgate_core::protocol::{
    self, CallerView, EnvelopeScanner, ErrorFormat, Incoming, splice, sse, url,
};
use reachgate_core::redact::Scrubber;
use reachgate_core::refusal::Refusal;
use reachgate_core::state::State;
use reachgate_core::test_plan::TestPlan;
use reachgate_core::url::Url;
use reachgate_core::yaml::{Diagnostic, Node, Source};
use serde_json::Value;

use crate::settings::Deployment;
use crate::upstream::plain::wire::{Head, HeadReader};
use crate::upstream::stdio::StdioBridge;

static KEYS: LazyLock<Arc<Keys>> = LazyLock::new(|| Arc::new(Keys::derive("checks")));

/// Checks that serde_json, the envelope scanner and the splicer agree with the strict parser on
/// what it accepts, and that each fast path gives the same result as the slow one.
pub fn json(input: &[u8]) {
    let mut scanner = EnvelopeScanner::default();
    input.chunks(7).for_each(|chunk| scanner.feed(chunk));
    let spliced = splice::set(input, &["params", "added"], &true.into());
    let Ok(strict) = reachgate_core::json::parse_object(input, 64) else { return };
    static SCRUBBER: LazyLock<Scrubber> =
        LazyLock::new(|| Scrubber::new(&["wipewipe".to_owned()]).unwrap());
    if SCRUBBER.leaves_unchanged(&strict) {
        assert!(SCRUBBER.scrub_arguments(&strict, &|_| false).iter().eq(&strict));
    }
    let strict = Value::Object(strict);
    assert!(same_value(&strict, &serde_json::from_slice(input).unwrap()));
    // The counter adds one for each empty list or object, and omits the top-level value.
    assert!(reachgate_core::json::has_more_values_than(
        input,
        count_values(&strict).saturating_sub(2)
    ));
    assert!(!reachgate_core::json::has_more_values_than(input, 2 * count_values(&strict)));
    if let Some(parsed) =
        strict.as_object().filter(|_| input.len() < 1000).map(EnvelopeScanner::from_parsed)
    {
        assert_eq!((scanner.id, scanner.method), (parsed.id, parsed.method));
    }
    if let Some(spliced) = spliced {
        let mut expected = strict;
        expected["params"]["added"] = true.into();
        assert_eq!(
            Value::Object(reachgate_core::json::parse_object(&spliced, 65).unwrap()),
            expected
        );
    }
}

fn count_values(value: &Value) -> usize {
    1 + match value {
        Value::Array(items) => items.iter().map(count_values).sum(),
        Value::Object(members) => members.values().map(count_values).sum(),
        _ => 0,
    }
}

fn same_value(one: &Value, other: &Value) -> bool {
    match (one, other) {
        (Value::Number(one), Value::Number(other)) => one.as_f64() == other.as_f64(),
        (Value::Array(one), Value::Array(other)) => {
            one.len() == other.len() && one.iter().zip(other).all(|(a, b)| same_value(a, b))
        }
        (Value::Object(one), Value::Object(other)) => {
            one.len() == other.len()
                && one.iter().all(|(k, a)| other.get(k).is_some_and(|b| same_value(a, b)))
        }
        _ => one == other,
    }
}

/// Checks that chunking does not change the server-sent events, and that encoded events parse back
/// unchanged.
pub fn events(input: &[u8]) {
    let relay = |stream: &[u8], chunk: usize, limit: usize| {
        let (mut parser, mut output) = (sse::EventParser::new(limit), Vec::new());
        for piece in stream.chunks(chunk) {
            let mut piece = Bytes::copy_from_slice(piece);
            while let Some(event) = parser.next(&mut piece).ok()? {
                output.extend(event.encode());
            }
        }
        Some(output)
    };
    let whole = relay(input, usize::MAX, 200);
    assert_eq!(relay(input, 1, 200), whole);
    assert_eq!(relay(input, 3, 200), whole);
    if let Some(output) = whole {
        assert_eq!(relay(&output, usize::MAX, usize::MAX), Some(output));
    }
}

/// Checks that chunking changes neither how an upstream's HTTP response is read nor the bytes left
/// over after it.
pub fn http(input: &[u8]) {
    let read = |chunk: usize| {
        let (mut reader, mut received) = (HeadReader::new(false), BytesMut::new());
        let (mut head, mut body) = (None::<Head>, Vec::new());
        for piece in input.chunks(chunk) {
            received.extend_from_slice(piece);
            if head.is_none() {
                head = reader.read(&mut received, |_| true).ok()?;
            }
            while let Some(head) = &mut head
                && let Some(piece) = head.framing.next(&mut received).ok()?
            {
                body.extend(piece);
            }
        }
        let Head { response, framing, is_reusable } = head?;
        Some((response.status(), response.headers().clone(), framing, is_reusable, body, received))
    };
    let whole = read(usize::MAX);
    assert_eq!(read(1), whole);
    assert_eq!(read(7), whole);
}

/// Checks the parsers of paths, queries, URIs, URLs, URI patterns, baggage and chain tokens.
pub fn addresses(input: &[u8]) {
    let _ = url::parse_fields(input);
    let Ok(text) = std::str::from_utf8(input) else { return };
    if let Ok(segments) = url::parse_segments(text) {
        assert!(segments.iter().all(|segment| segment != ".." && !segment.contains('/')));
        assert_eq!(url::parse_segments(&url::path(&segments)).unwrap(), segments);
    }
    if let Ok(uri) = url::parse_resource_uri(text) {
        let path = uri.split(['?', '#']).next().unwrap();
        assert!(!path.contains("/../") && !path.contains(['%', '\\']));
    }
    if let Some(parsed) = Url::parse(text) {
        assert!(!parsed.origin.contains(['@', '\\']));
        assert_eq!(Url::parse(&parsed.origin).unwrap().origin, parsed.origin);
    }
    if let Some((pattern, uri)) = text.split_once('\n')
        && let Ok(pattern) = UriPattern::parse(pattern)
    {
        assert!(pattern.bind(uri).is_none() || pattern.matches_leniently(uri));
    }
    assert_eq!(
        headers::tokens_in_baggage(&headers::replace_baggage_token(text, Some("ours"))),
        ["ours"]
    );
    assert_eq!(reachgate_core::chain::token::verify(&KEYS.chain, text), None);
    assert_eq!(KEYS.unseal("agent", text), None);
}

const AGENTS: &str = "version: 1
agents:
  user: {auth: {token: user}, starts_tasks: true}
  a2a: {url: 'http://agent:1/a', protocol: a2a, interfaces: /rest, allow_webhooks: 'http://hook/in'}
  mcp:
    auth: {token: mcp}
    url: http://agent:1/mcp
    protocol: mcp
    allow_asks: roots
    capabilities:
      look: {method: stock, match: {action: query}, params: {sku: {pattern: '^SKU'}}}
      wipe: {}
      doc: {resource: 'doc://{id}/text', params: {id: integer}}
      hello: {prompt: hello}
  rpc: {url: 'http://agent:1', protocol: jsonrpc, capabilities: {wipe: {}, rest: {method: '*'}}}
  http:
    url: http://agent:1/api
    protocol: http
    capabilities: {wipe: {method: GET /o/wipe}, view: {method: 'GET /o/{id}'}, add: {method: POST /o}}
grants: {from: user, allow: [a2a/*, mcp/look, mcp/doc, mcp/hello, rpc/rest, http/view, http/add]}
";

/// The view of the caller `user` on one endpoint.
struct UserView<'a>(&'a Policy, &'a Endpoint);

impl CallerView for UserView<'_> {
    fn endpoint(&self) -> &Endpoint {
        self.1
    }

    fn can_list(&self, method: &Method) -> bool {
        self.0.is_listed_for("user", self.1, method)
    }

    fn owns(&self, handle: &Handle) -> bool {
        handle.id == "mine"
    }

    fn seal(&self, text: &str) -> Option<String> {
        KEYS.seal(&self.1.agent, text)
    }

    fn check_server_request(&self, method: &str, kinds: &[&str]) -> Result<(), Refusal> {
        self.0.check_request_to_caller(&self.1.agent, method, kinds)
    }
}

/// Checks a whole exchange in any protocol. The input has four lines: `agent VERB target`, headers,
/// a body and a reply. No admitted call may leave the agent's URL or name `wipe`, and no reply may
/// list `wipe`.
pub fn exchange(input: &[u8]) {
    static DEPLOYMENT: LazyLock<Deployment> = LazyLock::new(|| compile(AGENTS).unwrap());
    let Deployment { policy, settings } = &*DEPLOYMENT;
    let mut lines = input.splitn(4, |byte| *byte == b'\n');
    let [first, fields, body, reply] = [(); 4].map(|()| lines.next().unwrap_or(b""));
    let first = String::from_utf8_lossy(first);
    let [agent, verb, target] = first.split(' ').collect::<Vec<_>>()[..] else { return };
    let (Some(endpoint), Ok(verb), Ok(target)) =
        (policy.endpoint(agent), verb.parse(), format!("/{target}").parse::<http::Uri>())
    else {
        return;
    };
    let header = |field: &[u8]| {
        let (name, value) = field.split_at(field.iter().position(|byte| *byte == b':')?);
        Some((HeaderName::try_from(name).ok()?, HeaderValue::try_from(&value[1..]).ok()?))
    };
    let headers: HeaderMap = fields.split(|byte| *byte == b'|').filter_map(header).collect();
    let error_format =
        ErrorFormat::for_request(endpoint.protocol, target.path(), || EnvelopeScanner::scan(body));
    StdioBridge::fuzz_routing(body, reply);
    let address = &settings.upstreams[agent].address;
    let decoded = protocol::decode(&Incoming {
        endpoint,
        address,
        limits: &policy.limits,
        is_observing: false,
        public_url: &|| "http://gateway/a2a".to_owned(),
        declared_paths: &[],
        keys: &KEYS,
        verb: &verb,
        path: target.path(),
        query: target.query(),
        headers: &headers,
        body: Bytes::copy_from_slice(body),
        scanner: &Default::default(),
    });
    let (decoded, presented) = match decoded.and_then(|d| Ok((d, ChainHeaders::read(&headers)?))) {
        Ok(read) => read,
        Err(refusal) => return drop(error_format.refusal_response(&refusal, CallId(1))),
    };
    let is_invocation = matches!(decoded.call.operation, Operation::Invoke(_));
    let caller = Arc::<str>::from("user").into();
    let request = CallRequest {
        policy: Arc::clone(policy),
        environment: Arc::default(),
        keys: Arc::clone(&KEYS),
        id: CallId(1),
        caller,
        endpoint: Arc::clone(endpoint),
        chain_headers: presented,
        call: decoded.call,
    };
    let state = State::default();
    let lookup = request.look_up_chain(&state, Time(0));
    if let (CallDecision::Admitted(_), _) =
        Box::new(request).into_resolved(lookup).evaluate().conclude(&state, Time(0))
    {
        let outbound = decoded.outbound;
        assert!(
            outbound.url.starts_with(&address.url.to_base_url()) || !is_invocation,
            "{}",
            outbound.url
        );
        let path = outbound.url.split('?').next().unwrap().to_lowercase();
        assert!(
            !path.contains("/../") && !path.trim_end_matches('/').ends_with("/api/o/wipe"),
            "{path}"
        );
        if let Ok(sent) =
            decoded.exchange.attach_token(outbound.body, is_invocation.then_some("token"))
        {
            let sent: Value = serde_json::from_slice(&sent).unwrap_or_default();
            assert!(agent != "rpc" || sent["method"] != "wipe");
            assert!(
                agent != "mcp"
                    || sent["method"] != "tools/call"
                    || sent["params"]["arguments"]["action"] == "query"
            );
        }
    }
    if let Some((signal, _)) = decoded.exchange.peek(reply) {
        let mut reply = serde_json::from_slice(reply).unwrap();
        let analysis = decoded.exchange.read(&mut reply, &UserView(policy, endpoint)).unwrap();
        assert!(!analysis.edited && analysis.rejection.is_none());
        assert_eq!(analysis.signals, [signal]);
    }
    let Ok(mut reply) = serde_json::from_slice::<Value>(reply) else { return };
    let _ = (decoded.exchange.extract_result(&reply), decoded.exchange.listed_handles(&reply));
    if decoded
        .exchange
        .read(&mut reply, &UserView(policy, endpoint))
        .is_ok_and(|r| r.rejection.is_none())
    {
        let listed =
            |pointer: &str| reply.pointer(pointer).and_then(Value::as_array).into_iter().flatten();
        assert!(agent != "mcp" || listed("/result/tools").all(|tool| tool["name"] == "stock"));
        if agent == "a2a" && target.path().ends_with("agent-card.json") {
            let interfaces = listed("/supportedInterfaces").chain(listed("/additionalInterfaces"));
            let mut urls = interfaces.chain([&reply]).filter_map(|each| each.get("url"));
            assert!(urls.all(|url| {
                format!("{}/", url.as_str().unwrap()).starts_with("http://gateway/a2a/")
            }));
        }
    }
}

fn compile(text: &str) -> Result<Deployment, Diagnostic> {
    let (source, variables) =
        (Source::new("reachgate.yaml", text), Variables::from_fn(|_| Some("v".to_owned())));
    let document = Document::parse(source, Path::new("no-such-folder/reachgate.yaml"), variables)?;
    let deployment = Deployment::read(&document)?;
    TestPlan::read(&document, &deployment.policy).map(|_| deployment)
}

/// Checks that any configuration either loads or gives a message that is safe to print.
pub fn config(input: &[u8]) {
    let text = String::from_utf8_lossy(input);
    // A host name in `listen` would be looked up on the network.
    if Node::parse(&Source::new("", &text)).is_ok_and(|root| root.get("listen").is_some()) {
        return;
    }
    if let Err(diagnostic) = compile(&text) {
        assert!(!diagnostic.to_string().contains('\u{1b}'));
    }
}

/// Checks that reading a damaged audit log ends, with no more results than the log has lines.
pub fn audit(input: &[u8]) {
    let folder = std::env::temp_dir().join(format!("reachgate-check-{}", std::process::id()));
    std::fs::create_dir_all(folder.join("audit")).unwrap();
    std::fs::write(folder.join("audit/1.jsonl"), input).unwrap();
    let lines = input.split(|byte| *byte == b'\n').count();
    assert!(reachgate_audit::Reader::open(&folder).unwrap().take(lines + 1).count() < lines);
    std::fs::write(folder.join("key"), "k".repeat(32)).unwrap();
    let verified = reachgate_audit::verify(&folder, None).unwrap();
    assert_eq!(verified.errors.is_empty(), verified.lines == 0);
    std::fs::remove_dir_all(folder).unwrap();
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::sample::{Index, select};
    use proptest::test_runner::{Config, RngSeed, TestRunner};

    const PIECES: &[&str] = &[
        "", "\"", "\\", "{", "}", "[", "]", ",", ":", "\n", "\r", "\r\n", "%", "%2e", "%2F", "/",
        "..", "*", "?", "#", "null", "1e999", "\\u0000", "\u{feff}", "ſ", "_", " ", "{{", "${",
        "&a ", "*a", "wipe", "data:",
    ];

    /// Each case is one of the target's seeds, with a few ranges replaced.
    fn check(target: &str, cases: u32, property: fn(&[u8])) {
        let folder = format!("{}/seeds/{target}", env!("CARGO_MANIFEST_DIR"));
        let mut seeds: Vec<_> = std::fs::read_dir(folder)
            .unwrap()
            .map(|f| std::fs::read(f.unwrap().path()).unwrap())
            .collect();
        seeds.sort();
        seeds.iter().for_each(|seed| property(seed));
        let edits = prop::collection::vec((any::<Index>(), 0..6_usize, select(PIECES)), 1..4);
        let runs = Config {
            cases,
            rng_seed: RngSeed::Fixed(1),
            failure_persistence: None,
            ..Config::default()
        };
        let outcome = TestRunner::new(runs).run(&(select(seeds), edits), |(mut input, edits)| {
            for (position, length, piece) in edits {
                let start = position.index(input.len() + 1);
                input.splice(start..input.len().min(start + length), piece.bytes());
            }
            property(&input);
            Ok(())
        });
        outcome.unwrap();
    }

    #[test]
    fn every_parser_property_holds_on_mutated_seeds() {
        check("json", 2000, super::json);
        check("events", 1000, super::events);
        check("http", 2000, super::http);
        check("addresses", 1000, super::addresses);
        check("exchange", 3000, super::exchange);
        check("config", 100, super::config);
        check("audit", 200, super::audit);
    }
}
