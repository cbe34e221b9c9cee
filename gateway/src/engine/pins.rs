//! Remembers how each pinned tool was last listed, so that calls of one that has changed are refused.

use std::time::{Duration, Instant};

use parking_lot::Mutex;
use reachgate_core::call::PinCheck;
use reachgate_core::catalog::{Capability, Endpoint};
use reachgate_core::fast_hash::FastMap;
use reachgate_core::id::{Name, Time};
use reachgate_core::pin::{CHANGED_TOOL, Definition};
use reachgate_core::record::{Decision, Outcome, Record};
use reachgate_core::refusal::Code;
use serde_json::Value;

use super::Engine;
use crate::settings::Deployment;

/// After this, a call of a pinned tool has the server list its tools again first.
const CHECK_INTERVAL: Duration = Duration::from_secs(60);
/// A larger definition is not kept to be shown.
const MAX_KEPT_BYTES: usize = 256 << 10;

/// By agent and tool. Only pinned tools are here, which bounds it.
#[derive(Default)]
pub(crate) struct ListedTools(Mutex<FastMap<Name, FastMap<String, ListedTool>>>);

#[derive(Clone)]
pub(crate) struct ListedTool {
    pub(crate) pin: String,
    pub(crate) definition: Option<Definition>,
    /// When it was first listed with this pin.
    pub(crate) since: Time,
    seen: Instant,
    reported: Option<Instant>,
}

impl ListedTools {
    /// `None` if the tool has not been listed lately.
    pub(crate) fn check(&self, capability: &Capability) -> Option<PinCheck> {
        let Some(pin) = &capability.pin else { return Some(PinCheck::Passed) };
        let all = self.0.lock();
        let listed = all.get(&capability.agent)?.get(capability.method())?;
        let check = if listed.pin == *pin { PinCheck::Passed } else { PinCheck::Changed };
        (listed.seen.elapsed() < CHECK_INTERVAL).then_some(check)
    }

    /// How the tool was last listed, if that differs from its pin.
    pub(crate) fn change_of(&self, capability: &Capability) -> Option<ListedTool> {
        let (pin, all) = (capability.pin.as_ref()?, self.0.lock());
        all.get(&capability.agent)?.get(capability.method()).filter(|it| it.pin != *pin).cloned()
    }
}

impl Engine {
    /// Notes the pinned ones among a server's tools, and reports each that has newly changed.
    pub(super) fn record_pinned_tools(
        &self,
        deployment: &Deployment,
        endpoint: &Endpoint,
        tools: &[Value],
    ) {
        // A tool that is listed twice counts as changed if either item has.
        let (changed, same): (Vec<_>, Vec<_>) =
            tools.iter().partition(|tool| endpoint.has_changed(tool));
        let items =
            same.into_iter().map(|it| (it, false)).chain(changed.into_iter().map(|it| (it, true)));
        for (tool, has_changed) in items {
            let name = tool.get("name").and_then(Value::as_str).unwrap_or("");
            if endpoint.pins_of(name).next().is_none() {
                continue;
            }
            let (definition, mut all) = (Definition::of(tool), self.listed_tools.0.lock());
            let (pin, of_agent) =
                (definition.pin(), all.entry(endpoint.agent.clone()).or_default());
            let earlier = of_agent.remove(name);
            let same = earlier.as_ref().filter(|it| it.pin == pin);
            let reported = earlier.as_ref().and_then(|it| it.reported);
            // A description with the time in it would otherwise be reported with every list.
            let is_news = has_changed
                && same.is_none()
                && reported.is_none_or(|it| it.elapsed() >= CHECK_INTERVAL);
            let listed = ListedTool {
                definition: (has_changed && tool.to_string().len() <= MAX_KEPT_BYTES)
                    .then_some(definition),
                since: same.map_or_else(Time::now, |it| it.since),
                seen: Instant::now(),
                reported: is_news.then(Instant::now).or(reported),
                pin,
            };
            of_agent.insert(name.to_owned(), listed);
            drop(all);
            if is_news {
                self.report_changed_tool(deployment, endpoint, name);
            }
        }
    }

    fn report_changed_tool(&self, deployment: &Deployment, endpoint: &Endpoint, tool: &str) {
        let capability =
            endpoint.capabilities.iter().find(|it| it.pin.is_some() && it.method() == tool);
        let capability = capability.map(|it| it.name.to_string()).unwrap_or_default();
        let is_observing = deployment.policy.is_observing();
        let record = Record {
            time: Time::now().rfc3339(),
            call: self.ids.next().to_string(),
            agent: Some(endpoint.agent.to_string()),
            method: Some(CHANGED_TOOL.to_owned()),
            housekeeping: true,
            decision: if is_observing { Decision::WouldDeny } else { Decision::Deny },
            code: Some(Code::NotAllowed),
            cause: Some(format!("the definition of `{capability}` differs from its pin")),
            capability: Some(capability),
            outcome: Outcome::NotDispatched,
            policy_version: deployment.policy.version.clone(),
            fuzzing: deployment.is_test_run(),
            ..Record::default()
        };
        let _ = self.write_line(&self.log.queue_call(&record), &record.call);
        if !is_observing {
            self.notify(|observer| observer.on_tool_changed(self, &record));
        }
    }
}
