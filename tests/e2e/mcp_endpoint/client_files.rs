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

    let mut other = project.command(&["connect"]);
    let mut other = other
        .env("TEAM", "red-team")
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::null())
        .spawn()
        .unwrap();
    other
        .stdin
        .take()
        .unwrap()
        .write_all(request("initialize", json!({})).as_bytes())
        .await
        .unwrap();
    let refused = String::from_utf8(other.wait_with_output().await.unwrap().stdout).unwrap();
    assert!(refused.contains("a different value of TEAM"), "{refused}");

    drop(input);
    assert!(with_timeout("connect to exit", connect.wait()).await.unwrap().success());
    assert!(project.records().await.iter().any(|record| record["capability"] == "wiki/search"));
}

#[cfg(unix)]
/// A folder with the program `my-server`, which has one tool.
fn install_server() -> Project {
    use std::os::unix::fs::PermissionsExt;
    let tools = Project::empty();
    tools.write("my-server", r#"#!/bin/sh
while read -r line; do
  id=$(echo "$line" | sed -n 's/.*"id":\([^,}]*\).*/\1/p')
  [ -n "$id" ] && echo '{"jsonrpc":"2.0","id":'"$id"',"result":{"protocolVersion":"2025-11-25","capabilities":{"tools":{}},"tools":[{"name":"look"}]}}'
done"#);
    std::fs::set_permissions(tools.path("my-server"), std::fs::Permissions::from_mode(0o755))
        .unwrap();
    tools
}

#[cfg(unix)]
#[tokio::test]
async fn a_command_is_still_found_when_the_client_starts_the_gateway_with_a_short_path() {
    let (tools, mut project) = (install_server(), Project::empty());
    project.environment = vec![("PATH", format!("{}:/usr/bin:/bin", tools.path("").display()))];
    project
        .run(&["init", "--from", "mine=my-server --quiet"])
        .await
        .expect(0, "mine: mcp, 1 capability");
    project.environment = vec![("PATH", "/usr/bin:/bin".to_owned())];
    project.run(&["pin"]).await.expect(0, "Unchanged: 1 tool");
}

#[cfg(unix)]
#[tokio::test]
async fn secrets_stay_out_of_the_policy_and_each_server_keeps_its_own_values() {
    let (tools, mut project) = (install_server(), Project::empty());
    project.environment =
        vec![("HOME", project.path("").display().to_string()), ("END", "1".to_owned())];
    let server = |args: Value, env: Value| json!({"command": tools.path("my-server"), "args": args, "env": env});
    let secrets = json!([
        "Server=x;User Id=sa;Password=hunter1;",
        "X=1; API_TOKEN=hunter2 run",
        "--key",
        "hunter3",
        "--pat",
        "hunter4"
    ]);
    let here = project.path("").canonicalize().unwrap().display().to_string();
    let file = json!({
    "mcpServers": {
    "one": server(secrets, json!({"A": "hunter5${END}", "LEVEL": "${LEVEL:-readonly}"})),
    "two": server(json!([]), json!({"PEM": "-----\nhunter6\n-----\n", "LEVEL": "${LEVEL:-admin}"})),
    "open": server(json!(["${workspaceFolder}"]), json!({})),
    "off": server(json!([]), json!({})),
    },
    "projects": {here: {"disabledMcpServers": ["off"]}, "/else": {"mcpServers": {"far": {"command": "x"}}}},
    });
    project.write(".claude.json", &file.to_string());
    let output = project.run(&["init", "--mcp-config", ".claude.json"]).await;
    for text in ["two: mcp, 1", "open: left out", "off: left out", "far: left out"] {
        output.expect(0, text);
    }
    let (config, variables) = (project.read("reachgate.yaml"), project.read("reachgate.env"));
    assert!(!config.contains("hunter") && !output.text.contains("hunter"), "{config}");
    for line in
        ["ONE_LEVEL=\"readonly\"", "TWO_LEVEL=\"admin\"", "TWO_PEM=\"-----\nhunter6\n-----\n\""]
    {
        assert!(variables.contains(line), "{variables}");
    }
    project.run(&["pin"]).await.expect(0, "Unchanged: 2 tools");
}
