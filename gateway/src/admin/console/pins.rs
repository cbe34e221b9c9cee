//! `/api/pins`: the pinned tools that this gateway has seen change.

use reachgate_core::pin::ReviewedDefinitions;
use serde_json::{Value, json};

use crate::admin::AdminRequest;

impl AdminRequest {
    pub(super) fn list_changed_tools(&self) -> Value {
        let deployment = &self.deployment;
        let pinned = deployment.policy.capabilities().iter().filter(|it| it.pin.is_some());
        let reviewed =
            std::cell::LazyCell::new(|| ReviewedDefinitions::beside(&deployment.settings.config));
        let changed = pinned.clone().filter_map(|capability| {
            let listed = self.engine().listed_tools.change_of(capability)?;
            let before = reviewed.get(capability.pin.as_ref()?);
            let lines =
                listed.definition.map(|it| it.difference_from(before.as_ref())).unwrap_or_default();
            let lines = lines.iter().map(|line| deployment.scrubber().scrub_text(line, usize::MAX));
            Some(json!({
                "capability": capability.name, "pinned": capability.pin, "found": listed.pin,
                "since": listed.since.rfc3339(), "has_reviewed": before.is_some(),
                "difference": lines.collect::<Vec<_>>(),
            }))
        });
        json!({"changed": changed.collect::<Vec<_>>(), "pinned": pinned.count()})
    }
}
