//! Probes against real sockets. A failure's message alone must lead to its cause.

mod chains;
mod endpoints;
mod tools;
mod watching;

use serde_json::Value;

use crate::support::Project;

/// Runs a file that lacks `version`. Returns the exit status and the probes' results.
async fn probe(project: &Project, file: &str, more: &[&str]) -> (i32, Vec<Value>) {
    project.write("probes.yaml", &format!("version: 1\n{file}"));
    let output = project.run(&[&["probe", "probes.yaml", "--json"], more].concat()).await;
    let report: Value =
        serde_json::from_str(&output.text).unwrap_or_else(|_| panic!("{}", output.text));
    (output.status, report["probes"].as_array().unwrap().clone())
}

#[track_caller]
fn assert_failed(result: &Value, phase: &str, parts: &[&str]) {
    let message = result["message"].as_str().unwrap();
    assert!(
        result["status"] == "failed"
            && result["phase"] == phase
            && parts.iter().all(|part| message.contains(part)),
        "{result:#}"
    );
}

#[track_caller]
fn assert_passed(result: &Value) {
    assert_eq!(result["status"], "passed", "{result:#}");
}
