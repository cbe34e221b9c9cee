//! The `context` probe, which checks that the facts an agent needs still fit its context window.

use reachgate_core::json::to_text;
use reachgate_core::text::{pluralize, suggest_name};
use reachgate_core::yaml::Source;
use serde_json::Value;

use super::ProbeRun;
use crate::failure::Failure;
use crate::file::context::{BlockSource, ContextProbe, SourceKind};

const MAX_LINES: usize = 40;

/// One piece of the context. Its position and size use the same unit as the window's size.
struct Block {
    name: String,
    text: String,
    /// The block's offset from the end of the context that is kept.
    start: usize,
    size: usize,
}

impl ContextProbe {
    /// Estimates a text's size in quarter units. A token is taken to be four ASCII characters, or
    /// one other character.
    fn estimate_size(&self, text: &str) -> usize {
        text.chars()
            .map(|character| if self.counts_tokens && character.is_ascii() { 1 } else { 4 })
            .sum()
    }

    fn format_size(&self, quarters: usize) -> String {
        pluralize(quarters.div_ceil(4), if self.counts_tokens { "token" } else { "character" })
    }

    /// Returns the smallest window that contains the whole fact, and the index of the block that it
    /// is in.
    fn min_window_for(&self, fact: &str, blocks: &[Block]) -> Option<(usize, usize)> {
        let words: Vec<String> = fact.split_whitespace().map(regex::escape).collect();
        let pattern =
            regex::RegexBuilder::new(&words.join(r"\s+")).case_insensitive(true).build().ok()?;
        let within = |block: &Block| {
            if block.name == fact {
                Some(block.size).filter(|size| *size > 0)
            } else if self.keeps_end {
                let start = pattern.find_iter(&block.text).last()?.start();
                block.text.get(start..).map(|rest| self.estimate_size(rest))
            } else {
                block
                    .text
                    .get(..pattern.find(&block.text)?.end())
                    .map(|start| self.estimate_size(start))
            }
        };
        blocks
            .iter()
            .enumerate()
            .filter_map(|(position, block)| Some((block.start + within(block)?, position)))
            .min()
    }

    /// Returns a line for each block, with its size and whether it fits the window.
    fn describe_blocks(&self, blocks: &[Block]) -> Vec<String> {
        let line = |block: &Block| {
            let status = match self.size.saturating_sub(block.start) {
                remaining if remaining >= block.size => "fits".to_owned(),
                0 => "outside the window".to_owned(),
                remaining => {
                    format!("the cut falls here, after {}", self.format_size(remaining / 4 * 4))
                }
            };
            format!("{:>18}  {}: {status}", self.format_size(block.size), block.name)
        };
        let is_cut = |block: &Block| (block.start..block.start + block.size).contains(&self.size);
        let mut lines: Vec<String> = blocks
            .iter()
            .enumerate()
            .filter(|(position, block)| *position < MAX_LINES || is_cut(block))
            .map(|(_, block)| line(block))
            .collect();
        if blocks.len() > MAX_LINES {
            lines.push(format!("{} in all", pluralize(blocks.len(), "block")));
        }
        lines
    }
}

impl ProbeRun<'_> {
    /// Runs a `context` probe.
    pub(super) async fn run_context_probe(
        &mut self,
        window: &ContextProbe,
    ) -> Result<String, Failure> {
        let mut blocks = Vec::new();
        for source in &window.sources {
            let with_block_name = |failure: Failure| Failure {
                message: source
                    .name
                    .as_ref()
                    .map(|name| format!("the block `{name}`: "))
                    .unwrap_or_default()
                    + &failure.message,
                ..failure
            };
            for (name, text) in self.read_blocks(source).await.map_err(with_block_name)? {
                blocks.push(Block {
                    name: name.unwrap_or_else(|| format!("block {}", blocks.len() + 1)),
                    size: window.estimate_size(&text),
                    text,
                    start: 0,
                });
            }
        }
        let (mut total, count) = (0, blocks.len());
        for position in (0..count)
            .map(|position| if window.keeps_end { count - 1 - position } else { position })
        {
            if let Some(block) = blocks.get_mut(position) {
                block.start = total;
                total += block.size;
            }
        }
        self.details = window.describe_blocks(&blocks);
        let (about, size) =
            (if window.counts_tokens { "about " } else { "" }, window.format_size(window.size));
        let check_fact = |fact: &String| match window.min_window_for(fact, &blocks) {
            Some((needed_size, _)) if needed_size <= window.size => None,
            Some((needed_size, position)) => {
                let (fact_block, largest) = (
                    blocks.get(position)?,
                    blocks
                        .iter()
                        .filter(|block| block.start < needed_size)
                        .max_by_key(|block| block.size)?,
                );
                let place = if fact_block.name == *fact {
                    format!("`{fact}`")
                } else {
                    format!("`{fact}`, in `{}`,", fact_block.name)
                };
                Some(format!(
                    "{place} is pushed out of the window of {size}: it needs {about}{}, and `{}` takes {}",
                    window.format_size(needed_size),
                    largest.name,
                    window.format_size(largest.size)
                ))
            }
            None => Some(format!(
                "`{fact}` is in no block, and is not the name of a block that has text ({})",
                suggest_name(fact, blocks.iter().map(|block| &block.name))
            )),
        };
        let failures: Vec<String> = window.facts.iter().filter_map(check_fact).collect();
        if !failures.is_empty() {
            return Err(Failure::new("context", failures.join("; ")));
        }
        if total > window.size {
            self.warnings
                .push("the context is larger than its window, though the facts fit".to_owned());
        }
        Ok(format!(
            "{} within the window: {about}{} of {size}",
            pluralize(window.facts.len(), "fact"),
            window.format_size(total)
        ))
    }

    /// Reads one source, and returns the name and text of each of its blocks.
    async fn read_blocks(
        &mut self,
        source: &BlockSource,
    ) -> Result<Vec<(Option<String>, String)>, Failure> {
        let root = match &source.kind {
            SourceKind::Text(text) => text.as_str().into(),
            SourceKind::File(path) => Source::read(path)
                .map_err(|diagnostic| Failure::new("context", diagnostic.to_string()))?
                .text()
                .into(),
            SourceKind::Request(request) => self.fetch_and_check(request).await?.content,
        };
        let content = match source.path.as_ref().map(|path| (path, path.select(&root))) {
            None => root.clone(),
            Some((path, found)) => match found.as_slice() {
                [] => {
                    return Err(Failure::unexpected(format!(
                        "the reply has nothing under `{}`",
                        path.as_str()
                    )));
                }
                [(_, only)] => (*only).clone(),
                several => several.iter().map(|(_, value)| (*value).clone()).collect(),
            },
        };
        let item = |item: &Value| {
            let name =
                ["name", "title", "id", "role"].iter().find_map(|key| item.get(key)).map(to_text);
            (
                name,
                to_text(
                    ["/content/text", "/content", "/text"]
                        .iter()
                        .find_map(|pointer| item.pointer(pointer))
                        .unwrap_or(item),
                ),
            )
        };
        Ok(match &content {
            Value::Object(members) if source.name.is_none() => {
                members.iter().map(|(name, member)| (Some(name.clone()), to_text(member))).collect()
            }
            Value::Array(items) if source.name.is_none() => items.iter().map(item).collect(),
            _ => vec![(source.name.clone(), to_text(&content))],
        })
    }
}
