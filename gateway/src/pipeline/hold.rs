//! Holding a request open while an operator makes up their mind.

use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use crate::approval::{Approval, Status};
use crate::gateway::Gateway;
use crate::state::Key;

/// The answer may be given on another replica, which has no way to call this one.
const LOOK_EVERY: Duration = Duration::from_millis(100);

/// False if the approval is still pending at `deadline`. A caller that leaves drops this wait.
pub(super) async fn is_answered(gateway: &Gateway, approval: Key, deadline: Instant) -> bool {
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
