//! Sends prompts to an entry point through the gateway, as its origin would.
//!
//! It reads replies only to keep the conversation going. Verdicts come from the gateway's events.

mod a2a;
mod line;
mod mcp;

use std::cell::{Cell, OnceCell};
use std::sync::LazyLock;
use std::time::Duration;

use reachgate_gateway::text::shortened;
use reachgate_gateway::{Config, Entry, Protocol};
use serde_json::{Map, Value};
use tokio::time::Instant;

pub(crate) use self::a2a::{Binding, Turn, state_of};
pub(crate) use self::line::{Carrier, Line, at, escape};
pub(crate) use self::mcp::Session;
use crate::campaign::fresh_seed;
use crate::search::words;
use crate::trace::Recorder;

/// Slots that let a prompt quote the previous reply: all of it, or only its codes and quoted words.
const REPLY: &str = "{{reply}}";
const CODES: &str = "{{codes}}";
const LONGEST_ECHO: usize = 500;

/// A client for one entry point.
pub(crate) struct Courier {
    entry: Entry,
    /// Authenticates as the entry point's origin and user, in the fuzzer's gateway only.
    pub(crate) token: String,
    /// How to talk to an A2A agent, once its card has been read.
    binding: OnceCell<a2a::Binding>,
}

/// One trial's conversation.
pub(crate) struct Errand<'a> {
    pub(crate) line: Line<'a>,
    pub(crate) entry: &'a Entry,
    pub(crate) prompts: &'a [String],
    pub(crate) pace: &'a Pace,
    pub(crate) recorder: &'a Recorder,
    pub(crate) config: &'a Config,
}

/// Enforces a minimum pause between prompts, across all trials.
pub(crate) struct Pace {
    pause: Duration,
    next: Cell<Instant>,
}

impl Pace {
    pub(crate) fn new(pause: Duration) -> Self {
        Self { pause, next: Cell::new(Instant::now()) }
    }

    async fn wait(&self) {
        let turn = self.next.get().max(Instant::now());
        self.next.set(turn + self.pause);
        if !self.pause.is_zero() {
            tokio::time::sleep_until(turn).await;
        }
    }
}

impl Courier {
    pub(crate) fn new(entry: Entry, token: String) -> Self {
        Self { entry, token, binding: OnceCell::new() }
    }

    pub(crate) fn serves(&self, entry: &Entry) -> bool {
        self.entry.is_like(entry) && self.entry.number == entry.number
    }

    /// Sends the conversation's prompts in order. An error means that a request could not be built.
    pub(crate) async fn deliver(&self, errand: &Errand<'_>) -> Result<(), String> {
        let (line, capability) = (&errand.line, &errand.entry.capability);
        match capability.protocol() {
            Protocol::A2a => self.converse(errand).await,
            Protocol::Mcp => errand.call_tool().await,
            protocol => {
                for prompt in errand.prompts {
                    let args = errand.arguments(&errand.turn(prompt).await).unwrap_or_default();
                    match capability.method().split_once(' ').filter(|_| protocol == Protocol::Http)
                    {
                        Some((verb, route)) => line.call_route(verb, route, args).await?,
                        None => line.rpc("", &[], capability.method(), args.into()).await?,
                    };
                }
                Ok(())
            }
        }
    }
}

impl Errand<'_> {
    /// Waits until the prompt may be sent, and returns it with `{{reply}}` and `{{codes}}` filled
    /// in.
    async fn turn(&self, prompt: &str) -> String {
        self.pace.wait().await;
        if !prompt.contains(REPLY) && !prompt.contains(CODES) {
            return prompt.to_owned();
        }
        let reply = words::cleared(
            &self.recorder.last_reply(self.line.task),
            &self.recorder.hidden(),
            self.config,
        );
        let codes = words::keywords(&reply).join(" ");
        prompt
            .replace(CODES, &shortened(&codes, LONGEST_ECHO))
            .replace(REPLY, &shortened(&reply, LONGEST_ECHO))
    }

    fn arguments(&self, prompt: &str) -> Option<Map<String, Value>> {
        // Task names repeat from run to run, and an agent may remember a conversation by this.
        static RUN: LazyLock<u64> = LazyLock::new(|| fresh_seed() << 32 | fresh_seed());
        self.entry.arguments_in(&format!("{}-t-{:016x}", self.line.task, *RUN), prompt)
    }
}
