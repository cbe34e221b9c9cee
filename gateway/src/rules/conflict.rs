//! `conflict`: refuses a call if a different capability in `calls` was called in the last `within`.

use std::time::Duration;

use super::{Occasion, Ruling};
use crate::refusal::{Code, Refusal};
use crate::state::Mark;
use crate::text;

pub(crate) struct Conflict {
    pub(crate) within: Duration,
}

impl Conflict {
    pub(super) fn check(&self, at: &Occasion<'_>) -> Ruling {
        let capability = &at.facts.capability.name;
        let other =
            at.marks().filter_map(|mark| mark.label.as_ref()).find(|name| *name != capability);
        let objection = other.map(|other| {
            let within = text::duration(self.within);
            let cause =
                format!("`{capability}` conflicts with a call of `{other}` in the last {within}");
            Refusal::new(Code::BusinessConflict, cause)
        });
        let mark = Mark::lasting(self.within, at.now, Some(capability.clone()));
        Ruling { objection, ..Ruling::counting(at, mark) }
    }
}
