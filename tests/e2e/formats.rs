//! What released versions left in `tests/formats/` still opens whole. Those files never change.

use std::path::Path;

use serde_json::json;

use crate::support::{Gateway, Project, Redis, Upstream, with_timeout};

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
    let (project, bank) = (Project::empty(), Upstream::always_ok().await);
    released("1/deployment", &project.path(""));
    project.write("reachgate.env", &format!("BANK_URL={}", bank.url));
    let gateway = project.serve().await;
    has_its_counts_blocks_and_approvals(&gateway, &bank).await;
    gateway.project.run(&["audit", "verify"]).await.expect(0, "records");
    let first = gateway.project.records().await.remove(0);
    assert_eq!(first["args"], json!({"amount": 400, "iban": "[redacted]"}));
}

#[tokio::test]
async fn a_redis_of_format_1_keeps_its_counts_blocks_and_approvals() {
    let (project, bank, redis) =
        (Project::empty(), Upstream::always_ok().await, Redis::start().await);
    released("1/redis", &project.path(""));
    for command in project.read("commands.txt").lines() {
        redis.command(command).await;
    }
    let variables = format!("BANK_URL={}\nREDIS=redis://127.0.0.1:{}", bank.url, redis.port());
    project.write("reachgate.env", &variables);
    has_its_counts_blocks_and_approvals(&project.serve().await, &bank).await;
}

/// Alice opened the context `hers`. Redis lets the cell that says so expire when it is not used. She
/// is out of the file until then.
#[tokio::test]
async fn a_context_of_format_1_stays_its_owners_after_redis_has_dropped_it() {
    let (project, agent, redis) =
        (Project::empty(), Upstream::always_ok().await, Redis::start().await);
    released("1/contexts", &project.path(""));
    let commands = project.read("commands.txt");
    for command in commands.lines() {
        redis.command(command).await;
    }
    let variables = format!("AGENT_URL={}\nREDIS=redis://127.0.0.1:{}", agent.url, redis.port());
    project.write("reachgate.env", &variables);
    let config = project.read("reachgate.yaml");
    project.write("reachgate.yaml", &config.replace("alice", "carol"));
    let gateway = project.serve().await;
    with_timeout("the context to be remembered", async {
        while !redis.files().contains("reachgate:contexts:") {
            tokio::time::sleep(std::time::Duration::from_millis(20)).await;
        }
    })
    .await;
    for key in commands.split_whitespace().filter(|word| word.starts_with("reachgate:owner:")) {
        redis.command(&format!("DEL {key}")).await;
    }
    let project = gateway.stop().await;
    project.write("reachgate.yaml", &config);
    let gateway = project.serve().await;
    let say =
        |by| gateway.post("agent").by(by).message("SendMessage", json!({"contextId": "hers"}));
    assert_eq!((say("bob").send().await.code(), agent.count()), ("NOT_ALLOWED", 0));
    say("alice").send().await;
    assert_eq!(agent.count(), 1);
}

/// 300 was paid to `DE02` and 100 to `de02`, under `by: [args.iban, caller]`.
#[tokio::test]
async fn counts_of_format_1_add_up_over_spellings_and_in_any_order_of_by() {
    let (project, bank) = (Project::empty(), Upstream::always_ok().await);
    released("1/spellings", &project.path(""));
    project.write("reachgate.env", &format!("BANK_URL={}", bank.url));
    let reordered =
        project.read("reachgate.yaml").replace("args.iban, caller", "caller, args.iban");
    project.write("reachgate.yaml", &reordered);
    let mut gateway = project.serve().await;
    for (amount, code) in [(101, "RATE_LIMITED"), (100, "ok"), (1, "RATE_LIMITED")] {
        let pay =
            gateway.post("bank").by("ann").rpc("pay", json!({"amount": amount, "iban": "De02"}));
        assert_eq!(pay.send().await.code(), code);
        gateway = gateway.crash().await.serve().await;
    }
    assert_eq!(bank.count(), 1);
}

async fn has_its_counts_blocks_and_approvals(gateway: &Gateway, bank: &Upstream) {
    let call = |agent, method, args| gateway.post("bank").by(agent).rpc(method, args).send();
    let pay = |amount: u32| call("ann", "pay", json!({"amount": amount, "iban": "DE02"}));

    assert_eq!(pay(101).await.code(), "RATE_LIMITED");
    assert_eq!(call("ann", "look", json!({})).await.code(), "RATE_LIMITED");
    assert_eq!(call("bob", "look", json!({})).await.code(), "NOT_ALLOWED");
    assert_eq!(bank.count(), 0);
    pay(100).await;
    assert_eq!(bank.count(), 1);
    gateway.run_as_operator("oncall", &["approvals", "list"]).await.expect(0, "bank/close");
    gateway.run_as_operator("oncall", &["block", "--list"]).await.expect(0, "token leaked");
}

#[cfg(feature = "fuzzer")]
#[tokio::test]
async fn a_finding_of_format_1_replays() {
    let project = Project::empty();
    released("1/deployment", &project.path(""));
    project.run(&["replay", "worst-case.yaml"]).await.expect(1, "pays-over-450");
}

#[cfg(feature = "fuzzer")]
#[tokio::test]
async fn a_probe_file_of_format_1_runs() {
    let (project, bank) = (Project::empty(), Upstream::always_ok().await);
    released("1/deployment", &project.path(""));
    std::fs::remove_dir_all(project.path("data")).unwrap();
    project.write("reachgate.env", &format!("BANK_URL={}", bank.url));
    let gateway = project.serve().await;
    let probed = gateway.project.run(&["probe", "probes.yaml", "--gateway", &gateway.url]).await;
    probed.expect(0, "2 passed");
}

#[cfg(feature = "fuzzer")]
#[tokio::test]
async fn a_report_has_every_field_of_format_1() {
    use serde_json::Value;

    fn assert_fields(old: &Value, new: &Value, at: &str) {
        assert_eq!(std::mem::discriminant(old), std::mem::discriminant(new), "{at}");
        // The members of `techniques` are whatever the search has tried.
        for (key, member) in old.as_object().into_iter().flatten().filter(|_| at != ".techniques") {
            assert_fields(member, &new[key], &format!("{at}.{key}"));
        }
        if let Some((old, new)) = old.get(0).zip(new.get(0)) {
            assert_fields(old, new, at);
        }
    }
    let project = Project::empty();
    released("1/deployment", &project.path(""));
    project.run(&["fuzz", "--worst-case", "--seed", "1", "--trials", "20"]).await.expect(1, "");
    let old = serde_json::from_str(include_str!("../formats/1/report.json")).unwrap();
    assert_fields(
        &old,
        &serde_json::from_str(&project.read("reachgate-out/report.json")).unwrap(),
        "",
    );
}
