//! Expands `${NAME}` references in the file's values.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use crate::yaml::{Node, Place, Problem, Source};

/// The process's environment variables, with those of `reachgate.env` as a fallback.
#[derive(Default)]
pub(crate) struct Variables {
    pub(super) file: Option<PathBuf>,
    of_file: HashMap<String, String>,
}

impl Variables {
    pub(crate) const FILE: &str = "reachgate.env";

    /// Loads the `reachgate.env` next to `config`. A missing or unreadable file is not an error, so
    /// that commands which need no secret still work.
    pub(crate) fn beside(config: &Path) -> Result<Self, Problem> {
        let file = super::folder_of(config).join(Self::FILE);
        if std::fs::File::open(&file).is_err() {
            return Ok(Self::default());
        }
        let mut of_file = HashMap::new();
        for (number, line) in Source::read(&file)?.text().lines().map(str::trim).enumerate() {
            let problem =
                |what: &str| Problem::new(format!("{}:{} {what}", file.display(), number + 1));
            if line.is_empty() || line.starts_with('#') {
                continue;
            }
            let (name, value) =
                assignment(line).ok_or_else(|| problem("is not of the form NAME=value"))?;
            if of_file.insert(name.to_owned(), value.to_owned()).is_some() {
                return Err(problem(&format!("sets `{name}` a second time")));
            }
        }
        Ok(Self { file: Some(file), of_file })
    }

    pub(crate) fn get(&self, name: &str) -> Option<String> {
        std::env::var(name).ok().or_else(|| self.of_file.get(name).cloned())
    }

    pub(crate) fn file_has(&self, name: &str) -> bool {
        self.of_file.contains_key(name)
    }

    pub(crate) fn is_name(name: &str) -> bool {
        !name.is_empty() && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
    }

    /// Whether `text` refers to a variable that is not set.
    pub(super) fn lack_one_of(&self, text: &str) -> bool {
        let mut lacks = false;
        substitute(text, |name| {
            self.get(name).unwrap_or_else(|| {
                lacks = true;
                String::new()
            })
        });
        lacks
    }
}

/// Parses `NAME=value`. It accepts `export`, quotes and a trailing comment as a shell does, but
/// expands nothing inside the value.
fn assignment(line: &str) -> Option<(&str, &str)> {
    let (name, value) = line.strip_prefix("export ").unwrap_or(line).split_once('=')?;
    let value = match value.trim_start().chars().next() {
        Some(quote @ ('"' | '\'')) => {
            let (value, rest) = value.trim_start().strip_prefix(quote)?.split_once(quote)?;
            (rest.is_empty() || rest.trim_start().starts_with('#')).then_some(value)?
        }
        _ => value
            .replace('\t', " ")
            .find(" #")
            .and_then(|end| value.get(..end))
            .unwrap_or(value)
            .trim(),
    };
    Variables::is_name(name.trim()).then_some((name.trim(), value))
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
            .help(format!(
                "export {} before running reachgate, or set them in {} beside this file",
                names.join(", "),
                Variables::FILE
            ))),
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
        if !Variables::is_name(name) {
            return None;
        }
        expanded.extend([before, &value_of(name)]);
        rest = after;
    }
    Some(expanded + rest)
}
