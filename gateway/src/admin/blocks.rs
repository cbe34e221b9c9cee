//! `/api/blocks`, `/api/block` and `/api/unblock`: lists, adds and removes blocks.

use reachgate_core::catalog::selects;
use reachgate_core::id::Time;
use reachgate_core::record::Record;
use reachgate_core::state::{Block, Change, MAX_BLOCKS, State, Target};
use reachgate_core::text::{quoted, suggest_name};
use serde::Deserialize;
use serde_json::{Value, json};

use super::AdminRequest;
use crate::engine::ActionError;
use crate::store::back_up_blocks;

/// The body of a request to block or unblock.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct BlockRequest {
    agent: Option<String>,
    subject: Option<String>,
    capability: Option<String>,
    reason: Option<String>,
}

impl BlockRequest {
    fn target(&self) -> Result<Target, ActionError> {
        match [&self.agent, &self.subject, &self.capability]
            .map(|name| name.clone().filter(|name| !name.is_empty()))
        {
            [Some(agent), None, None] => Ok(Target::Agent(agent)),
            [None, Some(subject), None] => Ok(Target::Subject(subject)),
            [None, None, Some(selector)] => Ok(Target::Capability(selector)),
            _ => Err(ActionError::BadRequest(
                "give one of `agent`, `subject` and `capability`".into(),
            )),
        }
    }
}

impl AdminRequest {
    pub(super) async fn list_blocks(&self) -> Result<Value, ActionError> {
        Ok(self.engine().store.read(|state, now| json!({"blocks": state.blocks(now)})).await?)
    }

    pub(super) async fn block(&self, request: BlockRequest) -> Result<Value, ActionError> {
        let target = request.target()?;
        self.check_exists(&target)?;
        let record = self.block_record("block", &target, &request);
        let (operator, time, reason) =
            (self.operator.clone(), record.time.clone(), record.reason.clone());
        let block = Block { target, operator, time, reason };
        self.change_blocks(record, move |state, now| {
            // The first reason is the one that explains the block. The audit log has the later ones.
            if let Some(known) = state.blocks(now).iter().find(|known| known.target == block.target)
            {
                let mut answer = json!(known);
                answer
                    .as_object_mut()
                    .and_then(|it| it.insert("was_blocked".to_owned(), true.into()));
                return Ok((answer, Vec::new()));
            }
            if state.blocks(now).len() >= MAX_BLOCKS {
                return Err(ActionError::Conflict(format!(
                    "there are already {MAX_BLOCKS} blocks, which is the limit: remove one first"
                )));
            }
            Ok((json!(block), vec![Change::set_block(block.target.clone(), Some(block.clone()))]))
        })
        .await
    }

    pub(super) async fn unblock(&self, request: BlockRequest) -> Result<Value, ActionError> {
        let target = request.target()?;
        self.change_blocks(self.block_record("unblock", &target, &request), move |state, now| {
            let block = state.blocks(now).iter().find(|block| block.target == target);
            let block =
                block.ok_or_else(|| ActionError::NotFound(format!("{target} is not blocked")))?;
            Ok((json!(block), vec![Change::set_block(target.clone(), None)]))
        })
        .await
    }

    async fn change_blocks(
        &self,
        record: Record,
        decide: impl Fn(&State, Time) -> Result<(Value, Vec<Change>), ActionError> + Send + 'static,
    ) -> Result<Value, ActionError> {
        let answer = self.engine().run_action(record, decide).await?;
        // If either fails, the copy is made again within a second.
        if let Ok(blocks) = self.engine().store.read(|state, now| state.blocks(now).to_vec()).await
        {
            let _ = back_up_blocks(&self.deployment.settings.data_dir, &blocks);
        }
        Ok(answer)
    }

    /// Rejects an unknown agent or capability, so that a typo during an incident does not look like
    /// a working block.
    fn check_exists(&self, target: &Target) -> Result<(), ActionError> {
        let capabilities =
            || self.deployment.policy.capabilities().iter().map(|capability| capability.name());
        let cause = match target {
            Target::Agent(name)
                if !self.deployment.policy.catalog.agents.contains_key(name.as_str()) =>
            {
                let mut agents: Vec<_> = self.deployment.policy.catalog.agents.keys().collect();
                agents.sort();
                format!("there is no agent {}: {}", quoted(name), suggest_name(name, agents))
            }
            Target::Capability(selector) if !capabilities().any(|name| selects(selector, name)) => {
                format!(
                    "{} matches no capability: {}",
                    quoted(selector),
                    suggest_name(selector, capabilities())
                )
            }
            _ => return Ok(()),
        };
        Err(ActionError::BadRequest(cause))
    }

    fn block_record(&self, method: &str, target: &Target, request: &BlockRequest) -> Record {
        let args = json!(target)
            .as_object()
            .map(|args| self.deployment.scrubber().scrub_arguments(args, &|_| false));
        Record {
            args: args.unwrap_or_default(),
            ..self.action_record(method, request.reason.as_deref())
        }
    }
}
