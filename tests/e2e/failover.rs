//! Redis Sentinel and Redis Cluster, with a failover while calls are being made.

use std::sync::atomic::{AtomicBool, Ordering};

use futures_util::future::join_all;
use serde_json::json;

use crate::support::{Bank, Redis, ReservedPort, Upstream, eventually};

const OPTIONS: &str = "--port PORT --repl-diskless-sync-delay 0 --repl-ping-replica-period 1";
const BUDGET: usize = 1_000_000;

/// Spends a budget through two gateways during `fail_over`, and then checks that all of it is counted.
async fn spend_during(addresses: &[&Redis], fail_over: impl Future<Output = ()>) {
    let addresses: Vec<_> =
        addresses.iter().map(|it| format!("redis://127.0.0.1:{}", it.port())).collect();
    let bank = Bank::with_upstream(
        Upstream::always_ok().await,
        &format!(
            "state: {{redis: {addresses:?}, key: '${{REACH_KEY}}'}}
rules: {{name: cap, kind: budget, calls: bank/pay, sum: args.cents, limit: {BUDGET}, per: 1h}}"
        ),
    )
    .await;
    let (replica, is_done) = (bank.replica().await, AtomicBool::new(false));
    let pay = async |number: usize, cents: usize| {
        let gateway = [&bank.gateway, &replica][number % 2];
        gateway.post("bank").by("ann").rpc("pay", json!({"cents": cents})).send().await
    };
    let load = (0..4).map(async |number| {
        while !is_done.load(Ordering::Relaxed) {
            let reply = pay(number, 1).await;
            assert!(["ok", "UNAVAILABLE"].contains(&reply.code()), "{}", reply.text);
            assert!(!reply.text.contains("accept-loss"));
            tokio::time::sleep(std::time::Duration::from_millis(10)).await;
        }
    });
    let wait_for_more = async || {
        let wanted = bank.upstream.count() + 40;
        eventually("payments", async || (bank.upstream.count() >= wanted).then_some(())).await;
    };
    let script = async {
        wait_for_more().await;
        fail_over.await;
        wait_for_more().await;
        is_done.store(true, Ordering::Relaxed);
    };
    tokio::join!(join_all(load), script);
    for number in 0..2 {
        eventually("the gateway", async || (pay(number, 0).await.code() == "ok").then_some(()))
            .await;
    }
    let spent =
        bank.upstream.received().iter().filter(|it| it.json()["params"]["cents"] == 1).count();
    assert_eq!(pay(0, BUDGET - spent + 1).await.code(), "RATE_LIMITED");
    assert_eq!(pay(1, BUDGET - spent).await.code(), "ok");
}

#[tokio::test]
#[ignore = "needs redis-server: tests/run runs it"]
async fn a_budget_stays_exact_through_sentinels_failover_of_a_dead_and_of_a_live_primary() {
    for is_dead in [true, false] {
        let mut primary = Redis::start_with(OPTIONS).await;
        let replica =
            Redis::start_with(&format!("{OPTIONS} --replicaof 127.0.0.1 {}", primary.port())).await;
        primary.wait_for("INFO replication", "state=online").await;
        let sentinel = Redis::start_with("--port PORT --sentinel").await;
        sentinel.wait_for("PING", "PONG").await;
        sentinel.command(&format!("SENTINEL MONITOR main 127.0.0.1 {} 1", primary.port())).await;
        sentinel.command("SENTINEL SET main down-after-milliseconds 2000").await;
        sentinel.wait_for("SENTINEL REPLICAS main", "$2\r\nok").await;
        spend_during(&[&sentinel], async {
            if is_dead {
                primary.crash().await;
            } else {
                sentinel.wait_for("SENTINEL FAILOVER main", "+OK").await;
            }
            replica.wait_for("INFO replication", "role:master").await;
        })
        .await;
    }
}

#[tokio::test]
#[ignore = "needs redis-server: tests/run runs it"]
async fn a_budget_stays_exact_through_a_clusters_failover() {
    let (buses, mut nodes) = ([(); 4].map(|()| ReservedPort::new()), Vec::new());
    for bus in &buses {
        let cluster = format!(
            "--cluster-enabled yes --cluster-node-timeout 2000 --cluster-port {}",
            bus.address().port()
        );
        nodes.push(Redis::start_with(&format!("{OPTIONS} {cluster}")).await);
    }
    // The first node gets nearly every slot, and so the gateway's. Two more are needed for a majority.
    for (node, slots) in nodes.iter().zip(["2 16383", "0 0", "1 1"]) {
        node.command(&format!("CLUSTER ADDSLOTSRANGE {slots}")).await;
    }
    for (number, node) in nodes.iter().enumerate() {
        node.command(&format!("CLUSTER SET-CONFIG-EPOCH {}", number + 1)).await;
    }
    for node in &nodes[1..] {
        node.command(&format!(
            "CLUSTER MEET 127.0.0.1 {} {}",
            nodes[0].port(),
            buses[0].address().port()
        ))
        .await;
    }
    let files = nodes[0].files();
    let id = files.lines().find(|line| line.contains("myself")).unwrap().split(' ').next().unwrap();
    nodes[3].wait_for(&format!("CLUSTER REPLICATE {}", id.split_at(id.len() - 40).1), "+OK").await;
    nodes[0].wait_for("INFO replication", "state=online").await;
    for node in &nodes {
        node.wait_for("CLUSTER INFO", "cluster_state:ok").await;
        node.wait_for("CLUSTER NODES", "slave").await;
    }
    let mut primary = nodes.remove(0);
    spend_during(&[&nodes[0]], async {
        primary.crash().await;
        nodes[2].wait_for("INFO replication", "role:master").await;
    })
    .await;
}
