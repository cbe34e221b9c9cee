//! The admin API, through which operators inspect and control the gateway. docs/reference/admin.md lists
//! its routes.

mod approvals;
mod blocks;
mod console;
mod health;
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
use reachgate_core::id::Name;
use reachgate_core::record::Record;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::body::{Body, full_body};
use crate::engine::{ActionError, Engine};
use crate::gateway::Gateway;
use crate::identity::bearer_token;
use crate::settings::Deployment;

const MAX_BODY_BYTES: usize = 16 << 10;

/// The context of one authenticated admin request.
struct AdminRequest {
    gateway: Arc<Gateway>,
    deployment: Arc<Deployment>,
    operator: Name,
}

/// The body of an action that takes only an optional reason.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct ReasonBody {
    reason: Option<String>,
}

/// Serves one request to the admin address.
pub(crate) async fn handle(gateway: Arc<Gateway>, request: Request<Body>) -> Response<Body> {
    let (deployment, (head, body)) = (gateway.engine.deployment(), request.into_parts());
    if let Some(public) =
        health::handle(&gateway, &head).await.or_else(|| console::serve_file(&head))
    {
        return public;
    }
    let answer = match authenticate(&deployment, &head) {
        // The request runs in its own task, so that a disconnect cannot leave an action half done
        // or unrecorded.
        Some(operator) => {
            tokio::spawn(AdminRequest { gateway, deployment, operator }.route(head, body))
                .await
                .unwrap_or_else(|_| Err(ActionError::Unavailable("the gateway is stopping".into())))
        }
        None => Err(ActionError::Unauthorized("the token belongs to no operator".into())),
    };
    let (status, body) = match answer {
        Ok(body) => (StatusCode::OK, body),
        Err(error) => (status_of(&error), json!({"error": {"message": error.message()}})),
    };
    let mut response = Response::new(full_body(format!("{body:#}\n").into()));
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
fn authenticate(deployment: &Deployment, head: &request::Parts) -> Option<Name> {
    let credential =
        reachgate_core::header::single_value(&head.headers, AUTHORIZATION.as_str()).ok()??;
    deployment.settings.admin.as_ref()?.find_operator(bearer_token(credential)?).cloned()
}

impl AdminRequest {
    async fn route(self, head: request::Parts, body: Body) -> Result<Value, ActionError> {
        let segments = head.uri.path().split('/').skip(1);
        let segments: Vec<_> =
            segments.map(|segment| percent_decode_str(segment).decode_utf8_lossy()).collect();
        let segments: Vec<&str> = segments.iter().map(AsRef::as_ref).collect();
        match (head.method.as_str(), segments.as_slice()) {
            ("GET", ["api", "approvals"]) => self.list_approvals(head.uri.query()).await,
            ("GET", ["api", "approvals", id]) => self.show_approval(id).await,
            ("POST", ["api", "approvals", id, action @ ("approve" | "deny")]) => {
                self.decide_approval(id, *action == "approve", self.read_json(body).await?).await
            }
            ("GET", ["api", "blocks"]) => self.list_blocks().await,
            ("POST", ["api", "block"]) => self.block(self.read_json(body).await?).await,
            ("POST", ["api", "unblock"]) => self.unblock(self.read_json(body).await?).await,
            ("GET", ["api", "unknown-writes"]) => self.list_unknown_writes().await,
            ("POST", ["api", "unknown-writes", call, "clear"]) => {
                self.clear_write(call, self.read_json(body).await?).await
            }
            ("GET", ["api", "tasks", task]) if head.uri.query() == Some("all") => {
                self.show_whole_task(task).await
            }
            ("GET", ["api", "tasks", task]) => self.show_task(task).await,
            ("GET", ["api", "rollouts"]) => self.show_rollouts().await,
            ("POST", ["api", "canaries", agent, action]) => {
                self.control_canary(agent, action, self.read_json(body).await?).await
            }
            ("GET", ["api", view]) => {
                self.route_console(view, head.uri.query().unwrap_or("")).await
            }
            _ => Err(no_such_route()),
        }
    }

    fn engine(&self) -> &Engine {
        &self.gateway.engine
    }

    /// The audit record of an action by this operator.
    fn action_record(&self, method: &str, reason: Option<&str>) -> Record {
        self.engine().action_record(&self.deployment, &self.operator, method, reason)
    }

    /// Reads a JSON body. An empty body counts as an empty object.
    async fn read_json<T: DeserializeOwned>(&self, body: Body) -> Result<T, ActionError> {
        let bad_request = |cause: String| ActionError::BadRequest(cause);
        let reading =
            tokio::time::timeout(self.deployment.policy.limits.request_timeout, read_body(body));
        let bytes = reading.await.ok().flatten();
        let bytes = bytes.ok_or_else(|| {
            bad_request(format!("the body was cut off, or is over {MAX_BODY_BYTES} bytes"))
        })?;
        let object =
            reachgate_core::json::parse_object(if bytes.is_empty() { b"{}" } else { &bytes }, 2)
                .map_err(bad_request)?;
        serde_json::from_value(object.into()).map_err(|error| bad_request(error.to_string()))
    }
}

fn status_of(error: &ActionError) -> StatusCode {
    match error {
        ActionError::BadRequest(_) => StatusCode::BAD_REQUEST,
        ActionError::Unauthorized(_) => StatusCode::UNAUTHORIZED,
        ActionError::Forbidden(_) => StatusCode::FORBIDDEN,
        ActionError::NotFound(_) => StatusCode::NOT_FOUND,
        ActionError::Conflict(_) => StatusCode::CONFLICT,
        ActionError::Unavailable(_) => StatusCode::SERVICE_UNAVAILABLE,
    }
}

fn no_such_route() -> ActionError {
    ActionError::NotFound("the admin API has no such route".to_owned())
}

async fn read_body(mut body: Body) -> Option<Vec<u8>> {
    let mut bytes = Vec::new();
    while let Some(frame) = body.frame().await {
        bytes.extend(frame.ok()?.data_ref().into_iter().flatten());
        if bytes.len() > MAX_BODY_BYTES {
            return None;
        }
    }
    Some(bytes)
}
