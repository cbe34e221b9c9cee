//! The grants and rules as they are written, to show beside a line number. An assertion is never
//! shown, since a `says` may hold a secret.

use std::collections::HashMap;

use super::Policy;
use crate::cedar::ClauseSource;
use crate::refusal::{Obstacle, ObstacleKind, Refusal};
use crate::rules::SCORER_KEYS;
use crate::text::truncate;
use crate::yaml::{Node, OutputNode};

const MAX_TEXT_CHARS: usize = 2000;

impl Policy {
    /// The text of the grant, rule or Cedar policy at `place`, which is `file:line`. A variable
    /// stays `${NAME}`. If several begin on that line, each gets a line.
    pub fn text_at(&self, place: &str) -> Option<String> {
        self.texts.get_or_init(|| self.collect_texts()).get(place).cloned()
    }

    pub fn text_at_each(&self, places: &[String]) -> Option<String> {
        let mut texts: Vec<_> = places.iter().filter_map(|place| self.text_at(place)).collect();
        texts.dedup();
        (!texts.is_empty()).then(|| truncate(&texts.join("\n"), MAX_TEXT_CHARS).into_owned())
    }

    /// The file and line of a rule.
    pub fn place_of_rule(&self, name: &str) -> Option<String> {
        Some(self.written_rule(name)?.location().to_string())
    }

    /// What stopped a call that got this refusal, with its text.
    pub fn obstacle(&self, refusal: &Refusal) -> Option<Obstacle> {
        let mut obstacle = refusal.obstacle.as_deref().cloned().unwrap_or_default();
        let written = |name: &str| {
            self.written_rule(name)
                .map(|rule| (vec![rule.location().to_string()], Some(to_text(rule))))
        };
        for other in &mut obstacle.also {
            (other.at, other.text) = written(&other.rule).unwrap_or_default();
        }
        match obstacle.kind {
            ObstacleKind::Rule => (obstacle.at, obstacle.text) = written(refusal.rule.as_ref()?)?,
            _ => obstacle.text = obstacle.text.or_else(|| self.text_at_each(&obstacle.at)),
        }
        Some(obstacle)
    }

    fn collect_texts(&self) -> HashMap<String, String> {
        let items = ["grants", "rules"].into_iter().flat_map(|key| self.written_items(key));
        let items = items.map(|item| (item.location().to_string(), to_text(item)));
        let in_cedar = self.authorizer.clauses.iter().filter_map(|clause| match &clause.source {
            ClauseSource::Cedar(text, _) => Some((clause.place.clone(), text.clone())),
            ClauseSource::Grant(_) => None,
        });
        let mut texts = HashMap::<_, String>::new();
        for (place, text) in items.chain(in_cedar) {
            let known = texts.entry(place).or_default();
            *known = truncate(format!("{known}\n{text}").trim_start(), MAX_TEXT_CHARS).into_owned();
        }
        texts
    }

    fn written_rule(&self, name: &str) -> Option<&Node> {
        let position = self.rules.iter().position(|rule| &*rule.name == name)?;
        self.written_items("rules").get(position)
    }

    fn written_items(&self, key: &str) -> &[Node] {
        self.written.as_ref().and_then(|root| root.get(key)).map_or(&[], Node::items)
    }
}

/// The item on one line. A scorer's address and headers are left out, since they may hold a secret.
fn to_text(item: &Node) -> String {
    let mut item = item.clone();
    item.retain(|key, value| !value.to_json().is_null() && !SCORER_KEYS.contains(&key));
    truncate(&OutputNode::verbatim(&item.to_json()).to_flow(), MAX_TEXT_CHARS).into_owned()
}
