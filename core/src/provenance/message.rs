//! Turns the arguments and replies of a task into messages, and reads them again.

use std::borrow::Cow;
use std::sync::Arc;

use base64::Engine;
use base64::engine::general_purpose::STANDARD_NO_PAD;
use serde_json::Value;

use super::cache::CACHE;
use super::fields::{walk_text, walk_value};
use super::hidden;
use super::index::{IndexBuilder, MessageIndex};
use crate::call::{Call, Handle, WHOLE_BODY};
use crate::catalog::Limits;
use crate::chain::Chain;
use crate::field_path::{WHOLE_REPLY, for_each_argument};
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

/// With long paths, a small reply could take much more memory once it has been read.
const MAX_UNREAD_INDEX_BYTES: usize = 1 << 20;
/// The context in which an approval's values are encrypted.
const APPROVAL: &str = "approved values";

/// One part of a reply. A text that is JSON counts as that JSON.
#[derive(Clone, Copy)]
pub enum ReplyValue<'a> {
    Text(&'a str),
    Json(&'a Value),
}

impl<'a> From<&'a Value> for ReplyValue<'a> {
    fn from(value: &'a Value) -> Self {
        value.as_str().map_or(Self::Json(value), Self::Text)
    }
}

/// Makes the changes that add to the values of one task.
#[derive(Clone)]
pub struct TaskRecorder {
    keys: Arc<Keys>,
    task: Digest,
    account: Name,
    task_limit: usize,
    origin_limit: usize,
}

/// A message that is being written: its source, and then the path and the text of each field.
struct Draft<'a> {
    source: &'a str,
    /// Empty until there is a field.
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
        self.add(MessageKind::Request, Draft::new("", 0), self.task_limit)
    }

    /// Records what a caller sends to `capability`. Except for a [`MessageKind::Request`], a second message
    /// has the other forms in which a server could read it: keys that hold data, a body that is not in the
    /// arguments, and escapes. These vouch for nothing.
    pub(crate) fn record_call(
        &self,
        kind: MessageKind,
        capability: &str,
        call: &Call,
        changes: &mut impl Extend<Change>,
    ) {
        let draft = || Draft::new(capability, self.task_limit / 2);
        let (mut sent, mut forms) = (draft(), (kind != MessageKind::Request).then(draft));
        for args in [&call.args, &call.answers] {
            for_each_argument(args, false, &mut |path, leaf| {
                sent.push(path, &leaf_text(leaf));
                if let Some((forms, text)) = forms.as_mut().zip(leaf.as_str()) {
                    forms.push_decodings(path, text);
                }
            });
        }
        changes.extend([self.add(kind, sent, self.task_limit)]);
        let Some(mut forms) = forms else { return };
        for args in [&call.args, &call.answers] {
            hidden::for_each_data_key(args, &mut |key, is_data| {
                if is_data {
                    forms.push("*", key);
                }
                forms.push_decodings("*", key);
            });
        }
        for text in hidden::texts_in(&call.unread_body) {
            forms.push(WHOLE_BODY, text);
            forms.push_decodings(WHOLE_BODY, text);
        }
        if !forms.bytes.is_empty() || forms.is_partial {
            changes.extend([self.add(MessageKind::AgentCall, forms, self.task_limit)]);
        }
    }

    /// Records a reply. `source` is its capability, or the [`TaskRecorder::task_source`] of a reply that
    /// was fetched later. `is_trusted` says which fields a rule may need, and is `None` if none can.
    pub(crate) fn record_reply(
        &self,
        source: &str,
        parts: &[ReplyValue<'_>],
        has_succeeded: bool,
        is_trusted: Option<&dyn Fn(&str) -> bool>,
    ) -> Vec<Change> {
        let collect = |limit: usize, is_wanted: &dyn Fn(&str) -> bool, is_all_or_nothing: bool| {
            let mut text = Draft::new(source, limit);
            text.push_parts(parts, is_wanted, is_all_or_nothing);
            text
        };
        let kind = if has_succeeded { MessageKind::Reply } else { MessageKind::FailedReply };
        // What only explains a refusal may fill half of the room, and one such reply an eighth.
        let (full, half, eighth) = (self.task_limit, self.task_limit / 2, self.task_limit / 8);
        let is_trusted = is_trusted.filter(|_| has_succeeded);
        if let [ReplyValue::Text(text)] = parts
            && (1..=UNREAD_REPLY_BYTES.min(eighth)).contains(&text.len())
        {
            let end = &[SEPARATOR];
            let unread = [source.as_bytes(), end, UNREAD.as_bytes(), end, text.as_bytes(), end];
            let limit = if is_trusted.is_some() { full } else { half };
            return vec![self.add_message(TaskMessage::new(kind, &unread), limit, false)];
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
        let mut text = Draft::new(capability, self.task_limit);
        text.push("", task_source);
        self.add(MessageKind::TaskStart, text, self.task_limit)
    }

    /// Records the values that a person approved, each under the rule that asked.
    pub(crate) fn record_approval<'a>(
        &self,
        approval: &str,
        values: impl IntoIterator<Item = (&'a str, &'a str)>,
    ) -> Change {
        let mut text = Draft::new(approval, self.task_limit / 8);
        for (rule, value) in values {
            text.push(rule, value);
        }
        // Until it is answered, the request for approval keeps this change in the journal.
        let sealed = self.keys.seal(APPROVAL, &STANDARD_NO_PAD.encode(&text.bytes));
        text.bytes = sealed.unwrap_or_default().into_bytes();
        self.add(MessageKind::Approval, text, self.task_limit)
    }

    fn add(&self, kind: MessageKind, text: Draft<'_>, task_limit: usize) -> Change {
        self.add_message(TaskMessage::new(kind, &[&text.bytes]), task_limit, text.is_partial)
    }

    fn add_message(&self, message: TaskMessage, task_limit: usize, is_partial: bool) -> Change {
        let addition =
            Addition { message, task_limit, origin_limit: self.origin_limit, is_partial };
        Change::add_values(self.key(), &self.account, addition)
    }

    /// Reads a message, unless the cache has it. Returns `None` if it has no text.
    pub(super) fn open(&self, message: &TaskMessage) -> Option<MessageIndex> {
        let read = || match message.kind {
            MessageKind::Gap => None,
            MessageKind::Approval => {
                let text = self.keys.unseal(APPROVAL, str::from_utf8(&message.bytes).ok()?)?;
                Some(read_fields(&STANDARD_NO_PAD.decode(text).ok()?))
            }
            _ => Some(read_fields(&message.bytes)),
        };
        match message.id {
            Some(id) => CACHE.get_or_read(id, read),
            None => read(),
        }
    }
}

fn read_fields(message: &[u8]) -> MessageIndex {
    let mut start = 0;
    let mut texts = memchr::memchr_iter(SEPARATOR, message).map(|end| {
        let bytes = message.get(std::mem::replace(&mut start, end + 1)..end).unwrap_or_default();
        std::str::from_utf8(bytes).unwrap_or("")
    });
    let source = texts.next().unwrap_or("");
    let mut index = IndexBuilder::with_capacity(message.len());
    while let Some((path, text)) = texts.next().zip(texts.next()) {
        let mut push = |path: &str, text: &str| {
            index.push(path, text);
            index.size() < MAX_UNREAD_INDEX_BYTES
        };
        if path != UNREAD {
            index.push(path, text);
        } else if !walk_text(text, &mut push) {
            index = IndexBuilder::with_capacity(message.len());
            index.push(WHOLE_REPLY, text);
        }
    }
    index.build(source)
}

fn leaf_text(leaf: &Value) -> Cow<'_, str> {
    match leaf {
        Value::String(text) => Cow::Borrowed(text),
        // Some servers write the id 13 as 13.0.
        Value::Number(number) if number.is_f64() => {
            number.as_f64().unwrap_or(0.0).to_string().into()
        }
        Value::Number(number) => number.to_string().into(),
        other => other.to_string().into(),
    }
}

impl<'a> Draft<'a> {
    fn new(source: &'a str, limit: usize) -> Self {
        Self { source, bytes: Vec::new(), limit, is_partial: false }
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
            if self.bytes.is_empty() {
                let size = self.source.len() + path.len() + text.len() + 3;
                self.bytes.reserve_exact(size.max(MIN_ROOM));
                self.bytes.extend_from_slice(self.source.as_bytes());
                self.bytes.push(SEPARATOR);
            }
            self.bytes.extend_from_slice(path.as_bytes());
            self.bytes.push(SEPARATOR);
            self.bytes.extend_from_slice(text.as_bytes());
            self.bytes.extend(mark.bytes().chain([SEPARATOR]));
        }
    }

    fn push_decodings(&mut self, path: &str, text: &str) {
        if text.len() > self.limit {
            self.is_partial = true;
        } else {
            hidden::for_each_decoding(text, &mut |decoded| self.push(path, decoded));
        }
    }

    /// Adds the fields of a reply.
    fn push_parts(
        &mut self,
        parts: &[ReplyValue<'_>],
        is_wanted: &dyn Fn(&str) -> bool,
        stops_when_cut: bool,
    ) {
        let mut previous = 0..0;
        for part in parts {
            let (length, was_partial) = (self.bytes.len(), self.is_partial);
            let push = |into: &mut Self, path: &str, text: &str| {
                if is_wanted(path) {
                    into.push(path, text);
                }
                !(into.is_partial && (stops_when_cut || into.bytes.len() + MIN_ROOM > into.limit))
            };
            match part {
                ReplyValue::Json(value) => {
                    walk_value(value, &mut |path, text| push(self, path, text))
                }
                ReplyValue::Text(text) => {
                    if !walk_text(text, &mut |path, text| push(self, path, text)) {
                        self.bytes.truncate(length);
                        self.is_partial = was_partial;
                        push(self, WHOLE_REPLY, text);
                    }
                }
            }
            let start = length.max(self.source.len() + 1).min(self.bytes.len());
            // MCP servers send a result both as text and as structured content.
            if self.bytes.get(previous.clone()) == self.bytes.get(start..) {
                self.bytes.truncate(start);
            } else {
                previous = start..self.bytes.len();
            }
        }
    }
}
