//! `rate`: at most `limit` calls in any window of length `per`.

use std::time::Duration;

use super::{Occasion, Ruling};
use crate::refusal::{Code, Refusal};
use crate::state::Mark;
use crate::text;

pub(crate) struct Rate {
    pub(crate) limit: u64,
    pub(crate) per: Duration,
}

impl Rate {
    pub(super) fn check(&self, at: &Occasion<'_>) -> Ruling {
        let cause = || {
            let per = text::duration(self.per);
            format!("the limit of {} calls in {per} is used up", self.limit)
        };
        spend(at, 1, self.limit.into(), self.per, cause)
    }
}

/// Counts `amount`, and reports a violation if that brings the window's total above `limit`.
pub(super) fn spend(
    at: &Occasion<'_>,
    amount: u128,
    limit: u128,
    per: Duration,
    cause: impl FnOnce() -> String,
) -> Ruling {
    let mut total = at.state.total(at.key, at.now).saturating_add(amount);
    let ruling = match amount {
        0 => Ruling::default(),
        _ => Ruling::counting(at, Mark { amount, ..Mark::lasting(per, at.now, None) }),
    };
    ruling.objecting(total > limit, || {
        let makes_room = at.marks().find(|mark| {
            total = total.saturating_sub(mark.amount);
            total <= limit
        });
        let retry_after = makes_room.map(|mark| mark.expires.since(at.now).min(per));
        Refusal {
            retryable: retry_after.is_some(),
            retry_after,
            ..Refusal::new(Code::RateLimited, cause())
        }
    })
}
