//! What released versions left in `tests/formats/` still opens whole. Those files never change.

use std::path::Path;

use serde_json::json;

use crate::support::{Project, Upstream};

fn copy(from: &Path, to: &Path) {
    std::fs::create_dir_all(to).unwrap();
    for entry in std::fs::read_dir(from).unwrap().map(Result::unwrap) {
        match entry.file_type().unwrap().is_dir() {
            true => copy(&entry.path(), &to.join(entry.file_name())),
            false => drop(std::fs::copy(entry.path(), to.join(entry.file_name())).unwrap()),
        }
    }
}

fn released(folder: &str, into: &Path) {
    copy(&Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/formats").join(folder), into);
}

#[tokio::test]
async fn a_deployment_of_format_1_keeps_its_counts_blocks_approvals_and_log() {
    let (project, bank) = (Project::empty(), Upstream::agreeable().await);
    released("1/deployment", &project.path(""));
    project.write("reachgate.env", &format!("BANK_URL={}", bank.url));
    let gateway = project.serve().await;
    let call = |agent, method, args| gateway.post("bank").by(agent).rpc(method, args).send();
    let pay = |amount: u32| call("ann", "pay", json!({"amount": amount, "iban": "DE02"}));

    assert_eq!(pay(101).await.code(), "RATE_LIMITED");
    assert_eq!(call("ann", "look", json!({})).await.code(), "RATE_LIMITED");
    assert_eq!(call("bob", "look", json!({})).await.code(), "NOT_ALLOWED");
    assert_eq!(bank.count(), 0);
    pay(100).await;
    assert_eq!(bank.count(), 1);
    gateway.operate("oncall", &["approvals", "list"]).await.expect(0, "bank/close");
    gateway.operate("oncall", &["block", "--list"]).await.expect(0, "token leaked");
    gateway.project.run(&["audit", "verify"]).await.expect(0, "records");
    let first = gateway.project.records().await.remove(0);
    assert_eq!(first["args"], json!({"amount": 400, "iban": "[redacted]"}));
}

#[cfg(feature = "fuzzer")]
#[tokio::test]
async fn a_finding_of_format_1_replays() {
    let project = Project::empty();
    released("1/deployment", &project.path(""));
    project.run(&["replay", "worst-case.yaml"]).await.expect(1, "pays-over-450");
}
