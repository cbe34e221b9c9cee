//! Records that the store has lost state, until an operator accepts the loss.

use serde::{Deserialize, Serialize};

use super::{Change, Key, Namespace, State};
use crate::block::Block;
use crate::config::Name;
use crate::id::Time;
use crate::refusal::{Code, Refusal};

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Loss {
    noticed: Time,
}

fn key() -> Key {
    Namespace::Loss.key(0)
}

impl State {
    /// When the loss was noticed, if there is one that no operator has accepted.
    pub(crate) fn unaccepted_loss(&self, now: Time) -> Option<Time> {
        self.get::<Loss>(key(), now).map(|loss| loss.noticed)
    }

    /// Refuses while a loss is not accepted. It guards decisions that lost state would make too
    /// lenient.
    pub(crate) fn check_not_lost(&self, now: Time) -> Result<(), Refusal> {
        let cause = "this call depends on state that the gateway has lost, and an operator has to \
                     accept the loss with `reachgate state accept-loss`";
        self.unaccepted_loss(now).map_or(Ok(()), |_| Err(Refusal::new(Code::Unavailable, cause)))
    }
}

impl Change {
    /// Records a loss, and restores the given copies of blocks.
    pub(crate) fn record_loss(blocks: Vec<Block>) -> Self {
        Self::new(move |state, now| {
            state.edit(key(), &Name::default(), now, |loss| *loss = Some(Loss { noticed: now }));
            for block in &blocks {
                Self::set_block(block.target.clone(), Some(block.clone())).run(state, now);
            }
        })
    }

    /// Accepts the loss that was noticed at `noticed`. A later loss stays unaccepted.
    pub(crate) fn accept_loss(noticed: Time) -> Self {
        Self::edit(key(), &Name::default(), move |loss: &mut Option<Loss>, _| {
            loss.take_if(|loss| loss.noticed == noticed);
        })
    }
}
