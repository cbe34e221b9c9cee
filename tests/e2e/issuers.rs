//! JWTs as real issuers write them, and how an OAuth client finds the issuer.

use serde_json::{Value, json};

use crate::support::{Gateway, Project, Signer, Upstream};

async fn tools(signer: &Signer, upstream: &Upstream) -> Gateway {
    let jwt = "issuer: issuer, jwks: keys.json";
    let project = Project::new(&format!(
        "agents:
  admin: {{auth: {{jwt: {{{jwt}, audience: staff, match: {{roles: admin}}}}}}, starts_tasks: true}}
  app: {{auth: {{jwt: {{{jwt}, audience: shop, match: {{scope: 'tools:use'}}}}}}, starts_tasks: true}}
  cognito: {{auth: {{jwt: {{{jwt}, audience: client-1}}}}, starts_tasks: true}}
  tools: {{url: '{0}', protocol: mcp, capabilities: {{look: {{}}}}}}
  other: {{url: '{0}', protocol: jsonrpc, capabilities: {{look: {{}}}}}}
grants: [{{from: app, allow: tools/look}}, {{from: [admin, app, cognito], allow: other/look}}]",
        upstream.url
    ));
    project.write("keys.json", &signer.key_set().to_string());
    project.serve().await
}

#[tokio::test]
async fn an_access_token_is_known_by_its_roles_scopes_or_client_and_no_other_token_is_taken() {
    let (signer, upstream) = (Signer::new("one"), Upstream::always_ok().await);
    let gateway = tools(&signer, &upstream).await;
    let cases: [(&str, Value, Option<&str>); 19] = [
        ("JWT", json!({"aud": [], "client_id": "client-1"}), Some("cognito")),
        ("okta-internal-at+jwt", json!({"scope": ["a", "tools:use"]}), Some("app")),
        ("JWT", json!({"aud": "client-1", "tokenName": "id_token"}), None),
        ("JWT", json!({"aud": "staff", "roles": ["user", "admin"]}), Some("admin")),
        ("JWT", json!({"aud": "staff", "roles": "not admin"}), None),
        ("at+jwt", json!({"scope": "openid tools:use"}), Some("app")),
        ("JWT", json!({"scope": "tools:use", "nonce": "n"}), Some("app")),
        ("JWT", json!({"scope": "tools:user"}), None),
        (
            "JWT",
            json!({"aud": null, "client_id": "client-1", "token_use": "access"}),
            Some("cognito"),
        ),
        ("JWT", json!({"aud": null, "client_id": "client-2"}), None),
        ("JWT", json!({"aud": "another-api", "client_id": "client-1"}), None),
        ("JWT", json!({"aud": "client-1", "token_use": "id"}), None),
        ("JWT", json!({"aud": "client-1", "typ": "ID"}), None),
        ("JWT", json!({"aud": "client-1", "typ": "Refresh"}), None),
        ("JWT", json!({"aud": "client-1", "nonce": "n"}), None),
        ("JWT", json!({"aud": "client-1", "at_hash": "h"}), None),
        (
            "JWT",
            json!({"aud": "client-1", "events": {"http://schemas.openid.net/event/backchannel-logout": {}}}),
            None,
        ),
        ("application/logout+jwt", json!({"aud": "client-1"}), None),
        ("id_token+jwt", json!({"aud": "client-1"}), None),
    ];
    for (media_type, claims, caller) in cases {
        let (token, before) = (signer.sign_as(media_type, claims.clone()), upstream.count());
        let call = gateway.post("other").header("authorization", &format!("Bearer {token}"));
        let status = call.rpc("look", json!({})).send().await.status;
        assert_eq!(gateway.last_record().await["caller"].as_str(), caller, "{claims}");
        assert_eq!(
            (status, upstream.count() - before),
            if caller.is_some() { (200, 1) } else { (401, 0) }
        );
    }
}

#[tokio::test]
async fn a_client_without_a_token_is_led_to_the_issuer() {
    let (signer, upstream) = (Signer::new("one"), Upstream::always_ok().await);
    let gateway = tools(&signer, &upstream).await;
    let path = ".well-known/oauth-protected-resource";
    let refused = gateway.post("tools").rpc("initialize", json!({})).send().await;
    let challenge =
        format!(r#"Bearer realm="reachgate", resource_metadata="{}/{path}/tools""#, gateway.url);
    assert_eq!((refused.status, refused.header("www-authenticate")), (401, Some(&*challenge)));
    let expected = json!({
        "resource": format!("{}/tools", gateway.url), "authorization_servers": ["issuer"],
        "bearer_methods_supported": ["header"], "scopes_supported": ["tools:use"],
    });
    assert_eq!(gateway.request("GET", &format!("{path}/tools")).send().await.json, expected);
    assert_eq!(gateway.last_record().await["method"], "resource metadata");
    assert_eq!(gateway.request("GET", &format!("{path}/other")).send().await.status, 401);
    assert_eq!(upstream.count(), 0);
}

#[tokio::test]
async fn users_of_two_issuers_are_two_people_unless_the_file_says_otherwise() {
    let (signer, bank) = (Signer::new("one"), Upstream::always_ok().await);
    let file = |prefix: &str| {
        let project = Project::new(&format!(
            "agents:
  web: {{auth: {{jwt: {{issuer: ours, audience: shop, jwks: keys.json}}}}, starts_tasks: true}}
  partner: {{auth: {{jwt: {{issuer: theirs, audience: shop, jwks: keys.json{prefix}}}}}, starts_tasks: true}}
  bank:
    url: {}
    protocol: jsonrpc
    headers: {{X-User: '{{{{subject}}}}'}}
    capabilities: {{pay: {{}}}}
grants: {{from: [web, partner], allow: bank/pay}}
rules: {{name: once, kind: rate, calls: bank/pay, by: subject, limit: 1, per: 1h}}",
            bank.url
        ));
        project.write("keys.json", &signer.key_set().to_string());
        project
    };
    let pay = async |gateway: &Gateway, issuer: &str, user: &str| {
        let token = format!("Bearer {}", signer.sign(json!({"iss": issuer, "sub": user})));
        let call = gateway.post("bank").header("authorization", &token).rpc("pay", json!({}));
        call.send().await.code().to_owned()
    };
    for command in ["serve", "check"] {
        file("").run(&[command]).await.expect(2, "subject_prefix");
    }

    let gateway = file(", subject_prefix: 'partner:'").serve().await;
    gateway.project.run(&["check"]).await.expect(0, "is valid");
    assert_eq!(pay(&gateway, "ours", "partner:1001").await, "UNAUTHENTICATED");
    assert_eq!(
        [pay(&gateway, "ours", "1001").await, pay(&gateway, "theirs", "1001").await],
        ["ok"; 2]
    );
    let users: Vec<_> = bank.received().iter().map(|it| it.headers["x-user"].clone()).collect();
    assert_eq!(users, ["1001", "partner:1001"]);

    let gateway = file(", subject_prefix: ''").serve().await;
    assert_eq!(pay(&gateway, "ours", "1001").await, "ok");
    assert_eq!(pay(&gateway, "theirs", "1001").await, "RATE_LIMITED");
}
