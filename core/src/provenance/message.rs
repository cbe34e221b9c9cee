//! Turns the arguments and replies of a task into encrypted messages, and reads them again.

use std::borrow::Cow;
use std::sync::{Arc, LazyLock};

use base64::Engine;
use base64::engine::general_purpose::STANDARD_NO_PAD;
use regex::{Captures, Regex};
use serde_json::Value;

use crate::call::{Call, Handle, WHOLE_BODY};
use crate::catalog::Limits;
use crate::chain::Chain;
use crate::field_path::{for_each_argument, for_each_field, is_field_name};
use crate::id::Name;
use crate::json::Object;
use crate::keys::{Digest, Keys};
use crate::state::{Addition, Change, Key, MessageKind, Namespace, TaskMessage};
use crate::text::to_nfkc;

/// Separates the texts in a message. UTF-8 never has this byte.
const SEPARATOR: u8 = 0xff;
/// Of a reply above this size, the fields that a rule trusts are kept apart from the rest, so that
/// they are not the ones left out.
const LARGE_REPLY_BYTES: usize = 32 << 10;
/// A shorter run of base64 characters is more likely a word than an encoded address.
const MIN_BASE64_LEN: usize = 12;

/// Makes the changes that add to the values of one task.
#[derive(Clone)]
pub struct TaskRecorder {
    keys: Arc<Keys>,
    task: Digest,
    origin: Name,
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
            origin: chain.origin.clone(),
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
        for args in [&call.args, &call.answers] {
            for_each_argument(args, false, &mut |path, leaf| {
                text.push_decoded(path, leaf.as_str().unwrap_or(""));
            });
            text.push_data_keys(args);
        }
        let chunks = call.unread_body.utf8_chunks().map(|chunk| chunk.valid());
        for chunk in chunks
            .filter(|chunk| chunk.len() >= MIN_BASE64_LEN || chunk.len() == call.unread_body.len())
        {
            text.push(WHOLE_BODY, chunk);
            text.push_decoded(WHOLE_BODY, chunk);
        }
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
        let collect = |limit: usize, is_wanted: &dyn Fn(&str) -> bool| {
            let mut text = Plaintext::new(source, limit);
            for part in parts {
                for_each_field(part, &mut |path, leaf| {
                    if is_wanted(path) {
                        text.push(path, &leaf_text(leaf));
                    }
                });
            }
            text
        };
        let kind = if has_succeeded { MessageKind::Reply } else { MessageKind::FailedReply };
        // What only explains a refusal may fill half of the room, and one such reply an eighth.
        let (full, half, eighth) = (self.task_limit, self.task_limit / 2, self.task_limit / 8);
        let Some(is_trusted) = is_trusted.filter(|_| has_succeeded) else {
            return vec![self.add(kind, collect(eighth, &|_| true), half)];
        };
        let whole = collect(LARGE_REPLY_BYTES.min(eighth), &|_| true);
        if !whole.is_partial {
            return vec![self.add(kind, whole, full)];
        }
        let (trusted, others) =
            (collect(half, is_trusted), collect(eighth, &|path| !is_trusted(path)));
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
        Change::add_values(self.key(), &self.origin, addition)
    }

    /// Decrypts a message.
    pub(super) fn open(&self, message: &TaskMessage) -> Option<Vec<u8>> {
        self.keys.unseal_for_task(self.task, &message.sealed)
    }
}

/// The source of a decrypted message, and the path and the text of each of its fields.
pub(super) fn read_fields(plaintext: &[u8]) -> (&str, Vec<(&str, &str)>) {
    let mut texts = plaintext.utf8_chunks().map(|chunk| chunk.valid());
    let source = texts.next().unwrap_or("");
    (source, std::iter::from_fn(|| Some((texts.next()?, texts.next()?))).collect())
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
        let mut bytes = Vec::with_capacity(512);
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
            for part in
                [path.as_bytes(), &[SEPARATOR], text.as_bytes(), mark.as_bytes(), &[SEPARATOR]]
            {
                self.bytes.extend_from_slice(part);
            }
        }
    }

    /// Adds what `text` becomes once its escapes and its base64 are decoded, if that is different.
    fn push_decoded(&mut self, path: &str, text: &str) {
        if text.len() > self.limit {
            self.is_partial = true;
            return;
        }
        if !text.is_ascii() || text.bytes().any(|byte| matches!(byte, b'%' | b'\\' | b'&')) {
            let decoded = unescape(&unescape(text));
            if decoded != text {
                self.push(path, &decoded);
            }
        }
        let runs = text.as_bytes().split(|b| !b.is_ascii_alphanumeric() && !b"+/-_".contains(b));
        for run in runs.filter(|run| run.len() >= MIN_BASE64_LEN) {
            let standard = String::from_utf8_lossy(run).replace('-', "+").replace('_', "/");
            if let Ok(Ok(decoded)) = STANDARD_NO_PAD.decode(standard).map(String::from_utf8) {
                self.push(path, &decoded);
            }
        }
    }

    fn push_data_keys(&mut self, members: &Object) {
        let mut pending = vec![];
        let mut visit = |members| {
            let members: &Object = members;
            for key in members.keys().filter(|key| !is_field_name(key)) {
                self.push("*", key);
            }
            members.values().filter(|member| member.is_object() || member.is_array())
        };
        pending.extend(visit(members));
        while let Some(value) = pending.pop() {
            match value {
                Value::Object(members) => pending.extend(visit(members)),
                Value::Array(elements) => pending.extend(elements),
                _ => {}
            }
        }
    }
}

/// Decodes the escapes of URLs, JSON and HTML, and normalizes Unicode.
fn unescape(text: &str) -> String {
    static ESCAPE: LazyLock<Option<Regex>> = LazyLock::new(|| {
        Regex::new(
            r"\\u([0-9a-fA-F]{4})|\\x([0-9a-fA-F]{2})|&#[xX]([0-9a-fA-F]{1,6});|&#([0-9]{1,7});",
        )
        .ok()
    });
    let text = percent_encoding::percent_decode_str(text).decode_utf8_lossy();
    let Some(escape) = ESCAPE.as_ref() else { return text.into_owned() };
    let decoded = escape.replace_all(&text, |found: &Captures<'_>| {
        let digits = found.iter().skip(1).flatten().next().map_or("", |digits| digits.as_str());
        let code = u32::from_str_radix(digits, if found.get(4).is_some() { 10 } else { 16 });
        code.ok().and_then(char::from_u32).map(String::from).unwrap_or_default()
    });
    to_nfkc(&decoded).into_owned()
}
