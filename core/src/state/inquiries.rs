//! Questions about tasks that replicas put to each other, since each has only its own audit log.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::change::StateOperation;
use super::{Change, Key, Namespace, State};
use crate::id::{Name, ReplicaId, Time};

const MAX_QUESTIONS: usize = 32;
/// How long a question, an answer, or a replica's sign of life is kept.
const KEPT_FOR: Duration = Duration::from_secs(10);

/// The replicas that answer questions, and the open questions. Each comes with its expiry.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Inquiries {
    replicas: Vec<(ReplicaId, Time)>,
    questions: Vec<(Question, Time)>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Question {
    pub id: u64,
    pub asker: ReplicaId,
    pub task: String,
}

/// What one replica's log says about a task, as JSON.
#[derive(Clone, Serialize, Deserialize)]
pub struct Answer {
    pub json: String,
    pub(super) until: Time,
}

fn key() -> Key {
    Namespace::Inquiry.key(0)
}

impl Question {
    pub fn answer_key(&self, replica: ReplicaId) -> Key {
        Namespace::Inquiry.key(self.id ^ replica.0)
    }
}

impl Inquiries {
    pub(super) fn last_expiry(&self) -> Time {
        let times = self.replicas.iter().map(|it| it.1).chain(self.questions.iter().map(|it| it.1));
        times.max().unwrap_or_default()
    }
}

impl State {
    /// The other replicas that have lately said that they answer questions.
    pub fn other_replicas(&self, now: Time) -> Vec<ReplicaId> {
        let replicas = self.get::<Inquiries>(key(), now).into_iter().flat_map(|it| &it.replicas);
        replicas.filter(|(id, until)| *id != self.replica && now < *until).map(|it| it.0).collect()
    }

    pub fn questions_of_others(&self, now: Time) -> Vec<Question> {
        let questions = self.get::<Inquiries>(key(), now).into_iter().flat_map(|it| &it.questions);
        let open = questions.filter(|(it, until)| it.asker != self.replica && now < *until);
        open.map(|it| it.0.clone()).collect()
    }

    pub(super) fn inquire(&mut self, replica: ReplicaId, question: Option<&Question>, now: Time) {
        self.edit(key(), &Name::default(), now, |cell: &mut Option<Inquiries>| {
            let Inquiries { replicas, questions } = cell.get_or_insert_default();
            replicas.retain(|(id, until)| *id != replica && now < *until);
            replicas.push((replica, now + KEPT_FOR));
            questions.retain(|(_, until)| now < *until);
            questions.extend(question.map(|it| (it.clone(), now + KEPT_FOR)));
            questions.drain(..questions.len().saturating_sub(MAX_QUESTIONS));
        });
    }
}

impl Change {
    /// Says that the replica answers questions, and may put one to the others.
    pub fn inquire(replica: ReplicaId, question: Option<Question>) -> Self {
        Self::new(key(), StateOperation::Inquire(replica, question))
    }

    pub fn answer(question: &Question, replica: ReplicaId, json: String, now: Time) -> Self {
        Self::set(
            question.answer_key(replica),
            &Name::default(),
            Answer { json, until: now + KEPT_FOR },
        )
    }
}
