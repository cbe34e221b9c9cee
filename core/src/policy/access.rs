//! Decisions that depend only on the two agents: handshakes, lists, and requests from an agent to
//! its own caller.

use super::{Mode, Policy};
use crate::catalog::{Endpoint, Method};
use crate::protocol::mcp::resource;
use crate::refusal::Refusal;
use crate::text::quoted;

impl Policy {
    /// Checks a request that uses no capability. `about` lists the prompts and resources that it
    /// reveals something about.
    pub fn check_access(
        &self,
        caller: &str,
        endpoint: &Endpoint,
        about: &[Method],
    ) -> Result<(), Refusal> {
        let could_use_all = about.iter().all(|method| self.could_use(caller, endpoint, method));
        if could_use_all && self.may_discover(caller, endpoint) {
            return Ok(());
        }
        let what = if could_use_all { "anything" } else { "that prompt or resource" };
        Err(Refusal::not_allowed(format!(
            "no grant allows {what} of `{}` to `{caller}`",
            endpoint.agent
        )))
    }

    /// Whether `caller` may send handshakes and list requests to this agent.
    pub fn may_discover(&self, caller: &str, endpoint: &Endpoint) -> bool {
        // One connection serves a whole process.
        let process = self.host_of(caller).map_or(caller, |host| host);
        self.with_hosted(process).any(|caller| {
            endpoint.discovery_callers.iter().any(|listed| listed == caller)
                || endpoint
                    .capabilities
                    .iter()
                    .any(|c| self.authorizer.could_admit(caller, &c.name))
        })
    }

    /// Whether `method` belongs in the lists that `caller` gets from this agent.
    pub fn is_listed_for(&self, caller: &str, endpoint: &Endpoint, method: &Method) -> bool {
        self.mode == Mode::Observe || self.could_use(caller, endpoint, method)
    }

    /// Whether the policy lets `caller` see the resource at this server, and if so, whether a capability
    /// names it with more than a `*`.
    pub fn names_resource(&self, caller: &str, endpoint: &Endpoint, uri: &str) -> Option<bool> {
        let (method, _) = resource::resolve(endpoint, uri).ok()?;
        let is_named = matches!(&method, Method::Resource(pattern) if pattern.as_str() != "*");
        self.is_listed_for(caller, endpoint, &method).then_some(is_named)
    }

    /// Checks a request from an agent to its own caller. The agent's `allow_asks` must include one
    /// of `kinds`.
    pub fn check_request_to_caller(
        &self,
        agent: &str,
        method: &str,
        kinds: &[&str],
    ) -> Result<(), Refusal> {
        if self.endpoint(agent).is_some_and(|e| {
            e.allowed_server_requests.iter().any(|allowed| kinds.contains(allowed))
        }) {
            return Ok(());
        }
        let lacking =
            kinds.first().map(|kind| format!(" without `allow_asks: {kind}`")).unwrap_or_default();
        Err(Refusal::not_allowed(format!(
            "`{agent}` may not send its caller {}{lacking}",
            quoted(method)
        )))
    }

    fn could_use(&self, caller: &str, endpoint: &Endpoint, method: &Method) -> bool {
        endpoint.methods.lookup(method).map(|capability| &capability.name).any(|name| {
            self.with_hosted(caller).any(|caller| {
                self.authorizer.could_admit(caller, name) && !self.authorizer.forbids(caller, name)
            })
        })
    }
}
