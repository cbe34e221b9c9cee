//! Expands `${NAME}` references in the file's values.

use std::collections::{BTreeMap, HashMap};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use crate::yaml::{Diagnostic, Node, Source, SourceLocation};

/// The process's environment variables, with those of `reachgate.env` as a fallback.
#[derive(Clone)]
pub struct Variables {
    /// The `reachgate.env` that was read, if there was one.
    pub file: Option<PathBuf>,
    file_values: HashMap<String, String>,
    environment: Arc<Lookup>,
}

/// A function that gives the value of an environment variable.
type Lookup = dyn Fn(&str) -> Option<String> + Send + Sync;

impl Default for Variables {
    fn default() -> Self {
        Self::from_fn(|name| std::env::var(name).ok())
    }
}

impl Variables {
    pub const FILE: &str = "reachgate.env";

    /// Variables that come from `lookup`, and neither from the process nor from a file.
    pub fn from_fn(lookup: impl Fn(&str) -> Option<String> + Send + Sync + 'static) -> Self {
        Self { file: None, file_values: HashMap::new(), environment: Arc::new(lookup) }
    }

    /// Loads the `reachgate.env` next to `config`. A missing or unreadable file is not an error, so
    /// that commands which need no secret still work.
    pub fn load_for_config(config: &Path) -> Result<Self, Diagnostic> {
        let file = super::parent_dir(config).join(Self::FILE);
        if std::fs::File::open(&file).is_err() {
            return Ok(Self::default());
        }
        Ok(Self {
            file_values: Self::read_file(&file)?.into_iter().collect(),
            file: Some(file),
            ..Self::default()
        })
    }

    /// Reads a file with a `NAME=value` on each line.
    pub fn read_file(file: &Path) -> Result<BTreeMap<String, String>, Diagnostic> {
        let mut file_values = BTreeMap::new();
        let source = Source::read(file)?;
        let mut lines = source.text().lines().enumerate();
        while let Some((number, line)) = lines.next() {
            let mut line = line.trim_start().to_owned();
            let diagnostic =
                |what: &str| Diagnostic::new(format!("{}:{} {what}", file.display(), number + 1));
            if line.is_empty() || line.starts_with('#') {
                continue;
            }
            // A quoted value may go on over several lines, as a PEM key does.
            while has_open_quote(&line)
                && let Some((_, next)) = lines.next()
            {
                line = format!("{line}\n{next}");
            }
            let (name, value) = parse_assignment(line.trim_end())
                .ok_or_else(|| diagnostic("is not of the form NAME=value"))?;
            if file_values.insert(name.to_owned(), value.to_owned()).is_some() {
                return Err(diagnostic(&format!("sets `{name}` a second time")));
            }
        }
        Ok(file_values)
    }

    /// The line that sets a variable in such a file. It is `None` if no line can hold the value.
    pub fn format_line(name: &str, value: &str) -> Option<String> {
        let lines = ["\"", "'", ""].map(|quote| format!("{name}={quote}{value}{quote}"));
        lines.into_iter().find(|line| {
            !line.contains(['\r', '\0'])
                && (!value.contains('\n') || !line.ends_with(value))
                && parse_assignment(line.trim()) == Some((name, value))
        })
    }

    pub fn get(&self, name: &str) -> Option<String> {
        (self.environment)(name).or_else(|| self.file_values.get(name).cloned())
    }

    /// Replaces the references in `node`. Returns the variables that were used, with their values.
    pub fn expand(&self, node: &mut Node) -> Result<BTreeMap<String, String>, Diagnostic> {
        let mut used = BTreeMap::new();
        expand(node, &mut |name| {
            let value = self.get(name)?;
            used.insert(name.to_owned(), value.clone());
            Some(value)
        })?;
        Ok(used)
    }

    /// `text` with its references replaced, and without those to variables that are not set.
    pub(crate) fn expand_known(&self, text: &str) -> String {
        substitute(text, |name| self.get(name).unwrap_or_default()).unwrap_or_default()
    }

    pub fn is_set_in_file(&self, name: &str) -> bool {
        self.file_values.contains_key(name)
    }

    pub fn is_valid_name(name: &str) -> bool {
        !name.is_empty() && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
    }

    /// Whether `text` refers to a variable that is not set.
    pub fn has_unset_reference(&self, text: &str) -> bool {
        let mut has_unset = false;
        substitute(text, |name| {
            self.get(name).unwrap_or_else(|| {
                has_unset = true;
                String::new()
            })
        });
        has_unset
    }
}

fn has_open_quote(line: &str) -> bool {
    let value = line.split_once('=').map_or("", |(_, value)| value.trim_start());
    ['"', '\'']
        .into_iter()
        .any(|quote| value.strip_prefix(quote).is_some_and(|rest| !rest.contains(quote)))
}

/// Parses `NAME=value`. It accepts `export`, quotes and a trailing comment as a shell does, but
/// expands nothing inside the value.
fn parse_assignment(line: &str) -> Option<(&str, &str)> {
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
    Variables::is_valid_name(name.trim()).then_some((name.trim(), value))
}

/// Replaces references after parsing, so that a variable's value cannot add keys to the file.
fn expand(
    root: &mut Node,
    variable: &mut dyn FnMut(&str) -> Option<String>,
) -> Result<(), Diagnostic> {
    let mut unset: Vec<(String, SourceLocation)> = Vec::new();
    let mut malformed = None;
    root.edit_text(&mut |text, location| {
        let expanded = substitute(text, |name| {
            variable(name).unwrap_or_else(|| {
                if unset.iter().all(|(known, _)| known != name) {
                    unset.push((name.to_owned(), location.clone()));
                }
                String::new()
            })
        });
        match expanded {
            Some(expanded) => *text = expanded,
            None => drop(malformed.get_or_insert_with(|| location.clone())),
        }
    });
    if let Some(location) = malformed {
        return Err(location.diagnostic("`${` does not start a reference to a variable").help(
            "write `${NAME}`, with letters, digits and `_` only; `$${` stands for a literal `${`",
        ));
    }
    let names: Vec<&str> = unset.iter().map(|(name, _)| name.as_str()).collect();
    match unset.first() {
        None => Ok(()),
        Some((first, location)) => Err(location
            .diagnostic(format!("the environment variable `{first}` is not set"))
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
        if !Variables::is_valid_name(name) {
            return None;
        }
        expanded.extend([before, &value_of(name)]);
        rest = after;
    }
    Some(expanded + rest)
}
