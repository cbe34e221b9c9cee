//! Parses YAML text into a tree in which every value has its location.

use std::fmt;
use std::sync::Arc;

use serde::de::{self, Deserialize, Deserializer, MapAccess, SeqAccess, Visitor};
use serde_json::{Number, Value};
use serde_saphyr::{
    Budget, Location, NonFiniteFloatPolicy, Options, Spanned, UserMessageFormatter,
};

use super::{Content, Diagnostic, Key, Node, Source, SourceLocation};

pub(super) fn parse(
    source: &Arc<Source>,
    non_finite: NonFiniteFloatPolicy,
) -> Result<Node, Diagnostic> {
    // The default budget is meant for untrusted input, and a large policy would exceed it.
    let mut budget = Budget::default();
    budget.max_events = 20_000_000;
    budget.max_nodes = 10_000_000;
    budget.enforce_alias_anchor_ratio = false;
    let mut options = Options::default();
    options.budget = Some(budget);
    options.with_snippet = false;
    options.non_finite_float_policy = non_finite;
    // `enum: [yes, no]` and a postcode such as 01234 are text.
    options.strict_booleans = true;
    options.leading_zero_numbers_as_strings = true;
    match serde_saphyr::from_str_with_options::<Spanned<Raw>>(source.text(), options) {
        Ok(raw) => Ok(to_node(raw, source)),
        Err(error) => Err(syntax_error(&error, source)),
    }
}

/// Describes a syntax error. It omits the excerpt if the file has a multi-line block of
/// credentials, because those lines have no key by which to mask them.
fn syntax_error(error: &serde_saphyr::Error, source: &Arc<Source>) -> Diagnostic {
    let opens_secrets = |line: &str| {
        let line =
            line.split('#').next().unwrap_or("").trim_end_matches([' ', '[', '{', '|', '>', '-']);
        ["token:", "headers:", "env:"].iter().any(|key| line.replace('"', "").ends_with(key))
    };
    let diagnostic = diagnose(error, source);
    if source.text().lines().any(opens_secrets) { diagnostic.without_excerpt() } else { diagnostic }
}

/// Describes a syntax error, with a guess at the likely fix.
fn diagnose(error: &serde_saphyr::Error, source: &Arc<Source>) -> Diagnostic {
    let rendered = error.without_snippet().render_with_formatter(&UserMessageFormatter);
    let cause = rendered.split(" at line ").next().unwrap_or(&rendered);
    let Some(location) = error.location() else {
        return Diagnostic::new(format!("{} is not valid YAML: {cause}", source.name()));
    };
    let source_location = to_source_location(&location, source);
    let mut lines = source.text_from_line(source_location.line).lines();
    let line = lines.next().unwrap_or("");
    // The parser blames the line before one that is indented with a tab.
    let is_badly_indented =
        |line: &str| line.chars().take_while(|c| c.is_whitespace()).any(|c| c != ' ');
    if let Some(below) = [line].into_iter().chain(lines.next()).position(is_badly_indented) {
        let source_location = SourceLocation {
            line: source_location.line + below,
            column: 1,
            width: 1,
            ..source_location
        };
        let help = "indent with ordinary spaces, not tabs or no-break spaces";
        return source_location.diagnostic(format!("not valid YAML: {cause}")).help(help);
    }
    let help = if cause.contains("duplicate") {
        "a key may appear once in a mapping: merge or rename one of the two"
    } else if source.text().lines().any(|line| line.starts_with("```")) {
        "remove the ``` lines, which belong to Markdown"
    } else if source
        .text()
        .lines()
        .take(source_location.line + 1)
        .any(|line| line.contains(":\u{a0}"))
    {
        "a no-break space follows a colon here or above: replace it with an ordinary space"
    } else if line.contains(" ${") {
        "put quotes around a value that holds ${NAME}"
    } else if line.contains(" *") || line.contains("[*") {
        "put quotes around a value that starts with *"
    } else if line.contains('\\') {
        "use single quotes around a pattern or path that holds a backslash"
    } else {
        "check the indentation, quotes and brackets on this line and the one before"
    };
    source_location.diagnostic(format!("not valid YAML: {cause}")).help(help)
}

fn to_source_location(location: &Location, source: &Arc<Source>) -> SourceLocation {
    let count = |number: u64| usize::try_from(number).unwrap_or(0).max(1);
    SourceLocation {
        source: Arc::clone(source),
        line: count(location.line()),
        column: count(location.column()),
        width: count(location.span().len()),
    }
}

fn to_node(raw: Spanned<Raw>, source: &Arc<Source>) -> Node {
    let content = match raw.value {
        Raw::Scalar(value) => Content::Scalar(value),
        Raw::List(items) => Content::List(items.into_iter().map(|n| to_node(n, source)).collect()),
        Raw::Map(entries) => Content::Map(
            entries
                .into_iter()
                .map(|(key, value)| {
                    let source_location = to_source_location(&key.defined, source);
                    (Key { name: key.value, location: source_location }, to_node(value, source))
                })
                .collect(),
        ),
    };
    Node { location: to_source_location(&raw.defined, source), content }
}

/// The tree as serde returns it, before locations are attached to the source.
enum Raw {
    Scalar(Value),
    List(Vec<Spanned<Raw>>),
    Map(Vec<(Spanned<String>, Spanned<Raw>)>),
}

impl<'de> Deserialize<'de> for Raw {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(RawVisitor)
    }
}

struct RawVisitor;

impl<'de> Visitor<'de> for RawVisitor {
    type Value = Raw;

    fn expecting(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str("text, a number, a list or a mapping")
    }

    fn visit_unit<E>(self) -> Result<Raw, E> {
        Ok(Raw::Scalar(Value::Null))
    }

    fn visit_none<E>(self) -> Result<Raw, E> {
        Ok(Raw::Scalar(Value::Null))
    }

    fn visit_bool<E>(self, value: bool) -> Result<Raw, E> {
        Ok(Raw::Scalar(value.into()))
    }

    fn visit_i64<E>(self, value: i64) -> Result<Raw, E> {
        Ok(Raw::Scalar(value.into()))
    }

    fn visit_u64<E>(self, value: u64) -> Result<Raw, E> {
        Ok(Raw::Scalar(value.into()))
    }

    fn visit_i128<E: de::Error>(self, value: i128) -> Result<Raw, E> {
        self.visit_f64(value as f64)
    }

    fn visit_u128<E: de::Error>(self, value: u128) -> Result<Raw, E> {
        self.visit_f64(value as f64)
    }

    fn visit_f64<E: de::Error>(self, value: f64) -> Result<Raw, E> {
        let number: Number = crate::json::normalize_number(value)
            .ok_or_else(|| E::custom("a number must be finite"))?;
        Ok(Raw::Scalar(number.into()))
    }

    fn visit_str<E>(self, value: &str) -> Result<Raw, E> {
        Ok(Raw::Scalar(value.into()))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut access: A) -> Result<Raw, A::Error> {
        std::iter::from_fn(|| access.next_element().transpose())
            .collect::<Result<_, _>>()
            .map(Raw::List)
    }

    fn visit_map<A: MapAccess<'de>>(self, mut access: A) -> Result<Raw, A::Error> {
        std::iter::from_fn(|| access.next_entry().transpose())
            .collect::<Result<_, _>>()
            .map(Raw::Map)
    }
}
