//! The admin API, through which operators inspect and control the gateway. docs/reference/admin.md lists
//! its routes.

mod approvals;
mod blocks;
mod client;
mod console;
mod health;
mod notify;
mod order;
mod rollouts;
mod tasks;
mod unknown_writes;

use std::sync::Arc;

use http::header::{
    AUTHORIZATION, CACHE_CONTROL, CONTENT_TYPE, WWW_AUTHENTICATE, X_CONTENT_TYPE_OPTIONS,
};
use http::{HeaderValue, Request, Response, StatusCode, request};
use http_body_util::BodyExt;
use percent_encoding::percent_decode_str;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

pub use self::client::{AdminClient, AdminError};
pub(crate) use self::notify::Notices;
use crate::config::{Config, Name};
use crate::forward::{Body, whole};
use crate::gateway::Gateway;
use crate::identity::without_scheme;
use crate::refusal::Refusal;
use crate::store::Outage;

const LARGEST_BODY: usize = 16 << 10;

/// The context of one authenticated admin request.
struct Visit {
    gateway: Arc<Gateway>,
    config: Arc<Config>,
    operator: Name,
}

/// An error response: its status and its message.
#[derive(Clone)]
struct Failure(StatusCode, String);

impl From<Refusal> for Failure {
    fn from(refusal: Refusal) -> Self {
        Self(refusal.code.status(), refusal.cause)
    }
}

impl From<Outage> for Failure {
    fn from(outage: Outage) -> Self {
        Refusal::from(outage).into()
    }
}

/// Serves one request to the admin address.
pub(crate) async fn handle(gateway: Arc<Gateway>, request: Request<Body>) -> Response<Body> {
    let (config, (head, body)) = (gateway.config(), request.into_parts());
    if let Some(open) = health::answer(&gateway, &head).await.or_else(|| console::file(&head)) {
        return open;
    }
    let answer = match operator(&config, &head) {
        // The request runs in its own task, so that a disconnect cannot leave an action half done
        // or unrecorded.
        Some(operator) => tokio::spawn(Visit { gateway, config, operator }.route(head, body))
            .await
            .unwrap_or_else(|_| {
                Err(Failure(StatusCode::SERVICE_UNAVAILABLE, "the gateway is stopping".into()))
            }),
        None => Err(Failure(StatusCode::UNAUTHORIZED, "the token belongs to no operator".into())),
    };
    let (status, body) = match answer {
        Ok(body) => (StatusCode::OK, body),
        Err(Failure(status, message)) => (status, json!({"error": {"message": message}})),
    };
    let mut response = Response::new(whole(format!("{body:#}\n").into()));
    *response.status_mut() = status;
    let challenge = (WWW_AUTHENTICATE, "Bearer realm=\"reachgate\"");
    let headers = [
        (CONTENT_TYPE, "application/json"),
        (X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (CACHE_CONTROL, "no-store"),
    ];
    let headers =
        headers.into_iter().chain((status == StatusCode::UNAUTHORIZED).then_some(challenge));
    response
        .headers_mut()
        .extend(headers.map(|(name, value)| (name, HeaderValue::from_static(value))));
    response
}

/// The operator whose bearer token the request carries. Cookies and Basic credentials are never
/// accepted, because a browser would add those to any site's requests.
fn operator(config: &Config, head: &request::Parts) -> Option<Name> {
    let credential = crate::header::single(&head.headers, AUTHORIZATION.as_str()).ok()??;
    config.admin.as_ref()?.operator_with(without_scheme(credential)?).cloned()
}

impl Visit {
    async fn route(self, head: request::Parts, body: Body) -> Result<Value, Failure> {
        let segments = head.uri.path().split('/').skip(1);
        let segments: Vec<_> =
            segments.map(|segment| percent_decode_str(segment).decode_utf8_lossy()).collect();
        let segments: Vec<&str> = segments.iter().map(AsRef::as_ref).collect();
        match (head.method.as_str(), segments.as_slice()) {
            ("GET", ["api", "approvals"]) => self.list_approvals(head.uri.query()).await,
            ("GET", ["api", "approvals", id]) => self.show_approval(id).await,
            ("POST", ["api", "approvals", id, word @ ("approve" | "deny")]) => {
                self.decide_approval(id, *word == "approve", self.read(body).await?).await
            }
            ("GET", ["api", "blocks"]) => self.list_blocks().await,
            ("POST", ["api", "block"]) => self.block(self.read(body).await?).await,
            ("POST", ["api", "unblock"]) => self.unblock(self.read(body).await?).await,
            ("GET", ["api", "unknown-writes"]) => self.list_unknown_writes().await,
            ("POST", ["api", "unknown-writes", call, "clear"]) => {
                self.clear_write(call, self.read(body).await?).await
            }
            ("GET", ["api", "tasks", task]) if head.uri.query() == Some("all") => {
                self.show_whole_task(task).await
            }
            ("GET", ["api", "tasks", task]) => self.show_task(task).await,
            ("GET", ["api", "rollouts"]) => self.show_rollouts().await,
            ("POST", ["api", "canaries", agent, word]) => {
                self.steer_canary(agent, word, self.read(body).await?).await
            }
            ("GET", ["api", view]) => self.view(view, head.uri.query().unwrap_or("")).await,
            _ => Err(no_such_route()),
        }
    }

    /// Reads a JSON body. An empty body counts as an empty object.
    async fn read<T: DeserializeOwned>(&self, body: Body) -> Result<T, Failure> {
        let bad = |cause: String| Failure(StatusCode::BAD_REQUEST, cause);
        let reading = tokio::time::timeout(self.config.limits.request_timeout, collect(body));
        let bytes = reading.await.ok().flatten();
        let bytes = bytes
            .ok_or_else(|| bad(format!("the body was cut off, or is over {LARGEST_BODY} bytes")))?;
        let object = crate::json::parse_object(if bytes.is_empty() { b"{}" } else { &bytes }, 2)
            .map_err(bad)?;
        serde_json::from_value(object.into()).map_err(|error| bad(error.to_string()))
    }
}

fn no_such_route() -> Failure {
    Failure(StatusCode::NOT_FOUND, "the admin API has no such route".to_owned())
}

async fn collect(mut body: Body) -> Option<Vec<u8>> {
    let mut bytes = Vec::new();
    while let Some(frame) = body.frame().await {
        bytes.extend(frame.ok()?.data_ref().into_iter().flatten());
        if bytes.len() > LARGEST_BODY {
            return None;
        }
    }
    Some(bytes)
}
