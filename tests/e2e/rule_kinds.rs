//! Each kind of rule on the wire. core/src/rules/tests.rs has their finer points.

use axum::response::IntoResponse;
use http::StatusCode;
use serde_json::json;

use crate::support::{Bank, ReservedPort, Upstream, eventually, json_reply};

#[tokio::test]
async fn a_budget_stops_small_pieces_and_negative_amounts_and_survives_a_crash() {
    let bank = Bank::open(
        "rules: {name: cap, kind: budget, calls: bank/pay, sum: args.amount, limit: 0.6, per: 1h}",
    )
    .await;
    let pay = |bank: &Bank, amount| bank.call("pay", json!({"amount": amount}));
    for amount in [json!(0.1), json!("0.2")] {
        bank.expect_allowed(pay(&bank, amount)).await;
    }
    let bank = bank.restart().await;
    for (amount, is_retryable) in [(0.31, true), (0.61, false), (-1.0, false)] {
        let refused = bank.expect_refused(pay(&bank, json!(amount)), "RATE_LIMITED").await;
        assert_eq!(
            (refused.is_retryable(), refused.header("retry-after").is_some()),
            (is_retryable, is_retryable)
        );
        assert_eq!(
            refused.text.contains("change course or ask a person. (rule cap"),
            !is_retryable
        );
    }
    bank.expect_refused(pay(&bank, json!("1e-1")), "INVALID_PARAM").await;
    bank.expect_refused(bank.call("pay", json!({})), "INVALID_PARAM").await;
    bank.expect_allowed(pay(&bank, json!(0.3))).await;
}

#[tokio::test]
async fn a_place_is_taken_until_the_reply_ends_the_caller_leaves_or_the_task_stops() {
    let bank = Bank::open("rules: {name: one, kind: concurrency, calls: '*', limit: 1}").await;
    let look = || bank.call("look", json!({}));
    let leaving = look().start();
    let _held = bank.upstream.next().await;
    let refused = bank.expect_refused(look(), "RATE_LIMITED").await;
    assert_eq!((refused.is_retryable(), refused.header("retry-after")), (true, Some("1")));
    leaving.abort();
    eventually("the call to be abandoned", async || {
        (!bank.gateway.project.records().await[0]["result"].is_null()).then_some(())
    })
    .await;
    bank.expect_allowed(look()).await;

    let task = |state| json!({"id": "t", "status": {"state": state}});
    let asked = bank.gateway.post("clerk").by("ann").text_message("work").start();
    bank.clerk.next().await.answer(json!({"task": task("TASK_STATE_WORKING")}));
    asked.await.unwrap();
    bank.expect_refused(look(), "RATE_LIMITED").await;
    let polled = bank.gateway.post("clerk").by("ann").rpc("GetTask", json!({"id": "t"})).start();
    bank.clerk.next().await.answer(task("TASK_STATE_COMPLETED"));
    polled.await.unwrap();
    bank.expect_allowed(look()).await;
}

#[tokio::test]
async fn requires_learns_only_from_success_and_not_after_from_any_attempt() {
    let bank = Bank::open(
        "rules:
  - {name: look-first, kind: requires, calls: bank/pay, after: bank/look, by: args.id, within: 1h}
  - {name: tainted, kind: not_after, calls: bank/cancel, after: bank/look, by: task, within: 1h}",
    )
    .await;
    let call = |method, id: u8| bank.call(method, json!({"id": id})).header("reach-task", "t");
    bank.expect_allowed(call("cancel", 1)).await;
    bank.exchange(call("look", 1), json!({"result": {"success": false}})).await;
    assert!(!bank.expect_refused(call("cancel", 1), "BUSINESS_CONFLICT").await.is_retryable());
    bank.expect_allowed(call("cancel", 1).header("reach-task", "another")).await;
    let refused = bank.expect_refused(call("pay", 1), "BUSINESS_CONFLICT").await;
    assert!(
        refused.text.contains("needs a successful call of `bank/look` first"),
        "{}",
        refused.text
    );
    bank.expect_allowed(call("look", 1)).await;
    bank.expect_refused(call("pay", 2), "BUSINESS_CONFLICT").await;
    bank.expect_allowed(call("pay", 1)).await;
}

#[tokio::test]
async fn a_write_needs_the_newest_version_seen_and_uses_it_up() {
    let rule = "{name: f, kind: fresh, calls: bank/pay, after: [bank/look, bank/pay], within: 1h, seen: result.meta.v, sent: args.v}";
    let bank = Bank::open(&format!("rules: {rule}")).await;
    let (look, pay) = (|| bank.call("look", json!({})), |v: u8| bank.call("pay", json!({"v": v})));
    let version = |v: u8| json!({"result": {"meta": {"v": v.to_string()}}});
    bank.expect_refused(pay(1), "STALE_STATE").await;
    bank.exchange(look(), version(1)).await;
    bank.exchange(look(), version(2)).await;
    assert!(!bank.expect_refused(pay(1), "STALE_STATE").await.is_retryable());

    let slow_look = look().start();
    let looking = bank.upstream.next().await;
    bank.exchange(pay(2), version(3)).await;
    looking.respond(json_reply(version(2)));
    slow_look.await.unwrap();
    bank.expect_refused(pay(2), "STALE_STATE").await;
    bank.expect_allowed(pay(3)).await;
    bank.expect_refused(pay(3), "STALE_STATE").await;
}

#[tokio::test]
async fn the_same_error_three_times_opens_a_breaker_and_one_success_closes_it() {
    let hook = Upstream::always_ok().await;
    let rule = "{name: fuse, kind: breaker, calls: bank/pay, cooldown: 1h}";
    let bank = Bank::open(&format!("  notify: {}\nrules: {rule}", hook.url)).await;
    let pay = || bank.call("pay", json!({})).header("reach-task", "t/1");
    for message in ["no funds", "no funds", "bad account 1", "bad account 2"] {
        bank.exchange(pay(), json!({"error": {"code": 1, "message": message}})).await;
    }
    bank.expect_allowed(pay()).await;
    for number in 0..3 {
        bank.exchange(
            pay(),
            json!({"error": {"code": 1, "message": format!("bad account {number}")}}),
        )
        .await;
    }
    let refused = bank.expect_refused(pay(), "CIRCUIT_OPEN").await;
    assert_eq!((refused.is_retryable(), refused.header("retry-after")), (false, None));
    let told = eventually("the notice", async || hook.received().pop()).await.json();
    assert_eq!(
        (&told["event"], &told["rule"], hook.count()),
        (&json!("breaker"), &json!("fuse"), 1)
    );
    assert!(told["text"].as_str().unwrap().contains("/#/tasks/t%2F1?call=c-"), "{told}");
}

const RECONCILE: &str =
    "rules: {name: once, kind: reconcile, calls: bank/pay, after: bank/look, by: args.id}";

#[tokio::test]
async fn a_write_in_flight_or_in_doubt_is_not_repeated_until_a_later_look_or_an_operator() {
    let bank = Bank::open(RECONCILE).await;
    let call = |method, id: u8| bank.call(method, json!({"id": id}));
    let first = call("pay", 1).start();
    let paying = bank.upstream.next().await;
    assert!(
        bank.expect_refused(call("pay", 1), "OUTCOME_UNKNOWN")
            .await
            .text
            .contains("still in flight")
    );
    let early_look = call("look", 1).start();
    let looking = bank.upstream.next().await;
    paying.respond(StatusCode::GATEWAY_TIMEOUT);
    first.await.unwrap();
    looking.answer(json!({}));
    early_look.await.unwrap();
    assert!(!bank.expect_refused(call("pay", 1), "OUTCOME_UNKNOWN").await.is_retryable());
    bank.expect_allowed(call("pay", 2)).await;
    bank.expect_allowed(call("look", 1)).await;
    bank.exchange(call("pay", 1), json!({"error": {"code": 1}})).await;

    let lost = call("pay", 1).start();
    bank.upstream.next().await.respond("<html>");
    let lost = lost.await.unwrap();
    let (id, gateway) = (lost.header("reach-call").unwrap(), &bank.gateway);
    let listed = gateway.run_as_operator("oncall", &["reconcile", "list", "--json"]).await.json();
    assert_eq!(
        (listed.len(), &listed[0]["call"], &listed[0]["rule"]),
        (1, &json!(id), &json!("once"))
    );
    bank.expect_refused(call("pay", 1), "OUTCOME_UNKNOWN").await;
    gateway
        .run_as_operator("oncall", &["reconcile", "clear", id, "--reason", "not paid"])
        .await
        .expect(0, "Cleared");
    let order = gateway.last_record().await;
    assert_eq!(
        (&order["operator"], &order["parent"], &order["reason"]),
        (&json!("oncall"), &json!(id), &json!("not paid"))
    );
    gateway
        .run_as_operator("oncall", &["reconcile", "clear", id])
        .await
        .expect(1, "is not among the writes with an unknown outcome");
    bank.expect_allowed(call("pay", 1)).await;
}

#[tokio::test]
async fn a_write_that_a_crash_cut_off_is_not_repeated() {
    let bank = Bank::open(RECONCILE).await;
    let asked = bank.call("pay", json!({"id": 1})).start();
    let _held = bank.upstream.next().await;
    let bank = bank.restart().await;
    asked.abort();
    // With replicas, it counts as in flight until the dead one's lease has run out.
    eventually("the write to be in doubt", async || {
        let refused =
            bank.expect_refused(bank.call("pay", json!({"id": 1})), "OUTCOME_UNKNOWN").await;
        refused.text.contains("may or may not").then_some(())
    })
    .await;
    bank.expect_allowed(bank.call("look", json!({"id": 1}))).await;
    bank.expect_allowed(bank.call("pay", json!({"id": 1}))).await;
}

#[tokio::test]
async fn a_scorer_sees_the_whole_redacted_call_and_no_score_counts_as_high() {
    let scorer = Upstream::answering(|request| async move {
        match &request.json()["args"]["answer"] {
            serde_json::Value::Null => StatusCode::INTERNAL_SERVER_ERROR.into_response(),
            answer if answer == "silence" => std::future::pending().await,
            answer => json_reply(answer.clone()),
        }
    })
    .await;
    let rule = format!(
        "{{name: r, kind: risk, calls: bank/pay, scorer: '{}', above: 0.8, headers: {{X-Key: k}}}}",
        scorer.url
    );
    let bank = Bank::open(&format!("rules: {rule}")).await;
    let padded = format!("{} eyJhaaaaaaaaaa.eyJhaaaaaaaaaa.the_payload", "x".repeat(100_000));
    bank.expect_allowed(
        bank.call("pay", json!({"answer": {"score": 0.8}, "iban": "NL00", "note": padded})),
    )
    .await;
    let asked = scorer.last().json();
    assert_eq!((&asked["capability"], &asked["chain"]), (&json!("bank/pay"), &json!(["ann"])));
    assert_eq!(
        (&asked["args"]["iban"], &asked["args"]["note"]),
        (&json!("[redacted]"), &json!(padded))
    );
    assert_eq!(scorer.last().header("x-key"), Some("k"));

    let refused = bank
        .expect_refused(bank.call("pay", json!({"answer": {"score": 0.8125}})), "NOT_ALLOWED")
        .await;
    assert!(!refused.text.contains("0.8125"));
    assert_eq!(bank.gateway.last_record().await["scores"], json!({"r": 0.8125}));
    for answer in
        [json!(null), json!("silence"), json!({}), json!({"score": "0"}), json!({"score": -1})]
    {
        bank.expect_refused(bank.call("pay", json!({"answer": answer})), "NOT_ALLOWED").await;
    }
    let nobody = ReservedPort::new();
    bank.gateway.reload(&scorer.url, &format!("http://{}", nobody.address())).await;
    bank.expect_refused(bank.call("pay", json!({"answer": {"score": 0}})), "NOT_ALLOWED").await;
    assert_eq!(bank.gateway.last_record().await["scores"], json!({"r": null}));
}

#[tokio::test]
async fn a_write_whose_caller_has_left_is_in_flight_until_its_reply() {
    let bank = Bank::open(RECONCILE).await;
    let call = |method| bank.call(method, json!({"id": 1}));
    let leaving = call("pay").start();
    let paying = bank.upstream.next().await;
    leaving.abort();
    let first = async || bank.gateway.project.records().await.remove(0);
    eventually("the caller to be missed", async || first().await["result"].as_str().map(drop))
        .await;
    bank.expect_allowed(call("look")).await;
    assert!(
        bank.expect_refused(call("pay"), "OUTCOME_UNKNOWN").await.text.contains("still in flight")
    );
    paying.answer(json!({}));
    eventually("evidence", async || first().await.get("evidence").map(drop)).await;
    bank.expect_refused(call("pay"), "OUTCOME_UNKNOWN").await;
    bank.expect_allowed(call("look")).await;
    bank.expect_allowed(call("pay")).await;
}

#[tokio::test]
async fn a_look_at_one_spelling_gives_no_leave_for_another() {
    let bank = Bank::open(
        "rules:
  - {name: r, kind: requires, calls: bank/cancel, after: bank/look, by: args.id, within: 1h}
  - {name: f, kind: fresh, calls: bank/pay, after: bank/look, by: args.id, within: 1h, seen: result.v, sent: args.v}",
    )
    .await;
    let call = |method, id: serde_json::Value| bank.call(method, json!({"id": id, "v": 1}));
    bank.exchange(call("look", json!("1_7")), json!({"result": {"v": 1}})).await;
    bank.expect_refused(call("cancel", json!("17")), "BUSINESS_CONFLICT").await;
    bank.expect_refused(call("pay", json!("17")), "STALE_STATE").await;
    bank.exchange(call("look", json!(17)), json!({"result": {"v": 1}})).await;
    bank.expect_allowed(call("cancel", json!("17"))).await;
    bank.expect_allowed(call("pay", json!("17"))).await;
}

#[tokio::test]
async fn a_delegation_that_may_have_led_to_a_write_is_not_retryable() {
    let bank = Bank::open("").await;
    for (read_only, retryable) in [("false", "false"), ("true", "true")] {
        let asked = bank
            .gateway
            .post("clerk")
            .by("ann")
            .header("reach-read-only", read_only)
            .text_message("pay")
            .start();
        bank.clerk.next().await.respond("<html>");
        assert_eq!(
            asked.await.unwrap().json["error"]["data"][0]["metadata"]["retryable"],
            retryable
        );
    }
}

#[tokio::test]
async fn a_round_of_an_older_revision_escapes_no_rule() {
    let bank = Bank::open("rules: {name: ask, kind: approval, calls: bank/pay}").await;
    bank.gateway.reload("protocol: jsonrpc", "protocol: mcp").await;
    let tool = |params| bank.call("tools/call", params);
    let question =
        json!({"id": 7, "result": {"resultType": "input_required", "requestState": "s"}});
    bank.exchange(tool(json!({"name": "look"})), question).await;
    bank.expect_refused(tool(json!({"name": "pay", "requestState": "s"})), "APPROVAL_REQUIRED")
        .await;
}

#[tokio::test]
async fn a_server_error_leaves_a_write_in_doubt_and_a_refusal_does_not() {
    let bank = Bank::open(
        "rules: {name: r, kind: reconcile, calls: bank/pay, after: bank/look, by: args.id}",
    )
    .await;
    let error = |code: i32| json!({"error": {"code": code, "message": "no"}});
    let answers = [
        (500, json!({}), true),
        (503, error(-32602), true),
        (200, error(-32603), true),
        (200, error(-32000), true),
        (200, error(-1), true),
        (400, error(-32603), true),
        (200, error(-32602), false),
        (200, error(1001), false),
        (402, json!({}), false),
    ];
    for (number, (status, body, is_in_doubt)) in answers.into_iter().enumerate() {
        let call = |method, case| bank.call(method, json!({"id": format!("{case}{number}")}));
        let paying = call("pay", "a").start();
        bank.upstream
            .next()
            .await
            .respond((http::StatusCode::from_u16(status).unwrap(), axum::Json(body)));
        paying.await.unwrap();
        if is_in_doubt {
            // A server that minds case has shown nothing of `a` by reading `A`.
            bank.expect_allowed(call("look", "A")).await;
            bank.expect_refused(call("pay", "A"), "OUTCOME_UNKNOWN").await;
            bank.expect_allowed(call("look", "a")).await;
        }
        bank.expect_allowed(call("pay", "a")).await;
    }
}

#[tokio::test]
async fn a_task_that_fails_later_leaves_its_write_in_doubt() {
    let bank = Bank::open("rules: {name: r, kind: reconcile, calls: clerk/message}").await;
    let post = || bank.gateway.post("clerk").by("ann").header("a2a-version", "1.0");
    let task = |state| json!({"id": "t", "contextId": "c", "status": {"state": state}});
    let sent = post().text_message("pay").start();
    bank.clerk.next().await.answer(json!({"task": task("TASK_STATE_WORKING")}));
    sent.await.unwrap();
    let asked = post().rpc("GetTask", json!({"id": "t"})).start();
    bank.clerk.next().await.answer(task("TASK_STATE_FAILED"));
    asked.await.unwrap();
    assert!(post().text_message("pay").send().await.message().contains("may or may not"));
    assert_eq!(bank.clerk.count(), 2);
}

#[tokio::test]
async fn spellings_of_an_id_count_together_in_a_rule_that_restricts_and_not_in_one_that_permits() {
    let bank = Bank::open(
        "rules:
  - {name: c, kind: conflict, calls: [bank/pay, bank/cancel], by: args.id, within: 1h}
  - {name: r, kind: requires, calls: bank/pay, after: bank/look, by: args.id, within: 1h}",
    )
    .await;
    let id = "0a1b2c3d-0000-4000-8000-00000000abcd";
    let call = |method, id: &str| bank.call(method, json!({"id": id}));
    bank.expect_allowed(call("look", id)).await;
    bank.expect_refused(call("pay", &id.to_uppercase()), "BUSINESS_CONFLICT").await;
    bank.expect_allowed(call("pay", id)).await;
    for other in [id.to_uppercase(), id.replace('-', ""), format!("{{{id}}}")] {
        bank.expect_refused(call("cancel", &other), "BUSINESS_CONFLICT").await;
    }
}

#[tokio::test]
async fn two_values_of_by_in_the_other_order_are_another_thing() {
    let by = "by: [args.from, args.to]";
    let bank = Bank::open(&format!(
        "rules:
  - {{name: r, kind: requires, calls: bank/pay, after: bank/look, {by}, within: 1h}}
  - {{name: once, kind: rate, calls: bank/cancel, {by}, limit: 1, per: 1h}}"
    ))
    .await;
    let call = |method, from: u32, to: u32| bank.call(method, json!({"from": from, "to": to}));
    bank.expect_allowed(call("look", 1, 2)).await;
    bank.expect_refused(call("pay", 2, 1), "BUSINESS_CONFLICT").await;
    bank.expect_allowed(call("cancel", 1, 2)).await;
    bank.expect_allowed(call("cancel", 2, 1)).await;
    bank.expect_refused(call("cancel", 1, 2), "RATE_LIMITED").await;
}
