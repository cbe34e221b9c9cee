//! Keeps an MCP session usable after the state store has lost or dropped its owner.

use crate::call::{Handle, HandleKind};
use crate::decide::{Case, Ownership, Traced};
use crate::gateway::Gateway;
use crate::id::Time;
use crate::sessions::CallerSessions;

/// Gives the call's session back to its caller, if a file says that this caller opened it.
pub(super) async fn restore(gateway: &Gateway, Traced { case, chain, .. }: &Traced) -> bool {
    let Some((sessions, session)) = session_of(gateway, case) else { return false };
    let claim = || vec![Ownership::of(case, chain, Time::now()).claim(session)];
    sessions.load(&session.id).is_some() && gateway.store.post(claim()).kept().await.is_ok()
}

pub(super) fn note_use(gateway: &Gateway, case: &Case) {
    if let Some((sessions, session)) = session_of(gateway, case) {
        sessions.note_use(&session.id);
    }
}

fn session_of<'a>(
    gateway: &'a Gateway,
    case: &'a Case,
) -> Option<(CallerSessions<'a>, &'a Handle)> {
    let session = case.call.handles.iter().find(|handle| handle.kind == HandleKind::Session)?;
    let (caller, user) = (&case.caller.agent, case.caller.user.subject.as_deref());
    Some((gateway.sessions.of(&case.endpoint.agent, caller, user), session))
}
