//! `reachgate serve`

use std::io::IsTerminal;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use reachgate_gateway::{Config, Gateway, Network, bind, serve};

use crate::{Error, Status};

/// Just under the 30 s after which Kubernetes kills a process.
const DRAIN: Duration = Duration::from_secs(25);

pub(crate) async fn run(path: &Path) -> Result<Status, Error> {
    let config = Arc::new(Config::load(path)?);
    let stderr = std::io::stderr;
    tracing_subscriber::fmt()
        .with_writer(stderr)
        .with_ansi(stderr().is_terminal())
        .with_target(false)
        .init();
    let listener = bind(config.listen)?;
    let gateway = Gateway::open(Arc::clone(&config), Arc::new(Network::new()?))?;
    let stop = stop_signal()?;
    if config.is_observing() {
        tracing::warn!(
            "observe mode: calls that the policy would refuse are recorded and forwarded"
        );
    }
    tracing::info!("the audit log is in {}", config.data_dir.join("audit").display());
    tracing::info!("listening on http://{}", listener.local_addr()?);
    let drain = async {
        stop.await;
        tracing::info!("stopping: calls in flight have {} s to finish", DRAIN.as_secs());
        DRAIN
    };
    serve(Arc::new(gateway), &listener, drain).await;
    Ok(Status::Clean)
}

#[cfg(unix)]
fn stop_signal() -> std::io::Result<impl Future<Output = ()>> {
    use tokio::signal::unix::{SignalKind, signal};
    let (mut terminate, mut interrupt) =
        (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    Ok(async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    })
}

#[cfg(not(unix))]
fn stop_signal() -> std::io::Result<impl Future<Output = ()>> {
    Ok(async { drop(tokio::signal::ctrl_c().await) })
}
