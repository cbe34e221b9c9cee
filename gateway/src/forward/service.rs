//! Requests of the gateway's own, to addresses that the operator gave: keys, scorers and webhooks.

use std::sync::OnceLock;
use std::time::Duration;

use bytes::Bytes;
use http::header::CONTENT_TYPE;
use http::{HeaderMap, HeaderValue, Method, Request, Response};
use http_body_util::{BodyExt, Full, LengthLimitError, Limited};

use super::network::{Client, client, root_cause};

const LARGEST_DOCUMENT: usize = 1 << 20;
const FETCH_TIMEOUT: Duration = Duration::from_secs(5);

/// Errors name no address, since one may hold a credential.
#[derive(Default)]
pub(crate) struct Services(OnceLock<Result<Client, String>>);

impl Services {
    pub(crate) async fn post(
        &self,
        url: &str,
        mut headers: HeaderMap,
        json: String,
        timeout: Duration,
    ) -> Result<Bytes, String> {
        headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
        let mut request = request(Method::POST, url, json)?;
        *request.headers_mut() = headers;
        successful(self.send(request, timeout, LARGEST_DOCUMENT).await?)
    }

    pub(crate) async fn send(
        &self,
        request: Request<String>,
        timeout: Duration,
        largest: usize,
    ) -> Result<Response<Bytes>, String> {
        let client = self.0.get_or_init(|| client(None, false)).as_ref().map_err(String::clone)?;
        let exchange = async {
            let response = client.request(request.map(Full::from)).await;
            let (head, body) = response.map_err(|error| root_cause(&error))?.into_parts();
            match Limited::new(body, largest).collect().await {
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
    let request = request(Method::GET, url, String::new())?;
    successful(Services::default().send(request, FETCH_TIMEOUT, LARGEST_DOCUMENT).await?)
        .map(Vec::from)
}

fn request(verb: Method, url: &str, body: String) -> Result<Request<String>, String> {
    Request::builder()
        .method(verb)
        .uri(url)
        .body(body)
        .map_err(|_| "the address is not valid".to_owned())
}

fn successful(response: Response<Bytes>) -> Result<Bytes, String> {
    match response.status() {
        status if status.is_success() => Ok(response.into_body()),
        status => Err(format!("the server answered {status}")),
    }
}
