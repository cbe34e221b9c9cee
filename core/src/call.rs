//! The protocol-independent form of a request, on which decisions are made.

use std::sync::Arc;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::catalog::Method;
use crate::id::Name;
use crate::json::Object;
use crate::sources::ValueSource;
use crate::value::TracedValue;

/// The argument for an HTTP body that has no named members: a JSON list, or the media type of an upload.
pub const WHOLE_BODY: &str = "_body";
/// The prefix for a body member whose value differs from that of the path variable with the same
/// name.
pub const IN_BODY: &str = "body.";
/// The argument in which a subscription or a completion names what it is about.
pub const ABOUT: &str = "about";

/// A decoded request.
#[derive(Debug, Clone)]
pub struct Call {
    pub operation: Operation,
    /// The method that the request named on the wire, for the audit log.
    pub label: String,
    pub args: Object,
    /// The names of the arguments from a path, a query or a form, where every value is text.
    pub text_args: Vec<String>,
    /// False when `args` does not capture all that the request means, as with free text.
    pub matchable: bool,
    /// Identifies the request's content beyond `label` and `args`, such as a file's bytes.
    pub content_id: String,
    /// Things at the upstream that the request refers to. They must be the caller's.
    pub handles: Vec<Handle>,
    /// The resources or prompts that a subscription or a completion is about. Each is decided as if
    /// it were read.
    pub implied_reads: Vec<Call>,
    /// The call stands for a prompt or a resource with any arguments, as the topic of a completion
    /// does.
    pub lacks_arguments: bool,
    /// The caller's answers to questions from the server.
    pub answers: Object,
    /// The call cancels a task, or changes what the task does next or where it reports.
    pub changes_a_task: bool,
    /// The arguments that the server's own schema marks as secret.
    pub marked_secret: Vec<String>,
    /// Whether a pinned tool is known to be as it was reviewed.
    pub pin_check: PinCheck,
    /// Chain tokens found in the body.
    pub tokens: Vec<String>,
    /// What the request sends besides `args`, such as an upload. A server could read values from it.
    pub unread_body: Bytes,
    pub value_tracing: ValueTracing,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum PinCheck {
    /// The tool is unchanged, or has no pin.
    Passed,
    Changed,
    /// The server did not list its tools when it was asked.
    NotListed,
}

/// How the sources of a call's values are found.
#[derive(Debug, Clone)]
pub enum ValueTracing {
    /// They are looked up in the call's task.
    Live,
    /// The call is replayed from a record that has these sources.
    Recorded(Vec<ValueSource>),
    /// The arguments are made up. An end user could have named any of them, so they count as vouched
    /// for, except the `untrusted` values, which are looked up.
    Assumed { untrusted: Vec<TracedValue> },
}

/// The kind of operation that a request performs.
#[derive(Debug, Clone, PartialEq)]
pub enum Operation {
    /// Uses a capability.
    Invoke(Method),
    /// A handshake, a list or a card. The decision depends only on the caller.
    Discover,
    /// Reads or cancels a task that an earlier call opened.
    FollowUp,
}

impl Call {
    pub fn new(operation: Operation, label: impl Into<String>) -> Self {
        Self {
            operation,
            label: label.into(),
            args: Object::new(),
            text_args: Vec::new(),
            matchable: true,
            content_id: String::new(),
            handles: Vec::new(),
            implied_reads: Vec::new(),
            lacks_arguments: false,
            answers: Object::new(),
            changes_a_task: false,
            marked_secret: Vec::new(),
            pin_check: PinCheck::Passed,
            tokens: Vec::new(),
            unread_body: Bytes::new(),
            value_tracing: ValueTracing::Live,
        }
    }

    /// Stands in for a request that could not be decoded, so that its chain can be recorded.
    pub fn unreadable() -> Self {
        Self::new(Operation::Discover, "")
    }

    pub fn invoke(method: &str, args: Object) -> Self {
        Self { args, ..Self::new(Operation::Invoke(Method::Named(method.to_owned())), method) }
    }
}

/// An id of something that lives at the upstream and has an owner.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Handle {
    pub kind: HandleKind,
    pub id: String,
}

/// The kind of thing that a handle names.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum HandleKind {
    Task,
    /// A conversation. A caller may choose its id, and the first to use one owns it.
    Context,
    /// An MCP session. It belongs to the direct caller, whichever chain that is serving.
    Session,
    /// Something that the upstream asked its caller, who may answer once.
    Question,
    /// A request of the caller's whose response will come on another stream.
    Request,
    /// Permission to send a call again, with answers, without it counting twice.
    Round,
}

impl HandleKind {
    pub(crate) fn with_id(self, id: &str) -> Handle {
        Handle { kind: self, id: id.to_owned() }
    }

    /// Whether the handle belongs to the direct caller. The other kinds belong to a whole chain of
    /// callers and its subject.
    pub(crate) fn belongs_to_caller(self) -> bool {
        matches!(self, Self::Session | Self::Question | Self::Request)
    }

    pub fn as_str(self) -> &'static str {
        match self {
            Self::Task => "task",
            Self::Context => "context",
            Self::Session => "session",
            Self::Question => "question",
            Self::Request => "request",
            Self::Round => "round",
        }
    }
}

/// An agent whose credential was accepted.
#[derive(Debug, Clone)]
pub struct Caller {
    pub agent: Name,
    /// The end user. It is used only if this call starts a chain.
    pub user: User,
    /// For a hosted agent, the host whose credential it came with.
    pub host: Option<Name>,
}

impl Caller {
    pub fn new(agent: Name, user: User) -> Self {
        Self { agent, user, host: None }
    }

    /// The agent that presented the credential. A process shares its sessions among its agents.
    pub fn credential_holder(&self) -> &Name {
        self.host.as_ref().unwrap_or(&self.agent)
    }
}

/// The end user that a chain acts for.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct User {
    pub subject: Option<Name>,
    pub claims: Arc<Object>,
    /// The user's own token. It is kept only if some agent has `token_exchange`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub token: Option<UserToken>,
}

/// A secret that is left out of debug output.
#[derive(Clone, Serialize, Deserialize)]
pub struct UserToken(pub Arc<str>);

impl std::fmt::Debug for UserToken {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        out.write_str("[secret]")
    }
}

impl From<Name> for Caller {
    fn from(agent: Name) -> Self {
        Self::new(agent, User::default())
    }
}

/// An end user as a test or a search describes one.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct EndUser {
    pub subject: Option<String>,
    pub claims: Object,
}

impl From<&EndUser> for User {
    fn from(user: &EndUser) -> Self {
        Self {
            subject: user.subject.as_deref().map(Into::into),
            claims: Arc::new(user.claims.clone()),
            token: None,
        }
    }
}
