//! The client that the command line uses to call the admin API.

use std::fmt;
use std::time::Duration;

use http::header::{AUTHORIZATION, CONTENT_TYPE};
use http::{Method, Request, StatusCode};
use reachgate_core::text::printable;
use serde_json::Value;

use crate::service::ServiceClient;

const TIMEOUT: Duration = Duration::from_secs(60);
const MAX_RESPONSE_BYTES: usize = 1 << 30;

/// A client for one gateway's admin API.
pub struct AdminClient {
    url: String,
    token: String,
    services: ServiceClient,
}

/// Why a request to the admin API failed.
#[derive(Debug)]
pub enum AdminError {
    /// The gateway understood the request, and would not or could not carry it out.
    Refused(String),
    /// The token, the address or the request is wrong.
    BadRequest(String),
    /// It is not known whether the request took effect.
    NoResponse(String),
}

impl AdminClient {
    pub fn new(url: &str, token: &str) -> Self {
        let (url, token) = (url.trim_end_matches('/').to_owned(), token.trim().to_owned());
        Self { url, token, services: ServiceClient::default() }
    }

    /// Sends a GET to `/api/{route}`.
    pub async fn get(&self, route: &str) -> Result<Value, AdminError> {
        self.send(Method::GET, route, String::new()).await
    }

    pub async fn post(&self, route: &str, body: &Value) -> Result<Value, AdminError> {
        self.send(Method::POST, route, body.to_string()).await
    }

    async fn send(&self, method: Method, route: &str, body: String) -> Result<Value, AdminError> {
        let url = &self.url;
        let request = Request::builder()
            .method(method)
            .uri(format!("{url}/api/{route}"))
            .header(AUTHORIZATION, format!("Bearer {}", self.token))
            .header(CONTENT_TYPE, "application/json")
            .body(body.into())
            .map_err(|_| {
                AdminError::BadRequest("the admin address or the token is not valid".to_owned())
            })?;
        let response =
            self.services.send(request, TIMEOUT, MAX_RESPONSE_BYTES).await.map_err(|cause| {
                AdminError::NoResponse(format!(
                    "cannot reach the admin API at {url}: {cause} (is the gateway running?)"
                ))
            })?;
        let not_admin_api =
            || AdminError::BadRequest(format!("{url} is not the admin address of a gateway"));
        let answer =
            serde_json::from_slice::<Value>(response.body()).map_err(|_| not_admin_api())?;
        if response.headers().contains_key("reach-call") {
            return Err(not_admin_api());
        }
        let message = || {
            answer
                .pointer("/error/message")
                .and_then(Value::as_str)
                .map(str::to_owned)
                .ok_or_else(not_admin_api)
        };
        match response.status() {
            StatusCode::OK => Ok(answer),
            StatusCode::UNAUTHORIZED | StatusCode::BAD_REQUEST => {
                Err(AdminError::BadRequest(message()?))
            }
            StatusCode::SERVICE_UNAVAILABLE => Err(AdminError::NoResponse(message()?)),
            _ => Err(AdminError::Refused(message()?)),
        }
    }
}

impl fmt::Display for AdminError {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (Self::Refused(message) | Self::BadRequest(message) | Self::NoResponse(message)) = self;
        out.write_str(&printable(message))
    }
}

impl std::error::Error for AdminError {}
