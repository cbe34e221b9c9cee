//! `conflict`: no two different capabilities within `within`, in either order.

use std::time::Duration;

use crate::config::Name;
use crate::id::Time;
use crate::refusal::{Code, Refusal};
use crate::state::{Mark, Window};

pub(crate) struct Conflict {
    pub(crate) within: Duration,
}

impl Conflict {
    pub(super) fn check(
        &self,
        window: Window<'_>,
        capability: &Name,
        now: Time,
    ) -> Result<Mark, Refusal> {
        // A call that conflicts leaves no mark, so all live marks are of one capability.
        match window.marks().next().and_then(|mark| mark.label.as_ref()) {
            Some(earlier) if earlier != capability => {
                let within = humantime::format_duration(self.within);
                let cause = format!(
                    "`{capability}` conflicts with a call of `{earlier}` in the last {within}"
                );
                Err(Refusal::new(Code::BusinessConflict, cause))
            }
            _ => Ok(Mark::lasting(self.within, now, Some(capability.clone()))),
        }
    }
}
