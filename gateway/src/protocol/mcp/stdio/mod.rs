//! Serves a stdio MCP server as if it spoke streamable HTTP.
//!
//! A stdio server expects one client, so callers never share a process. Each 2025 session gets its
//! own, and so does each pair of caller and end user for requests outside a session.

mod handshake;
mod process;
mod routes;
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
use tokio::sync::watch;

use self::handshake::Handshake;
use self::routes::{Delivery, Inbox, Message};
use self::supervisor::Supervisor;
use super::headers::SESSION;
use crate::config::{Config, Name, Program};
use crate::forward::{Body, Failure, whole};
use crate::protocol::JSON;
use crate::protocol::sse::Event;
use crate::sessions::CallerSessions;

/// Idle processes are stopped because many clients never end their sessions. A client that comes
/// back gets a new process.
const IDLE_LIFE: Duration = Duration::from_secs(600);

/// The processes of one stdio MCP server.
pub(crate) struct Bridge {
    agent: Name,
    program: Arc<Program>,
    servers: Mutex<HashMap<Key, Arc<Supervisor>>>,
    /// Counts live processes: each holds a clone until it has been reaped.
    census: Arc<()>,
    /// Changes whenever a server has been added.
    added: watch::Sender<()>,
}

/// Identifies a process by its caller, its session id, and its end user if there is no session.
type Key = (Name, Option<String>, Option<Name>);

impl Bridge {
    pub(crate) fn new(agent: Name, program: Arc<Program>) -> Arc<Self> {
        let bridge = Arc::new(Self {
            agent,
            program,
            servers: Mutex::default(),
            census: Arc::default(),
            added: watch::Sender::new(()),
        });
        let watched = Arc::downgrade(&bridge);
        tokio::spawn(async move {
            loop {
                tokio::time::sleep(IDLE_LIFE / 10).await;
                let Some(bridge) = watched.upgrade() else { return };
                bridge.servers.lock().retain(|_, server| server.idle_for() < Some(IDLE_LIFE));
            }
        });
        bridge
    }

    /// Answers an HTTP request from the caller's process, and starts that process if necessary.
    pub(crate) async fn send(
        self: &Arc<Self>,
        request: Request<Bytes>,
        caller: &Name,
        subject: Option<&Name>,
        sessions: CallerSessions<'_>,
        config: &Arc<Config>,
    ) -> Result<Response<Body>, Failure> {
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
                None => return Ok(status(StatusCode::NOT_FOUND)),
            }
        }
        match (request.method(), session, known) {
            (&Verb::POST, ..) => self.post(key, saved, request.into_body(), sessions, config).await,
            (&Verb::GET, Some(_), Some(server)) => {
                Ok(events(deliveries(server.process(config).await?.listen())))
            }
            (&Verb::GET, Some(_), None) => {
                let inbox = Arc::clone(self).listen_once_running(key, Arc::clone(config));
                Ok(events(stream::once(inbox).flat_map(stream::iter).flat_map(deliveries)))
            }
            (&Verb::DELETE, Some(_), server) => {
                self.servers.lock().remove(&key);
                if let Some(server) = server {
                    server.stop().await;
                }
                Ok(status(StatusCode::OK))
            }
            _ => Ok(status(StatusCode::METHOD_NOT_ALLOWED)),
        }
    }

    /// Stops every process, and waits until each has gone.
    pub(crate) async fn close(&self) {
        let servers = std::mem::take(&mut *self.servers.lock());
        for server in servers.into_values() {
            server.stop().await;
        }
        while Arc::strong_count(&self.census) > 1 {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    }

    /// Waits for another request to start the server, then listens to it. Clients reopen their
    /// stream whenever it ends, so listening alone must not start a process.
    async fn listen_once_running(self: Arc<Self>, key: Key, config: Arc<Config>) -> Option<Inbox> {
        let mut added = self.added.subscribe();
        loop {
            let server = self.servers.lock().get(&key).cloned();
            match server {
                Some(server) => return Some(server.process(&config).await.ok()?.listen()),
                None => added.changed().await.ok()?,
            }
        }
    }

    /// Sends a message to the server. `saved` is the handshake of a session that currently has no
    /// process.
    async fn post(
        &self,
        mut key: Key,
        saved: Handshake,
        body: Bytes,
        sessions: CallerSessions<'_>,
        config: &Arc<Config>,
    ) -> Result<Response<Body>, Failure> {
        let message =
            Message::read(body).ok_or_else(|| Failure::unsent("the message is not JSON-RPC"))?;
        let opens_session = message.method() == Some("initialize") && key.1.is_none();
        if opens_session {
            let id =
                crate::keys::random::<16>().map_err(|error| Failure::unsent(error.to_string()))?;
            (key.1, key.2) = (Some(crate::text::hex(&id)), None);
        }
        let server = self.server_for(&key, saved, config)?;
        let process = server.process(config).await?;
        let handshake = server.note_handshake(&message);
        let save = || {
            if let (Some(id), Some(json)) = (&key.1, &handshake) {
                sessions.save(id, json);
            }
        };
        let Some(mut inbox) = process.send(&message).await? else {
            save();
            return Ok(status(StatusCode::ACCEPTED));
        };
        let mut response = match inbox.next().await {
            Some(Delivery::Response(json)) => typed(Response::new(whole(json.into())), JSON),
            Some(first) => events(stream::iter([first]).chain(deliveries(inbox))),
            // The client has cancelled it.
            None if process.is_alive() => status(StatusCode::ACCEPTED),
            None => return Err(Failure { sent: true, cause: process.cause_of_end() }),
        };
        save();
        let id = key.1.filter(|_| opens_session).and_then(|id| HeaderValue::try_from(id).ok());
        response.headers_mut().extend(id.map(|id| (http::HeaderName::from_static(SESSION), id)));
        Ok(response)
    }

    /// Routes one request and one line of output, without a process.
    #[cfg(any(test, fuzzing))]
    pub(crate) fn exercise(request: &[u8], output: &[u8]) {
        let shared = Arc::new(Mutex::new(routes::Routes::new(true)));
        let (input, _) = tokio::sync::mpsc::channel(1);
        let message = Message::read(Bytes::copy_from_slice(request));
        let _pending = message.map(|message| routes::Routes::prepare(&shared, &message, &input));
        shared.lock().route(output.to_vec());
    }

    /// Finds or creates the supervisor for `key`. At the process limit, it evicts an idle server of
    /// the caller that has the most.
    fn server_for(
        &self,
        key: &Key,
        handshake: Handshake,
        config: &Config,
    ) -> Result<Arc<Supervisor>, Failure> {
        let (mut servers, limit) = (self.servers.lock(), config.limits.stdio_processes);
        if let Some(server) = servers.get(key) {
            return Ok(Arc::clone(server));
        }
        if servers.len() >= limit {
            let share = |caller: &Name| servers.keys().filter(|key| key.0 == *caller).count();
            // A caller never loses its only server to another caller.
            let yielding = servers
                .iter()
                .filter(|(other, _)| other.0 == key.0 || share(&other.0) > share(&key.0) + 1);
            let idle = yielding.filter_map(|(key, server)| {
                Some(((share(&key.0), server.idle_for()?), key.clone()))
            });
            let (_, oldest) = idle.max().ok_or_else(|| {
                Failure::unsent(format!("all {limit} of its processes are in use"))
            })?;
            servers.remove(&oldest);
        }
        let (agent, program) = (self.agent.clone(), Arc::clone(&self.program));
        let census = Arc::downgrade(&self.census);
        let server = Arc::new(Supervisor::new(agent, program, key.1.is_some(), census, handshake));
        servers.insert(key.clone(), Arc::clone(&server));
        self.added.send_replace(());
        Ok(server)
    }
}

fn deliveries(inbox: Inbox) -> impl Stream<Item = Delivery> {
    stream::unfold(inbox, |mut inbox| async { Some((inbox.next().await?, inbox)) })
}

fn events(deliveries: impl Stream<Item = Delivery> + Send + 'static) -> Response<Body> {
    let frames = deliveries.map(|delivery| {
        let (Delivery::Response(json) | Delivery::Other(json)) = delivery;
        Ok(Frame::data(Event::with_data(json).encode()))
    });
    typed(Response::new(BodyExt::boxed_unsync(StreamBody::new(frames))), "text/event-stream")
}

fn typed(mut response: Response<Body>, content_type: &'static str) -> Response<Body> {
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
    response
}

fn status(status: StatusCode) -> Response<Body> {
    let mut response = Response::new(whole(Bytes::new()));
    *response.status_mut() = status;
    response
}
