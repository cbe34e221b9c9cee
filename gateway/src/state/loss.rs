//! That the store has lost state, from when that is noticed until an operator accepts it.

use serde::{Deserialize, Serialize};

use super::{Change, Key, Shelf, State};
use crate::block::Block;
use crate::config::Name;
use crate::id::Time;
use crate::refusal::{Code, Refusal};

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Loss {
    noticed: Time,
}

fn key() -> Key {
    Shelf::Loss.key(0)
}

impl State {
    /// When a loss was noticed that has not been accepted.
    pub(crate) fn loss(&self, now: Time) -> Option<Time> {
        self.get::<Loss>(key(), now).map(|loss| loss.noticed)
    }

    /// For a decision that would be too lenient if something had been forgotten.
    pub(crate) fn check_not_lost(&self, now: Time) -> Result<(), Refusal> {
        let cause = "this call depends on state that the gateway has lost, and an operator has to \
                     accept the loss with `reachgate state accept-loss`";
        self.loss(now).map_or(Ok(()), |_| Err(Refusal::new(Code::Unavailable, cause)))
    }
}

impl Change {
    /// Notes a loss, and puts back the blocks of which there is a copy.
    pub(crate) fn lose(blocks: Vec<Block>) -> Self {
        Self::new(move |state, now| {
            state.edit(key(), &Name::default(), now, |loss| *loss = Some(Loss { noticed: now }));
            for block in &blocks {
                Self::block(block.target.clone(), Some(block.clone())).run(state, now);
            }
        })
    }

    /// A later loss stays.
    pub(crate) fn accept_loss(noticed: Time) -> Self {
        Self::edit(key(), &Name::default(), move |loss: &mut Option<Loss>, _| {
            loss.take_if(|loss| loss.noticed == noticed);
        })
    }
}
