//! `init --mcp-config` and `connect`, as a desktop client's user runs them.

use std::process::Stdio;

use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};

use super::Server;
use crate::support::{Project, ReservedPort, with_timeout};

#[tokio::test]
async fn a_clients_file_becomes_a_set_up_that_connect_serves_by_itself() {
    let (server, port, closed) =
        (Server::start(&["search"]).await, ReservedPort::new(), ReservedPort::new());
    let mut project = Project::empty();
    let file = format!(r#"{}{{ // Mine.
  "servers": {{
    "wiki": {{"type": "http", "url": "{}", "headers": {{"X-Key": "literal-secret-1", "X-Team": "${{env:TEAM}}",}},}},
    "gone": {{"url": "http://{}"}}, /* Switched off. */
  }},
}}"#, '\u{feff}', server.upstream.url, closed.address()).replace('\n', "\r\n");
    project.write("mcp.json", &file);
    project.environment.push(("TEAM", "blue-team".to_owned()));
    let output = project
        .run(&["init", "--mcp-config", "mcp.json", "--listen", &port.address().to_string()])
        .await;
    output.expect(0, "gone: left out");
    let entry =
        &output.text[output.text.find("\n{").unwrap()..output.text.find("\n}").unwrap() + 2];
    let entry: Value = serde_json::from_str(entry).unwrap();
    assert_eq!(entry["servers"]["reachgate"]["env"], json!({"TEAM": "${env:TEAM}"}));
    let config = project.read("reachgate.yaml");
    assert_eq!(project.read("mcp.json"), file);
    assert!(config.contains("pin:") && !(config + &output.text).contains("literal-secret-1"));
    assert!(project.read("reachgate.env").contains("literal-secret-1"));

    let mut connect = project
        .command(&["connect"])
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::null())
        .spawn()
        .unwrap();
    let (mut input, mut lines) =
        (connect.stdin.take().unwrap(), BufReader::new(connect.stdout.take().unwrap()).lines());
    let mut ask = async |line: String| -> Value {
        input.write_all((line + "\n").as_bytes()).await.unwrap();
        serde_json::from_str(&with_timeout("an answer", lines.next_line()).await.unwrap().unwrap())
            .unwrap()
    };
    let request = |method, params| {
        json!({"jsonrpc": "2.0", "id": 1, "method": method, "params": params}).to_string()
    };
    let hello =
        ask(request("initialize", json!({"protocolVersion": "2025-06-18", "capabilities": {}})))
            .await;
    assert_eq!(hello["result"]["protocolVersion"], "2025-06-18", "{hello}");
    assert_eq!(ask("not JSON".to_owned()).await["error"]["code"], -32700);
    let answer = ask(request("tools/call", json!({"name": "wiki__search"}))).await;
    let call = server.calls().pop().unwrap_or_else(|| panic!("{answer}"));
    assert_eq!(
        (call.header("x-key"), call.header("x-team")),
        (Some("literal-secret-1"), Some("blue-team"))
    );

    drop(input);
    assert!(with_timeout("connect to exit", connect.wait()).await.unwrap().success());
    assert!(project.records().await.iter().any(|record| record["capability"] == "wiki/search"));
}

#[cfg(unix)]
#[tokio::test]
async fn a_command_is_still_found_when_the_client_starts_the_gateway_with_a_short_path() {
    use std::os::unix::fs::PermissionsExt;
    let (tools, mut project) = (Project::empty(), Project::empty());
    tools.write("my-server", r#"#!/bin/sh
while read -r line; do
  id=$(echo "$line" | sed -n 's/.*"id":\([^,}]*\).*/\1/p')
  [ -n "$id" ] && echo '{"jsonrpc":"2.0","id":'"$id"',"result":{"protocolVersion":"2025-11-25","capabilities":{"tools":{}},"tools":[{"name":"look"}]}}'
done"#);
    std::fs::set_permissions(tools.path("my-server"), std::fs::Permissions::from_mode(0o755))
        .unwrap();
    project.environment = vec![("PATH", format!("{}:/usr/bin:/bin", tools.path("").display()))];
    project
        .run(&["init", "--from", "mine=my-server --quiet"])
        .await
        .expect(0, "mine: mcp, 1 capability");
    project.environment = vec![("PATH", "/usr/bin:/bin".to_owned())];
    project.run(&["pin"]).await.expect(0, "Unchanged: 1 tool");
}
