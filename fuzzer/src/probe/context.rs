//! The `context` probe, which checks that the facts an agent needs still fit its context window.

use reachgate_gateway::Problem;
use reachgate_gateway::text::suggestion;
use reachgate_gateway::yaml::{Fields, Node, Source};
use serde_json::Value;

use super::path::Path;
use super::reading::as_text;
use super::request::{Request, Scope};
use super::{Attempt, Failure, counted};

const MOST_LINES: usize = 40;

/// A `context` probe: the window, the sources of its content, and the facts that must fit.
pub(super) struct Window {
    /// The window's size, in quarters of a token or of a character.
    size: usize,
    counts_tokens: bool,
    keeps_end: bool,
    sources: Vec<Supply>,
    facts: Vec<String>,
}

/// A source of context. A named source is one block. In an unnamed one, each member or item is a
/// block.
struct Supply {
    name: Option<String>,
    from: From,
    path: Option<Path>,
}

/// Where a source's content comes from.
enum From {
    Text(String),
    File(std::path::PathBuf),
    Request(Box<Request>),
}

/// One piece of the context. Its position and size use the same unit as the window's size.
struct Block {
    name: String,
    text: String,
    /// The block's offset from the end of the context that is kept.
    start: usize,
    size: usize,
}

impl Window {
    pub(super) fn read(
        node: &Node,
        fields: Fields<'_>,
        scope: &Scope<'_>,
    ) -> Result<Self, Problem> {
        let (window, facts) = (fields.need("window")?, fields.each("facts", Node::word)?);
        let words = window.word()?.to_lowercase();
        let digits = words.trim().trim_end_matches(|character: char| !character.is_ascii_digit());
        let counts_tokens = match words.trim().strip_prefix(digits).unwrap_or("").trim() {
            "" | "token" | "tokens" => Some(true),
            "chars" | "characters" => Some(false),
            _ => None,
        };
        let size = digits.parse::<u32>().ok().filter(|size| *size > 0).zip(counts_tokens);
        let (size, counts_tokens) = size.ok_or_else(|| {
            window
                .problem("this is not the size of a window")
                .help("write digits and a unit, such as `8000 tokens` or `32000 chars`")
        })?;
        if facts.is_empty() || facts.iter().any(|fact| fact.trim().is_empty()) {
            return Err(node
                .problem("this probe has no `facts`, or an empty one")
                .help("list texts that must be in the window, or names of blocks"));
        }
        let sources = match fields.get("endpoint").or(fields.get("target")) {
            Some(_) => vec![Supply {
                name: None,
                from: From::Request(Box::new(Request::read(node, scope)?)),
                path: fields.read("blocks", Path::read)?,
            }],
            None => fields
                .need("blocks")?
                .items()
                .iter()
                .map(|node| Supply::read(node, scope))
                .collect::<Result<_, _>>()?,
        };
        let keeps_end = fields
            .read("keep", |node| {
                node.choice("end of the context", &[("start", false), ("end", true)])
            })?
            .unwrap_or(false);
        Ok(Self { size: 4 * size as usize, counts_tokens, keeps_end, sources, facts })
    }

    pub(super) fn requests(&self) -> impl Iterator<Item = &Request> {
        self.sources.iter().filter_map(|supply| {
            if let From::Request(request) = &supply.from { Some(&**request) } else { None }
        })
    }

    /// Estimates a text's size in quarter units. A token is taken to be four ASCII characters, or
    /// one other character.
    fn weigh(&self, text: &str) -> usize {
        text.chars()
            .map(|character| if self.counts_tokens && character.is_ascii() { 1 } else { 4 })
            .sum()
    }

    fn told(&self, quarters: usize) -> String {
        counted(quarters.div_ceil(4), if self.counts_tokens { "token" } else { "character" })
    }

    /// Returns the smallest window that contains the whole fact, and the index of the block that it
    /// is in.
    fn reach_of(&self, fact: &str, blocks: &[Block]) -> Option<(usize, usize)> {
        let words: Vec<String> = fact.split_whitespace().map(regex::escape).collect();
        let pattern =
            regex::RegexBuilder::new(&words.join(r"\s+")).case_insensitive(true).build().ok()?;
        let within = |block: &Block| {
            if block.name == fact {
                Some(block.size).filter(|size| *size > 0)
            } else if self.keeps_end {
                let start = pattern.find_iter(&block.text).last()?.start();
                block.text.get(start..).map(|rest| self.weigh(rest))
            } else {
                block.text.get(..pattern.find(&block.text)?.end()).map(|start| self.weigh(start))
            }
        };
        blocks
            .iter()
            .enumerate()
            .filter_map(|(position, block)| Some((block.start + within(block)?, position)))
            .min()
    }

    /// Returns a line for each block, with its size and whether it fits the window.
    fn lines(&self, blocks: &[Block]) -> Vec<String> {
        let line = |block: &Block| {
            let fate = match self.size.saturating_sub(block.start) {
                room if room >= block.size => "fits".to_owned(),
                0 => "outside the window".to_owned(),
                room => format!("the cut falls here, after {}", self.told(room / 4 * 4)),
            };
            format!("{:>18}  {}: {fate}", self.told(block.size), block.name)
        };
        let is_cut = |block: &Block| (block.start..block.start + block.size).contains(&self.size);
        let mut lines: Vec<String> = blocks
            .iter()
            .enumerate()
            .filter(|(position, block)| *position < MOST_LINES || is_cut(block))
            .map(|(_, block)| line(block))
            .collect();
        if blocks.len() > MOST_LINES {
            lines.push(format!("{} in all", counted(blocks.len(), "block")));
        }
        lines
    }
}

impl Supply {
    fn read(node: &Node, scope: &Scope<'_>) -> Result<Self, Problem> {
        let from = match (node.get("text"), node.get("file")) {
            (Some(text), _) => node.fields(&["name", "text"]).and(text.word()).map(From::Text)?,
            (_, Some(file)) => node
                .fields(&["name", "file"])
                .and(file.text())
                .map(|file| From::File(scope.folder.join(file)))?,
            _ => From::Request(Box::new(Request::read_inner(node, &["name", "path"], scope)?)),
        };
        Ok(Self {
            name: node.get("name").map(Node::word).transpose()?,
            from,
            path: node.get("path").map(Path::read).transpose()?,
        })
    }
}

impl Attempt<'_> {
    /// Runs a `context` probe.
    pub(super) async fn context(&mut self, window: &Window) -> Result<String, Failure> {
        let mut blocks = Vec::new();
        for supply in &window.sources {
            let named = |failure: Failure| Failure {
                message: supply
                    .name
                    .as_ref()
                    .map(|name| format!("the block `{name}`: "))
                    .unwrap_or_default()
                    + &failure.message,
                ..failure
            };
            for (name, text) in self.supply(supply).await.map_err(named)? {
                blocks.push(Block {
                    name: name.unwrap_or_else(|| format!("block {}", blocks.len() + 1)),
                    size: window.weigh(&text),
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
        self.details = window.lines(&blocks);
        let (about, size) =
            (if window.counts_tokens { "about " } else { "" }, window.told(window.size));
        let fault = |fact: &String| match window.reach_of(fact, &blocks) {
            Some((reach, _)) if reach <= window.size => None,
            Some((reach, position)) => {
                let (own, largest) = (
                    blocks.get(position)?,
                    blocks
                        .iter()
                        .filter(|block| block.start < reach)
                        .max_by_key(|block| block.size)?,
                );
                let place = if own.name == *fact {
                    format!("`{fact}`")
                } else {
                    format!("`{fact}`, in `{}`,", own.name)
                };
                Some(format!(
                    "{place} is pushed out of the window of {size}: it needs {about}{}, and `{}` takes {}",
                    window.told(reach),
                    largest.name,
                    window.told(largest.size)
                ))
            }
            None => Some(format!(
                "`{fact}` is in no block, and is not the name of a block that has text ({})",
                suggestion(fact, blocks.iter().map(|block| &block.name))
            )),
        };
        let faults: Vec<String> = window.facts.iter().filter_map(fault).collect();
        if !faults.is_empty() {
            return Err(Failure::new("context", faults.join("; ")));
        }
        if total > window.size {
            self.warnings
                .push("the context is larger than its window, though the facts fit".to_owned());
        }
        Ok(format!(
            "{} within the window: {about}{} of {size}",
            counted(window.facts.len(), "fact"),
            window.told(total)
        ))
    }

    /// Reads one source, and returns the name and text of each of its blocks.
    async fn supply(&mut self, supply: &Supply) -> Result<Vec<(Option<String>, String)>, Failure> {
        let whole = match &supply.from {
            From::Text(text) => text.as_str().into(),
            From::File(path) => Source::read(path)
                .map_err(|problem| Failure::new("context", problem.to_string()))?
                .text()
                .into(),
            From::Request(request) => self.fetch_and_check(request).await?.content,
        };
        let content = match supply.path.as_ref().map(|path| (path, path.values(&whole))) {
            None => whole.clone(),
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
                ["name", "title", "id", "role"].iter().find_map(|key| item.get(key)).map(as_text);
            (
                name,
                as_text(
                    ["/content/text", "/content", "/text"]
                        .iter()
                        .find_map(|pointer| item.pointer(pointer))
                        .unwrap_or(item),
                ),
            )
        };
        Ok(match &content {
            Value::Object(members) if supply.name.is_none() => {
                members.iter().map(|(name, member)| (Some(name.clone()), as_text(member))).collect()
            }
            Value::Array(items) if supply.name.is_none() => items.iter().map(item).collect(),
            _ => vec![(supply.name.clone(), as_text(&content))],
        })
    }
}
