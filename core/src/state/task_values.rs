//! What a task has been told and has sent, kept for `provenance` rules.
//!
//! These cells hold redacted values too. They are never journaled, and a store encrypts any that it saves.

use std::hash::BuildHasher;
use std::num::NonZeroU64;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use base64::Engine;
use base64::engine::general_purpose::STANDARD_NO_PAD;
use ecow::EcoVec;
use serde::{Deserialize, Serialize};

use super::{CellContent, Change, Key, Namespace, Pool, State, StateOperation};
use crate::id::{Name, Time};

/// How long a task's values are kept after its last call.
const KEPT_FOR: Duration = Duration::from_secs(24 * 3600);

/// The size of one unit of the origin's quota.
pub const UNIT_BYTES: usize = 4096;
/// What a message costs in memory besides its bytes.
const MESSAGE_OVERHEAD: usize = 96;
/// A message that repeats one of the latest few is not kept again, so polling takes no room.
const COMPARED_MESSAGES: usize = 16;

/// The messages of one task, in the order in which the gateway saw them.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct TaskValues {
    /// Shared, so that a call can search them without holding the state's lock.
    pub messages: EcoVec<TaskMessage>,
    /// Whether something was left out for lack of room.
    pub is_partial: bool,
    /// Whether `messages` has a [`MessageKind::Gap`].
    has_gap: bool,
    bytes: usize,
    pub(super) until: Time,
    /// See [`Entry::listed_expiry`](super::Entry::listed_expiry).
    #[serde(skip)]
    pub(super) listed_expiry: Time,
}

/// The values of one request or reply.
#[derive(Clone, Serialize, Deserialize)]
#[serde(from = "StoredMessage")]
pub struct TaskMessage {
    pub kind: MessageKind,
    #[serde(serialize_with = "to_base64")]
    pub bytes: Arc<[u8]>,
    /// Tells most messages apart without a look at their bytes.
    #[serde(skip)]
    hash: u32,
    /// Unique in this process. A message from Redis has none, since it is read anew for each call.
    #[serde(skip)]
    pub id: Option<NonZeroU64>,
}

#[derive(Deserialize)]
struct StoredMessage {
    kind: MessageKind,
    #[serde(default, deserialize_with = "from_base64")]
    bytes: Option<Vec<u8>>,
}

impl TaskMessage {
    /// A message whose bytes are `parts`, one after the other.
    pub(crate) fn new(kind: MessageKind, parts: &[&[u8]]) -> Self {
        Self { id: next_id(), ..Self::without_id(kind, parts) }
    }

    fn without_id(kind: MessageKind, parts: &[&[u8]]) -> Self {
        // Filled in place, since an `Arc` made from a `Vec` would copy a reply a second time.
        let size = parts.iter().map(|part| part.len()).sum();
        let mut bytes: Arc<[u8]> = std::iter::repeat_n(0, size).collect();
        let mut room = Arc::make_mut(&mut bytes);
        for part in parts {
            room.split_off_mut(..part.len()).unwrap_or_default().copy_from_slice(part);
        }
        let hash = foldhash::fast::FixedState::default().hash_one(&bytes) as u32;
        Self { kind, bytes, hash, id: None }
    }
}

fn next_id() -> Option<NonZeroU64> {
    static NEXT_ID: AtomicU64 = AtomicU64::new(1);
    NonZeroU64::new(NEXT_ID.fetch_add(1, Ordering::Relaxed))
}

impl From<StoredMessage> for TaskMessage {
    fn from(StoredMessage { kind, bytes }: StoredMessage) -> Self {
        let (kind, bytes) = bytes.map_or((MessageKind::Gap, Vec::new()), |bytes| (kind, bytes));
        Self::without_id(kind, &[&bytes])
    }
}

impl PartialEq for TaskMessage {
    fn eq(&self, other: &Self) -> bool {
        (self.kind, self.hash) == (other.kind, other.hash) && self.bytes == other.bytes
    }
}

/// Whose values a message holds.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum MessageKind {
    /// The origin's message to an agent.
    Request,
    /// The origin's own call of a tool, which may store or echo the values.
    DirectRequest,
    /// The call of any other agent.
    AgentCall,
    Reply,
    FailedReply,
    /// Names the capability whose call began a task at an agent, for replies that are fetched later.
    TaskStart,
    /// Values that a person approved.
    Approval,
    /// Something that was sent is missing here, so no later reply can be trusted.
    Gap,
}

/// A message to add to a task, and the limits under which it is added.
#[derive(Clone, Serialize, Deserialize)]
pub struct Addition {
    pub message: TaskMessage,
    /// The size that the task's values may have with this message.
    pub task_limit: usize,
    pub origin_limit: usize,
    /// Whether some of the message's values were left out.
    pub is_partial: bool,
}

impl TaskValues {
    pub(super) fn weight(&self) -> usize {
        self.bytes.div_ceil(UNIT_BYTES).max(1)
    }

    fn add(&mut self, addition: &Addition, now: Time) {
        let Addition { message, task_limit, is_partial, .. } = addition;
        self.until = now + KEPT_FOR;
        let size = message.bytes.len() + MESSAGE_OVERHEAD;
        let is_new = !message.bytes.is_empty()
            && self.messages.iter().rev().take(COMPARED_MESSAGES).all(|known| known != message);
        let fits = !is_new || self.bytes + size <= *task_limit;
        if is_new && fits {
            self.bytes += size;
            self.messages.push(message.clone());
        }
        if *is_partial || !fits {
            self.is_partial = true;
            if matches!(message.kind, MessageKind::AgentCall | MessageKind::DirectRequest) {
                self.add_gap();
            }
        }
    }

    fn add_gap(&mut self) {
        if !std::mem::replace(&mut self.has_gap, true) {
            let gap = TaskMessage::new(MessageKind::Gap, &[]);
            self.messages.push(gap);
        }
    }

    pub(super) fn remove(&mut self, message: &TaskMessage) {
        self.messages.retain(|known| known != message);
    }
}

impl State {
    /// Gives ids to the messages that an earlier process saved, so that they can be cached.
    pub fn adopt_task_values(&mut self, now: Time) {
        let keys: Vec<_> = self.keys().filter(|it| it.namespace == Namespace::TaskValues).collect();
        for key in keys {
            self.amend(key, now, |values: &mut TaskValues| {
                values.messages.make_mut().iter_mut().for_each(|it| it.id = next_id());
            });
        }
        self.changed_keys.clear();
    }

    pub(super) fn add_values(&mut self, key: Key, account: &Name, addition: &Addition, now: Time) {
        let quota = addition.origin_limit.div_ceil(UNIT_BYTES);
        let mut is_known = false;
        self.amend(key, now, |values: &mut TaskValues| {
            values.add(addition, now);
            is_known = true;
        });
        if !is_known {
            let mut values = TaskValues::default();
            // Every task begins with a call of its account, so the start of this one has been dropped.
            if !matches!(addition.message.kind, MessageKind::Request | MessageKind::DirectRequest) {
                values.is_partial = true;
                values.add_gap();
            }
            values.add(addition, now);
            let charged = self.account_to_charge(Pool::TaskValues, account, quota);
            self.set_cell(key, &charged, values.into_cell(), now);
        }
        self.evict_to_quota(Pool::TaskValues, account, quota, now);
    }
}

impl Change {
    /// Adds a message to the values of a task.
    pub(crate) fn add_values(key: Key, account: &Name, addition: Addition) -> Self {
        Self::charged(key, account, StateOperation::AddValues(addition))
    }

    /// The change that takes back the message which this change adds, if it adds one.
    pub fn remove_added_values(&self) -> Option<Self> {
        let StateOperation::AddValues(addition) = &self.operation else { return None };
        Some(Self::new(self.key, StateOperation::RemoveValues(addition.message.clone())))
    }
}

fn to_base64<S: serde::Serializer>(bytes: &[u8], serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_str(&STANDARD_NO_PAD.encode(bytes))
}

fn from_base64<'de, D: serde::Deserializer<'de>>(
    deserializer: D,
) -> Result<Option<Vec<u8>>, D::Error> {
    let bytes = STANDARD_NO_PAD.decode(String::deserialize(deserializer)?);
    bytes.map(Some).map_err(serde::de::Error::custom)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::state::quota::MAX_RELISTED;

    #[test]
    fn a_stored_message_without_its_bytes_is_a_gap() {
        let read = |json| serde_json::from_str::<TaskMessage>(json).unwrap().kind;
        assert_eq!(read(r#"{"kind": "agent_call", "bytes": ""}"#), MessageKind::AgentCall);
        assert_eq!(read(r#"{"kind": "agent_call"}"#), MessageKind::Gap);
    }

    fn key(task: u64) -> Key {
        Namespace::TaskValues.key(task)
    }

    fn call(state: &mut State, task: u64, room: usize, now: Time) {
        let addition = Addition {
            message: TaskMessage::new(MessageKind::Request, &[b"hello"]),
            task_limit: UNIT_BYTES,
            origin_limit: room * UNIT_BYTES,
            is_partial: false,
        };
        state.add_values(key(task), &"web".into(), &addition, now);
    }

    /// A state with room for three tasks, in which each of `tasks` makes a call, an hour after the last.
    fn after_calls_of(tasks: &[u64]) -> State {
        let mut state = State::default();
        for (hour, task) in (0..).zip(tasks) {
            call(&mut state, *task, 3, at_hour(hour));
        }
        state
    }

    fn at_hour(hour: u64) -> Time {
        Time(0) + Duration::from_secs(3600 * hour)
    }

    #[test]
    fn the_task_that_has_been_idle_longest_makes_room() {
        let state = after_calls_of(&[1, 2, 3, 2, 1, 4]);
        assert_eq!(state.keys().collect::<Vec<_>>(), [1, 2, 4].map(key));
        assert_eq!(state.used_by(Pool::TaskValues, &"web".into()), 3);
    }

    #[test]
    fn a_lowered_limit_applies_at_the_next_call() {
        let mut state = after_calls_of(&[1, 2, 3]);
        call(&mut state, 2, 1, at_hour(3));
        assert_eq!(state.keys().collect::<Vec<_>>(), [key(2)]);
    }

    #[test]
    fn finding_the_idlest_of_many_tasks_is_spread_over_calls() {
        let (mut state, room) = (State::default(), MAX_RELISTED + 10);
        let tasks = 0..room as u64;
        for (time, task) in (0..).zip(tasks.clone().chain(tasks.rev())) {
            call(&mut state, task, room, Time(time));
        }
        call(&mut state, u64::MAX, room, at_hour(1));
        assert_eq!(state.keys().count(), room + 1);
        call(&mut state, u64::MAX, room, at_hour(1));
        assert_eq!(state.keys().count(), room);
        assert!(state.entry(key(room as u64 - 1)).is_none());
    }

    #[test]
    fn a_task_is_swept_a_day_after_its_last_call() {
        let mut state = after_calls_of(&[1, 2, 1]);
        state.sweep(at_hour(25));
        assert_eq!(state.keys().collect::<Vec<_>>(), [key(1)]);
        state.sweep(at_hour(26));
        assert_eq!(state.keys().count(), 0);
        assert_eq!(state.used_by(Pool::TaskValues, &"web".into()), 0);
    }
}
