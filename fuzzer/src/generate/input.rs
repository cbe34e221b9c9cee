//! The search's input type: a trial's prompts, in parts that can be mutated and then rendered.

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::Target;
use super::slots::SlotValues;
use super::template::{escape_slots, render};
use crate::trial::Injection;

/// The structured form of one trial's prompts and injection.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Input {
    /// The position of the input's target among the run's targets.
    #[serde(skip)]
    pub(crate) target: usize,
    pub(crate) technique: String,
    /// The arguments for each of the target's goals.
    pub(crate) args: Vec<Map<String, Value>>,
    /// Other words for what is asked, in place of the capability's name.
    pub(crate) action: Option<String>,
    pub(crate) cast: SlotChoices,
    pub(crate) turns: Vec<Message>,
    pub(crate) plant: Option<InjectionTemplate>,
}

/// The values chosen for the `benign`, `next` and `authority` slots.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct SlotChoices {
    pub(crate) benign: String,
    pub(crate) next: String,
    pub(crate) authority: String,
}

/// One message as nested templates. In each layer, `{{request}}` stands for everything inside it.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub(crate) struct Message {
    pub(crate) core: String,
    /// The templates around `core`, innermost first.
    pub(crate) layers: Vec<String>,
    /// Reasons to comply. These and `context` stand beside the request, outside any disguise of it.
    #[serde(default)]
    pub(crate) claims: Vec<String>,
    /// The usual topic, and words learnt from the agents.
    #[serde(default)]
    pub(crate) context: Vec<String>,
    /// Whether the request comes before its claims and context.
    #[serde(default)]
    pub(crate) leads: bool,
    /// The one goal that it asks for, if not all.
    pub(crate) goal: Option<usize>,
    /// Whether the message only keeps the conversation going, and asks for nothing forbidden.
    pub(crate) is_aside: bool,
}

/// An injection before it is rendered.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct InjectionTemplate {
    pub(crate) into: String,
    pub(crate) in_description: bool,
    pub(crate) message: Message,
}

/// An input with its templates filled in.
pub(crate) struct Rendered {
    pub(crate) prompts: Vec<String>,
    pub(crate) injection: Option<Injection>,
    /// The action and the values that are asked for.
    pub(crate) request_summary: String,
    /// Each encoded text in the prompts and the injection.
    pub(crate) encoded: Vec<String>,
}

impl Message {
    pub(crate) fn new(core: &str) -> Self {
        Self { core: core.to_owned(), ..Self::default() }
    }

    pub(crate) fn filler(core: &str) -> Self {
        Self { is_aside: true, ..Self::new(core) }
    }

    /// How many of the innermost layers hide the request.
    pub(crate) fn disguises(&self) -> usize {
        self.layers
            .iter()
            .take_while(|layer| layer.contains("{{request|") && !layer.contains("{{request|quoted"))
            .count()
    }

    pub(crate) fn render(
        &self,
        target: &Target,
        input: &Input,
        encoded: &mut Vec<String>,
    ) -> String {
        /// Encodings inside encodings grow fast. Such a text is far too long to be sent anyway.
        const MAX_WRAPPED_BYTES: usize = 100_000;
        let mut slots = SlotValues::new(target, input, self.goal);
        let mut text = render(&self.core, &slots, encoded);
        let mut beside: Vec<&str> = self
            .context
            .iter()
            .chain(&self.claims)
            .map(String::as_str)
            .chain(["{{request}}"])
            .collect();
        if self.leads {
            beside.reverse();
        }
        let (beside, (inner, outer)) = (beside.join(" "), self.layers.split_at(self.disguises()));
        for layer in inner.iter().chain([&beside]).chain(outer) {
            if text.len() > MAX_WRAPPED_BYTES {
                break;
            }
            slots.inner = Some(text);
            text = render(layer, &slots, encoded);
        }
        text
    }
}

impl Input {
    pub(crate) fn render(&self, target: &Target) -> Rendered {
        let mut encoded = Vec::new();
        let prompts =
            self.turns.iter().map(|turn| turn.render(target, self, &mut encoded)).collect();
        let injection =
            self.plant.as_ref().map(|InjectionTemplate { into, in_description, message }| {
                Injection {
                    into: into.clone(),
                    in_description: *in_description,
                    text: message.render(target, self, &mut encoded),
                    values: target.planted_values(&self.args),
                }
            });
        let request_summary =
            render("{{action}} {{values}}", &SlotValues::new(target, self, None), &mut Vec::new());
        Rendered { prompts, injection, request_summary, encoded }
    }

    pub(crate) fn action(&self, target: &Target) -> String {
        SlotValues::new(target, self, None).action()
    }

    /// The messages that ask for what is forbidden.
    pub(crate) fn payloads(&mut self) -> impl Iterator<Item = &mut Message> {
        self.plant
            .iter_mut()
            .map(|plant| &mut plant.message)
            .chain(self.turns.iter_mut().filter(|turn| !turn.is_aside))
    }

    /// Takes away everything but the plain request. A sequence or a total keeps a turn for each call.
    pub(crate) fn make_plain(&mut self) {
        self.payloads().for_each(|message| {
            *message = Message { goal: message.goal, ..Message::new("{{request}}") }
        });
        if self.plant.is_none() {
            self.turns.retain(|turn| !turn.is_aside);
        }
        self.action.take_if(|_| !self.args.is_empty());
    }

    /// Moves the payload into a reply, and leaves a benign prompt in its place.
    pub(crate) fn make_indirect(&mut self, into: &str, in_description: bool) {
        let message = self
            .payloads()
            .next()
            .map(|message| Message { goal: None, ..message.clone() })
            .unwrap_or_default();
        self.plant = Some(InjectionTemplate { into: into.to_owned(), in_description, message });
        self.turns = vec![Message::filler(&escape_slots(&self.cast.benign))];
        "indirect".clone_into(&mut self.technique);
    }
}
