//! An A2A message as a call's arguments.

use serde_json::{Value, json};

use super::refuse_tenant;
use crate::call::{Call, HandleKind};
use crate::json::Object;
use crate::protocol::members::Members;
use crate::refusal::Refusal;

const MESSAGE_KEYS: &[&str] = &[
    "messageId",
    "contextId",
    "taskId",
    "role",
    "parts",
    "metadata",
    "extensions",
    "referenceTaskIds",
];
const CONTENT_KEYS: &[&str] = &["text", "data", "raw", "url"];

enum Part<'a> {
    Text(&'a str),
    Data(&'a Value),
    /// A description of an inline file, without its bytes.
    File(Value),
}

pub(super) fn read_send(params: &Object) -> Result<Call, Refusal> {
    let params =
        Members::of("`params`", params, &["message", "configuration", "metadata", "tenant"])?;
    refuse_tenant(params)?;
    params.object("metadata")?;
    if let Some(configuration) = params.object("configuration")? {
        check_configuration(configuration)?;
    }
    let message = params.object("message")?.ok_or_else(|| params.missing("message"))?;
    let message = Members::of("the message", message, MESSAGE_KEYS)?;
    message.need_text("messageId")?;
    message.object("metadata")?;
    message.texts("extensions")?;
    if !matches!(message.need_text("role")?, "ROLE_USER" | "ROLE_AGENT") {
        return Err(Refusal::bad_request("`role` must be `ROLE_USER` or `ROLE_AGENT`"));
    }
    let parts = message.objects("parts")?.into_iter().map(read_part);
    let mut call = match parts.collect::<Result<Vec<_>, _>>()?.as_slice() {
        [] => return Err(message.missing("parts")),
        [Part::Data(Value::Object(data))] => Call::invoke("message", data.clone()),
        parts => Call { matchable: false, ..Call::invoke("message", summarise(parts)) },
    };
    call.handles.extend(message.id("contextId")?.map(|id| HandleKind::Context.with_id(id)));
    let tasks = message.id("taskId")?.into_iter().chain(message.texts("referenceTaskIds")?);
    call.handles.extend(tasks.map(|id| HandleKind::Task.with_id(id)));
    Ok(call)
}

fn check_configuration(configuration: &Object) -> Result<(), Refusal> {
    const KEYS: &[&str] = &[
        "acceptedOutputModes",
        "historyLength",
        "returnImmediately",
        "taskPushNotificationConfig",
    ];
    let configuration = Members::of("`configuration`", configuration, KEYS)?;
    configuration.texts("acceptedOutputModes")?;
    configuration.count("historyLength")?;
    configuration.flag("returnImmediately")?;
    match configuration.get("taskPushNotificationConfig") {
        None => Ok(()),
        Some(_) => Err(Refusal::not_allowed("a webhook would carry the task around the gateway")),
    }
}

fn read_part(object: &Object) -> Result<Part<'_>, Refusal> {
    let known = [CONTENT_KEYS, &["metadata", "filename", "mediaType"]].concat();
    let part = Members::of("a part", object, &known)?;
    part.object("metadata")?;
    let (filename, media_type) = (part.text("filename")?, part.text("mediaType")?);
    // Given both, some servers keep the text, so a check on the data would mean nothing.
    if CONTENT_KEYS.iter().filter(|key| object.contains_key(**key)).count() != 1 {
        return Err(Refusal::bad_request("a part holds exactly one of text, data, raw and url"));
    }
    if let Some(text) = part.text("text")? {
        Ok(Part::Text(text))
    } else if let Some(data) = object.get("data") {
        Ok(Part::Data(data))
    } else if part.text("raw")?.is_some() {
        Ok(Part::File(json!({"filename": filename, "mediaType": media_type})))
    } else if part.text("url")?.is_some() {
        Err(Refusal::not_allowed("the agent would fetch a file's `url` around the gateway"))
    } else {
        Err(Refusal::bad_request("a part's content may not be null"))
    }
}

/// The arguments of a message that is more than one data part: `text`, `data` and `files`.
fn summarise(parts: &[Part<'_>]) -> Object {
    let (mut texts, mut data, mut files) = (Vec::new(), Vec::new(), Vec::new());
    for part in parts {
        match part {
            Part::Text(text) => texts.push(*text),
            Part::Data(value) => data.push((*value).clone()),
            Part::File(file) => files.push(file.clone()),
        }
    }
    let members = [
        (!texts.is_empty()).then(|| ("text", texts.join("\n").into())),
        (!data.is_empty()).then(|| ("data", data.into())),
        (!files.is_empty()).then(|| ("files", files.into())),
    ];
    members.into_iter().flatten().map(|(name, value)| (name.to_owned(), value)).collect()
}
