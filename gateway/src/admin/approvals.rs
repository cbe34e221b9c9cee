//! `/api/approvals`: lists held calls, and approves or denies them.

use std::sync::Arc;

use http::StatusCode;
use serde_json::{Value, json};

use super::order::Note;
use super::{Failure, Visit};
use crate::approval::{Approval, Objection, Request, Status};
use crate::audit::Record;
use crate::config::Name;
use crate::id::ApprovalId;
use crate::state::{Change, Key, Shelf};
use crate::text::quoted;

const MOST_LISTED: usize = 5000;
/// A request can be large, and calls wait while the store is being read.
const READ_AT_ONCE: usize = 50;

impl Visit {
    pub(super) async fn list_approvals(&self, query: Option<&str>) -> Result<Value, Failure> {
        let (decided_too, mut found) = (query == Some("all"), Vec::new());
        for keys in self.gateway.store.keys(Shelf::Request, MOST_LISTED).await?.chunks(READ_AT_ONCE)
        {
            let requests = self.requests(keys).await?.into_iter();
            found.extend(
                requests
                    .filter(|(_, approval)| decided_too || approval.status() == Status::Pending),
            );
        }
        found.sort_by(|(one, _), (other, _)| one.record.time.cmp(&other.record.time));
        if query == Some("brief") {
            let ids = found.iter().map(|(_, approval)| json!({"id": approval.id.to_string()}));
            return Ok(json!({"approvals": ids.collect::<Vec<_>>()}));
        }
        Ok(json!({"approvals": self.describe(&found).await?}))
    }

    pub(super) async fn show_approval(&self, id: &str) -> Result<Value, Failure> {
        Ok(self.describe(&[self.request(id).await?]).await?.pop().unwrap_or_default())
    }

    pub(super) async fn decide_approval(
        &self,
        id: &str,
        agrees: bool,
        note: Note,
    ) -> Result<Value, Failure> {
        let (request, approval) = self.request(id).await?;
        let held = &request.record;
        let record = Record {
            task: held.task.clone(),
            parent: Some(held.call.clone()),
            approval: held.approval.clone(),
            ..self.order(if agrees { "approve" } else { "deny" }, note.reason.as_deref())
        };
        let (id, config, operator) = (approval.id, Arc::clone(&self.config), self.operator.clone());
        let decided = self.carry_out(record, move |state, now| {
            let (request, approval) =
                state.request(id.request(), now).ok_or_else(|| gone(&id.to_string()))?;
            let decided =
                approval.decided(&config, &operator, agrees).map_err(
                    |objection| match objection {
                        Objection::NotAnApprover => Failure(
                            StatusCode::FORBIDDEN,
                            format!("`{operator}` is not one of the `approvers` for {id}"),
                        ),
                        Objection::Decided(status) => {
                            let word = if status == Status::Denied { "denied" } else { "approved" };
                            Failure(StatusCode::CONFLICT, format!("{id} has been {word} already"))
                        }
                    },
                )?;
            let kept = decided.clone();
            let mut changes =
                vec![Change::amend(request.approval, move |approval: &mut Approval, _| {
                    approval.clone_from(&kept)
                })];
            if !agrees {
                // A denied request stops counting against any quota, so denying a flood frees space.
                changes.push(Change::remove(id.request()));
                changes.push(Change::put(id.request(), &Name::default(), request.clone()));
            }
            Ok((decided, changes))
        });
        Ok(self.summary(&request, &decided.await?))
    }

    async fn request(&self, id: &str) -> Result<(Request, Approval), Failure> {
        let key = ApprovalId::parse(id.trim()).map(ApprovalId::request);
        self.requests(key.as_slice()).await?.pop().ok_or_else(|| gone(id))
    }

    async fn requests(&self, keys: &[Key]) -> Result<Vec<(Request, Approval)>, Failure> {
        let found = self.gateway.store.read(|state, now| {
            let found = keys.iter().filter_map(|key| state.request(*key, now));
            found.map(|(request, approval)| (request.clone(), approval.clone())).collect()
        });
        Ok(found.await?)
    }

    async fn describe(&self, requests: &[(Request, Approval)]) -> Result<Vec<Value>, Failure> {
        let held: Vec<&Record> = requests.iter().map(|(request, _)| &*request.record).collect();
        let tasks = self.tasks_so_far(&held).await?;
        let described = requests.iter().zip(tasks).map(|((request, approval), calls)| {
            let mut summary = self.summary(request, approval);
            if let Some(members) = summary.as_object_mut() {
                members.insert("task_so_far".to_owned(), json!(calls));
            }
            summary
        });
        Ok(described.collect())
    }

    fn summary(&self, request: &Request, approval: &Approval) -> Value {
        let Record {
            time,
            task,
            call,
            chain,
            caller,
            subject,
            capability,
            method,
            args,
            answers,
            reason,
            rule,
            cause,
            scores,
            ..
        } = &*request.record;
        let rules = approval.votes.iter().map(|vote| {
            json!({"rule": vote.rule, "approvers": self.config.approvers_of(&vote.rule), "approved_by": vote.by})
        });
        json!({
            "id": approval.id.to_string(), "status": approval.status(), "denied_by": approval.denied_by,
            "time": time, "expires": approval.expires.rfc3339(), "task": task, "call": call,
            "chain": chain, "caller": caller, "subject": subject,
            "capability": capability, "method": method, "upstream": request.upstream,
            "args": args, "answers": (!answers.is_empty()).then_some(answers),
            "args_cut": request.is_cut, "reason": reason,
            "rule": rule, "cause": cause, "scores": scores, "rules": rules.collect::<Vec<_>>(),
        })
    }
}

fn gone(id: &str) -> Failure {
    Failure(
        StatusCode::NOT_FOUND,
        format!("there is no approval {}: it may have expired, or been used", quoted(id)),
    )
}
