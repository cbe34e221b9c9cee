//! Writes YAML for people to read and edit, with comments, and with short values on one line.

use serde_json::Value;

use super::{Content, Node, SourceLocation};
use crate::text::{printable, printable_json};

const MAX_LINE_WIDTH: usize = 110;

/// A value that is being written, with the comments that go above it.
#[derive(Clone)]
pub struct OutputNode {
    comments: Vec<String>,
    value: OutputValue,
}

#[derive(Clone)]
enum OutputValue {
    Text(String),
    /// A number, a boolean or null, as it is spelled.
    Literal(String),
    List(Vec<OutputNode>),
    Map(Vec<(String, OutputNode)>),
}

impl OutputNode {
    /// Converts external data, escaping `${` so that it is not read as a variable reference.
    pub fn literal(value: &Value) -> Self {
        Self::convert(value, &|text| text.replace("${", "$${"))
    }

    /// Converts a value without escaping, so that `${NAME}` stays a variable reference.
    pub fn verbatim(value: &Value) -> Self {
        Self::convert(value, &str::to_owned)
    }

    fn convert(value: &Value, escape: &dyn Fn(&str) -> String) -> Self {
        let form = match value {
            Value::String(text) => OutputValue::Text(escape(text)),
            Value::Array(items) => {
                OutputValue::List(items.iter().map(|item| Self::convert(item, escape)).collect())
            }
            Value::Object(members) => OutputValue::Map(
                members
                    .iter()
                    .map(|(key, value)| (key.clone(), Self::convert(value, escape)))
                    .collect(),
            ),
            word => OutputValue::Literal(word.to_string()),
        };
        Self { comments: Vec::new(), value: form }
    }

    pub fn list(items: impl IntoIterator<Item = Self>) -> Self {
        Self { comments: Vec::new(), value: OutputValue::List(items.into_iter().collect()) }
    }

    /// Copies a parsed file with its comments. Anchors and merge keys are expanded.
    pub fn from_parsed(root: &Node) -> Self {
        let lines: Vec<&str> = root.location.source.text().lines().collect();
        let mut output = Self::copy_node(root, &lines, &mut 0);
        let tail = lines
            .iter()
            .rev()
            .take_while(|line| line.trim().is_empty() || line.trim_start().starts_with('#'))
            .count();
        output.comments =
            lines.iter().skip(lines.len() - tail).filter_map(|line| find_comment(line)).collect();
        output
    }

    /// `done` counts the lines whose comments are already attached to a value.
    fn copy_node(node: &Node, lines: &[&str], done: &mut usize) -> Self {
        let mut part = |location: &SourceLocation, node: &Node| {
            let before = lines.get(*done..location.line).unwrap_or(&[]);
            // Further up, a `#` may be part of a text of several lines.
            let is_skippable =
                |line: &&&str| line.trim().is_empty() || line.trim_start().starts_with(['#', '-']);
            let count = 1 + before.iter().rev().skip(1).take_while(is_skippable).count();
            let comments = before
                .iter()
                .skip(before.len().saturating_sub(count))
                .filter_map(|line| find_comment(line))
                .collect();
            *done = location.line.max(*done);
            Self { comments, ..Self::copy_node(node, lines, done) }
        };
        let form = match &node.content {
            Content::Scalar(Value::String(text)) => OutputValue::Text(text.clone()),
            Content::Scalar(Value::Number(number)) => {
                let is_same = |written: &String| written.parse().ok() == number.as_f64();
                OutputValue::Literal(
                    Some(node.source_text()).filter(is_same).unwrap_or_else(|| number.to_string()),
                )
            }
            Content::Scalar(word) => OutputValue::Literal(word.to_string()),
            Content::List(items) => {
                OutputValue::List(items.iter().map(|item| part(&item.location, item)).collect())
            }
            Content::Map(entries) => OutputValue::Map(
                entries
                    .iter()
                    .map(|(key, node)| (key.name.clone(), part(&key.location, node)))
                    .collect(),
            ),
        };
        Self { comments: Vec::new(), value: form }
    }

    /// Adds a comment above the value. Comments on the root go at the end of the document.
    pub fn comment(&mut self, text: impl Into<String>) -> &mut Self {
        self.comments.push(text.into());
        self
    }

    pub fn drop_comments(&mut self, should_drop: impl Fn(&str) -> bool) -> &mut Self {
        self.comments.retain(|comment| !should_drop(comment));
        self
    }

    pub fn entries_mut(&mut self) -> impl Iterator<Item = (&str, &mut Self)> {
        let entries = if let OutputValue::Map(entries) = &mut self.value {
            &mut entries[..]
        } else {
            &mut []
        };
        entries.iter_mut().map(|(key, value)| (key.as_str(), value))
    }

    /// The strings in a list, or the value itself if it is a string.
    pub fn texts_mut(&mut self) -> Vec<&mut String> {
        match &mut self.value {
            OutputValue::Text(text) => vec![text],
            OutputValue::List(items) => items.iter_mut().flat_map(Self::texts_mut).collect(),
            OutputValue::Literal(_) | OutputValue::Map(_) => Vec::new(),
        }
    }

    /// The value under `key`, which is added as an empty mapping if there is none.
    pub fn entry(&mut self, key: &str) -> &mut Self {
        self.entry_after(key, None)
    }

    /// Like [`OutputNode::entry`], but a new key goes after `neighbour` if that exists.
    pub fn entry_after(&mut self, key: &str, neighbour: Option<&str>) -> &mut Self {
        if !matches!(self.value, OutputValue::Map(_)) {
            self.value = OutputValue::Map(Vec::new());
        }
        let OutputValue::Map(entries) = &mut self.value else {
            unreachable!("it was just made a mapping")
        };
        let position = entries.iter().position(|(name, _)| name == key).unwrap_or_else(|| {
            let position = entries
                .iter()
                .position(|(name, _)| Some(name.as_str()) == neighbour)
                .map_or(entries.len(), |position| position + 1);
            entries.insert(
                position,
                (
                    key.to_owned(),
                    Self { comments: Vec::new(), value: OutputValue::Map(Vec::new()) },
                ),
            );
            position
        });
        #[expect(clippy::indexing_slicing, reason = "it was just found or put there")]
        &mut entries[position].1
    }

    /// Appends `item`. A mapping that stood for a list of one becomes that list's first item.
    pub fn push(&mut self, item: Self) {
        let mut items = match std::mem::replace(&mut self.value, OutputValue::List(Vec::new())) {
            OutputValue::List(items) => items,
            OutputValue::Map(entries) if !entries.is_empty() => {
                vec![Self { comments: Vec::new(), value: OutputValue::Map(entries) }]
            }
            _ => Vec::new(),
        };
        items.push(item);
        self.value = OutputValue::List(items);
    }

    /// Sets the value under `key`, and keeps its existing comments.
    pub fn set(&mut self, key: &str, value: Self) -> &mut Self {
        self.entry(key).replace(value)
    }

    pub fn replace(&mut self, value: Self) -> &mut Self {
        self.value = value.value;
        self.comments.extend(value.comments);
        self
    }

    /// Renders the whole file.
    pub fn to_document(&self) -> String {
        let OutputValue::Map(entries) = &self.value else { return self.to_flow() + "\n" };
        let (mut text, mut was_long) = (String::new(), false);
        for (key, value) in entries {
            let mut section = String::new();
            value.write(&format!("{}:", render_string(key)), 0, &mut section);
            let is_long = section.lines().count() > 1;
            text += if !text.is_empty() && (is_long || was_long) { "\n" } else { "" };
            (text, was_long) = (text + &section, is_long);
        }
        text += if self.comments.is_empty() { "" } else { "\n" };
        self.write_comments(0, &mut text);
        text
    }

    /// Renders the value on one line, without its comments.
    pub fn to_flow(&self) -> String {
        let joined = |parts: Vec<String>| parts.join(", ");
        match &self.value {
            OutputValue::Text(text) => render_string(text),
            OutputValue::Literal(word) => word.clone(),
            OutputValue::List(items) => {
                format!("[{}]", joined(items.iter().map(Self::to_flow).collect()))
            }
            OutputValue::Map(entries) => format!(
                "{{{}}}",
                joined(
                    entries
                        .iter()
                        .map(|(key, value)| format!("{}: {}", render_string(key), value.to_flow()))
                        .collect()
                )
            ),
        }
    }

    fn children(&self) -> Vec<(String, &Self)> {
        match &self.value {
            OutputValue::List(items) => items.iter().map(|item| ("-".to_owned(), item)).collect(),
            OutputValue::Map(entries) => entries
                .iter()
                .map(|(key, value)| (format!("{}:", render_string(key)), value))
                .collect(),
            OutputValue::Text(_) | OutputValue::Literal(_) => Vec::new(),
        }
    }

    /// The value's lines, if it is a string that can be written as a block scalar.
    fn block_lines(&self) -> Option<Vec<&str>> {
        let OutputValue::Text(text) = &self.value else { return None };
        let lines: Vec<&str> = text.split('\n').collect();
        let is_plain = |line: &&str| {
            !line.is_empty()
                && line.trim() == *line
                && printable(line) == *line
                && !line.contains(is_noncharacter)
        };
        (lines.len() > 1 && lines.iter().all(is_plain)).then_some(lines)
    }

    fn needs_block_style(&self) -> bool {
        self.block_lines().is_some()
            || self
                .children()
                .iter()
                .any(|(_, part)| !part.comments.is_empty() || part.needs_block_style())
    }

    /// Appends the value to `text` after `prefix`, which is a key with its colon, or a dash.
    fn write(&self, prefix: &str, indent: usize, text: &mut String) {
        self.write_comments(indent, text);
        let (margin, parts, flow) = (" ".repeat(indent), self.children(), self.to_flow());
        let is_section = indent == 0 && parts.iter().any(|(_, part)| !part.children().is_empty());
        let fits = indent + prefix.chars().count() + flow.chars().count() < MAX_LINE_WIDTH;
        if let Some(lines) = self.block_lines() {
            *text += &format!("{margin}{prefix} |-\n");
            for line in lines {
                *text += &format!("{margin}  {line}\n");
            }
        } else if parts.is_empty() || (fits && !is_section && !self.needs_block_style()) {
            *text += &format!("{margin}{prefix} {flow}\n");
        } else {
            let mut inner = String::new();
            for (prefix, part) in &parts {
                part.write(prefix, indent + 2, &mut inner);
            }
            match inner.trim_start() {
                first if prefix == "-" && !first.starts_with('#') => {
                    *text += &format!("{margin}- {first}")
                }
                _ => *text += &format!("{margin}{prefix}\n{inner}"),
            }
        }
    }

    fn write_comments(&self, indent: usize, text: &mut String) {
        for comment in &self.comments {
            let comment = printable(comment).replace(is_noncharacter, "?");
            *text += format!("{:indent$}# {comment}", "").trim_end();
            text.push('\n');
        }
    }
}

fn find_comment(line: &str) -> Option<String> {
    let (mut quote, mut last) = (None, ' ');
    for (offset, character) in line.char_indices() {
        match (quote, character) {
            (None, '#') if last.is_whitespace() => {
                let comment = line.get(offset + 1..)?;
                return Some(comment.strip_prefix(' ').unwrap_or(comment).replace('\t', " "));
            }
            (None, '"' | '\'') if !last.is_alphanumeric() => quote = Some(character),
            (Some(open), _) if open == character && (last != '\\' || open == '\'') => quote = None,
            _ => {}
        }
        last = character;
    }
    None
}

/// Whether this is a Unicode noncharacter that YAML allows only when escaped.
fn is_noncharacter(character: char) -> bool {
    matches!(character, '\u{fffe}' | '\u{ffff}')
}

/// Renders a string, with quotes if it needs them.
fn render_string(text: &str) -> String {
    const RESERVED_WORDS: &[&str] =
        &["true", "false", "null", "yes", "no", "on", "off", "nan", "inf", "infinity"];
    let unit = text.trim_start_matches(|character: char| character.is_ascii_digit());
    let is_duration = unit.len() < text.len() && ["ms", "s", "m", "h", "d"].contains(&unit);
    let is_plain = text.starts_with(char::is_alphabetic)
        && !text.ends_with(' ')
        && text.chars().all(|character| character.is_alphanumeric() || "_-./ ".contains(character))
        && !RESERVED_WORDS.contains(&text.to_lowercase().as_str());
    if is_plain || is_duration {
        text.to_owned()
    } else if text.contains(['"', '\\'])
        && printable(text) == text
        && !text.contains(is_noncharacter)
    {
        format!("'{}'", text.replace('\'', "''"))
    } else {
        // YAML has no surrogate pairs.
        let escape =
            |character: char| match printable_json(&Value::from(character.to_string()).to_string())
                .trim_matches('"')
            {
                _ if character == '"' => "\\\"".to_owned(),
                long if long.len() > 6 || is_noncharacter(character) => {
                    format!("\\U{:08x}", u32::from(character))
                }
                short => short.to_owned(),
            };
        format!("\"{}\"", text.chars().map(escape).collect::<String>())
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::{Config as Runs, RngSeed};
    use serde_json::{Value, json};

    use super::OutputNode;
    use crate::yaml::{Node, Source};

    fn text() -> impl Strategy<Value = String> {
        prop_oneof![
            ".{0,12}",
            r#"[a-z0-9 :#'"\\\n\t{}\[\],&*!|>%@`~库\u{feff}\u{ffff}\u{85}\u{e0041}-]{0,60}"#,
            "(null|no|1e3|0x1f|1d|a: b|- a|a\nb # c|a\n# b\n- c)"
        ]
    }

    fn value() -> impl Strategy<Value = Value> {
        let leaf = prop_oneof![
            text().prop_map(Value::from),
            any::<i32>().prop_map(Value::from),
            Just(json!(null)),
            Just(json!(2.5))
        ];
        leaf.prop_recursive(3, 30, 5, |inner| {
            prop_oneof![
                prop::collection::vec(inner.clone(), 0..5).prop_map(Value::from),
                prop::collection::btree_map(text(), inner, 0..5)
                    .prop_map(|members| members.into_iter().collect()),
            ]
        })
    }

    proptest! {
        #![proptest_config(Runs { cases: 400, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Runs::default() })]

        #[test]
        fn what_is_written_reads_back_the_same(value in value(), comment in text()) {
            let whole = json!({"key": value});
            let mut output = OutputNode::verbatim(&whole);
            output.entry("key").comment(comment);
            let read = Node::parse(&Source::new("f", &output.to_document())).unwrap();
            prop_assert_eq!(read.to_json(), whole.clone());
            prop_assert_eq!(Node::parse(&Source::new("f", &OutputNode::from_parsed(&read).to_document())).unwrap().to_json(), whole);
        }
    }

    #[test]
    fn a_copy_keeps_comments_and_the_spelling_of_numbers() {
        let text = "# Top\nversion: 3.10\nlist:\n  # First\n  - {a: 'x # y'} # Beside\n  - b: 1\n    # Inner\n    c: 2\n# End\n";
        let copy =
            OutputNode::from_parsed(&Node::parse(&Source::new("f", text)).unwrap()).to_document();
        assert_eq!(
            copy,
            "# Top\nversion: 3.10\n\nlist:\n  # First\n  # Beside\n  - {a: \"x # y\"}\n  - b: 1\n    # Inner\n    c: 2\n\n# End\n"
        );
    }
}
