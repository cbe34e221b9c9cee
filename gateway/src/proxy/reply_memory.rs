//! Counts the replies that are in memory against `limits.reply_memory`.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use reachgate_core::refusal::{Code, Refusal};
use tokio::time::Instant;

use crate::engine::CallContext;
use crate::shares::{Share, Shares};

/// Replies up to this size are not counted. The limit on requests bounds them.
const SMALL_REPLY_BYTES: usize = 64 << 10;
const POLL_INTERVAL: Duration = Duration::from_millis(20);

/// The memory that one reply, or one event of a stream, takes.
pub(super) struct ReplyMemory {
    all: Arc<Shares>,
    share: Option<Share>,
}

impl ReplyMemory {
    pub(super) fn new(all: &Arc<Shares>) -> Self {
        Self { all: Arc::clone(all), share: None }
    }

    /// Accounts for `size` bytes in all.
    pub(super) fn grow_to(&mut self, size: usize, call: &CallContext) -> Result<(), Refusal> {
        if size <= SMALL_REPLY_BYTES {
            return Ok(());
        }
        let (limits, agent) = (call.deployment.limits(), &call.endpoint.agent);
        let share = self.share.get_or_insert_with(|| self.all.share(&call.caller, agent));
        if share.grow_to(size, limits.reply_memory.max(limits.reply_size)) {
            return Ok(());
        }
        let cause = format!("the gateway's share of memory for the replies of `{agent}` is full");
        Err(Refusal::new(Code::Unavailable, cause))
    }

    /// Waits for room until `deadline`. Only a reply that holds nothing yet may wait, or replies could
    /// wait for each other.
    pub(super) async fn reserve(
        &mut self,
        size: usize,
        call: &CallContext,
        deadline: Instant,
    ) -> Result<(), Refusal> {
        loop {
            match self.grow_to(size, call) {
                Err(_) if Instant::now() + 2 * POLL_INTERVAL < deadline => {
                    Box::pin(tokio::time::sleep(POLL_INTERVAL)).await;
                }
                result => return result,
            }
        }
    }

    /// Hands what has been counted over to `bytes`, which hold it until the caller has read them.
    pub(super) fn attach(&mut self, bytes: Bytes) -> Bytes {
        match self.share.take() {
            Some(share) => share.attach(bytes),
            None => bytes,
        }
    }
}
