//! Gradual rollouts: candidate policies and canaries. See docs/reference/rollouts.md.

mod candidate;
mod sample;
mod side;

pub(crate) use self::candidate::Candidate;
pub(crate) use self::sample::{Action, Samples, Showing};
pub(crate) use self::side::{Pin, Posting, Rollout, Stage};
