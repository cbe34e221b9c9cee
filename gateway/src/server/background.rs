//! The gateway's periodic background tasks.

use std::sync::Arc;
use std::time::Duration;

use reachgate_core::refusal::Refusal;

use crate::engine::PUBLISH_INTERVAL;
use crate::gateway::Gateway;
use crate::{capacity, replica_logs};

const POLL_INTERVAL: Duration = Duration::from_secs(1);
const HOSTED_CALL_INTERVAL: Duration = Duration::from_millis(250);
const RETENTION_INTERVAL: Duration = Duration::from_secs(1);
const SESSION_PRUNE_INTERVAL: Duration = Duration::from_secs(60);
const MESSAGE_CACHE_INTERVAL: Duration = Duration::from_secs(300);
const KEY_CHECK_INTERVAL: Duration = Duration::from_secs(5);

/// Runs all the background tasks, and never returns.
pub(super) async fn run(gateway: &Arc<Gateway>) {
    tokio::join!(
        apply_retention(gateway),
        prune_sessions(gateway),
        drop_idle_messages(),
        renew_keys(gateway),
        publish_policy(gateway),
        migrate_context_owners(gateway),
        watch_for_loss(gateway),
        replica_logs::answer_questions(&gateway.engine),
        capacity::warn_before_limits(gateway),
        capacity::free_deleted_rules(&gateway.engine),
        time_out_hosted_calls(gateway),
        summarize_unauthenticated(gateway),
        gateway.notifications.send_forever(&gateway.engine),
        gateway.spans.export_forever(&gateway.engine)
    );
}

async fn prune_sessions(gateway: &Arc<Gateway>) {
    loop {
        tokio::time::sleep(SESSION_PRUNE_INTERVAL).await;
        let gateway = Arc::clone(gateway);
        let _ = tokio::task::spawn_blocking(move || gateway.engine.sessions.prune()).await;
    }
}

async fn drop_idle_messages() {
    loop {
        tokio::time::sleep(MESSAGE_CACHE_INTERVAL).await;
        reachgate_core::provenance::drop_idle_messages();
    }
}

async fn time_out_hosted_calls(gateway: &Gateway) {
    loop {
        tokio::time::sleep(HOSTED_CALL_INTERVAL).await;
        gateway.engine.time_out_hosted_calls().await;
    }
}

async fn publish_policy(gateway: &Gateway) {
    loop {
        tokio::time::sleep(PUBLISH_INTERVAL).await;
        gateway.engine.publish_policy(&gateway.engine.deployment().policy);
    }
}

async fn migrate_context_owners(gateway: &Gateway) {
    let mut has_warned = false;
    while let Err(error) = gateway.engine.store.migrate_context_owners().await {
        if !std::mem::replace(&mut has_warned, true) {
            tracing::warn!(
                "cannot scan for A2A contexts of an earlier release yet: {}",
                Refusal::from(error).cause
            );
        }
        tokio::time::sleep(POLL_INTERVAL).await;
    }
}

async fn watch_for_loss(gateway: &Gateway) {
    let (mut has_failed, mut reported) = (false, None);
    while !gateway.engine.deployment().is_test_run() {
        let watched = gateway.engine.check_for_loss(&mut reported).await;
        if !has_failed && let Err(error) = &watched {
            tracing::error!(
                "cannot update the files that are used to detect and report lost state: {error}"
            );
        }
        has_failed = watched.is_err();
        tokio::time::sleep(POLL_INTERVAL).await;
    }
}

async fn summarize_unauthenticated(gateway: &Gateway) {
    loop {
        tokio::time::sleep(POLL_INTERVAL).await;
        gateway.engine.summarize_unauthenticated(false);
    }
}

async fn renew_keys(gateway: &Gateway) {
    loop {
        tokio::time::sleep(KEY_CHECK_INTERVAL).await;
        gateway.engine.deployment().settings.credentials.refresh_stale_keys();
    }
}

async fn apply_retention(gateway: &Arc<Gateway>) {
    let mut last_failure = None;
    loop {
        let engine = Arc::clone(&gateway.engine);
        let applied = tokio::task::spawn_blocking(move || {
            let applied = engine.log.apply_retention();
            if !engine.deployment().is_test_run() {
                engine.log.fill_reserve();
            }
            applied
        })
        .await;
        let failure = applied.ok().and_then(Result::err).map(|error| error.to_string());
        if failure != last_failure
            && let Some(cause) = &failure
        {
            tracing::error!("cannot delete old files of the audit log: {cause}");
        }
        last_failure = failure;
        tokio::time::sleep(RETENTION_INTERVAL).await;
    }
}
