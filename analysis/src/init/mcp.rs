//! Describes an MCP server from its lists of tools, prompts and resources.

use reachgate_client::connection::{Connection, Transport};
use reachgate_client::error::ClientError;
use reachgate_client::mcp::Session;
use reachgate_core::json::Object;
use reachgate_core::pin::Definition;
use serde_json::{Value, json};

use super::client::describe_error;
use super::schema::{self, SchemaConverter};
use super::{DiscoveredAgent, DiscoveredCapability, to_comment_line};

type ItemParser = fn(&Value) -> Option<DiscoveredCapability>;

/// Each list that a server may have: its method, the key of its items, and their parser.
const LISTS: [(&str, &str, ItemParser); 4] = [
    ("tools/list", "tools", parse_tool),
    ("prompts/list", "prompts", parse_prompt),
    ("resources/list", "resources", parse_resource),
    ("resources/templates/list", "resourceTemplates", parse_resource),
];

pub(super) async fn discover(
    connection: &Connection<'_, impl Transport>,
) -> Result<DiscoveredAgent, ClientError> {
    let session = Session::open(connection).await?;
    let mut server = DiscoveredAgent::new("mcp", &connection.base);
    for (method, key, parse) in LISTS {
        let kind = method.split('/').next().unwrap_or("");
        match (session.list(method, key, Object::new()).await, &session.handshake) {
            (Ok(items), _) => server.capabilities.extend(items.iter().filter_map(parse)),
            // Without a handshake, only a list of tools shows that it is an MCP server.
            (Err(_), Err(error)) if kind == "tools" => return Err(error.clone()),
            (Err(error), Ok(handshake))
                if handshake.pointer(&format!("/capabilities/{kind}")).is_some() =>
            {
                let cause = to_comment_line(&describe_error(&error));
                server.notes.push(format!("Some of its {kind} could not be listed: {cause}."));
            }
            (Err(_), _) => {}
        }
    }
    let _ = session.close().await;
    Ok(server)
}

fn new_capability(name: String, item: &Value, settings: Value) -> Option<DiscoveredCapability> {
    let description = item.get("description").and_then(Value::as_str).map(str::to_owned);
    Some(DiscoveredCapability {
        name,
        settings: settings.as_object()?.clone(),
        description,
        read_only_hint: None,
        unchecked: Default::default(),
        definition: None,
    })
}

fn parse_tool(tool: &Value) -> Option<DiscoveredCapability> {
    let name = tool.get("name")?.as_str()?;
    let mut capability =
        new_capability(name.to_owned(), tool, json!({"method": name, "effect": "write"}))?;
    if let Some(input_schema) = tool.get("inputSchema") {
        let mut converter = SchemaConverter::new(input_schema);
        let arguments = converter.arguments(input_schema);
        capability.set_arguments(arguments, converter);
    }
    // A name with a wildcard cannot be pinned, and is left out later.
    if !tool.get("name")?.as_str()?.contains('*') {
        let definition = Definition::of(tool);
        capability.settings.insert("pin".to_owned(), definition.pin().into());
        capability.definition = Some(definition);
    }
    let is_hinted = tool.pointer("/annotations/readOnlyHint") == Some(&Value::Bool(true));
    Some(DiscoveredCapability {
        read_only_hint: is_hinted.then_some("the server says that it is read-only"),
        ..capability
    })
}

fn parse_prompt(prompt: &Value) -> Option<DiscoveredCapability> {
    let name = prompt.get("name")?.as_str()?;
    let mut capability = new_capability(format!("prompt.{name}"), prompt, json!({"prompt": name}))?;
    let arguments = prompt.get("arguments").and_then(Value::as_array).into_iter().flatten();
    let argument = |argument: &Value| {
        Some((
            argument.get("name")?.as_str()?.to_owned(),
            "string".into(),
            argument.get("required") == Some(&Value::Bool(true)),
        ))
    };
    capability.settings.extend(schema::to_params(arguments.filter_map(argument).collect()));
    Some(capability)
}

fn parse_resource(resource: &Value) -> Option<DiscoveredCapability> {
    let uri = resource.get("uri").or(resource.get("uriTemplate"))?.as_str()?;
    new_capability(
        format!("resource.{}", resource.get("name").and_then(Value::as_str).unwrap_or(uri)),
        resource,
        json!({"resource": uri}),
    )
}
