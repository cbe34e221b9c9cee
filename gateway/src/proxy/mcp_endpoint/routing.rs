//! Finds the one server that a client's message is for, and forwards it there.

use std::borrow::Cow;
use std::sync::Arc;

use bytes::Bytes;
use futures_util::future::join_all;
use http::{Response, StatusCode, request};
use reachgate_core::catalog::{ItemKind, UriPattern, public_name};
use reachgate_core::id::Name;
use reachgate_core::json::value_at;
use reachgate_core::protocol::mcp::headers::{
    decode_value, encode_value, mirror_arguments, mismatch,
};
use reachgate_core::protocol::mcp::resource::example_uri;
use reachgate_core::protocol::rpc_code::{INTERNAL_ERROR, INVALID_PARAMS};
use reachgate_core::protocol::splice;
use reachgate_core::refusal::Refusal;
use reachgate_core::state::Link;
use reachgate_core::text::quoted;
use serde_json::{Value, json};

use super::empty_response;
use super::links::{NAME_HEADER, Outgoing, has_ended, new_request_id};
use super::lists::{PROMPTS, RESOURCES, TEMPLATES, TOOLS};
use super::message::Message;
use super::replies::{ReplyFilter, error_answer, split_request_id};
use super::session::Session;
use crate::body::{Body, full_body, read_up_to};
use crate::proxy::{Reply, RequestHandler};

const RESOURCE_NOT_FOUND: i32 = -32002;

/// A message as its server is to get it.
pub(super) struct Route<'a> {
    agent: Name,
    body: Bytes,
    /// The value for `Mcp-Name`.
    name: Option<Cow<'a, str>>,
}

impl Session {
    /// `None` if the message is for no one server.
    pub(super) async fn route<'a>(
        self: &'a Arc<Self>,
        message: &'a Message<'_>,
    ) -> Result<Option<Route<'a>>, Refusal> {
        let (params, body) = (&message.params, message.body.clone());
        let missing = |key| invalid(INVALID_PARAMS, format!("the request has no `{key}`"));
        let route = match message.label() {
            // The 2026 revision has no such methods.
            "resources/subscribe" | "resources/unsubscribe" | "tasks/result"
                if self.is_stateless =>
            {
                return Ok(None);
            }
            method @ ("tools/call" | "prompts/get") => {
                let public = message.name.as_deref().ok_or_else(|| missing("name"))?;
                self.check_name_header(public)?;
                let kind = if method == "tools/call" { ItemKind::Tool } else { ItemKind::Prompt };
                let (agent, name) = self.find_item(kind, public).await?;
                Route {
                    agent,
                    body: message.with_name(&name).ok_or_else(|| missing("name"))?,
                    name: Some(name),
                }
            }
            "resources/read" | "resources/subscribe" | "resources/unsubscribe" => {
                let uri = params.uri.as_ref().ok_or_else(|| missing("uri"))?;
                self.check_name_header(uri)?;
                Route {
                    agent: Box::pin(self.find_resource(uri)).await?,
                    body,
                    name: Some(uri.into()),
                }
            }
            "completion/complete" => {
                let text = |key| params.reference.as_ref()?.get(key)?.as_str();
                if let Some(template) = text("uri") {
                    Route {
                        agent: Box::pin(self.find_resource(&example_uri(template))).await?,
                        body,
                        name: None,
                    }
                } else {
                    let (agent, name) = self
                        .find_item(ItemKind::Prompt, text("name").ok_or_else(|| missing("ref"))?)
                        .await?;
                    let body = splice::set(&body, &["params", "ref", "name"], &name.into());
                    Route { agent, body: body.ok_or_else(|| missing("ref"))?.into(), name: None }
                }
            }
            "tasks/get" | "tasks/result" | "tasks/cancel" | "tasks/update" => {
                let id = params.task_id.as_ref().ok_or_else(|| missing("taskId"))?;
                self.check_name_header(id)?;
                Route { agent: Box::pin(self.find_task(id)).await?, body, name: Some(id.into()) }
            }
            "answer" => {
                let unasked =
                    || Refusal::not_allowed("this response matches no open request from a server");
                let (agent, id) =
                    message.id.as_ref().and_then(split_request_id).ok_or_else(unasked)?;
                let agent =
                    self.stored.links.get_key_value(agent.as_str()).ok_or_else(unasked)?.0.clone();
                Route {
                    agent,
                    body: splice::set(&body, &["id"], &id).ok_or_else(unasked)?.into(),
                    name: None,
                }
            }
            _ => return Ok(None),
        };
        Ok(Some(route))
    }

    /// Sends the message, in a new session if the server has ended the old one, and relays the reply.
    pub(super) async fn forward<'a>(
        self: &Arc<Self>,
        handler: &mut RequestHandler<'a>,
        server_head: &'a mut Option<request::Parts>,
        route: Route<'_>,
        message: &Message<'_>,
    ) -> Result<Reply, Refusal> {
        let (agent, client_head) = (&route.agent, handler.head);
        let Some(link) = self.stored.links.get(agent) else {
            return Box::pin(self.connect_and_forward(&route, message, None)).await;
        };
        let (outgoing, filter) = self.translate(&route, link, message)?;
        // The client's own handler goes on as one for `/AGENT`, which saves beginning a second record.
        handler.head = server_head.insert(self.head_for(agent, link, &outgoing));
        let reply = self.send_with(handler, outgoing).await;
        if has_ended(link, reply.0.status()) && message.method.is_some() {
            *handler = RequestHandler::new(handler.gateway, handler.peer, client_head);
            handler.pending.record.caller = Some(String::from(&*self.caller.agent));
            return Box::pin(self.connect_and_forward(&route, message, Some(Arc::clone(link))))
                .await;
        }
        let response = filter.apply(reply.0, handler.is_plain_success).await;
        Ok((self.relay(agent, message, response).await, reply.1))
    }

    /// Forwards the message after a handshake. `stale` is a link that its server has ended.
    async fn connect_and_forward(
        self: &Arc<Self>,
        route: &Route<'_>,
        message: &Message<'_>,
        mut stale: Option<Arc<Link>>,
    ) -> Result<Reply, Refusal> {
        loop {
            let is_retry = stale.is_some();
            let link = self.connect(&route.agent, stale).1.await?;
            let (outgoing, filter) = self.translate(route, &link, message)?;
            let reply = self.send(&route.agent, &link, outgoing).await;
            if is_retry || !has_ended(&link, reply.0.status()) || message.method.is_none() {
                let response = filter.apply(reply.0, false).await;
                return Ok((self.relay(&route.agent, message, response).await, reply.1));
            }
            stale = Some(link);
        }
    }

    async fn relay(
        &self,
        agent: &Name,
        message: &Message<'_>,
        response: Response<Body>,
    ) -> Response<Body> {
        if response.status().is_success() {
            return response;
        }
        Box::pin(self.contain_failure(agent, message, response)).await
    }

    /// Turns one server's HTTP error into an answer to the request. A client would take the status for
    /// the failure of its whole session.
    async fn contain_failure(
        &self,
        agent: &Name,
        message: &Message<'_>,
        response: Response<Body>,
    ) -> Response<Body> {
        let (head, body) = response.into_parts();
        let (status, body) =
            (head.status, read_up_to(body, self.deployment.limits().reply_size).await);
        let reply: Value = serde_json::from_slice(&body).unwrap_or_default();
        let is_rpc_error = value_at(&reply, "/error/code").is_i64();
        let is_about_the_client = head.headers.contains_key("reach-error")
            && status != StatusCode::NOT_FOUND
            && status.is_client_error();
        // The 2026 revision gives some errors a status of their own.
        if is_about_the_client || (self.is_stateless && is_rpc_error && status.is_client_error()) {
            return Response::from_parts(head, full_body(body));
        }
        if message.method.is_none() {
            return empty_response(StatusCode::ACCEPTED);
        }
        let own = json!({"code": INTERNAL_ERROR, "message": format!("`{agent}` answered with HTTP {}", status.as_u16())});
        let error = reply.get("error").filter(|_| is_rpc_error).unwrap_or(&own);
        error_answer(head, message.id.as_ref(), error)
    }

    /// Puts the request into the server's revision, and returns what undoes that in the reply.
    fn translate(
        &self,
        route: &Route<'_>,
        link: &Link,
        message: &Message<'_>,
    ) -> Result<(Outgoing, ReplyFilter), Refusal> {
        let mut outgoing =
            Outgoing { is_own: false, ..Outgoing::own(message.verb.clone(), route.body.clone()) };
        // A client's answer has an id too, but gets no answer in turn.
        let request = message.id.clone().filter(|_| message.method.is_some());
        let mut filter = ReplyFilter::for_request(&route.agent, request);
        if link.is_stateless != self.is_stateless {
            let mut body =
                splice::set(&route.body, &["params", "_meta"], &self.meta_for(link).into());
            if self.is_stateless {
                // Clients that share the server's session may have chosen the same id.
                let id = new_request_id();
                body = body.and_then(|body| splice::set(&body, &["id"], &id));
                filter = filter.for_stateless_client(id, message.label() == "resources/read");
            } else {
                outgoing = outgoing.with_header("mcp-method", message.label().to_owned());
                let tool = route.name.as_ref().filter(|_| message.label() == "tools/call");
                if let Some(schema) = tool.and_then(|tool| {
                    self.gateway.engine.tool_schemas.lock().input(&route.agent, tool)
                }) {
                    let request: Value = serde_json::from_slice(&route.body).unwrap_or_default();
                    outgoing
                        .headers
                        .extend(mirror_arguments(&schema, value_at(&request, "/params/arguments")));
                }
            }
            outgoing.body =
                body.ok_or_else(|| Refusal::bad_request("`params` must be an object"))?.into();
        }
        let has_header =
            self.head.headers.contains_key(NAME_HEADER) && link.is_stateless == self.is_stateless;
        if let Some(name) = route.name.as_ref().filter(|_| has_header || link.is_stateless) {
            outgoing = outgoing.with_header("mcp-name", encode_value(name));
        }
        Ok((outgoing, filter))
    }

    /// The header is replaced on the way to the server, so it is checked here.
    fn check_name_header(&self, name: &str) -> Result<(), Refusal> {
        match self.head.headers.get(NAME_HEADER).map(|it| it.to_str().ok().and_then(decode_value)) {
            Some(given) if given.as_deref() == Some(name) => Ok(()),
            None if !self.is_stateless => Ok(()),
            _ => Err(mismatch("mcp-name")),
        }
    }

    /// The server of a tool or a prompt, and its own name for it.
    async fn find_item<'a>(
        self: &'a Arc<Self>,
        kind: ItemKind,
        public: &'a str,
    ) -> Result<(Name, Cow<'a, str>), Refusal> {
        let (list, noun) =
            if kind == ItemKind::Tool { (&TOOLS, "tool") } else { (&PROMPTS, "prompt") };
        let unknown = || {
            invalid(
                INVALID_PARAMS,
                format!(
                    "there is no {noun} {}: its name must be AGENT__NAME, as in the list",
                    quoted(public)
                ),
            )
        };
        let (agent, name) =
            self.deployment.policy.mcp_names.resolve(kind, public).ok_or_else(unknown)?;
        if let Some(name) = name {
            return Ok((agent.clone(), name.into()));
        }
        let items =
            Box::pin(async { self.fetch_list(agent, self.link(agent).await?, list).await }).await?;
        let mut names = items.iter().filter_map(|item| item.get(list.id)?.as_str());
        Ok((
            agent.clone(),
            names
                .find(|name| public_name(agent, name) == public)
                .ok_or_else(unknown)?
                .to_owned()
                .into(),
        ))
    }

    /// The server whose capabilities name the URI, or else the first that lists it. No other server
    /// gets to see the URI.
    pub(super) async fn find_resource(self: &Arc<Self>, uri: &str) -> Result<Name, Refusal> {
        let (policy, mut candidates) = (&self.deployment.policy, Vec::new());
        for (agent, link) in self.link_all().await {
            let is_named = policy
                .endpoint(&agent)
                .and_then(|it| policy.names_resource(&self.caller.agent, it, uri));
            if is_named == Some(true)
                || (is_named.is_some()
                    && link.as_ref().is_ok_and(|it| it.capabilities.get("resources").is_some()))
            {
                candidates.push((agent, link, is_named == Some(true)));
            }
        }
        if candidates.iter().any(|(.., is_named)| *is_named) {
            candidates.retain(|(.., is_named)| *is_named);
        }
        if let [(only, ..)] = candidates.as_slice() {
            return Ok(only.clone());
        }
        for list in [&RESOURCES, &TEMPLATES] {
            let fits = |listed: &str| {
                listed == uri
                    || (list.id != "uri"
                        && UriPattern::parse(listed).is_ok_and(|it| it.bind(uri).is_some()))
            };
            let found = join_all(candidates.iter().map(|(agent, link, _)| async move {
                let items = self.fetch_list(agent, link.clone().ok()?, list).await.ok()?;
                items
                    .iter()
                    .filter_map(|item| item.get(list.id).and_then(Value::as_str))
                    .any(fits)
                    .then(|| agent.clone())
            }));
            if let Some(agent) = found.await.into_iter().flatten().next() {
                return Ok(agent);
            }
        }
        let code = if self.is_stateless { INVALID_PARAMS } else { RESOURCE_NOT_FOUND };
        Err(invalid(code, "no server that this caller may use has that resource".to_owned()))
    }

    async fn find_task(&self, id: &str) -> Result<Name, Refusal> {
        let (engine, servers) = (&self.gateway.engine, self.servers());
        let found = engine.store.read(|state, now| {
            servers
                .iter()
                .filter(|agent| state.has_task(agent, id, &engine.keys, now))
                .cloned()
                .collect::<Vec<_>>()
        });
        match found.await?.as_slice() {
            [only] => Ok(only.clone()),
            [] => Err(invalid(INVALID_PARAMS, "that task was not found".to_owned())),
            _ => Err(invalid(
                INVALID_PARAMS,
                "several servers have a task with that id, so ask at /AGENT".to_owned(),
            )),
        }
    }
}

fn invalid(code: i32, cause: String) -> Refusal {
    Refusal { rpc_code: Some(code), ..Refusal::not_allowed(cause) }
}
