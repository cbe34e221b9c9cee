//! `rate`: at most `limit` calls in any window of length `per`.

use std::time::Duration;

use crate::id::Time;
use crate::refusal::{Code, Refusal};
use crate::state::{Mark, Window};

pub(crate) struct Rate {
    pub(crate) limit: u64,
    pub(crate) per: Duration,
}

impl Rate {
    pub(super) fn check(&self, window: Window<'_>, now: Time) -> Result<Mark, Refusal> {
        let mut used = window.total();
        if used < self.limit {
            return Ok(Mark::lasting(self.per, now, None));
        }
        let frees_a_place = window.marks().find(|mark| {
            used = used.saturating_sub(mark.amount);
            used < self.limit
        });
        let per = humantime::format_duration(self.per);
        let cause = format!("the limit of {} calls in {per} is used up", self.limit);
        let retry_after = frees_a_place.map(|mark| mark.expires.since(now).min(self.per));
        Err(Refusal { retry_after, ..Refusal::new(Code::RateLimited, cause) })
    }
}
