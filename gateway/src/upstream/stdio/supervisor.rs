//! Keeps one server running: starts it when it is needed, and again after it has died.

use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use reachgate_core::id::{CallId, Name};
use tokio::time::Instant;

use super::handshake::Handshake;
use super::process::Process;
use super::router::Message;
use crate::settings::{Deployment, Program};
use crate::upstream::SendError;

const MIN_BACKOFF: Duration = Duration::from_millis(100);
/// The longest delay before a restart. A process that lives this long is not in a crash loop.
const MAX_BACKOFF: Duration = Duration::from_secs(10);

/// Owns the process of one session, or of one caller and end user.
pub(super) struct Supervisor {
    agent: Name,
    program: Arc<Program>,
    is_session: bool,
    live_processes: Weak<()>,
    handshake: Mutex<Handshake>,
    last_used: Mutex<Instant>,
    running: tokio::sync::Mutex<RunState>,
}

#[derive(Default)]
struct RunState {
    process: Option<Arc<Process>>,
    started: Option<Instant>,
    /// The minimum time between the last start and the next.
    backoff: Duration,
}

impl Supervisor {
    pub(super) fn new(
        agent: Name,
        program: Arc<Program>,
        is_session: bool,
        live_processes: Weak<()>,
        handshake: Handshake,
    ) -> Self {
        let last_used = Mutex::new(Instant::now());
        Self {
            agent,
            program,
            is_session,
            live_processes,
            handshake: Mutex::new(handshake),
            last_used,

            running: Default::default(),
        }
    }

    /// The time since the server was last used, or `None` while it is starting or busy.
    pub(super) fn idle_for(&self) -> Option<Duration> {
        let running = self.running.try_lock().ok()?;
        running
            .process
            .as_ref()
            .is_none_or(|process| !process.is_busy())
            .then(|| self.last_used.lock().elapsed())
    }

    /// Notes the call for which a request is made. Returns whether a session has had another before.
    pub(super) fn note_parent(&self, parent: Option<CallId>) -> bool {
        parent.is_some_and(|parent| {
            self.is_session && *self.handshake.lock().parent.get_or_insert(parent) != parent
        })
    }

    pub(super) fn parent(&self) -> Option<CallId> {
        self.handshake.lock().parent.filter(|_| self.is_session)
    }

    /// Returns the session's handshake as JSON, if `message` has added to it.
    pub(super) fn record_handshake(&self, message: &Message) -> Option<Vec<u8>> {
        let mut handshake = self.handshake.lock();
        if self.is_session && handshake.record(message) {
            serde_json::to_vec(&*handshake).ok()
        } else {
            None
        }
    }

    /// Stops the process. This also ends the requests in flight, which would keep it running.
    pub(super) async fn stop(&self) {
        if let Some(process) = self.running.lock().await.process.take() {
            process.end_session();
        }
    }

    /// Returns the running process, or starts one and replays the handshake to it. A request that
    /// was in flight when a process died is never sent to the next.
    pub(super) async fn ensure_running(
        &self,
        deployment: &Arc<Deployment>,
    ) -> Result<Arc<Process>, SendError> {
        *self.last_used.lock() = Instant::now();
        let mut running = self.running.lock().await;
        if running.process.as_ref().is_some_and(|it| it.can_reach_protected_file(deployment)) {
            tracing::info!(
                "`{}` is started again, to keep it from a newly protected file",
                self.agent
            );
            // The old process stops once it has answered its requests in flight.
            *running = RunState::default();
        }
        if let Some(process) = running.process.as_ref().filter(|process| process.is_alive()) {
            return Ok(Arc::clone(process));
        }
        if let Some(started) = running.started {
            let is_crash_loop = started.elapsed() < MAX_BACKOFF + running.backoff;
            running.backoff = if is_crash_loop {
                (running.backoff * 2).clamp(MIN_BACKOFF, MAX_BACKOFF)
            } else {
                Duration::ZERO
            };
            tokio::time::sleep_until(started + running.backoff).await;
        }
        // A process that is stopping counts towards the limit until it has exited.
        while self.live_processes.strong_count() > deployment.limits().stdio_processes {
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
        running.started = Some(Instant::now());
        let process = Process::start(
            &self.agent,
            &self.program,
            self.is_session,
            self.live_processes.upgrade(),
            deployment,
        )
        .map_err(|error| SendError::unsent(format!("its program did not start: {error}")))?;
        let mut handshake = self.handshake.lock().clone();
        let endpoint =
            deployment.policy.endpoint(&self.agent).filter(|_| !deployment.policy.is_observing());
        if endpoint
            .is_some_and(|endpoint| handshake.retain_allowed(&endpoint.allowed_server_requests))
        {
            let agent = &self.agent;
            tracing::warn!(
                "`{agent}` starts without its client's roots, since it has no `allow_asks: roots`"
            );
        }
        handshake.replay(&process).await?;
        Ok(Arc::clone(running.process.insert(Arc::new(process))))
    }
}
