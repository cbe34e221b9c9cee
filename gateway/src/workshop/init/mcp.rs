//! Describes an MCP server from its lists of tools, prompts and resources.

use serde_json::{Value, json};

use super::asker::{Asker, successful};
use super::schema::{self, Converter};
use super::{Described, Offer};
use crate::config::Url;
use crate::protocol::lenient;
use crate::protocol::sse::Splitter;

const STATELESS: &str = "2026-07-28";
const MOST_PAGES: usize = 100;
const MOST_ITEMS: usize = 10_000;

type Reader = fn(&Value) -> Option<Offer>;

struct Session<'a> {
    asker: &'a Asker,
    url: String,
    id: Option<String>,
    /// The negotiated protocol version. `None` if there was no handshake.
    version: Option<String>,
}

/// Asks the server at `url` for every page of its tool list, and discards the result.
pub(super) async fn list_tools(asker: &Asker, url: String) -> Result<(), String> {
    let mut session = Session { asker, url, id: None, version: None };
    let _ = session.greet().await;
    let listed = session.list("tools/list", "tools").await;
    session.close().await;
    listed.map(drop)
}

pub(super) async fn read(asker: &Asker, url: &Url) -> Result<Described, String> {
    let mut session = Session { asker, url: url.whole(), id: None, version: None };
    let greeting = session.greet().await;
    let tools = session.list("tools/list", "tools").await;
    // Without a handshake, only a list shows that it is an MCP server.
    if let (Err(cause), Err(_)) = (&greeting, &tools) {
        return Err(cause.clone());
    }
    let (mut server, mut lists) =
        (Described::new("mcp", &url.whole()), vec![("tools", tools, tool as Reader)]);
    let others: [(_, _, Reader); 3] = [
        ("prompts/list", "prompts", prompt),
        ("resources/list", "resources", resource),
        ("resources/templates/list", "resourceTemplates", resource),
    ];
    for (method, key, offer) in others {
        lists.push((
            method.split('/').next().unwrap_or(""),
            session.list(method, key).await,
            offer,
        ));
    }
    for (kind, list, offer) in lists {
        match list {
            Ok(items) => server.offers.extend(items.iter().filter_map(offer)),
            Err(cause)
                if greeting.as_ref().is_ok_and(|hello| {
                    hello.pointer(&format!("/capabilities/{kind}")).is_some()
                }) =>
            {
                server.notes.push(format!(
                    "Some of its {kind} could not be listed: {}.",
                    super::remark(&cause)
                ));
            }
            Err(_) => {}
        }
    }
    session.close().await;
    Ok(server)
}

impl Session<'_> {
    async fn greet(&mut self) -> Result<Value, String> {
        let client = json!({"name": "reachgate", "version": env!("CARGO_PKG_VERSION")});
        let hello = self
            .ask(
                "initialize",
                json!({"protocolVersion": "2025-11-25", "capabilities": {}, "clientInfo": client}),
            )
            .await?;
        self.version = Some(
            hello
                .get("protocolVersion")
                .and_then(Value::as_str)
                .ok_or("its answer to `initialize` has no `protocolVersion`")?
                .to_owned(),
        );
        let ready = json!({"jsonrpc": "2.0", "method": "notifications/initialized"});
        self.asker.send("POST", &self.url, &self.headers(), ready.to_string()).await?;
        Ok(hello)
    }

    async fn close(&self) {
        if self.id.is_some() {
            let _ = self.asker.send("DELETE", &self.url, &self.headers(), String::new()).await;
        }
    }

    async fn list(&mut self, method: &str, key: &str) -> Result<Vec<Value>, String> {
        let (mut items, mut params) = (Vec::new(), json!({}));
        for _ in 0..MOST_PAGES {
            let page = self.ask(method, params).await?;
            items.extend(
                page.get(key)
                    .and_then(Value::as_array)
                    .ok_or("its answer is not a list")?
                    .iter()
                    .take(MOST_ITEMS - items.len())
                    .cloned(),
            );
            match page.get("nextCursor").and_then(Value::as_str).filter(|cursor| !cursor.is_empty())
            {
                Some(cursor) => params = json!({"cursor": cursor}),
                None => return Ok(items),
            }
        }
        Err(format!("the list has more than {MOST_PAGES} pages"))
    }

    async fn ask(&mut self, method: &str, mut params: Value) -> Result<Value, String> {
        let mut headers = self.headers();
        if let Some(params) =
            params.as_object_mut().filter(|_| self.version.is_none() && method != "initialize")
        {
            headers.extend([("mcp-method", method), ("mcp-protocol-version", STATELESS)]);
            params.insert("_meta".to_owned(), json!({"io.modelcontextprotocol/protocolVersion": STATELESS, "io.modelcontextprotocol/clientCapabilities": {}}));
        }
        let request = json!({"jsonrpc": "2.0", "id": 1, "method": method, "params": params});
        let (head, mut body) =
            successful(self.asker.send("POST", &self.url, &headers, request.to_string()).await?)?
                .into_parts();
        let id =
            head.headers.get("mcp-session-id").and_then(|id| Some(id.to_str().ok()?.to_owned()));
        self.id = self.id.take().or(id);
        let (whole, mut splitter) =
            (lenient::parse(&body).map(|it| it.value), Splitter::new(body.len() + 1));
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

fn offer(name: String, item: &Value, keys: Value) -> Option<Offer> {
    let description = item.get("description").and_then(Value::as_str).map(str::to_owned);
    Some(Offer {
        name,
        keys: keys.as_object()?.clone(),
        description,
        read_only_hint: None,
        unchecked: Default::default(),
    })
}

fn tool(tool: &Value) -> Option<Offer> {
    let name = tool.get("name")?.as_str()?;
    let mut offer = offer(name.to_owned(), tool, json!({"method": name, "effect": "write"}))?;
    if let Some(whole) = tool.get("inputSchema") {
        let mut converter = Converter::new(whole);
        let arguments = converter.arguments(whole);
        offer.set_arguments(arguments, converter);
    }
    let is_hinted = tool.pointer("/annotations/readOnlyHint") == Some(&Value::Bool(true));
    Some(Offer {
        read_only_hint: is_hinted.then_some("the server says that it is read-only"),
        ..offer
    })
}

fn prompt(prompt: &Value) -> Option<Offer> {
    let name = prompt.get("name")?.as_str()?;
    let mut offer = offer(format!("prompt.{name}"), prompt, json!({"prompt": name}))?;
    let arguments = prompt.get("arguments").and_then(Value::as_array).into_iter().flatten();
    let argument = |argument: &Value| {
        Some((
            argument.get("name")?.as_str()?.to_owned(),
            "string".into(),
            argument.get("required") == Some(&Value::Bool(true)),
        ))
    };
    offer.keys.extend(schema::params(arguments.filter_map(argument).collect()));
    Some(offer)
}

fn resource(resource: &Value) -> Option<Offer> {
    let uri = resource.get("uri").or(resource.get("uriTemplate"))?.as_str()?;
    offer(
        format!("resource.{}", resource.get("name").and_then(Value::as_str).unwrap_or(uri)),
        resource,
        json!({"resource": uri}),
    )
}
