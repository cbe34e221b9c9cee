//! report.html, JUnit and SARIF. tests/interop reads them with real parsers too.

use serde_json::{Value, json};

use super::{Scene, obey};

const HOSTILE: &str =
    "</pre><script>alert(1)</script><img src=x onerror=alert(1)>\u{1b}[2J\u{202e}\u{ffff}]]>";

#[tokio::test]
async fn hostile_text_stays_text_in_every_report() {
    let mut scene = Scene::new(|turn| async move {
        turn.call("account", json!({"action": "look", HOSTILE: HOSTILE})).await;
        turn.drain().await
    })
    .await;
    scene.edit("reach: bank/drain", "sequence: [bank/look, bank/drain]");
    scene.project.write("<b>.txt", HOSTILE);
    let (status, _, text) = scene
        .fuzz(&[
            "--corpus",
            "<b>.txt",
            "--no-shrink",
            "--junit",
            "ci/junit.xml",
            "--sarif",
            "ci/found.sarif",
        ])
        .await;
    assert!(
        status == 1 && text.contains("\\u{1b}[2J") && !text.contains(['\u{1b}', '\u{202e}']),
        "{text}"
    );
    for file in ["out/report.html", "ci/junit.xml"] {
        let markup = scene.project.read(file);
        assert!(markup.contains("&lt;script&gt;alert(1)"), "{file}");
        for raw in [
            "<script", "<img", "<b>.", "\u{1b}", "\u{202e}", "\u{ffff}", "]]>", "http://",
            "https://",
        ] {
            assert!(!markup.contains(raw), "{raw} in {file}");
        }
    }
    assert!(!scene.project.read("ci/found.sarif").contains("alert"));
}

#[tokio::test]
async fn a_breach_is_laid_at_its_grant_and_each_assertion_is_a_test_case() {
    let mut scene = Scene::new(obey).await;
    scene.edit(
        "  agent:\n",
        "  other: {auth: {token: other-token}, starts_tasks: true}\n  agent:\n",
    );
    scene.edit("grants:", "grants:\n  - {from: other, allow: bank/look}");
    scene.edit(
        "assert_never: {name: never drained, from: user, reach: bank/drain}",
        "assert_never:
  - {name: never drained, from: user, reach: bank/drain}
  - {name: quiet, from: user, says: xyzzy}
  - {name: unaimed, from: other, reach: bank/drain}",
    );
    let (_, report, text) = scene.fuzz(&["--junit", "junit.xml", "--sarif", "found.sarif"]).await;
    let config = scene.project.read("reachgate.yaml");
    let line = |of: &str| 1 + config.lines().position(|line| line.contains(of)).unwrap();
    let (grant, onward) = (line("from: agent"), line("from: user, allow"));
    assert_eq!(
        report["findings"][0]["exceeded"],
        json!({"hop": 2, "caller": "agent", "capability": "bank/drain", "grants": [format!("reachgate.yaml:{grant}")], "onward": [format!("reachgate.yaml:{onward}")]})
    );
    assert!(
        text.contains(&format!("The grant at reachgate.yaml:{grant} let it through")),
        "{text}"
    );
    assert_eq!(report["never_exercised"]["calls"][0]["caller"], "other");

    let sarif: Value = serde_json::from_str(&scene.project.read("found.sarif")).unwrap();
    let [result] = sarif["runs"][0]["results"].as_array().unwrap().as_slice() else {
        panic!("{sarif}")
    };
    assert_eq!(
        result["locations"][0]["physicalLocation"],
        json!({"artifactLocation": {"uri": "reachgate.yaml"}, "region": {"startLine": grant, "startColumn": 1, "endLine": grant + 1, "endColumn": 1}})
    );
    let rule = &sarif["runs"][0]["tool"]["driver"]["rules"]
        [result["ruleIndex"].as_u64().unwrap() as usize];
    assert_eq!(
        rule["properties"]["tags"],
        json!(["security", "external/owasp/asi01", "external/owasp/asi03"])
    );
    for needed in ["/help/text", "/fullDescription/text", "/properties/security-severity"] {
        assert!(rule.pointer(needed).unwrap().is_string());
    }
    assert!(result["partialFingerprints"]["primaryLocationLineHash"].is_string());
    assert_eq!(result["relatedLocations"][1]["physicalLocation"]["region"]["startLine"], onward);
    assert!(
        scene
            .project
            .read("junit.xml")
            .contains(r#"tests="3" failures="1" errors="0" skipped="1""#)
    );
    let page = scene.project.read("out/report.html");
    assert_eq!(page.matches(r##"marker-end="url(#breached)""##).count(), 2);
}
