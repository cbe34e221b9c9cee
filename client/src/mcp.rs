//! An MCP client. It opens a 2025 session, and falls back to the stateless 2026-07-28 protocol.

use reachgate_core::json::{Object, value_at};
use reachgate_core::protocol::mcp::{SESSION_VERSIONS, STATELESS_VERSION};
use reachgate_core::protocol::rpc_code::METHOD_NOT_FOUND;
use serde_json::{Value, json};

use crate::connection::{Connection, Reply, Transport};
use crate::error::ClientError;

const SESSION_VERSION: &str = SESSION_VERSIONS[0];
const MAX_PAGES: usize = 100;
const MAX_ITEMS: usize = 10_000;

/// A session with an MCP server, or the stateless equivalent.
pub struct Session<'a, T> {
    connection: &'a Connection<'a, T>,
    id: Option<String>,
    /// The negotiated protocol version, or `None` if the server refused the handshake.
    version: Option<String>,
    /// The server's result for `initialize`, or why it gave none.
    pub handshake: Result<Value, ClientError>,
}

impl<'a, T: Transport> Session<'a, T> {
    /// Tries the handshake. A server that refuses it may still answer stateless requests.
    pub async fn open(connection: &'a Connection<'a, T>) -> Result<Self, ClientError> {
        let client = json!({"name": "reachgate", "version": env!("CARGO_PKG_VERSION")});
        let hello =
            json!({"protocolVersion": SESSION_VERSION, "capabilities": {}, "clientInfo": client});
        let reply = connection.rpc("", &[], "initialize", hello).await?;
        let id = reply.response.headers().get("mcp-session-id");
        let id = id.and_then(|id| id.to_str().ok()).map(str::to_owned);
        let version = value_at(&reply.json, "/result/protocolVersion").as_str().map(str::to_owned);
        let mut session = Self { connection, id, version, handshake: reply.into_result() };
        if session.version.is_some() {
            let ready = json!({"jsonrpc": "2.0", "method": "notifications/initialized"});
            connection.send("POST", "", &session.headers(), Some(ready)).await?;
        } else if session.handshake.is_ok() {
            let cause = "its answer to `initialize` has no `protocolVersion`";
            session.handshake = Err(ClientError::InvalidReply(cause.to_owned()));
        }
        Ok(session)
    }

    /// Joins a session that another client has opened. The transport must supply its headers.
    pub fn join(connection: &'a Connection<'a, T>) -> Self {
        Self {
            connection,
            id: None,
            version: Some(SESSION_VERSION.to_owned()),
            handshake: Ok(Value::Null),
        }
    }

    pub async fn request(&self, method: &str, mut params: Value) -> Result<Reply, ClientError> {
        let mut headers = self.headers();
        let name =
            params.get("name").or(params.get("uri")).and_then(Value::as_str).map(str::to_owned);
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
        self.connection.rpc("", &headers, method, params).await
    }

    /// Reads every page of a list. Each page has its items under `key`.
    pub async fn list(
        &self,
        method: &str,
        key: &str,
        mut params: Object,
    ) -> Result<Vec<Value>, ClientError> {
        let mut items = Vec::new();
        for _ in 0..MAX_PAGES {
            let page = self.request(method, params.clone().into()).await?;
            if page.json.pointer("/error/code").is_some_and(|code| code == METHOD_NOT_FOUND) {
                return Err(ClientError::NoSuchList);
            }
            let page = page.into_result()?;
            let Some(listed) = page.get(key).and_then(Value::as_array) else {
                return Err(ClientError::NoSuchList);
            };
            items.extend(listed.iter().take(MAX_ITEMS - items.len()).cloned());
            match page.get("nextCursor").and_then(Value::as_str) {
                None | Some("") => return Ok(items),
                Some(cursor) => params.insert("cursor".to_owned(), cursor.into()),
            };
        }
        Err(ClientError::InvalidReply(format!("the list has more than {MAX_PAGES} pages")))
    }

    pub async fn close(self) -> Result<(), ClientError> {
        if self.id.is_some() {
            self.connection.send("DELETE", "", &self.headers(), None).await?;
        }
        Ok(())
    }

    fn headers(&self) -> Vec<(&str, &str)> {
        let mut headers =
            vec![("mcp-protocol-version", self.version.as_deref().unwrap_or(STATELESS_VERSION))];
        headers.extend(self.id.as_deref().map(|id| ("mcp-session-id", id)));
        headers
    }
}

/// Lists a server's tools, in a session of its own.
pub async fn list_tools<T: Transport>(
    connection: &Connection<'_, T>,
) -> Result<Vec<Value>, ClientError> {
    let session = Session::open(connection).await?;
    let tools = session.list("tools/list", "tools", Object::new()).await;
    session.close().await.and(tools)
}
