//! The grants and rules as they are written, to show beside a line number. An assertion is never
//! shown, since a `says` may hold a secret.

use super::Policy;
use crate::cedar::ClauseSource;
use crate::text::truncate;
use crate::yaml::{Node, OutputNode};

const MAX_TEXT_CHARS: usize = 4000;

impl Policy {
    /// The text of the grant, rule or Cedar policy at `place`, which is `file:line`. A variable
    /// stays `${NAME}`. If several begin on that line, each gets a line.
    pub fn text_at(&self, place: &str) -> Option<String> {
        let items = ["grants", "rules"].into_iter().flat_map(|key| self.written_items(key));
        let items = items.filter(|item| item.location().to_string() == place).map(|item| {
            let mut item = item.clone();
            item.retain(|_, value| !value.to_json().is_null());
            OutputNode::verbatim(&item.to_json()).to_flow()
        });
        let in_cedar = self.authorizer.clauses.iter().filter_map(|clause| match &clause.source {
            ClauseSource::Cedar(text, _) if clause.place == place => Some(text.clone()),
            _ => None,
        });
        let text = items.chain(in_cedar).collect::<Vec<_>>().join("\n");
        (!text.is_empty()).then(|| truncate(&text, MAX_TEXT_CHARS).into_owned())
    }

    /// The file and line of a rule.
    pub fn place_of_rule(&self, name: &str) -> Option<String> {
        let position = self.rules.iter().position(|rule| &*rule.name == name)?;
        Some(self.written_items("rules").get(position)?.location().to_string())
    }

    fn written_items(&self, key: &str) -> &[Node] {
        self.written.as_ref().and_then(|root| root.get(key)).map_or(&[], Node::items)
    }
}
