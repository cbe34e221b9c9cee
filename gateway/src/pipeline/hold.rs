//! Holding a request open while an operator makes up their mind.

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

/// The answer may be given on another replica, which has no way to call this one.
const LOOK_EVERY: Duration = Duration::from_millis(100);

impl Run<'_> {
    /// Records the hold and waits. If an operator answers in time, the run starts over as a new
    /// call, whose caller this returns. A refusal has been recorded, unless the log is its cause.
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

/// False if the approval is still pending at `deadline`. A caller that leaves drops this wait.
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
            // A twin of this call has used it. If it has expired, so has the wait.
            Ok(None) if Instant::now() < deadline => return true,
            _ => {}
        }
    }
}
