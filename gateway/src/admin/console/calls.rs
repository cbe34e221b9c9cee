//! `/api/calls`: searches the audit log, a page at a time.

use reachgate_audit::{Cursor, SearchFilter, SearchHit, SearchStart, search};
use reachgate_core::account::Ground;
use reachgate_core::record::{Decision, Outcome, Record};
use serde::Serialize;
use serde_json::{Value, json};

use super::query::{Query, bad_request};
use super::{ActionError, AdminRequest};
use crate::admin::tasks::account_of;

const DEFAULT_LIMIT: usize = 100;
const MAX_LIMIT: usize = 1000;
const PARAMETERS: &[&str] = &[
    "task",
    "subject",
    "agent",
    "caller",
    "callee",
    "capability",
    "decision",
    "outcome",
    "code",
    "action",
    "approval",
    "since",
    "until",
    "housekeeping",
    "limit",
    "cursor",
    "near",
];

#[derive(Serialize)]
struct ListedCall<'a> {
    #[serde(flatten)]
    record: &'a Record,
    /// Only a list of one task's calls has the earlier hops that an account needs.
    #[serde(skip_serializing_if = "Option::is_none")]
    account: Option<Vec<Ground>>,
    cursor: String,
    where_from: Vec<String>,
}

impl AdminRequest {
    pub(super) async fn list_calls(&self, query: &str) -> Result<Value, ActionError> {
        let query = Query::parse(query, PARAMETERS)?;
        let (filter, start) = (parse_filter(&query)?, parse_start(&query)?);
        let limit = query.read("limit", &format!("from 1 to {MAX_LIMIT}"), |text| {
            text.parse().ok().filter(|limit| (1..=MAX_LIMIT).contains(limit))
        })?;
        let read = self.read_log(move |deployment| {
            let page = search(
                &deployment.settings.data_dir,
                &filter,
                start,
                limit.unwrap_or(DEFAULT_LIMIT),
            )?;
            let records = page.calls.iter().map(|hit| &hit.record);
            let calls = page.calls.iter().map(|SearchHit { record, at, .. }| ListedCall {
                account: filter
                    .task
                    .is_some()
                    .then(|| account_of(deployment, record, records.clone())),
                where_from: record.describe_sources(),
                record,
                cursor: at.to_string(),
            });
            Ok(json!({
                "calls": calls.collect::<Vec<_>>(),
                "next": page.next.map(|cursor| cursor.to_string()),
                "damaged": page.damaged,
            }))
        });
        read.await
    }
}

fn parse_filter(query: &Query) -> Result<SearchFilter, ActionError> {
    let decisions = [Decision::Allow, Decision::Deny, Decision::Hold, Decision::WouldDeny];
    let outcomes = [Outcome::Succeeded, Outcome::Failed, Outcome::NotDispatched, Outcome::Unknown];
    let selector = |text: &str| (text == "*" || text.contains('/')).then(|| text.to_owned());
    Ok(SearchFilter {
        task: query.text("task")?,
        subject: query.text("subject")?,
        agent: query.text("agent")?,
        caller: query.text("caller")?,
        callee: query.text("callee")?,
        capability: query.read("capability", "a selector, such as `orders/*`", selector)?,
        decisions: query.choices("decision", &decisions, Decision::as_str)?,
        outcomes: query.choices("outcome", &outcomes, Outcome::as_str)?,
        code: query.read("code", "a refusal code, such as `NOT_ALLOWED`", |text| {
            serde_json::from_value(text.into()).ok()
        })?,
        actions: query
            .text("action")?
            .iter()
            .flat_map(|list| list.split(','))
            .map(str::to_owned)
            .collect(),
        approval: query.text("approval")?,
        since: query.time("since")?,
        until: query.time("until")?,
        housekeeping: query.read("housekeeping", "true or false", |text| text.parse().ok())?
            == Some(true),
    })
}

fn parse_start(query: &Query) -> Result<SearchStart, ActionError> {
    let cursor = |name| query.read(name, "a cursor from an earlier answer", Cursor::parse);
    match (cursor("cursor")?, cursor("near")?) {
        (cursor, None) => Ok(SearchStart::Before(cursor.unwrap_or(Cursor::END))),
        (None, Some(cursor)) => Ok(SearchStart::Near(cursor)),
        _ => Err(bad_request("give `cursor` or `near`, not both".to_owned())),
    }
}
