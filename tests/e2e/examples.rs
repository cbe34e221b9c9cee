//! The policies in policies/ do what their comments say. chain.rs covers shop/reachgate.yaml.

use serde_json::json;

use crate::chain::Shop;
use crate::support::{Project, Upstream};

#[tokio::test]
async fn the_per_hop_shop_lets_a_customer_change_stock() {
    let shop = Shop::with_policy(include_str!("../../policies/shop/per-hop.yaml")).await;
    let (_at_guide, at_inventory) = shop.customer_chain().await;
    shop.modify(0).chain(at_inventory.request.token()).send().await;
    assert_eq!(shop.warehouse.last().json()["params"]["arguments"]["action"], "modify");
}

#[tokio::test]
async fn the_orders_example_bounds_refunds() {
    let (assistant, orders) = (Upstream::holding().await, Upstream::agreeable().await);
    let project = Project::empty();
    let policy = include_str!("../../policies/orders/reachgate.yaml").replace(":8400", ":0");
    let policy = policy.replace("http://127.0.0.1:9001", &assistant.url);
    project.write("reachgate.yaml", &policy.replace("http://127.0.0.1:9002", &orders.url));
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
