//! A chain keeps to the policy that it began under, which is known by what it means.

use serde_json::json;

use crate::support::{Bank, Gateway, Project, Redis, Upstream};

fn policy(clerk: &Upstream, bank: &Upstream, more: &str) -> String {
    format!(
        r#"agents:
  ann: {{auth: {{token: ann-token}}, starts_tasks: true}}
  clerk:
    auth: {{token: clerk-token}}
    url: {}
    protocol: a2a
    capabilities: {{message: {{params: {{text: string}}}}}}
  bank: {{url: '{}', protocol: jsonrpc, capabilities: {{pay: {{params: {{amount: integer}}}}}}}}
grants:
  - {{from: ann, allow: clerk/message, onward: bank/pay, when: 'context.args.text like "pay*"'}}
  - {{from: clerk, allow: bank/pay, when: 'context.args.amount <= ${{LIMIT}}'}}
{more}"#,
        clerk.url, bank.url
    )
}

async fn serve(policy: &str, limit: u32) -> Gateway {
    let project = Project::new(policy);
    project.write("reachgate.env", &format!("LIMIT={limit}"));
    project.serve().await
}

async fn pay(gateway: &Gateway, token: &str, amount: u32) -> String {
    let call = gateway.post("bank").by("clerk").chain(token).rpc("pay", json!({"amount": amount}));
    call.send().await.code().to_owned()
}

#[tokio::test]
async fn a_variable_is_part_of_the_policy_and_a_comment_is_not() {
    let (clerk, bank) = (Upstream::holding().await, Upstream::always_ok().await);
    let gateway = serve(&policy(&clerk, &bank, ""), 100).await;
    let _long = gateway.post("clerk").by("ann").text_message(&"pay ".repeat(1000)).start();
    let long = clerk.next().await;
    let _short = gateway.post("clerk").by("ann").text_message("pay").start();
    let short = clerk.next().await;

    let version = gateway.last_record().await["policy_version"].clone();
    gateway.reload("grants:", "# Who may do what.\ngrants:").await;
    gateway.reload("{from: clerk, allow: bank/pay,", "{allow: [bank/pay], from: clerk,").await;
    gateway.reload("amount <=", "amount   <=").await;
    assert_eq!(pay(&gateway, long.request.token(), 100).await, "ok");
    assert_eq!(gateway.last_record().await["policy_version"], version);

    gateway.project.write("reachgate.env", "LIMIT=900");
    gateway.wait_for_log("INFO reloaded", 4).await;
    assert_eq!(pay(&gateway, short.request.token(), 900).await, "NOT_ALLOWED");
    assert_eq!(bank.count(), 1);
    assert_eq!(pay(&gateway, short.request.token(), 100).await, "ok");
}

#[tokio::test]
async fn a_replica_holds_a_chain_to_a_policy_that_it_never_had() {
    let (clerk, bank) = (Upstream::holding().await, Upstream::always_ok().await);
    let redis = Redis::start().await;
    let policy = policy(&clerk, &bank, &redis.setting());
    let (strict, loose) = (serve(&policy, 100).await, serve(&policy, 900).await);
    let alike = serve(&format!("listen: localhost:0\n{policy}"), 100).await;

    let _short = strict.post("clerk").by("ann").text_message("pay").start();
    let short = clerk.next().await;
    assert_eq!(pay(&loose, short.request.token(), 900).await, "NOT_ALLOWED");
    assert_eq!(bank.count(), 0);
    assert_eq!(pay(&loose, short.request.token(), 100).await, "ok");

    let _long = strict.post("clerk").by("ann").text_message(&"pay ".repeat(1000)).start();
    let long = clerk.next().await;
    assert_eq!(pay(&alike, long.request.token(), 100).await, "ok");
}

const BUDGET: &str =
    "rules: {name: day, kind: budget, calls: bank/pay, sum: args.amount, limit: 300, per: 1d}";

#[cfg(target_os = "linux")]
#[tokio::test]
async fn a_file_is_not_loaded_while_it_is_being_written() {
    let bank = Bank::open(BUDGET).await;
    let (gateway, path) = (&bank.gateway, bank.gateway.project.path("reachgate.yaml"));
    let whole = gateway.project.read("reachgate.yaml").replace("limit: 300", "limit: 400");
    let (start, rest) = whole.split_at(whole.find("rules:").unwrap());
    let pay = |amount: u32| bank.call("pay", json!({"amount": amount}));

    let mut file = std::fs::File::create(&path).unwrap();
    std::io::Write::write_all(&mut file, start.as_bytes()).unwrap();
    gateway.signal("HUP").await;
    gateway.wait_for_log("still open for writing", 1).await;
    bank.expect_refused(pay(900), "RATE_LIMITED").await;
    std::io::Write::write_all(&mut file, rest.as_bytes()).unwrap();
    drop(file);
    gateway.wait_for_log("INFO reloaded", 1).await;
    bank.expect_allowed(pay(400)).await;

    let (_, after_the_rule) = rest.split_once('\n').unwrap();
    gateway.project.write("reachgate.yaml", &format!("# Edited.\n{start}rules:\n{after_the_rule}"));
    gateway.wait_for_log("may be half written", 1).await;
    bank.expect_refused(pay(900), "RATE_LIMITED").await;
    // Without the rest, it was meant so.
    gateway.wait_for_log("INFO reloaded", 2).await;
    bank.expect_allowed(pay(900)).await;
}
