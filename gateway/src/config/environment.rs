//! `${NAME}` in the file's values.

use crate::yaml::{Node, Place, Problem};

pub(super) fn of_process(name: &str) -> Option<String> {
    std::env::var(name).ok()
}

/// Replaces references after parsing, so that a variable's value cannot add keys to the file.
pub(super) fn expand(
    root: &mut Node,
    variable: &dyn Fn(&str) -> Option<String>,
) -> Result<(), Problem> {
    let mut unset: Vec<(String, Place)> = Vec::new();
    let mut malformed = None;
    root.edit_text(&mut |text, place| {
        let expanded = substitute(text, |name| {
            variable(name).unwrap_or_else(|| {
                if unset.iter().all(|(known, _)| known != name) {
                    unset.push((name.to_owned(), place.clone()));
                }
                String::new()
            })
        });
        match expanded {
            Some(expanded) => *text = expanded,
            None => drop(malformed.get_or_insert_with(|| place.clone())),
        }
    });
    if let Some(place) = malformed {
        return Err(place.problem("`${` does not start a reference to a variable").help(
            "write `${NAME}`, with letters, digits and `_` only; `$${` stands for a literal `${`",
        ));
    }
    let names: Vec<&str> = unset.iter().map(|(name, _)| name.as_str()).collect();
    match unset.first() {
        None => Ok(()),
        Some((first, place)) => Err(place
            .problem(format!("the environment variable `{first}` is not set"))
            .help(format!("export {} before running reachgate", names.join(", ")))),
    }
}

fn substitute(text: &str, mut value_of: impl FnMut(&str) -> String) -> Option<String> {
    let mut expanded = String::new();
    let mut rest = text;
    while let Some((before, after)) = rest.split_once("${") {
        if let Some(before) = before.strip_suffix('$') {
            expanded.extend([before, "${"]);
            rest = after;
            continue;
        }
        let (name, after) = after.split_once('}')?;
        if name.is_empty() || !name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_') {
            return None;
        }
        expanded.extend([before, &value_of(name)]);
        rest = after;
    }
    Some(expanded + rest)
}
