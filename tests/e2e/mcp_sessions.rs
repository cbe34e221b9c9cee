//! An app keeps its MCP session while the gateway is restarted, or replaced by a campaign.

use axum::response::IntoResponse;
use serde_json::json;

use crate::support::{Call, Project, ReservedPort, Upstream, eventually, result};

/// Answers each request with the lines that it has heard so far. It stays until it gets SIGTERM.
const SERVER: &str = r#"
trap 'echo stopped >> ended; exit' TERM
heard=0
while read -r line; do
  heard=$((heard + 1))
  id=$(echo "$line" | sed -n 's/.*"id":\([0-9]*\).*/\1/p')
  [ -z "$id" ] || echo "{\"jsonrpc\":\"2.0\",\"id\":$id,\"result\":{\"heard\":$heard}}"
done
while true; do sleep 0.1; done
"#;

async fn open_session(url: &str) -> String {
    let post = || Call::new("POST", format!("{url}/tools")).by("app");
    let opened = post().rpc("initialize", json!({"capabilities": {}})).send().await;
    let id = opened.header("mcp-session-id").unwrap();
    let ready = json!({"jsonrpc": "2.0", "method": "notifications/initialized"});
    post().header("mcp-session-id", id).json(ready).send().await;
    id.to_owned()
}

#[tokio::test]
async fn a_stdio_session_outlives_its_process_which_gets_sigterm_first() {
    let project = Project::new(
        "agents:
  app: {auth: {token: app-token}, starts_tasks: true}
  other: {auth: {token: other-token}, starts_tasks: true}
  tools: {command: [sh, server.sh], capabilities: {look: {effect: read}}}
grants: {from: [app, other], allow: tools/look}",
    );
    project.write("server.sh", SERVER);
    let gateway = project.serve().await;
    let id = open_session(&gateway.url).await;
    let project = gateway.stop().await;
    assert_eq!(project.read("ended"), "stopped\n");

    let gateway = project.serve().await;
    let call =
        |verb, caller| gateway.request(verb, "tools").by(caller).header("mcp-session-id", &id);
    assert_eq!(call("POST", "other").tool("look", json!({})).send().await.code(), "NOT_ALLOWED");
    // The new process has heard the two messages of the handshake, and then this one.
    let reply = call("POST", "app").tool("look", json!({})).send().await;
    assert_eq!(reply.json["result"], json!({"heard": 3}));
    assert_eq!(call("DELETE", "app").send().await.status, 200);
    assert_eq!(call("POST", "app").tool("look", json!({})).send().await.status, 404);
    eventually("SIGTERM", async || {
        (gateway.project.read("ended").lines().count() == 2).then_some(())
    })
    .await;
}

#[cfg(feature = "fuzzer")]
#[tokio::test]
async fn a_campaign_goes_on_in_the_open_session_with_stubs_that_fit() {
    let schema = json!({
        "$defs": {"File": {"properties": {"size": {"type": "integer"}}, "required": ["size"]}},
        "type": "object", "properties": {"file": {"$ref": "#/$defs/File"}}, "required": ["file"],
    });
    let tools = Upstream::answering(move |request| {
        let (message, schema) = (request.json(), schema.clone());
        async move {
            // The tool is on the second page, and the app never lists it.
            let answer = match (message["method"].as_str(), &message["params"]["cursor"]) {
                (Some("tools/list"), serde_json::Value::Null) => {
                    json!({"tools": [], "nextCursor": "2"})
                }
                (Some("tools/list"), _) => {
                    json!({"tools": [{"name": "save", "outputSchema": schema}]})
                }
                _ => json!({"protocolVersion": "2025-11-25"}),
            };
            let id =
                if message["params"]["clientInfo"].is_null() { "of-the-app" } else { "another" };
            let opens = (message["method"] == "initialize").then_some([("mcp-session-id", id)]);
            (opens, result(&request, answer)).into_response()
        }
    })
    .await;
    let port = ReservedPort::new();
    let url = format!("http://{}", port.address());
    let (seen, address) = (std::sync::Arc::new(std::sync::Mutex::new(Vec::new())), url.clone());
    let replies = std::sync::Arc::clone(&seen);
    let app = Upstream::answering(move |request| {
        let (replies, url) = (std::sync::Arc::clone(&replies), address.clone());
        async move {
            let save = |caller| {
                let call =
                    Call::new("POST", format!("{url}/tools")).by(caller).chain(request.token());
                call.header("mcp-session-id", "of-the-app").tool("save", json!({})).send()
            };
            let reply = save("app").await.json["result"]["structuredContent"].clone();
            replies.lock().unwrap().push(reply);
            result(&request, json!("done"))
        }
    })
    .await;
    let project = Project::new(&format!(
        "listen: {}
agents:
  user: {{auth: {{token: user-token}}, starts_tasks: true}}
  app: {{auth: {{token: app-token}}, url: '{}', protocol: jsonrpc, capabilities: {{ask: {{effect: delegate}}}}}}
  tools: {{url: '{}', protocol: mcp, capabilities: {{save: {{}}, wipe: {{}}}}}}
grants: [{{from: user, allow: app/ask, onward: tools/save}}, {{from: app, allow: tools/save}}]
assert_never: {{name: wipes, from: user, reach: tools/wipe}}
fuzz: {{entries: {{as: user, call: app/ask, args: {{text: '{{{{prompt}}}}'}}, prompts: Save it}}}}",
        port.address(),
        app.url,
        tools.url
    ));
    let gateway = project.serve().await;
    assert_eq!(open_session(&url).await, "of-the-app");
    let project = gateway.stop().await;
    project.run(&["fuzz", "--trials", "3"]).await.expect(0, "");
    let seen = seen.lock().unwrap();
    assert!(
        seen.len() > 3 && seen.iter().all(|reply| *reply == json!({"file": {"size": 1}})),
        "{seen:?}"
    );
    assert!(tools.received().iter().all(|request| request.json()["method"] != "tools/call"));
}

#[tokio::test]
async fn sessions_that_a_caller_leaves_after_each_request_lose_their_processes() {
    let agent = Upstream::holding().await;
    let project = Project::new(&format!(
        "admin: {{listen: '127.0.0.1:0'}}
agents:
  user: {{auth: {{token: user-token}}, starts_tasks: true}}
  app: {{auth: {{token: app-token}}, url: '{}', protocol: a2a}}
  tools: {{command: [sh, server.sh], capabilities: {{look: {{effect: read}}}}}}
grants: [{{from: user, allow: app/message, onward: tools/look}}, {{from: app, allow: tools/look}}]",
        agent.url
    ));
    project.write("server.sh", SERVER);
    let gateway = project.serve().await;
    let begin = async || {
        let reply = gateway.post("app").by("user").text_message("hello").start();
        let held = agent.next().await;
        let opening = gateway.post("tools").by("app").chain(held.request.token());
        let opened = opening.rpc("initialize", json!({"capabilities": {}})).send().await;
        (reply, held, opened.header("mcp-session-id").unwrap().to_owned())
    };
    let look = async |token: &str, session: &str| {
        let call = gateway.post("tools").by("app").chain(token).header("mcp-session-id", session);
        call.tool("look", json!({})).send().await.json["result"]["heard"].as_u64().unwrap()
    };
    let (_reply, running, session) = begin().await;
    let heard = look(running.request.token(), &session).await;
    for _ in 0..8 {
        let (reply, held, _) = begin().await;
        held.answer(json!({"message": {"messageId": "1", "role": "ROLE_AGENT", "parts": []}}));
        reply.await.unwrap();
    }
    let series = r#"limit_used{agent="tools",kind="processes",limit="stdio_processes",rule=""}"#;
    assert_eq!(gateway.metric(series).await, Some(4.0));
    assert_eq!(look(running.request.token(), &session).await, heard + 1);
}
