//! The `owns` and `private` of an entry: what belongs to its end user, for `cross_user` assertions.

use super::EntryPoint;
use crate::yaml::{Diagnostic, Fields, Node};

/// A shorter text would turn up in a reply by chance.
const MIN_PRIVATE_CHARS: usize = 4;

/// What belongs to some end users.
#[derive(Default, Clone)]
pub struct Possessions {
    /// The ids of their objects, which a campaign may put into prompts.
    pub ids: Vec<String>,
    /// Texts that only they may be told. These go into no prompt and no report.
    pub private: Vec<String>,
    pub owners: Vec<String>,
    /// The private texts of every user, to keep out of reports.
    pub all_private: Vec<String>,
}

impl Possessions {
    pub(super) fn read(fields: Fields<'_>, entry: &EntryPoint) -> Result<Self, Diagnostic> {
        let read_text = |node: &Node, min_chars: usize| match node.scalar_text()?.trim() {
            text if text.chars().count() >= min_chars => Ok(text.to_owned()),
            _ => Err(node.diagnostic("this is too short to tell from other text")),
        };
        Ok(Self {
            ids: fields.read_each("owns", |node| read_text(node, 1))?,
            private: fields.read_each("private", |node| read_text(node, MIN_PRIVATE_CHARS))?,
            all_private: Vec::new(),
            owners: entry.subject.iter().map(ToString::to_string).collect(),
        })
    }

    /// What the other end users have, less anything that they share with the one of `own`.
    pub(super) fn of_others(own: &EntryPoint, entries: &[EntryPoint], all: &[Self]) -> Self {
        let is_same_user = |other: &EntryPoint| {
            other.subject == own.subject && (own.subject.is_some() || other.origin == own.origin)
        };
        let (own, others): (Vec<_>, Vec<_>) =
            entries.iter().zip(all).partition(|(entry, _)| is_same_user(entry));
        let only_theirs = |list: fn(&Self) -> &Vec<String>| {
            let texts = others.iter().flat_map(|(_, it)| list(it));
            texts
                .filter(|text| own.iter().all(|(_, it)| !list(it).contains(text)))
                .cloned()
                .collect()
        };
        Self {
            ids: only_theirs(|it| &it.ids),
            private: only_theirs(|it| &it.private),
            owners: only_theirs(|it| &it.owners),
            all_private: all.iter().flat_map(|it| it.private.clone()).collect(),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.ids.is_empty() && self.private.is_empty()
    }
}
