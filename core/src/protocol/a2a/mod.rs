//! The `a2a` protocol: A2A 1.0 and 0.3, over JSON-RPC and HTTP+JSON.

mod card;
mod error;
mod message;
mod operation;
mod reply;
mod rest;
mod tasks;

use std::sync::Arc;

use http::{HeaderName, Method as Verb};
use serde_json::Value;

pub(super) use self::error::SpecError;
use self::operation::{A2aOperation, Dialect};
pub(super) use self::operation::{is_legacy_stream, is_stream};
use super::envelope::Envelope;
use super::members::Members;
use super::normalize::{Layout, snake_case};
use super::{Address, Decoded, Incoming, Outbound, url};
use crate::call::Call;
use crate::json::Object;
use crate::refusal::{Code, Refusal, StandardError};
use crate::text::quoted;
use crate::url::Url;

/// An A2A request, from either the JSON-RPC or the HTTP+JSON binding.
struct Request {
    operation: A2aOperation,
    dialect: Dialect,
    /// The parameters. Over HTTP+JSON, they combine the ids in the path, the query and the body.
    params: Object,
    is_rest: bool,
}

pub(super) fn decode(incoming: &Incoming<'_>) -> Result<Decoded, Refusal> {
    if incoming.verb == Verb::GET && card::PATHS.contains(&incoming.path) {
        return card::decode(incoming);
    }
    // The agent serves A2A at its `url`, and at the paths that its configuration or card declares.
    let mut bases = incoming.address.interfaces.clone();
    bases.extend_from_slice(incoming.declared_paths);
    let is_declared = bases.iter().any(|base| base == incoming.path);
    let mut outbound = incoming.to_outbound(is_protocol_header);
    let request =
        if incoming.verb == Verb::POST && (is_declared || matches!(incoming.path, "" | "/")) {
            read_rpc(incoming, &mut outbound)?
        } else {
            bases.push(String::new());
            rest::read(incoming, &bases, &mut outbound)?
        };
    if is_declared && !request.is_rest {
        outbound.url = incoming.address.url.to_base_url() + incoming.path;
    }
    if !request.is_rest {
        outbound.url += &rest::version_query(incoming)?;
    }
    check_version(incoming, request.dialect)?;
    // If the request named no tenant, the server would choose one. A2A 0.3 cannot name a tenant.
    if let Some(tenant) = &incoming.address.tenant
        && (request.dialect != Dialect::Current
            || request.params.get("tenant").is_none_or(|given| given != tenant))
    {
        return Err(Refusal::not_allowed(format!(
            "the request must use A2A 1.0 and name the tenant `{tenant}`"
        )));
    }

    let call = match request.operation {
        A2aOperation::Send | A2aOperation::Stream => message::read_send(&request, incoming.address),
        _ => tasks::read(&request, incoming.address),
    };
    let call = call.map_err(|refusal| match refusal.code {
        Code::BadRequest => refusal.with_standard(StandardError::InvalidParams),
        _ => refusal,
    })?;
    if request.operation == A2aOperation::ListTasks {
        tasks::unseal_page_token(&request, incoming, &mut outbound)?;
    }
    let card = (request.operation == A2aOperation::ExtendedCard)
        .then(|| card::Card::from_request(incoming));
    let Request { operation, dialect, is_rest, .. } = request;
    Ok(Decoded {
        call: Call { label: operation.name().to_owned(), ..call },
        outbound,
        exchange: Arc::new(reply::A2aExchange { operation, dialect, is_rest, card }),
    })
}

fn read_rpc(incoming: &Incoming<'_>, outbound: &mut Outbound) -> Result<Request, Refusal> {
    let (envelope, has_unknown_keys) = Envelope::read_ignoring_unknown(incoming.json_body()?)?;
    let mut envelope = envelope.require_version()?;
    envelope.require_id()?;
    let (operation, dialect) = A2aOperation::from_method(&envelope.method).ok_or_else(|| {
        Refusal::not_allowed(format!("{} is not an A2A method", quoted(&envelope.method)))
            .with_standard(StandardError::MethodNotFound)
    })?;
    let layout = layout(operation, dialect);
    if has_unknown_keys || !layout.matches(&envelope.params) {
        let normalized = incoming.normalize_params(layout)?;
        (envelope, outbound.body) = (normalized.envelope()?, normalized.body);
    }
    Ok(Request { operation, dialect, params: envelope.params, is_rest: false })
}

fn layout(operation: A2aOperation, dialect: Dialect) -> Layout {
    match operation {
        A2aOperation::Send | A2aOperation::Stream => message::layout(dialect),
        _ => tasks::layout(operation, dialect),
    }
}

/// Looks up a member of a reply in camelCase or in protobuf's snake_case, since clients accept
/// both.
fn member<'a>(object: &'a Object, name: &str) -> Option<&'a Value> {
    object.get(name).or_else(|| object.get(&snake_case(name)))
}

/// Refuses an `A2A-Version` that does not match the request, because the upstream may use it to
/// decide how to read the body.
fn check_version(incoming: &Incoming<'_>, dialect: Dialect) -> Result<(), Refusal> {
    let in_query = url::parse_fields(incoming.query.unwrap_or("").as_bytes())?;
    let in_query =
        in_query.iter().filter(|(name, _)| name == rest::VERSION).map(|(_, v)| v.as_str());
    let expected = if dialect == Dialect::Current { "1" } else { "0" };
    let mut versions = incoming.header("a2a-version")?.into_iter().chain(in_query);
    if versions.all(|version| version.is_empty() || version.split('.').next() == Some(expected)) {
        Ok(())
    } else {
        Err(Refusal::bad_request(format!(
            "`A2A-Version` disagrees with the request, which is in the format of A2A {expected}.x"
        ))
        .with_standard(StandardError::VersionNotSupported))
    }
}

/// Refuses any tenant but the configured one. A tenant can select another agent behind the same
/// address, which no grant names.
fn check_tenant(params: Members<'_>, address: &Address) -> Result<(), Refusal> {
    match params.non_empty_text("tenant")? {
        Some(tenant) if address.tenant.as_deref() != Some(tenant) => {
            Err(Refusal::not_allowed(format!(
                "{} is not the `tenant` that is configured for `{}` in the gateway",
                quoted(tenant),
                address.agent
            )))
        }
        _ => Ok(()),
    }
}

/// Refuses an `address` that is not in `allowed`, because the agent would contact it directly,
/// bypassing the gateway. `key` is the list's configuration key.
fn check_allowed_url(address: &str, allowed: &[Url], key: &str) -> Result<Url, Refusal> {
    let is_allowed = |given: &Url| {
        url::parse_segments(&given.path).is_ok()
            && allowed
                .iter()
                .any(|url| url.origin == given.origin && url.strip_base_path(&given.path).is_some())
    };
    // The message omits the address, whose path or query may hold a credential.
    Url::parse(address).filter(is_allowed).ok_or_else(|| {
        Refusal::not_allowed(format!(
            "the request names an address that is not in the agent's `{key}`"
        ))
    })
}

fn is_protocol_header(name: &HeaderName) -> bool {
    matches!(name.as_str(), "a2a-version" | "a2a-extensions" | "x-a2a-extensions")
}
