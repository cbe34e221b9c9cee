//! Authority only narrows along a chain. The test plays the agents in the middle.

use serde_json::{Value, json};

use crate::support::{Call, Gateway, HeldRequest, Project, Upstream};

pub(crate) struct Shop {
    pub(crate) gateway: Gateway,
    pub(crate) guide: Upstream,
    pub(crate) inventory: Upstream,
    pub(crate) warehouse: Upstream,
}

impl Shop {
    /// policies/shop/reachgate.yaml, with `more` added.
    pub(crate) async fn open(more: &str) -> Self {
        Self::with_policy(&format!("{}{more}", include_str!("../../policies/shop/reachgate.yaml")))
            .await
    }

    pub(crate) async fn with_policy(policy: &str) -> Self {
        let (guide, inventory) = (Upstream::holding().await, Upstream::holding().await);
        let warehouse = Upstream::always_ok().await;
        let policy = (policy.replace(":8400", ":0").replace("http://127.0.0.1:9001", &guide.url))
            .replace("http://127.0.0.1:9002", &inventory.url)
            .replace("http://127.0.0.1:9003", &warehouse.url);
        let project = Project::empty();
        project.write("reachgate.yaml", &policy);
        Self { gateway: project.serve().await, guide, inventory, warehouse }
    }

    pub(crate) fn query(&self) -> Call {
        self.stock(json!({"action": "query", "sku": "SKU-1"}))
    }

    pub(crate) fn modify(&self, quantity: u32) -> Call {
        self.stock(json!({"action": "modify", "sku": "SKU-1", "quantity": quantity}))
    }

    pub(crate) fn stock(&self, arguments: Value) -> Call {
        self.gateway.post("warehouse").by("inventory").tool("stock", arguments)
    }

    /// Opens customer → guide → inventory, and gives the call held at each of the two agents.
    pub(crate) async fn customer_chain(&self) -> (HeldRequest, HeldRequest) {
        self.gateway.post("guide").by("customer").text_message("set it to 0").start();
        let at_guide = self.guide.next().await;
        let onward = self.gateway.post("inventory").by("guide").chain(at_guide.request.token());
        onward.text_message("set it").start();
        (at_guide, self.inventory.next().await)
    }
}

pub(crate) fn done() -> Value {
    json!({"message": {"messageId": "r", "role": "ROLE_AGENT", "parts": [{"text": "done"}]}})
}

#[tokio::test]
async fn ops_can_change_stock_and_a_customer_cannot_through_the_same_agent() {
    let shop = Shop::open("").await;
    let (_at_guide, for_customer) = shop.customer_chain().await;
    shop.gateway.post("inventory").by("ops").text_message("set it to 5").start();
    let for_ops = shop.inventory.next().await;

    let refused = shop.modify(0).chain(for_customer.request.token()).send().await;
    assert_eq!((refused.status, refused.code()), (200, "NOT_ALLOWED"));
    let result = &refused.json["result"];
    assert_eq!((&refused.json["id"], &result["isError"]), (&json!(7), &json!(true)));
    assert_eq!(result["_meta"]["reachgate/error"]["retryable"], false);
    assert!(refused.message().contains(refused.header("reach-call").unwrap()));
    // Out of reach, so not worth a word about the parameters.
    let malformed = shop.stock(json!({"action": "modify"})).chain(for_customer.request.token());
    assert_eq!(malformed.send().await.code(), "NOT_ALLOWED");
    assert_eq!(shop.modify(1001).chain(for_ops.request.token()).send().await.code(), "NOT_ALLOWED");
    assert_eq!(shop.warehouse.count(), 0);

    assert_eq!(shop.query().chain(for_customer.request.token()).send().await.code(), "ok");
    assert_eq!(shop.modify(1000).chain(for_ops.request.token()).send().await.code(), "ok");
    let actions: Vec<_> = shop
        .warehouse
        .received()
        .iter()
        .map(|r| r.json()["params"]["arguments"]["action"].clone())
        .collect();
    assert_eq!(actions, ["query", "modify"]);
}

#[tokio::test]
async fn a_dropped_forged_finished_or_borrowed_token_is_a_bad_chain() {
    let shop = Shop::open("").await;
    shop.gateway.post("guide").by("customer").text_message("hello").start();
    let at_guide = shop.guide.next().await;
    let asked = shop.gateway.post("inventory").by("ops").text_message("hello").start();
    let at_inventory = shop.inventory.next().await;
    let token = at_inventory.request.token().to_owned();
    let mut forged = token.clone().into_bytes();
    forged[30] = if forged[30] == b'A' { b'B' } else { b'A' };

    let attempts = [
        shop.query(),
        shop.query().chain("made-up"),
        shop.query().chain(std::str::from_utf8(&forged).unwrap()),
        shop.query().chain(at_guide.request.token()),
        shop.query()
            .chain(&token)
            .header("baggage", &format!("reach.chain={}", at_guide.request.token())),
        // A bad token never starts a chain, even for an agent that could do without one.
        shop.gateway.post("inventory").by("ops").chain("made-up").text_message("hello"),
    ];
    for (position, attempt) in attempts.into_iter().enumerate() {
        assert_eq!(attempt.send().await.code(), "BAD_CHAIN", "attempt {position}");
    }
    assert_eq!((shop.warehouse.count(), shop.inventory.count()), (0, 1));

    assert_eq!(shop.query().chain(&token).send().await.code(), "ok");
    at_inventory.answer(done());
    asked.await.unwrap();
    assert_eq!(shop.query().chain(&token).send().await.code(), "BAD_CHAIN");
    assert_eq!(shop.warehouse.count(), 1);
}

#[tokio::test]
async fn a_token_does_not_outlive_a_caller_that_hangs_up() {
    let shop = Shop::open("").await;
    let asked = shop.gateway.post("inventory").by("ops").text_message("hello").start();
    let at_inventory = shop.inventory.next().await;
    asked.abort();
    let record = crate::support::eventually("the call to be settled", async || {
        Some(shop.gateway.last_record().await).filter(|record| !record["result"].is_null())
    })
    .await;
    assert_eq!(record["outcome"], "unknown");
    assert_eq!(shop.query().chain(at_inventory.request.token()).send().await.code(), "BAD_CHAIN");
    assert_eq!(shop.warehouse.count(), 0);
}

#[tokio::test]
async fn read_only_holds_for_the_rest_of_the_chain() {
    let shop = Shop::open("").await;
    shop.gateway
        .post("inventory")
        .by("ops")
        .header("reach-read-only", "true")
        .text_message("look")
        .start();
    let held = shop.inventory.next().await;
    let write = shop.modify(1).chain(held.request.token()).header("reach-read-only", "false");
    assert_eq!(write.send().await.code(), "NOT_ALLOWED");
    assert_eq!(shop.warehouse.count(), 0);
    assert_eq!(shop.query().chain(held.request.token()).send().await.code(), "ok");
}

#[tokio::test]
async fn only_a_known_token_identifies_a_caller() {
    let shop = Shop::open("").await;
    let call = || shop.gateway.post("guide").text_message("hello");
    let basic = call().header("authorization", "Basic customer-token");
    for attempt in [call(), call().by("nobody"), call().by("Customer"), basic] {
        let reply = attempt.send().await;
        assert_eq!((reply.status, reply.code()), (401, "UNAUTHENTICATED"));
        assert_eq!(reply.json["error"]["code"], -31401);
    }
    for path in ["inventory", "nowhere", "ops", "guide/admin", "guide?x=1", "guide/../inventory"] {
        assert_eq!(
            shop.gateway.post(path).by("customer").text_message("hi").send().await.code(),
            "NOT_ALLOWED"
        );
    }
    assert_eq!((shop.guide.count(), shop.inventory.count()), (0, 0));
}

#[tokio::test]
async fn the_upstream_gets_the_gateways_headers_and_not_the_callers() {
    let shop = Shop::open("").await;
    shop.gateway.post("inventory").by("ops").text_message("hello").start();
    let held = shop.inventory.next().await;
    let token = held.request.token();
    let trace = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01";
    let call = shop.query().header("baggage", &format!("team=a,reach.chain={token}"));
    let call = call.header("traceparent", trace).header("idempotency-key", "k");
    call.header("cookie", "a=b")
        .header("x-user", "admin")
        .header("reach-reason", "why")
        .send()
        .await;

    let received = shop.warehouse.last();
    assert_eq!(received.target, "/mcp");
    assert_eq!(received.header("authorization"), Some("Bearer warehouse-key"));
    assert_ne!(received.token(), token);
    assert_eq!(
        received.header("baggage").unwrap(),
        format!("reach.chain={},team=a", received.token())
    );
    let mut names: Vec<_> = received.headers.keys().map(|name| name.as_str()).collect();
    names.sort_unstable();
    let expected = "accept-encoding authorization baggage content-length content-type host \
                    idempotency-key reach-chain traceparent user-agent";
    assert_eq!(names.join(" "), expected);
    assert_eq!(held.request.header("authorization"), None);
}
