//! Observe mode records what policy would refuse, and still refuses what it cannot trust.

use serde_json::json;

use crate::chain::Shop;

#[tokio::test]
async fn policy_is_recorded_and_not_enforced() {
    let shop = Shop::open("mode: observe").await;
    shop.gateway.post("guide").by("customer").text_message("hello").start();
    let at_guide = shop.guide.next().await;
    shop.gateway
        .post("inventory")
        .by("guide")
        .chain(at_guide.request.token())
        .text_message("hello")
        .start();
    let held = shop.inventory.next().await;
    let token = held.request.token();

    let observed = [
        (shop.modify(0).chain(token), "NOT_ALLOWED"),
        (shop.stock(json!({"action": "query", "sku": 1})).chain(token), "INVALID_PARAM"),
        (shop.query().tool("undeclared", json!({})).chain(token), "NOT_ALLOWED"),
        (shop.query(), "BAD_CHAIN"),
    ];
    for (call, code) in observed {
        assert_eq!(call.send().await.code(), "ok");
        let record = shop.gateway.last_record().await;
        assert_eq!((&record["decision"], &record["code"]), (&json!("would_deny"), &json!(code)));
        assert_eq!(record["outcome"], "succeeded");
    }
    // None of those counted against the limit of 60.
    for _ in 0..61 {
        shop.query().chain(token).send().await;
    }
    let records = shop.gateway.project.records().await;
    assert_eq!(records.iter().filter(|record| record["rule"] == "stock-rate").count(), 1);
    assert_eq!(shop.warehouse.count(), 65);

    let refused = [
        (shop.query().by("nobody"), "UNAUTHENTICATED"),
        (shop.query().chain("forged"), "BAD_CHAIN"),
        (shop.modify(0).chain(token).header("reach-read-only", "true"), "NOT_ALLOWED"),
        (
            shop.stock(json!({"action": "query", "sku": "SKU-1", "Action": "modify"})).chain(token),
            "BAD_REQUEST",
        ),
        (shop.query().chain(token).body(r#"{"id":1,"id":2}"#), "BAD_REQUEST"),
        (shop.query().chain(token).body(vec![b' '; (4 << 20) + 1]), "TOO_LARGE"),
    ];
    for (call, code) in refused {
        assert_eq!(call.send().await.code(), code);
    }
    assert_eq!(shop.warehouse.count(), 65);
}

#[tokio::test]
async fn an_agent_that_drops_its_token_cannot_write_for_a_read_only_chain() {
    let bank = crate::support::Bank::open("mode: observe").await;
    let gateway = &bank.gateway;
    let probe =
        || gateway.post("clerk").by("ann").header("reach-read-only", "true").text_message("refund");
    let without_token = |method| gateway.post("bank").by("clerk").rpc(method, json!({}));

    let probed = probe().start();
    let serving = bank.clerk.next().await;
    bank.expect_refused(without_token("pay"), "NOT_ALLOWED").await;
    bank.expect_allowed(without_token("look")).await;
    serving.answer(json!({"message": {"messageId": "r", "role": "ROLE_AGENT", "parts": []}}));
    probed.await.unwrap();

    // From now on it is the probe that is refused, so that no real write is.
    bank.expect_allowed(without_token("pay")).await;
    assert!(probe().send().await.message().contains("without a chain token"));
    assert_eq!(bank.clerk.count(), 1);
}

#[tokio::test]
async fn an_agent_that_outlasts_a_read_only_call_cannot_write_for_it_either() {
    let bank = crate::support::Bank::open("mode: observe").await;
    let probed = bank
        .gateway
        .post("clerk")
        .by("ann")
        .header("reach-read-only", "true")
        .text_message("refund")
        .start();
    bank.clerk.next().await.respond(http::StatusCode::GATEWAY_TIMEOUT);
    probed.await.unwrap();
    bank.expect_refused(bank.gateway.post("bank").by("clerk").rpc("pay", json!({})), "NOT_ALLOWED")
        .await;
}
