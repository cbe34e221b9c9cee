//! The console: its files, and the routes that feed its views. docs/reference/console.md describes both.

mod calls;
mod files;
mod graph;
mod pins;
mod policies;
mod probes;
mod query;

use serde_json::{Value, json};

pub(super) use self::files::serve_file;
use super::{AdminRequest, no_such_route};
use crate::engine::ActionError;

impl AdminRequest {
    pub(super) async fn route_console(
        &self,
        view: &str,
        query: &str,
    ) -> Result<Value, ActionError> {
        match view {
            "me" => Ok(json!({
                "operator": self.operator,
                "observing": self.deployment.policy.is_observing(),
                "policy_version": self.deployment.policy.version,
                "has_replicas": self.engine().store.is_shared(),
            })),
            "calls" => self.list_calls(query).await,
            "graph" => self.show_graph(query).await,
            "pins" => Ok(self.list_changed_tools()),
            "policies" => self.describe_policies(query),
            "probes" => self.list_probes().await,
            _ => Err(no_such_route()),
        }
    }
}
