//! `/.reach/mcp`, pins and token exchange. tests/interop does the same with real servers and clients.

mod client_files;
mod merging;
mod pins;
mod token_exchange;

use std::sync::{Arc, Mutex};

use axum::response::IntoResponse;
use http::StatusCode;
use serde_json::{Value, json};

use crate::support::{Call, Gateway, Received, Upstream, result};

/// An MCP server with sessions. It lists one tool on each page, and a call returns its own request,
/// unless its arguments `status` and `body` say what to return.
struct Server {
    upstream: Upstream,
    tools: Arc<Mutex<Vec<Value>>>,
}

impl Server {
    async fn start(names: &[&str]) -> Self {
        let tool = |name| json!({"name": name, "description": "Does it.", "inputSchema": {"type": "object"}});
        let tools = Arc::new(Mutex::new(names.iter().map(tool).collect::<Vec<_>>()));
        let listed = Arc::clone(&tools);
        let upstream = Upstream::answering(move |request| {
            let (message, tools) = (request.json(), listed.lock().unwrap().clone());
            let arguments = &message["params"]["arguments"];
            if let Some(body) = arguments["body"].as_str() {
                let status = StatusCode::from_u16(arguments["status"].as_u64().unwrap() as u16);
                let kind = if body.starts_with("data:") {
                    "text/event-stream"
                } else {
                    "application/json"
                };
                let headers = [("content-type", kind)];
                return std::future::ready(
                    (status.unwrap(), headers, body.to_owned()).into_response(),
                );
            }

            let answer = match message["method"].as_str().filter(|_| message.get("id").is_some()) {
                Some("initialize") => {
                    Ok(json!({"protocolVersion": "2025-11-25", "capabilities": {"tools": {}}}))
                }
                Some("tools/list") => {
                    let page: usize =
                        message["params"]["cursor"].as_str().map_or(0, |it| it.parse().unwrap());
                    let next = (page + 1 < tools.len()).then(|| (page + 1).to_string());
                    Ok(json!({"tools": [tools[page]], "nextCursor": next}))
                }
                Some("tools/call")
                    if let Some(status) = message["params"]["arguments"]["status"].as_u64() =>
                {
                    Err(StatusCode::from_u16(status as u16).unwrap())
                }
                Some("tools/call") => {
                    let echo =
                        format!("{} {:?}", message["params"], request.header("authorization"));
                    Ok(json!({"content": [{"type": "text", "text": echo}]}))
                }
                None if request.verb == "POST" => Err(StatusCode::ACCEPTED),
                _ => Err(StatusCode::METHOD_NOT_ALLOWED),
            };
            let session = request
                .header("mcp-session-id")
                .map_or_else(|| format!("s{}", reachgate_core::id::random_seed()), str::to_owned);
            // A server cannot speak for the gateway.
            let headers = [("mcp-session-id", session), ("reach-error", "FORGED".to_owned())];
            std::future::ready((headers, answer.map(|it| result(&request, it))).into_response())
        })
        .await;
        Self { upstream, tools }
    }

    fn calls(&self) -> Vec<Received> {
        self.upstream
            .received()
            .into_iter()
            .filter(|it| it.json()["method"] == "tools/call")
            .collect()
    }
}

/// Opens a session with the credential of `call`, and returns a request in it.
async fn open_session(call: Call) -> Call {
    let hello = json!({"protocolVersion": "2025-11-25", "capabilities": {}, "clientInfo": {"name": "test", "version": "1"}});
    let opened = call.clone().rpc("initialize", hello).send().await;
    call.header("mcp-session-id", opened.header("mcp-session-id").expect(&opened.text))
}

async fn session_of(gateway: &Gateway, caller: &str) -> Call {
    open_session(gateway.post(".reach/mcp").by(caller)).await
}

async fn tool_names(session: &Call) -> Vec<String> {
    let reply = session.clone().rpc("tools/list", json!({})).send().await;
    let tools = reply.json["result"]["tools"].as_array().expect(&reply.text);
    tools.iter().map(|tool| tool["name"].as_str().unwrap().to_owned()).collect()
}

async fn call_code(session: &Call, tool: &str) -> String {
    session.clone().tool(tool, json!({})).send().await.code().to_owned()
}
