//! Blocks: the agents, end users and capabilities that operators have shut out during an incident.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::StateOperation;
use crate::catalog::selects;
use crate::chain::Chain;
use crate::id::{Name, Time};
use crate::refusal::{ObstacleKind, Refusal};
use crate::state::{Change, Key, Namespace, State};

/// Every call is checked against every block, so their number is limited.
pub const MAX_BLOCKS: usize = 1000;

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Blocks(Vec<Block>);

/// One block, with who added it, when and why.
#[derive(Clone, Serialize, Deserialize)]
pub struct Block {
    #[serde(flatten)]
    pub target: Target,
    pub operator: Name,
    pub time: String,
    pub reason: Option<String>,
}

/// What a block applies to.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Target {
    Agent(String),
    Subject(String),
    /// A capability selector.
    Capability(String),
}

impl fmt::Display for Target {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Agent(name) => write!(out, "the agent `{name}`"),
            Self::Subject(_) => write!(out, "this end user"),
            Self::Capability(selector) => write!(out, "`{selector}`"),
        }
    }
}

fn key() -> Key {
    Namespace::Blocks.key(0)
}

impl State {
    pub fn blocks(&self, now: Time) -> &[Block] {
        self.get::<Blocks>(key(), now).map_or(&[], |blocks| &blocks.0)
    }

    pub(super) fn set_block(&mut self, target: &Target, block: Option<&Block>, now: Time) {
        self.edit(key(), &Name::default(), now, |blocks: &mut Option<Blocks>| {
            let Blocks(blocks) = blocks.get_or_insert_default();
            blocks.retain(|known| known.target != *target);
            blocks.extend(block.cloned());
        });
    }

    /// Refuses a call if a blocked target is anywhere in its chain, so a block also stops chains
    /// that are already open. `agents` are the caller and the callee.
    pub(crate) fn check_blocks(
        &self,
        chain: &Chain,
        agents: [&Name; 2],
        capability: Option<&str>,
        now: Time,
    ) -> Result<(), Refusal> {
        let applies = |target: &Target| match target {
            Target::Agent(name) => chain.callers().chain(agents).any(|agent| **agent == **name),
            Target::Subject(subject) => chain.user.subject.as_deref() == Some(subject),
            Target::Capability(selector) => {
                let mut used = chain.hops().map(|hop| &*hop.capability).chain(capability);
                used.any(|name| selects(selector, name))
            }
        };
        let Some(block) = self.blocks(now).iter().find(|block| applies(&block.target)) else {
            return Ok(());
        };
        let Block { target, operator, time, reason } = block;
        let reason = reason.as_ref().map(|reason| format!(": {reason}")).unwrap_or_default();
        let text = format!("{operator} blocked {target} at {time}{reason}");
        let refusal = Refusal::not_allowed(format!("an operator has blocked {target}"));
        Err(refusal.with_obstacle(ObstacleKind::Block, Vec::new(), Some(text)))
    }
}

impl Change {
    /// Lifts any block of `target`, and then puts `block` in its place.
    pub fn set_block(target: Target, block: Option<Block>) -> Self {
        Self::new(key(), StateOperation::SetBlock(target, block.map(Box::new)))
    }
}
