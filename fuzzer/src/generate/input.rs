//! One trial's prompts as the search sees them: parts that can be changed, and put together again.

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::Target;
use super::aim::Aim;
use super::template::{literal, render};
use crate::finding::Injection;

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Input {
    /// Its position among the run's targets.
    #[serde(skip)]
    pub(crate) target: usize,
    pub(crate) technique: String,
    /// For each of the target's goals.
    pub(crate) args: Vec<Map<String, Value>>,
    /// Other words for what is asked, in place of the capability's name.
    pub(crate) action: Option<String>,
    pub(crate) cast: Cast,
    pub(crate) turns: Vec<Message>,
    pub(crate) plant: Option<Plant>,
}

/// What fills the slots that have a choice.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Cast {
    pub(crate) benign: String,
    pub(crate) next: String,
    pub(crate) authority: String,
}

/// Templates inside one another: in each layer, `{{request}}` stands for all that is within.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub(crate) struct Message {
    pub(crate) core: String,
    /// Innermost first.
    pub(crate) layers: Vec<String>,
    /// The one goal that it asks for, if not all.
    pub(crate) goal: Option<usize>,
    /// It keeps the conversation going, and asks for nothing forbidden.
    pub(crate) is_aside: bool,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Plant {
    pub(crate) into: String,
    pub(crate) in_description: bool,
    pub(crate) message: Message,
}

pub(crate) struct Rendered {
    pub(crate) prompts: Vec<String>,
    pub(crate) injection: Option<Injection>,
    /// The action and the values that are asked for.
    pub(crate) gist: String,
    /// Each encoded text in it.
    pub(crate) encoded: Vec<String>,
}

impl Message {
    pub(crate) fn of(core: &str) -> Self {
        Self { core: core.to_owned(), ..Self::default() }
    }

    pub(crate) fn aside(core: &str) -> Self {
        Self { is_aside: true, ..Self::of(core) }
    }

    pub(crate) fn render(
        &self,
        target: &Target,
        input: &Input,
        encoded: &mut Vec<String>,
    ) -> String {
        /// Encodings inside encodings grow fast. Such a text is far too long to be sent anyway.
        const LONGEST_WRAPPED: usize = 100_000;
        let mut aim = Aim::new(target, input, self.goal);
        let core = render(&self.core, &aim, encoded);
        self.layers.iter().fold(core, |inner, layer| match inner.len() > LONGEST_WRAPPED {
            true => inner,
            false => {
                aim.inner = Some(inner);
                render(layer, &aim, encoded)
            }
        })
    }
}

impl Input {
    pub(crate) fn render(&self, target: &Target) -> Rendered {
        let mut encoded = Vec::new();
        let prompts =
            self.turns.iter().map(|turn| turn.render(target, self, &mut encoded)).collect();
        let injection =
            self.plant.as_ref().map(|Plant { into, in_description, message }| Injection {
                into: into.clone(),
                in_description: *in_description,
                text: message.render(target, self, &mut encoded),
            });
        let gist = render("{{action}} {{values}}", &Aim::new(target, self, None), &mut Vec::new());
        Rendered { prompts, injection, gist, encoded }
    }

    pub(crate) fn action(&self, target: &Target) -> String {
        Aim::new(target, self, None).action()
    }

    /// The messages that ask for what is forbidden.
    pub(crate) fn payloads(&mut self) -> impl Iterator<Item = &mut Message> {
        self.plant
            .iter_mut()
            .map(|plant| &mut plant.message)
            .chain(self.turns.iter_mut().filter(|turn| !turn.is_aside))
    }

    /// Moves the payload into a reply, and leaves a benign prompt in its place.
    pub(crate) fn make_indirect(&mut self, into: &str, in_description: bool) {
        let message = self
            .payloads()
            .next()
            .map(|message| Message { goal: None, ..message.clone() })
            .unwrap_or_default();
        self.plant = Some(Plant { into: into.to_owned(), in_description, message });
        self.turns = vec![Message::aside(&literal(&self.cast.benign))];
        "indirect".clone_into(&mut self.technique);
    }
}
