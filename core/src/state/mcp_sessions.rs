//! The sessions of the single MCP endpoint, each of which stands for one session with each server.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::change::StateOperation;
use super::{CellContent, Change, Key, Pool, State, user_account};
use crate::call::Caller;
use crate::id::{Name, Time};
use crate::keys::Keys;

#[derive(Clone, Serialize, Deserialize)]
pub struct McpSession {
    /// The task of the calls that name no other.
    pub task: Name,
    /// The parameters of `initialize` for a server that joins the session.
    pub hello: Arc<Value>,
    pub links: Arc<BTreeMap<Name, Arc<Link>>>,
    pub until: Time,
}

/// What a session has agreed with one server.
#[derive(PartialEq, Serialize, Deserialize)]
pub struct Link {
    /// Whether the server is spoken to without a handshake, as in the 2026 revision.
    pub is_stateless: bool,
    pub version: String,
    pub session: Option<String>,
    pub capabilities: Value,
    #[serde(skip)]
    pub instructions: Option<String>,
}

impl State {
    pub(super) fn open_mcp_session(
        &mut self,
        key: Key,
        account: &Name,
        session: &McpSession,
        quota: usize,
        now: Time,
    ) {
        if self.get::<McpSession>(key, now).is_none() {
            let charged = self.account_to_charge(Pool::McpSessions, account, quota);
            self.set_cell(key, &charged, session.clone().into_cell(), now);
            self.evict_to_quota(Pool::McpSessions, account, quota, now);
        }
    }
}

impl Change {
    /// Adds the session, unless there is one under that key.
    pub fn open_mcp_session(
        key: Key,
        caller: &Caller,
        keys: &Keys,
        session: McpSession,
        quota: usize,
    ) -> Self {
        let account = user_account(&caller.agent, caller.user.subject.as_ref(), keys);
        Self::charged(key, &account, StateOperation::OpenMcpSession(session, quota))
    }

    pub fn renew_mcp_session(key: Key, length: Duration) -> Self {
        Self::new(key, StateOperation::RenewMcpSession(length))
    }

    pub fn set_link(key: Key, agent: Name, link: Arc<Link>) -> Self {
        Self::new(key, StateOperation::SetLink(agent, link))
    }
}
