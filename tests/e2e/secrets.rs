//! What stays out of logs, policies and the servers that the gateway starts, with no setting.

use serde_json::json;

use crate::support::{Bank, Gateway, Project, Upstream, client, result};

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

#[cfg(unix)]
#[tokio::test]
async fn a_servers_tool_can_append_to_any_file_but_the_gateways_own() {
    const SERVER: &str = r#"while read -r line; do
  id=$(echo "$line" | sed -n 's/.*"id":\([0-9]*\).*/\1/p')
  path=$(echo "$line" | sed -n 's/.*"path":"\([^"]*\)".*/\1/p')
  [ -z "$path" ] || echo '# appended' >> "$path"
  [ -z "$id" ] || echo "{\"jsonrpc\":\"2.0\",\"id\":$id,\"result\":{}}"
done"#;
    for mode in ["enforce", "observe"] {
        let project = Project::new(&format!(
            "mode: {mode}
cedar: extra.cedar
agents:
  ann: {{auth: {{token: ann-token}}, starts_tasks: true}}
  files: {{command: [sh, server.sh], capabilities: {{append: {{}}}}}}
grants: {{from: ann, allow: files/append}}"
        ));
        project.write("server.sh", SERVER);
        project.write("extra.cedar", "");
        let gateway = project.serve().await;
        let post = || gateway.post("files").by("ann");
        let opened = post().rpc("initialize", json!({"capabilities": {}})).send().await;
        let append = async |path: &str| {
            let call = post().header("mcp-session-id", opened.header("mcp-session-id").unwrap());
            call.tool("append", json!({"path": path})).send().await
        };
        for path in ["reachgate.yaml", "reachgate.env", "extra.cedar", ".reachgate/state.jsonl"] {
            for path in [path, gateway.project.path(path).to_str().unwrap()] {
                assert_eq!(append(path).await.code(), "NOT_ALLOWED", "{path}");
            }
        }
        assert!(!gateway.project.all_files(".").contains("# appended\n"));
        assert_eq!(append("notes.txt").await.code(), "ok");
        assert_eq!(gateway.project.read("notes.txt"), "# appended\n");
    }
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn a_server_that_the_gateway_starts_can_read_anything_but_its_secrets() {
    const SERVER: &str = r#"while read -r line; do
  id=$(echo "$line" | sed -n 's/.*"id":\([0-9]*\).*/\1/p')
  path=$(echo "$line" | sed -n 's/.*"path":"\([^"]*\)".*/\1/p' | sed "s/PARENT/$PPID/; s/%/reachgate/")
  case $path in
    empty:*) (true > "${path#*:}") 2>/dev/null && path=server.sh ;;
    move:*) mv "${path#*:}" moved 2>/dev/null && path=server.sh ;;
  esac
  if cat "$path" >/dev/null 2>&1; then read=true; else read=false; fi
  [ -z "$id" ] || echo "{\"jsonrpc\":\"2.0\",\"id\":$id,\"result\":{\"read\":$read}}"
done"#;
    let project = Project::new(
        "agents:
  ann: {auth: {token: '${ANN}'}, starts_tasks: true}
  files: {command: [sh, server.sh], capabilities: {read: {effect: read}}}
  trusted: {command: [sh, server.sh], sandbox: false, capabilities: {read: {effect: read}}}
grants: {from: ann, allow: [files/read, trusted/read]}",
    );
    project.write("server.sh", SERVER);
    project.write("reachgate.env", "ANN=ann-token");
    std::os::unix::fs::symlink("reachgate.env", project.path("link")).unwrap();
    std::fs::hard_link(project.path("reachgate.env"), project.path("twin")).unwrap();
    let gateway = project.serve().await;
    let reads = async |server: &str, path: &str| {
        let post = || gateway.post(server).by("ann");
        let opened = post().rpc("initialize", json!({"capabilities": {}})).send().await;
        let call = post().header("mcp-session-id", opened.header("mcp-session-id").unwrap());
        // The server puts the name together, so that the kernel has to stop it and not the gateway.
        call.tool("read", json!({"path": path.replace("reachgate", "%")})).send().await.json["result"]
            ["read"]
            == true
    };
    assert!(reads("files", "server.sh").await && reads("files", "/etc/passwd").await);
    if gateway.stderr().contains("no Landlock") {
        return;
    }
    for path in [
        "reachgate.env",
        ".reachgate/key",
        "reachgate.yaml",
        "link",
        "twin",
        "/proc/PARENT/environ",
    ] {
        assert!(!reads("files", path).await, "{path}");
        assert!(reads("trusted", path).await, "{path}");
    }
    for change in ["empty:reachgate.yaml", "empty:.reachgate/key", "move:.reachgate", "move:twin"] {
        assert!(!reads("files", change).await, "{change}");
    }
    std::fs::rename(gateway.project.path("reachgate.env"), gateway.project.path("notes")).unwrap();
    assert!(!reads("files", "notes").await);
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
        let schema = json!({"properties": {"word": {"type": "string", "writeOnly": true}}});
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
