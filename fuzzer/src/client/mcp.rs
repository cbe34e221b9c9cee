//! An MCP client. It opens a 2025 session, and falls back to the stateless 2026-07-28 protocol.

use serde_json::{Value, json};

use super::Conversation;
use super::connection::{Connection, value_at};

const STATELESS_VERSION: &str = "2026-07-28";

/// A session with an MCP server, or the stateless equivalent.
pub(crate) struct Session<'a> {
    connection: &'a Connection<'a>,
    id: Option<String>,
    /// The negotiated protocol version, or `None` if the server refused the handshake.
    version: Option<String>,
}

impl Conversation<'_> {
    pub(super) async fn call_tool(&self) -> Result<(), String> {
        let (session, name) =
            (Session::open(&self.connection).await?, self.entry.capability.method());
        for prompt in self.prompts {
            let arguments = self.arguments(&self.prepare_prompt(prompt).await);
            session.request("tools/call", json!({"name": name, "arguments": arguments})).await?;
        }
        session.close().await
    }
}

impl Connection<'_> {
    pub(super) async fn list_tools(&self) -> Result<Value, String> {
        let session = Session::open(self).await?;
        let tools = session.request("tools/list", json!({})).await?;
        session.close().await.map(|()| tools)
    }
}

impl<'a> Session<'a> {
    pub(crate) async fn open(connection: &'a Connection<'a>) -> Result<Self, String> {
        let client = json!({"name": "reachgate", "version": env!("CARGO_PKG_VERSION")});
        let hello =
            json!({"protocolVersion": "2025-11-25", "capabilities": {}, "clientInfo": client});
        let opened = connection.rpc("", &[], "initialize", hello).await?;
        let id =
            opened.headers.get("mcp-session-id").and_then(|id| Some(id.to_str().ok()?.to_owned()));
        let version = value_at(&opened.json, "/result/protocolVersion").as_str().map(str::to_owned);
        let session = Self { connection, id, version };
        if session.version.is_some() {
            let ready = json!({"jsonrpc": "2.0", "method": "notifications/initialized"});
            connection.send("POST", "", &session.headers(), Some(ready)).await?;
        }
        Ok(session)
    }

    pub(crate) async fn request(&self, method: &str, mut params: Value) -> Result<Value, String> {
        let (mut headers, name) = (
            self.headers(),
            params.get("name").or(params.get("uri")).and_then(Value::as_str).map(str::to_owned),
        );
        if let Some(params) = params.as_object_mut()
            && self.version.is_none()
        {
            headers.push(("mcp-method", method));
            headers.extend(name.as_deref().map(|name| ("mcp-name", name)));
            let meta = json!({
                "io.modelcontextprotocol/protocolVersion": STATELESS_VERSION,
                "io.modelcontextprotocol/clientCapabilities": {},
            });
            params.insert("_meta".to_owned(), meta);
        }
        Ok(self.connection.rpc("", &headers, method, params).await?.json)
    }

    pub(crate) async fn close(self) -> Result<(), String> {
        if self.id.is_some() {
            self.connection.send("DELETE", "", &self.headers(), None).await?;
        }
        Ok(())
    }

    fn headers(&self) -> Vec<(&str, &str)> {
        let version =
            ("mcp-protocol-version", self.version.as_deref().unwrap_or(STATELESS_VERSION));
        [version].into_iter().chain(self.id.as_deref().map(|id| ("mcp-session-id", id))).collect()
    }
}
