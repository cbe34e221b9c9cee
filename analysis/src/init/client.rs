//! Sends the HTTP requests that ask an agent to describe itself.

use std::time::Duration;

use bytes::Bytes;
use http::{Request, Response};
use reachgate_client::connection::Transport;
use reachgate_client::error::ClientError;
use reachgate_client::redirect::slash_redirect_target;
use reachgate_client::service::{ServiceClient, bearer_headers, body_if_success};

const TIMEOUT: Duration = Duration::from_secs(10);
const MAX_DOCUMENT_BYTES: usize = 32 << 20;

/// A transport that contacts only the address that the operator gave, with or without a final slash.
pub(super) struct DiscoveryClient {
    services: ServiceClient,
    bearer: Option<String>,
    /// A query string to add to every request.
    query: Option<String>,
}

impl DiscoveryClient {
    pub(super) fn new(bearer: Option<String>, query: Option<String>) -> Self {
        Self { services: ServiceClient::default(), bearer, query }
    }

    /// Gets a JSON or YAML document.
    pub(super) async fn get(&self, url: &str) -> Result<Bytes, ClientError> {
        let request = Request::get(url).header("accept", "application/json, application/yaml");
        body_if_success(
            self.send(request.body(Bytes::new()).map_err(|_| invalid_address())?).await?,
        )
    }

    async fn send_to(
        &self,
        url: &str,
        mut request: Request<Bytes>,
    ) -> Result<Response<Bytes>, ClientError> {
        let url =
            self.query.as_ref().map_or_else(|| url.to_owned(), |query| format!("{url}?{query}"));
        *request.uri_mut() = url.parse().map_err(|_| invalid_address())?;
        request.headers_mut().extend(bearer_headers(self.bearer.as_deref())?);
        self.services.send(request, TIMEOUT, MAX_DOCUMENT_BYTES).await
    }
}

impl Transport for DiscoveryClient {
    async fn send(&self, request: Request<Bytes>) -> Result<Response<Bytes>, ClientError> {
        let url = request.uri().to_string();
        let response = self.send_to(&url, request.clone()).await?;
        match slash_redirect_target(request.method(), &url, &response) {
            Some(other) => self.send_to(&other, request).await,
            None => Ok(response),
        }
    }
}

fn invalid_address() -> ClientError {
    ClientError::InvalidRequest("the address is not valid in an HTTP request".to_owned())
}

/// Says what went wrong, in a sentence about the agent.
pub(super) fn describe_error(error: &ClientError) -> String {
    match error {
        ClientError::Unreachable(cause) => format!("it cannot be reached: {cause}"),
        ClientError::Status { status, .. } if status.is_redirection() => {
            format!("it answered {status}: give the address that it redirects to")
        }
        ClientError::Status { status, .. } => format!("it answered {status}"),
        other => other.to_string(),
    }
}
