//! The two requests of the decision API: one begins a hosted agent's call, and the other ends it.

use serde_json::Value;

use super::{CallStatus, UpstreamFault};
use crate::call::Call;
use crate::catalog::{Effect, Endpoint, Limits, Method};
use crate::json::{self, Object};
use crate::record::Outcome;
use crate::redact::collect_secret_names;
use crate::refusal::Refusal;
use crate::text::quoted;

/// A host's request to run a call.
pub struct Beginning {
    pub agent: String,
    /// The function's name, or `message`.
    pub name: String,
    args: Object,
    /// The JSON Schema of a function's arguments.
    pub schema: Option<Value>,
}

/// A host's report of how a call ended.
pub struct Ending {
    pub status: CallStatus,
    pub result: Value,
}

impl Beginning {
    pub fn parse(body: &[u8], limits: &Limits) -> Result<Self, Refusal> {
        let [capability, args, schema] =
            read_members(body, limits, ["capability", "args", "schema"])?;
        let named = capability
            .as_str()
            .and_then(|text| text.split_once('/'))
            .filter(|(_, name)| !name.is_empty());
        let (agent, name) = named.ok_or_else(|| {
            Refusal::bad_request("`capability` must be a text of the form `agent/name`")
        })?;
        let args = match args {
            Value::Object(args) => args,
            Value::Null => Object::new(),
            _ => return Err(Refusal::bad_request("`args` must be an object")),
        };
        if !schema.is_object() && !schema.is_null() {
            return Err(Refusal::bad_request("`schema` must be an object"));
        }
        Ok(Self {
            agent: agent.to_owned(),
            name: name.to_owned(),
            args,
            schema: Some(schema).filter(Value::is_object),
        })
    }

    /// The call. `name` may be a capability's own name or its `method`.
    pub fn into_call(self, endpoint: &Endpoint) -> Result<Call, Refusal> {
        let by_name = || {
            let is_named =
                |name: &str| name.split_once('/').is_some_and(|(_, own)| own == self.name);
            endpoint
                .capabilities
                .iter()
                .find(|it| is_named(it.name()) && it.method != Method::Wildcard)
        };
        let by_method = endpoint
            .methods
            .lookup(&Method::Named(self.name.clone()))
            .find(|it| it.method != Method::Wildcard);
        let capability = by_method.or_else(by_name);
        // A campaign would take such a function for an agent, and really run it.
        if self.schema.is_some()
            && self.name == "message"
            && capability.is_some_and(|it| it.effect == Effect::Delegate)
        {
            return Err(Refusal::bad_request(
                "`message` names a hand-over to an agent: give the function another name, or declare it with an `effect`",
            ));
        }
        let mut call = Call::invoke(capability.map_or(&self.name, |it| it.method()), self.args);
        if let Some(schema) = &self.schema {
            collect_secret_names(schema, &mut call.marked_secret);
        }
        Ok(call)
    }
}

impl Ending {
    pub fn parse(body: &[u8], limits: &Limits) -> Result<Self, Refusal> {
        let [outcome, result] = read_members(body, limits, ["outcome", "result"])?;
        let status = match serde_json::from_value(outcome) {
            Ok(Outcome::Succeeded) => CallStatus::succeeded("ok"),
            Ok(Outcome::Failed) => {
                CallStatus::failed("error", UpstreamFault::Ambiguous).with_error_text(Some(&result))
            }
            Ok(Outcome::Unknown) => {
                CallStatus::new(Outcome::Unknown, "its host does not know how it ended")
            }
            Ok(Outcome::NotDispatched) => {
                CallStatus::new(Outcome::NotDispatched, "its host did not run it")
            }
            Err(_) => {
                return Err(Refusal::bad_request(
                    "`outcome` must be `succeeded`, `failed`, `unknown` or `not_dispatched`",
                ));
            }
        };
        Ok(Self { status, result })
    }

    /// The result as conditions read it. Frameworks often hand a structure to the model as JSON text.
    pub fn structure_of(result: &Value, limits: &Limits) -> Value {
        let text = result
            .as_str()
            .map(str::as_bytes)
            .filter(|it| !json::has_more_values_than(it, limits.json_values));
        let parsed = text.and_then(|text| json::parse_object(text, limits.json_depth).ok());
        parsed.map_or_else(|| result.clone(), Value::Object)
    }
}

/// The values of `keys` in the body's object, which may have no others. An absent one is null.
fn read_members<const N: usize>(
    body: &[u8],
    limits: &Limits,
    keys: [&str; N],
) -> Result<[Value; N], Refusal> {
    limits.check_values(body, "the request")?;
    let mut members = json::parse_object(body, limits.json_depth).map_err(Refusal::bad_request)?;
    let values = keys.map(|key| members.remove(key).unwrap_or_default());
    match members.keys().next() {
        Some(key) => Err(Refusal::bad_request(format!(
            "the body has the unknown key {}: it may have `{}`",
            quoted(key),
            keys.join("`, `")
        ))),
        None => Ok(values),
    }
}
