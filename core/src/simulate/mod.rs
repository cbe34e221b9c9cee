//! Runs the gateway's decision code on calls that are not really made: made-up ones, or those in an
//! audit log.

pub mod candidates;
mod comparison;
mod observed_call;
pub mod replay;
mod simulator;

pub use self::comparison::{
    DecisionChange, PolicyComparison, RecordSource, ReplayReport, replay_log,
};
pub use self::observed_call::ObservedCall;
pub use self::simulator::{
    AddressedCall, CallHandle, SimulatedCall, SimulatedDecision, SimulatedOutcome, Simulator,
};
