//! Keeps a request open while an operator decides whether to approve it.

use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use super::RequestHandler;
use crate::approval::{Approval, Status};
use crate::audit::Decision;
use crate::decide::Held;
use crate::gateway::Gateway;
use crate::identity::Caller;
use crate::refusal::Refusal;
use crate::server::Peer;
use crate::state::Key;

/// The approval is polled, because it may be answered on another replica, which cannot notify this
/// one.
const POLL_INTERVAL: Duration = Duration::from_millis(100);

impl RequestHandler<'_> {
    /// Records the hold and waits. If an operator answers in time, the request starts over as a new
    /// call, whose caller this returns. A returned refusal is already recorded, unless the audit
    /// log has failed.
    pub(super) async fn hold(
        &mut self,
        peer: &Peer,
        held: &Held,
        arrived: Instant,
    ) -> Result<Caller, Refusal> {
        let record = self.finish_stopped_record(Decision::Hold, &held.refusal);
        if held.is_new {
            self.gateway.notify_hold(&record);
        }
        self.gateway.record(&self.config, record).map_err(|error| Refusal::audit_failed(&error))?;
        let deadline = (arrived + held.wait).min(self.started + held.expires_in);
        if !wait_for_answer(self.gateway, held.key, deadline).await {
            return Err(held.refusal.clone());
        }
        let (error_format, task) = (self.error_format.clone(), self.task.take());
        *self = Self { error_format, task, ..Self::new(self.gateway, self.head) };
        self.identify(peer).await.map_err(|refusal| self.refuse(refusal))
    }
}

/// Waits for an answer, and returns false if there is none by `deadline`. The wait is dropped if
/// the caller leaves.
async fn wait_for_answer(gateway: &Gateway, approval: Key, deadline: Instant) -> bool {
    loop {
        let left = deadline.saturating_duration_since(Instant::now());
        if left.is_zero() || gateway.draining.load(Ordering::SeqCst) {
            return false;
        }
        tokio::time::sleep(left.min(POLL_INTERVAL)).await;
        let status = gateway
            .store
            .read(|state, now| state.get::<Approval>(approval, now).map(Approval::status));
        match status.await {
            Ok(Some(Status::Approved | Status::Denied)) => return true,
            // An identical call has used the approval. It cannot have expired before the deadline.
            Ok(None) if Instant::now() < deadline => return true,
            _ => {}
        }
    }
}
