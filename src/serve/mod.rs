//! `reachgate serve`

mod reload;

use std::io::{IsTerminal, stderr};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use reachgate_gateway::{Config, Gateway, Network, bind, serve, serve_admin};

use self::reload::Watched;
use crate::{Error, Status, signals};

/// Just under the 30 s after which Kubernetes kills a process.
const DRAIN: Duration = Duration::from_secs(25);

pub(crate) async fn run(path: &Path) -> Result<Status, Error> {
    let (watched, config) = Watched::load(path)?;
    let config = Arc::new(config);
    tracing_subscriber::fmt()
        .with_writer(stderr)
        .with_ansi(stderr().is_terminal())
        .with_target(false)
        .init();
    let gateway = Arc::new(Gateway::open(Arc::clone(&config), Arc::new(Network::default()))?);
    let listener = bind(config.listen)?;
    if let Some(listener) = config.admin_listen().map(bind).transpose()? {
        tracing::info!("the admin API is on {}", listener.local_addr()?);
        tokio::spawn(serve_admin(Arc::clone(&gateway), listener));
    }
    let stop = signals::stop()?;
    tokio::spawn(watched.keep_current(Arc::clone(&gateway), signals::Hangups::new()?));
    warn_of_surprises(&config);
    tracing::info!("the audit log is in {}", config.data_dir.join("audit").display());
    tracing::info!("listening on {}://{}", config.scheme(), listener.local_addr()?);
    drop(config);
    let (stopping, is_stopping) = tokio::sync::oneshot::channel();
    let drain = async {
        stop.await;
        let _ = stopping.send(signals::stop());
        tracing::info!("stopping: calls in flight have {} s to finish", DRAIN.as_secs());
        DRAIN
    };
    let second_signal = async {
        match is_stopping.await {
            Ok(Ok(again)) => again.await,
            _ => std::future::pending().await,
        }
    };
    tokio::select! {
        () = serve(gateway, &listener, drain) => {}
        () = second_signal => tracing::warn!("stopping at once"),
    }
    Ok(Status::Clean)
}

fn warn_of_surprises(config: &Config) {
    if config.is_observing() {
        tracing::warn!(
            "observe mode: calls that the policy would refuse are recorded and forwarded"
        );
    }
    for rule in config.unanswerable_rules() {
        tracing::warn!(
            "rule {rule} holds calls for approval, and there are no `admin.operators` to give it"
        );
    }
}
