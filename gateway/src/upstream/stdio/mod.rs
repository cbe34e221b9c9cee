//! Serves a stdio MCP server as if it spoke streamable HTTP.
//!
//! A stdio server expects one client, so callers never share a process. Each 2025 session gets its
//! own, and so does each pair of caller and end user for requests outside a session.

mod handshake;
mod log;
mod process;
mod router;
mod supervisor;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::{Stream, StreamExt, stream};
use http::header::CONTENT_TYPE;
use http::{HeaderValue, Method as Verb, Request, Response, StatusCode};
use http_body_util::{BodyExt, StreamBody};
use hyper::body::Frame;
use parking_lot::Mutex;
use reachgate_core::fast_hash::FastSet;
use reachgate_core::id::Name;
use reachgate_core::protocol::JSON;
use reachgate_core::protocol::mcp::headers::SESSION;
use reachgate_core::protocol::sse::Event;
use tokio::sync::watch;

use self::handshake::Handshake;
use self::router::{Delivery, Inbox, Message};
use self::supervisor::Supervisor;
use super::{OwnRequest, SendError};
use crate::body::{Body, full_body};
use crate::engine::CallContext;
use crate::settings::{Deployment, Program};

/// Idle processes are stopped because many clients never end their sessions. A client that comes
/// back gets a new process.
const IDLE_TIMEOUT: Duration = Duration::from_secs(600);

/// How many of a caller's latest sessions keep their processes after their calls have ended. A caller
/// that does come back to its sessions shows that with one of these.
const KEPT_ABANDONED_SESSIONS: usize = 2;

/// The processes of one stdio MCP server.
pub(crate) struct StdioBridge {
    agent: Name,
    program: Arc<Program>,
    servers: Mutex<HashMap<ProcessKey, Arc<Supervisor>>>,
    /// The callers that have been seen to use a session beyond the call for which they opened it.
    keeps_sessions: Mutex<FastSet<Name>>,
    /// Counts live processes: each holds a clone until it has been reaped.
    live_processes: Arc<()>,
    /// Changes whenever a server has been added.
    server_added: watch::Sender<()>,
}

/// Identifies a process by its caller, its session id, and its end user if there is no session.
type ProcessKey = (Name, Option<String>, Option<Name>);

impl StdioBridge {
    pub(crate) fn new(agent: Name, program: Arc<Program>) -> Arc<Self> {
        let bridge = Arc::new(Self {
            agent,
            program,
            servers: Mutex::default(),
            keeps_sessions: Mutex::default(),
            live_processes: Arc::default(),
            server_added: watch::Sender::new(()),
        });
        let weak = Arc::downgrade(&bridge);
        tokio::spawn(async move {
            loop {
                tokio::time::sleep(IDLE_TIMEOUT / 10).await;
                let Some(bridge) = weak.upgrade() else { return };
                bridge.servers.lock().retain(|_, server| server.idle_for() < Some(IDLE_TIMEOUT));
            }
        });
        bridge
    }

    /// Answers an HTTP request from the caller's process, and starts that process if necessary.
    pub(crate) async fn send(
        self: &Arc<Self>,
        request: Request<Bytes>,
        call: &CallContext,
    ) -> Result<Response<Body>, SendError> {
        let (caller, subject) = (&call.caller, call.chain.user.subject.as_ref());
        let (sessions, deployment) = (call.sessions(), &call.deployment);
        let session = request.headers().get(SESSION).and_then(|id| id.to_str().ok());
        let key = (
            caller.clone(),
            session.map(str::to_owned),
            subject.filter(|_| session.is_none()).cloned(),
        );
        let known = self.servers.lock().get(&key).cloned();
        let mut saved = Handshake::default();
        if known.is_none()
            && let Some(id) = session
        {
            match sessions.load(id).and_then(|json| serde_json::from_slice(&json).ok()) {
                Some(handshake) => saved = handshake,
                None => return Ok(empty_response(StatusCode::NOT_FOUND)),
            }
            if request.method() == Verb::POST {
                tracing::info!(
                    "`{}`: a session of `{caller}` goes on in a new process",
                    self.agent
                );
            }
        }
        match (request.method(), session, known) {
            (&Verb::POST, ..) => self.post(key, saved, request, call).await,
            (&Verb::GET, Some(_), Some(server)) => Ok(event_stream_response(delivery_stream(
                server.ensure_running(deployment).await?.listen(),
            ))),
            (&Verb::GET, Some(_), None) => {
                let inbox = Arc::clone(self).listen_once_running(key, Arc::clone(deployment));
                Ok(event_stream_response(
                    stream::once(inbox).flat_map(stream::iter).flat_map(delivery_stream),
                ))
            }
            (&Verb::DELETE, Some(_), server) => {
                self.servers.lock().remove(&key);
                if let Some(server) = server {
                    server.stop().await;
                }
                Ok(empty_response(StatusCode::OK))
            }
            _ => Ok(empty_response(StatusCode::METHOD_NOT_ALLOWED)),
        }
    }

    pub(crate) fn process_count(&self) -> usize {
        self.servers.lock().len()
    }

    /// Stops the processes of the sessions that the caller opened for calls that have ended. Some
    /// frameworks open a session for each request, and never end one.
    async fn stop_abandoned(&self, call: &CallContext) {
        if self.keeps_sessions.lock().contains(&call.caller) {
            return;
        }
        let mut idle = Vec::new();
        for (key, server) in
            self.servers.lock().iter().filter(|(key, _)| key.0 == call.caller && key.1.is_some())
        {
            idle.extend(server.idle_for().zip(server.parent()).map(|it| (it, key.clone())));
        }
        idle.sort_by_key(|((time, _), _)| *time);
        let read = call.engine.store.read(|state, now| {
            let ended =
                idle.iter().filter(|((_, parent), _)| state.open_call(*parent, now).is_none());
            ended.map(|(_, key)| key).skip(KEPT_ABANDONED_SESSIONS).collect::<Vec<_>>()
        });
        for key in read.await.unwrap_or_default() {
            self.servers.lock().remove(key);
            tracing::info!(
                "`{}`: stopped the process of a session that `{}` seems to have left",
                self.agent,
                key.0
            );
        }
    }

    /// Stops every process, and waits until each has gone.
    pub(crate) async fn close(&self) {
        let servers = std::mem::take(&mut *self.servers.lock());
        for server in servers.into_values() {
            server.stop().await;
        }
        while Arc::strong_count(&self.live_processes) > 1 {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    }

    /// Waits for another request to start the server, then listens to it. Clients reopen their
    /// stream whenever it ends, so listening alone must not start a process.
    async fn listen_once_running(
        self: Arc<Self>,
        key: ProcessKey,
        deployment: Arc<Deployment>,
    ) -> Option<Inbox> {
        let mut added = self.server_added.subscribe();
        loop {
            let server = self.servers.lock().get(&key).cloned();
            match server {
                Some(server) => {
                    return Some(server.ensure_running(&deployment).await.ok()?.listen());
                }
                None => added.changed().await.ok()?,
            }
        }
    }

    /// Sends a message to the server. `saved` is the handshake of a session that currently has no
    /// process.
    async fn post(
        &self,
        mut key: ProcessKey,
        saved: Handshake,
        request: Request<Bytes>,
        call: &CallContext,
    ) -> Result<Response<Body>, SendError> {
        let (sessions, deployment) = (call.sessions(), &call.deployment);
        let mut message = Message::read(request.body().clone())
            .ok_or_else(|| SendError::unsent("the message is not JSON-RPC"))?;
        message.is_from_gateway = request.extensions().get::<OwnRequest>().is_some();
        let opens_session = message.method() == Some("initialize") && key.1.is_none();
        if opens_session {
            let id = reachgate_core::keys::random_bytes::<16>()
                .map_err(|error| SendError::unsent(error.to_string()))?;
            (key.1, key.2) = (Some(reachgate_core::text::hex(&id)), None);
            self.stop_abandoned(call).await;
        }
        let server = self.server_for(&key, saved, deployment)?;
        if server.note_parent(call.parent) {
            self.keeps_sessions.lock().insert(call.caller.clone());
        }
        let process = server.ensure_running(deployment).await?;
        process.prepare_for(call)?;
        let handshake = server.record_handshake(&message);
        let save = || {
            if let (Some(id), Some(json)) = (&key.1, &handshake) {
                sessions.save(id, json);
            }
        };
        let Some(mut inbox) = process.send(&message).await? else {
            save();
            return Ok(empty_response(StatusCode::ACCEPTED));
        };
        let mut response = match inbox.next().await {
            Some(Delivery::Response(json)) => {
                with_content_type(Response::new(full_body(json.into())), JSON)
            }
            Some(first) => {
                event_stream_response(stream::iter([first]).chain(delivery_stream(inbox)))
            }
            // The client has cancelled it.
            None if process.is_alive() => empty_response(StatusCode::ACCEPTED),
            None => return Err(SendError { sent: true, cause: process.exit_cause() }),
        };
        save();
        let id = key.1.filter(|_| opens_session).and_then(|id| HeaderValue::try_from(id).ok());
        response.headers_mut().extend(id.map(|id| (http::HeaderName::from_static(SESSION), id)));
        Ok(response)
    }

    /// Routes one request and one line of output, without a process.
    #[cfg(any(test, fuzzing))]
    pub(crate) fn fuzz_routing(request: &[u8], output: &[u8]) {
        let shared = Arc::new(Mutex::new(router::Router::new(true)));
        let (input, _) = tokio::sync::mpsc::channel(1);
        let message = Message::read(Bytes::copy_from_slice(request));
        let _pending = message.map(|message| router::Router::register(&shared, &message, &input));
        shared.lock().route(output.to_vec());
    }

    /// Finds or creates the supervisor for `key`. At the process limit, it evicts an idle server of
    /// the caller that has the most.
    fn server_for(
        &self,
        key: &ProcessKey,
        handshake: Handshake,
        deployment: &Deployment,
    ) -> Result<Arc<Supervisor>, SendError> {
        let (mut servers, limit) = (self.servers.lock(), deployment.limits().stdio_processes);
        if let Some(server) = servers.get(key) {
            return Ok(Arc::clone(server));
        }
        if servers.len() >= limit {
            let process_count =
                |caller: &Name| servers.keys().filter(|key| key.0 == *caller).count();
            // A caller never loses its only server to another caller.
            let evictable = servers.iter().filter(|(other, _)| {
                other.0 == key.0 || process_count(&other.0) > process_count(&key.0) + 1
            });
            let idle = evictable.filter_map(|(key, server)| {
                Some(((process_count(&key.0), server.idle_for()?), key.clone()))
            });
            let (_, oldest) = idle.max().ok_or_else(|| {
                SendError::unsent(format!("all {limit} of its processes are in use"))
            })?;
            servers.remove(&oldest);
            tracing::warn!(
                "`{}` has {limit} processes, which is `limits.stdio_processes`, so an idle one of `{}` is stopped",
                self.agent,
                oldest.0
            );
        }
        let (agent, program) = (self.agent.clone(), Arc::clone(&self.program));
        let live_processes = Arc::downgrade(&self.live_processes);
        let server =
            Arc::new(Supervisor::new(agent, program, key.1.is_some(), live_processes, handshake));
        servers.insert(key.clone(), Arc::clone(&server));
        self.server_added.send_replace(());
        Ok(server)
    }
}

fn delivery_stream(inbox: Inbox) -> impl Stream<Item = Delivery> {
    stream::unfold(inbox, |mut inbox| async { Some((inbox.next().await?, inbox)) })
}

fn event_stream_response(
    deliveries: impl Stream<Item = Delivery> + Send + 'static,
) -> Response<Body> {
    let frames = deliveries.map(|delivery| {
        let (Delivery::Response(json) | Delivery::Other(json)) = delivery;
        Ok(Frame::data(Event::with_data(json).encode()))
    });
    with_content_type(
        Response::new(BodyExt::boxed_unsync(StreamBody::new(frames))),
        "text/event-stream",
    )
}

fn with_content_type(mut response: Response<Body>, content_type: &'static str) -> Response<Body> {
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
    response
}

fn empty_response(status: StatusCode) -> Response<Body> {
    let mut response = Response::new(full_body(Bytes::new()));
    *response.status_mut() = status;
    response
}
