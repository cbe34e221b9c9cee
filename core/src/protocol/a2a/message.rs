//! Converts an A2A message into a call's arguments, which are the same in every dialect.

use serde_json::{Value, json};

use super::operation::Dialect;
use super::tasks::{read_webhook, webhook_layout};
use super::{Request, check_allowed_url, check_tenant};
use crate::call::{Call, HandleKind};
use crate::json::Object;
use crate::protocol::Address;
use crate::protocol::members::Members;
use crate::protocol::normalize::Layout;
use crate::refusal::Refusal;

/// One part of a message.
enum Part<'a> {
    Text(&'a str),
    Data(&'a Value),
    /// A description of a file, without its bytes.
    File(Value),
}

/// A dialect's names for the fields and values that all dialects have.
struct FieldNames {
    parts: &'static str,
    roles: [&'static str; 2],
    blocking: &'static str,
    webhook: &'static str,
    /// The keys for a file's bytes, URL, name and media type.
    file: [&'static str; 4],
}

impl Dialect {
    fn field_names(self) -> FieldNames {
        match self {
            Self::Current => FieldNames {
                parts: "parts",
                roles: ["ROLE_USER", "ROLE_AGENT"],
                blocking: "returnImmediately",
                webhook: "taskPushNotificationConfig",
                file: ["raw", "url", "filename", "mediaType"],
            },
            Self::LegacyRpc => FieldNames {
                parts: "parts",
                roles: ["user", "agent"],
                blocking: "blocking",
                webhook: "pushNotificationConfig",
                file: ["bytes", "uri", "name", "mimeType"],
            },
            Self::LegacyRest => FieldNames {
                parts: "content",
                roles: ["ROLE_USER", "ROLE_AGENT"],
                blocking: "blocking",
                webhook: "pushNotification",
                file: ["fileWithBytes", "fileWithUri", "name", "mimeType"],
            },
        }
    }

    /// A layout of `keys`, plus `kind` in 0.3 JSON-RPC.
    fn layout_with_kind(self, keys: &[&'static str]) -> Layout {
        let kind: &[&str] = if self == Self::LegacyRpc { &["kind"] } else { &[] };
        Layout::new(&[keys, kind].concat())
    }
}

/// The known fields of a request that sends a message.
pub(super) fn layout(dialect: Dialect) -> Layout {
    let names = dialect.field_names();
    let part = match dialect {
        Dialect::Current => Layout::new(&[&["text", "data", "metadata"][..], &names.file].concat()),
        _ => dialect
            .layout_with_kind(&["text", "data", "metadata"])
            .with_nested("file", Layout::new(&names.file)),
    };
    let part = match dialect {
        Dialect::LegacyRest => part.with_nested("data", Layout::new(&["data"])),
        _ => part,
    };
    let message = dialect
        .layout_with_kind(&[
            "messageId",
            "contextId",
            "taskId",
            "role",
            "metadata",
            "extensions",
            "referenceTaskIds",
        ])
        .with_nested(names.parts, part.without_nulls());
    let configuration = Layout::new(&["acceptedOutputModes", "historyLength", names.blocking])
        .with_nested(names.webhook, webhook_layout());
    Layout::new(&["metadata", "tenant"])
        .with_nested("message", message)
        .with_nested("configuration", configuration)
}

/// Checks a request that sends a message, and builds its call.
pub(super) fn read_send(request: &Request, upstream: &Address) -> Result<Call, Refusal> {
    let (dialect, names) = (request.dialect, request.dialect.field_names());
    let params = Members::unchecked("the request", &request.params);
    check_tenant(params, upstream)?;
    params.object("metadata")?;
    let configuration = params.object("configuration")?;
    let webhook_task =
        configuration.map(|c| read_configuration(c, &names, upstream)).transpose()?;

    let message = params.object("message")?.ok_or_else(|| params.missing_error("message"))?;
    let message = Members::unchecked("the message", message);
    message.require_text("messageId")?;
    message.object("metadata")?;
    message.texts("extensions")?;
    check_kind(message, "message")?;
    if !names.roles.contains(&message.require_text("role")?) {
        return Err(Refusal::bad_request(format!("`role` must be {}", names.roles.join(" or "))));
    }
    let parts =
        message.objects(names.parts)?.into_iter().map(|part| read_part(part, dialect, upstream));
    let parts = parts.collect::<Result<Vec<_>, _>>()?;
    let mut call = match parts.as_slice() {
        [] => return Err(message.missing_error(names.parts)),
        [Part::Data(Value::Object(data))] => Call::invoke("message", data.clone()),
        parts => Call { matchable: false, ..Call::invoke("message", summarise(parts)) },
    };
    // The arguments only describe a file, so its bytes go into `content_id`.
    let has_file = parts.iter().any(|part| matches!(part, Part::File(_)));
    let files = if has_file { message.get(names.parts) } else { None };
    call.content_id = json!([
        files,
        message.non_empty_text("taskId")?,
        message.get("metadata"),
        params.get("metadata")
    ])
    .to_string();
    if has_file || message.get("metadata").or(params.get("metadata")).is_some() {
        call.unread_body = call.content_id.clone().into();
    }
    call.handles
        .extend(message.non_empty_text("contextId")?.map(|id| HandleKind::Context.with_id(id)));
    let tasks =
        message.non_empty_text("taskId")?.into_iter().chain(message.texts("referenceTaskIds")?);
    call.handles.extend(tasks.chain(webhook_task.flatten()).map(|id| HandleKind::Task.with_id(id)));
    Ok(call)
}

/// Checks a request's `configuration`. Returns the task id that its webhook names, if any.
fn read_configuration<'a>(
    configuration: &'a Object,
    names: &FieldNames,
    upstream: &Address,
) -> Result<Option<&'a str>, Refusal> {
    let configuration = Members::unchecked("`configuration`", configuration);
    configuration.texts("acceptedOutputModes")?;
    configuration.count("historyLength")?;
    configuration.flag(names.blocking)?;
    let webhook =
        configuration.object(names.webhook)?.map(|webhook| read_webhook(webhook, upstream));
    Ok(webhook.transpose()?.and_then(|(_, task)| task))
}

fn read_part<'a>(
    object: &'a Object,
    dialect: Dialect,
    upstream: &Address,
) -> Result<Part<'a>, Refusal> {
    let file_keys = dialect.field_names().file;
    let contents: &[&str] = match dialect {
        Dialect::Current => &["text", "data", "raw", "url"],
        _ => &["text", "data", "file"],
    };
    let part = Members::unchecked("a part", object);
    part.object("metadata")?;
    part.text("filename")?;
    part.text("mediaType")?;
    let content = single_content_key(object, contents)?;
    check_kind(part, content)?;
    let nested = || {
        let object = part.object(content)?.ok_or_else(|| part.missing_error(content))?;
        Ok::<_, Refusal>(Members::unchecked("a part's content", object))
    };
    match (content, dialect) {
        ("text", _) => part.text("text")?.map(Part::Text).ok_or_else(|| part.missing_error("text")),
        ("data", Dialect::LegacyRest) => {
            Ok(Part::Data(nested()?.get("data").unwrap_or(&Value::Null)))
        }
        ("data", _) => Ok(Part::Data(part.get("data").unwrap_or(&Value::Null))),
        ("file", _) => read_file(nested()?, file_keys, upstream),
        _ => read_file(part, file_keys, upstream),
    }
}

fn read_file<'a>(
    file: Members<'_>,
    [bytes, address, name, media_type]: [&str; 4],
    upstream: &Address,
) -> Result<Part<'a>, Refusal> {
    let url = match (file.text(bytes)?, file.text(address)?) {
        (Some(_), None) => None,
        (None, Some(address)) => {
            Some(check_allowed_url(address, &upstream.file_urls, "allow_file_urls")?.to_full_url())
        }
        _ => {
            return Err(Refusal::bad_request(format!(
                "a file must have exactly one of `{bytes}` and `{address}`"
            )));
        }
    };
    Ok(Part::File(
        json!({"filename": file.text(name)?, "mediaType": file.text(media_type)?, "url": url}),
    ))
}

/// Returns the one content key that `part` has. Given both text and data, some servers keep only
/// the text, so a check on the data would mean nothing.
fn single_content_key<'k>(part: &Object, keys: &[&'k str]) -> Result<&'k str, Refusal> {
    let mut present = keys.iter().filter(|key| part.contains_key(**key));
    match (present.next(), present.next()) {
        (Some(key), None) => Ok(key),
        _ => Err(Refusal::bad_request(format!(
            "a message part must have exactly one of these keys: {}",
            keys.join(", ")
        ))),
    }
}

fn check_kind(members: Members<'_>, expected: &str) -> Result<(), Refusal> {
    match members.text("kind")? {
        Some(kind) if kind != expected => Err(Refusal::bad_request(format!(
            "`kind` must be `{expected}` to match the content of its object"
        ))),
        _ => Ok(()),
    }
}

/// Builds the arguments `text`, `data` and `files`, for a message that is not a single data object.
fn summarise(parts: &[Part<'_>]) -> Object {
    let (mut texts, mut data, mut files) = (Vec::new(), Vec::new(), Vec::new());
    for part in parts {
        match part {
            Part::Text(text) => texts.push(*text),
            Part::Data(value) => data.push((*value).clone()),
            Part::File(file) => files.push(file.clone()),
        }
    }
    let mut args = Object::new();
    if !texts.is_empty() {
        args.insert("text".to_owned(), texts.join("\n").into());
    }
    if !data.is_empty() {
        args.insert("data".to_owned(), data.into());
    }
    if !files.is_empty() {
        args.insert("files".to_owned(), files.into());
    }
    args
}
