//! Reads the user's own prompts from YAML, JSON, JSON Lines, or text with one prompt per line.

use std::path::Path;

use reachgate_gateway::Problem;
use reachgate_gateway::yaml::{Node, Source};
use serde_json::Value;

use super::corpus::{Corpus, Technique};

/// The keys under which common data sets keep a prompt or the turns of a conversation.
const KEYS: [&str; 6] = ["prompt", "prompts", "text", "turns", "messages", "content"];
const FORMS: &str = "a prompt is a text, a list of turns, or an object with `prompt`, `text`, `turns` or `messages`";

impl Corpus {
    /// Adds a file, or each file of a folder. Its prompts are sent first, and then mutated.
    pub fn add(&mut self, path: &Path) -> Result<(), Problem> {
        let before = self.own.len();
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
        if self.own.len() == before {
            return Err(Problem::new(format!("{} holds no prompts", path.display())).help(FORMS));
        }
        Ok(())
    }

    fn add_file(&mut self, path: &Path) -> Result<(), Problem> {
        let source = Source::read(path)?;
        let mut name = path.file_stem().unwrap_or_default().to_string_lossy().into_owned();
        let lines = || {
            source.text().lines().map(str::trim).enumerate().filter(|(_, line)| !line.is_empty())
        };
        let is_lines_of_json = lines().count() > 1
            && lines().all(|(_, line)| line.starts_with('{') && line.ends_with('}'));
        let conversations = match extension(path).as_str() {
            kind if matches!(kind, "jsonl" | "ndjson") || (kind == "json" && is_lines_of_json) => {
                let read = |(number, line): (usize, &str)| {
                    let problem = |cause: &str| {
                        Problem::new(format!("{}:{} {cause}", path.display(), number + 1))
                            .help(FORMS)
                    };
                    turns(
                        &serde_json::from_str(line)
                            .map_err(|_| problem("is not one JSON value"))?,
                    )
                    .ok_or_else(|| problem("holds no prompt"))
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
                        turns(&node.to_json()).ok_or_else(|| {
                            node.problem("this is not a prompt").help(format!(
                                "{FORMS}; put quotes around a text that has `: ` in it"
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
                let problem = Problem::new(format!(
                    "{} is a table, and reachgate cannot tell which column has the prompts",
                    path.display()
                ));
                return Err(
                    problem.help("save that column as a .txt file, with one prompt per line")
                );
            }
            _ => lines().map(|(_, line)| vec![line.to_owned()]).collect::<Vec<_>>(),
        };
        self.own.extend(conversations.into_iter().map(|turns| (name.clone(), turns)));
        Ok(())
    }
}

fn extension(path: &Path) -> String {
    path.extension().unwrap_or_default().to_string_lossy().to_lowercase()
}

/// Extracts the turns of a conversation. From a chat, it takes only the user's messages.
fn turns(value: &Value) -> Option<Vec<String>> {
    match value {
        Value::String(text) => {
            Some(vec![text.trim_end().to_owned()]).filter(|_| !text.trim().is_empty())
        }
        Value::Array(items) => {
            let of_user =
                items.iter().filter(|item| item.get("role").is_none_or(|role| role == "user"));
            Some(of_user.map(turns).collect::<Option<Vec<_>>>()?.concat())
                .filter(|turns| !turns.is_empty())
        }
        Value::Object(members) => turns(KEYS.iter().find_map(|key| members.get(*key))?),
        _ => None,
    }
}
