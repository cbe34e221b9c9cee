//! Keeps a request open while an operator decides whether to approve it.

use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use super::Run;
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
const LOOK_EVERY: Duration = Duration::from_millis(100);

impl Run<'_> {
    /// Records the hold and waits. If an operator answers in time, the request starts over as a new
    /// call, whose caller this returns. A returned refusal is already recorded, unless the audit
    /// log has failed.
    pub(super) async fn hold(
        &mut self,
        peer: &Peer,
        held: &Held,
        arrived: Instant,
    ) -> Result<Caller, Refusal> {
        let record = self.stopped(Decision::Hold, &held.refusal);
        if held.is_new {
            self.gateway.tell_of_hold(&record);
        }
        self.gateway.record(&self.config, record).map_err(|error| Refusal::unrecorded(&error))?;
        let deadline = (arrived + held.wait).min(self.started + held.expires_in);
        if !is_answered(self.gateway, held.key, deadline).await {
            return Err(held.refusal.clone());
        }
        let (form, task) = (self.form.clone(), self.task.take());
        *self = Self { form, task, ..Self::new(self.gateway, self.head) };
        self.identify(peer).await.map_err(|refusal| self.refuse(refusal))
    }
}

/// Waits for an answer, and returns false if there is none by `deadline`. The wait is dropped if
/// the caller leaves.
async fn is_answered(gateway: &Gateway, approval: Key, deadline: Instant) -> bool {
    loop {
        let left = deadline.saturating_duration_since(Instant::now());
        if left.is_zero() || gateway.draining.load(Ordering::SeqCst) {
            return false;
        }
        tokio::time::sleep(left.min(LOOK_EVERY)).await;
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
