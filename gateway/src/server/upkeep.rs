//! What a gateway does besides answering requests.

use std::sync::Arc;
use std::time::Duration;

use crate::gateway::Gateway;

const RETENTION_EVERY: Duration = Duration::from_secs(1);

/// Never ends.
pub(super) async fn run(gateway: &Arc<Gateway>) {
    tokio::join!(apply_retention(gateway), gateway.send_notices(), gateway.send_spans());
}

async fn apply_retention(gateway: &Arc<Gateway>) {
    let mut last_failure = None;
    loop {
        tokio::time::sleep(RETENTION_EVERY).await;
        let gateway = Arc::clone(gateway);
        let applied = tokio::task::spawn_blocking(move || gateway.log.apply_retention()).await;
        let failure = applied.ok().and_then(Result::err).map(|error| error.to_string());
        if let Some(cause) = failure.as_ref().filter(|_| failure != last_failure) {
            tracing::error!("cannot drop old files of the audit log: {cause}");
        }
        last_failure = failure;
    }
}
