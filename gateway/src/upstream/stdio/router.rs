//! Multiplexes many HTTP exchanges over one process's stdin and stdout.
//!
//! Two clients may choose the same request id or progress token, so the gateway replaces both with
//! a number of its own, and restores them in the replies.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use parking_lot::Mutex;
use reachgate_core::protocol::{lenient, splice};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::sync::mpsc;

const SUBSCRIPTION: &str = "io.modelcontextprotocol/subscriptionId";
/// How many messages may wait for a caller to read them, or for a stream to carry them.
const BACKLOG: usize = 8;
/// A task that nobody has asked about for this long no longer keeps its process running.
const TASK_IDLE_TIMEOUT: Duration = Duration::from_secs(3600);
const MAX_TASKS: usize = 100;
const MAX_TASK_ID_LEN: usize = 2048;
/// How long a cancelled request is assumed to keep running.
const CANCEL_GRACE_PERIOD: Duration = Duration::from_secs(300);

/// A JSON-RPC message, and the parts of it that routing needs.
#[derive(Clone)]
pub(super) struct Message {
    json: Bytes,
    head: Head,
    /// Whether it is the gateway's own request. What the server has for its client must take another stream.
    pub(super) is_from_gateway: bool,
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

/// The parts of a result or a notification that describe a task.
#[derive(Deserialize)]
struct TaskMessage {
    result: Option<TaskFields>,
    params: Option<TaskFields>,
}

#[derive(Deserialize)]
struct TaskFields {
    task: Option<Box<TaskFields>>,
    #[serde(rename = "taskId")]
    task_id: Option<String>,
    status: Option<String>,
}

impl Message {
    pub(super) fn read(json: Bytes) -> Option<Self> {
        let head = serde_json::from_str(std::str::from_utf8(&json).ok()?)
            .ok()
            .filter(|_| json.trim_ascii_start().starts_with(b"{"))?;
        Some(Self { json, head, is_from_gateway: false })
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

/// A message from the server, ready to send to a caller.
pub(super) enum Delivery {
    Response(Vec<u8>),
    /// A notification, or a request of the server's.
    Other(Vec<u8>),
}

/// Tracks one process's pending requests, and routes each line of its output to one of them.
pub(super) struct Router {
    /// Whether the process serves one session. If not, its requests are unrelated to each other.
    is_session: bool,
    last_number: u64,
    pending: BTreeMap<u64, PendingRequest>,
    listener: Option<mpsc::Sender<Delivery>>,
    backlog: VecDeque<Delivery>,
    /// When a caller last hung up on a request, which may still be running.
    last_disconnect: Option<Instant>,
    /// The tasks that the process works on between requests, with when each was last heard of.
    tasks: BTreeMap<String, Instant>,
    /// Why the process ended, if it has.
    pub(super) exit_cause: Option<String>,
}

/// A request that awaits its response, with the client's own id and progress token.
struct PendingRequest {
    id: Value,
    progress_token: Option<Value>,
    is_subscription: bool,
    is_from_gateway: bool,
    inbox: mpsc::Sender<Delivery>,
}

/// Receives the server's messages for one exchange. It closes after the response, or when the
/// process ends.
pub(super) struct Inbox {
    deliveries: mpsc::Receiver<Delivery>,
    request: Option<CancelHandle>,
}

/// What an inbox needs to cancel its request when it is dropped.
struct CancelHandle {
    number: u64,
    router: Arc<Mutex<Router>>,
    /// The process's input. Holding it also keeps the process running until it has answered.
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
        let Some(CancelHandle { number, router, input }) = self.request.take() else { return };
        let mut router = router.lock();
        if router.pending.remove(&number).is_some() && !router.is_session {
            router.last_disconnect = Some(Instant::now());
            let cancel = json!({"jsonrpc": "2.0", "method": "notifications/cancelled", "params": {"requestId": number}});
            let _ = input.try_send(cancel.to_string().into_bytes());
        }
    }
}

impl Router {
    pub(super) fn new(is_session: bool) -> Self {
        Self {
            is_session,
            last_number: 0,
            pending: BTreeMap::new(),
            listener: None,
            backlog: VecDeque::new(),
            last_disconnect: None,
            tasks: BTreeMap::new(),
            exit_cause: None,
        }
    }

    /// Registers an outgoing message. Returns the line to write to the process, if any, and an
    /// inbox if the message is a request.
    pub(super) fn register(
        shared: &Arc<Mutex<Self>>,
        message: &Message,
        input: &mpsc::Sender<Vec<u8>>,
    ) -> Result<(Option<Vec<u8>>, Option<Inbox>), String> {
        let mut router = shared.lock();
        if let Some(cause) = &router.exit_cause {
            return Err(cause.clone());
        }
        let Head { id, method, params } = message.head.clone();
        let params = params.unwrap_or_default();
        let (Some(id), Some(method)) = (id, &method) else {
            return Ok(match method.as_deref() {
                Some("notifications/cancelled") => {
                    (router.cancel(message, params.request_id.as_ref()), None)
                }
                _ => (Some(message.json.to_vec()), None),
            });
        };
        router.last_number += 1;
        let number = router.last_number;
        let progress_token = params.meta.and_then(|meta| meta.progress_token);
        let mut line = splice::set(&message.json, &["id"], &number.into());
        if progress_token.is_some() {
            line = line.and_then(|line| {
                splice::set(&line, &["params", "_meta", "progressToken"], &number.into())
            });
        }
        let line = line.ok_or("the message is not JSON-RPC")?;
        let is_from_gateway = message.is_from_gateway;
        let (inbox, deliveries) = if is_from_gateway { mpsc::channel(1) } else { router.channel() };
        let is_subscription = method == "subscriptions/listen";
        router.pending.insert(
            number,
            PendingRequest { id, progress_token, is_subscription, is_from_gateway, inbox },
        );
        Ok((
            Some(line),
            Some(Inbox {
                deliveries,
                request: Some(CancelHandle {
                    number,
                    router: Arc::clone(shared),
                    input: input.clone(),
                }),
            }),
        ))
    }

    fn cancel(&mut self, message: &Message, id: Option<&Value>) -> Option<Vec<u8>> {
        let (&number, _) =
            self.pending.iter().find(|(_, pending)| self.is_session && Some(&pending.id) == id)?;
        self.pending.remove(&number);
        splice::set(&message.json, &["params", "requestId"], &number.into())
    }

    /// Opens the session's own stream, for messages that belong to no request.
    pub(super) fn listen(&mut self) -> Inbox {
        let (listener, deliveries) = self.channel();
        self.listener = if self.exit_cause.is_none() { Some(listener) } else { None };
        Inbox { deliveries, request: None }
    }

    /// Opens a stream, and moves the backlog into it.
    fn channel(&mut self) -> (mpsc::Sender<Delivery>, mpsc::Receiver<Delivery>) {
        let (sender, receiver) = mpsc::channel(BACKLOG);
        for delivery in self.backlog.drain(..) {
            let _ = sender.try_send(delivery);
        }
        (sender, receiver)
    }

    /// Returns the inbox for a line from the process, and the message with the client's own id or
    /// token restored. Lines that are not JSON-RPC, such as a banner, are dropped.
    pub(super) fn route(&mut self, line: Vec<u8>) -> Option<(mpsc::Sender<Delivery>, Delivery)> {
        let line = Bytes::from(line);
        let Message { json, head, .. } = Message::read(line.clone())
            .or_else(|| Message::read(lenient::parse(&line)?.value.to_string().into()))?;
        self.track_task(&json);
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

    /// Routes a message that names no request. In a session, any stream will do. Outside one, the
    /// message could be meant for another chain, so it goes to a request only if no other is
    /// running.
    fn route_unaddressed(&mut self, json: Vec<u8>) -> Option<(mpsc::Sender<Delivery>, Delivery)> {
        let mut requests = self
            .pending
            .values()
            .filter(|pending| !pending.is_subscription && !pending.is_from_gateway);
        let is_alone = self.last_disconnect.is_none_or(|when| when.elapsed() > CANCEL_GRACE_PERIOD);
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
        !self.pending.is_empty()
            || self.tasks.values().any(|last_seen| last_seen.elapsed() < TASK_IDLE_TIMEOUT)
    }

    fn track_task(&mut self, json: &[u8]) -> Option<()> {
        let message: TaskMessage = serde_json::from_slice(json).ok()?;
        let fields = message.result.or(message.params)?;
        let task = match fields.task {
            Some(inner) => *inner,
            None => fields,
        };
        let id = task.task_id.filter(|id| id.len() <= MAX_TASK_ID_LEN)?;
        self.tasks
            .retain(|known, last_seen| *known != id && last_seen.elapsed() < TASK_IDLE_TIMEOUT);
        let is_running = matches!(task.status?.as_str(), "working" | "input_required");
        if is_running && self.tasks.len() < MAX_TASKS {
            self.tasks.insert(id, Instant::now());
        }
        Some(())
    }

    pub(super) fn end(&mut self, cause: String) {
        self.exit_cause = Some(cause);
        self.pending.clear();
        self.listener = None;
    }
}
