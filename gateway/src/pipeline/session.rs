//! Keeps an MCP session usable after the state store has lost or dropped its owner.

use crate::call::{Handle, HandleKind};
use crate::decide::{CallRequest, Ownership, ResolvedCall};
use crate::gateway::Gateway;
use crate::id::Time;
use crate::sessions::CallerSessions;

/// Gives the call's session back to its caller, if a file says that this caller opened it.
pub(super) async fn restore(
    gateway: &Gateway,
    ResolvedCall { request, chain, .. }: &ResolvedCall,
) -> bool {
    let Some((sessions, session)) = find_session(gateway, request) else { return false };
    let claim = || vec![Ownership::new(request, chain, Time::now()).claim(session)];
    sessions.load(&session.id).is_some() && gateway.store.submit(claim()).wait().await.is_ok()
}

pub(super) fn note_use(gateway: &Gateway, request: &CallRequest) {
    if let Some((sessions, session)) = find_session(gateway, request) {
        sessions.note_use(&session.id);
    }
}

fn find_session<'a>(
    gateway: &'a Gateway,
    request: &'a CallRequest,
) -> Option<(CallerSessions<'a>, &'a Handle)> {
    let session = request.call.handles.iter().find(|handle| handle.kind == HandleKind::Session)?;
    let (caller, user) = (&request.caller.agent, request.caller.user.subject.as_deref());
    Some((gateway.sessions.for_caller(&request.endpoint.agent, caller, user), session))
}
