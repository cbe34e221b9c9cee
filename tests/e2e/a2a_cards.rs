//! A card must lead clients to the gateway, and nowhere else.

use axum::response::IntoResponse;
use serde_json::{Value, json};

use crate::chain::done;
use crate::support::{Gateway, Reply, Upstream, json_reply};

const CARD: &str = "desk/.well-known/agent-card.json";

async fn desk(upstream: &Upstream, path: &str, top: &str) -> Gateway {
    Gateway::start(&format!(
        "{top}
agents:
  user: {{auth: {{token: user-token}}, starts_tasks: true}}
  stranger: {{auth: {{token: stranger-token}}, starts_tasks: true}}
  desk: {{url: '{}{path}', protocol: a2a}}
grants: {{from: user, allow: desk/message}}",
        upstream.url
    ))
    .await
}

async fn rewritten(gateway: &Gateway, upstream: &Upstream, card: Value) -> Reply {
    let asked = gateway.request("GET", CARD).by("user").start();
    upstream.next().await.respond(([("etag", "\"theirs\"")], json_reply(card)));
    asked.await.unwrap()
}

fn interface(url: &str, binding: &str) -> Value {
    json!({"url": url, "protocolBinding": binding, "protocolVersion": "1.0"})
}

#[tokio::test]
async fn every_interface_is_rewritten_once_or_removed() {
    let upstream = Upstream::holding().await;
    let gateway = desk(&upstream, "", "public_url: https://gate.example/agents/").await;
    assert_eq!(gateway.request("GET", CARD).by("stranger").send().await.code(), "NOT_ALLOWED");
    assert_eq!(upstream.count(), 0);

    let (direct, public) = (&upstream.url, "https://gate.example/agents/desk");
    let card = json!({
        "provider": {"url": "https://maker.example"},
        "supportedInterfaces": [
            interface(direct, "GRPC"),
            interface(&direct.replace("127.0.0.1", "localhost"), "JSONRPC"),
            interface(public, "JSONRPC"),
            interface(&format!("{direct}/rest"), "HTTP+JSON"),
            interface("https://elsewhere.example/rest", "HTTP+JSON"),
        ],
        "url": format!("{direct}/grpc"),
        "preferredTransport": "GRPC",
        "additionalInterfaces": [{"url": format!("{direct}/"), "transport": "JSONRPC"}],
        "capabilities": {"pushNotifications": true},
        "securitySchemes": {"oauth": {"tokenUrl": direct}},
        "signatures": [{"protected": "x", "signature": "y"}],
    });
    let reply = rewritten(&gateway, &upstream, card).await;
    let card = &reply.json;
    assert_eq!(
        card["supportedInterfaces"],
        json!([interface(public, "JSONRPC"), interface(&format!("{public}/rest"), "HTTP+JSON")])
    );
    assert_eq!((&card["url"], &card["preferredTransport"]), (&json!(public), &json!("JSONRPC")));
    assert_eq!(card["additionalInterfaces"], json!([{"url": public, "transport": "JSONRPC"}]));
    assert_eq!(
        (&card["provider"]["url"], &card["capabilities"]["pushNotifications"]),
        (&json!("https://maker.example"), &json!(false))
    );
    assert!(
        !reply.text.contains("127.0.0.1") && !reply.text.contains("signatures"),
        "{}",
        reply.text
    );
    assert_eq!(reply.header("etag").unwrap().len(), 34, "the agent's own tag was kept");
    assert_eq!(upstream.last().header("reach-chain"), None);
}

#[tokio::test]
async fn a_card_is_found_at_any_prefix_and_opens_only_the_paths_that_it_names() {
    let upstream = Upstream::holding().await;
    let gateway = desk(&upstream, "/agents/desk", "").await;
    let send = |path: &str| gateway.post(&format!("desk{path}")).by("user").text_message("hello");
    assert_eq!(send("/rpc").send().await.code(), "NOT_ALLOWED");

    let asked = gateway.request("GET", CARD).by("user").start();
    for prefix in ["/agents/desk", "/agents"] {
        let held = upstream.next().await;
        assert_eq!(held.request.target, format!("{prefix}/.well-known/agent-card.json"));
        held.respond(http::StatusCode::NOT_FOUND.into_response());
    }
    let at = |path: &str, binding| interface(&format!("{}{path}", upstream.url), binding);
    let interfaces = [
        at("/agents/desk/rpc", "JSONRPC"),
        at("/agents/other", "HTTP+JSON"),
        at("/agents/desk/../other", "HTTP+JSON"),
    ];
    upstream.next().await.respond(json_reply(json!({"supportedInterfaces": interfaces})));
    let through = interface(&format!("{}/desk/rpc", gateway.url), "JSONRPC");
    assert_eq!(asked.await.unwrap().json["supportedInterfaces"], json!([through]));

    assert_eq!(send("/admin").send().await.code(), "NOT_ALLOWED");
    assert_eq!(upstream.count(), 3);
    let sent = send("/rpc").start();
    upstream.next().await.answer(done());
    assert_eq!((sent.await.unwrap().code(), &*upstream.last().target), ("ok", "/agents/desk/rpc"));
}

#[tokio::test]
async fn a_card_under_another_name_and_the_extended_card_are_rewritten_too() {
    let upstream = Upstream::holding().await;
    let gateway = desk(&upstream, "", "").await;
    let card = json!({"supportedInterfaces": [interface("https://desk.example/", "JSONRPC")]});
    let expected = json!([interface(&format!("{}/desk", gateway.url), "JSONRPC")]);
    assert_eq!(
        rewritten(&gateway, &upstream, card.clone()).await.json["supportedInterfaces"],
        expected
    );

    let asked = gateway.post("desk").by("user").rpc("GetExtendedAgentCard", json!({})).start();
    upstream.next().await.answer(card.clone());
    assert_eq!(asked.await.unwrap().json["result"]["supportedInterfaces"], expected);
    let asked = gateway.request("GET", "desk/extendedAgentCard").by("user").start();
    upstream.next().await.respond(json_reply(card));
    assert_eq!(asked.await.unwrap().json["supportedInterfaces"], expected);
}
