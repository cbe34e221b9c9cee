//! `requires`: refuses the calls in `calls` until one in `after` has succeeded.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{Occasion, Ruling};
use crate::id::Time;
use crate::refusal::{Code, Refusal};
use crate::state::Change;
use crate::text;

pub(crate) struct Requires {
    pub(crate) within: Duration,
}

/// Records that a call in `after` succeeded.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Permit {
    since: Time,
    pub(crate) until: Time,
}

impl Requires {
    pub(super) fn check(&self, at: &Occasion<'_>) -> Ruling {
        // A reload may have shortened `within`.
        let is_met = at.cell::<Permit>().is_some_and(|permit| at.now < permit.since + self.within);
        Ruling::default().objecting(!is_met, || {
            let cause = format!(
                "`{}` needs a successful call of {} first, within {}",
                at.facts.capability.name,
                at.rule.after_in_words(),
                text::duration(self.within)
            );
            Refusal::new(Code::BusinessConflict, cause)
        })
    }

    pub(super) fn learn(&self, at: &Occasion<'_>) -> Ruling {
        let within = self.within;
        let grant = Change::edit(at.key, at.origin(), move |permit, now| {
            *permit = Some(Permit { since: now, until: now + within });
        });
        Ruling::new(None, move |ending| ending.is_success.then(|| grant.clone()))
    }
}
