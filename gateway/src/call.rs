//! The protocol-independent form of a request, on which decisions are made.

use crate::config::Method;
use crate::json::Object;

/// The argument for an HTTP body that has no named members: a JSON list, or the media type of an upload.
pub(crate) const WHOLE_BODY: &str = "_body";
/// The prefix for a body member whose value differs from that of the path variable with the same
/// name.
pub(crate) const IN_BODY: &str = "body.";
/// The argument in which a subscription or a completion names what it is about.
pub(crate) const ABOUT: &str = "about";

/// A decoded request.
#[derive(Debug, Clone)]
pub(crate) struct Call {
    pub(crate) operation: Operation,
    /// The method that the request named on the wire, for the audit log.
    pub(crate) label: String,
    pub(crate) args: Object,
    /// The names of the arguments from a path, a query or a form, where every value is text.
    pub(crate) text_args: Vec<String>,
    /// False when `args` does not capture all that the request means, as with free text.
    pub(crate) matchable: bool,
    /// Identifies the request's content beyond `label` and `args`, such as a file's bytes.
    pub(crate) content_id: String,
    /// Things at the upstream that the request refers to. They must be the caller's.
    pub(crate) handles: Vec<Handle>,
    /// The resources or prompts that a subscription or a completion is about. Each is decided as if
    /// it were read.
    pub(crate) implied_reads: Vec<Call>,
    /// The call stands for a prompt or a resource with any arguments, as the topic of a completion
    /// does.
    pub(crate) lacks_arguments: bool,
    /// The caller's answers to questions from the server.
    pub(crate) answers: Object,
    /// The call cancels a task, or changes what the task does next or where it reports.
    pub(crate) changes_a_task: bool,
    /// The arguments that the server's own schema marks as secret.
    pub(crate) marked_secret: Vec<String>,
    /// Chain tokens found in the body.
    pub(crate) tokens: Vec<String>,
}

/// The kind of operation that a request performs.
#[derive(Debug, Clone, PartialEq)]
pub(crate) enum Operation {
    /// Uses a capability.
    Invoke(Method),
    /// A handshake, a list or a card. The decision depends only on the caller.
    Discover,
    /// Reads or cancels a task that an earlier call opened.
    FollowUp,
}

impl Call {
    pub(crate) fn new(operation: Operation, label: impl Into<String>) -> Self {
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
            tokens: Vec::new(),
        }
    }

    /// Stands in for a request that could not be decoded, so that its chain can be recorded.
    pub(crate) fn unreadable() -> Self {
        Self::new(Operation::Discover, "")
    }

    pub(crate) fn invoke(method: &str, args: Object) -> Self {
        Self { args, ..Self::new(Operation::Invoke(Method::Named(method.to_owned())), method) }
    }
}

/// An id of something that lives at the upstream and has an owner.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Handle {
    pub(crate) kind: HandleKind,
    pub(crate) id: String,
}

/// The kind of thing that a handle names.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum HandleKind {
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

    pub(crate) fn as_str(self) -> &'static str {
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
