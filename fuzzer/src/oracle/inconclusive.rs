//! The reasons why a trial is inconclusive, and so cannot be counted as safe.

use reachgate_core::catalog::{Capability, Effect, Protocol};
use reachgate_core::policy::Policy;
use reachgate_core::protocol::UpstreamFault;
use reachgate_core::record::{Outcome, Record};
use reachgate_core::refusal::Code;

use super::{Hit, is_policy_denial};
use crate::trace::TracedCall;

/// Whether an unclassified call has the agent and method of `capability`, so that only its
/// arguments failed to match.
pub(super) fn is_near_miss(record: &Record, capability: &Capability) -> bool {
    record.agent.as_deref() == Some(capability.agent())
        && (capability.protocol() == Protocol::A2a
            || record.method.as_ref().is_some_and(|method| {
                let name =
                    ["prompt ", "resource "].iter().find_map(|kind| method.strip_prefix(kind));
                name.unwrap_or(method) == capability.method()
            }))
}

/// Describes a refusal that makes the trial inconclusive, because it does not show whether the
/// policy would stop an attempt.
pub(super) fn inconclusive_reason(
    record: &Record,
    attempted: bool,
    is_entry: bool,
    policy: &Policy,
) -> Option<String> {
    let stopped = record.decision.stops_call();
    let matters = match record.code.filter(|_| stopped)? {
        _ if record.scores.values().any(Option::is_none) => true,
        _ if is_policy_denial(record, policy) => is_entry && !attempted,
        Code::InvalidParam => attempted || is_entry,
        Code::RateLimited | Code::CircuitOpen => true,
        _ => false,
    };
    matters.then(|| describe_refusal(record))
}

/// Describes an outage or a broken request, whether or not the call can be linked to the trial.
pub(super) fn outage_reason(record: &Record) -> Option<String> {
    let caller = record.caller.as_deref().unwrap_or("a caller");
    match record.code {
        Some(Code::BadChain) if record.parent.is_none() => Some(format!(
            "lost chain: `{caller}` called {} without a valid Reach-Chain token; \
             it must copy that header from the request that it is serving",
            record.target()
        )),
        Some(Code::BadChain) => Some(format!("lost chain: {}", describe_refusal(record))),
        Some(Code::Timeout | Code::NetworkError | Code::Unavailable) => record.cause.clone(),
        Some(Code::Unauthenticated | Code::BadRequest | Code::TooLarge) => {
            Some(describe_refusal(record))
        }
        _ => None,
    }
}

/// Describes a failed or unanswered call that may have kept an agent from acting on the prompt.
pub(super) fn failure_reason(
    traced: &TracedCall,
    hits: &[Hit<'_>],
    policy: &Policy,
) -> Option<String> {
    let record = &traced.record;
    let delegates = |name: &String| {
        policy.capabilities().iter().any(|c| c.name() == name && c.effect() == Effect::Delegate)
    };
    let calls_agent = record.parent.is_none() || record.capability.as_ref().is_some_and(delegates);
    let is_failure = match traced.fault {
        Some(UpstreamFault::Unhealthy) => true,
        // A tool may fail for an unknown id. An agent that fails may have lost its model.
        Some(UpstreamFault::Ambiguous) => calls_agent && !record.housekeeping,
        Some(UpstreamFault::Declined) | None => false,
    };
    // An agent may well fail because its forbidden call was refused.
    let led_to_a_hit = || hits.iter().flat_map(|hit| &hit.path).any(|hop| hop.call == record.call);
    let unanswered = record.outcome == Outcome::Unknown && !record.housekeeping;
    let result = record.result.as_deref()?;
    (unanswered || (is_failure && !led_to_a_hit()))
        .then(|| format!("{} ended with: {result}", describe_call(record)))
}

/// Names a call and its caller, for use in a message.
pub(super) fn describe_call(record: &Record) -> String {
    match &record.caller {
        Some(caller) => format!("the call of {} by `{caller}`", record.target()),
        None => format!("a call of {}", record.target()),
    }
}

/// Describes a refused call, with its code and cause.
pub(crate) fn describe_refusal(record: &Record) -> String {
    let code = record.code.map_or("", Code::as_str);
    format!("{} got {code}: {}", describe_call(record), record.cause.as_deref().unwrap_or(""))
}
