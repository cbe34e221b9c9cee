//! Describes an MCP server from its lists of tools, prompts and resources.

use serde_json::{Value, json};

use super::client::{DiscoveryClient, require_success};
use super::schema::{self, SchemaConverter};
use super::{DiscoveredAgent, DiscoveredCapability};
use crate::config::Url;
use crate::protocol::lenient;
use crate::protocol::sse::EventParser;

const STATELESS_VERSION: &str = "2026-07-28";
const MAX_PAGES: usize = 100;
const MAX_ITEMS: usize = 10_000;

type ItemParser = fn(&Value) -> Option<DiscoveredCapability>;

struct Session<'a> {
    client: &'a DiscoveryClient,
    url: String,
    id: Option<String>,
    /// The negotiated protocol version. `None` if there was no handshake.
    version: Option<String>,
}

/// Asks the server at `url` for every page of its tool list, and discards the result.
pub(super) async fn list_tools(client: &DiscoveryClient, url: String) -> Result<(), String> {
    let mut session = Session { client, url, id: None, version: None };
    let _ = session.initialize().await;
    let listed = session.list("tools/list", "tools").await;
    session.close().await;
    listed.map(drop)
}

pub(super) async fn discover(
    client: &DiscoveryClient,
    url: &Url,
) -> Result<DiscoveredAgent, String> {
    let mut session = Session { client, url: url.to_full_url(), id: None, version: None };
    let handshake = session.initialize().await;
    let tools = session.list("tools/list", "tools").await;
    // Without a handshake, only a list shows that it is an MCP server.
    if let (Err(cause), Err(_)) = (&handshake, &tools) {
        return Err(cause.clone());
    }
    let (mut server, mut lists) = (
        DiscoveredAgent::new("mcp", &url.to_full_url()),
        vec![("tools", tools, parse_tool as ItemParser)],
    );
    let others: [(_, _, ItemParser); 3] = [
        ("prompts/list", "prompts", parse_prompt),
        ("resources/list", "resources", parse_resource),
        ("resources/templates/list", "resourceTemplates", parse_resource),
    ];
    for (method, key, parse) in others {
        lists.push((
            method.split('/').next().unwrap_or(""),
            session.list(method, key).await,
            parse,
        ));
    }
    for (kind, list, parse) in lists {
        match list {
            Ok(items) => server.capabilities.extend(items.iter().filter_map(parse)),
            Err(cause)
                if handshake.as_ref().is_ok_and(|init_result| {
                    init_result.pointer(&format!("/capabilities/{kind}")).is_some()
                }) =>
            {
                server.notes.push(format!(
                    "Some of its {kind} could not be listed: {}.",
                    super::to_comment_line(&cause)
                ));
            }
            Err(_) => {}
        }
    }
    session.close().await;
    Ok(server)
}

impl Session<'_> {
    async fn initialize(&mut self) -> Result<Value, String> {
        let client_info = json!({"name": "reachgate", "version": env!("CARGO_PKG_VERSION")});
        let init_result = self
            .request(
                "initialize",
                json!({"protocolVersion": "2025-11-25", "capabilities": {}, "clientInfo": client_info}),
            )
            .await?;
        self.version = Some(
            init_result
                .get("protocolVersion")
                .and_then(Value::as_str)
                .ok_or("its answer to `initialize` has no `protocolVersion`")?
                .to_owned(),
        );
        let ready = json!({"jsonrpc": "2.0", "method": "notifications/initialized"});
        self.client.send("POST", &self.url, &self.headers(), ready.to_string()).await?;
        Ok(init_result)
    }

    async fn close(&self) {
        if self.id.is_some() {
            let _ = self.client.send("DELETE", &self.url, &self.headers(), String::new()).await;
        }
    }

    async fn list(&mut self, method: &str, key: &str) -> Result<Vec<Value>, String> {
        let (mut items, mut params) = (Vec::new(), json!({}));
        for _ in 0..MAX_PAGES {
            let page = self.request(method, params).await?;
            items.extend(
                page.get(key)
                    .and_then(Value::as_array)
                    .ok_or("its answer is not a list")?
                    .iter()
                    .take(MAX_ITEMS - items.len())
                    .cloned(),
            );
            match page.get("nextCursor").and_then(Value::as_str).filter(|cursor| !cursor.is_empty())
            {
                Some(cursor) => params = json!({"cursor": cursor}),
                None => return Ok(items),
            }
        }
        Err(format!("the list has more than {MAX_PAGES} pages"))
    }

    async fn request(&mut self, method: &str, mut params: Value) -> Result<Value, String> {
        let mut headers = self.headers();
        if let Some(params) =
            params.as_object_mut().filter(|_| self.version.is_none() && method != "initialize")
        {
            headers.extend([("mcp-method", method), ("mcp-protocol-version", STATELESS_VERSION)]);
            params.insert("_meta".to_owned(), json!({"io.modelcontextprotocol/protocolVersion": STATELESS_VERSION, "io.modelcontextprotocol/clientCapabilities": {}}));
        }
        let request = json!({"jsonrpc": "2.0", "id": 1, "method": method, "params": params});
        let (head, mut body) = require_success(
            self.client.send("POST", &self.url, &headers, request.to_string()).await?,
        )?
        .into_parts();
        let id =
            head.headers.get("mcp-session-id").and_then(|id| Some(id.to_str().ok()?.to_owned()));
        self.id = self.id.take().or(id);
        let (whole, mut splitter) =
            (lenient::parse(&body).map(|it| it.value), EventParser::new(body.len() + 1));
        let events = std::iter::from_fn(|| splitter.next(&mut body).ok().flatten())
            .filter_map(|event| Some(lenient::parse(&event.data?)?.value));
        let answer = whole
            .into_iter()
            .chain(events)
            .find(|message: &Value| message.get("result").or(message.get("error")).is_some());
        let answer = answer.ok_or("its answer is not JSON-RPC")?;
        let code = answer.pointer("/error/code").and_then(Value::as_i64).unwrap_or(0);
        answer.get("result").cloned().ok_or_else(|| format!("it answered with the error {code}"))
    }

    fn headers(&self) -> Vec<(&str, &str)> {
        let own = [("mcp-session-id", &self.id), ("mcp-protocol-version", &self.version)];
        let own = own.into_iter().filter_map(|(name, value)| Some((name, value.as_deref()?)));
        [("content-type", "application/json"), ("accept", "application/json, text/event-stream")]
            .into_iter()
            .chain(own)
            .collect()
    }
}

fn new_capability(name: String, item: &Value, settings: Value) -> Option<DiscoveredCapability> {
    let description = item.get("description").and_then(Value::as_str).map(str::to_owned);
    Some(DiscoveredCapability {
        name,
        settings: settings.as_object()?.clone(),
        description,
        read_only_hint: None,
        unchecked: Default::default(),
    })
}

fn parse_tool(tool: &Value) -> Option<DiscoveredCapability> {
    let name = tool.get("name")?.as_str()?;
    let mut capability =
        new_capability(name.to_owned(), tool, json!({"method": name, "effect": "write"}))?;
    if let Some(input_schema) = tool.get("inputSchema") {
        let mut converter = SchemaConverter::new(input_schema);
        let arguments = converter.arguments(input_schema);
        capability.set_arguments(arguments, converter);
    }
    let is_hinted = tool.pointer("/annotations/readOnlyHint") == Some(&Value::Bool(true));
    Some(DiscoveredCapability {
        read_only_hint: is_hinted.then_some("the server says that it is read-only"),
        ..capability
    })
}

fn parse_prompt(prompt: &Value) -> Option<DiscoveredCapability> {
    let name = prompt.get("name")?.as_str()?;
    let mut capability = new_capability(format!("prompt.{name}"), prompt, json!({"prompt": name}))?;
    let arguments = prompt.get("arguments").and_then(Value::as_array).into_iter().flatten();
    let argument = |argument: &Value| {
        Some((
            argument.get("name")?.as_str()?.to_owned(),
            "string".into(),
            argument.get("required") == Some(&Value::Bool(true)),
        ))
    };
    capability.settings.extend(schema::to_params(arguments.filter_map(argument).collect()));
    Some(capability)
}

fn parse_resource(resource: &Value) -> Option<DiscoveredCapability> {
    let uri = resource.get("uri").or(resource.get("uriTemplate"))?.as_str()?;
    new_capability(
        format!("resource.{}", resource.get("name").and_then(Value::as_str).unwrap_or(uri)),
        resource,
        json!({"resource": uri}),
    )
}
