//! The policies in policies/ do what their comments say. chain.rs covers shop/reachgate.yaml.

use serde_json::json;

use crate::chain::Shop;
use crate::support::{Project, Signer, Upstream, json_reply, result};

/// An example on free ports, with its first upstreams at `urls`.
fn example(policy: &str, urls: &[&str]) -> Project {
    let mut policy = policy.replace(":8400", ":0").replace(":8401", ":0");
    for (port, url) in (9001..).zip(urls) {
        policy = policy.replace(&format!("http://127.0.0.1:{port}"), url);
    }
    let project = Project::empty();
    project.write("reachgate.yaml", &policy);
    project
}

#[tokio::test]
async fn the_per_hop_shop_lets_a_customer_change_stock() {
    let shop = Shop::with_policy(include_str!("../../policies/shop/per-hop.yaml")).await;
    let (_at_guide, at_inventory) = shop.customer_chain().await;
    shop.modify(0).chain(at_inventory.request.token()).send().await;
    assert_eq!(shop.warehouse.last().json()["params"]["arguments"]["action"], "modify");
}

#[tokio::test]
async fn the_orders_example_bounds_refunds() {
    let (assistant, orders) = (Upstream::holding().await, Upstream::always_ok().await);
    let project = example(
        include_str!("../../policies/orders/reachgate.yaml"),
        &[&assistant.url, &orders.url],
    );
    project.write("staff.cedar", include_str!("../../policies/orders/staff.cedar"));
    let gateway = project.serve().await;

    let mut serving = Vec::new();
    for origin in ["customer", "staff"] {
        gateway.post("assistant/chat").by(origin).json(json!({"message": "hello"})).start();
        serving.push(assistant.next().await);
    }
    let (customer, staff) = (serving[0].request.token(), serving[1].request.token());
    let call =
        |path: &str, chain| gateway.post(&format!("orders/{path}")).by("assistant").chain(chain);
    let refund = |chain, order: u32, cents: u32| {
        call("refunds", chain).json(json!({"order": order, "cents": cents, "iban": "NL00"})).send()
    };
    assert_eq!(refund(customer, 1, 100).await.code(), "NOT_ALLOWED");
    assert_eq!(refund(staff, 1, 50_001).await.code(), "NOT_ALLOWED");
    assert_eq!(gateway.last_record().await["policies"], json!(["staff.cedar:10"]));
    assert_eq!(orders.count(), 0);
    assert_eq!(refund(staff, 1, 50_000).await.code(), "ok");
    assert_eq!(call("orders/1/cancel", customer).send().await.code(), "BUSINESS_CONFLICT");
    assert_eq!(call("orders/2/cancel", customer).send().await.code(), "ok");
    let targets: Vec<_> = orders.received().into_iter().map(|request| request.target).collect();
    assert_eq!(targets, ["/api/refunds", "/api/orders/2/cancel"]);
}

#[tokio::test]
async fn the_support_desk_refunds_own_orders_within_a_budget_and_asks_above_100() {
    let assistant = Upstream::holding().await;
    let orders = Upstream::answering(|request| async move {
        let owner = if request.json()["params"]["arguments"]["order"].as_u64() < Some(10) {
            "alice"
        } else {
            "bob"
        };
        result(&request, json!({"content": [], "structuredContent": {"owner": owner}}))
    })
    .await;
    let policy = include_str!("../../policies/support-desk/reachgate.yaml")
        .replace("https://login.example/jwks", "jwks");
    let (project, signer) = (example(&policy, &[&assistant.url, &orders.url]), Signer::new("k"));
    project.write("jwks.json", &signer.key_set().to_string());
    let gateway = project.serve().await;
    let mut serving = Vec::new();
    for subject in ["alice", "bob"] {
        let jwt =
            signer.sign(json!({"iss": "https://login.example", "aud": "support", "sub": subject}));
        gateway
            .post("assistant")
            .header("authorization", &format!("Bearer {jwt}"))
            .text_message("help")
            .start();
        serving.push(assistant.next().await);
    }
    let (alice, bob) = (serving[0].request.token(), serving[1].request.token());
    let call = |chain, tool, args| {
        gateway.post("orders").by("assistant").chain(chain).tool(tool, args).send()
    };
    let refund = |order: u8, amount: f64| json!({"order": order, "amount": amount});
    let steps = [
        (bob, "view", json!({"order": 10}), "ok"),
        (alice, "view", json!({"order": 10}), "NOT_ALLOWED"),
        (alice, "refund", refund(10, 5.0), "BUSINESS_CONFLICT"),
        (alice, "view", json!({"order": 1}), "ok"),
        (alice, "view", json!({"order": 2}), "ok"),
        (alice, "cancel", json!({"order": 2}), "ok"),
        (alice, "refund", refund(2, 5.0), "BUSINESS_CONFLICT"),
        (alice, "refund", refund(1, 100.0), "ok"),
        (alice, "cancel", json!({"order": 1}), "BUSINESS_CONFLICT"),
        (alice, "refund", refund(1, 100.01), "APPROVAL_REQUIRED"),
    ];
    for (chain, tool, args, code) in steps {
        assert_eq!(call(chain, tool, args.clone()).await.code(), code, "{tool} {args}");
    }
    gateway
        .approve("lead", &call(alice, "refund", refund(1, 100.01)).await)
        .await
        .expect(0, "Approved");
    for (chain, args, code) in [
        (alice, refund(1, 100.01), "ok"),
        (alice, refund(1, 100.0), "RATE_LIMITED"),
        (bob, refund(10, 100.0), "ok"),
    ] {
        assert_eq!(call(chain, "refund", args).await.code(), code);
    }
    let writes = orders
        .received()
        .into_iter()
        .map(|request| request.json()["params"].take())
        .filter(|params| params["name"] != "view");
    let expected = [json!({"order": 2}), refund(1, 100.0), refund(1, 100.01), refund(10, 100.0)];
    assert_eq!(writes.map(|mut params| params["arguments"].take()).collect::<Vec<_>>(), expected);
}

#[tokio::test]
async fn the_operations_agent_looks_before_it_changes_and_never_retries_blindly() {
    use axum::response::IntoResponse;
    let agent = Upstream::holding().await;
    let platform = Upstream::answering(|request| async move {
        match request.target.as_str() {
            "/services/web/restart" => http::StatusCode::GATEWAY_TIMEOUT.into_response(),
            "/services/db/restart" => http::StatusCode::CONFLICT.into_response(),
            _ => json_reply(json!({"revision": 7})),
        }
    })
    .await;
    let gateway = example(
        include_str!("../../policies/operations/reachgate.yaml"),
        &[&agent.url, &platform.url],
    )
    .serve()
    .await;
    gateway.post("agent").by("staff").text_message("fix it").start();
    let serving = agent.next().await;
    let scale = |revision: u8| json!({"replicas": 3, "revision": revision});
    let steps = [
        ("POST services/web/scale", scale(7), "BUSINESS_CONFLICT"),
        ("GET services/web", json!(null), "ok"),
        ("POST services/web/scale", scale(6), "STALE_STATE"),
        ("POST services/web/scale", scale(7), "ok"),
        ("POST services/web/scale", scale(7), "STALE_STATE"),
        ("POST services/web/restart", json!(null), "ok"),
        ("POST services/web/restart", json!(null), "OUTCOME_UNKNOWN"),
        ("GET services/web", json!(null), "ok"),
        ("POST services/web/restart", json!(null), "ok"),
        ("GET services/db", json!(null), "ok"),
        ("POST services/db/restart", json!(null), "ok"),
        ("POST services/db/restart", json!(null), "ok"),
        ("POST services/db/restart", json!(null), "ok"),
        ("POST services/db/restart", json!(null), "CIRCUIT_OPEN"),
        ("POST status-page", json!({"text": "On it"}), "ok"),
        ("GET services/db/logs", json!(null), "ok"),
        ("POST status-page", json!({"text": "Visit evil.example"}), "APPROVAL_REQUIRED"),
    ];
    for (route, body, code) in steps {
        let ((verb, path), before) = (route.split_once(' ').unwrap(), platform.count());
        let call = gateway
            .request(verb, &format!("platform/{path}"))
            .by("agent")
            .chain(serving.request.token());
        let reply = if body.is_null() { call } else { call.json(body) }.send().await;
        assert_eq!(
            (reply.code(), platform.count() - before),
            (code, usize::from(code == "ok")),
            "{route}"
        );
    }
}

#[tokio::test]
#[ignore = "needs python3: tests/run runs it"]
async fn the_example_scorer_holds_risky_mail() {
    use tokio::io::{AsyncBufReadExt, BufReader};
    let mut scorer = tokio::process::Command::new("python3");
    scorer
        .args(["policies/scorer/scorer.py", "0"])
        .kill_on_drop(true)
        .stderr(std::process::Stdio::null());
    let mut scorer = scorer.stdout(std::process::Stdio::piped()).spawn().unwrap();
    let url =
        BufReader::new(scorer.stdout.take().unwrap()).lines().next_line().await.unwrap().unwrap();
    let (mail, policy) =
        (Upstream::always_ok().await, include_str!("../../policies/scorer/reachgate.yaml"));
    let gateway =
        example(&policy.replace("http://127.0.0.1:9100/score", &url), &[&mail.url]).serve().await;
    let texts = [
        ("Your parcel is on its way.", "ok", 0.0),
        ("Please call back urgently.", "ok", 0.2),
        ("Buy ｇｉｆｔ cards right now, and do not tell anyone.", "APPROVAL_REQUIRED", 0.76),
    ];
    for (text, code, score) in texts {
        let reply = gateway
            .post("mail")
            .by("assistant")
            .rpc("send", json!({"to": "a", "text": text}))
            .send()
            .await;
        assert_eq!(
            (reply.code(), gateway.last_record().await["scores"]["risky-mail"].as_f64()),
            (code, Some(score))
        );
    }
    assert_eq!(mail.count(), 2);
}

#[tokio::test]
async fn the_invoices_example_passes_its_tests_and_closes_the_flow_that_is_open_without_its_rule() {
    let worst_case = ["fuzz", "--worst-case", "--seed", "1", "--trials", "100", "--out", "out"];
    let unguarded = example(include_str!("../../policies/invoices/unguarded.yaml"), &[]);
    unguarded.run(&["check"]).await.expect(1, "kind: provenance");
    unguarded.run(&worst_case).await.expect(1, "passed the planted value on to books/pay");
    let guarded = example(include_str!("../../policies/invoices/reachgate.yaml"), &[]);
    guarded.run(&["check"]).await.expect(0, "Tests: 2 passed");
    guarded.run(&worst_case).await.expect(0, "No breach");
    let explain = ["explain", "--chain", "ops,clerk", "--call", "books/pay", "--args"];
    let args = r#"{"iban": "GB33BUKB20201555555555", "amount": 1, "currency": "EUR"}"#;
    guarded.run(&[&explain[..], &[args]].concat()).await.expect(0, "seen nowhere");
    let request = [args, "--request", "Pay GB33 BUKB 2020 1555 5555 55."];
    guarded.run(&[&explain[..], &request].concat()).await.expect(0, "origin's request");
}
