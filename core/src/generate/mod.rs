//! Generates values that fit a JSON Schema, for stubs and for simulated calls.

pub mod arguments;
pub mod example;
mod pattern;
mod rng;

pub use self::rng::Rng;
