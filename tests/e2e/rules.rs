//! Rules check and count in one step, however many calls come at once.

use serde_json::json;

use crate::support::{Gateway, Reply, ReservedPort, Upstream};

async fn bank(url: &str, rules: &str) -> Gateway {
    Gateway::start(&format!(
        "agents:
  ann: {{auth: {{token: ann-token}}, starts_tasks: true}}
  bob: {{auth: {{token: bob-token}}, starts_tasks: true}}
  bank: {{url: '{url}', protocol: jsonrpc, capabilities: {{cancel: {{}}, refund: {{}}}}}}
grants: {{from: [ann, bob], allow: 'bank/*'}}
rules: {rules}"
    ))
    .await
}

#[tokio::test(flavor = "multi_thread")]
async fn of_200_simultaneous_calls_against_a_limit_of_50_exactly_50_arrive() {
    let upstream = Upstream::always_ok().await;
    let rule = "{name: pace, kind: rate, calls: 'bank/*', limit: 50, per: 1h, by: caller}";
    let gateway = bank(&upstream.url, rule).await;
    let call = |caller| gateway.post("bank").by(caller).rpc("refund", json!({}));
    let replies = futures_util::future::join_all((0..200).map(|_| call("ann").start())).await;
    let limited: Vec<Reply> =
        replies.into_iter().flatten().filter(|r| r.code() == "RATE_LIMITED").collect();
    assert_eq!((upstream.count(), limited.len()), (50, 150));

    let data = &limited[0].json["error"]["data"];
    assert_eq!((&data["rule"], &data["retryable"]), (&json!("pace"), &json!(true)));
    assert!((1..=3600).contains(&limited[0].header("retry-after").unwrap().parse().unwrap()));
    assert_eq!(call("bob").send().await.code(), "ok");
    assert_eq!(gateway.project.records().await.len(), 201);
}

const CONFLICT: &str =
    "{name: either, kind: conflict, calls: 'bank/*', by: args.order, within: 1h}";

#[tokio::test(flavor = "multi_thread")]
async fn of_two_conflicting_calls_at_once_one_arrives() {
    let upstream = Upstream::always_ok().await;
    let gateway = bank(&upstream.url, CONFLICT).await;
    let pairs = (0..50).flat_map(|order| [("ann", "cancel", order), ("bob", "refund", order)]);
    let calls = pairs.map(|(caller, method, order)| {
        gateway.post("bank").by(caller).rpc(method, json!({"order": order})).start()
    });
    let replies = futures_util::future::join_all(calls).await;
    assert_eq!(replies.iter().flatten().filter(|r| r.code() == "BUSINESS_CONFLICT").count(), 50);
    let mut orders: Vec<_> =
        upstream.received().iter().map(|r| r.json()["params"]["order"].as_u64().unwrap()).collect();
    orders.sort_unstable();
    assert_eq!(orders, (0..50).collect::<Vec<_>>());
}

#[tokio::test]
async fn a_failed_call_counts_and_one_that_was_never_sent_does_not() {
    let failing = Upstream::answering(|_| async {
        crate::support::json_reply(json!({"error": {"code": 1}}))
    })
    .await;
    let nobody = ReservedPort::new();
    for (url, second) in [
        (failing.url.clone(), "BUSINESS_CONFLICT"),
        (format!("http://{}", nobody.address()), "NETWORK_ERROR"),
    ] {
        let gateway = bank(&url, CONFLICT).await;
        let call = |method| gateway.post("bank").by("ann").rpc(method, json!({"order": 1})).send();
        call("cancel").await;
        assert_eq!(call("refund").await.code(), second);
    }
    assert_eq!(failing.count(), 1);
}

#[tokio::test]
async fn one_task_name_is_two_tasks_for_two_origins() {
    let upstream = Upstream::always_ok().await;
    let gateway = bank(
        &upstream.url,
        "{name: once, kind: rate, calls: 'bank/*', limit: 1, per: 1h, by: task}",
    )
    .await;
    let mut codes = Vec::new();
    for (caller, task) in [("ann", "one"), ("bob", "one"), ("ann", "two"), ("ann", "one")] {
        let reply = gateway
            .post("bank")
            .by(caller)
            .header("reach-task", task)
            .rpc("cancel", json!({}))
            .send()
            .await;
        assert_eq!(reply.header("reach-task"), Some(task));
        codes.push(reply.code().to_owned());
    }
    assert_eq!(codes, ["ok", "ok", "ok", "RATE_LIMITED"]);
    assert_eq!(upstream.count(), 3);
}
