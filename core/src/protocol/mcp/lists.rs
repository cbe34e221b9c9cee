//! Filters MCP lists down to the items that the caller may use.

use serde_json::Value;

use super::resource;
use crate::call::HandleKind;
use crate::catalog::{Method, UriPattern};
use crate::json::Object;
use crate::protocol::CallerView;

/// How long a client may keep a filtered list, since the policy behind it can change.
const MAX_TTL_MS: u64 = 60_000;

type Filter = fn(&str, &dyn CallerView) -> bool;

/// The key of each list, the key that names an item, and whether to show that item.
const LISTS: &[(&str, &str, Filter)] = &[
    ("tools", "name", |name, view| view.can_list(&Method::Named(name.to_owned()))),
    ("prompts", "name", |name, view| view.can_list(&Method::Prompt(name.to_owned()))),
    ("resources", "uri", is_resource_visible),
    ("resourceTemplates", "uriTemplate", is_template_visible),
    ("tasks", "taskId", |id, view| view.owns(&HandleKind::Task.with_id(id))),
];

/// Filters whatever list a result holds, whichever request it answers: a resumed stream replays
/// earlier responses. Returns whether the result changed.
pub(super) fn filter(result: &mut Object, view: &dyn CallerView) -> bool {
    if let Some(Value::Array(tools)) = result.get_mut("tools") {
        view.record_tools(tools);
        tools.retain(|tool| !view.enforces_pins() || !view.endpoint().has_changed(tool));
    }
    let mut is_list = false;
    for (key, name, is_visible) in LISTS {
        if let Some(Value::Array(items)) = result.get_mut(*key) {
            items.retain(|item| {
                item.get(name).and_then(Value::as_str).is_some_and(|name| is_visible(name, view))
            });
            is_list = true;
        }
    }
    // A cursor into a list of tasks is usually the id of one of them.
    if result.get("tasks").is_some_and(Value::is_array)
        && let Some(cursor) = result.get_mut("nextCursor")
    {
        *cursor = cursor.as_str().and_then(|cursor| view.seal(cursor)).into();
    }
    if is_list && let Some(ttl) = result.get_mut("ttlMs") {
        *ttl = ttl.as_u64().unwrap_or(0).min(MAX_TTL_MS).into();
    }
    // A shared cache must not keep the result, because the gateway gives it only to some callers.
    if let Some(scope) = result.get_mut("cacheScope")
        && *scope != "private"
    {
        *scope = "private".into();
        return true;
    }
    is_list
}

fn is_resource_visible(uri: &str, view: &dyn CallerView) -> bool {
    resource::resolve(view.endpoint(), uri).is_ok_and(|(method, _)| view.can_list(&method))
}

/// Whether the caller may read some of the resources that a template matches.
fn is_template_visible(template: &str, view: &dyn CallerView) -> bool {
    if is_resource_visible(&resource::example_uri(template), view) {
        return true;
    }
    let mut usable = resource::patterns(view.endpoint())
        .filter(|p| view.can_list(&Method::Resource((*p).clone())))
        .peekable();
    usable.peek().is_some()
        && UriPattern::parse(template)
            .is_ok_and(|template| usable.any(|p| template.bind(p.as_str()).is_some()))
}
