//! Several servers behind one endpoint.

use serde_json::json;

use super::{Server, call_code, session_of, tool_names};
use crate::support::{Gateway, Project, ReservedPort, Upstream};

const ORIGINS: &str = "agents:
  ann: {auth: {token: ann-token}, starts_tasks: true}
  bob: {auth: {token: bob-token}, starts_tasks: true}";

async fn two_servers() -> (Server, Server, Gateway) {
    let (files, mail) = (Server::start(&["read", "wipe"]).await, Server::start(&["send"]).await);
    let gateway = Gateway::start(&format!("{ORIGINS}
  files: {{url: '{}', protocol: mcp, capabilities: {{read: {{effect: read}}, wipe: {{}}}}}}
  mail: {{url: '{}', protocol: mcp, capabilities: {{send: {{}}}}}}
grants: [{{from: ann, allow: [files/read, mail/send]}}, {{from: bob, allow: files/wipe}}]
rules: [{{name: no-leak, kind: not_after, calls: mail/send, after: files/read, within: 1d, by: [task]}}]", files.upstream.url, mail.upstream.url)).await;
    (files, mail, gateway)
}

#[tokio::test]
async fn each_caller_gets_its_own_tools_of_every_server() {
    let (files, mail, gateway) = two_servers().await;
    let bob = session_of(&gateway, "bob").await;
    assert_eq!(tool_names(&bob).await, ["files__wipe"]);
    assert_eq!(call_code(&bob, "mail__send").await, "NOT_ALLOWED");
    assert_eq!(mail.upstream.count(), 0);

    let ann = session_of(&gateway, "ann").await;
    assert_eq!(tool_names(&ann).await, ["files__read", "mail__send"]);
    for tool in ["files__wipe", "files__other", "wipe", "nobody__read"] {
        assert_eq!(call_code(&ann, tool).await, "NOT_ALLOWED", "{tool}");
    }
    assert_eq!(call_code(&ann.clone().by("bob"), "files__wipe").await, "BAD_REQUEST");
    assert!(files.calls().is_empty());

    let reply = ann.tool("files__read", json!({"path": "a"})).send().await;
    assert_eq!((reply.code(), &reply.json["id"]), ("ok", &json!(7)));
    assert_eq!(files.calls()[0].json()["params"]["name"], "read");
    let record = gateway.last_record().await;
    assert_eq!((&record["capability"], &record["caller"]), (&json!("files/read"), &json!("ann")));
}

#[tokio::test]
async fn a_rule_spans_the_servers_of_a_session_and_outlasts_a_restart() {
    let (_files, mail, gateway) = two_servers().await;
    let hello = json!({"protocolVersion": "2025-06-18", "capabilities": {}});
    let opened = gateway.post(".reach/mcp").by("ann").rpc("initialize", hello).send().await;
    let first = |gateway: &Gateway| {
        gateway
            .post(".reach/mcp")
            .by("ann")
            .header("mcp-session-id", opened.header("mcp-session-id").unwrap())
    };
    assert_eq!(call_code(&first(&gateway), "files__read").await, "ok");
    assert_eq!(call_code(&first(&gateway), "mail__send").await, "BUSINESS_CONFLICT");

    let gateway = gateway.stop().await.serve().await;
    assert_eq!(call_code(&first(&gateway), "mail__send").await, "BUSINESS_CONFLICT");
    assert!(mail.calls().is_empty());
    assert_eq!(call_code(&session_of(&gateway, "ann").await, "mail__send").await, "ok");
}

#[tokio::test]
async fn a_stateless_client_uses_servers_that_need_a_session() {
    let (files, mail, gateway) = two_servers().await;
    let call = |tool: &str| {
        let meta = json!({"io.modelcontextprotocol/protocolVersion": "2026-07-28", "io.modelcontextprotocol/clientCapabilities": {}});
        let call = gateway
            .post(".reach/mcp")
            .by("ann")
            .rpc("tools/call", json!({"name": tool, "_meta": meta}));
        call.header("mcp-protocol-version", "2026-07-28")
            .header("mcp-method", "tools/call")
            .header("mcp-name", tool)
    };
    assert_eq!(call("files__read").header("mcp-name", "mail__send").send().await.status, 400);
    assert!(files.calls().is_empty());
    let reply = call("files__read").send().await;
    assert_eq!(
        (&reply.json["id"], &reply.json["result"]["resultType"]),
        (&json!(7), &json!("complete")),
        "{reply:?}"
    );
    assert_eq!(files.calls()[0].header("mcp-protocol-version"), Some("2025-11-25"));
    assert_eq!(call("mail__send").send().await.code(), "BUSINESS_CONFLICT");
    assert!(mail.calls().is_empty());
}

#[tokio::test]
async fn a_server_that_is_down_or_hangs_takes_only_its_own_tools_away() {
    let (files, hung, closed) =
        (Server::start(&["read"]).await, Upstream::holding().await, ReservedPort::new());
    let gateway = Gateway::start(&format!(
        "limits: {{list_timeout: 3s}}
{ORIGINS}
  down: {{url: 'http://{}', protocol: mcp, capabilities: {{read: {{}}}}}}
  files: {{url: '{}', protocol: mcp, capabilities: {{read: {{}}}}}}
  hung: {{url: '{}', protocol: mcp, timeout: 10m, capabilities: {{read: {{}}}}}}
grants: {{from: ann, allow: [down/read, files/read, hung/read]}}",
        closed.address(),
        files.upstream.url,
        hung.url
    ))
    .await;
    let ann = session_of(&gateway, "ann").await;
    assert_eq!(call_code(&ann, "files__read").await, "ok");
    assert_eq!(call_code(&ann, "down__read").await, "NETWORK_ERROR");
    let refused = gateway.last_record().await;
    assert!(refused["method"] == "tools/call" && refused["task"].is_string(), "{refused}");
    let list = ann.rpc("tools/list", json!({})).send().await.json["result"].take();
    assert_eq!(list["tools"][0]["name"], "files__read");
    let unavailable = list["_meta"]["reachgate/unavailable"].as_array().unwrap();
    assert_eq!(unavailable.iter().map(|it| &it["agent"]).collect::<Vec<_>>(), ["down", "hung"]);
}

#[tokio::test]
async fn names_fit_model_apis_and_a_collision_stops_the_load() {
    let long = format!("查询.{}", "x".repeat(80));
    let files = Server::start(&[&long]).await;
    let gateway = Gateway::start(&format!(
        "{ORIGINS}
  files: {{url: '{}', protocol: mcp, capabilities: {{look: {{method: '{long}'}}}}}}
grants: {{from: ann, allow: files/look}}",
        files.upstream.url
    ))
    .await;
    let ann = session_of(&gateway, "ann").await;
    let name = tool_names(&ann).await.remove(0);
    assert!(
        name.len() <= 64
            && name.bytes().all(|it| it.is_ascii_alphanumeric() || b"_-".contains(&it)),
        "{name}"
    );
    assert_eq!(call_code(&ann, &name).await, "ok");
    assert_eq!(files.calls()[0].json()["params"]["name"], long);

    let project = Project::new(&format!(
        "{ORIGINS}
  a: {{url: 'http://127.0.0.1:9', protocol: mcp, capabilities: {{b__c: {{}}}}}}
  a__b: {{url: 'http://127.0.0.1:9', protocol: mcp, capabilities: {{c: {{}}}}}}"
    ));
    project.run(&["check"]).await.expect(2, "a__b__c");
}

#[tokio::test]
async fn a_reply_that_could_answer_another_request_becomes_an_error() {
    let (_files, _mail, gateway) = two_servers().await;
    let ann = session_of(&gateway, "ann").await;
    for (status, body) in [
        (200, r#"{"id":8,"result":{"content":[]}}"#),
        (200, r#"{"id":8,"id":7,"result":{"content":[]}}"#),
        (500, r#"{"id":8,"id":7,"error":{"code":1,"message":"no"}}"#),
    ] {
        let arguments = json!({"status": status, "body": body});
        let reply = ann.clone().tool("files__read", arguments).send().await;
        assert_eq!((reply.status, &reply.json["id"]), (200, &json!(7)), "{reply:?}");
        assert!(reply.json["error"].is_object() && !reply.text.contains(r#""id":8"#), "{reply:?}");
    }
}

#[tokio::test]
async fn a_clients_answer_is_accepted_without_a_reply() {
    let (files, _mail, gateway) = two_servers().await;
    let ann = session_of(&gateway, "ann").await;
    let ping = format!("data: {}\n\n", json!({"jsonrpc": "2.0", "id": 1, "method": "ping"}));
    ann.clone().tool("files__read", json!({"status": 200, "body": ping})).send().await;
    let reply =
        ann.json(json!({"jsonrpc": "2.0", "id": r#"["files",1]"#, "result": {}})).send().await;
    assert_eq!((reply.status, reply.text.as_str()), (202, ""));
    assert!(files.upstream.received().iter().any(|it| it.json()["result"].is_object()));
}

#[tokio::test]
async fn one_servers_http_error_fails_only_its_request() {
    let (_files, _mail, gateway) = two_servers().await;
    let ann = session_of(&gateway, "ann").await;
    for status in [400, 404, 429, 503] {
        let reply = ann.clone().tool("files__read", json!({"status": status})).send().await;
        assert_eq!((reply.status, &reply.json["id"]), (200, &json!(7)), "{reply:?}");
        assert!(reply.message().contains("`files`"), "{reply:?}");
    }
    assert_eq!(call_code(&ann, "files__read").await, "ok");
}
