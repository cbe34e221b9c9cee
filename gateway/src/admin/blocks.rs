//! `/api/blocks`, `/api/block` and `/api/unblock`: lists, adds and removes blocks.

use http::StatusCode;
use serde::Deserialize;
use serde_json::{Value, json};

use super::{Failure, Visit};
use crate::audit::Record;
use crate::block::{Block, MOST_BLOCKS, Target};
use crate::config::selects;
use crate::id::Time;
use crate::state::{Change, State};
use crate::store::copy_blocks;
use crate::text::{quoted, suggestion};

/// The body of a request to block or unblock.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Order {
    agent: Option<String>,
    subject: Option<String>,
    capability: Option<String>,
    reason: Option<String>,
}

impl Order {
    fn target(&self) -> Result<Target, Failure> {
        match [&self.agent, &self.subject, &self.capability]
            .map(|name| name.clone().filter(|name| !name.is_empty()))
        {
            [Some(agent), None, None] => Ok(Target::Agent(agent)),
            [None, Some(subject), None] => Ok(Target::Subject(subject)),
            [None, None, Some(selector)] => Ok(Target::Capability(selector)),
            _ => Err(Failure(
                StatusCode::BAD_REQUEST,
                "give one of `agent`, `subject` and `capability`".into(),
            )),
        }
    }
}

impl Visit {
    pub(super) async fn list_blocks(&self) -> Result<Value, Failure> {
        Ok(self.gateway.store.read(|state, now| json!({"blocks": state.blocks(now)})).await?)
    }

    pub(super) async fn block(&self, order: Order) -> Result<Value, Failure> {
        let target = order.target()?;
        self.check_exists(&target)?;
        let record = self.record_of("block", &target, &order);
        let (operator, time, reason) =
            (self.operator.clone(), record.time.clone(), record.reason.clone());
        let block = Block { target, operator, time, reason };
        self.change_blocks(record, move |state, now| {
            if state.blocks(now).iter().filter(|known| known.target != block.target).count()
                >= MOST_BLOCKS
            {
                return Err(Failure(
                    StatusCode::CONFLICT,
                    format!("there are already {MOST_BLOCKS} blocks, which is the limit: remove one first"),
                ));
            }
            Ok((json!(block), vec![Change::block(block.target.clone(), Some(block.clone()))]))
        })
        .await
    }

    pub(super) async fn unblock(&self, order: Order) -> Result<Value, Failure> {
        let target = order.target()?;
        self.change_blocks(self.record_of("unblock", &target, &order), move |state, now| {
            let block = state.blocks(now).iter().find(|block| block.target == target);
            let block = block.ok_or_else(|| {
                Failure(StatusCode::NOT_FOUND, format!("{target} is not blocked"))
            })?;
            Ok((json!(block), vec![Change::block(target.clone(), None)]))
        })
        .await
    }

    async fn change_blocks(
        &self,
        record: Record,
        decide: impl Fn(&State, Time) -> Result<(Value, Vec<Change>), Failure> + Send + 'static,
    ) -> Result<Value, Failure> {
        let answer = self.carry_out(record, decide).await?;
        // If either fails, the copy is made again within a second.
        if let Ok(blocks) = self.gateway.store.read(|state, now| state.blocks(now).to_vec()).await {
            let _ = copy_blocks(&self.config.data_dir, &blocks);
        }
        Ok(answer)
    }

    /// Rejects an unknown agent or capability, so that a typo during an incident does not look like
    /// a working block.
    fn check_exists(&self, target: &Target) -> Result<(), Failure> {
        let capabilities = || self.config.capabilities().iter().map(|capability| capability.name());
        let cause = match target {
            Target::Agent(name) if !self.config.agents.contains_key(name.as_str()) => {
                let mut agents: Vec<_> = self.config.agents.keys().collect();
                agents.sort();
                format!("there is no agent {}: {}", quoted(name), suggestion(name, agents))
            }
            Target::Capability(selector) if !capabilities().any(|name| selects(selector, name)) => {
                format!(
                    "{} matches no capability: {}",
                    quoted(selector),
                    suggestion(selector, capabilities())
                )
            }
            _ => return Ok(()),
        };
        Err(Failure(StatusCode::BAD_REQUEST, cause))
    }

    fn record_of(&self, method: &str, target: &Target, order: &Order) -> Record {
        let args =
            json!(target).as_object().map(|args| self.config.scrubber.arguments(args, &|_| false));
        Record { args: args.unwrap_or_default(), ..self.order(method, order.reason.as_deref()) }
    }
}
