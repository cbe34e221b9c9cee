//! JWTs, end users, anonymous callers, and the address that a caller used.

use std::sync::{Arc, Mutex};

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use jsonwebtoken::{Algorithm, EncodingKey, Header};
use serde_json::{Value, json};

use crate::support::{Call, Gateway, Project, ReservedPort, Signer, Upstream, claims, json_reply};

fn bearing(call: Call, token: &str) -> Call {
    call.header("authorization", &format!("Bearer {token}"))
}

fn desk(jwks: &str, desk: &Upstream, orders: &Upstream) -> Project {
    Project::new(&format!(
        "agents:
  app:
    auth: {{jwt: &jwt {{issuer: issuer, audience: shop, jwks: '{jwks}', claims: {{roles: {{items: string}}}}}}}}
    starts_tasks: true
  backend: {{auth: {{token: [backend-token, next-token]}}, subject_jwt: *jwt, starts_tasks: true}}
  cron: {{auth: {{token: cron-token}}, starts_tasks: true}}
  desk: {{auth: {{token: desk-token}}, url: '{}', protocol: a2a}}
  orders:
    url: {}
    protocol: jsonrpc
    headers: {{X-User: '{{{{subject}}}}'}}
    pass_headers: X-User
    capabilities: {{view: {{effect: read, params: {{owner: string}}}}, count: {{effect: read}}}}
grants:
  - {{from: [app, backend, cron], allow: [desk/message, orders/count], onward: orders/view}}
  - from: desk
    allow: orders/view
    when: context.args.owner == context.subject && context.claims.roles.contains(\"buyer\")",
        desk.url, orders.url
    ))
}

#[tokio::test]
async fn only_a_current_jwt_signed_by_the_issuer_for_this_audience_is_accepted() {
    let (signer, upstream) = (Signer::new("one"), Upstream::always_ok().await);
    let project = desk("keys.json", &upstream, &upstream);
    project.write("keys.json", &signer.key_set().to_string());
    let gateway = project.serve().await;
    let count = |token: &str| {
        bearing(gateway.post("orders"), token).rpc("count", json!({"note": token})).send()
    };

    let now = jsonwebtoken::get_current_timestamp();
    let encoded = |value: Value| URL_SAFE_NO_PAD.encode(value.to_string());
    let shared = Header { kid: Some("shared".to_owned()), ..Header::new(Algorithm::HS256) };
    let cases = [
        (signer.sign(json!({"exp": now - 60})), "expired"),
        (signer.sign(json!({"exp": null})), "no `exp`"),
        (signer.sign(json!({"nbf": now + 600})), "not valid yet"),
        (signer.sign(json!({"iss": "other"})), "no agent"),
        (signer.sign(json!({"aud": "other"})), "no agent"),
        (signer.sign(json!({"aud": null})), "no agent"),
        (signer.sign(json!({"sub": null})), "`sub`"),
        (signer.sign(json!({"cnf": {}})), "bound to a key"),
        (signer.sign(json!({"roles": "buyer"})), "`roles`"),
        (Signer::new("one").sign(json!({})), "not signed by"),
        (
            jsonwebtoken::encode(
                &shared,
                &claims(json!({})),
                &EncodingKey::from_secret(b"public knowledge").unwrap(),
            )
            .unwrap(),
            "not signed by",
        ),
        (
            format!("{}.{}.", encoded(json!({"alg": "none"})), encoded(claims(json!({})))),
            "UNAUTHENTICATED",
        ),
    ];
    for (token, cause) in cases {
        let reply = count(&token).await;
        assert!(reply.status == 401 && reply.text.contains(cause), "{cause}: {}", reply.text);
    }
    assert_eq!(upstream.count(), 0);
    let good = signer.sign(json!({}));
    assert_eq!(count(&good).await.code(), "ok");
    assert_eq!(gateway.last_record().await["subject"], "alice");
    assert!(!gateway.project.all_files(".reachgate").contains(&good));

    gateway.project.write("keys.json", r#"{"keys": [{"kty": "rsa"}]}"#);
    gateway.wait_for_log("no key in this set", 1).await;
    gateway.project.write("keys.json", r#"{"keys": []}"#);
    gateway.wait_for_log("INFO reloaded", 1).await;
    assert_eq!((count(&good).await.status, upstream.count()), (401, 1));
}

#[tokio::test]
async fn keys_rotate_at_a_url_and_nothing_passes_while_there_are_none() {
    let (old, new, upstream) =
        (Signer::new("old"), Signer::new("new"), Upstream::always_ok().await);
    let published = Arc::new(Mutex::new(old.key_set()));
    let current = Arc::clone(&published);
    let issuer = Upstream::answering(move |_| {
        std::future::ready(json_reply(current.lock().unwrap().clone()))
    })
    .await;
    let count = |gateway: &Gateway, signer: &Signer| {
        bearing(gateway.post("orders"), &signer.sign(json!({}))).rpc("count", json!({})).send()
    };

    let nobody = ReservedPort::new();
    let cut_off =
        desk(&format!("http://{}/keys", nobody.address()), &upstream, &upstream).serve().await;
    assert_eq!((count(&cut_off, &old).await.code(), upstream.count()), ("UNAVAILABLE", 0));

    let gateway = desk(&issuer.url, &upstream, &upstream).serve().await;
    for _ in 0..3 {
        assert_eq!(count(&gateway, &old).await.code(), "ok");
    }
    assert_eq!(issuer.count(), 1);
    *published.lock().unwrap() = new.key_set();
    assert_eq!(count(&gateway, &new).await.code(), "ok");
    assert_eq!((count(&gateway, &old).await.code(), upstream.count()), ("UNAUTHENTICATED", 4));
}

#[tokio::test]
async fn the_user_is_fixed_where_the_chain_starts() {
    let (signer, at_desk, orders) =
        (Signer::new("one"), Upstream::holding().await, Upstream::always_ok().await);
    let project = desk("keys.json", &at_desk, &orders);
    project.write("keys.json", &signer.key_set().to_string());
    let gateway = project.serve().await;
    let (alice, bob) = (signer.sign(json!({})), signer.sign(json!({"sub": "bob\r\nX-Admin: 1"})));
    let ask = || gateway.post("desk").text_message("my orders");
    for refused in [
        ask().by("cron").header("reach-subject", &alice),
        ask().by("backend").header("reach-subject", "alice"),
    ] {
        assert_eq!(refused.send().await.code(), "UNAUTHENTICATED");
    }
    assert_eq!(
        gateway
            .post("orders")
            .by("cron")
            .header("x-user", "alice")
            .rpc("count", json!({}))
            .send()
            .await
            .code(),
        "NOT_ALLOWED"
    );
    assert_eq!((at_desk.count(), orders.count()), (0, 0));

    let chains = [
        (bearing(ask(), &alice), "ok"),
        (ask().by("next").header("reach-subject", &alice), "ok"),
        (bearing(ask(), &bob), "NOT_ALLOWED"),
        (bearing(ask(), &signer.sign(json!({"roles": null}))), "NOT_ALLOWED"),
        (ask().by("backend"), "NOT_ALLOWED"),
    ];
    for (origin, code) in chains {
        origin.start();
        let held = at_desk.next().await;
        let view = gateway
            .post("orders")
            .by("desk")
            .chain(held.request.token())
            .rpc("view", json!({"owner": "alice"}));
        assert_eq!(
            view.header("reach-subject", &alice).header("x-user", "root").send().await.code(),
            code
        );
    }
    bearing(gateway.post("orders"), &bob).rpc("count", json!({})).send().await;
    let told: Vec<Vec<_>> = orders
        .received()
        .iter()
        .map(|r| r.headers.get_all("x-user").iter().cloned().collect())
        .collect();
    assert_eq!(told, [["alice"], ["alice"], ["bob%0D%0AX-Admin:%201"]]);

    // One origin, two users: a conversation is one user's.
    let in_context = |token| {
        bearing(gateway.post("desk"), token).message("SendMessage", json!({"contextId": "c"}))
    };
    in_context(&alice).start();
    at_desk.next().await;
    assert_eq!((in_context(&bob).send().await.code(), at_desk.count()), ("NOT_ALLOWED", 6));
}

#[tokio::test]
async fn anonymous_is_for_no_credential_and_never_for_a_wrong_one_or_a_web_page() {
    let upstream = Upstream::always_ok().await;
    let gateway = Gateway::start(&format!(
        "allowed_hosts: gate.internal
allowed_origins: https://console.example
agents:
  public: {{auth: anonymous, starts_tasks: true}}
  tools: {{url: '{}', protocol: mcp, capabilities: {{look: {{}}}}}}
grants: {{from: public, allow: tools/look}}",
        upstream.url
    ))
    .await;
    let look = || gateway.post("tools").tool("look", json!({}));
    assert_eq!(look().by("mistyped").send().await.status, 401);
    assert_eq!(look().header("authorization", "").send().await.status, 401);
    for (name, value) in [
        ("host", "rebound.example"),
        ("host", "localhost.rebound.example"),
        ("origin", "https://page.example"),
        ("origin", "null"),
    ] {
        assert_eq!(look().header(name, value).send().await.status, 403, "{value}");
    }
    assert_eq!(upstream.count(), 0);
    for (name, value) in
        [("host", "Gate.Internal:8400"), ("host", "[::1]:1"), ("origin", "https://console.example")]
    {
        assert_eq!(look().header(name, value).send().await.code(), "ok", "{value}");
    }
    let received = upstream.last();
    assert_eq!(
        (received.header("host"), received.header("origin")),
        (upstream.url.strip_prefix("http://"), None)
    );
}

#[tokio::test]
async fn a_claim_that_was_not_looked_for_is_not_taken_to_be_absent() {
    let (signer, at_desk, orders) =
        (Signer::new("one"), Upstream::holding().await, Upstream::always_ok().await);
    let project = desk("keys.json", &at_desk, &orders);
    project.write("keys.json", &signer.key_set().to_string());
    let gateway = project.serve().await;
    bearing(gateway.post("desk"), &signer.sign(json!({"banned": "yes"})))
        .text_message("my orders")
        .start();
    let held = at_desk.next().await;
    let stricter =
        gateway.project.read("reachgate.yaml").replace("claims: {", "claims: {banned: string, ");
    gateway.project.write(
        "reachgate.yaml",
        &stricter.replace("when: ", "when: (!(context.claims has banned)) && "),
    );
    gateway.wait_for_log("INFO reloaded", 1).await;
    let view = gateway
        .post("orders")
        .by("desk")
        .chain(held.request.token())
        .rpc("view", json!({"owner": "alice"}));
    assert_eq!((view.send().await.code(), orders.count()), ("NOT_ALLOWED", 0));
}
