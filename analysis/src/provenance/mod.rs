//! What `learn`, fixes and campaigns need to write and to attack `provenance` rules.

mod evidence;
mod kind;
mod planted;

pub(crate) use self::evidence::{ArgumentEvidence, Evidence, Field, Trust, UsedValue};
pub(crate) use self::kind::{
    ArgumentKind, checks_a_code, is_destructive, names_a_venue, names_an_author, names_the_object,
    only_fetches, sets_something,
};
pub use self::planted::planted_values;
