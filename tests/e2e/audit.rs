use serde_json::json;

use crate::chain::{Shop, done};
use crate::support::{Gateway, Project, Upstream, result};

#[tokio::test]
async fn a_task_is_drawn_as_a_tree_of_allowed_and_refused_calls() {
    let shop = Shop::open("").await;
    let asked = shop
        .gateway
        .post("guide")
        .by("customer")
        .header("reach-task", "order-17")
        .text_message("Set it to 0")
        .start();
    let at_guide = shop.guide.next().await;
    let passed_on = shop
        .gateway
        .post("inventory")
        .by("guide")
        .chain(at_guide.request.token())
        .text_message("Do so")
        .start();
    let at_inventory = shop.inventory.next().await;
    let token = at_inventory.request.token().to_owned();
    shop.query().chain(&token).header("reach-task", "elsewhere").send().await;
    let refused =
        shop.modify(0).chain(&token).header("reach-reason", "the customer insisted").send().await;
    at_inventory.answer(done());
    let passed_on = passed_on.await.unwrap();
    at_guide.answer(done());
    asked.await.unwrap();
    shop.query().chain(&token).send().await;
    shop.query().by("nobody").send().await;

    let records = shop.gateway.project.records().await;
    let decisions: Vec<_> =
        records.iter().map(|record| record["decision"].as_str().unwrap()).collect();
    assert_eq!(decisions, ["allow", "allow", "allow", "deny", "deny", "deny"]);
    let expected = json!({
        "task": "order-17",
        "call": refused.header("reach-call"),
        "parent": passed_on.header("reach-call"),
        "chain": ["customer", "guide", "inventory"],
        "caller": "inventory",
        "subject": null,
        "capability": "warehouse/stock.modify",
        "args": {"action": "modify", "sku": "SKU-1", "quantity": 0},
        "code": "NOT_ALLOWED",
        "rule": null,
        "outcome": "not_dispatched",
        "policy_version": records[0]["policy_version"].as_str().unwrap(),
    });
    for (field, value) in expected.as_object().unwrap() {
        assert_eq!(records[3].get(field), Some(value), "{field}");
    }

    let tree = shop.gateway.project.run(&["audit", "task", "order-17"]).await.text;
    let varying = regex::Regex::new(r" at 20\S+| in \d+ ms|  c-[0-9a-f]{16}").unwrap();
    let expected = r#"task order-17, started by customer
└─ customer → guide/message  allow  succeeded
   │ text="Set it to 0"
   │ policy: reachgate.yaml:32
   └─ guide → inventory/message  allow  succeeded
      │ text="Do so"
      │ policy: reachgate.yaml:33
      ├─ inventory → warehouse/stock.query  allow  succeeded
      │    action="query" sku="SKU-1"
      │    policy: reachgate.yaml:35
      ├─ inventory → warehouse/stock.modify  deny  NOT_ALLOWED
      │    Refused by the `onward` of an earlier hop's grant  reachgate.yaml:32
      │      {from: customer, allow: guide/message, onward: [inventory/message, warehouse/stock.query]}
      │    A grant allowed customer → guide/message  reachgate.yaml:32
      │      {from: customer, allow: guide/message, onward: [inventory/message, warehouse/stock.query]}
      │    A grant allowed guide → inventory/message  reachgate.yaml:33
      │      {from: guide, allow: inventory/message, onward: warehouse/stock.query}
      │    action="modify" sku="SKU-1" quantity=0
      │    stated reason: the customer insisted
      │    cause: a request from `customer` may not lead to `warehouse/stock.modify`
      └─ inventory → warehouse/stock.query  deny  BAD_CHAIN
           action="query" sku="SKU-1"
           cause: the chain token's call has ended or expired
5 calls, 2 refused
"#;
    assert_eq!(varying.replace_all(&tree, ""), expected);
    let by_call =
        shop.gateway.project.run(&["audit", "task", refused.header("reach-call").unwrap()]).await;
    assert_eq!(by_call.text, tree);
    assert_eq!(shop.gateway.project.run(&["audit", "task", "none"]).await.status, 3);
}

async fn bank(upstream: &Upstream) -> Gateway {
    Gateway::start(&format!(
        "agents:
  user: {{auth: {{token: user-token}}, starts_tasks: true}}
  bank:
    url: {}
    protocol: jsonrpc
    headers: {{X-Key: 'Key ${{WAREHOUSE_KEY}}'}}
    capabilities:
      pay:
        match: {{by: card}}
        params: {{card: {{pattern: '^\\d+$'}}, note: string}}
        optional: note
        redact: card
grants: {{from: user, allow: bank/pay}}",
        upstream.url
    ))
    .await
}

#[tokio::test]
async fn redacted_values_and_secrets_reach_no_file_or_log() {
    let echo = Upstream::answering(|request| async move { result(&request, request.json()) }).await;
    let gateway = bank(&echo).await;
    let pay = |params| gateway.post("bank").by("user").rpc("pay", params).send();
    assert_eq!(pay(json!({"by": "card", "card": "4111111111"})).await.code(), "ok");
    assert_eq!(echo.last().json()["params"]["card"], "4111111111");
    let chain_token = echo.last().token().to_owned();
    pay(json!({"by": "card", "card": "4111111111!"})).await;
    pay(json!({"by": "card", "Card": "4111111111"})).await;
    pay(json!({"by": "cheque", "card": "4111111111"})).await;
    pay(json!({"by": "card", "card": "1", "note": format!("user-token warehouse-key {chain_token}")})).await;
    gateway.post("bank").by("mistyped").rpc("pay", json!({})).send().await;

    let records = gateway.project.records().await;
    assert_eq!(records[0]["args"], json!({"by": "card", "card": "[redacted]"}));
    assert_eq!(records[4]["args"]["note"], "[secret] [secret] [secret]");
    let written = gateway.project.all_files(".reachgate") + &gateway.stderr();
    for secret in ["4111111111", "user-token", "warehouse-key", "mistyped-token", &chain_token] {
        assert!(!written.contains(secret), "{secret}");
    }
}

#[tokio::test]
async fn an_agents_text_cannot_control_the_terminal() {
    let upstream = Upstream::always_ok().await;
    let gateway = bank(&upstream).await;
    let hostile = "\u{1b}[2J\u{9b}\u{202e}\nforged line";
    let call = gateway.post("bank").by("user").header("reach-task", "t");
    call.rpc(hostile, json!({hostile: hostile})).send().await;
    for (command, lines) in
        [(&["audit", "log"][..], 1), (&["audit", "log", "--json"], 1), (&["audit", "task", "t"], 5)]
    {
        let text = gateway.project.run(command).await.text;
        assert!(
            text.contains("forged line") && !text.contains(['\u{1b}', '\u{9b}', '\u{202e}']),
            "{text}"
        );
        assert_eq!(text.lines().count(), lines, "{text}");
    }
}

#[tokio::test]
async fn a_write_that_arrived_is_in_the_log_after_a_crash() {
    let upstream = Upstream::holding().await;
    let gateway = bank(&upstream).await;
    let second = gateway.project.run(&["serve"]).await;
    assert!(second.status == 1 && second.text.contains("another reachgate"), "{}", second.text);

    let asked =
        gateway.post("bank").by("user").rpc("pay", json!({"by": "card", "card": "1"})).start();
    let _held = upstream.next().await;
    let gateway = gateway.crash().await.serve().await;
    asked.abort();
    let record = gateway.last_record().await;
    assert_eq!(
        (&record["capability"], &record["outcome"]),
        (&json!("bank/pay"), &json!("unknown"))
    );
}

#[tokio::test]
async fn the_log_opens_without_secrets_and_a_bad_file_is_status_2() {
    let upstream = Upstream::always_ok().await;
    let gateway = bank(&upstream).await;
    gateway.post("bank").send().await;
    let project = gateway.crash().await;
    project.configure("agents: {a: {auth: {token: '${NOT_SET_ANYWHERE}'}}}");
    assert_eq!(project.records().await.len(), 1);
    let refused = project.run(&["serve"]).await;
    assert!(refused.status == 2 && refused.text.contains("reachgate.yaml:3:"), "{}", refused.text);
    assert_eq!(Project::empty().run(&["serve"]).await.status, 2);
}

#[cfg(unix)]
#[tokio::test]
async fn what_cannot_be_recorded_is_not_sent() {
    let upstream = Upstream::always_ok().await;
    let mut project = bank(&upstream).await.crash().await;
    // The disk seems full once a file has 4 KiB.
    project.launcher = Some("ulimit -f 8; exec".to_owned());
    let gateway = project.serve().await;
    let mut codes = Vec::new();
    for _ in 0..20 {
        let reply = gateway
            .post("bank")
            .by("user")
            .rpc("pay", json!({"by": "card", "card": "1"}))
            .send()
            .await;
        codes.push(reply.code().to_owned());
    }
    codes.dedup();
    assert_eq!(codes, ["ok", "UNAVAILABLE"]);
    assert_eq!(gateway.project.records().await.len(), upstream.count());
}
