//! Reloading and stopping.

use serde_json::json;

use crate::chain::{Shop, done};

#[tokio::test]
async fn a_changed_file_takes_effect_while_streams_and_counts_stay() {
    let shop = Shop::open("").await;
    let opening = tokio::spawn(
        shop.gateway.post("inventory").by("ops").message("SendStreamingMessage", json!({})).open(),
    );
    let held = shop.inventory.next().await;
    let token = held.request.token().to_owned();
    let (feed, mut stream) = (held.stream(), opening.await.unwrap());
    assert_eq!(shop.modify(5).chain(&token).send().await.code(), "ok");

    shop.gateway.reload("quantity <= 1000", "quantity <= 4").await;
    assert_eq!(shop.modify(5).chain(&token).send().await.code(), "NOT_ALLOWED");
    shop.gateway.reload("limit: 60", "limit: 2").await;
    assert_eq!(shop.modify(4).chain(&token).send().await.code(), "ok");
    assert_eq!(shop.modify(4).chain(&token).send().await.code(), "RATE_LIMITED");
    shop.gateway.reload("quantity <= 4", "quantity <= 2000").await;
    assert_eq!(shop.modify(1001).chain(&token).send().await.code(), "NOT_ALLOWED");
    assert_eq!(shop.warehouse.count(), 2);
    feed.result(done());
    assert_eq!(stream.event().await.unwrap()["result"], done());

    let records = shop.gateway.project.records().await;
    assert_ne!(records[1]["policy_version"], records[2]["policy_version"]);
}

#[tokio::test]
async fn an_open_chain_keeps_only_what_both_policies_give_it() {
    let shop = Shop::open("").await;
    let (_at_guide, old) = shop.customer_chain().await;
    shop.gateway.reload("warehouse/stock.query]}\n  - {from: guide, allow: inventory/message, onward: warehouse/stock.query", "'warehouse/*']}\n  - {from: guide, allow: inventory/message, onward: 'warehouse/*'").await;
    let (_at_guide, new) = shop.customer_chain().await;
    assert_eq!(shop.modify(1).chain(old.request.token()).send().await.code(), "NOT_ALLOWED");
    assert_eq!(shop.modify(1).chain(new.request.token()).send().await.code(), "ok");
    assert_eq!(shop.query().chain(old.request.token()).send().await.code(), "ok");

    // The customer may no longer lead to the second hop, so nothing beyond it stands either.
    shop.gateway.reload("onward: [inventory/message, ", "onward: [").await;
    for chain in [&old, &new] {
        assert_eq!(shop.query().chain(chain.request.token()).send().await.code(), "NOT_ALLOWED");
    }
    assert_eq!(shop.warehouse.count(), 2);
}

#[cfg(unix)]
#[tokio::test]
async fn a_bad_file_keeps_the_old_policy_and_says_why() {
    let shop = Shop::open("").await;
    let (gateway, policy) = (&shop.gateway, shop.gateway.project.read("reachgate.yaml"));
    gateway.signal("HUP").await;
    gateway.wait_for_log("INFO reloaded", 1).await;
    let mistakes = [
        (policy.replace("onward: \"warehouse/*\"", "onwrd: \"warehouse/*\""), "reachgate.yaml:34:"),
        (policy.replace("127.0.0.1:0", "127.0.0.1:1"), "`listen` needs a restart"),
        (String::new(), "`version` is missing"),
    ];
    for (mistake, cause) in mistakes {
        gateway.project.write("reachgate.yaml", &mistake);
        gateway.wait_for_log(cause, 1).await;
        gateway.post("inventory").by("ops").text_message("hello").start();
        let held = shop.inventory.next().await;
        assert_eq!(shop.modify(1).chain(held.request.token()).send().await.code(), "ok");
    }
    assert_eq!(gateway.stderr().matches("INFO reloaded").count(), 1);
}

#[cfg(unix)]
#[tokio::test]
async fn sigterm_lets_open_chains_finish_and_starts_no_new_one() {
    let mut shop = Shop::open("").await;
    let asked = shop.gateway.post("inventory").by("ops").text_message("hello").start();
    let held = shop.inventory.next().await;
    shop.gateway.signal("TERM").await;
    shop.gateway.wait_for_log("stopping", 1).await;

    assert_eq!(shop.modify(1).chain(held.request.token()).send().await.code(), "ok");
    assert_eq!(
        shop.gateway.post("inventory").by("ops").text_message("more").send().await.code(),
        "UNAVAILABLE"
    );
    held.answer(done());
    assert_eq!((asked.await.unwrap().code(), shop.gateway.exit_status().await), ("ok", Some(0)));
    assert_eq!(shop.gateway.project.records().await[0]["outcome"], "succeeded");
}

#[tokio::test]
async fn without_a_configuration_a_command_says_how_to_get_one() {
    let project = crate::support::Project::empty();
    for command in [&["serve"][..], &["check"], &["audit", "log"], &["fuzz"]] {
        let said = project.run(command).await;
        assert!(said.status == 2 && said.text.contains("`reachgate init`"), "{}", said.text);
    }
}

#[tokio::test]
async fn bash_completes_a_command() {
    let project = crate::support::Project::empty();
    project.write("script", &project.run(&["completions", "bash"]).await.text);
    let tab = "source $0; COMP_WORDS=(reachgate ap); COMP_CWORD=1; _reachgate reachgate ap reachgate; echo $COMPREPLY";
    let completed =
        std::process::Command::new("bash").args(["-c", tab]).arg(project.path("script")).output();
    assert_eq!(completed.unwrap().stdout, b"approvals\n");
}
