//! Merges the servers' lists.

use std::collections::HashSet;
use std::sync::Arc;

use futures_util::future::join_all;
use reachgate_core::catalog::{ItemKind, public_name};
use reachgate_core::id::Name;
use reachgate_core::protocol::rpc_code::INVALID_PARAMS;
use reachgate_core::refusal::{Code, Refusal};
use reachgate_core::state::Link;
use serde_json::{Value, json};

use super::links::{has_ended, read_result, too_slow};
use super::message::Message;
use super::session::Session;
use super::{METHOD_NOT_FOUND, merge};

/// Pages are large, since some clients read only the first.
const PAGE_SIZE: usize = 1000;
const MAX_PAGES_PER_SERVER: usize = 100;

/// One kind of list.
pub(super) struct List {
    method: &'static str,
    /// The capability by which a server says that it has such a list.
    capability: &'static str,
    items: &'static str,
    /// The member that names an item.
    pub(super) id: &'static str,
    renamed: Option<ItemKind>,
}

pub(super) const TOOLS: List = List {
    method: "tools/list",
    capability: "/tools",
    items: "tools",
    id: "name",
    renamed: Some(ItemKind::Tool),
};
pub(super) const PROMPTS: List = List {
    method: "prompts/list",
    capability: "/prompts",
    items: "prompts",
    id: "name",
    renamed: Some(ItemKind::Prompt),
};
pub(super) const RESOURCES: List = List {
    method: "resources/list",
    capability: "/resources",
    items: "resources",
    id: "uri",
    renamed: None,
};
pub(super) const TEMPLATES: List = List {
    method: "resources/templates/list",
    capability: "/resources",
    items: "resourceTemplates",
    id: "uriTemplate",
    renamed: None,
};
const TASKS: List = List {
    method: "tasks/list",
    capability: "/tasks/list",
    items: "tasks",
    id: "taskId",
    renamed: None,
};

impl Session {
    /// One page of the merged list, or `None` if `method` asks for no list.
    pub(super) async fn list(
        self: &Arc<Self>,
        method: &str,
        message: &Message<'_>,
    ) -> Option<Result<Value, Refusal>> {
        let list = [&TOOLS, &PROMPTS, &RESOURCES, &TEMPLATES]
            .into_iter()
            .chain((!self.is_stateless).then_some(&TASKS))
            .find(|it| it.method == method)?;
        let Ok(start) = message.params.cursor.as_deref().unwrap_or("0").parse::<usize>() else {
            return Some(Err(Refusal {
                rpc_code: Some(INVALID_PARAMS),
                ..Refusal::bad_request("`cursor` did not come from this gateway")
            }));
        };
        let fetched = join_all(self.link_all().await.into_iter().map(|(agent, link)| async move {
            let items = async { self.fetch_list(&agent, link?, list).await }.await;
            (agent, items)
        }));

        let (mut all, mut unavailable, mut seen) = (Vec::new(), Vec::new(), HashSet::new());
        for (agent, items) in fetched.await {
            match items {
                Ok(items) => all
                    .extend(items.into_iter().filter_map(|item| self.publish(&agent, list, item))),
                Err(Refusal { cause, .. }) => {
                    tracing::warn!("the {} of `{agent}` are left out: {cause}", list.items);
                    unavailable.push(json!({"agent": agent, "cause": cause}));
                }
            }
        }
        all.retain(|item| seen.insert(item.get(list.id).cloned()));
        let end = start.saturating_add(PAGE_SIZE);
        let next = (end < all.len()).then(|| json!({"nextCursor": end.to_string()}));
        let mut result =
            json!({list.items: all.into_iter().take(end).skip(start).collect::<Vec<_>>()});
        let missing = (!unavailable.is_empty())
            .then(|| json!({"_meta": {"reachgate/unavailable": unavailable}}));
        next.iter().chain(&missing).for_each(|more| merge(&mut result, more));
        Some(Ok(self.complete(result)))
    }

    /// The item under its public name. It is left out if a call of that name would go to another server.
    fn publish(&self, agent: &Name, list: &List, mut item: Value) -> Option<Value> {
        let Some(kind) = list.renamed else { return Some(item) };
        let name = item.get_mut(list.id)?;
        let public = public_name(agent, name.as_str()?);
        let (owner, own_name) = self.deployment.policy.mcp_names.resolve(kind, &public)?;
        if owner != agent || own_name.is_some_and(|own| *name != own) {
            tracing::warn!(
                "`{agent}` lists an item whose name would be `{public}`, which is taken"
            );
            return None;
        }
        *name = public.into();
        Some(item)
    }

    /// Every page of one server's list, as the caller may see it.
    pub(super) async fn fetch_list(
        self: &Arc<Self>,
        agent: &Name,
        mut link: Arc<Link>,
        list: &List,
    ) -> Result<Vec<Value>, Refusal> {
        let limits = self.deployment.limits();
        let fetch = async {
            let (mut items, mut params, mut size) = (Vec::new(), json!({}), 0);
            for page in 0..MAX_PAGES_PER_SERVER {
                if link.capabilities.pointer(list.capability).is_none() {
                    return Ok(items);
                }
                let response = self
                    .exchange(agent, &link, self.own_request(&link, list.method, params.clone()))
                    .await;
                if page == 0 && has_ended(&link, response.status()) {
                    link = self.connect(agent, Some(link)).1.await?;
                    continue;
                }
                size += response.body().len();
                let mut result = match read_result(agent, &response) {
                    Err(refusal) if refusal.rpc_code == Some(METHOD_NOT_FOUND) => return Ok(items),
                    Ok(_) if size > limits.reply_size => break,
                    result => result?,
                };
                items.append(
                    result
                        .get_mut(list.items)
                        .and_then(Value::as_array_mut)
                        .unwrap_or(&mut Vec::new()),
                );
                match result.get("nextCursor").and_then(Value::as_str) {
                    None | Some("") => return Ok(items),
                    Some(cursor) => params = json!({"cursor": cursor}),
                }
            }
            Err(Refusal::new(Code::TooLarge, format!("the list of `{agent}` is too long")))
        };
        let fetched = tokio::time::timeout(limits.list_timeout, fetch).await;
        fetched.unwrap_or_else(|_| Err(too_slow(agent, limits.list_timeout)))
    }
}
