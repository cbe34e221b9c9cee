//! `not_after`: refuses the calls in `calls` once one in `after` has been admitted.

use std::time::Duration;

use super::{Occasion, Ruling};
use crate::refusal::{Code, Refusal};
use crate::state::Mark;
use crate::text;

pub(crate) struct NotAfter {
    pub(crate) within: Duration,
}

impl NotAfter {
    pub(super) fn check(&self, at: &Occasion<'_>) -> Ruling {
        let objection = at.marks().find_map(|mark| mark.label.as_ref()).map(|earlier| {
            let (capability, within) = (&at.facts.capability.name, text::duration(self.within));
            let cause =
                format!("`{capability}` may not follow a call of `{earlier}` within {within}");
            Refusal::new(Code::BusinessConflict, cause)
        });
        Ruling { objection, ..Ruling::default() }
    }

    /// Records a call in `after` as soon as it is admitted, because a reply that breaks off may
    /// still have been read.
    pub(super) fn learn(&self, at: &Occasion<'_>) -> Ruling {
        Ruling::counting(
            at,
            Mark::lasting(self.within, at.now, Some(at.facts.capability.name.clone())),
        )
    }
}
