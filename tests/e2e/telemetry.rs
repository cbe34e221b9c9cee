use serde_json::{Value, json};

use crate::support::{Bank, Project, Redis, Upstream, eventually};

#[tokio::test]
async fn metrics_count_what_happened_and_no_caller_can_add_a_series() {
    let bank = Bank::open("rules: {name: ask, kind: approval, calls: bank/cancel}").await;
    let gateway = &bank.gateway;
    bank.expect_allowed(bank.call("look", json!({}))).await;
    bank.expect_refused(bank.call("cancel", json!({})), "APPROVAL_REQUIRED").await;
    let failing = bank.call("pay", json!({})).start();
    let paying = bank.upstream.next().await;
    assert_eq!(gateway.metric("calls_in_flight").await, Some(1.0));
    paying.respond(http::StatusCode::INTERNAL_SERVER_ERROR);
    failing.await.unwrap();
    let series = [
        (r#"decisions_total{agent="bank",capability="bank/look",code="",decision="allow"}"#, 1.0),
        (
            r#"decisions_total{agent="bank",capability="bank/cancel",code="APPROVAL_REQUIRED",decision="hold"}"#,
            1.0,
        ),
        (r#"holds_total{rule="ask"}"#, 1.0),
        (r#"upstream_errors_total{agent="bank",kind="reply"}"#, 1.0),
        (r#"state_units{origin="ann",pool="approvals"}"#, 1.0),
        (r#"state_units{origin="bob",pool="approvals"}"#, 0.0),
        ("added_latency_seconds_count", 2.0),
    ];
    for (series, value) in series {
        assert_eq!(gateway.metric(series).await, Some(value), "{series}");
    }

    let lines_after = async |word: &str| {
        gateway.post(word).by("ann").rpc(word, json!({})).send().await;
        gateway.post(word).by(word).send().await;
        bank.call(word, json!({word: word})).header("reach-task", word).send().await;
        let page = gateway.get_monitoring("metrics").await.text;
        assert!(!page.contains(word), "{page}");
        page.lines().count()
    };
    assert_eq!(lines_after("invented").await, lines_after("another").await);
}

#[tokio::test]
async fn a_stopping_gateway_is_alive_and_not_ready() {
    let bank = Bank::open("").await;
    assert_eq!(bank.gateway.get_monitoring("readyz").await.status, 200);
    let _asked = bank.call("look", json!({})).start();
    let _held = bank.upstream.next().await;
    bank.gateway.signal("TERM").await;
    let unready = async || {
        Some(bank.gateway.get_monitoring("readyz").await).filter(|reply| reply.status == 503)
    };
    assert_eq!(eventually("the drain", unready).await.text, "the gateway is stopping\n");
    assert_eq!(bank.gateway.get_monitoring("healthz").await.status, 200);
}

#[tokio::test]
#[ignore = "needs Redis"]
async fn a_gateway_is_not_ready_while_its_redis_is_down() {
    let mut redis = Redis::start().await;
    let bank = Bank::open(&redis.setting()).await;
    let readiness = async |status| {
        eventually("readiness", async || {
            (bank.gateway.get_monitoring("readyz").await.status == status).then_some(())
        })
        .await;
        bank.gateway.metric("ready").await
    };
    assert_eq!(readiness(200).await, Some(1.0));
    redis.crash().await;
    assert_eq!(readiness(503).await, Some(0.0));
    redis.resume().await;
    assert_eq!(readiness(200).await, Some(1.0));
}

#[tokio::test]
async fn logs_can_be_json_lines() {
    let project = Project::new("mode: observe\nagents: {ann: {auth: {token: ann-token}}}");
    let said = project.serve_with(&["--log-format", "json"]).await.stderr();
    let lines: Vec<Value> = said.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    let warning = lines.iter().find(|line| line["level"] == "WARN").unwrap();
    assert!(
        warning["message"].as_str().unwrap().starts_with("observe mode")
            && warning["timestamp"].is_string()
    );
}

#[tokio::test]
async fn spans_follow_the_chain_hold_no_argument_and_are_sent_before_the_end() {
    let receiver = Upstream::always_ok().await;
    let mut bank = Bank::open(&format!(
        "telemetry: {{otlp: '{}', headers: {{x-key: otlp-secret}}}}",
        receiver.url
    ))
    .await;
    let (trace, callers) = ("4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7");
    let asked = bank.gateway.post("clerk").by("ann").text_message("private words");
    let asked = asked
        .header("traceparent", &format!("00-{trace}-{callers}-01"))
        .header("tracestate", "a=b")
        .start();
    let clerk = bank.clerk.next().await;
    let (passed, state) = (
        clerk.request.header("traceparent").unwrap().to_owned(),
        clerk.request.header("tracestate"),
    );
    assert_eq!(state, Some("a=b"));
    // The clerk copies the chain token, and no trace header.
    let onward = |method| {
        bank.gateway
            .post("bank")
            .by("clerk")
            .chain(clerk.request.token())
            .rpc(method, json!({"n": "private"}))
    };
    bank.expect_allowed(onward("look")).await;
    assert!(bank.upstream.last().header("traceparent").unwrap().contains(trace));
    bank.expect_refused(onward("wipe"), "NOT_ALLOWED").await;
    clerk.answer(json!({"message": {"messageId": "r", "role": "ROLE_AGENT", "parts": []}}));
    let own = asked.await.unwrap().header("reach-call").unwrap().replace("c-", "");
    assert_eq!(passed, format!("00-{trace}-{own}-01"));
    bank.expect_allowed(
        bank.call("cancel", json!({})).header("traceparent", &format!("00-{trace}-{callers}-00")),
    )
    .await;
    bank.gateway.signal("TERM").await;
    assert_eq!(bank.gateway.exit_status().await, Some(0));

    let mut spans = Vec::new();
    for post in receiver.received() {
        assert_eq!(
            (post.target.as_str(), post.header("x-key")),
            ("/v1/traces", Some("otlp-secret"))
        );
        assert!(!post.json().to_string().contains("private"));
        for span in post.json()["resourceSpans"][0]["scopeSpans"][0]["spans"].as_array().unwrap() {
            assert_eq!(span["traceId"], trace);
            spans.push(json!([span["name"], span["parentSpanId"], span["status"]["message"]]));
        }
    }
    assert_eq!(
        json!(spans),
        json!([
            ["bank/look", own, null],
            ["bank", own, "NOT_ALLOWED"],
            ["clerk/message", callers, null]
        ])
    );
}

#[tokio::test]
async fn a_receiver_that_is_down_costs_only_spans() {
    let nobody = crate::support::ReservedPort::new();
    let bank = Bank::open(&format!(
        "telemetry: {{otlp: 'http://{}/v1/traces?key=otlp-secret'}}",
        nobody.address()
    ))
    .await;
    assert_eq!(bank.expect_allowed(bank.call("look", json!({}))).await.code(), "ok");
    bank.gateway.wait_for_log("cannot send spans", 1).await;
    assert_eq!(bank.gateway.metric("dropped_spans_total").await, Some(1.0));
    assert!(!bank.gateway.stderr().contains("otlp-secret"));
}
