//! The gateway trades a user's token for one that a single server accepts.

use std::collections::HashMap;

use axum::response::IntoResponse;
use serde_json::json;

use super::{Server, call_code, open_session};
use crate::support::{Call, Gateway, Project, Received, Signer, Upstream, json_reply};

fn form_of(request: &Received) -> HashMap<String, String> {
    url::form_urlencoded::parse(&request.body).into_owned().collect()
}

/// Issues tokens that say whom and what they are for, except for the scope `admin`.
async fn authorization_server() -> Upstream {
    Upstream::answering(|request| async move {
let form = form_of(&request);
let (user, scope) = (&form["subject_token"], form.get("scope").map_or("", String::as_str));
if scope == "admin" {
return (http::StatusCode::BAD_REQUEST, json_reply(json!({"error": "invalid_scope", "error_description": user}))).into_response();
}
let token = format!("issued.{}.{scope}.{}", form["audience"], &user[user.len() - 8..]);
let scope = if scope == "wide" { "wide admin" } else { scope };
json_reply(json!({"access_token": token, "token_type": "Bearer", "expires_in": 600, "scope": scope}))
}).await
}

async fn gateway(signer: &Signer, issuer: &Upstream, server: &Server) -> Gateway {
    let project = Project::new(&format!("agents:
  app: {{auth: {{jwt: {{issuer: issuer, jwks: keys.json, audience: shop}}}}, starts_tasks: true}}
  job: {{auth: {{token: job-token}}, starts_tasks: true}}
  crm:
    url: {}
    protocol: mcp
    token_exchange: {{url: '{}', client_id: gate, client_secret: the-clients-secret, audience: crm}}
    capabilities: {{read: {{scopes: read}}, write: {{scopes: write}}, wipe: {{scopes: admin}}, wide: {{scopes: wide}}}}
grants: {{from: [app, job], allow: crm/*}}", server.upstream.url, issuer.url));
    project.write("keys.json", &signer.key_set().to_string());
    project.serve().await
}

async fn session_with(gateway: &Gateway, token: &str) -> Call {
    open_session(gateway.post(".reach/mcp").header("authorization", &format!("Bearer {token}")))
        .await
}

#[tokio::test]
async fn each_user_and_scope_gets_its_own_token_which_is_cached_and_never_shown() {
    let (signer, issuer, server) =
        (Signer::new("one"), authorization_server().await, Server::start(&["read"]).await);
    let gateway = gateway(&signer, &issuer, &server).await;
    let (mut shown, users) =
        (String::new(), ["alice", "bob"].map(|name| signer.sign(json!({"sub": name}))));
    for user in &users {
        let session = session_with(&gateway, user).await;
        for tool in ["read", "write", "read"] {
            shown += &session.clone().tool(&format!("crm__{tool}"), json!({})).send().await.text;
            let expected = format!("Bearer issued.crm.{tool}.{}", &user[user.len() - 8..]);
            assert_eq!(server.upstream.last().header("authorization"), Some(&*expected), "{shown}");
        }
    }
    assert_eq!(issuer.received().iter().filter(|it| form_of(it).contains_key("scope")).count(), 4);

    let (forwarded, log) = (format!("{:?}", server.upstream.received()), gateway.stderr());
    shown += &(log + &gateway.stop().await.all_files(".reachgate"));
    assert!(!shown.contains("issued.crm") && !shown.contains("the-clients-secret"), "{shown}");
    assert!(users.iter().all(|user| !shown.contains(user) && !forwarded.contains(user)));
}

#[tokio::test]
async fn a_call_without_an_exchanged_token_is_refused() {
    let (signer, issuer, server) =
        (Signer::new("one"), authorization_server().await, Server::start(&["read"]).await);
    let gateway = gateway(&signer, &issuer, &server).await;
    let user = signer.sign(json!({}));
    let alice = session_with(&gateway, &user).await;
    let denied = alice.clone().tool("crm__wipe", json!({})).send().await;
    assert!(
        denied.message().contains("invalid_scope") && !denied.text.contains(&user),
        "{denied:?}"
    );
    assert!(
        alice.clone().tool("crm__wide", json!({})).send().await.message().contains("more scopes")
    );
    assert_eq!(call_code(&gateway.post("crm").by("job"), "read").await, "NOT_ALLOWED");
    assert!(server.calls().is_empty());
}
