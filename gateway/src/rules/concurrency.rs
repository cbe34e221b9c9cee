//! `concurrency`: at most `limit` calls open at once.

use std::time::Duration;

use super::{Occasion, Ruling};
use crate::refusal::{Code, Refusal};
use crate::state::{Change, Holds};

/// The smallest value of `Retry-After`, because the gateway cannot know when an open call will end.
const RETRY_AFTER: Duration = Duration::from_secs(1);

pub(crate) struct Concurrency {
    pub(crate) limit: usize,
}

impl Concurrency {
    pub(super) fn check(&self, at: &Occasion<'_>) -> Ruling {
        let (key, hold) = (at.key, at.hold());
        let holds = at.state.holds(key, at.now).iter();
        let open: Vec<_> =
            holds.filter(|hold| at.state.is_in_flight(hold, at.now)).cloned().collect();
        let is_full = open.len() >= self.limit;
        let take_a_place = Change::edit(key, at.origin(), move |holds, _| {
            *holds = Some(Holds(open.iter().chain([&hold]).cloned().collect()));
        });
        // An unfinished task keeps its slot until it stops.
        let call = at.call;
        Ruling::new(Some(take_a_place), move |ending| {
            (!ending.is_unfinished).then(|| Change::release(key, vec![call]))
        })
        .objecting(is_full, || {
            let cause = format!("the limit of {} open calls is reached", self.limit);
            Refusal { retry_after: Some(RETRY_AFTER), ..Refusal::new(Code::RateLimited, cause) }
        })
    }
}
