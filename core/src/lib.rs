//! The core of reachgate: the policy, the decision on a call, and the protocols' formats.
//!
//! It opens no connection and starts no task, so the gateway, the offline tools and the fuzzer all
//! run the same code. docs/architecture.md says how the modules fit together.

pub mod account;
pub mod call;
pub mod catalog;
pub mod cedar;
pub mod chain;
pub mod constraint;
pub mod decide;
pub mod destination;
pub mod document;
pub mod fast_hash;
pub mod field_path;
pub mod generate;
pub mod header;
pub mod id;
pub mod json;
pub mod keys;
pub mod path_prefix;
pub mod pin;
pub mod policy;
pub mod private_file;
pub mod protocol;
pub mod provenance;
pub mod record;
pub mod redact;
pub mod refusal;
pub mod rules;
pub mod simulate;
pub mod sources;
pub mod state;
pub mod test_plan;
pub mod text;
pub mod tool_schemas;
pub mod url;
pub mod value;
pub mod yaml;
