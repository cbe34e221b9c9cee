//! Sends requests to services that the operator has named, such as key sets, scorers, webhooks and
//! models.

use std::sync::OnceLock;
use std::time::{Duration, SystemTime};

use bytes::Bytes;
use http::header::{AUTHORIZATION, CONTENT_TYPE, RETRY_AFTER, USER_AGENT};
use http::{HeaderMap, HeaderValue, Method, Request, Response};
use http_body_util::{BodyExt, LengthLimitError, Limited};
use hyper_util::client::legacy::connect::capture_connection;

use crate::error::{ClientError, root_cause};
use crate::pool::{Client, DEFAULT_USER_AGENT, build_client, send_with_hyper};

const MAX_DOCUMENT_BYTES: usize = 1 << 20;
const FETCH_TIMEOUT: Duration = Duration::from_secs(5);

/// A server that asks for a longer pause is tried again after this.
const MAX_RETRY_AFTER: Duration = Duration::from_secs(3600);

/// An HTTP client for requests whose replies are read whole.
#[derive(Default)]
pub struct ServiceClient(OnceLock<Result<Client, ClientError>>);

impl ServiceClient {
    /// Posts JSON, and returns the body of a successful reply.
    pub async fn post(
        &self,
        url: &str,
        mut headers: HeaderMap,
        json: String,
        timeout: Duration,
    ) -> Result<Bytes, ClientError> {
        headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
        let mut request = build_request(Method::POST, url, json)?;
        *request.headers_mut() = headers;
        body_if_success(self.send(request, timeout, MAX_DOCUMENT_BYTES).await?)
    }

    /// Gets a small document.
    pub async fn get(&self, url: &str) -> Result<Bytes, ClientError> {
        let request = build_request(Method::GET, url, String::new())?;
        body_if_success(self.send(request, FETCH_TIMEOUT, MAX_DOCUMENT_BYTES).await?)
    }

    /// Sends a request, and returns the reply whatever its status.
    pub async fn send(
        &self,
        mut request: Request<Bytes>,
        timeout: Duration,
        max_bytes: usize,
    ) -> Result<Response<Bytes>, ClientError> {
        let client =
            self.0.get_or_init(|| build_client(None, false)).as_ref().map_err(Clone::clone)?;
        request.headers_mut().entry(USER_AGENT).or_insert(DEFAULT_USER_AGENT);
        let connection = capture_connection(&mut request);
        let exchange = async {
            let response = send_with_hyper(client, request, connection).await;
            let (head, body) = response.map_err(|error| root_cause(&error))?.into_parts();
            match Limited::new(body, max_bytes).collect().await {
                Ok(body) => Ok(Response::from_parts(head, body.to_bytes())),
                Err(error) if error.is::<LengthLimitError>() => {
                    Err("the document is too large".to_owned())
                }
                Err(error) => Err(root_cause(&*error)),
            }
        };
        let reply = tokio::time::timeout(timeout, exchange).await;
        reply
            .unwrap_or_else(|_| Err("the server did not answer".to_owned()))
            .map_err(ClientError::Unreachable)
    }
}

/// The header that presents `token` as a bearer token, or no header if there is no token.
pub fn bearer_headers(token: Option<&str>) -> Result<HeaderMap, ClientError> {
    let mut headers = HeaderMap::new();
    if let Some(token) = token {
        let value = HeaderValue::try_from(format!("Bearer {}", token.trim()));
        let invalid =
            |_| ClientError::InvalidRequest("the key cannot be sent in a header".to_owned());
        headers.insert(AUTHORIZATION, value.map_err(invalid)?);
    }
    Ok(headers)
}

fn build_request(verb: Method, url: &str, body: String) -> Result<Request<Bytes>, ClientError> {
    let request = Request::builder().method(verb).uri(url).body(body.into());
    request.map_err(|_| ClientError::InvalidRequest("the address is not valid".to_owned()))
}

/// The body of a successful reply. Any other status is an error.
pub fn body_if_success(response: Response<Bytes>) -> Result<Bytes, ClientError> {
    let (head, body) = response.into_parts();
    if head.status.is_success() {
        return Ok(body);
    }
    let retry_after =
        head.headers.get(RETRY_AFTER).and_then(|value| parse_retry_after(value.to_str().ok()?));
    Err(ClientError::Status { status: head.status, body, retry_after })
}

/// `Retry-After` is a number of seconds or a date. Some chat services send a fraction.
fn parse_retry_after(text: &str) -> Option<Duration> {
    let seconds = text.trim().parse().ok().and_then(|n| Duration::try_from_secs_f64(n).ok());
    let until = || httpdate::parse_http_date(text).ok()?.duration_since(SystemTime::now()).ok();
    Some(seconds.or_else(until)?.min(MAX_RETRY_AFTER))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn retry_after_is_seconds_or_a_date_and_is_bounded() {
        assert_eq!(parse_retry_after("7"), Some(Duration::from_secs(7)));
        assert_eq!(parse_retry_after("0.5"), Some(Duration::from_millis(500)));
        assert_eq!(parse_retry_after("Fri, 31 Dec 9999 23:59:59 GMT"), Some(MAX_RETRY_AFTER));
        assert_eq!([parse_retry_after("-1"), parse_retry_after("soon")], [None, None]);
    }
}
