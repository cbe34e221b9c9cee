//! The gateway's periodic background tasks.

use std::sync::Arc;
use std::time::Duration;

use crate::gateway::Gateway;
use crate::store::PUBLISH_EVERY;

const WATCH_EVERY: Duration = Duration::from_secs(1);
const RETENTION_EVERY: Duration = Duration::from_secs(1);
const PRUNE_SESSIONS_EVERY: Duration = Duration::from_secs(60);
const CHECK_KEYS_EVERY: Duration = Duration::from_secs(5);

/// Runs all the background tasks, and never returns.
pub(super) async fn run(gateway: &Arc<Gateway>) {
    tokio::join!(
        apply_retention(gateway),
        prune_sessions(gateway),
        renew_keys(gateway),
        publish_policy(gateway),
        remember_old_contexts(gateway),
        watch_for_loss(gateway),
        summarize_strangers(gateway),
        gateway.send_notices(),
        gateway.send_spans()
    );
}

async fn prune_sessions(gateway: &Arc<Gateway>) {
    loop {
        tokio::time::sleep(PRUNE_SESSIONS_EVERY).await;
        let gateway = Arc::clone(gateway);
        let _ = tokio::task::spawn_blocking(move || gateway.sessions.prune()).await;
    }
}

async fn publish_policy(gateway: &Gateway) {
    loop {
        tokio::time::sleep(PUBLISH_EVERY).await;
        gateway.store.publish_policy(&gateway.config());
    }
}

async fn remember_old_contexts(gateway: &Gateway) {
    for origin in gateway.config().catalog.callers() {
        while gateway.store.remember_old_contexts(origin).await.is_err() {
            tokio::time::sleep(WATCH_EVERY).await;
        }
    }
}

async fn watch_for_loss(gateway: &Gateway) {
    let (mut has_failed, mut reported) = (false, None);
    while !gateway.config().is_trial {
        let watched = gateway.watch_for_loss(&mut reported).await;
        if !has_failed && let Err(error) = &watched {
            tracing::error!(
                "cannot update the files that are used to detect and report lost state: {error}"
            );
        }
        has_failed = watched.is_err();
        tokio::time::sleep(WATCH_EVERY).await;
    }
}

async fn summarize_strangers(gateway: &Gateway) {
    loop {
        tokio::time::sleep(WATCH_EVERY).await;
        gateway.summarize_strangers(false);
    }
}

async fn renew_keys(gateway: &Gateway) {
    loop {
        tokio::time::sleep(CHECK_KEYS_EVERY).await;
        gateway.config().credentials.renew_keys_that_are_due();
    }
}

async fn apply_retention(gateway: &Arc<Gateway>) {
    let mut last_failure = None;
    loop {
        tokio::time::sleep(RETENTION_EVERY).await;
        let gateway = Arc::clone(gateway);
        let applied = tokio::task::spawn_blocking(move || gateway.log.apply_retention()).await;
        let failure = applied.ok().and_then(Result::err).map(|error| error.to_string());
        if failure != last_failure
            && let Some(cause) = &failure
        {
            tracing::error!("cannot delete old files of the audit log: {cause}");
        }
        last_failure = failure;
    }
}
