//! Waits for the reply to a write after its caller has left or timed out, to record it as evidence.

use std::sync::Arc;

use bytes::Bytes;
use http::Response;
use tokio::runtime::Handle as Runtime;
use tokio::sync::OwnedSemaphorePermit;
use tokio::time::{Instant, timeout_at};

use super::relay::{collect, is_event_stream};
use super::{Body, Passage, Sending};
use crate::audit::{Evidence, Outcome};
use crate::call::Handle;
use crate::config::{Endpoint, Method};
use crate::decide::Duties;
use crate::id::Time;
use crate::protocol::sse::Splitter;
use crate::protocol::{Exchange, Signal, Standing, View, lenient};
use crate::refusal::{Code, Refusal};
use crate::rules::Ending;
use crate::text;

/// A request whose reply has not begun.
pub(super) struct Awaited {
    pub(super) reply: Sending<'static>,
    pub(super) exchange: Arc<dyn Exchange>,
    pub(super) deadline: Instant,
}

/// Waits in the background for a reply that the caller will not get.
pub(super) struct Vigil {
    awaited: Awaited,
    /// The obligations to the rules that are still to be met.
    pub(super) duties: Duties,
    passage: Arc<Passage>,
    runtime: Runtime,
    _place: OwnedSemaphorePermit,
}

impl Awaited {
    /// Returns a watcher for the reply, or `None` if the gateway should close the connection
    /// instead.
    pub(super) fn into_vigil(self, passage: &Arc<Passage>, has_caller_left: bool) -> Option<Vigil> {
        let gateway = &passage.gateway;
        let is_cancelled = has_caller_left && self.exchange.is_cancelled_by_hanging_up();
        if !passage.may_write || is_cancelled || *gateway.closing.borrow() {
            return None;
        }
        let place = Arc::clone(&gateway.vigils).try_acquire_owned().ok()?;
        Some(Vigil {
            awaited: self,
            duties: Duties::default(),
            passage: Arc::clone(passage),
            runtime: Runtime::try_current().ok()?,
            _place: place,
        })
    }
}

impl Vigil {
    pub(super) fn keep(self) {
        self.runtime.clone().spawn(async move {
            let Self { awaited: Awaited { reply, exchange, deadline }, duties, passage, _place, .. } = self;
            let (gateway, patience) = (&passage.gateway, passage.config.limits.late_reply);
            let heard = tokio::time::timeout(patience, async {
                let response = reply.await.map_err(|failure| failure.cause)?;
                read(response, &*exchange, &passage).await.map_err(|refusal| refusal.cause)
            });
            let heard = async {
                let mut heard = std::pin::pin!(heard);
                let in_time = timeout_at(deadline, &mut heard).await;
                end_flight(&passage, &duties, in_time.is_err());
                match in_time {
                    Ok(heard) => heard,
                    Err(_) => heard.await,
                }
            };
            let mut closing = gateway.closing.subscribe();
            let heard = tokio::select! {
                heard = heard => heard.unwrap_or_else(|_| Err(format!("no reply within another {}", text::duration(patience)))),
                _ = closing.wait_for(|closing| *closing) => Err("no reply before the gateway stopped".to_owned()),
            };
            let Standing { outcome, summary, .. } = heard.unwrap_or_else(|cause| Standing::new(Outcome::Unknown, cause));
            let result = passage.config.scrubber.text(&summary, 500);
            let evidence = Evidence { time: Time::now().rfc3339(), call: passage.id.to_string(), outcome, result };
            if let Err(error) = gateway.log.add_evidence(&evidence) {
                tracing::error!("cannot record the late reply to call {}: {error}", passage.id);
            }
        });
    }
}

/// Tells the rules that the call is no longer in flight. Its caller did not see the reply, so the
/// rules treat the outcome as unknown whatever the reply said.
fn end_flight(passage: &Passage, duties: &Duties, has_timed_out: bool) {
    let error = has_timed_out.then_some(Code::Timeout.as_str());
    let ending =
        Ending { outcome: Outcome::Unknown, is_in_doubt: true, error, ..Ending::NOT_DISPATCHED };
    drop(
        passage
            .gateway
            .store
            .post(duties.lessons.iter().filter_map(|lesson| lesson(&ending)).collect()),
    );
    if let Some(record) = &passage.record {
        passage.gateway.tell_of_breakers(&duties.breakers, record, passage.id);
    }
}

async fn read(
    mut response: Response<Body>,
    exchange: &dyn Exchange,
    passage: &Passage,
) -> Result<Standing, Refusal> {
    if exchange.is_opaque() || !response.status().is_success() {
        return Ok(Standing::of_status(response.status()));
    }
    let (mut bytes, limits) =
        (collect(response.body_mut(), passage).await?, &passage.config.limits);
    limits.check_values(&bytes, "reply")?;
    let mut splitter = Splitter::new(limits.reply_size);
    let messages: Vec<Bytes> = if is_event_stream(&response) {
        std::iter::from_fn(|| splitter.next(&mut bytes).ok()?)
            .filter_map(|event| Some(event.data?.into()))
            .collect()
    } else {
        vec![bytes]
    };
    let mut standing = Standing::new(Outcome::Unknown, "the reply held no answer");
    for mut message in messages.iter().filter_map(|json| Some(lenient::parse(json)?.value)) {
        for signal in exchange.read(&mut message, &Bystander(&passage.endpoint))?.signals {
            if let Signal::Answer(shown) | Signal::Progress(shown) = signal {
                standing = shown;
            }
        }
    }
    Ok(standing)
}

/// A view that lists, owns and allows nothing, for reading a reply that nobody will get.
struct Bystander<'a>(&'a Endpoint);

impl View for Bystander<'_> {
    fn endpoint(&self) -> &Endpoint {
        self.0
    }

    fn lists(&self, _method: &Method) -> bool {
        false
    }

    fn owns(&self, _handle: &Handle) -> bool {
        false
    }

    fn seal(&self, _text: &str) -> Option<String> {
        None
    }

    fn ask(&self, _method: &str, _kinds: &[&str]) -> Result<(), Refusal> {
        Err(Refusal::not_allowed("the upstream asked for input after its caller had gone"))
    }
}
