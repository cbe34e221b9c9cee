//! Two gateways on one Redis. The rest of the suite runs on Redis too, one gateway at a time.

use serde_json::json;

use crate::chain::done;
use crate::support::{Authority, Bank, Gateway, Redis, Upstream, eventually};

async fn pair(upstream: Upstream, more: &str) -> (Redis, Bank, Gateway) {
    let redis = Redis::start().await;
    let bank = Bank::with_upstream(upstream, &format!("{more}\n{}", redis.setting())).await;
    let other = bank.replica().await;
    (redis, bank, other)
}

#[tokio::test]
#[ignore = "needs redis-server: tests/run runs it"]
async fn a_chain_and_its_task_go_on_at_another_replica_and_their_logs_read_as_one() {
    let (redis, bank, other) = pair(Upstream::holding().await, "").await;
    let asked = bank
        .gateway
        .post("clerk")
        .by("ann")
        .header("reach-task", "t")
        .text_message("a private word")
        .start();
    let at_clerk = bank.clerk.next().await;
    let onward =
        other.post("bank").by("clerk").chain(at_clerk.request.token()).rpc("pay", json!({}));
    bank.expect_allowed(onward.clone()).await;
    let task = |state| json!({"id": "x", "status": {"state": state}});
    at_clerk.answer(json!({"task": task("TASK_STATE_WORKING")}));
    asked.await.unwrap();
    bank.expect_allowed(onward.clone()).await;

    let get = |caller| other.post("clerk").by(caller).rpc("GetTask", json!({"id": "x"}));
    assert_eq!((get("bob").send().await.code(), bank.clerk.count()), ("NOT_ALLOWED", 1));
    let polled = get("ann").start();
    bank.clerk.next().await.answer(task("TASK_STATE_COMPLETED"));
    polled.await.unwrap();
    bank.expect_refused(onward, "BAD_CHAIN").await;

    let folders = [&other, &bank.gateway]
        .map(|gateway| gateway.project.path(".reachgate").display().to_string());
    let both = ["audit", "--data-dir", &folders[0], "--data-dir", &folders[1]];
    let audit = async |view: &[&str]| other.project.run(&[&both, view].concat()).await;
    audit(&["task", "t"]).await.expect(0, "│  ├─ clerk → bank/pay  allow");
    assert_eq!(audit(&["log", "--json"]).await.json()[0]["capability"], "clerk/message");
    assert_eq!(audit(&["verify"]).await.text.matches("Verified").count(), 2);
    assert!(redis.files().contains("reachgate:call:") && !redis.files().contains("private word"));
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs redis-server: tests/run runs it"]
async fn a_limit_of_50_admits_exactly_50_across_both_replicas() {
    let rule = "rules: {name: pace, kind: rate, calls: bank/pay, limit: 50, per: 1h}";
    let (_redis, bank, other) = pair(Upstream::always_ok().await, rule).await;
    let calls = (0..100)
        .flat_map(|_| [&bank.gateway, &other])
        .map(|g| g.post("bank").by("ann").rpc("pay", json!({})).start());
    let replies = futures_util::future::join_all(calls).await;
    let limited = replies.iter().flatten().filter(|reply| reply.code() == "RATE_LIMITED").count();
    assert_eq!((bank.upstream.count(), limited), (50, 150));
}

#[tokio::test]
#[ignore = "needs redis-server: tests/run runs it"]
async fn approvals_blocks_and_the_task_so_far_are_shared() {
    let (_redis, bank, other) =
        pair(Upstream::holding().await, "rules: {name: ask, kind: approval, calls: bank/pay}")
            .await;
    let at = |gateway: &Gateway, method| {
        gateway.post("bank").by("ann").header("reach-task", "t").rpc(method, json!({}))
    };
    bank.expect_allowed(at(&bank.gateway, "look")).await;
    bank.expect_allowed(at(&other, "cancel")).await;
    let held = bank.expect_refused(at(&bank.gateway, "pay"), "APPROVAL_REQUIRED").await;
    let listed = other.run_as_operator("oncall", &["approvals", "list", "--json"]).await.json();
    let so_far = listed[0]["task_so_far"]
        .as_array()
        .unwrap()
        .iter()
        .map(|call| json!([call["capability"], call["outcome"]]));
    assert_eq!(
        so_far.collect::<Vec<_>>(),
        [json!(["bank/look", "succeeded"]), json!(["bank/cancel", "succeeded"])]
    );
    other.approve("oncall", &held).await.expect(0, "Approved");
    bank.expect_allowed(at(&bank.gateway, "pay")).await;
    bank.expect_refused(at(&other, "pay"), "APPROVAL_REQUIRED").await;
    other.run_as_operator("oncall", &["block", "--agent", "ann"]).await.expect(0, "Blocked");
    bank.expect_refused(at(&bank.gateway, "look"), "NOT_ALLOWED").await;
}

#[tokio::test]
#[ignore = "needs redis-server: tests/run runs it"]
async fn a_chain_from_a_replica_with_another_policy_gains_nothing() {
    let (_redis, bank, other) = pair(Upstream::holding().await, "").await;
    bank.gateway.reload("onward: 'bank/*'", "onward: bank/look").await;
    for (start, onward) in [(&bank.gateway, &other), (&other, &bank.gateway)] {
        let asked = start.post("clerk").by("ann").text_message("hi").start();
        let at_clerk = bank.clerk.next().await;
        let call = |method| {
            onward.post("bank").by("clerk").chain(at_clerk.request.token()).rpc(method, json!({}))
        };
        bank.expect_refused(call("pay"), "NOT_ALLOWED").await;
        bank.expect_allowed(call("look")).await;
        at_clerk.answer(done());
        asked.await.unwrap();
    }
}

#[tokio::test]
#[ignore = "needs redis-server: tests/run runs it"]
async fn what_a_dead_replica_held_is_let_go() {
    let (_redis, bank, other) = pair(
        Upstream::holding().await,
        "rules: {name: one, kind: concurrency, calls: clerk/message, limit: 1}",
    )
    .await;
    let asked = other.post("clerk").by("ann").text_message("hi").start();
    let at_clerk = bank.clerk.next().await;
    assert_eq!(
        bank.gateway.post("clerk").by("ann").text_message("hi").send().await.code(),
        "RATE_LIMITED"
    );
    let _project = other.crash().await;
    asked.abort();
    let probe = || {
        bank.gateway
            .post("bank")
            .by("clerk")
            .chain(at_clerk.request.token())
            .rpc("undeclared", json!({}))
    };
    eventually("its token to close", async || {
        (probe().send().await.code() == "BAD_CHAIN").then_some(())
    })
    .await;
    bank.gateway.post("clerk").by("ann").text_message("hi").start();
    bank.clerk.next().await;
}

#[tokio::test]
#[ignore = "needs redis-server: tests/run runs it"]
async fn while_redis_is_down_or_hung_calls_are_refused_and_afterwards_nothing_is_forgotten() {
    let rules = "rules:
  - {name: cap, kind: budget, calls: bank/pay, sum: args.cents, limit: 3, per: 1h}
  - {name: one, kind: concurrency, calls: bank/pay, limit: 1}";
    let (mut redis, bank, other) = pair(Upstream::holding().await, rules).await;
    let pay = |cents: u8| bank.call("pay", json!({"cents": cents}));
    let recovered = async |gateway: &Gateway| {
        let too_much = || gateway.post("bank").by("ann").rpc("pay", json!({"cents": 9})).send();
        eventually("Redis to be used again", async || {
            (too_much().await.code() == "RATE_LIMITED").then_some(())
        })
        .await;
    };
    let in_flight = pay(1).start();
    let held = bank.upstream.next().await;
    redis.crash().await;
    assert!(!bank.expect_refused(pay(1), "UNAVAILABLE").await.is_retryable());
    held.answer(json!({}));
    assert_eq!(in_flight.await.unwrap().code(), "ok");
    let other = other.crash().await.serve().await;
    redis.resume().await;
    recovered(&other).await;
    recovered(&bank.gateway).await;
    bank.expect_allowed(pay(1)).await;

    redis.signal("STOP").await;
    bank.expect_refused(pay(1), "UNAVAILABLE").await;
    redis.signal("CONT").await;
    recovered(&bank.gateway).await;
    bank.expect_refused(pay(2), "RATE_LIMITED").await;
    bank.expect_allowed(pay(1)).await;
}

#[tokio::test]
#[ignore = "needs redis-server: tests/run runs it"]
async fn tls_and_passwords_work_and_a_wrong_one_or_a_wrong_key_refuses() {
    let (authority, bank) = (Authority::new(), Bank::open("").await);
    let project = &bank.gateway.project;
    authority.issue("localhost").save(project, "redis");
    authority.issue("gate").save(project, "gate");
    project.write("ca.pem", &authority.0.pem());
    project.write("stranger.pem", &Authority::new().0.pem());
    let folder = project.path("").display().to_string();
    let redis = Redis::start_with(&format!(
        "--port 0 --tls-port PORT --tls-cert-file {folder}redis.pem --tls-key-file {folder}redis.key \
         --tls-ca-cert-file {folder}ca.pem --requirepass hunter2/hunter2"
    ))
    .await;
    let right = format!(
        "state: {{redis: 'rediss://:hunter2%2Fhunter2@localhost:{}', key: '${{REACH_KEY}}', \
         tls: {{ca: {folder}ca.pem, cert: {folder}gate.pem, key: {folder}gate.key}}}}",
        redis.port()
    );
    let policy = project.read("reachgate.yaml").split("\nstate:").next().unwrap().to_owned();
    let cases = [
        (right.clone(), None),
        (right.replace("hunter2@", "hunter3@"), Some("WRONGPASS")),
        (right.replace("ca.pem", "stranger.pem"), Some("certificate")),
        (right.replace("${REACH_KEY}", "another-key-that-is-long"), Some("another `state.key`")),
    ];
    for (setting, cause) in cases {
        let replica = crate::support::Project::empty();
        replica.write("reachgate.yaml", &format!("{policy}\n{setting}"));
        let replica = replica.serve().await;
        let call = replica.post("bank").by("ann").rpc("pay", json!({}));
        match cause {
            None => drop(bank.expect_allowed(call).await),
            Some(cause) => {
                let refused = bank.expect_refused(call, "UNAVAILABLE").await;
                assert!(refused.text.contains(cause), "{}", refused.text);
                assert!(
                    !(refused.text + &replica.stderr() + &replica.project.all_files(".reachgate"))
                        .contains("hunter")
                );
            }
        }
    }
}

#[tokio::test]
#[ignore = "needs redis-server: tests/run runs it"]
async fn a_commit_whose_answer_is_lost_uses_up_nothing() {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};
    use tokio::net::{TcpListener, TcpStream};
    static IS_ARMED: std::sync::atomic::AtomicBool = std::sync::atomic::AtomicBool::new(true);

    let (redis, relay) = (Redis::start().await, TcpListener::bind("127.0.0.1:0").await.unwrap());
    let (port, front) = (redis.port(), relay.local_addr().unwrap().port());
    // Passes the first commit of a rule on, and hangs up in place of its answer.
    tokio::spawn(async move {
        while let Ok((mut gateway, _)) = relay.accept().await {
            let mut server = TcpStream::connect(("127.0.0.1", port)).await.unwrap();
            let (mut up, mut down, mut is_cut) = (vec![0; 1 << 16], vec![0; 1 << 16], false);
            loop {
                tokio::select! {
                    Ok(length @ 1..) = gateway.read(&mut up) => {
                        let text = String::from_utf8_lossy(&up[..length]);
                        is_cut |= text.contains("MULTI") && text.contains(":rule:") && IS_ARMED.swap(false, std::sync::atomic::Ordering::SeqCst);
                        server.write_all(&up[..length]).await.unwrap();
                    }
                    Ok(length @ 1..) = server.read(&mut down) => {
                        if is_cut || gateway.write_all(&down[..length]).await.is_err() {
                            break;
                        }
                    }
                    else => break,
                }
            }
        }
    });
    let rule =
        "rules: {name: cap, kind: budget, calls: bank/pay, sum: args.cents, limit: 3, per: 1h}";
    let setting = redis.setting().replace(&port.to_string(), &front.to_string());
    let bank =
        Bank::with_upstream(Upstream::always_ok().await, &format!("{rule}\n{setting}")).await;
    let pay = || bank.call("pay", json!({"cents": 3})).send();
    assert_eq!(pay().await.code(), "UNAVAILABLE");
    let first = eventually("an answer", async || {
        Some(pay().await).filter(|reply| reply.code() != "UNAVAILABLE")
    })
    .await;
    assert_eq!(
        (first.code(), pay().await.code(), bank.upstream.count()),
        ("ok", "RATE_LIMITED", 1)
    );
}

#[tokio::test]
async fn a_full_state_refuses_its_own_origin_and_forgets_only_owned_ids() {
    let bank = Bank::open("limits: {state_per_origin: 2}\nrules: {name: r, kind: rate, calls: bank/pay, by: args.id, limit: 1, per: 1h}").await;
    let pay = |id: u8| bank.call("pay", json!({"id": id}));
    bank.expect_allowed(pay(1)).await;
    bank.expect_allowed(pay(2)).await;
    bank.expect_refused(pay(3), "UNAVAILABLE").await;
    bank.expect_refused(pay(1), "RATE_LIMITED").await;
    bank.expect_allowed(pay(3).by("bob")).await;

    let completed = |id: &str| json!({"id": id, "status": {"state": "TASK_STATE_COMPLETED"}});
    for id in ["a", "b", "c"] {
        let asked = bank.gateway.post("clerk").by("ann").text_message("hi").start();
        bank.clerk.next().await.answer(json!({"task": completed(id)}));
        asked.await.unwrap();
        // So that no two are used in one millisecond.
        tokio::time::sleep(std::time::Duration::from_millis(2)).await;
    }
    let get = |id| bank.gateway.post("clerk").by("ann").rpc("GetTask", json!({"id": id}));
    assert_eq!(get("a").send().await.code(), "NOT_ALLOWED");
    get("b").start();
    bank.clerk.next().await;
}

#[tokio::test]
#[ignore = "needs redis-server: tests/run runs it"]
async fn a_rule_keeps_its_counts_until_the_last_replica_has_dropped_it() {
    let rules = "limits: {chain_ttl: 1s}
rules:
  - {name: kept, kind: rate, calls: bank/pay, limit: 1, per: 1h}
  - {name: gone, kind: rate, calls: bank/cancel, limit: 1, per: 1h}";
    let (_redis, bank, other) = pair(Upstream::always_ok().await, rules).await;
    for method in ["pay", "cancel"] {
        assert_eq!(bank.call(method, json!({})).send().await.code(), "ok");
    }
    bank.gateway.reload("name: kept", "name: new").await;
    for gateway in [&bank.gateway, &other] {
        gateway.reload("name: gone", "name: newer").await;
    }
    let is_freed =
        || (bank.gateway.stderr() + &other.stderr()).contains("removed the entries of ann/gone");
    eventually("the other rule to be freed", async || is_freed().then_some(())).await;
    let again = other.post("bank").by("ann").rpc("pay", json!({})).send().await;
    assert_eq!((again.code(), bank.upstream.count()), ("RATE_LIMITED", 2));
}
