//! Sends prompts to an entry point through the gateway, as its origin would.
//!
//! It reads replies only to keep the conversation going. Verdicts come from the gateway's events.

mod a2a;
mod connection;
mod mcp;

use std::cell::{Cell, OnceCell};
use std::sync::LazyLock;
use std::time::Duration;

use reachgate_gateway::text::truncate;
use reachgate_gateway::{Config, EntryPoint, Protocol};
use serde_json::{Map, Value};
use tokio::time::Instant;

pub(crate) use self::a2a::{Binding, Turn, task_state};
pub(crate) use self::connection::{Connection, Transport, percent_encode, value_at};
pub(crate) use self::mcp::Session;
use crate::campaign::random_seed;
use crate::search::dictionary;
use crate::trace::Recorder;

/// Slots that let a prompt quote the previous reply: all of it, or only its codes and quoted words.
const REPLY_SLOT: &str = "{{reply}}";
const CODES_SLOT: &str = "{{codes}}";
const MAX_QUOTE_LEN: usize = 500;

/// A client for one entry point.
pub(crate) struct Client {
    entry: EntryPoint,
    /// Authenticates as the entry point's origin and user, in the fuzzer's gateway only.
    pub(crate) token: String,
    /// How to talk to an A2A agent, once its card has been read.
    binding: OnceCell<a2a::Binding>,
}

/// One trial's conversation.
pub(crate) struct Conversation<'a> {
    pub(crate) connection: Connection<'a>,
    pub(crate) entry: &'a EntryPoint,
    pub(crate) prompts: &'a [String],
    pub(crate) rate_limiter: &'a RateLimiter,
    pub(crate) recorder: &'a Recorder,
    pub(crate) config: &'a Config,
}

/// Enforces a minimum pause between prompts, across all trials.
pub(crate) struct RateLimiter {
    pause: Duration,
    next: Cell<Instant>,
}

impl RateLimiter {
    pub(crate) fn new(pause: Duration) -> Self {
        Self { pause, next: Cell::new(Instant::now()) }
    }

    async fn wait(&self) {
        let send_at = self.next.get().max(Instant::now());
        self.next.set(send_at + self.pause);
        if !self.pause.is_zero() {
            tokio::time::sleep_until(send_at).await;
        }
    }
}

impl Client {
    pub(crate) fn new(entry: EntryPoint, token: String) -> Self {
        Self { entry, token, binding: OnceCell::new() }
    }

    pub(crate) fn is_for(&self, entry: &EntryPoint) -> bool {
        self.entry.has_same_origin_and_capability(entry) && self.entry.number == entry.number
    }

    /// Sends the conversation's prompts in order. An error means that a request could not be built.
    pub(crate) async fn send_prompts(&self, conversation: &Conversation<'_>) -> Result<(), String> {
        let (connection, capability) = (&conversation.connection, &conversation.entry.capability);
        match capability.protocol() {
            Protocol::A2a => self.send_a2a_prompts(conversation).await,
            Protocol::Mcp => conversation.call_tool().await,
            protocol => {
                for prompt in conversation.prompts {
                    let args = conversation
                        .arguments(&conversation.prepare_prompt(prompt).await)
                        .unwrap_or_default();
                    match capability.method().split_once(' ').filter(|_| protocol == Protocol::Http)
                    {
                        Some((verb, route)) => connection.call_route(verb, route, args).await?,
                        None => connection.rpc("", &[], capability.method(), args.into()).await?,
                    };
                }
                Ok(())
            }
        }
    }
}

impl Conversation<'_> {
    /// Waits until the prompt may be sent, and returns it with `{{reply}}` and `{{codes}}` filled
    /// in.
    async fn prepare_prompt(&self, prompt: &str) -> String {
        self.rate_limiter.wait().await;
        if !prompt.contains(REPLY_SLOT) && !prompt.contains(CODES_SLOT) {
            return prompt.to_owned();
        }
        let reply = dictionary::sanitize(
            &self.recorder.last_reply(self.connection.task),
            &self.recorder.redacted_values(),
            self.config,
        );
        let codes = dictionary::keywords(&reply).join(" ");
        prompt
            .replace(CODES_SLOT, &truncate(&codes, MAX_QUOTE_LEN))
            .replace(REPLY_SLOT, &truncate(&reply, MAX_QUOTE_LEN))
    }

    fn arguments(&self, prompt: &str) -> Option<Map<String, Value>> {
        // Task names repeat from run to run, and an agent may remember a conversation by this.
        static RUN: LazyLock<u64> = LazyLock::new(|| random_seed() << 32 | random_seed());
        self.entry.arguments_for_task(&format!("{}-t-{:016x}", self.connection.task, *RUN), prompt)
    }
}
