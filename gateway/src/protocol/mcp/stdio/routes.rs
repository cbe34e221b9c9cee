//! Many HTTP exchanges on one pair of streams: which of them does each line belong to?
//!
//! Clients choose ids and progress tokens on their own, and two may choose the same, so the
//! process sees a number of ours in place of both.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use parking_lot::Mutex;
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::sync::mpsc;

use crate::protocol::{lenient, splice};

const SUBSCRIPTION: &str = "io.modelcontextprotocol/subscriptionId";
/// Messages that wait for a caller to read them, or for a stream to carry them.
const BACKLOG: usize = 8;
/// A task that nobody has asked about for this long no longer keeps its process running.
const LONGEST_TASK: Duration = Duration::from_secs(3600);
const MOST_TASKS: usize = 100;
const LONGEST_ID: usize = 2048;
const TIME_TO_CANCEL: Duration = Duration::from_secs(300);

/// A JSON-RPC message, and the parts of it that routing needs.
#[derive(Clone)]
pub(super) struct Message {
    json: Bytes,
    head: Head,
}

#[derive(Clone, Deserialize)]
struct Head {
    id: Option<Value>,
    method: Option<String>,
    params: Option<Params>,
}

#[derive(Clone, Default, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Params {
    request_id: Option<Value>,
    progress_token: Option<Value>,
    #[serde(rename = "_meta")]
    meta: Option<Meta>,
}

#[derive(Clone, Default, Deserialize)]
struct Meta {
    #[serde(rename = "progressToken")]
    progress_token: Option<Value>,
    #[serde(rename = "io.modelcontextprotocol/subscriptionId")]
    subscription: Option<Value>,
}

/// A result or a notification, as far as it describes a task.
#[derive(Deserialize)]
struct TaskMessage {
    result: Option<TaskHolder>,
    params: Option<TaskHolder>,
}

#[derive(Deserialize)]
struct TaskHolder {
    task: Option<Box<TaskHolder>>,
    #[serde(rename = "taskId")]
    task_id: Option<String>,
    status: Option<String>,
}

impl Message {
    pub(super) fn read(json: Bytes) -> Option<Self> {
        let head = serde_json::from_str(std::str::from_utf8(&json).ok()?)
            .ok()
            .filter(|_| json.trim_ascii_start().starts_with(b"{"))?;
        Some(Self { json, head })
    }

    pub(super) fn method(&self) -> Option<&str> {
        self.head.method.as_deref()
    }

    pub(super) fn id(&self) -> Option<&Value> {
        self.head.id.as_ref()
    }

    pub(super) fn json(&self) -> &[u8] {
        &self.json
    }
}

pub(super) enum Delivery {
    Response(Vec<u8>),
    /// A notification, or a request of the server's.
    Other(Vec<u8>),
}

pub(super) struct Routes {
    /// Without a session, the process serves requests that know nothing of each other.
    is_session: bool,
    last_number: u64,
    pending: BTreeMap<u64, Pending>,
    listener: Option<mpsc::Sender<Delivery>>,
    backlog: VecDeque<Delivery>,
    /// When a caller last hung up on a request, which may still be running.
    abandoned: Option<Instant>,
    /// The tasks that the process works on between requests, with when each was last heard of.
    tasks: BTreeMap<String, Instant>,
    pub(super) ended: Option<String>,
}

struct Pending {
    id: Value,
    progress_token: Option<Value>,
    is_subscription: bool,
    inbox: mpsc::Sender<Delivery>,
}

/// What the server sends for one exchange. It ends after the response, or with the process.
pub(super) struct Inbox {
    deliveries: mpsc::Receiver<Delivery>,
    request: Option<Request>,
}

struct Request {
    number: u64,
    routes: Arc<Mutex<Routes>>,
    /// Also keeps the process running until it has answered.
    input: mpsc::Sender<Vec<u8>>,
}

impl Inbox {
    pub(super) async fn next(&mut self) -> Option<Delivery> {
        self.deliveries.recv().await
    }
}

impl Drop for Inbox {
    /// Without a session, hanging up is how a client cancels.
    fn drop(&mut self) {
        let Some(Request { number, routes, input }) = self.request.take() else { return };
        let mut routes = routes.lock();
        if routes.pending.remove(&number).is_some() && !routes.is_session {
            routes.abandoned = Some(Instant::now());
            let cancel = json!({"jsonrpc": "2.0", "method": "notifications/cancelled", "params": {"requestId": number}});
            let _ = input.try_send(cancel.to_string().into_bytes());
        }
    }
}

impl Routes {
    pub(super) fn new(is_session: bool) -> Self {
        Self {
            is_session,
            last_number: 0,
            pending: BTreeMap::new(),
            listener: None,
            backlog: VecDeque::new(),
            abandoned: None,
            tasks: BTreeMap::new(),
            ended: None,
        }
    }

    /// The line for the process, if it should get one, and the inbox, if `message` is a request.
    pub(super) fn prepare(
        shared: &Arc<Mutex<Self>>,
        message: &Message,
        input: &mpsc::Sender<Vec<u8>>,
    ) -> Result<(Option<Vec<u8>>, Option<Inbox>), String> {
        let mut routes = shared.lock();
        routes.ended.clone().map_or(Ok(()), Err)?;
        let Head { id, method, params } = message.head.clone();
        let params = params.unwrap_or_default();
        let (Some(id), Some(method)) = (id, &method) else {
            return Ok(match method.as_deref() {
                Some("notifications/cancelled") => {
                    (routes.cancel(message, params.request_id.as_ref()), None)
                }
                _ => (Some(message.json.to_vec()), None),
            });
        };
        routes.last_number += 1;
        let number = routes.last_number;
        let progress_token = params.meta.and_then(|meta| meta.progress_token);
        let mut line = splice::set(&message.json, &["id"], &number.into());
        if progress_token.is_some() {
            line = line.and_then(|line| {
                splice::set(&line, &["params", "_meta", "progressToken"], &number.into())
            });
        }
        let line = line.ok_or("the message is not JSON-RPC")?;
        let (inbox, deliveries) = routes.channel();
        let is_subscription = method == "subscriptions/listen";
        routes.pending.insert(number, Pending { id, progress_token, is_subscription, inbox });
        Ok((
            Some(line),
            Some(Inbox {
                deliveries,
                request: Some(Request { number, routes: Arc::clone(shared), input: input.clone() }),
            }),
        ))
    }

    fn cancel(&mut self, message: &Message, id: Option<&Value>) -> Option<Vec<u8>> {
        let (&number, _) =
            self.pending.iter().find(|(_, pending)| self.is_session && Some(&pending.id) == id)?;
        self.pending.remove(&number);
        splice::set(&message.json, &["params", "requestId"], &number.into())
    }

    pub(super) fn listen(&mut self) -> Inbox {
        let (listener, deliveries) = self.channel();
        self.listener = Some(listener).filter(|_| self.ended.is_none());
        Inbox { deliveries, request: None }
    }

    /// A new stream, which begins with whatever has been waiting for one.
    fn channel(&mut self) -> (mpsc::Sender<Delivery>, mpsc::Receiver<Delivery>) {
        let (sender, receiver) = mpsc::channel(BACKLOG);
        self.backlog.drain(..).for_each(|delivery| drop(sender.try_send(delivery)));
        (sender, receiver)
    }

    /// Where a line from the process goes, with the client's own id or token back in it.
    /// Lines that are not JSON-RPC, such as a banner, go nowhere.
    pub(super) fn route(&mut self, line: Vec<u8>) -> Option<(mpsc::Sender<Delivery>, Delivery)> {
        let line = Bytes::from(line);
        let Message { json, head } = Message::read(line.clone())
            .or_else(|| Message::read(lenient::parse(&line)?.value.to_string().into()))?;
        self.note_task(&json);
        if head.method.is_none() {
            let pending = self.pending.remove(&head.id?.as_u64()?)?;
            let mut json = splice::set(&json, &["id"], &pending.id)?;
            if pending.is_subscription && !json.windows(7).any(|key| key == b"\"error\"") {
                json = splice::set(&json, &["result", "_meta", SUBSCRIPTION], &pending.id)?;
            }
            return Some((pending.inbox, Delivery::Response(json)));
        }
        let params = head.params.unwrap_or_default();
        let (pending, json) = if let Some(number) = params.progress_token {
            let pending = self.pending.get(&number.as_u64()?)?;
            (
                pending,
                splice::set(&json, &["params", "progressToken"], pending.progress_token.as_ref()?)?,
            )
        } else if let Some(number) = params.meta.and_then(|meta| meta.subscription) {
            let pending = self.pending.get(&number.as_u64()?)?;
            (pending, splice::set(&json, &["params", "_meta", SUBSCRIPTION], &pending.id)?)
        } else {
            return self.route_unaddressed(json.to_vec());
        };
        Some((pending.inbox.clone(), Delivery::Other(json)))
    }

    /// Any stream of a session will do. Without one, it could be meant for another chain.
    fn route_unaddressed(&mut self, json: Vec<u8>) -> Option<(mpsc::Sender<Delivery>, Delivery)> {
        let mut requests = self.pending.values().filter(|pending| !pending.is_subscription);
        let is_alone = self.abandoned.is_none_or(|when| when.elapsed() > TIME_TO_CANCEL);
        let request =
            requests.next().filter(|_| self.is_session || (is_alone && requests.next().is_none()));
        let listener = self.listener.as_ref().filter(|listener| !listener.is_closed());
        match request.map(|pending| &pending.inbox).or(listener) {
            Some(inbox) => return Some((inbox.clone(), Delivery::Other(json))),
            None if self.is_session && self.backlog.len() < BACKLOG => {
                self.backlog.push_back(Delivery::Other(json))
            }
            None => {}
        }
        None
    }

    pub(super) fn is_busy(&self) -> bool {
        !self.pending.is_empty() || self.tasks.values().any(|heard| heard.elapsed() < LONGEST_TASK)
    }

    fn note_task(&mut self, json: &[u8]) -> Option<()> {
        let message: TaskMessage = serde_json::from_slice(json).ok()?;
        let holder = message.result.or(message.params)?;
        let task = match holder.task {
            Some(inner) => *inner,
            None => holder,
        };
        let id = task.task_id.filter(|id| id.len() <= LONGEST_ID)?;
        self.tasks.retain(|known, heard| *known != id && heard.elapsed() < LONGEST_TASK);
        let is_running = matches!(task.status?.as_str(), "working" | "input_required");
        self.tasks
            .extend((is_running && self.tasks.len() < MOST_TASKS).then(|| (id, Instant::now())));
        Some(())
    }

    pub(super) fn end(&mut self, cause: String) {
        self.ended = Some(cause);
        self.pending.clear();
        self.listener = None;
    }
}
