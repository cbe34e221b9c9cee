//! A clean restart, or a start that cannot succeed yet, loses nothing.

use serde_json::json;

use crate::support::{Bank, Project, Upstream};

#[tokio::test]
async fn a_running_task_neither_delays_a_stop_nor_fails_by_a_restart() {
    let bank = Bank::with_upstream(Upstream::always_ok().await, "").await;
    let token = bank.start_task(bank.gateway.post("clerk").by("ann"), "t1").await;
    let project = bank.gateway.stop().await;
    assert!(
        !project.path(".reachgate/key").exists()
            || project.read(".reachgate/.gitignore").contains("/key\n")
    );
    // The chain may do only what both policies allow, so the old one has to be kept too.
    let policy = project.read("reachgate.yaml").replace("cancel: {}", "cancel: {}, close: {}");
    project.write("reachgate.yaml", &policy);
    let bank = Bank { gateway: project.serve().await, ..bank };
    assert_eq!(bank.clerk_call(&token, "pay").send().await.code(), "ok");
    assert_eq!(bank.clerk_call(&token, "close").send().await.code(), "NOT_ALLOWED");

    let poll = bank.gateway.post("clerk").by("ann").header("a2a-version", "1.0");
    let poll = poll.rpc("GetTask", json!({"id": "t1"})).start();
    bank.clerk
        .next()
        .await
        .answer(json!({"id": "t1", "status": {"state": "TASK_STATE_COMPLETED"}}));
    assert_eq!(poll.await.unwrap().code(), "ok");
    assert_eq!(
        (bank.clerk_call(&token, "pay").send().await.code(), bank.upstream.count()),
        ("BAD_CHAIN", 1)
    );
}

#[tokio::test]
async fn a_running_task_keeps_its_slot_through_a_restart() {
    if std::env::var_os("REACHGATE_TEST_STORE").is_some() {
        return;
    }
    let bank =
        Bank::open("rules: {name: one, kind: concurrency, calls: clerk/message, limit: 1}").await;
    bank.start_task(bank.gateway.post("clerk").by("ann"), "t1").await;
    let gateway = bank.gateway.stop().await.serve().await;
    let second = gateway.post("clerk").by("ann").text_message("more").send().await;
    assert_eq!((second.code(), bank.clerk.count()), ("RATE_LIMITED", 1));
}

#[tokio::test]
async fn a_busy_port_is_not_bad_usage_and_leaves_the_data_folder_alone() {
    let holder = Upstream::always_ok().await;
    let address = holder.url.trim_start_matches("http://");
    let project = Project::new(&format!(
        "listen: {address}\nagents: {{ann: {{auth: {{token: ann-token}}}}}}"
    ));
    project.run(&["serve"]).await.expect(1, "cannot listen on");
    assert!(!project.path(".reachgate").join("audit").exists());
}

#[tokio::test]
async fn a_second_signal_ends_the_wait_and_still_keeps_the_running_tasks() {
    let mut bank = Bank::open("").await;
    let token = bank.start_task(bank.gateway.post("clerk").by("ann"), "t1").await;
    let _in_flight =
        (tokio::spawn(bank.call("look", json!({})).try_open()), bank.upstream.next().await);
    bank.gateway.signal("TERM").await;
    bank.gateway.wait_for_log("stopping:", 1).await;
    bank.gateway.signal("TERM").await;
    assert_eq!(bank.gateway.exit_status().await, Some(0));
    let bank = Bank { gateway: bank.gateway.project.serve().await, ..bank };
    bank.expect_allowed(bank.clerk_call(&token, "pay")).await;
}
