//! Converts one operation of an OpenAPI document to a capability.

use std::collections::BTreeSet;

use reachgate_core::call::{IN_BODY, WHOLE_BODY};
use reachgate_core::catalog::Route;
use reachgate_core::protocol::split_field_name;
use serde_json::{Value, json};

use super::schema::{Argument, SchemaConverter, resolve_ref};
use super::{DiscoveredCapability, to_comment_line};

const FORM: &str = "application/x-www-form-urlencoded";

/// One operation, with the parts of its document that it inherits from.
pub(super) struct OpenApiOperation<'a> {
    /// The path's entry, which holds the operation.
    pub(super) item: &'a Value,
    pub(super) operation: &'a Value,
    pub(super) document: &'a Value,
}

/// The headers, cookies and servers that operations need and the gateway does not use by default.
#[derive(Default)]
pub(super) struct NotForwarded {
    pub(super) headers: BTreeSet<String>,
    pub(super) cookies: BTreeSet<String>,
    pub(super) other_servers: BTreeSet<String>,
}

impl<'a> OpenApiOperation<'a> {
    pub(super) fn to_capability(
        &self,
        route: &str,
        not_forwarded: &mut NotForwarded,
    ) -> Result<DiscoveredCapability, String> {
        let parsed = Route::parse(&self.template(route))?;
        let text = |key: &str| self.operation.get(key).and_then(Value::as_str).map(str::to_owned);
        let mut capability = DiscoveredCapability {
            name: text("operationId").unwrap_or_else(|| parsed.name()),
            settings: [("method", parsed.as_str()), ("effect", "write")]
                .into_iter()
                .map(|(key, text)| (key.to_owned(), text.into()))
                .collect(),
            description: text("summary").or_else(|| text("description")),
            read_only_hint: ["GET ", "HEAD "]
                .iter()
                .any(|verb| route.starts_with(verb))
                .then_some("a route with this verb should be read-only"),
            unchecked: BTreeSet::new(),
            definition: None,
        };
        let server = |object: &'a Value| object.pointer("/servers/0/url");
        let own_server = server(self.operation).or(server(self.item));
        if own_server.zip(server(self.document)).is_some_and(|(own, usual)| own != usual) {
            not_forwarded.other_servers.insert(to_comment_line(route));
        }
        let mut converter = SchemaConverter::new(self.document);
        let mut arguments = self.url_arguments(&mut converter, not_forwarded);
        for name in parsed.variables() {
            add_argument(&mut arguments, (name.to_owned(), "string".into(), true));
        }
        let in_body = self.body_arguments(&mut converter);
        for (name, schema, is_required) in in_body.iter().flatten().cloned() {
            if parsed.variables().any(|variable| variable == name) {
                add_argument(&mut arguments, (format!("{IN_BODY}{name}"), schema, false));
            } else {
                add_argument(&mut arguments, (name, schema, is_required));
            }
        }
        capability.set_arguments(in_body.map(|_| arguments), converter);
        Ok(capability)
    }

    /// The route, with `{+name}` for each of the ways in which documents mark a variable that spans segments.
    fn template(&self, route: &str) -> String {
        let mut pieces = route.split('{');
        let mut template = pieces.next().unwrap_or("").to_owned();
        for piece in pieces {
            let Some((inside, literal)) = piece.split_once('}') else { return route.to_owned() };
            let (name, pattern) = inside.split_once(['=', ':']).unwrap_or((inside, ""));
            let plain = name.trim_matches(['+', '*']).trim_end_matches("...");
            let is_marked = self.parameters().any(|parameter| {
                text_at(parameter, "name") == plain
                    && text_at(parameter, "in") == "path"
                    && ["x-multi-segment", "allowReserved", "x-ms-skip-url-encoding"]
                        .iter()
                        .any(|flag| parameter.get(flag) == Some(&Value::Bool(true)))
            });
            // Google's resource names, such as `projects/p/topics/t`, follow the version directly.
            let is_resource_name = template.matches('/').count() == 2
                && template.contains(" /v")
                && self
                    .document
                    .pointer("/servers/0/url")
                    .and_then(Value::as_str)
                    .is_some_and(|url| url.contains(".googleapis.com"));
            let spans = is_resource_name
                || is_marked
                || plain != name
                || pattern == "path"
                || pattern.contains(['/', '*']);
            template += &format!("{{{}{plain}}}{literal}", if spans { "+" } else { "" });
        }
        template
    }

    /// All parameters. The operation's own come first, because they override those of its path.
    fn parameters(&self) -> impl Iterator<Item = &'a Value> {
        let lists = [self.operation, self.item].map(|object| object.get("parameters"));
        let document = self.document;
        let all = lists.into_iter().filter_map(|list| list?.as_array()).flatten();
        all.map(move |parameter| resolve_ref(parameter, document).unwrap_or(parameter))
    }

    fn url_arguments(
        &self,
        converter: &mut SchemaConverter<'_>,
        not_forwarded: &mut NotForwarded,
    ) -> Vec<Argument> {
        let mut arguments = Vec::new();
        for parameter in self.parameters() {
            let (name, place) = (text_at(parameter, "name"), text_at(parameter, "in"));
            let schema = parameter.get("schema").unwrap_or(parameter);
            let is_required = parameter.get("required") == Some(&Value::Bool(true));
            match place {
                "header" if is_handled_by_gateway(name) => {}
                "header" => _ = not_forwarded.headers.insert(to_comment_line(name)),
                "cookie" => _ = not_forwarded.cookies.insert(to_comment_line(name)),
                "body" => {}
                "formData" if self.is_swagger_upload() => {}
                "path" | "query" | "formData" => match self.style(parameter, schema) {
                    Style::SingleString => add_argument(
                        &mut arguments,
                        (name.to_owned(), "string".into(), is_required),
                    ),
                    Style::Typed => add_argument(
                        &mut arguments,
                        (name.to_owned(), converter.schema(schema), is_required),
                    ),
                    Style::Members(object) => {
                        for (name, schema, is_needed) in converter.listed_members(object) {
                            add_argument(&mut arguments, (name, schema, is_required && is_needed));
                        }
                    }
                },
                _ => {
                    _ = converter
                        .dropped
                        .insert("a parameter that cannot be read, which is refused".to_owned())
                }
            }
        }
        arguments
    }

    fn style(&self, parameter: &Value, schema: &'a Value) -> Style<'a> {
        let schema = resolve_ref(schema, self.document).unwrap_or(schema);
        let is_exploded = match self.document.get("swagger") {
            Some(_) => text_at(parameter, "collectionFormat") == "multi",
            None => {
                let usual = matches!(text_at(parameter, "style"), "" | "form" | "deepObject");
                parameter.get("explode").and_then(Value::as_bool).unwrap_or(usual)
            }
        };
        let has_brackets = text_at(parameter, "style") == "deepObject"
            || text_at(parameter, "name").ends_with("[]");
        match text_at(schema, "type") {
            _ if parameter.get("content").is_some() => Style::SingleString,
            _ if has_brackets => Style::Typed,
            "array" | "object" if !is_exploded || text_at(parameter, "in") == "path" => {
                Style::SingleString
            }
            "object" => Style::Members(schema),
            _ => Style::Typed,
        }
    }

    fn is_swagger_upload(&self) -> bool {
        let consumes = self.operation.get("consumes").or(self.document.get("consumes"));
        let kinds = consumes.and_then(Value::as_array).map(Vec::as_slice).unwrap_or_default();
        let is_multipart = kinds.iter().any(|kind| kind == "multipart/form-data")
            && kinds.iter().all(|kind| kind != FORM);
        self.parameters().any(|parameter| {
            text_at(parameter, "in") == "formData"
                && (is_multipart || text_at(parameter, "type") == "file")
        })
    }

    /// `None` if the body may have members that its schema does not list.
    fn body_arguments(&self, converter: &mut SchemaConverter<'_>) -> Option<Vec<Argument>> {
        let swagger = self.parameters().find(|parameter| text_at(parameter, "in") == "body");
        let Some(body) = self.operation.get("requestBody").or(swagger) else {
            return Some(if self.is_swagger_upload() {
                opaque_body_arguments(converter)
            } else {
                Vec::new()
            });
        };
        let body = resolve_ref(body, self.document)?;
        let is_required = body.get("required") == Some(&Value::Bool(true));
        let kinds = body.get("content").and_then(Value::as_object);
        let is_read = |kind: &str| {
            let kind = kind.split(';').next().unwrap_or("");
            kind.ends_with("/json") || kind.ends_with("+json") || kind == FORM || kind == "*/*"
        };
        let mut read = kinds.into_iter().flatten().filter(|(kind, _)| is_read(kind));
        let Some((kind, content)) =
            read.next().map(|(kind, it)| (&**kind, it)).or(swagger.map(|it| ("", it)))
        else {
            return Some(opaque_body_arguments(converter));
        };
        if kinds.is_some_and(|kinds| kinds.keys().any(|kind| !is_read(kind))) {
            converter.dropped.insert(
                "uploads, which are refused until `params` has an optional `_body: string`"
                    .to_owned(),
            );
        }
        let schema = resolve_ref(content.get("schema")?, self.document)?;
        if !matches!(text_at(schema, "type"), "" | "object") {
            return Some(vec![(WHOLE_BODY.to_owned(), converter.schema(schema), is_required)]);
        }
        converter.takes_null_for_absent = !kind.starts_with(FORM);
        let mut members = converter.arguments(schema)?;
        for (name, schema, is_needed) in &mut members {
            *is_needed &= is_required;
            // Unless it has a style, a form carries an object as JSON text.
            let has_style = content.pointer(&format!("/encoding/{name}/style")).is_some();
            if kind.starts_with(FORM)
                && !has_style
                && *schema.get("type").unwrap_or(schema) == "object"
            {
                *schema = json!({"anyOf": [schema.take(), "string"]});
            }
        }
        Some(members)
    }
}

/// How a parameter is encoded in a URL.
enum Style<'a> {
    /// The encoding that the gateway parses: a list repeats its name, and an object uses brackets.
    Typed,
    /// One string, with commas between the items or as JSON.
    SingleString,
    /// A separate field for each member of this schema.
    Members(&'a Value),
}

/// Whether the gateway passes or sets this header by itself.
fn is_handled_by_gateway(header: &str) -> bool {
    let header = header.to_ascii_lowercase();
    let usual = [
        "accept",
        "content-type",
        "content-length",
        "if-match",
        "if-none-match",
        "idempotency-key",
    ];
    header.starts_with("reach-") || usual.contains(&header.as_str())
}

fn opaque_body_arguments(converter: &mut SchemaConverter<'_>) -> Vec<Argument> {
    converter.dropped.insert("the content of a body that is neither JSON nor a form".to_owned());
    vec![(WHOLE_BODY.to_owned(), "string".into(), false)]
}

/// Adds an argument. A name such as `page[size]` or `include[]` is merged into the argument that is
/// named before the brackets.
fn add_argument(arguments: &mut Vec<Argument>, (field, mut schema, is_required): Argument) {
    let (name, keys) = split_field_name(&field).unwrap_or((&field, Vec::new()));
    for key in keys.iter().rev() {
        schema = match *key {
            "" if *schema.get("type").unwrap_or(&schema) == "array" => schema,
            "" => json!({"type": "array", "items": schema}),
            key => json!({"type": "object", "properties": {key: schema}}),
        };
    }
    match arguments.iter_mut().find(|(known, ..)| known == name) {
        None => arguments.push((name.to_owned(), schema, is_required)),
        Some((_, known, _)) if !keys.is_empty() || known.get("properties").is_some() => {
            merge(known, schema)
        }
        Some(_) => {}
    }
}

fn merge(known: &mut Value, mut more: Value) {
    if *known == more {
        return;
    }
    match (known.get_mut("properties"), more.get_mut("properties")) {
        (Some(Value::Object(own)), Some(Value::Object(theirs))) => {
            for (name, schema) in std::mem::take(theirs) {
                match own.get_mut(&name) {
                    Some(member) => merge(member, schema),
                    None => _ = own.insert(name, schema),
                }
            }
        }
        _ => *known = json!({"anyOf": [known.take(), more]}),
    }
}

fn text_at<'a>(object: &'a Value, key: &str) -> &'a str {
    object.get(key).and_then(Value::as_str).unwrap_or("")
}
