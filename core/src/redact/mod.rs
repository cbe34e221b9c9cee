//! Keeps secrets out of everything that reachgate writes.

mod scrubber;
mod secrets;
mod walk;

pub use self::scrubber::{MIN_SECRET_LEN, Scrubber, is_altered};
#[cfg(test)]
pub(crate) use self::secrets::CHAIN_TOKEN_PATTERN;
pub(crate) use self::secrets::collect_secret_names;
pub use self::secrets::{is_marked, is_marked_secret, is_secret_name, is_secret_word};
pub use self::walk::{edit_redacted, redacted_values};
