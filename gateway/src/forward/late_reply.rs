//! Waits for the reply to a write after its caller has left or timed out, to record it as evidence.

use std::sync::Arc;

use bytes::Bytes;
use http::Response;
use tokio::runtime::Handle as Runtime;
use tokio::sync::OwnedSemaphorePermit;
use tokio::time::{Instant, timeout_at};

use super::relay::{collect_body, is_event_stream};
use super::{Body, CallContext, ResponseFuture};
use crate::audit::{LateReply, Outcome};
use crate::call::Handle;
use crate::config::{Endpoint, Method};
use crate::decide::Obligations;
use crate::id::Time;
use crate::protocol::sse::EventParser;
use crate::protocol::{CallStatus, CallerView, Exchange, Signal, lenient};
use crate::refusal::{Code, Refusal};
use crate::rules::Completion;
use crate::text;

/// A request whose reply has not begun.
pub(super) struct PendingReply {
    pub(super) reply: ResponseFuture<'static>,
    pub(super) exchange: Arc<dyn Exchange>,
    pub(super) deadline: Instant,
}

/// Waits in the background for a reply that the caller will not get.
pub(super) struct LateReplyWatcher {
    pending_reply: PendingReply,
    /// The obligations to the rules that are still to be met.
    pub(super) obligations: Obligations,
    context: Arc<CallContext>,
    runtime: Runtime,
    _permit: OwnedSemaphorePermit,
}

impl PendingReply {
    /// Returns a watcher for the reply, or `None` if the gateway should close the connection
    /// instead.
    pub(super) fn into_watcher(
        self,
        context: &Arc<CallContext>,
        has_caller_left: bool,
    ) -> Option<LateReplyWatcher> {
        let gateway = &context.gateway;
        let is_cancelled = has_caller_left && self.exchange.is_cancelled_by_disconnect();
        if !context.may_write || is_cancelled || *gateway.closing.borrow() {
            return None;
        }
        let permit = Arc::clone(&gateway.late_reply_permits).try_acquire_owned().ok()?;
        Some(LateReplyWatcher {
            pending_reply: self,
            obligations: Obligations::default(),
            context: Arc::clone(context),
            runtime: Runtime::try_current().ok()?,
            _permit: permit,
        })
    }
}

impl LateReplyWatcher {
    pub(super) fn spawn(self) {
        self.runtime.clone().spawn(async move {
            let Self { pending_reply: PendingReply { reply, exchange, deadline }, obligations, context, _permit, .. } = self;
            let (gateway, max_wait) = (&context.gateway, context.config.limits.late_reply);
            let late_status = tokio::time::timeout(max_wait, async {
                let response = reply.await.map_err(|failure| failure.cause)?;
                read_status(response, &*exchange, &context).await.map_err(|refusal| refusal.cause)
            });
            let late_status = async {
                let mut late_status = std::pin::pin!(late_status);
                let in_time = timeout_at(deadline, &mut late_status).await;
                run_completion_hooks(&context, &obligations, in_time.is_err());
                match in_time {
                    Ok(late_status) => late_status,
                    Err(_) => late_status.await,
                }
            };
            let mut closing = gateway.closing.subscribe();
            let late_status = tokio::select! {
                late_status = late_status => late_status.unwrap_or_else(|_| Err(format!("no reply within another {}", text::format_duration(max_wait)))),
                _ = closing.wait_for(|closing| *closing) => Err("no reply before the gateway stopped".to_owned()),
            };
            let CallStatus { outcome, summary, .. } = late_status.unwrap_or_else(|cause| CallStatus::new(Outcome::Unknown, cause));
            let result = context.config.scrubber.scrub_text(&summary, 500);
            let evidence = LateReply { time: Time::now().rfc3339(), call: context.id.to_string(), outcome, result };
            if let Err(error) = gateway.log.append_late_reply(&evidence) {
                tracing::error!("cannot record the late reply to call {}: {error}", context.id);
            }
        });
    }
}

/// Tells the rules that the call is no longer in flight. Its caller did not see the reply, so the
/// rules treat the outcome as unknown whatever the reply said.
fn run_completion_hooks(context: &CallContext, obligations: &Obligations, has_timed_out: bool) {
    let error = has_timed_out.then_some(Code::Timeout.as_str());
    let completion = Completion {
        outcome: Outcome::Unknown,
        is_in_doubt: true,
        error,
        ..Completion::NOT_DISPATCHED
    };
    drop(
        context
            .gateway
            .store
            .submit(obligations.hooks.iter().filter_map(|hook| hook(&completion)).collect()),
    );
    if let Some(record) = &context.record {
        context.gateway.notify_opened_breakers(&obligations.breakers, record, context.id);
    }
}

async fn read_status(
    mut response: Response<Body>,
    exchange: &dyn Exchange,
    context: &CallContext,
) -> Result<CallStatus, Refusal> {
    if exchange.is_opaque() || !response.status().is_success() {
        return Ok(CallStatus::from_http_status(response.status()));
    }
    let (mut bytes, limits) =
        (collect_body(response.body_mut(), context).await?, &context.config.limits);
    limits.check_values(&bytes, "reply")?;
    let mut splitter = EventParser::new(limits.reply_size);
    let messages: Vec<Bytes> = if is_event_stream(&response) {
        std::iter::from_fn(|| splitter.next(&mut bytes).ok()?)
            .filter_map(|event| Some(event.data?.into()))
            .collect()
    } else {
        vec![bytes]
    };
    let mut status = CallStatus::new(Outcome::Unknown, "the reply held no answer");
    for mut message in messages.iter().filter_map(|json| Some(lenient::parse(json)?.value)) {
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
