//! `reachgate serve`: runs the gateway until it is told to stop.

mod reload;
mod writers;

use std::io::{IsTerminal, stderr};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use clap::{Args, ValueEnum};
use reachgate_core::policy::Policy;
use reachgate_gateway::gateway::Gateway;
use reachgate_gateway::server::{bind, serve, serve_admin};
use reachgate_gateway::settings::Deployment;
use reachgate_gateway::upstream::Network;
use tokio::net::TcpListener;

use self::reload::ConfigWatcher;
use crate::{Error, Status, signals};

/// How long calls in flight have to finish at shutdown. Kubernetes kills a process after 30 s.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(25);

#[derive(Args)]
pub(crate) struct Arguments {
    /// Also evaluate every call against this policy, without enforcing it, and report where it
    /// decides differently
    #[arg(long, value_name = "FILE")]
    candidate: Option<PathBuf>,
    /// The format of the log lines on standard error
    #[arg(long, value_enum, value_name = "FORMAT", default_value = "text")]
    log_format: LogFormat,
}

#[derive(Clone, Copy, ValueEnum)]
pub(crate) enum LogFormat {
    Text,
    Json,
}

pub(crate) async fn run(path: &Path, arguments: Arguments) -> Result<Status, Error> {
    match serve_until_stopped(path, arguments).await {
        // A service manager should try again, which it does not after bad usage.
        Err(error) if may_pass(&error) => {
            crate::terminal::print_error(&error);
            Ok(Status::Failed)
        }
        result => result,
    }
}

/// Opens the gateway and its ports, and starts the admin API and the reloading. It remains to `serve`.
pub(crate) fn start(
    path: &Path,
    candidate: Option<&Path>,
) -> Result<(Arc<Gateway>, TcpListener), Error> {
    let (watcher, deployment) = ConfigWatcher::<Deployment>::load(path)?;
    let candidate = candidate.map(ConfigWatcher::<Policy>::load).transpose()?;
    let deployment = Arc::new(deployment);
    // The ports come first, since opening the gateway uses up what its last run has left for it.
    let listener = bind(deployment.settings.listen)?;
    let admin_listener = deployment.settings.admin_listen().map(bind).transpose()?;
    let gateway =
        Arc::new(Gateway::open(Arc::clone(&deployment), Arc::new(Network::default()), None)?);
    if let Some((watcher, candidate)) = candidate {
        gateway.compare_with(Arc::new(candidate))?;
        tokio::spawn(watcher.watch(Arc::clone(&gateway), signals::Hangups::new()?));
        tracing::info!(
            "each call is also evaluated against the candidate policy: see `reachgate rollout status`"
        );
    }
    if let Some(listener) = admin_listener {
        tracing::info!("the admin API is on {}", listener.local_addr()?);
        tokio::spawn(serve_admin(Arc::clone(&gateway), listener));
    }
    tokio::spawn(watcher.watch(Arc::clone(&gateway), signals::Hangups::new()?));
    warn_about_settings(&deployment);
    tracing::info!("the audit log is in {}", deployment.settings.data_dir.join("audit").display());
    tracing::info!("listening on {}://{}", deployment.settings.scheme(), listener.local_addr()?);
    Ok((gateway, listener))
}

/// Whether the gateway could not start for a cause that may pass, such as a port that is still in use.
pub(crate) fn may_pass(error: &Error) -> bool {
    use std::io::ErrorKind::*;
    let kind = error.downcast_ref().map(std::io::Error::kind);
    matches!(kind, Some(AddrInUse | AddrNotAvailable | StorageFull | QuotaExceeded | ResourceBusy))
}

pub(crate) fn log_to_stderr(format: LogFormat) {
    let logs = tracing_subscriber::fmt().with_writer(stderr).with_target(false);
    match format {
        LogFormat::Text => logs.with_ansi(stderr().is_terminal()).init(),
        LogFormat::Json => logs.json().flatten_event(true).init(),
    }
}

async fn serve_until_stopped(path: &Path, arguments: Arguments) -> Result<Status, Error> {
    log_to_stderr(arguments.log_format);
    let stop = signals::stop()?;
    let (gateway, listener) = start(path, arguments.candidate.as_deref())?;
    let (stopping, is_stopping) = tokio::sync::oneshot::channel();
    let drain = async {
        stop.await;
        let _ = stopping.send(signals::stop());
        tracing::info!("stopping: calls in flight have {} s to finish", DRAIN_TIMEOUT.as_secs());
        DRAIN_TIMEOUT
    };
    let second_signal = async {
        match is_stopping.await {
            Ok(Ok(again)) => again.await,
            _ => std::future::pending().await,
        }
    };
    tokio::select! {
        () = serve(Arc::clone(&gateway), &listener, drain) => return Ok(Status::Clean),
        () = second_signal => tracing::warn!("stopping at once"),
    }
    reachgate_gateway::server::close(&gateway).await;
    Ok(Status::Clean)
}

/// Warns about settings whose effect an operator may not expect.
fn warn_about_settings(deployment: &Deployment) {
    if deployment.policy.is_observing() {
        tracing::warn!(
            "observe mode: calls that the policy would refuse are recorded and forwarded"
        );
    }
    for rule in deployment.rules_without_approvers() {
        tracing::warn!(
            "rule {rule} holds calls for approval, but there are no `admin.operators` to approve them"
        );
    }
}
