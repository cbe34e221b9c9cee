//! The engine decides calls, records them, and keeps the state that decisions depend on.
//!
//! A front end calls [`Engine::admit`] before it sends a call, and [`InFlightCall::settle`] when the
//! call has ended. The engine knows nothing of HTTP requests or of how a call is sent.

mod action;
mod admit;
mod approvals;
mod commit;
mod hosted;
mod in_flight;
mod late_reply;
mod observer;
mod pending;
mod pins;
mod policies;
mod recording;
mod reply_values;
mod result_check;
mod score;
mod settle;
pub mod state_loss;
mod tasks;
mod unauthenticated;
mod view;

use std::fs::{File, TryLockError};
use std::io;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::time::Duration;

use parking_lot::{Mutex, RwLock};
use reachgate_audit::{AuditLog, release_reserve_if_full};
use reachgate_client::service::ServiceClient;
use reachgate_core::id::{CallIdGenerator, Time};
use reachgate_core::keys::Keys;
use reachgate_core::private_file::private_file_options;
use reachgate_core::refusal::Refusal;
use reachgate_core::tool_schemas::ToolSchemas;
use serde_json::Value;

pub(crate) use self::action::ActionError;
pub(crate) use self::admit::{Stop, Submission};
pub(crate) use self::approvals::no_such_approval;
use self::hosted::HostedCalls;
pub(crate) use self::hosted::Resumed;
pub use self::in_flight::CallContext;
pub(crate) use self::in_flight::{CallProgress, InFlightCall};
pub(crate) use self::late_reply::LateReplyRecorder;
pub use self::observer::{Decided, Observer, Settlement};
pub(crate) use self::pending::PendingCall;
pub(crate) use self::pins::Viewer;
pub(crate) use self::policies::PUBLISH_INTERVAL;
use self::policies::RecentPolicies;
pub(crate) use self::settle::EndedBy;
use self::unauthenticated::UnauthenticatedRequests;
use crate::sessions::Sessions;
use crate::settings::{Deployment, Settings, Storage};
use crate::store::Store;

/// Unreadiness has to expire: a gateway that is out of rotation gets no call that could show that
/// its disk has recovered.
const UNREADY_AFTER_AUDIT_FAILURE: Duration = Duration::from_secs(10);

/// The deployment in force, with the keys, the state and the audit log of one data folder.
pub struct Engine {
    deployment: RwLock<Arc<Deployment>>,
    pub(crate) keys: Arc<Keys>,
    pub(crate) store: Store,
    pub(crate) log: AuditLog,
    pub(crate) sessions: Sessions,
    pub tool_schemas: Mutex<ToolSchemas>,
    pub(crate) listed_tools: pins::ListedTools,
    /// The client for scorers, webhooks and the span collector.
    pub(crate) services: ServiceClient,
    /// How many requests, handshakes and lists aside, are admitted and not yet fully answered.
    pub(crate) in_flight: AtomicUsize,
    /// Set when the gateway is stopping. No new chain may then begin.
    pub(crate) draining: AtomicBool,
    /// Set while a candidate policy needs the source of every argument.
    pub(crate) traces_all_values: AtomicBool,
    ids: CallIdGenerator,
    policies: RecentPolicies,
    hosted_calls: HostedCalls,
    observers: Vec<Arc<dyn Observer>>,
    unauthenticated: Mutex<UnauthenticatedRequests>,
    /// When a record last failed to be written.
    last_audit_failure: Mutex<Option<Time>>,
    /// The lock on `data_dir`. Two writers would break the audit log's hash chain.
    _lock: File,
}

impl Engine {
    /// Takes over the deployment's `data_dir`, and creates it if need be.
    pub(crate) fn open(
        deployment: Arc<Deployment>,
        observers: Vec<Arc<dyn Observer>>,
    ) -> io::Result<Self> {
        let Deployment { policy, settings } = &*deployment;
        let folder = &settings.data_dir;
        let lock = lock_data_dir(folder)?;
        // The log stays under its folder's own key, so that it verifies without any secret.
        let folder_keys = Keys::open(folder)?;
        let audit_key = folder_keys.audit.clone();
        let keys = Arc::new(match &settings.storage {
            Storage::Redis(redis) => redis.keys(),
            Storage::Memory | Storage::Journal => folder_keys,
        });
        // A restart is an operator's first answer to a full disk.
        release_reserve_if_full(folder);
        let store = Store::open(settings, &keys)?;
        let log = AuditLog::open(folder, audit_key, &policy.version, settings.retention)?;
        let engine = Self {
            store,
            log,
            keys,
            sessions: Sessions::new(settings.sessions_dir.clone()),
            tool_schemas: Mutex::new(ToolSchemas::read(folder)),
            listed_tools: Default::default(),
            services: ServiceClient::default(),
            in_flight: AtomicUsize::new(0),
            draining: AtomicBool::new(false),
            traces_all_values: AtomicBool::new(false),
            ids: CallIdGenerator::new()?,
            policies: RecentPolicies::default(),
            hosted_calls: HostedCalls::default(),
            observers,
            unauthenticated: Mutex::default(),
            last_audit_failure: Mutex::default(),
            deployment: RwLock::new(Arc::clone(&deployment)),
            _lock: lock,
        };
        engine.adopt_hosted_calls();
        engine.publish_policy(policy);
        Ok(engine)
    }

    pub fn deployment(&self) -> Arc<Deployment> {
        Arc::clone(&self.deployment.read())
    }

    /// Decides every later request under `deployment`. Open chains and counts stay.
    pub(crate) fn reload(&self, deployment: Arc<Deployment>) -> io::Result<()> {
        let mut current = self.deployment.write();
        if let Some(key) = key_that_needs_a_restart(&current.settings, &deployment.settings) {
            return Err(io::Error::other(format!(
                "adding, removing or moving `{key}` needs a restart"
            )));
        }
        self.log.record_reload(&deployment.policy.version, deployment.settings.retention)?;
        self.publish_policy(&deployment.policy);
        *current = deployment;
        Ok(())
    }

    /// Clears the state of every rule, unless it is shared with other gateways.
    pub fn clear_rule_state(&self) {
        self.store.clear_rule_state();
    }

    /// Keeps the schemas of an agent's tools, which have the form of an MCP list's items.
    pub(crate) fn record_tools(&self, deployment: &Deployment, agent: &str, tools: &[Value]) {
        let mut schemas = self.tool_schemas.lock();
        if schemas.add(agent, tools, deployment.scrubber())
            && !deployment.is_test_run()
            && let Err(error) =
                schemas.write(&deployment.settings.data_dir, deployment.policy.is_observing())
        {
            tracing::warn!("cannot save the tool schemas of `{agent}`: {error}");
        }
    }

    pub(crate) fn is_draining(&self) -> bool {
        self.draining.load(Ordering::SeqCst)
    }

    /// Checks that the engine is ready. The error says why a new task would be refused.
    pub(crate) async fn check_ready(&self) -> Result<(), String> {
        if self.is_draining() {
            return Err("the gateway is stopping".to_owned());
        }
        let is_recent = |time| Time::now().since(time) < UNREADY_AFTER_AUDIT_FAILURE;
        if self.last_audit_failure.lock().is_some_and(is_recent) {
            return Err("the audit log cannot be written".to_owned());
        }
        let read = self.store.read(|state, now| state.blocks(now).len()).await;
        read.map(drop).map_err(|error| Refusal::from(error).cause)
    }

    fn notify(&self, tell: impl Fn(&dyn Observer)) {
        for observer in &self.observers {
            tell(observer.as_ref());
        }
    }
}

fn key_that_needs_a_restart(old: &Settings, new: &Settings) -> Option<&'static str> {
    let has_admin_tls =
        |settings: &Settings| settings.admin.as_ref().is_some_and(|admin| admin.tls.is_some());
    let changes = [
        ("listen", old.listen != new.listen),
        ("data_dir", old.data_dir != new.data_dir),
        ("tls", old.scheme() != new.scheme()),
        ("state", old.storage != new.storage),
        ("admin.listen", old.admin_listen() != new.admin_listen()),
        ("admin.tls", has_admin_tls(old) != has_admin_tls(new)),
    ];
    changes.into_iter().find(|(_, differs)| *differs).map(|(key, _)| key)
}

fn lock_data_dir(folder: &Path) -> io::Result<File> {
    std::fs::create_dir_all(folder)?;
    let file = private_file_options().create(true).append(true).open(folder.join("lock"))?;
    match file.try_lock() {
        Ok(()) => Ok(file),
        Err(TryLockError::WouldBlock) => {
            Err(io::Error::new(io::ErrorKind::ResourceBusy, "another reachgate is using it"))
        }
        Err(TryLockError::Error(error)) => Err(error),
    }
}
