//! Checks a call against the earlier hops of its chain.
//!
//! INVARIANT (authority only narrows): after a reload, an open chain may do only what is allowed by
//! both the current policy and the policy under which each hop was made.

use std::sync::Arc;

use super::{CallRequest, ResolvedCall};
use crate::catalog::Selection;
use crate::cedar::{Clause, Facts};
use crate::chain::{Chain, Hop};
use crate::policy::Policy;

/// The first hop that may not lead to `capability`.
pub(super) fn find_blocking_hop<'c>(
    policy: &Policy,
    chain: &'c Chain,
    capability: &str,
) -> Option<&'c Hop> {
    let leads_to =
        |onward: &[Selection], name: &str| onward.iter().any(|names| names.contains(name));
    chain.hops().enumerate().find_map(|(position, hop)| {
        let still_leads_there = || {
            let onward = current_onward(policy, &chain.before_hop(position), hop);
            let later = chain.hops().skip(position + 1).map(|later| &*later.capability);
            later.chain([capability]).all(|name| leads_to(&onward, name))
        };

        let passes = leads_to(&hop.onward, capability)
            && (policy.has_version(&hop.version) || still_leads_there());
        (!passes).then_some(hop)
    })
}

/// The current grants that allow the hop. If its arguments no longer show which, all that might.
pub(super) fn grants_of_hop(policy: &Policy, chain: &Chain, hop: &Hop) -> Vec<Arc<Clause>> {
    let before = chain.before_hop(chain.hops().take_while(|it| !std::ptr::eq(*it, hop)).count());
    let admitting = policy.catalog.capability(&hop.capability).and_then(|capability| {
        let facts = Facts { caller: &hop.caller, capability, args: &hop.args, chain: &before };
        policy.authorizer.authorize(&facts).ok()
    });
    admitting.unwrap_or_else(|| {
        policy.authorizer.permits(&hop.caller, &hop.capability).cloned().collect()
    })
}

/// Whether every earlier policy of the chain also admits a call that the current policy admits.
pub(super) fn earlier_policies_admit(resolved: &ResolvedCall, facts: &Facts<'_>) -> bool {
    let CallRequest { policy, call, .. } = &*resolved.request;
    let older = || facts.chain.hops().filter(|hop| !policy.has_version(&hop.version));
    if older().next().is_none() {
        return true;
    }
    let policy_of = |hop: &Hop| {
        resolved
            .earlier_policies
            .iter()
            .find(|earlier| earlier.has_version(&hop.version))
            .map(Arc::as_ref)
    };
    let earlier: Option<Vec<&Policy>> = older().map(policy_of).collect();
    // An earlier policy that is no longer available may have been stricter.
    let Some(mut earlier) = earlier else { return false };
    earlier.dedup_by_key(|earlier| &earlier.version);
    let admits = |earlier: &&Policy| {
        let capability = earlier.endpoint(&facts.capability.agent)?.capability_for(call)?;
        if let Some(params) = &capability.params
            && !call.lacks_arguments
        {
            params.check(facts.args, capability).ok()?;
        }
        if call.lacks_arguments && earlier.authorizer.reads(facts.caller, &capability.name, "args")
        {
            return None;
        }
        let permits = earlier.authorizer.authorize(&Facts { capability, ..*facts }).ok();
        permits.filter(|_| capability.name == facts.capability.name)
    };
    !policy.authorizer.reads_unextracted_claim(facts)
        && earlier.iter().all(|each| admits(each).is_some())
}

/// The `onward` that the hop would get if it were made now.
fn current_onward(policy: &Policy, before: &Chain, hop: &Hop) -> Vec<Selection> {
    let Some(capability) = policy.catalog.capability(&hop.capability) else { return Vec::new() };
    let may_start = policy.is_origin(&before.origin);
    let facts = Facts { caller: &hop.caller, capability, args: &hop.args, chain: before };
    let arguments_fit = match (&capability.params, hop.args_are_whole) {
        (Some(params), true) => params.check(&hop.args, capability).is_ok(),
        (None, true) => true,
        // To a condition, an argument that was too large to keep would look absent.
        (_, false) => !policy.authorizer.reads_an_absent_argument(&facts),
    };
    if !may_start || !arguments_fit || policy.authorizer.reads_unextracted_claim(&facts) {
        return Vec::new();
    }
    let permits = policy.authorizer.authorize(&facts).ok();
    permits.into_iter().flatten().map(|clause| clause.onward.clone()).collect()
}
