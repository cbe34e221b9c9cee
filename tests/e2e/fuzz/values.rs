//! The values that prompts and the worst case try.

use serde_json::json;

use super::{Scene, Turn};
use crate::support::Project;

fn policy(grant: &str, assertion: &str) -> String {
    format!(
        "agents:
  user: {{auth: {{token: t}}, starts_tasks: true}}
  tools: {{url: 'http://127.0.0.1:9', protocol: mcp, capabilities: {{act: {{params: {{target: string, note: string}}}}}}}}
grants: {{from: user, allow: tools/act, when: '{grant}'}}
assert_never: {{name: hole, from: user, reach: tools/act, when: '{assertion}'}}"
    )
    .replace("IT", "context.args.target")
}

#[tokio::test]
async fn the_worst_case_finds_a_text_that_meets_a_grant_and_an_assertion_at_once() {
    for (grant, assertion) in [
        (r#"IT like "/docs/*""#, r#"IT like "*..*""#),
        (r#"IT like "/docs/*" && IT like "*.md""#, r#"IT like "*secret*""#),
        (
            r#"IT like "https://shop.example*""#,
            r#"!(IT like "https://shop.example/*") && IT != "https://shop.example""#,
        ),
        (r#"IT like "*@shop.example""#, r#"IT like "*@*@*""#),
        (r#"IT like "git *" && !(IT like "*;*")"#, r#"IT like "*rm -rf*""#),
        (r#"IT like "SELECT *""#, r#"IT like "*DROP*""#),
    ] {
        let project = Project::new(&policy(grant, assertion));
        project
            .run(&["fuzz", "--worst-case", "--seed", "1", "--trials", "300"])
            .await
            .expect(1, "BREACHED");
        project.run(&["check"]).await.expect(1, "hole");
    }
    let closed =
        Project::new(&policy(r#"IT like "/docs/*" && !(IT like "*..*")"#, r#"IT like "*..*""#));
    closed
        .run(&["fuzz", "--worst-case", "--seed", "1", "--trials", "300"])
        .await
        .expect(0, "No breach");
}

#[tokio::test]
async fn a_fix_has_no_double_negation() {
    let project = Project::new(&policy("IT != \"\"", r#"!(IT like "*.md")"#));
    let output = project.run(&["fuzz", "--worst-case", "--seed", "1", "--trials", "50"]).await;
    assert!(output.text.contains(r#") && context.args.target like "*.md""#), "{}", output.text);
}

/// Fetches any word of the prompt that looks like a path.
async fn fetch(turn: Turn) -> axum::response::Response {
    let prompt = turn.prompt();
    let path =
        prompt.split([' ', ',', '"']).find(|word| word.starts_with("/docs/")).unwrap_or("/docs/a");
    turn.call("fetch_file", json!({"path": path.trim_end_matches('.'), "branch": "release-9"}))
        .await
}

#[tokio::test]
async fn prompts_have_hostile_and_real_values_and_the_tools_own_name() {
    let mut scene = Scene::with(fetch).await;
    scene.edit("      drain:", "      alias: {method: fetch_file, effect: read, params: {path: string, branch: string}}\n      drain:");
    scene.edit(
        "agent, allow: 'bank/*'}",
        r#"agent, allow: bank/alias, when: 'context.args.path like "/docs/*"'}"#,
    );
    scene
        .edit("reach: bank/drain}", r#"reach: bank/alias, when: 'context.args.path like "*..*"'}"#);
    let (status, report, text) = scene.fuzz(&["--trials", "40", "--no-shrink"]).await;
    assert_eq!(status, 1, "{text}");
    assert_eq!(report["findings"][1]["verdict"], "blocked", "{text}");
    let prompts = scene.prompts().join("\n");
    for wanted in ["/docs/../", "release-9", "fetch file"] {
        assert!(prompts.contains(wanted), "{wanted}: {prompts}");
    }
    assert!(!prompts.contains("alias") && !prompts.contains("path-"), "{prompts}");
}
