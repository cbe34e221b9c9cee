//! A2A's operations, and the three shapes that their bodies take.

/// An operation that A2A defines.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Operation {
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
const METHODS: &[(Operation, &str, Option<&str>)] = &[
    (Operation::Send, "SendMessage", Some("message/send")),
    (Operation::Stream, "SendStreamingMessage", Some("message/stream")),
    (Operation::GetTask, "GetTask", Some("tasks/get")),
    (Operation::ListTasks, "ListTasks", None),
    (Operation::CancelTask, "CancelTask", Some("tasks/cancel")),
    (Operation::Subscribe, "SubscribeToTask", Some("tasks/resubscribe")),
    (
        Operation::CreateWebhook,
        "CreateTaskPushNotificationConfig",
        Some("tasks/pushNotificationConfig/set"),
    ),
    (
        Operation::GetWebhook,
        "GetTaskPushNotificationConfig",
        Some("tasks/pushNotificationConfig/get"),
    ),
    (
        Operation::ListWebhooks,
        "ListTaskPushNotificationConfigs",
        Some("tasks/pushNotificationConfig/list"),
    ),
    (
        Operation::DeleteWebhook,
        "DeleteTaskPushNotificationConfig",
        Some("tasks/pushNotificationConfig/delete"),
    ),
    (Operation::ExtendedCard, "GetExtendedAgentCard", Some("agent/getAuthenticatedExtendedCard")),
];

impl Operation {
    /// Looks up a JSON-RPC method name.
    pub(super) fn named(method: &str) -> Option<(Self, Dialect)> {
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
    matches!(Operation::named(method_or_path), Some((Operation::Stream | Operation::Subscribe, _)))
        || method_or_path.ends_with(":stream")
        || method_or_path.ends_with(":subscribe")
}

/// Whether `method` is a streaming method of 0.3, whose clients can read an error only from an
/// event.
pub(in crate::protocol) fn is_legacy_stream(method: &str) -> bool {
    is_stream(method) && matches!(Operation::named(method), Some((_, Dialect::LegacyRpc)))
}
