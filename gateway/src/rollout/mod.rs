//! Gradual rollouts: candidate policies and canaries. See docs/reference/rollouts.md.

mod assignment;
mod candidate;
mod sample;

pub(crate) use self::assignment::{CanaryAssignment, Pin, Rollout, Stage};
pub(crate) use self::candidate::Candidate;
pub(crate) use self::sample::{Action, CanarySample, Samples};
