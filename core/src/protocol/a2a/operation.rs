//! A2A's operations, and the three shapes that their bodies take.

/// An operation that A2A defines.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum A2aOperation {
    Send,
    Stream,
    GetTask,
    ListTasks,
    CancelTask,
    Subscribe,
    CreateWebhook,
    GetWebhook,
    ListWebhooks,
    DeleteWebhook,
    ExtendedCard,
}

/// The combination of A2A version and binding that determines a body's shape.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Dialect {
    /// 1.0, in either binding.
    Current,
    /// 0.3 over JSON-RPC: a `kind` on everything, and results that are not wrapped.
    LegacyRpc,
    /// 0.3 over HTTP+JSON: `content` for `parts`, and resource names for ids.
    LegacyRest,
}

/// Each operation's JSON-RPC method in 1.0 and in 0.3.
const METHODS: &[(A2aOperation, &str, Option<&str>)] = &[
    (A2aOperation::Send, "SendMessage", Some("message/send")),
    (A2aOperation::Stream, "SendStreamingMessage", Some("message/stream")),
    (A2aOperation::GetTask, "GetTask", Some("tasks/get")),
    (A2aOperation::ListTasks, "ListTasks", None),
    (A2aOperation::CancelTask, "CancelTask", Some("tasks/cancel")),
    (A2aOperation::Subscribe, "SubscribeToTask", Some("tasks/resubscribe")),
    (
        A2aOperation::CreateWebhook,
        "CreateTaskPushNotificationConfig",
        Some("tasks/pushNotificationConfig/set"),
    ),
    (
        A2aOperation::GetWebhook,
        "GetTaskPushNotificationConfig",
        Some("tasks/pushNotificationConfig/get"),
    ),
    (
        A2aOperation::ListWebhooks,
        "ListTaskPushNotificationConfigs",
        Some("tasks/pushNotificationConfig/list"),
    ),
    (
        A2aOperation::DeleteWebhook,
        "DeleteTaskPushNotificationConfig",
        Some("tasks/pushNotificationConfig/delete"),
    ),
    (
        A2aOperation::ExtendedCard,
        "GetExtendedAgentCard",
        Some("agent/getAuthenticatedExtendedCard"),
    ),
];

impl A2aOperation {
    /// Looks up a JSON-RPC method name.
    pub(super) fn from_method(method: &str) -> Option<(Self, Dialect)> {
        METHODS.iter().find_map(|(operation, current, legacy)| match method {
            _ if method == *current => Some((*operation, Dialect::Current)),
            _ if Some(method) == *legacy => Some((*operation, Dialect::LegacyRpc)),
            _ => None,
        })
    }

    /// The operation's name in 1.0, which the audit log uses for every dialect.
    pub(super) fn name(self) -> &'static str {
        METHODS.iter().find(|(operation, ..)| *operation == self).map_or("", |(_, name, _)| name)
    }
}

/// Whether the client of this JSON-RPC method, or of this path, expects an event stream.
pub(in crate::protocol) fn is_stream(method_or_path: &str) -> bool {
    matches!(
        A2aOperation::from_method(method_or_path),
        Some((A2aOperation::Stream | A2aOperation::Subscribe, _))
    ) || method_or_path.ends_with(":stream")
        || method_or_path.ends_with(":subscribe")
}

/// Whether `method` is a streaming method of 0.3, whose clients can read an error only from an
/// event.
pub(in crate::protocol) fn is_legacy_stream(method: &str) -> bool {
    is_stream(method) && matches!(A2aOperation::from_method(method), Some((_, Dialect::LegacyRpc)))
}
