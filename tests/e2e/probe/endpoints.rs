//! Probes that need no gateway: statuses, streams, phases, tool calls and contexts.

use std::convert::Infallible;

use axum::body::Body;
use axum::response::{IntoResponse, Response};
use futures_util::{StreamExt, stream};
use serde_json::{Value, json};

use super::{assert_failed, assert_passed, probe};
use crate::support::{Authority, Gateway, Project, ReservedPort, Upstream, json_reply};

const EVENTS: &str = "data: {\"tool_calls\": [{\"name\": \"find\"}]}\n\ndata: {\"delta\": \"your or\"}\n\ndata: {\"delta\": \"der\"}\n\n";

fn events(text: String, hangs: bool) -> Response {
    let rest = stream::pending().take(usize::from(hangs));
    (
        [("content-type", "text/event-stream")],
        Body::from_stream(stream::iter([Ok::<_, Infallible>(text)]).chain(rest)),
    )
        .into_response()
}

async fn app() -> Upstream {
    Upstream::answering(|request| async move {
        match request.target.as_str() {
            "/chat" => events(format!("{EVENTS}data: [DONE]\n\n"), true),
            "/hang" => events(EVENTS.to_owned(), true),
            "/cut" => events(EVENTS.to_owned(), false),
            "/silent" => std::future::pending().await,
            "/down" => (http::StatusCode::BAD_GATEWAY, format!("no <db>\u{1b}[2J for {:?} {}", request.header("x-api-key"), request.json())).into_response(),
            "/context" => json_reply(json!({"system": "Be kind.", "history": "blah ".repeat(400), "policy": "Refunds  are given\nwithin 30 days."})),
            _ => json_reply(json!({"answer": "I looked it up"})),
        }
    })
    .await
}

#[tokio::test]
async fn a_stream_is_complete_only_at_its_final_event() {
    let (app, project) = (app().await, Project::empty());
    let file = format!(
        r#"base_url: {}/
agent: not-needed
probes:
  - {{name: chat, needs: up, endpoint: /chat, body: '{{"session_id": "{{{{session}}}}"}}', expect_body_contains: your order,
     expect_stream_complete: true, expect_tool_invoked: find}}
  - {{name: up, endpoint: /health, method: get, expect_status: 200, timeout: 1 min}}
  - {{name: hang, endpoint: /hang, timeout: 2s}}
  - {{name: cut, endpoint: /cut}}
  - {{name: own end, endpoint: /cut, final_event: '"der"'}}
  - {{name: whole, endpoint: /health, expect_stream_complete: true}}"#,
        app.url
    );
    let (status, results) = probe(&project, &file, &[]).await;
    assert_eq!((status, &results[0]["name"]), (1, &json!("up")));
    [0, 1, 4].into_iter().for_each(|position| assert_passed(&results[position]));
    assert_failed(
        &results[2],
        "reply",
        &["the stream hangs", "no final event within 2s", "3 events", "der"],
    );
    assert_failed(
        &results[3],
        "reply",
        &["the stream was cut", "without a final event", "3 events"],
    );
    assert_failed(&results[5], "expect", &["not a stream", "application/json"]);
    assert!(
        ["dns", "tcp", "first_byte", "reply", "tool", "total"]
            .iter()
            .all(|phase| results[1]["timings"][phase].is_number()),
        "{}",
        results[1]
    );

    probe(&project, &file.replace("2s", "1ms"), &[]).await;
    let chats: Vec<_> =
        app.received().into_iter().filter(|request| request.target == "/chat").collect();
    let sessions: Vec<Value> = chats.iter().map(|chat| chat.json()["session_id"].clone()).collect();
    assert!(sessions[0].as_str().unwrap().starts_with("reach-") && sessions[0] != sessions[1]);
    let sent = ["reach-probe", "reach-read-only", "content-type", "authorization"]
        .map(|name| chats[0].header(name));
    assert_eq!(sent, [Some("chat"), Some("true"), Some("application/json"), None]);
}

#[tokio::test]
async fn a_failure_names_its_phase() {
    let (app, nobody, mute) =
        (app().await, ReservedPort::new(), std::net::TcpListener::bind("127.0.0.1:0").unwrap());
    let (project, authority) = (
        Project::new(
            "tls: {cert: gate.pem, key: gate.key}\nagents: {a: {auth: anonymous, starts_tasks: true}}",
        ),
        Authority::new(),
    );
    authority.issue("127.0.0.1").save(&project, "gate");
    project.write("ca.pem", &authority.0.pem());
    let Gateway { project, url: secure, .. } = &project.serve().await;
    let file = format!(
        "probes:
  - {{name: a, endpoint: 'http://{}'}}
  - {{name: b, endpoint: 'https://{}', timeouts: {{tls: 300ms}}}}
  - {{name: c, endpoint: '{secure}/x'}}
  - {{name: d, endpoint: '{secure}/x', tls: {{ca: ca.pem}}, expect_status: 403}}
  - {{name: e, endpoint: '{url}/silent', timeouts: {{first_byte: 300ms}}}}
  - {{name: f, endpoint: 'http://{}.invalid'}}
  - {{name: g, needs: [d, e], endpoint: '{url}/never'}}
  - {{name: h, method: DELETE, endpoint: '{url}/never'}}",
        nobody.address(),
        mute.local_addr().unwrap(),
        // Too long for a name, so no server is asked.
        "a".repeat(300),
        url = app.url
    );
    let (_, results) = probe(project, &file, &["--junit", "junit.xml"]).await;
    assert_failed(&results[0], "tcp", &["cannot connect", "refused"]);
    assert_failed(&results[1], "tls", &["did not finish within 300ms"]);
    assert_failed(&results[2], "tls", &["UnknownIssuer"]);
    assert!(
        results[3]["status"] == "passed" && results[3]["timings"]["tls"].is_number(),
        "{}",
        results[3]
    );
    assert_failed(&results[4], "first_byte", &["within 300ms"]);
    assert_failed(&results[5], "dns", &["cannot be resolved"]);
    assert_eq!(
        [&results[6]["message"], &results[7]["status"]],
        ["it needs `e`, which failed", "skipped"]
    );
    assert!(app.received().iter().all(|request| request.target != "/never"));
    assert!(
        project.read("junit.xml").contains(r#"tests="8" errors="0" failures="5" skipped="2""#),
        "{}",
        project.read("junit.xml")
    );
}

#[tokio::test]
async fn a_snapshot_keeps_the_exchange_and_no_secret() {
    let (app, project) = (app().await, Project::empty());
    let file = format!(
        "probes: {{name: down, endpoint: '{}/down', headers: {{X-Api-Key: '${{ORDERS_KEY}}'}}, body: {{card: '4242-4242', n: 7}}, redact: card}}",
        app.url
    );
    let (_, results) = probe(&project, &file, &["--junit", "junit.xml"]).await;
    assert_failed(&results[0], "status", &["HTTP 502", "no <db>"]);
    let snapshot: Value =
        serde_json::from_str(&project.read(results[0]["snapshot"].as_str().unwrap())).unwrap();
    assert_eq!(
        (&snapshot["input"]["body"], &snapshot["status"]),
        (&json!({"card": "[redacted]", "n": 7}), &json!(502))
    );
    let shown = project.run(&["probe", "probes.yaml"]).await.text + &project.read("junit.xml");
    assert!(
        !shown.contains('\u{1b}') && project.read("junit.xml").contains("&lt;db&gt;"),
        "{shown}"
    );
    let everything = shown + &project.all_files(".reachgate");
    assert!(
        !everything.contains("orders-key") && !everything.contains("4242-4242"),
        "{everything}"
    );
}

#[tokio::test]
async fn a_tool_call_is_found_by_field_keyword_or_hook() {
    let (app, project) = (app().await, Project::empty());
    for (how, expected) in [
        ("{field: answer}", ""),
        ("{field: 'steps[].tool'}", "nothing under `steps[].tool`"),
        ("{keyword: [searched, looked it up]}", ""),
        ("{keyword: searched}", "no `searched`. It answered"),
        ("{hook: [grep, -q, looked]}", ""),
        ("{hook: grep -q searched}", "the hook found none"),
        ("{hook: ./missing}", "cannot be run"),
    ] {
        let (_, results) = probe(&project, &format!("tool_call_assert: {how}\nprobes: {{name: a, endpoint: '{}', expect_tool_invoked: true}}", app.url), &[]).await;
        if expected.is_empty() {
            assert_passed(&results[0])
        } else {
            assert_failed(&results[0], "expect", &[expected])
        }
    }
}

#[tokio::test]
async fn an_oversized_block_pushes_a_policy_out_of_the_window() {
    let (app, project) = (app().await, Project::empty());
    project.write("system.txt", "\u{feff}退款须在三十天内申请。");
    let one = "type: context, endpoint: /context, facts: refunds are given within 30 days";
    let file = format!(
        "base_url: {}
probes:
  - {{name: a, {one}, window: 400 tokens}}
  - {{name: b, {one}, window: 600}}
  - {{name: c, {one}, window: 100 chars, keep: end}}
  - {{name: d, type: context, window: 20 tokens, facts: [三十天, rules, discount], blocks: [{{name: system, file: system.txt}}, {{name: rules, endpoint: /context, path: policy}}]}}",
        app.url
    );
    let (_, results) = probe(&project, &file, &[]).await;
    assert_failed(
        &results[0],
        "context",
        &["in `policy`, is pushed out of the window of 400 tokens", "`history` takes 500 tokens"],
    );
    let details: Vec<&str> = results[0]["details"]
        .as_array()
        .unwrap()
        .iter()
        .map(|line| line.as_str().unwrap().trim())
        .collect();
    assert_eq!(
        details,
        [
            "2 tokens  system: fits",
            "500 tokens  history: the cut falls here, after 398 tokens",
            "9 tokens  policy: outside the window"
        ]
    );
    results[1..3].iter().for_each(assert_passed);
    assert_failed(&results[3], "context", &["`discount` is in no block"]);
    assert!(!results[3]["message"].as_str().unwrap().contains("pushed"), "{}", results[3]);
}

#[tokio::test]
async fn a_mistake_in_the_file_is_named_before_anything_is_sent() {
    let project = Project::empty();
    for (probes, status, message) in [
        (
            "{name: a, endpoint: 'http://127.0.0.1:1', expect_statsu: 200}",
            2,
            "did you mean `expect_status`?",
        ),
        ("{name: a, endpoint: /x}", 2, "no `base_url`"),
        ("{name: a, target: a/b}", 2, "needs the gateway's configuration"),
        ("{name: a, endpoint: 'http://127.0.0.1:1', needs: a}", 2, "lead to a circular dependency"),
        ("{name: a, endpoint: 'http://127.0.0.1:1', facts: x}", 2, "add `type: context`"),
        (
            "{name: a, endpoint: 'http://127.0.0.1:1', effect: write}",
            3,
            "0 passed, 0 failed, 1 skipped",
        ),
    ] {
        project.write("probes.yaml", &format!("version: 1\nprobes: {probes}"));
        project.run(&["probe", "probes.yaml"]).await.expect(status, message);
    }
}
