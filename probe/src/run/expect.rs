//! Checks a reply against a probe's expectations: its structure, and its values only where the
//! probe gives them.

use std::sync::LazyLock;

use reachgate_core::text::{fold_key, join_truncated};
use regex::Regex;
use serde_json::Value;

use super::fetch::Fetched;
use crate::failure::{Failure, excerpt};
use crate::file::expect::{Expectations, FieldExpectation};
use crate::path::{Segment, find_member_paths, join_path};

impl Expectations {
    pub(super) fn check(
        &self,
        fetched: &Fetched,
        warnings: &mut Vec<String>,
    ) -> Result<(), Failure> {
        let (exchange, mut mismatches) = (&fetched.exchange, Vec::new());
        if self.stream == Some(true) && exchange.stream.is_none() {
            mismatches.push(format!(
                "the reply is not a stream: its type is `{}`",
                excerpt(exchange.header("content-type").unwrap_or(""))
            ));
        }
        let (text, body) = (fetched.text(), exchange.text());
        let missing = self
            .contains
            .iter()
            .filter(|expected| !text.contains(*expected) && !body.contains(*expected));
        mismatches.extend(missing.map(|expected| {
            format!(
                "the reply does not contain `{expected}`: {}",
                excerpt(if text.is_empty() { &body } else { &text })
            )
        }));
        if fetched.content.is_string()
            && self
                .structure
                .iter()
                .map(|field| &field.path)
                .chain(&self.excludes)
                .any(|path| !path.segments.is_empty())
        {
            mismatches
                .push(format!("the reply is not JSON, so it has no structure: {}", excerpt(&text)));
        } else {
            mismatches.extend(
                self.structure
                    .iter()
                    .filter_map(|field| field.check(&fetched.content, warnings).err()),
            );
            let present = self.excludes.iter().filter_map(|path| {
                path.select(&fetched.content).into_iter().find(|(_, value)| !value.is_null())
            });
            mismatches.extend(present.map(|(location, value)| {
                format!(
                    "the reply has `{location}`, which it should not: {}",
                    excerpt(&value.to_string())
                )
            }));
        }
        if mismatches.is_empty() { Ok(()) } else { Err(Failure::unexpected(mismatches.join("; "))) }
    }
}

impl FieldExpectation {
    fn check(&self, root: &Value, warnings: &mut Vec<String>) -> Result<(), String> {
        let mut found = vec![(String::new(), root)];
        for segment in &self.path.segments {
            let mut next = Vec::new();
            for (location, value) in
                found.iter().filter(|(_, value)| !(self.is_optional && value.is_null()))
            {
                let children = segment.select(location, value);
                match (segment, value) {
                    _ if !children.is_empty() => next.extend(children),
                    (Segment::Each, Value::Array(_)) if self.equals.is_none() => {
                        warnings.push(format!(
                            "{} is empty, so `{}` was not checked there",
                            describe_location(location),
                            self.path.text
                        ))
                    }
                    (Segment::Member(_), Value::Object(_))
                    | (Segment::Item(_), Value::Array(_))
                        if self.is_optional => {}
                    _ => return Err(self.describe_missing(segment, location, value, root)),
                }
            }
            warnings.dedup();
            warnings.truncate(20);
            found = next;
        }
        for (location, value) in
            found.iter().filter(|(_, value)| !(self.is_optional && value.is_null()))
        {
            let (location, shown, count) = (
                describe_location(location),
                excerpt(&value.to_string()),
                value.as_array().map_or(0, Vec::len),
            );
            let is_equal = |expected: &Value| {
                expected == *value
                    || expected.as_f64().is_some_and(|expected| Some(expected) == value.as_f64())
            };
            if !self.types.is_empty() && !self.types.iter().any(|kind| is_of_type(value, kind)) {
                return Err(format!(
                    "{location} should be of the type {}, and is {}: {shown}",
                    self.types.join(" or "),
                    describe_type(value)
                ));
            } else if let Some(expected) =
                self.equals.as_ref().filter(|expected| !is_equal(expected))
            {
                return Err(format!("{location} should be {expected}, and is {shown}"));
            } else if count < self.min_items {
                return Err(format!(
                    "{location} should have at least {} items, and has {count}",
                    self.min_items
                ));
            }
        }
        Ok(())
    }

    /// Says that the field is missing, with a hint about where it may have moved.
    fn describe_missing(
        &self,
        segment: &Segment,
        location: &str,
        parent: &Value,
        root: &Value,
    ) -> String {
        let hint = match (segment, parent) {
            (Segment::Member(name), Value::Object(members)) => {
                let names: Vec<&str> = members.keys().map(String::as_str).collect();
                let elsewhere = || {
                    find_member_paths(name, String::new(), root).into_iter().find(|found| {
                        strip_indexes(found) != strip_indexes(&join_path(location, name))
                    })
                };
                match find_similar_name(name, names.iter().copied()) {
                    Some(near) => format!("found `{near}` in {}", describe_location(location)),
                    None => elsewhere().map_or_else(
                        || {
                            format!(
                                "{} has {}",
                                describe_location(location),
                                if names.is_empty() {
                                    "nothing".to_owned()
                                } else {
                                    join_truncated(&names, 10)
                                }
                            )
                        },
                        |found| format!("found `{found}`"),
                    ),
                }
            }
            (_, Value::Array(items)) if !matches!(segment, Segment::Member(_)) => {
                format!("{} has {} items", describe_location(location), items.len())
            }
            _ => format!("{} is {}", describe_location(location), describe_type(parent)),
        };
        format!("`{}` is missing: {hint}", self.path.text)
    }
}

fn describe_location(location: &str) -> String {
    if location.is_empty() { "the reply".to_owned() } else { format!("`{location}`") }
}

fn strip_indexes(location: &str) -> String {
    location.replace(|character: char| character.is_ascii_digit(), "")
}

/// Returns the name that `expected` has most likely been renamed to.
pub(super) fn find_similar_name<'a>(
    expected: &str,
    names: impl Iterator<Item = &'a str>,
) -> Option<&'a str> {
    let normalize = |name: &str| fold_key(name).replace('-', "");
    let similarity = |name: &str| match (normalize(expected), normalize(name)) {
        (one, other)
            if one.len().min(other.len()) >= 3
                && (one.contains(&other) || other.contains(&one)) =>
        {
            strsim::jaro_winkler(&one, &other).max(0.81)
        }
        (one, other) => strsim::jaro_winkler(&one, &other),
    };
    let scored = names.filter(|name| name.len() <= 100).map(|name| (similarity(name), name));
    scored
        .filter(|(similarity, _)| *similarity > 0.8)
        .max_by(|one, other| one.0.total_cmp(&other.0))
        .map(|(_, name)| name)
}

fn describe_type(value: &Value) -> &'static str {
    match value {
        Value::Null => "null",
        Value::Bool(_) => "a boolean",
        Value::Number(_) => "a number",
        Value::String(_) => "a string",
        Value::Array(_) => "a list",
        Value::Object(_) => "an object",
    }
}

fn is_of_type(value: &Value, kind: &str) -> bool {
    static DATETIME: LazyLock<Option<Regex>> = LazyLock::new(|| {
        Regex::new(r"^(\d{4}-\d\d-\d\d)(?:[Tt ](\d\d:\d\d)(:\d\d)?(?:[.,]\d+)?(?:[Zz]|[+-]\d\d(?::?\d\d)?)?)?$").ok()
    });
    // Returns `None` for an invalid date, and otherwise whether it has a time of day.
    let has_time = || {
        let parts = DATETIME.as_ref()?.captures(value.as_str()?)?;
        let part = |number, otherwise| parts.get(number).map_or(otherwise, |part| part.as_str());
        let date = part(1, "");
        // The parser rejects years before 1970, so shift the year: the calendar repeats every 400
        // years.
        let year = date.get(..4)?.parse::<u32>().ok()? % 400 + 2000;
        humantime::parse_rfc3339(&format!(
            "{year}{}T{}{}Z",
            date.get(4..)?,
            part(2, "00:00"),
            part(3, ":00")
        ))
        .ok()
        .map(|_| parts.get(2).is_some())
    };
    match kind {
        "string" => value.is_string(),
        "number" => value.is_number(),
        "integer" => value.as_f64().is_some_and(|number| number.fract() == 0.0),
        "boolean" => value.is_boolean(),
        "array" => value.is_array(),
        "object" => value.is_object(),
        "null" => value.is_null(),
        "datetime" => has_time() == Some(true),
        "date" => has_time() == Some(false),
        _ => true,
    }
}

#[cfg(test)]
mod tests {
    use super::{find_similar_name, is_of_type};

    #[test]
    fn a_datetime_is_a_real_moment() {
        let fits = |text: &str| is_of_type(&text.into(), "datetime");
        assert_eq!(
            ["2026-12-25T10:00:00Z", "1960-02-29 23:59", "2026-01-01T00:00:00.123+08:00"].map(fits),
            [true; 3]
        );
        assert_eq!(
            [
                "2026-12-25",
                "2026-02-30T10:00:00Z",
                "2026-12-25T25:00",
                "25/12/2026 10:00",
                "1767225600"
            ]
            .map(fits),
            [false; 5]
        );
    }

    #[test]
    fn a_near_miss_is_like_what_was_wanted() {
        let near = |expected| {
            find_similar_name(
                expected,
                ["id", "expireAt", "customer_id", "total_amount"].into_iter(),
            )
        };
        assert_eq!(
            ["expires_at", "customerId", "amount", "status"].map(near),
            [Some("expireAt"), Some("customer_id"), Some("total_amount"), None]
        );
    }
}
