//! A running gateway's parts, and the feed of what it does.

use std::fmt::Display;
use std::fs::{File, TryLockError};
use std::io;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::Duration;

use http::{Request, Response};
use parking_lot::{Mutex, RwLock};
use tokio::sync::Semaphore;

use crate::admin::Notifications;
use crate::approval::TaskHistory;
use crate::audit::{AuditLog, Outcome, OutcomeRecord, QueuedLine, Record};
use crate::config::{Config, Storage};
use crate::forward::{Body, ServiceClient, Upstream, full_body};
use crate::id::{CallIdGenerator, Time};
use crate::keys::{Keys, private_file_options};
use crate::protocol::UpstreamFault;
use crate::refusal::Code;
use crate::rollout::{Candidate, Samples};
use crate::sessions::Sessions;
use crate::store::Store;
use crate::telemetry::{Metrics, Spans};
use crate::tool_schemas::ToolSchemas;
use crate::unauthenticated::UnauthenticatedRequests;

/// How many late replies to writes the gateway waits for at once.
const MAX_LATE_REPLY_WATCHERS: usize = 1024;

/// Something that happened to a call. `Decided` comes before any event about how it ended.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub enum Event {
    /// Comes just before `Decided`, for a request that could be read.
    #[doc(hidden)]
    Observed(crate::simulate::ObservedCall),
    Decided(Box<Record>),
    #[non_exhaustive]
    Settled {
        call: String,
        outcome: Outcome,
        /// Set if the gateway, not the upstream, failed the call.
        code: Option<Code>,
        result: String,
        fault: Option<UpstreamFault>,
    },
    /// The callee's task waits for its caller. Its chain token stays valid meanwhile.
    #[non_exhaustive]
    Waiting {
        call: String,
    },
    /// The callee has finished. Its chain token stays valid for `linger`.
    #[non_exhaustive]
    Closed {
        call: String,
        linger: Duration,
        /// Set if its task was seen to end badly, which may be after the call was settled.
        fault: Option<UpstreamFault>,
    },
}

type EventListener = Box<dyn Fn(Event) + Send + Sync>;

/// A running gateway: its configuration, keys, state, audit log and upstream.
pub struct Gateway {
    config: RwLock<Arc<Config>>,
    pub(crate) keys: Arc<Keys>,
    pub(crate) ids: CallIdGenerator,
    pub(crate) store: Store,
    pub(crate) log: AuditLog,
    pub(crate) unauthenticated: Mutex<UnauthenticatedRequests>,
    pub(crate) sessions: Sessions,
    pub(crate) tool_schemas: Mutex<ToolSchemas>,
    pub(crate) upstream: Arc<dyn Upstream>,
    pub(crate) services: ServiceClient,
    pub(crate) notices: Notifications,
    pub(crate) metrics: Metrics,
    pub(crate) spans: Spans,
    pub(crate) samples: Samples,
    pub(crate) candidate: RwLock<Option<Candidate>>,
    /// When a record last failed to be written.
    pub(crate) last_audit_failure: Mutex<Option<Time>>,
    pub(crate) late_reply_permits: Arc<Semaphore>,
    /// The bytes of all the request bodies in memory.
    pub(crate) body_bytes: Arc<AtomicUsize>,
    /// How many requests, handshakes and lists aside, are admitted and not yet fully answered.
    pub(crate) in_flight: AtomicUsize,
    pub(crate) draining: AtomicBool,
    /// Set when draining is over, and connections are to close.
    pub(crate) closing: tokio::sync::watch::Sender<bool>,
    listener: Option<EventListener>,
    /// The lock on `data_dir`. Two writers would break the audit log's hash chain.
    _lock: File,
}

impl Gateway {
    /// Takes over the configuration's `data_dir`, making it if need be.
    pub fn open(config: Arc<Config>, upstream: Arc<dyn Upstream>) -> io::Result<Self> {
        let folder = config.data_dir.clone();
        let open = || {
            let lock = lock_data_dir(&folder)?;
            // The log stays under its folder's own key, so that it verifies without any secret.
            let folder_keys = Keys::open(&folder)?;
            let audit = folder_keys.audit.clone();
            let keys = Arc::new(match &config.storage {
                Storage::Redis(redis) => redis.keys(),
                Storage::Memory | Storage::Journal => folder_keys,
            });
            let store = Store::open(&config, &keys)?;
            store.publish_policy(&config);
            Ok(Self {
                store,
                unauthenticated: Mutex::default(),
                log: AuditLog::open(&folder, audit, &config.version, config.retention)?,
                keys,
                sessions: Sessions::new(config.sessions_dir.clone()),
                tool_schemas: Mutex::new(ToolSchemas::read(&folder)),
                ids: CallIdGenerator::new()?,
                services: ServiceClient::default(),
                notices: Notifications::default(),
                metrics: Metrics::new().map_err(io::Error::other)?,
                spans: Spans::default(),
                samples: Samples::default(),
                candidate: RwLock::default(),
                last_audit_failure: Mutex::default(),
                late_reply_permits: Arc::new(Semaphore::new(MAX_LATE_REPLY_WATCHERS)),
                config: RwLock::new(config),
                body_bytes: Arc::default(),
                in_flight: AtomicUsize::new(0),
                draining: AtomicBool::new(false),
                closing: tokio::sync::watch::Sender::new(false),
                upstream,
                listener: None,
                _lock: lock,
            })
        };
        open().map_err(|error: io::Error| {
            let message = format!("cannot use the data folder {}: {error}", folder.display());
            io::Error::new(error.kind(), message)
        })
    }

    /// Calls `feed` with every event, before the caller can see the reply that goes with it.
    /// With shared state, it is not told when a task that outlived its reply stops.
    #[must_use]
    pub fn with_listener(self, listener: impl Fn(Event) + Send + Sync + 'static) -> Self {
        Self { listener: Some(Box::new(listener)), ..self }
    }

    /// Decides every later request under `config`. Connections, open chains and counts stay.
    pub fn reload(&self, config: Arc<Config>) -> io::Result<()> {
        let mut current = self.config.write();
        let has_admin_tls =
            |config: &Config| config.admin.as_ref().is_some_and(|a| a.tls.is_some());
        let fixed = [
            ("listen", current.listen != config.listen),
            ("data_dir", current.data_dir != config.data_dir),
            ("tls", current.scheme() != config.scheme()),
            ("state", current.storage != config.storage),
            ("admin.listen", current.admin_listen() != config.admin_listen()),
            ("admin.tls", has_admin_tls(&current) != has_admin_tls(&config)),
        ];
        if let Some((key, _)) = fixed.iter().find(|(_, differs)| *differs) {
            return Err(io::Error::other(format!(
                "adding, removing or moving `{key}` needs a restart"
            )));
        }
        self.log.record_reload(&config.version, config.retention)?;
        self.store.publish_policy(&config);
        let is_new = std::mem::replace(&mut *current, config).version != current.version;
        drop(current);
        let candidate =
            self.candidate.read().as_ref().map(|candidate| Arc::clone(&candidate.config));
        if is_new
            && let Some(candidate) = candidate
            && let Err(error) = self.compare_with(candidate)
        {
            tracing::error!(
                "cannot compare the candidate policy with the reloaded one, so it is still compared with the old one: {error}"
            );
        }
        Ok(())
    }

    /// Evaluates every later call against `candidate` too, without effect, and restarts the count
    /// of differences.
    #[doc(hidden)]
    pub fn compare_with(&self, candidate: Arc<Config>) -> io::Result<()> {
        let started = Candidate::start(self.config(), candidate, self.metrics.candidate.clone())?;
        *self.candidate.write() = Some(started);
        Ok(())
    }

    /// Takes a request from this process through the same steps as one from the network.
    pub async fn call(self: &Arc<Self>, request: Request<bytes::Bytes>) -> Response<Body> {
        let (head, body) = request.into_parts();
        crate::pipeline::handle(Arc::clone(self), Arc::default(), head, full_body(body)).await
    }

    pub(crate) fn config(&self) -> Arc<Config> {
        Arc::clone(&self.config.read())
    }

    /// Clears the state of every rule, unless it is shared with other gateways.
    pub fn clear_rule_state(&self) {
        self.store.clear_rule_state();
    }

    pub(crate) fn has_listener(&self) -> bool {
        self.listener.is_some()
    }

    pub(crate) fn emit(&self, event: impl FnOnce() -> Event) {
        if let Some(listener) = &self.listener {
            listener(event());
        }
    }

    /// Writes the record at once.
    pub(crate) fn record(&self, config: &Config, record: Record) -> io::Result<u64> {
        let call = record.call.clone();
        self.write_line(&self.queue_record(config, record), call)
    }

    /// Counts and announces a decision, and queues its record for [`Gateway::write_line`].
    pub(crate) fn queue_record(&self, config: &Config, record: Record) -> QueuedLine {
        self.add_to_task_history(config, &record);
        let line = self.log.queue_call(&record);
        self.metrics.record_decision(config, &record);
        if let Some(candidate) = &*self.candidate.read() {
            candidate.on_decision(&record);
        }
        self.emit(|| Event::Decided(Box::new(record)));
        line
    }

    /// Writes a queued line to the audit log, and returns its number.
    pub(crate) fn write_line(&self, line: &QueuedLine, call: impl Display) -> io::Result<u64> {
        self.log.write(line).inspect_err(|error| {
            tracing::error!("cannot write call {call} to the audit log: {error}");
            self.note_audit_failure();
        })
    }

    pub(crate) fn note_audit_failure(&self) {
        self.metrics.audit_failures.inc();
        *self.last_audit_failure.lock() = Some(Time::now());
    }

    /// Whether task histories are kept in the store, so that any replica can show them with an
    /// approval.
    pub(crate) fn keeps_task_history(&self, config: &Config) -> bool {
        self.store.is_shared() && config.rules.iter().any(|rule| rule.approval_settings().is_some())
    }

    pub(crate) fn add_to_task_history(&self, config: &Config, record: &Record) {
        if let Some(origin) = record.chain.first()
            && record.task.is_some()
            && !record.housekeeping
            && self.keeps_task_history(config)
        {
            let note = TaskHistory::add_call(
                record.to_summary(config),
                &origin.as_str().into(),
                &self.keys,
            );
            self.store.submit_best_effort(note);
        }
    }

    /// Announces an outcome and queues it for [`Gateway::write_line`]. If the write fails, the call
    /// stays `unknown` in the log.
    pub(crate) fn settle(
        &self,
        settlement: OutcomeRecord,
        fault: Option<UpstreamFault>,
    ) -> QueuedLine {
        let line = self.log.queue_outcome(&settlement);
        let OutcomeRecord { call, outcome, code, result, .. } = settlement;
        if let Some(candidate) = &*self.candidate.read() {
            candidate.on_outcome(&call, outcome, &result);
        }
        if code.is_some_and(|code| code != Code::NotAllowed) {
            tracing::warn!("call {call}: {result}");
        }
        self.emit(|| Event::Settled { call, outcome, code, result, fault });
        line
    }
}

fn lock_data_dir(folder: &Path) -> io::Result<File> {
    std::fs::create_dir_all(folder)?;
    let file = private_file_options().create(true).append(true).open(folder.join("lock"))?;
    match file.try_lock() {
        Ok(()) => Ok(file),
        Err(TryLockError::WouldBlock) => Err(io::Error::other("another reachgate is using it")),
        Err(TryLockError::Error(error)) => Err(error),
    }
}
