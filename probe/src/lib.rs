//! Probes: checks that agents, tools and endpoints still work. Each takes the same path as real
//! traffic.

mod alert;
mod config_file;
mod failure;
mod file;
mod http_client;
mod path;
mod run;
mod scrub;
mod stream;
mod suite;

pub use alert::Alerts;
pub use config_file::ConfigFile;
pub use file::Options;
pub use suite::Suite;
