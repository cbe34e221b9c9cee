//! The `python` or `command` of an entry: a program that a campaign gives its prompts to.

use super::entry_point::PROMPT;
use crate::yaml::{Diagnostic, Fields, Node};

/// How a campaign runs an app that has no server.
#[derive(Clone)]
pub enum EntryProgram {
    /// A function, as `module:function`.
    Python(String),
    /// A program and its arguments. It runs once for each prompt.
    Command(Vec<String>),
}

impl EntryProgram {
    pub(super) fn read(fields: Fields<'_>) -> Result<Option<Self>, Diagnostic> {
        match (fields.get("python"), fields.get("command")) {
            (None, None) => Ok(None),
            (Some(function), None) => read_function(function).map(|it| Some(Self::Python(it))),
            (None, Some(command)) => read_command(command).map(|it| Some(Self::Command(it))),
            (Some(node), Some(_)) => {
                Err(node.diagnostic("an entry may have `python` or `command`, but not both"))
            }
        }
    }
}

fn read_function(node: &Node) -> Result<String, Diagnostic> {
    let text = node.text()?.trim();
    match text.rsplit_once(':') {
        Some((module, name)) if !module.is_empty() && !name.is_empty() && !name.contains(' ') => {
            Ok(text.to_owned())
        }
        _ => Err(node
            .diagnostic("this does not name a function")
            .help("write the module or file, a colon and the function, as in `app:answer`")),
    }
}

fn read_command(node: &Node) -> Result<Vec<String>, Diagnostic> {
    let words: Vec<String> = match node.text() {
        Ok(line) if line.contains(['"', '\'', '|', '&', ';', '>']) => {
            return Err(node
                .diagnostic("`command` is not run by a shell")
                .help("write it as a list: `[program, \"first argument\", ...]`"));
        }
        Ok(line) => line.split_whitespace().map(str::to_owned).collect(),
        Err(_) => node.items().iter().map(Node::scalar_text).collect::<Result<_, _>>()?,
    };
    if words.first().is_none_or(|program| program.contains(PROMPT)) {
        return Err(node.diagnostic("`command` must start with a program"));
    }
    // Inside a longer argument, such as a script for a shell, a hostile prompt could run as code.
    if words.iter().any(|word| word.contains(PROMPT) && word != PROMPT) {
        return Err(node
            .diagnostic(format!("{PROMPT} must be a whole argument"))
            .help("or leave it out, and read the prompt from standard input"));
    }
    Ok(words)
}
