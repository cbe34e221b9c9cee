//! Turns the arguments and replies of a task into encrypted messages, and reads them again.

use std::borrow::Cow;
use std::sync::Arc;

use serde_json::Value;

use super::fields::{walk_text, walk_value};
use super::hidden;
use crate::call::{Call, Handle};
use crate::catalog::Limits;
use crate::chain::Chain;
use crate::field_path::for_each_argument;
use crate::id::Name;
use crate::keys::{Digest, Keys};
use crate::state::{Addition, Change, Key, MessageKind, Namespace, TaskMessage, user_account};

/// Separates the texts in a message. UTF-8 never has this byte.
const SEPARATOR: u8 = 0xff;
/// Of a reply above this size, the fields that a rule trusts are kept apart from the rest, so that
/// they are not the ones left out.
const LARGE_REPLY_BYTES: usize = 32 << 10;
/// A reply of one text up to this size is kept as it came. Its fields are read only if a value is
/// looked up, which most calls do not need.
const UNREAD_REPLY_BYTES: usize = 8 << 10;
/// The path of such a text. No field has this path.
const UNREAD: &str = "\0";
/// With less room than this, a message that has been cut counts as full.
const MIN_ROOM: usize = 256;

/// Makes the changes that add to the values of one task.
#[derive(Clone)]
pub struct TaskRecorder {
    keys: Arc<Keys>,
    task: Digest,
    account: Name,
    task_limit: usize,
    origin_limit: usize,
}

/// A message before it is encrypted: its source, and then the path and the text of each field.
struct Plaintext {
    bytes: Vec<u8>,
    limit: usize,
    is_partial: bool,
}

impl TaskRecorder {
    pub(crate) fn new(keys: &Arc<Keys>, chain: &Chain, limits: &Limits) -> Self {
        let subject = chain.user.subject.as_deref().unwrap_or("");
        Self {
            task: keys.digest(["values", &chain.origin, subject, &chain.task]),
            keys: Arc::clone(keys),
            account: user_account(&chain.origin, chain.user.subject.as_ref(), keys),
            task_limit: limits.provenance_per_task,
            origin_limit: limits.provenance_per_origin,
        }
    }

    pub fn key(&self) -> Key {
        Namespace::TaskValues.key(self.task)
    }

    /// Records that the origin has begun the task, without any values.
    pub(crate) fn record_start(&self) -> Change {
        self.add(MessageKind::Request, Plaintext::new("", 0), self.task_limit)
    }

    /// Records what a caller sends to `capability`.
    pub(crate) fn record_call(&self, kind: MessageKind, capability: &str, call: &Call) -> Change {
        let mut text = Plaintext::new(capability, self.task_limit / 2);
        for args in [&call.args, &call.answers] {
            for_each_argument(args, false, &mut |path, leaf| text.push(path, &leaf_text(leaf)));
        }
        self.add(kind, text, self.task_limit)
    }

    /// Records the other forms in which a server could read what a caller sends: keys that hold data,
    /// a body that is not in the arguments, and escapes. These vouch for nothing.
    pub(crate) fn record_hidden_forms(&self, capability: &str, call: &Call) -> Option<Change> {
        let mut text = Plaintext::new(capability, self.task_limit / 2);
        let empty = text.bytes.len();
        let is_whole =
            hidden::for_each_form(call, text.limit, &mut |path, form| text.push(path, form));
        text.is_partial |= !is_whole;
        (text.bytes.len() > empty || text.is_partial)
            .then(|| self.add(MessageKind::AgentCall, text, self.task_limit))
    }

    /// Records a reply. `source` is its capability, or the [`TaskRecorder::task_source`] of a reply that
    /// was fetched later. `is_trusted` says which fields a rule may need, and is `None` if none can.
    pub(crate) fn record_reply(
        &self,
        source: &str,
        parts: &[Cow<'_, Value>],
        has_succeeded: bool,
        is_trusted: Option<&dyn Fn(&str) -> bool>,
    ) -> Vec<Change> {
        let collect = |limit: usize, is_wanted: &dyn Fn(&str) -> bool, is_all_or_nothing: bool| {
            let mut text = Plaintext::new(source, limit);
            text.push_parts(parts, is_wanted, is_all_or_nothing);
            text
        };
        let kind = if has_succeeded { MessageKind::Reply } else { MessageKind::FailedReply };
        // What only explains a refusal may fill half of the room, and one such reply an eighth.
        let (full, half, eighth) = (self.task_limit, self.task_limit / 2, self.task_limit / 8);
        let is_trusted = is_trusted.filter(|_| has_succeeded);
        if let [part] = parts
            && let Some(text) =
                part.as_str().filter(|it| it.len() <= UNREAD_REPLY_BYTES.min(eighth))
        {
            let mut unread = Plaintext::new(source, full);
            unread.bytes.reserve(text.len() + MIN_ROOM);
            unread.push(UNREAD, text);
            return vec![self.add(kind, unread, if is_trusted.is_some() { full } else { half })];
        }
        let Some(is_trusted) = is_trusted else {
            return vec![self.add(kind, collect(eighth, &|_| true, false), half)];
        };
        let whole = collect(LARGE_REPLY_BYTES.min(eighth), &|_| true, true);
        if !whole.is_partial {
            return vec![self.add(kind, whole, full)];
        }
        let (trusted, others) =
            (collect(half, is_trusted, false), collect(eighth, &|path| !is_trusted(path), false));
        vec![self.add(kind, trusted, full), self.add(kind, others, half)]
    }

    /// The source of the replies that belong to a task at `agent`.
    pub fn task_source(agent: &str, task: &Handle) -> String {
        format!("{agent}\n{}\n{}", task.kind.as_str(), task.id)
    }

    /// Records that replies from `task_source` are replies of `capability`.
    pub fn record_task_start(&self, capability: &str, task_source: &str) -> Change {
        let mut text = Plaintext::new(capability, self.task_limit);
        text.push("", task_source);
        self.add(MessageKind::TaskStart, text, self.task_limit)
    }

    /// Records the values that a person approved, each under the rule that asked.
    pub(crate) fn record_approval<'a>(
        &self,
        approval: &str,
        values: impl IntoIterator<Item = (&'a str, &'a str)>,
    ) -> Change {
        let mut text = Plaintext::new(approval, self.task_limit / 8);
        for (rule, value) in values {
            text.push(rule, value);
        }
        self.add(MessageKind::Approval, text, self.task_limit)
    }

    fn add(&self, kind: MessageKind, text: Plaintext, task_limit: usize) -> Change {
        let sealed = self.keys.seal_for_task(self.task, text.bytes);
        let is_partial = text.is_partial || sealed.is_none();
        let message = TaskMessage { kind, sealed: sealed.unwrap_or_default().into() };
        let addition =
            Addition { message, task_limit, origin_limit: self.origin_limit, is_partial };
        Change::add_values(self.key(), &self.account, addition)
    }

    /// Decrypts a message.
    pub(super) fn open(&self, message: &TaskMessage) -> Option<Vec<u8>> {
        let bytes = self.keys.unseal_for_task(self.task, &message.sealed)?;
        if matches!(message.kind, MessageKind::Reply | MessageKind::FailedReply)
            && let (source, fields) = read_fields(&bytes)
            && let [(UNREAD, text)] = fields.as_slice()
        {
            let mut read = Plaintext::new(source, 8 * LARGE_REPLY_BYTES);
            read.bytes.reserve(2 * text.len());
            read.push_parts(&[Cow::Owned(Value::from(*text))], &|_| true, false);
            return Some(read.bytes);
        }
        Some(bytes)
    }
}

/// The source of a decrypted message, and the path and the text of each of its fields.
pub(super) fn read_fields(plaintext: &[u8]) -> (&str, Vec<(&str, &str)>) {
    let mut start = 0;
    let mut texts = memchr::memchr_iter(SEPARATOR, plaintext).map(|end| {
        let bytes = plaintext.get(std::mem::replace(&mut start, end + 1)..end).unwrap_or_default();
        std::str::from_utf8(bytes).unwrap_or("")
    });
    let source = texts.next().unwrap_or("");
    let mut fields = Vec::with_capacity(memchr::memchr_iter(SEPARATOR, plaintext).count() / 2);
    fields.extend(std::iter::from_fn(|| Some((texts.next()?, texts.next()?))));
    (source, fields)
}

fn leaf_text(leaf: &Value) -> Cow<'_, str> {
    match leaf {
        Value::String(text) => Cow::Borrowed(text),
        // Some servers write the id 13 as 13.0.
        Value::Number(number) if number.is_f64() => {
            number.as_f64().unwrap_or(0.0).to_string().into()
        }
        other => other.to_string().into(),
    }
}

impl Plaintext {
    fn new(source: &str, limit: usize) -> Self {
        let mut bytes = Vec::with_capacity(limit.min(512));
        bytes.extend_from_slice(source.as_bytes());
        bytes.push(SEPARATOR);
        Self { bytes, limit, is_partial: false }
    }

    /// Adds a field. One that does not fit is cut after a word, and marked so that it equals nothing.
    fn push(&mut self, path: &str, text: &str) {
        let room = self.limit.saturating_sub(self.bytes.len() + path.len());
        let (mut text, mut mark) = (text, "");
        if text.len() > room {
            self.is_partial = true;
            // Half of the room is left for the fields that follow.
            let start = text.get(..text.floor_char_boundary(room / 2)).unwrap_or("");
            let Some((words, _)) = start.rsplit_once(char::is_whitespace) else { return };
            (text, mark) = (words, " \0");
        }
        if !text.is_empty() {
            self.bytes.extend_from_slice(path.as_bytes());
            self.bytes.push(SEPARATOR);
            self.bytes.extend_from_slice(text.as_bytes());
            self.bytes.extend(mark.bytes().chain([SEPARATOR]));
        }
    }

    /// Adds the fields of a reply. A part that is JSON as text counts as that JSON.
    fn push_parts(
        &mut self,
        parts: &[Cow<'_, Value>],
        is_wanted: &dyn Fn(&str) -> bool,
        stops_when_cut: bool,
    ) {
        let mut previous = 0..0;
        for part in parts {
            let (start, was_partial) = (self.bytes.len(), self.is_partial);
            let push = |into: &mut Self, path: &str, text: &str| {
                if is_wanted(path) {
                    into.push(path, text);
                }
                !(into.is_partial && (stops_when_cut || into.bytes.len() + MIN_ROOM > into.limit))
            };
            if !part
                .as_str()
                .is_some_and(|text| walk_text(text, &mut |path, text| push(self, path, text)))
            {
                self.bytes.truncate(start);
                self.is_partial = was_partial;
                walk_value(part, &mut |path, text| push(self, path, text));
            }
            // MCP servers send a result both as text and as structured content.
            if self.bytes.get(previous.clone()) == self.bytes.get(start..) {
                self.bytes.truncate(start);
            } else {
                previous = start..self.bytes.len();
            }
        }
    }
}
