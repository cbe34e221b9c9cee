//! Merges the streams on which servers send what belongs to no request.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::join_all;
use futures_util::stream::{self, StreamExt};
use http::header::{CACHE_CONTROL, CONTENT_TYPE};
use http::{HeaderValue, Method as Verb, Response, StatusCode};
use http_body_util::{BodyExt, StreamBody};
use hyper::body::Frame;
use reachgate_core::id::Name;
use reachgate_core::json::Object;
use reachgate_core::protocol::sse::{Event, is_event_stream};
use reachgate_core::refusal::{Code, Refusal};
use reachgate_core::state::Link;
use serde_json::{Value, json};
use tokio::sync::mpsc;
use tokio::time::{sleep, timeout};

use super::links::{Outgoing, has_ended};
use super::message::Message;
use super::replies::{ReplyFilter, split_event_id};
use super::session::Session;
use crate::body::Body;

/// The pauses before a stream is opened again, and before a server that is down is tried again.
const REOPEN_DELAY: Duration = Duration::from_secs(1);
const RECONNECT_DELAY: Duration = Duration::from_secs(15);
/// A comment this often shows whether the client is still there, and keeps proxies from closing the stream.
const KEEP_ALIVE_INTERVAL: Duration = Duration::from_secs(30);
const MAX_SUBSCRIBED_URIS: usize = 1000;
/// What a stateless client can subscribe to, and the notification for each.
const TOPICS: [(&str, &str); 4] = [
    ("toolsListChanged", "notifications/tools/list_changed"),
    ("promptsListChanged", "notifications/prompts/list_changed"),
    ("resourcesListChanged", "notifications/resources/list_changed"),
    ("resourceSubscriptions", "notifications/resources/updated"),
];

/// One server's part of a client's stream.
struct Feed {
    session: Arc<Session>,
    agent: Name,
    /// What a stateless client wants of this server.
    topics: Object,
    filter: ReplyFilter,
    events: mpsc::Sender<Bytes>,
    /// Dropped once the server's stream is open, or has failed to open.
    opening: Option<mpsc::Sender<()>>,
    /// Whether the client has listed the tools without this server's.
    has_joined: bool,
}

impl Session {
    pub(super) async fn open_feed(
        self: &Arc<Self>,
        message: &Message<'_>,
    ) -> Result<Response<Body>, Refusal> {
        if let Some(id) = self.head.headers.get("last-event-id").filter(|_| !self.is_stateless) {
            return self.resume(id.as_bytes()).await;
        }
        let mut topics = message.params.notifications.as_deref().cloned().unwrap_or_default();
        topics.retain(|key, value| TOPICS.iter().any(|(topic, _)| topic == key) && *value != false);
        if subscribed_uris(&topics).len() > MAX_SUBSCRIBED_URIS {
            return Err(Refusal::new(
                Code::TooLarge,
                format!("one request can subscribe to at most {MAX_SUBSCRIBED_URIS} resources"),
            ));
        }
        let mut owners = Vec::new();
        for uri in subscribed_uris(&topics) {
            owners.push((self.find_resource(uri.as_str().unwrap_or("")).await?, uri.clone()));
        }
        let wanted = TOPICS
            .iter()
            .filter(|(topic, _)| topics.contains_key(*topic))
            .map(|(_, method)| *method);
        let subscription = message.id.clone().map(|id| (id, wanted.collect::<Vec<_>>()));

        let ((events, mut received), (opening, mut opened)) = (mpsc::channel(1), mpsc::channel(1));
        let feeds = self.servers().into_iter().map(|agent| {
            let mut topics = topics.clone();
            if let Some(uris) = topics.get_mut("resourceSubscriptions") {
                *uris = owners
                    .iter()
                    .filter(|(owner, _)| *owner == agent)
                    .map(|(_, uri)| uri.clone())
                    .collect();
            }
            let filter = ReplyFilter::for_feed(&agent, subscription.clone());
            Feed {
                session: Arc::clone(self),
                agent,
                topics,
                filter,
                events: events.clone(),
                opening: Some(opening.clone()),
                has_joined: false,
            }
            .run()
        });
        let (feeds, mut closing) = (join_all(feeds), self.gateway.closing.subscribe());
        let (filter, mut reloaded) = (
            ReplyFilter::for_feed(&Name::default(), subscription),
            self.gateway.reloaded.subscribe(),
        );
        tokio::spawn(async move {
            // A new grant or pin changes what the client may see.
            let announce_reloads = async {
                while reloaded.changed().await.is_ok() {
                    let _ = events.send(filter.edit_events(list_changes())).await;
                }
            };
            let keep_alive = async {
                while events.send(Bytes::from_static(b":\n\n")).await.is_ok() {
                    sleep(KEEP_ALIVE_INTERVAL).await;
                }
            };
            tokio::select! {
                _ = futures_util::future::join(feeds, keep_alive) => {}
                () = announce_reloads => {}
                () = events.closed() => {}
                _ = closing.wait_for(|closing| *closing) => {}
            }
        });
        drop(opening);
        if self.is_stateless {
            // A change that follows the acknowledgement must reach the client.
            let _ = timeout(self.deployment.limits().list_timeout, opened.recv()).await;
        }
        let acknowledgement = message.id.as_ref().map(|id| {
            let params = json!({"notifications": topics, "_meta": {"io.modelcontextprotocol/subscriptionId": id}});
            notification("notifications/subscriptions/acknowledged", params)
        });
        let frames = stream::iter(acknowledgement)
            .chain(stream::poll_fn(move |context| received.poll_recv(context)));
        let mut response = Response::new(
            StreamBody::new(frames.map(|bytes| Ok(Frame::data(bytes)))).boxed_unsync(),
        );
        let headers = [(CONTENT_TYPE, "text/event-stream"), (CACHE_CONTROL, "no-store")];
        response
            .headers_mut()
            .extend(headers.map(|(name, value)| (name, HeaderValue::from_static(value))));
        Ok(response)
    }

    /// Goes on with the reply to a request whose stream broke off.
    async fn resume(self: &Arc<Self>, event_id: &[u8]) -> Result<Response<Body>, Refusal> {
        let unknown = || Refusal::bad_request("`Last-Event-ID` did not come from this session");
        let (agent, request, event_id) = split_event_id(event_id).ok_or_else(unknown)?;
        let (agent, link) = self.stored.links.get_key_value(agent.as_str()).ok_or_else(unknown)?;
        let outgoing =
            Outgoing::own(Verb::GET, Bytes::new()).with_header("last-event-id", event_id);
        let (response, _) = self.send(agent, link, outgoing).await;
        if has_ended(link, response.status()) {
            return Err(unknown());
        }
        Ok(ReplyFilter::for_request(agent, Some(request)).apply(response, false).await)
    }
}

impl Feed {
    async fn run(mut self) {
        let (session, agent) = (&Arc::clone(&self.session), &self.agent.clone());
        let (mut link, mut stale) = (session.stored.links.get(agent).cloned(), None);
        loop {
            let current = match link.take() {
                Some(link) => link,
                None => match session.connect(agent, stale.clone()).1.await {
                    Ok(link) => {
                        self.has_joined = true;
                        link
                    }
                    Err(_) if !session.is_open().await => return,
                    Err(_) => {
                        self.opening = None;
                        sleep(RECONNECT_DELAY).await;
                        continue;
                    }
                },
            };
            match self.relay(&current).await {
                Ok(()) => sleep(REOPEN_DELAY).await,
                Err(status)
                    if has_ended(&current, status)
                        && stale.is_none()
                        && session.is_open().await
                        && self.is_gone(&current).await =>
                {
                    stale = Some(current);
                    continue;
                }
                Err(status) if status.is_server_error() || status == StatusCode::CONFLICT => {
                    sleep(RECONNECT_DELAY).await
                }
                Err(_) => return,
            }
            (link, stale) = (Some(current), None);
        }
    }

    /// Whether the server has ended the session. One that has no route for the stream says 404 too.
    async fn is_gone(&self, link: &Link) -> bool {
        let ping = self.session.own_request(link, "ping", json!({}));
        has_ended(link, self.session.exchange(&self.agent, link, ping).await.status())
    }

    /// Relays the server's stream until it ends. The error is the status with which it was refused.
    async fn relay(&mut self, link: &Link) -> Result<(), StatusCode> {
        let (session, agent) = (&self.session, &self.agent);
        let outgoing = if link.is_stateless {
            let lists = || {
                TOPICS.iter().take(3).map(|(topic, _)| ((*topic).to_owned(), true.into())).collect()
            };
            let topics = if session.is_stateless { self.topics.clone() } else { lists() };
            session.own_request(link, "subscriptions/listen", json!({"notifications": topics}))
        } else {
            for uri in subscribed_uris(&self.topics) {
                session
                    .exchange(
                        agent,
                        link,
                        session.own_request(link, "resources/subscribe", json!({"uri": uri})),
                    )
                    .await;
            }
            Outgoing::own(Verb::GET, Bytes::new())
        };
        // The client's one request stands for all of these streams.
        let (response, _) = session.send(agent, link, outgoing).await;
        let (status, is_stream) = (response.status(), is_event_stream(&response));
        let mut body = response.into_body();
        // A stateless server begins with its own acknowledgement.
        let first = if is_stream && link.is_stateless { next_bytes(&mut body).await } else { None };
        self.opening = None;
        if std::mem::take(&mut self.has_joined) {
            self.pass_on(list_changes()).await;
        }
        if !is_stream {
            return Err(status);
        }
        self.pass_on(first.unwrap_or_default()).await;
        while let Some(bytes) = next_bytes(&mut body).await {
            self.pass_on(bytes).await;
        }
        Ok(())
    }

    async fn pass_on(&self, events: Bytes) {
        let _ = self.events.send(self.filter.edit_events(events)).await;
    }
}

async fn next_bytes(body: &mut Body) -> Option<Bytes> {
    Some(body.frame().await?.ok()?.into_data().unwrap_or_default())
}

fn list_changes() -> Bytes {
    TOPICS.iter().take(3).flat_map(|(_, method)| notification(method, json!({}))).collect()
}

fn notification(method: &str, params: Value) -> Bytes {
    Event::with_data(
        json!({"jsonrpc": "2.0", "method": method, "params": params}).to_string().into_bytes(),
    )
    .encode()
}

fn subscribed_uris(topics: &Object) -> &[Value] {
    topics.get("resourceSubscriptions").and_then(Value::as_array).map_or(&[], Vec::as_slice)
}
