//! Edits a parsed tree. An added node reports the location of its parent.

use serde_json::Value;

use super::{Content, Key, Node, SourceLocation};

impl Node {
    /// Lets `edit` change every text value below this node.
    pub fn edit_text(&mut self, edit: &mut impl FnMut(&mut String, &SourceLocation)) {
        match &mut self.content {
            Content::Scalar(Value::String(text)) => edit(text, &self.location),
            Content::Scalar(_) => {}
            Content::List(items) => items.iter_mut().for_each(|item| item.edit_text(edit)),
            Content::Map(entries) => entries.iter_mut().for_each(|(_, node)| node.edit_text(edit)),
        }
    }

    pub fn entries_mut(&mut self) -> impl Iterator<Item = (&str, &mut Node)> {
        let entries =
            if let Content::Map(entries) = &mut self.content { &mut entries[..] } else { &mut [] };
        entries.iter_mut().map(|(key, node)| (key.name.as_str(), node))
    }

    pub fn get_mut(&mut self, name: &str) -> Option<&mut Node> {
        self.entries_mut().find(|(key, _)| *key == name).map(|(_, node)| node)
    }

    /// The mutable form of [`Node::items`].
    pub fn items_mut(&mut self) -> &mut [Node] {
        match self.content {
            Content::List(ref mut items) => items,
            _ => std::slice::from_mut(self),
        }
    }

    /// Keeps only the entries of a mapping for which `is_kept` is true.
    pub fn retain(&mut self, is_kept: impl Fn(&str, &Node) -> bool) {
        if let Content::Map(entries) = &mut self.content {
            entries.retain(|(key, node)| is_kept(&key.name, node));
        }
    }

    /// Removes this node's value, and keeps its location.
    pub fn clear(&mut self) {
        self.content = Content::Scalar(Value::Null);
    }

    /// Sets the entry `name` of a mapping to `text`.
    pub fn set(&mut self, name: &str, text: &str) {
        self.retain(|key, _| key != name);
        let value = Self { location: self.location.clone(), content: Content::Scalar(text.into()) };
        if let Content::Map(entries) = &mut self.content {
            entries.push((Key { name: name.to_owned(), location: self.location.clone() }, value));
        }
    }
}
