//! An HTTP service, from its OpenAPI 3 or Swagger 2 document.

use serde_json::{Value, json};

use super::schema::{self, Argument, resolved};
use super::{Described, Offer, remark};
use crate::config::{Route, Url};

const VERBS: [&str; 7] = ["get", "head", "post", "put", "patch", "delete", "options"];
const PLACEHOLDER: &str = "http://127.0.0.1:9000";

/// `at` is where the document was found.
pub(super) fn read(document: &Value, at: Option<&Url>) -> Result<Described, String> {
    let paths = document
        .get("paths")
        .and_then(Value::as_object)
        .ok_or("the OpenAPI document has no `paths`")?;
    let server = server(document, at);
    let mut service = Described::new("http", server.as_deref().unwrap_or(PLACEHOLDER));
    service.comments.extend(document.pointer("/info/title").and_then(Value::as_str).map(remark));
    match (server.as_deref().and_then(Url::parse), at) {
        (None, _) => {
            service.notes.push("The document names no server: put its address in `url`.".to_owned())
        }
        (Some(named), Some(at)) if named.origin != at.origin => service
            .notes
            .push("The document names another host than its own: check `url`.".to_owned()),
        _ => {}
    }
    let mut headers = Vec::new();
    for (path, item) in
        paths.iter().filter_map(|(path, item)| Some((path, resolved(item, document)?)))
    {
        for (verb, operation) in
            VERBS.iter().filter_map(|verb| Some((verb.to_uppercase(), item.get(verb)?)))
        {
            let route = format!("{verb} {path}");
            match offer(&route, [item, operation], document, &mut headers) {
                Ok(offer) => service.offers.push(offer),
                Err(cause) => service.notes.push(format!(
                    "Left out: `{}`, since {}.",
                    remark(&route),
                    remark(&cause)
                )),
            }
        }
    }
    if !headers.is_empty() {
        service.comments.push(format!(
            "Its routes read headers, which pass only if `pass_headers` names them: {}.",
            crate::workshop::some_of(&headers, 8)
        ));
    }
    Ok(service)
}

fn server(document: &Value, at: Option<&Url>) -> Option<String> {
    let text = |pointer: &str| document.pointer(pointer).and_then(Value::as_str);
    let mut stated = text("/servers/0/url").or(text("/basePath")).unwrap_or("/").to_owned();
    for (name, variable) in
        document.pointer("/servers/0/variables").and_then(Value::as_object).into_iter().flatten()
    {
        stated = stated.replace(&format!("{{{name}}}"), variable.get("default")?.as_str()?);
    }
    let host =
        text("/host").map(|host| format!("{}://{host}", text("/schemes/0").unwrap_or("https")));
    let whole = match stated.contains("://") {
        true => stated,
        false => format!(
            "{}/{}",
            host.or(at.map(|at| at.origin.clone()))?,
            stated.trim_start_matches(['.', '/'])
        ),
    };
    Some(Url::parse(&whole)?.trimmed())
}

fn offer(
    route: &str,
    [item, operation]: [&Value; 2],
    document: &Value,
    headers: &mut Vec<String>,
) -> Result<Offer, String> {
    let parsed = Route::parse(route)?;
    let text = |key: &str| operation.get(key).and_then(Value::as_str).map(str::to_owned);
    // An operation's own parameter takes the place of its path's.
    let parameters = [operation, item]
        .into_iter()
        .filter_map(|holder| holder.get("parameters")?.as_array())
        .flatten();
    let (mut arguments, mut body) = (Vec::<Argument>::new(), request_body(operation, document)?);
    for parameter in parameters.filter_map(|parameter| resolved(parameter, document)) {
        let (Some(name), Some(place)) = (
            parameter.get("name").and_then(Value::as_str),
            parameter.get("in").and_then(Value::as_str),
        ) else {
            continue;
        };
        let (schema, is_required) = (
            parameter.get("schema").unwrap_or(parameter),
            parameter.get("required") == Some(&Value::Bool(true)),
        );
        match place {
            "body" => body = Some((schema, is_required)),
            "header" if !headers.contains(&remark(name)) => headers.push(remark(name)),
            "path" | "query" | "formData" if arguments.iter().all(|(known, ..)| known != name) => {
                arguments.push((
                    name.to_owned(),
                    as_text(schema::convert(schema, document)),
                    is_required,
                ));
            }
            _ => {}
        }
    }
    let undescribed: Vec<&str> = parsed
        .variables()
        .filter(|variable| arguments.iter().all(|(name, ..)| name != variable))
        .collect();
    arguments.extend(undescribed.into_iter().map(|name| (name.to_owned(), json!("string"), true)));
    let mut keys = json!({"method": parsed.as_str(), "effect": "write"})
        .as_object()
        .cloned()
        .unwrap_or_default();
    let members = body.map_or(Some(Vec::new()), |(schema, _)| schema::arguments(schema, document));
    if let Some(mut members) = members {
        members.retain(|(name, ..)| arguments.iter().all(|(known, ..)| known != name));
        let is_body_required = body.is_some_and(|(_, is_required)| is_required);
        arguments.extend(
            members
                .into_iter()
                .map(|(name, schema, is_required)| (name, schema, is_required && is_body_required)),
        );
        keys.extend(schema::params(arguments));
    }
    Ok(Offer {
        name: text("operationId").unwrap_or_else(|| parsed.name()),
        keys,
        description: text("summary").or_else(|| text("description")),
        read_only_hint: ["GET ", "HEAD "]
            .iter()
            .any(|verb| route.starts_with(verb))
            .then_some("a route with this verb should be read-only"),
    })
}

/// Its schema, and whether it is required.
fn request_body<'a>(
    operation: &'a Value,
    document: &'a Value,
) -> Result<Option<(&'a Value, bool)>, String> {
    let Some(body) = operation.get("requestBody").and_then(|body| resolved(body, document)) else {
        return Ok(None);
    };
    let is_read = |kind: &str| {
        kind.split(';').next().is_some_and(|kind| {
            kind.ends_with("json") || kind == "application/x-www-form-urlencoded" || kind == "*/*"
        })
    };
    let mut kinds = body.get("content").and_then(Value::as_object).into_iter().flatten();
    let (_, content) = kinds
        .find(|(kind, _)| is_read(kind))
        .ok_or("the gateway reads only JSON and form bodies")?;
    let schema = content.get("schema").unwrap_or(&Value::Null);
    if resolved(schema, document)
        .and_then(|schema| schema.get("type"))
        .is_some_and(|kind| kind.is_string() && kind != "object")
    {
        return Err("the gateway reads only bodies that are objects".to_owned());
    }
    Ok(Some((schema, body.get("required") == Some(&Value::Bool(true)))))
}

/// In an address, a list or an object is one text.
fn as_text(schema: Value) -> Value {
    let stated = schema.get("type").unwrap_or(&schema).to_string();
    if stated.contains("\"array\"") || stated.contains("\"object\"") {
        "string".into()
    } else {
        schema
    }
}
