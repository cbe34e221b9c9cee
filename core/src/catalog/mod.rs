//! What the policy declares: the agents, their capabilities, and the limits on what they send.

mod agent;
mod capability;
mod claims;
mod endpoint;
mod limits;
mod mcp_names;
mod methods;
mod params;
mod resource;
mod route;
mod schema;
mod selector;
mod shape;

pub use self::agent::{Agent, is_agent_name};
pub use self::capability::{Capability, Effect, Method, contains_name, read_matches, read_scopes};
pub use self::claims::{ClaimTypes, read_claim_types};
pub(crate) use self::endpoint::UPSTREAM_KEYS;
pub use self::endpoint::{Endpoint, Protocol, SUBJECT_PLACEHOLDER};
pub use self::limits::Limits;
pub use self::mcp_names::{ItemKind, McpNames, public_name};
pub use self::params::Params;
pub use self::resource::UriPattern;
pub use self::route::Route;
pub use self::schema::is_keyword_for;
pub(crate) use self::selector::glob;
pub use self::selector::{Catalog, Selection, selects};
pub use self::shape::{Shape, allowed_types};
