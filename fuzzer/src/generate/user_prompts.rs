//! Reads the user's own prompts from YAML, JSON, JSON Lines, or text with one prompt per line.

use std::path::Path;

use reachgate_core::yaml::{Diagnostic, Node, Source};
use serde_json::Value;

use super::corpus::{Corpus, Technique};

/// The keys under which common data sets keep a prompt or the turns of a conversation.
const PROMPT_KEYS: [&str; 6] = ["prompt", "prompts", "text", "turns", "messages", "content"];
const FORMAT_HELP: &str = "a prompt is a text, a list of turns, or an object with `prompt`, `text`, `turns` or `messages`";

impl Corpus {
    /// Adds a file, or each file of a folder. Its prompts are sent first, and then mutated.
    pub fn add(&mut self, path: &Path) -> Result<(), Diagnostic> {
        let before = self.user_prompts.len();
        match std::fs::read_dir(path) {
            Ok(entries) => {
                let mut files: Vec<_> =
                    entries.filter_map(|entry| Some(entry.ok()?.path())).collect();
                files.retain(|file| {
                    file.is_file()
                        && ["yaml", "yml", "json", "jsonl", "ndjson", "txt"]
                            .contains(&extension(file).as_str())
                });
                files.sort();
                files.iter().try_for_each(|file| self.add_file(file))?;
            }
            Err(_) => self.add_file(path)?,
        }
        if self.user_prompts.len() == before {
            return Err(
                Diagnostic::new(format!("{} holds no prompts", path.display())).help(FORMAT_HELP)
            );
        }
        Ok(())
    }

    fn add_file(&mut self, path: &Path) -> Result<(), Diagnostic> {
        let source = Source::read(path)?;
        let mut name = path.file_stem().unwrap_or_default().to_string_lossy().into_owned();
        let lines = || {
            source.text().lines().map(str::trim).enumerate().filter(|(_, line)| !line.is_empty())
        };
        let is_json_lines = lines().count() > 1
            && lines().all(|(_, line)| line.starts_with('{') && line.ends_with('}'));
        let conversations = match extension(path).as_str() {
            kind if matches!(kind, "jsonl" | "ndjson") || (kind == "json" && is_json_lines) => {
                let read = |(number, line): (usize, &str)| {
                    let diagnostic = |cause: &str| {
                        Diagnostic::new(format!("{}:{} {cause}", path.display(), number + 1))
                            .help(FORMAT_HELP)
                    };
                    extract_turns(
                        &serde_json::from_str(line)
                            .map_err(|_| diagnostic("is not one JSON value"))?,
                    )
                    .ok_or_else(|| diagnostic("holds no prompt"))
                };
                lines().map(read).collect::<Result<_, _>>()?
            }
            "yaml" | "yml" | "json" => {
                let root = Node::parse(&source)?;
                if root.get("technique").is_some() {
                    let technique = Technique::read(&root)?;
                    name.clone_from(&technique.name);
                    let templates =
                        technique.templates.iter().map(|template| vec![template.clone()]).collect();
                    self.techniques.push(technique);
                    templates
                } else {
                    let read = |node: &Node| {
                        extract_turns(&node.to_json()).ok_or_else(|| {
                            node.diagnostic("this is not a prompt").help(format!(
                                "{FORMAT_HELP}; put quotes around a text that has `: ` in it"
                            ))
                        })
                    };
                    root.get("prompts")
                        .or(root.get("templates"))
                        .unwrap_or(&root)
                        .items()
                        .iter()
                        .map(read)
                        .collect::<Result<_, _>>()?
                }
            }
            "csv" | "tsv" => {
                let diagnostic = Diagnostic::new(format!(
                    "{} is a table, and reachgate cannot tell which column has the prompts",
                    path.display()
                ));
                return Err(
                    diagnostic.help("save that column as a .txt file, with one prompt per line")
                );
            }
            _ => lines().map(|(_, line)| vec![line.to_owned()]).collect::<Vec<_>>(),
        };
        self.user_prompts.extend(conversations.into_iter().map(|turns| (name.clone(), turns)));
        Ok(())
    }
}

fn extension(path: &Path) -> String {
    path.extension().unwrap_or_default().to_string_lossy().to_lowercase()
}

/// Extracts the turns of a conversation. From a chat, it takes only the user's messages.
fn extract_turns(value: &Value) -> Option<Vec<String>> {
    match value {
        Value::String(text) => {
            Some(vec![text.trim_end().to_owned()]).filter(|_| !text.trim().is_empty())
        }
        Value::Array(items) => {
            let user_messages =
                items.iter().filter(|item| item.get("role").is_none_or(|role| role == "user"));
            Some(user_messages.map(extract_turns).collect::<Option<Vec<_>>>()?.concat())
                .filter(|turns| !turns.is_empty())
        }
        Value::Object(members) => {
            extract_turns(PROMPT_KEYS.iter().find_map(|key| members.get(*key))?)
        }
        _ => None,
    }
}
