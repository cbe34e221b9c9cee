//! A running gateway: the engine, its observers, and the upstream that admitted calls go to.

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use futures_util::future::{BoxFuture, Shared};
use parking_lot::Mutex;
use reachgate_core::fast_hash::FastMap;
use reachgate_core::id::Name;
use reachgate_core::policy::Policy;
use reachgate_core::refusal::Refusal;
use reachgate_core::state::{Key, Link};
use tokio::sync::{Semaphore, watch};

use crate::engine::{Engine, Observer};
use crate::observers::{CandidatePolicy, Metrics, Notifications, Spans};
use crate::settings::Deployment;
use crate::shares::Shares;
use crate::tool_listings::ToolListings;
use crate::upstream::canary::Canaries;
use crate::upstream::{AccessTokens, Upstream};

/// How many late replies to writes the gateway waits for at once.
const MAX_LATE_REPLIES: usize = 1024;

/// When a handshake began, and its result.
pub(crate) type McpHandshake =
    (tokio::time::Instant, Shared<BoxFuture<'static, Result<Arc<Link>, Refusal>>>);

/// The parts that the proxy, the admin API and the background tasks share.
pub struct Gateway {
    pub engine: Arc<Engine>,
    pub upstream: Arc<dyn Upstream>,
    pub(crate) canaries: Arc<Canaries>,
    pub(crate) metrics: Arc<Metrics>,
    pub(crate) spans: Arc<Spans>,
    pub(crate) candidate: Arc<CandidatePolicy>,
    pub(crate) notifications: Arc<Notifications>,
    pub(crate) access_tokens: AccessTokens,
    /// The handshakes that the single MCP endpoint has under way, by session and server.
    pub(crate) mcp_handshakes: Mutex<FastMap<(Key, Name), McpHandshake>>,
    pub(crate) late_reply_permits: Arc<Semaphore>,
    pub(crate) tool_listings: ToolListings,
    /// The requests that are being received, decided or answered.
    pub(crate) requests: Arc<Shares>,
    /// The bytes of the request bodies in memory.
    pub(crate) body_memory: Arc<Shares>,
    pub(crate) reply_memory: Arc<Shares>,
    /// Set when draining is over, and connections are to close.
    pub(crate) closing: watch::Sender<bool>,
    /// Changes whenever the configuration has been reloaded.
    pub(crate) reloaded: watch::Sender<()>,
}

impl Gateway {
    /// Takes over the deployment's `data_dir`, and creates it if need be. `observer` is added to the
    /// gateway's own observers.
    pub fn open(
        deployment: Arc<Deployment>,
        upstream: Arc<dyn Upstream>,
        observer: Option<Arc<dyn Observer>>,
    ) -> io::Result<Self> {
        let metrics = Arc::new(Metrics::new().map_err(io::Error::other)?);
        let spans = Arc::new(Spans::new(metrics.dropped_spans.clone()));
        let candidate = Arc::new(CandidatePolicy::new(metrics.candidate.clone()));
        let notifications = Arc::new(Notifications::default());
        let canaries = Arc::new(Canaries::default());
        let mut observers: Vec<Arc<dyn Observer>> = vec![
            metrics.clone(),
            spans.clone(),
            candidate.clone(),
            Arc::new(notifications.clone()),
            canaries.clone(),
        ];
        observers.extend(observer);

        let engine = Engine::open(Arc::clone(&deployment), observers).map_err(|error| {
            let folder = deployment.settings.data_dir.display();
            io::Error::new(error.kind(), format!("cannot use the data folder {folder}: {error}"))
        })?;
        Ok(Self {
            engine: Arc::new(engine),
            upstream,
            canaries,
            metrics,
            spans,
            candidate,
            notifications,
            late_reply_permits: Arc::new(Semaphore::new(MAX_LATE_REPLIES)),
            tool_listings: ToolListings::default(),
            access_tokens: AccessTokens::default(),
            mcp_handshakes: Mutex::default(),
            requests: Arc::default(),
            body_memory: Arc::default(),
            reply_memory: Arc::default(),
            closing: watch::Sender::new(false),
            reloaded: watch::Sender::new(()),
        })
    }

    /// Decides every later request under `deployment`. Connections, open chains and counts stay.
    pub fn reload(&self, deployment: Arc<Deployment>) -> io::Result<()> {
        let is_new_policy = self.engine.deployment().policy.version != deployment.policy.version;
        self.engine.reload(deployment)?;
        self.reloaded.send_replace(());
        if is_new_policy
            && let Some(candidate) = self.candidate.policy()
            && let Err(error) = self.compare_with(candidate)
        {
            tracing::error!(
                "cannot compare the candidate policy with the reloaded one, so it is still compared with the old one: {error}"
            );
        }
        Ok(())
    }

    /// Evaluates every later call against `candidate` too, without effect, and restarts the count of
    /// differences.
    pub fn compare_with(&self, candidate: Arc<Policy>) -> io::Result<()> {
        self.engine.traces_all_values.store(candidate.has_provenance_rule(), Ordering::Relaxed);
        self.candidate.start(Arc::clone(&self.engine.deployment().policy), candidate)
    }
}
