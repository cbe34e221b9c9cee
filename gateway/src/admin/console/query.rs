//! Parses a route's query string. Unknown parameters are errors, so that a typo does not look like
//! a filter.

use reachgate_core::id::Time;
use reachgate_core::protocol::url;
use reachgate_core::text::{quoted, suggest_name};

use crate::engine::ActionError;

const MAX_VALUE_BYTES: usize = 1024;

pub(super) struct Query(Vec<(String, String)>);

impl Query {
    pub(super) fn parse(query: &str, known: &[&str]) -> Result<Self, ActionError> {
        let mut fields =
            url::parse_fields(query.as_bytes()).map_err(|refusal| bad_request(refusal.cause))?;
        for (name, value) in &fields {
            if !known.contains(&name.as_str()) {
                let help = suggest_name(name, known);
                return Err(bad_request(format!("there is no parameter {}: {help}", quoted(name))));
            }
            if value.len() > MAX_VALUE_BYTES {
                return Err(bad_request(format!("`{name}` is over {MAX_VALUE_BYTES} bytes")));
            }
        }
        fields.retain(|(_, value)| !value.is_empty());
        Ok(Self(fields))
    }

    pub(super) fn all(&self, name: &str) -> impl Iterator<Item = &str> {
        self.0.iter().filter(move |(given, _)| given == name).map(|(_, value)| value.as_str())
    }

    pub(super) fn text(&self, name: &str) -> Result<Option<String>, ActionError> {
        let mut values = self.all(name);
        match (values.next(), values.next()) {
            (value, None) => Ok(value.map(str::to_owned)),
            _ => Err(bad_request(format!("`{name}` is given twice"))),
        }
    }

    /// Parses an optional parameter. In the error message, `expected` follows "it must be".
    pub(super) fn read<T>(
        &self,
        name: &str,
        expected: &str,
        parse: impl Fn(&str) -> Option<T>,
    ) -> Result<Option<T>, ActionError> {
        let read = |value: String| {
            parse(&value).ok_or_else(|| {
                bad_request(format!("`{name}` is {}: it must be {expected}", quoted(&value)))
            })
        };
        self.text(name)?.map(read).transpose()
    }

    /// Parses a comma-separated list of values from `choices`.
    pub(super) fn choices<T: Copy>(
        &self,
        name: &str,
        choices: &[T],
        as_str: fn(T) -> &'static str,
    ) -> Result<Vec<T>, ActionError> {
        let names: Vec<_> = choices.iter().map(|choice| as_str(*choice)).collect();
        let choose = |given: &str| choices.iter().copied().find(|choice| as_str(*choice) == given);
        let chosen = self.read(name, &format!("among {}", names.join(", ")), |list| {
            list.split(',').map(choose).collect()
        });
        Ok(chosen?.unwrap_or_default())
    }

    /// Parses a time into the log's format, in which sorting the text sorts by time.
    pub(super) fn time(&self, name: &str) -> Result<Option<String>, ActionError> {
        let expected = "how long ago, such as `90m`, or a time in UTC, such as `2026-12-25T09:30`";
        self.read(name, expected, |text| parse_time(text.trim(), Time::now()).map(Time::rfc3339))
    }
}

pub(super) fn bad_request(cause: String) -> ActionError {
    ActionError::BadRequest(cause)
}

fn parse_time(text: &str, now: Time) -> Option<Time> {
    if let Ok(ago) = humantime::parse_duration(text) {
        return Some(Time(now.0.saturating_sub((Time(0) + ago).0)));
    }
    let completions = ["", ":00", "T00:00:00"].iter();
    let mut times = completions.map(|rest| format!("{}{rest}", text.trim_end_matches('Z')));
    // The parser would read an offset as part of a fraction.
    let is_plain = |time: &String| time.bytes().skip(19).all(|b| b == b'.' || b.is_ascii_digit());
    let time =
        times.find_map(|t| humantime::parse_rfc3339_weak(&t).ok().filter(|_| is_plain(&t)))?;
    Some(Time(0) + time.duration_since(std::time::UNIX_EPOCH).ok()?)
}

#[cfg(test)]
mod tests {
    use super::{Time, parse_time};

    #[test]
    fn a_time_is_in_utc_or_some_time_ago() {
        let read = |text| parse_time(text, Time(86_400_000 + 7_200_000)).map(Time::rfc3339);
        for text in ["2h", "1970-01-02", "1970-01-02 00:00", "1970-01-02T00:00:00.000Z"] {
            assert_eq!(read(text).as_deref(), Some("1970-01-02T00:00:00.000Z"), "{text}");
        }
        assert_eq!(read("9999years").as_deref(), Some("1970-01-01T00:00:00.000Z"));
        for text in ["5", "12/25/2026", "2026-12-25T01:00:00.0+01:00", "1969-01-01", "é"] {
            assert_eq!(read(text), None, "{text}");
        }
    }
}
