//! Waits for a reply to begin. For a write, it goes on waiting after the caller has left or timed
//! out, so that the reply can be recorded as evidence.

use std::sync::Arc;

use http::Response;
use reachgate_core::call::Handle;
use reachgate_core::catalog::{Endpoint, Method};
use reachgate_core::protocol::sse::json_messages;
use reachgate_core::protocol::{CallStatus, CallerView, Signal};
use reachgate_core::record::Outcome;
use reachgate_core::refusal::{Code, Refusal};
use reachgate_core::text;
use tokio::runtime::Handle as Runtime;
use tokio::sync::{OwnedSemaphorePermit, watch};
use tokio::time::{Instant, timeout_at};

use super::forward::timeout_refusal;
use super::relay::collect_body;
use crate::body::Body;
use crate::engine::{CallProgress, InFlightCall, LateReplyRecorder};
use crate::gateway::Gateway;
use crate::proxy::reply_memory::ReplyMemory;
use crate::upstream::{ResponseFuture, SendError, UpstreamCall};

/// A request whose reply has not begun. If it is dropped in that state, the caller has left, and it
/// settles the call.
pub(super) struct AwaitedReply<'a> {
    pub(super) gateway: &'a Gateway,
    pub(super) call: &'a mut InFlightCall,
    pub(super) upstream: &'a Arc<UpstreamCall>,
    pub(super) deadline: Instant,
    /// The request, for as long as it is under way.
    pub(super) sending: Option<ResponseFuture<'static>>,
}

/// Waits in the background for a reply that the caller will not get.
struct LateReplyWatcher {
    upstream: Arc<UpstreamCall>,
    sending: ResponseFuture<'static>,
    deadline: Instant,
    recorder: LateReplyRecorder,
    closing: watch::Receiver<bool>,
    memory: ReplyMemory,
    _permit: OwnedSemaphorePermit,
}

impl AwaitedReply<'_> {
    /// Waits until the reply begins. If the connection fails or the deadline passes first, it
    /// settles the call and returns the refusal.
    pub(super) async fn wait(mut self) -> Result<Response<Body>, Refusal> {
        let reply = match &mut self.sending {
            Some(sending) => timeout_at(self.deadline, sending).await.ok(),
            None => None,
        };
        let Some(reply) = reply else { return Err(self.time_out()) };
        (self.sending, self.call.progress) = (None, CallProgress::Replied);
        reply.map_err(|SendError { sent, cause }| {
            let (outcome, what) = if sent {
                (Outcome::Unknown, "broke off the connection")
            } else {
                (Outcome::NotDispatched, "cannot be reached")
            };
            let cause = format!("`{}` {what}: {cause}", self.call.context.endpoint.agent);
            self.call.settle_as_failed(outcome, Refusal::new(Code::NetworkError, cause))
        })
    }

    fn time_out(&mut self) -> Refusal {
        let watcher = self.stop_waiting(false);
        let was_sent = self.call.progress == CallProgress::Sent;
        let outcome = if was_sent { Outcome::Unknown } else { Outcome::NotDispatched };
        let refusal = self.call.settle_as_failed(outcome, timeout_refusal(self.upstream));
        // The watcher starts after the outcome is queued, so that its evidence follows that in the log.
        if let Some(watcher) = watcher {
            watcher.spawn();
        }
        refusal
    }

    /// Gives up on the request. Returns a watcher for its reply, or else closes its connection.
    fn stop_waiting(&mut self, has_caller_left: bool) -> Option<LateReplyWatcher> {
        let sending = self.sending.take()?;
        if self.upstream.progress.lock().is_unsent() {
            return None;
        }
        self.call.progress = CallProgress::Sent;
        let is_cancelled = has_caller_left && self.upstream.exchange.is_cancelled_by_disconnect();
        if !self.call.context.may_write
            || is_cancelled
            || *self.gateway.closing.borrow()
            || Runtime::try_current().is_err()
        {
            return None;
        }
        let permit = Arc::clone(&self.gateway.late_reply_permits).try_acquire_owned().ok()?;
        Some(LateReplyWatcher {
            upstream: Arc::clone(self.upstream),
            sending,
            deadline: self.deadline,
            recorder: self.call.expect_late_reply(has_caller_left),
            closing: self.gateway.closing.subscribe(),
            memory: ReplyMemory::new(&self.gateway.reply_memory),
            _permit: permit,
        })
    }
}

impl Drop for AwaitedReply<'_> {
    fn drop(&mut self) {
        if let Some(watcher) = self.stop_waiting(true) {
            self.call.settle_as_abandoned();
            watcher.spawn();
        }
    }
}

impl LateReplyWatcher {
    fn spawn(self) {
        tokio::spawn(async move {
            let Self { upstream, sending, deadline, recorder, mut closing, memory, _permit } = self;
            let max_wait = upstream.context.deployment.limits().late_reply;
            let reading = tokio::time::timeout(max_wait, async {
                let response = sending.await.map_err(|failure| failure.cause)?;
                read_status(response, &upstream, memory).await.map_err(|refusal| refusal.cause)
            });
            let reading = async {
                let mut reading = std::pin::pin!(reading);
                let in_time = timeout_at(deadline, &mut reading).await;
                recorder.run_completion_hooks(in_time.is_err());
                match in_time {
                    Ok(status) => status,
                    Err(_) => reading.await,
                }
            };
            let too_late =
                |_| Err(format!("no reply within another {}", text::format_duration(max_wait)));
            let status = tokio::select! {
                status = reading => status.unwrap_or_else(too_late),
                _ = closing.wait_for(|closing| *closing) => Err("no reply before the gateway stopped".to_owned()),
            };
            recorder
                .record(&status.unwrap_or_else(|cause| CallStatus::new(Outcome::Unknown, cause)));
        });
    }
}

async fn read_status(
    mut response: Response<Body>,
    upstream @ UpstreamCall { context, exchange, .. }: &UpstreamCall,
    mut memory: ReplyMemory,
) -> Result<CallStatus, Refusal> {
    if exchange.is_opaque() || !response.status().is_success() {
        return Ok(CallStatus::from_http_status(response.status()));
    }
    let bytes = collect_body(response.body_mut(), upstream, &mut memory, Instant::now()).await?;
    context.deployment.limits().check_values(&bytes, "reply")?;
    let mut status = CallStatus::new(Outcome::Unknown, "the reply held no answer");
    for mut message in json_messages(&bytes) {
        for signal in exchange.read(&mut message, &NullView(&context.endpoint))?.signals {
            if let Signal::Finished(reported) | Signal::Progress(reported) = signal {
                status = reported;
            }
        }
    }
    Ok(status)
}

/// A view that lists, owns and allows nothing, for reading a reply that nobody will get.
struct NullView<'a>(&'a Endpoint);

impl CallerView for NullView<'_> {
    fn endpoint(&self) -> &Endpoint {
        self.0
    }

    fn can_list(&self, _method: &Method) -> bool {
        false
    }

    fn owns(&self, _handle: &Handle) -> bool {
        false
    }

    fn seal(&self, _text: &str) -> Option<String> {
        None
    }

    fn check_server_request(&self, _method: &str, _kinds: &[&str]) -> Result<(), Refusal> {
        Err(Refusal::not_allowed("the upstream asked for input after its caller had gone"))
    }
}
