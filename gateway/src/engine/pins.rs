//! Remembers how each pinned tool was last listed, so that calls of one that has changed are refused.

use std::time::{Duration, Instant};

use parking_lot::Mutex;
use reachgate_core::call::{Handle, HandleKind, PinCheck};
use reachgate_core::catalog::{Capability, Endpoint};
use reachgate_core::fast_hash::FastMap;
use reachgate_core::id::{Name, Time};
use reachgate_core::keys::{Digest, Keys};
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

const MAX_SIGHTINGS: usize = 100_000;

#[derive(Default)]
pub(crate) struct ListedTools {
    /// The last definitions, by agent and tool. Only pinned tools are here, which bounds it.
    latest: Mutex<FastMap<Name, FastMap<String, ListedTool>>>,
    /// When each viewer last saw each tool, and its pin then.
    sightings: Mutex<FastMap<Digest, (Instant, String)>>,
}

/// One client of one server. Another client may be served by another process, with other definitions.
pub(crate) struct Viewer<'a> {
    pub(crate) keys: &'a Keys,
    pub(crate) agent: &'a str,
    pub(crate) caller: &'a str,
    pub(crate) subject: Option<&'a str>,
    pub(crate) handles: &'a [Handle],
}

impl Viewer<'_> {
    fn key(&self, tool: &str) -> Digest {
        let session =
            self.handles.iter().find(|it| it.kind == HandleKind::Session).map_or("", |it| &it.id);
        self.keys.digest([self.agent, self.caller, self.subject.unwrap_or(""), session, tool])
    }
}

#[derive(Clone)]
pub(crate) struct ListedTool {
    pub(crate) pin: String,
    pub(crate) definition: Option<Definition>,
    /// When it was first listed with this pin.
    pub(crate) since: Time,
    reported: Option<Instant>,
}

impl ListedTools {
    /// `None` if the viewer's list has not been read lately.
    pub(crate) fn check(&self, viewer: &Viewer<'_>, capability: &Capability) -> Option<PinCheck> {
        let sightings = self.sightings.lock();
        let (time, pin) = sightings.get(&viewer.key(capability.method()))?;
        let check =
            if capability.pin.as_ref() == Some(pin) { PinCheck::Passed } else { PinCheck::Changed };
        (time.elapsed() < CHECK_INTERVAL).then_some(check)
    }

    /// Notes that the viewer's whole list lacks the tool. No model has been shown such a tool, so it
    /// passes unless another list has had it changed.
    pub(crate) fn note_unlisted(&self, viewer: &Viewer<'_>, capability: &Capability) {
        let pin = self.change_of(capability).map(|it| it.pin).or_else(|| capability.pin.clone());
        self.note(viewer.key(capability.method()), pin.unwrap_or_default());
    }

    fn note(&self, key: Digest, pin: String) {
        let mut sightings = self.sightings.lock();
        if sightings.len() >= MAX_SIGHTINGS {
            // Forgetting only costs another list.
            sightings.clear();
        }
        sightings.insert(key, (Instant::now(), pin));
    }

    /// How the tool was last listed, if that differs from its pin.
    pub(crate) fn change_of(&self, capability: &Capability) -> Option<ListedTool> {
        let (pin, all) = (capability.pin.as_ref()?, self.latest.lock());
        all.get(&capability.agent)?.get(capability.method()).filter(|it| it.pin != *pin).cloned()
    }
}

impl Engine {
    /// Notes the pinned ones among a server's tools, and reports each that has newly changed.
    pub(super) fn record_pinned_tools(
        &self,
        deployment: &Deployment,
        endpoint: &Endpoint,
        viewer: &Viewer<'_>,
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
            let (definition, mut all) = (Definition::of(tool), self.listed_tools.latest.lock());
            let (pin, of_agent) =
                (definition.pin(), all.entry(endpoint.agent.clone()).or_default());
            self.listed_tools.note(viewer.key(name), pin.clone());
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
