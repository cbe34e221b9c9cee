//! Describes an HTTP service from its OpenAPI 3 or Swagger 2 document.

use reachgate_core::text::join_truncated;
use reachgate_core::url::Url;
use serde_json::Value;

use super::operation::{NotForwarded, OpenApiOperation};
use super::schema::resolve_ref;
use super::{DiscoveredAgent, to_comment_line};

const VERBS: [&str; 8] = ["get", "head", "post", "put", "patch", "delete", "options", "trace"];
const PLACEHOLDER: &str = "http://127.0.0.1:9000";

/// Reads the document. `source_url` is where it was fetched from.
pub(super) fn read(document: &Value, source_url: Option<&Url>) -> Result<DiscoveredAgent, String> {
    let paths = document
        .get("paths")
        .and_then(Value::as_object)
        .ok_or("the OpenAPI document has no `paths`")?;
    let server = server_url(document, source_url);
    let mut service = DiscoveredAgent::new("http", server.as_deref().unwrap_or(PLACEHOLDER));
    service
        .comments
        .extend(document.pointer("/info/title").and_then(Value::as_str).map(to_comment_line));
    match (server.as_deref().and_then(Url::parse), source_url) {
        (None, _) => {
            service.notes.push("The document names no server: put its address in `url`.".to_owned())
        }
        (Some(named), Some(source_url)) if named.origin != source_url.origin => service.notes.push(
            "The document names a different host from the one that served it: check `url`."
                .to_owned(),
        ),
        _ => {}
    }
    let mut not_forwarded = NotForwarded::default();
    for (path, item) in paths.iter().filter(|(path, _)| !path.starts_with("x-")) {
        let mut note_skipped = |route: &str, cause: &str| {
            service.notes.push(format!(
                "Left out: `{}`, since {}.",
                to_comment_line(route),
                to_comment_line(cause)
            ));
        };
        let Some(item) = resolve_ref(item, document) else {
            note_skipped(path, "its `$ref` leads outside the document or nowhere");
            continue;
        };
        for verb in VERBS {
            let Some(operation) = item.get(verb) else { continue };
            let route = format!("{} {path}", verb.to_uppercase());
            match (OpenApiOperation { item, operation, document })
                .to_capability(&route, &mut not_forwarded)
            {
                Ok(capability) => service.capabilities.push(capability),
                Err(cause) => note_skipped(&route, &cause),
            }
        }
    }
    let NotForwarded { headers, cookies, other_servers } = not_forwarded;
    for (names, sentence) in [
        (headers, "Its routes read headers, which pass only if `pass_headers` names them"),
        (cookies, "Its routes read cookies, which pass only with `pass_headers: Cookie`"),
        (
            other_servers,
            "These routes name a server of their own, but the gateway still sends them to `url`",
        ),
    ] {
        if !names.is_empty() {
            service
                .notes
                .push(format!("{sentence}: {}.", join_truncated(&Vec::from_iter(names), 8)));
        }
    }
    if document
        .pointer("/components/securitySchemes")
        .or(document.get("securityDefinitions"))
        .is_some()
    {
        service.comments.push(
            "This service needs a credential. The gateway never forwards a caller's credential, so put one in `headers`."
                .to_owned(),
        );
    }
    Ok(service)
}

fn server_url(document: &Value, source_url: Option<&Url>) -> Option<String> {
    let text = |pointer: &str| document.pointer(pointer).and_then(Value::as_str);
    let mut stated = text("/servers/0/url").or(text("/basePath")).unwrap_or("/").to_owned();
    for (name, variable) in
        document.pointer("/servers/0/variables").and_then(Value::as_object).into_iter().flatten()
    {
        stated = stated.replace(&format!("{{{name}}}"), variable.get("default")?.as_str()?);
    }
    if stated.starts_with("//") {
        stated.insert_str(0, "https:");
    }
    let host =
        text("/host").map(|host| format!("{}://{host}", text("/schemes/0").unwrap_or("https")));
    let whole = if stated.contains("://") {
        stated
    } else {
        format!(
            "{}/{}",
            host.or(source_url.map(|source_url| source_url.origin.clone()))?,
            stated.trim_start_matches(['.', '/'])
        )
    };
    Some(Url::parse(&whole)?.to_base_url())
}
