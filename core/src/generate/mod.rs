//! Generates values that fit a JSON Schema, for stubs and for simulated calls.

pub mod arguments;
pub mod example;
pub(crate) mod hostile;
mod pattern;
mod rng;
mod text_kind;

pub use self::rng::Rng;
pub(crate) use self::text_kind::TextKind;
