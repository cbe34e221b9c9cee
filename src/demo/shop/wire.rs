//! Just enough A2A and MCP for the shop. It shares nothing with the gateway's protocol code.

use std::net::SocketAddr;

use axum::Json;
use bytes::Bytes;
use http::{HeaderMap, HeaderValue, Request};
use http_body_util::{BodyExt, Full};
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::TokioExecutor;
use reachgate_core::protocol::mcp::STATELESS_VERSION;
use serde_json::{Value, json};

/// The token of the request that an agent is serving.
pub(super) type ChainToken<'a> = Option<&'a HeaderValue>;

pub(super) fn chain_token(headers: &HeaderMap) -> ChainToken<'_> {
    headers.get("reach-chain")
}

pub(super) fn text_at<'a>(value: &'a Value, pointer: &str) -> &'a str {
    value.pointer(pointer).and_then(Value::as_str).unwrap_or("")
}

pub(super) fn respond(request: &Value, result: Value) -> Json<Value> {
    Json(json!({"jsonrpc": "2.0", "id": request.get("id"), "result": result}))
}

pub(super) fn message(role: &str, text: &str) -> Value {
    let id = reachgate_core::id::random_seed().to_string();
    json!({"message": {"messageId": id, "role": role, "parts": [{"text": text}]}})
}

#[derive(Clone)]
pub(super) struct ShopClient {
    http: hyper_util::client::legacy::Client<HttpConnector, Full<Bytes>>,
    gateway: SocketAddr,
    token: String,
}

impl ShopClient {
    pub(super) fn new(gateway: SocketAddr, token: String) -> Self {
        // The demo restarts the gateway, so a kept connection would be a dead one.
        let http = hyper_util::client::legacy::Client::builder(TokioExecutor::new())
            .pool_max_idle_per_host(0)
            .build_http();
        Self { http, gateway, token }
    }

    pub(super) async fn send_message(
        &self,
        agent: &str,
        text: &str,
        chain: ChainToken<'_>,
    ) -> Result<String, String> {
        let headers = [("a2a-version", "1.0")];
        let result =
            self.call(agent, &headers, "SendMessage", message("ROLE_USER", text), chain).await?;
        Ok(text_at(&result, "/message/parts/0/text").to_owned())
    }

    pub(super) async fn call_tool(
        &self,
        server: &str,
        name: &str,
        arguments: Value,
        chain: ChainToken<'_>,
    ) -> Result<String, String> {
        let headers = [
            ("mcp-protocol-version", STATELESS_VERSION),
            ("mcp-method", "tools/call"),
            ("mcp-name", name),
        ];
        let params = json!({"name": name, "arguments": arguments, "_meta": {
            "io.modelcontextprotocol/protocolVersion": STATELESS_VERSION,
            "io.modelcontextprotocol/clientCapabilities": {},
        }});
        let result = self.call(server, &headers, "tools/call", params, chain).await?;
        let text = text_at(&result, "/content/0/text").to_owned();
        if result.get("isError") == Some(&Value::Bool(true)) { Err(text) } else { Ok(text) }
    }

    async fn call(
        &self,
        agent: &str,
        headers: &[(&str, &str)],
        method: &str,
        params: Value,
        chain: ChainToken<'_>,
    ) -> Result<Value, String> {
        let mut request = Request::post(format!("http://{}/{agent}", self.gateway))
            .header("authorization", format!("Bearer {}", self.token))
            .header("content-type", "application/json")
            .header("accept", "application/json, text/event-stream");
        if let Some(token) = chain {
            request = request.header("reach-chain", token);
        }
        for (name, value) in headers {
            request = request.header(*name, *value);
        }
        let body = json!({"jsonrpc": "2.0", "id": 1, "method": method, "params": params});
        let request = request.body(Full::from(body.to_string())).map_err(|e| e.to_string())?;
        let response = self.http.request(request).await.map_err(|e| e.to_string())?;
        let bytes = response.into_body().collect().await.map_err(|e| e.to_string())?.to_bytes();
        let reply: Value = serde_json::from_slice(&bytes).map_err(|e| e.to_string())?;
        reply.get("result").cloned().ok_or_else(|| text_at(&reply, "/error/message").to_owned())
    }
}
