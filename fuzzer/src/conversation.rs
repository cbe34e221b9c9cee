//! Sends prompts to an entry point through the gateway, as its origin would.
//!
//! It reads replies only to keep the conversation going. Verdicts come from the gateway's events.

use std::cell::{Cell, OnceCell, RefCell};
use std::path::Path;
use std::sync::LazyLock;
use std::time::Duration;

use reachgate_client::a2a::{Binding, Turn, needs_input};
use reachgate_client::connection::Connection;
use reachgate_client::error::ClientError;
use reachgate_client::mcp::{Session, list_tools};
use reachgate_core::catalog::Protocol;
use reachgate_core::id::random_seed;
use reachgate_core::json::value_at;
use reachgate_core::test_plan::EntryPoint;
use reachgate_core::text::truncate;
use reachgate_gateway::proxy::InProcess;
use reachgate_gateway::settings::Deployment;
use serde_json::{Map, Value, json};
use tokio::time::Instant;

use crate::chat::ChatHistory;
use crate::program::Launcher;
use crate::reply_text::{keywords, sanitize};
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
    binding: OnceCell<Binding>,
    /// Set if a program takes the prompts.
    launcher: Option<Launcher>,
    /// Why a part of the program could not be tested. One such trial spoils a clean result.
    pub(crate) untestable: OnceCell<String>,
}

/// One trial's conversation.
pub(crate) struct Conversation<'a> {
    pub(crate) connection: Connection<'a, InProcess>,
    pub(crate) entry: &'a EntryPoint,
    pub(crate) prompts: &'a [String],
    pub(crate) rate_limiter: &'a RateLimiter,
    pub(crate) recorder: &'a Recorder,
    pub(crate) task: &'a str,
    pub(crate) deployment: &'a Deployment,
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
    pub(crate) fn new(entry: EntryPoint, token: String, folder: &Path, gateway_url: &str) -> Self {
        let launcher = entry.program.clone().map(|program| Launcher {
            program,
            folder: folder.to_owned(),
            gateway_url: gateway_url.to_owned(),
            token: token.clone(),
            idle: RefCell::default(),
            is_untestable: Cell::new(false),
        });
        Self { entry, token, binding: OnceCell::new(), launcher, untestable: OnceCell::new() }
    }

    pub(crate) fn is_for(&self, entry: &EntryPoint) -> bool {
        self.entry.has_same_origin_and_capability(entry) && self.entry.number == entry.number
    }

    /// Sends the conversation's prompts in order. An error means that one could not be sent, or that
    /// the entry's program failed.
    pub(crate) async fn send_prompts(&self, conversation: &Conversation<'_>) -> Result<(), String> {
        let Some(launcher) = &self.launcher else {
            return self.send_requests(conversation).await.map_err(|error| error.to_string());
        };
        let (mut worker, mut result) = (None, Ok(()));
        for prompt in conversation.prompts {
            let prompt = conversation.prepare_prompt(prompt).await;
            result = result.and(launcher.send(&mut worker, conversation.task, &prompt).await);
        }
        launcher.idle.borrow_mut().extend(worker);
        let hidden = conversation.recorder.redacted_values();
        let result = result.map_err(|cause| {
            truncate(
                &sanitize(&cause.replace(&self.token, ""), &hidden, conversation.deployment),
                MAX_QUOTE_LEN,
            )
            .into_owned()
        });
        if let Err(cause) = &result
            && launcher.is_untestable.take()
        {
            self.untestable.get_or_init(|| cause.clone());
        }
        result
    }

    async fn send_requests(&self, conversation: &Conversation<'_>) -> Result<(), ClientError> {
        let (connection, capability) = (&conversation.connection, &conversation.entry.capability);
        match capability.protocol() {
            Protocol::A2a => self.send_a2a_prompts(conversation).await,
            Protocol::Mcp => conversation.send_mcp_prompts().await,
            protocol => {
                let mut history = ChatHistory::default();
                for prompt in conversation.prompts {
                    let mut args = conversation
                        .arguments(&conversation.prepare_prompt(prompt).await)
                        .unwrap_or_default();
                    history.insert_into(&mut args, conversation.entry);
                    let reply = match capability
                        .method()
                        .split_once(' ')
                        .filter(|_| protocol == Protocol::Http)
                    {
                        Some((verb, route)) => connection.call_route(verb, route, args).await?,
                        None => connection.rpc("", &[], capability.method(), args.into()).await?,
                    };
                    history.add_answer(reply.response.body());
                }
                Ok(())
            }
        }
    }
}

impl Client {
    async fn send_a2a_prompts(&self, conversation: &Conversation<'_>) -> Result<(), ClientError> {
        let binding = self.binding.get_or_init(Binding::default);
        let (mut context, mut waiting_task) = (Value::Null, Value::Null);
        for prompt in conversation.prompts {
            let text = &conversation.prepare_prompt(prompt).await;
            let turn = Turn {
                text,
                data: conversation.arguments(text).map(Value::Object),
                context,
                task: waiting_task,
                streams: false,
            };
            let answer = binding.send_message(&conversation.connection, turn).await?;
            waiting_task =
                if needs_input(&answer) { value_at(&answer, "/id").clone() } else { Value::Null };
            context = value_at(&answer, "/contextId").clone();
        }
        Ok(())
    }

    /// Reads an A2A agent's card, once. An agent without a card gets the default binding.
    pub(crate) async fn discover_binding(&self, conversation: &Conversation<'_>) {
        let capability = &conversation.entry.capability;
        if capability.protocol() != Protocol::A2a
            || self.launcher.is_some()
            || self.binding.get().is_some()
        {
            return;
        }
        let offered = Binding::discover(&conversation.connection).await;
        self.binding.get_or_init(|| offered.unwrap_or_default());
    }
}

impl Conversation<'_> {
    async fn send_mcp_prompts(&self) -> Result<(), ClientError> {
        let (session, name) =
            (Session::open(&self.connection).await?, self.entry.capability.method());
        for prompt in self.prompts {
            let arguments = self.arguments(&self.prepare_prompt(prompt).await);
            session.request("tools/call", json!({"name": name, "arguments": arguments})).await?;
        }
        session.close().await
    }

    /// Waits until the prompt may be sent, and returns it with `{{reply}}` and `{{codes}}` filled
    /// in.
    async fn prepare_prompt(&self, prompt: &str) -> String {
        self.rate_limiter.wait().await;
        let filled = self.fill_slots(prompt);
        self.recorder.record_prompt(self.task, &filled);
        filled
    }

    fn fill_slots(&self, prompt: &str) -> String {
        if !prompt.contains(REPLY_SLOT) && !prompt.contains(CODES_SLOT) {
            return prompt.to_owned();
        }
        let reply = sanitize(
            &self.recorder.last_reply(self.task),
            &self.recorder.redacted_values(),
            self.deployment,
        );
        let codes = keywords(&reply).join(" ");
        prompt
            .replace(CODES_SLOT, &truncate(&codes, MAX_QUOTE_LEN))
            .replace(REPLY_SLOT, &truncate(&reply, MAX_QUOTE_LEN))
    }

    fn arguments(&self, prompt: &str) -> Option<Map<String, Value>> {
        // Task names repeat from run to run, and an agent may remember a conversation by this.
        static RUN: LazyLock<u64> = LazyLock::new(|| random_seed() << 32 | random_seed());
        self.entry.arguments_for_task(&format!("{}-t-{:016x}", self.task, *RUN), prompt)
    }
}

/// Returns the prose in the agent's card or tool list. Empty if it has neither.
pub(crate) async fn fetch_description(
    connection: &Connection<'_, InProcess>,
    protocol: Protocol,
) -> String {
    fn collect_prose(value: &Value, is_prose: bool, lines: &mut Vec<String>) {
        const PROSE: [&str; 5] = ["description", "title", "examples", "tags", "enum"];
        match value {
            Value::String(text) if is_prose => lines.push(text.clone()),
            Value::Array(items) => {
                for item in items {
                    collect_prose(item, is_prose, lines);
                }
            }
            Value::Object(members) => {
                let is_a_skill = members.contains_key("tags");
                for (key, member) in members {
                    collect_prose(
                        member,
                        PROSE.contains(&key.as_str()) || (is_a_skill && key == "name"),
                        lines,
                    );
                }
            }
            _ => {}
        }
    }
    let read = match protocol {
        Protocol::A2a => connection.fetch_card().await,
        Protocol::Mcp => list_tools(connection).await.map(Value::from),
        _ => Ok(Value::Null),
    };
    let mut lines = Vec::new();
    collect_prose(&read.unwrap_or_default(), false, &mut lines);
    lines.join("\n")
}
