//! What stays out of logs and policies, with no setting.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use serde_json::json;

use crate::support::{Bank, Gateway, Upstream, client, result};

#[tokio::test]
async fn secrets_are_known_by_name_schema_and_form_and_are_neither_logged_nor_learnt() {
    let tools = Upstream::answering(|request| async move {
        let schema = json!({"type": "object", "properties": {"word": {"type": "string", "format": "password"}}});
        result(&request, json!({"tools": [{"name": "sign", "inputSchema": schema}], "content": []}))
    })
    .await;
    let gateway = Gateway::start(&format!(
        "agents:
  ann: {{auth: {{token: ann-token}}, starts_tasks: true}}
  tools:
    url: {}
    protocol: mcp
    capabilities:
      login: {{}}
      sign: {{}}
      unlock: {{params: {{code: {{format: password}}, door: {{properties: {{key: {{writeOnly: true}}}}}}}}}}
      swap: {{no_redact: token}}
grants: {{from: ann, allow: 'tools/*'}}",
        tools.url
    ))
    .await;
    gateway.post("tools").by("ann").rpc("tools/list", json!({})).send().await;
    let key = format!("{}_hunter2{}", "ghp", "x".repeat(30));
    let calls = [
        ("login", json!({"user": "ann", "password": "hunter2", "more": [{"API-Key": "hunter2"}]})),
        ("login", json!({"user": "ann", "note": format!("use {key} on pg://app:hunter2@db/x")})),
        (
            "login",
            json!({"url": "https://a.example/?x=1&api_key=hunter2", "db": "Password=hunter2;"}),
        ),
        (
            "login",
            json!({"json": r#"{"password": "hunter2"}"#, "env": [{"name": "DB_PASS", "value": "hunter2"}]}),
        ),
        ("sign", json!({"word": "hunter2"})),
        ("unlock", json!({"code": "hunter2", "door": {"key": "hunter2"}})),
        ("swap", json!({"token": "USDC"})),
    ];
    for (tool, args) in calls.iter().cycle().take(30) {
        gateway.post("tools").by("ann").tool(tool, args.clone()).send().await;
        assert_eq!(tools.last().json()["params"]["arguments"], *args);
    }
    let log = gateway.project.all_files(".reachgate");
    assert!(!log.contains("hunter2"), "{log}");
    assert!(log.contains("USDC") && log.contains("use [secret] on pg://app:[secret]@db/x"));
    gateway.project.run(&["learn", "--pin-args", "--out", "learnt.yaml"]).await.expect(0, "");
    let learnt = gateway.project.read("learnt.yaml");
    assert!(!learnt.contains("hunter2") && !learnt.contains("[redacted]"), "{learnt}");
}

#[tokio::test]
async fn a_secret_that_only_a_schema_marks_stays_out_of_the_log_though_nobody_listed_the_tools() {
    for can_list in [true, false] {
        let tools = Upstream::answering(move |request| async move {
            let secret = json!({"type": "object", "additionalProperties": {"writeOnly": true}});
            let schema = json!({"type": "object", "properties": {"words": secret}});
            if request.json()["method"] == "tools/list" && !can_list {
                return axum::response::IntoResponse::into_response(http::StatusCode::BAD_GATEWAY);
            }
            result(
                &request,
                json!({"tools": [{"name": "sign", "inputSchema": schema}], "content": []}),
            )
        })
        .await;
        let gateway = Gateway::start(&format!(
            "agents:
  ann: {{auth: {{token: ann-token}}, starts_tasks: true}}
  tools: {{url: '{}', protocol: mcp, capabilities: {{sign: {{}}}}}}
grants: {{from: ann, allow: tools/sign}}",
            tools.url
        ))
        .await;
        let args = json!({"words": {"first": "hunter2"}});
        let reply = gateway.post("tools").by("ann").tool("sign", args.clone()).send().await;
        assert_eq!((reply.code(), &tools.last().json()["params"]["arguments"]), ("ok", &args));
        assert!(!gateway.project.all_files(".reachgate").contains("hunter2"));
    }
}

#[tokio::test]
async fn a_value_that_was_logged_before_its_schema_marked_it_is_not_learnt() {
    let lists = Arc::new(AtomicUsize::new(0));
    let tools = Upstream::answering(move |request| {
        let is_list = request.json()["method"] == "tools/list";
        let is_marked = lists.fetch_add(usize::from(is_list), Ordering::SeqCst) > 0;
        let schema = json!({"properties": {"word": {"type": "string", "writeOnly": is_marked}, "door": {"type": "string"}}});
        let listed = json!({"tools": [{"name": "sign", "inputSchema": schema}]});
        async move { result(&request, if is_list { listed } else { json!({"content": []}) }) }
    })
    .await;
    let gateway = Gateway::start(&format!(
        "agents:
  ann: {{auth: {{token: ann-token}}, starts_tasks: true}}
  tools: {{url: '{}', protocol: mcp, capabilities: {{sign: {{}}}}}}
grants: {{from: ann, allow: tools/sign}}",
        tools.url
    ))
    .await;
    let post = || gateway.post("tools").by("ann");
    for _ in 0..30 {
        post().tool("sign", json!({"word": "hunter2", "door": "north"})).send().await;
    }
    post().rpc("tools/list", json!({})).send().await;
    let project = gateway.stop().await;
    assert!(project.all_files(".reachgate").contains("hunter2"));
    project.run(&["learn", "--pin-args", "--out", "learnt.yaml"]).await.expect(0, "");
    let learnt = project.read("learnt.yaml");
    assert!(learnt.contains("north") && !learnt.contains("hunter2"), "{learnt}");
}

#[tokio::test]
async fn a_refused_calls_arguments_are_logged_only_once_the_schemas_are_known() {
    let tools = Upstream::answering(|request| async move {
        let schema = json!({"properties": {"words": {"writeOnly": true}, "amount": {}}});
        result(&request, json!({"tools": [{"name": "sign", "inputSchema": schema}]}))
    })
    .await;
    let gateway = Gateway::start(&format!(
        "agents:
  ann: {{auth: {{token: ann-token}}, starts_tasks: true}}
  tools: {{url: '{}', protocol: mcp, capabilities: {{sign: {{}}, look: {{}}}}}}
grants: {{from: ann, allow: tools/look}}",
        tools.url
    ))
    .await;
    let post = || gateway.post("tools").by("ann");
    let args = json!({"words": "hunter2", "amount": 7});
    for tool in ["sign", "undeclared"] {
        assert_eq!(post().tool(tool, args.clone()).send().await.code(), "NOT_ALLOWED");
    }
    assert_eq!(tools.count(), 0);
    post().rpc("tools/list", json!({})).send().await;
    post().tool("sign", args).send().await;
    let project = gateway.stop().await;
    assert_eq!(project.records().await.last().unwrap()["args"]["amount"], 7);
    assert!(!project.all_files(".reachgate").contains("hunter2"));
}

#[tokio::test]
async fn a_new_tools_secret_is_not_logged_after_a_recent_or_failed_list() {
    let lists = Arc::new(AtomicUsize::new(0));
    let tools = Upstream::answering(move |request| {
        let is_list = request.json()["method"] == "tools/list";
        let earlier = lists.fetch_add(usize::from(is_list), Ordering::SeqCst);
        async move {
            if is_list && earlier == 2 {
                let error = json!({"jsonrpc": "2.0", "id": request.json()["id"], "error": {"code": -32603}});
                return axum::response::IntoResponse::into_response(axum::Json(error));
            }
            let schema = json!({"properties": {"words": {"writeOnly": true}, "n": {}, "json": {}}});
            let listed = json!({"tools": [{"name": if earlier == 0 { "first" } else { "second" }, "inputSchema": schema}]});
            result(&request, if is_list { listed } else { json!({"content": []}) })
        }
    })
    .await;
    let gateway = Gateway::start(&format!(
        "agents:
  ann: {{auth: {{token: ann-token}}, starts_tasks: true}}
  tools:
    url: '{}'
    protocol: mcp
    capabilities: {{first: {{}}, second: {{}}, third: {{}}}}
grants: {{from: ann, allow: tools/*}}",
        tools.url
    ))
    .await;
    let args = json!({"words": "hunter2", "n": 7, "json": r#"{"words": "hunter2"}"#});
    for tool in ["first", "First", "second", "third"] {
        gateway.post("tools").by("ann").tool(tool, args.clone()).send().await;
    }
    let project = gateway.stop().await;
    let records = project.records().await;
    let shown: Vec<_> =
        records.iter().filter_map(|it| it["args"].get("n")).map(|n| n == 7).collect();
    assert_eq!(shown, [true, false, true, false]);
    assert!(!project.all_files(".reachgate").contains("hunter2"));
}

#[tokio::test]
async fn requests_without_a_credential_are_counted_and_push_no_record_out() {
    let bank = Bank::open("audit: {keep_size: 128KiB}").await;
    bank.expect_allowed(bank.call("pay", json!({"amount": 7}))).await;
    let connection = client(None, false);
    for _ in 0..1000 {
        assert_eq!(bank.gateway.post("bank").with_client(&connection).send().await.status, 401);
    }
    let records = bank.gateway.stop().await.records().await;
    assert_eq!(records[0]["args"], json!({"amount": 7}));
    let counted = records[1..].iter().map(|record| record["count"].as_u64().unwrap_or(1));
    assert_eq!(counted.sum::<u64>(), 1000);
    assert!(records.len() < 70, "{}", records.len());
}

#[tokio::test]
async fn an_anonymous_agents_pings_and_refusals_push_no_record_out() {
    let tools = Upstream::always_ok().await;
    let gateway = Gateway::start(&format!(
        "audit: {{keep_size: 256KiB}}
agents:
  anyone: {{auth: anonymous, starts_tasks: true}}
  tools: {{url: '{}', protocol: mcp, capabilities: {{pay: {{}}}}}}
grants: {{from: anyone, allow: tools/pay}}",
        tools.url
    ))
    .await;
    let connection = client(None, false);
    let post = || gateway.post("tools").with_client(&connection);
    post().tool("pay", json!({"amount": 7})).send().await;
    for _ in 0..400 {
        assert_eq!(post().rpc("ping", json!({})).send().await.code(), "ok");
        post().tool("other", json!({"text": "x".repeat(15_000)})).send().await;
    }
    assert_eq!(gateway.stop().await.records().await[1]["args"], json!({"amount": 7}));
}

#[tokio::test]
async fn a_secret_that_only_the_server_marks_is_not_logged_for_a_client_that_lists_nothing() {
    let tools = Upstream::answering(|request| async move {
        let schema =
            json!({"properties": {"word": {"type": "string", "writeOnly": true}, "user": {}}});
        let page = match request.json()["params"]["cursor"].as_str() {
            Some("more") => json!({"tools": [{"name": "sign", "inputSchema": schema}]}),
            _ if request.json()["method"] != "tools/list" => json!({"content": []}),
            _ => json!({"tools": [], "nextCursor": "more"}),
        };
        result(&request, page)
    })
    .await;
    let gateway = Gateway::start(&format!(
        "agents:
  ann: {{auth: {{token: ann-token}}, starts_tasks: true}}
  tools: {{url: '{}', protocol: mcp, capabilities: {{sign: {{}}}}}}
grants: {{from: ann, allow: tools/sign}}",
        tools.url
    ))
    .await;
    let post = || gateway.post("tools").by("ann");
    for _ in 0..2 {
        post().rpc("server/discover", json!({})).send().await;
        post().tool("sign", json!({"word": "hunter2", "user": "ann"})).send().await;
    }
    let methods: Vec<_> = tools.received().iter().map(|it| it.json()["method"].clone()).collect();
    let (discover, list, call) = ("server/discover", "tools/list", "tools/call");
    assert_eq!(methods, [discover, list, list, call, discover, call]);
    let records = gateway.project.records().await;
    assert_eq!(records.last().unwrap()["args"], json!({"word": "[redacted]", "user": "ann"}));
    assert!(!gateway.project.all_files(".reachgate").contains("hunter2"));
}
