//! Sends the gateway's own requests to services that the operator configured: key sets, scorers and
//! webhooks.

use std::fmt;
use std::sync::OnceLock;
use std::time::{Duration, SystemTime};

use bytes::Bytes;
use http::header::{CONTENT_TYPE, RETRY_AFTER, USER_AGENT};
use http::{HeaderMap, HeaderValue, Method, Request, Response};
use http_body_util::{BodyExt, LengthLimitError, Limited};
use hyper_util::client::legacy::connect::capture_connection;

use super::headers::DEFAULT_USER_AGENT;
use super::network::{self, Client, build_client, root_cause};

const MAX_DOCUMENT_BYTES: usize = 1 << 20;
const FETCH_TIMEOUT: Duration = Duration::from_secs(5);

/// A server that asks for a longer pause is tried again after this.
const MAX_RETRY_AFTER: Duration = Duration::from_secs(3600);

/// Why a request to a service failed.
#[derive(Debug, Default)]
pub struct ServiceError {
    cause: String,
    /// The body of the server's error reply. It is not part of the message.
    pub body: Bytes,
    /// How long the server asked the gateway to wait before trying again.
    pub retry_after: Option<Duration>,
}

impl fmt::Display for ServiceError {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(&self.cause)
    }
}

impl From<String> for ServiceError {
    fn from(cause: String) -> Self {
        Self { cause, ..Self::default() }
    }
}

impl From<ServiceError> for String {
    fn from(error: ServiceError) -> Self {
        error.cause
    }
}

/// The HTTP client for services. Its errors name no address, since an address may hold a
/// credential.
#[derive(Default)]
pub(crate) struct ServiceClient(OnceLock<Result<Client, String>>);

impl ServiceClient {
    pub(crate) async fn post(
        &self,
        url: &str,
        mut headers: HeaderMap,
        json: String,
        timeout: Duration,
    ) -> Result<Bytes, ServiceError> {
        headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
        let mut request = build_request(Method::POST, url, json)?;
        *request.headers_mut() = headers;
        body_if_success(self.send(request, timeout, MAX_DOCUMENT_BYTES).await?)
    }

    pub(crate) async fn send(
        &self,
        mut request: Request<String>,
        timeout: Duration,
        max_bytes: usize,
    ) -> Result<Response<Bytes>, String> {
        let client =
            self.0.get_or_init(|| build_client(None, false)).as_ref().map_err(String::clone)?;
        request.headers_mut().entry(USER_AGENT).or_insert(DEFAULT_USER_AGENT);
        let connection = capture_connection(&mut request);
        let exchange = async {
            let response =
                network::send_with_hyper(client, request.map(Bytes::from), connection).await;
            let (head, body) = response.map_err(|error| root_cause(&error))?.into_parts();
            match Limited::new(body, max_bytes).collect().await {
                Ok(body) => Ok(Response::from_parts(head, body.to_bytes())),
                Err(error) if error.is::<LengthLimitError>() => {
                    Err("the document is too large".to_owned())
                }
                Err(error) => Err(root_cause(&*error)),
            }
        };
        tokio::time::timeout(timeout, exchange)
            .await
            .unwrap_or_else(|_| Err("the server did not answer".to_owned()))
    }
}

/// Gets a small document.
pub(crate) async fn fetch(url: &str) -> Result<Vec<u8>, String> {
    let request = build_request(Method::GET, url, String::new())?;
    let response =
        ServiceClient::default().send(request, FETCH_TIMEOUT, MAX_DOCUMENT_BYTES).await?;
    Ok(body_if_success(response)?.into())
}

fn build_request(verb: Method, url: &str, body: String) -> Result<Request<String>, String> {
    Request::builder()
        .method(verb)
        .uri(url)
        .body(body)
        .map_err(|_| "the address is not valid".to_owned())
}

fn body_if_success(response: Response<Bytes>) -> Result<Bytes, ServiceError> {
    let (head, body) = response.into_parts();
    if head.status.is_success() {
        return Ok(body);
    }
    let retry_after =
        head.headers.get(RETRY_AFTER).and_then(|value| parse_retry_after(value.to_str().ok()?));
    Err(ServiceError { cause: format!("the server answered {}", head.status), body, retry_after })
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
