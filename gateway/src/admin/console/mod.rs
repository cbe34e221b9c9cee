//! The console: its files, and the routes that feed its views. docs/reference/console.md describes both.

mod calls;
mod files;
mod graph;
mod policies;
mod probes;
mod query;

use serde_json::{Value, json};

pub(super) use self::files::file;
use super::{Failure, Visit, no_such_route};

impl Visit {
    pub(super) async fn view(&self, view: &str, query: &str) -> Result<Value, Failure> {
        match view {
            "me" => Ok(json!({
                "operator": self.operator,
                "observing": self.config.is_observing(),
                "policy_version": self.config.version,
            })),
            "calls" => self.list_calls(query).await,
            "graph" => self.draw_graph(query).await,
            "policies" => self.describe_policies(query),
            "probes" => self.list_probes().await,
            _ => Err(no_such_route()),
        }
    }
}
