//! Keeps one server running: starts it when it is needed, and again after it has died.

use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

use super::process::Process;
use super::routes::{Delivery, Message};
use crate::config::{Config, Name, Program};
use crate::forward::Failure;

const FIRST_PAUSE: Duration = Duration::from_millis(100);
/// Also how long a process has to have lived for its death not to count as a crash loop.
const LONGEST_PAUSE: Duration = Duration::from_secs(10);
const LARGEST_HANDSHAKE: usize = 64 << 10;

pub(super) struct Supervisor {
    agent: Name,
    program: Arc<Program>,
    is_session: bool,
    census: Weak<()>,
    /// The session's `initialize` and `initialized`, which a new process has to hear first.
    handshake: Mutex<Vec<Message>>,
    last_used: Mutex<Instant>,
    running: tokio::sync::Mutex<Running>,
}

#[derive(Default)]
struct Running {
    process: Option<Arc<Process>>,
    started: Option<Instant>,
    /// The least time from the last start to the next.
    pause: Duration,
}

impl Supervisor {
    pub(super) fn new(
        agent: Name,
        program: Arc<Program>,
        is_session: bool,
        census: Weak<()>,
    ) -> Self {
        let last_used = Mutex::new(Instant::now());
        Self {
            agent,
            program,
            is_session,
            census,
            handshake: Mutex::default(),
            last_used,
            running: Default::default(),
        }
    }

    /// `None` while it is starting or has a request to answer.
    pub(super) fn idle_for(&self) -> Option<Duration> {
        let running = self.running.try_lock().ok()?;
        running
            .process
            .as_ref()
            .is_none_or(|process| !process.is_busy())
            .then(|| self.last_used.lock().elapsed())
    }

    pub(super) fn remember_handshake(&self, message: &Message) {
        let mut handshake = self.handshake.lock();
        let expected = ["initialize", "notifications/initialized"].get(handshake.len()).copied();
        if self.is_session
            && expected.is_some()
            && message.method() == expected
            && message.size() <= LARGEST_HANDSHAKE
        {
            handshake.push(message.detached());
        }
    }

    /// Ends the requests in flight too, which would otherwise keep the process running.
    pub(super) async fn stop(&self) {
        if let Some(process) = self.running.lock().await.process.take() {
            process.abandon();
        }
    }

    /// A request that was in flight when the process died is never sent to the next.
    pub(super) async fn process(&self, config: &Arc<Config>) -> Result<Arc<Process>, Failure> {
        *self.last_used.lock() = Instant::now();
        let mut running = self.running.lock().await;
        if let Some(process) = running.process.as_ref().filter(|process| process.is_alive()) {
            return Ok(Arc::clone(process));
        }
        if let Some(started) = running.started {
            let died_young = started.elapsed() < LONGEST_PAUSE + running.pause;
            running.pause = if died_young {
                (running.pause * 2).clamp(FIRST_PAUSE, LONGEST_PAUSE)
            } else {
                Duration::ZERO
            };
            tokio::time::sleep_until(started + running.pause).await;
        }
        // Processes that have been told to go count until they have.
        while self.census.strong_count() > config.limits.stdio_processes {
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
        running.started = Some(Instant::now());
        let process = Process::start(
            &self.agent,
            &self.program,
            self.is_session,
            self.census.upgrade(),
            config,
        )
        .map_err(|error| Failure::unsent(format!("its program did not start: {error}")))?;
        let handshake = self.handshake.lock().clone();
        for message in &handshake {
            let died = || Failure::unsent(process.cause_of_end());
            let Some(mut inbox) = process.send(message).await.map_err(|_| died())? else {
                continue;
            };
            while !matches!(inbox.next().await.ok_or_else(died)?, Delivery::Response(_)) {}
        }
        Ok(Arc::clone(running.process.insert(Arc::new(process))))
    }
}
