//! Builds and uses hyper's pooled HTTP client.

use std::time::Duration;

use bytes::Bytes;
use http::{HeaderValue, Request, Response, Version};
use http_body_util::Full;
use hyper::body::Incoming;
use hyper_rustls::{HttpsConnector, HttpsConnectorBuilder};
use hyper_util::client::legacy::connect::CaptureConnection;
use hyper_util::rt::{TokioExecutor, TokioTimer};

use crate::error::ClientError;
use crate::proxy::{self, Connector};
use crate::tls;

/// The default `User-Agent`. GitHub and common firewalls refuse a request without one.
pub const DEFAULT_USER_AGENT: HeaderValue =
    HeaderValue::from_static(concat!("reachgate/", env!("CARGO_PKG_VERSION")));

/// gunicorn closes an idle connection after 2 s, and some servers are set to 1 s. A call that races
/// with that would have an unknown outcome, so the gateway closes the connection first.
pub const POOL_IDLE_TIMEOUT: Duration = Duration::from_millis(800);

/// This also limits how much is read ahead of a slow caller.
pub const MAX_REPLY_HEAD_BYTES: usize = 128 << 10;

pub type Client = hyper_util::client::legacy::Client<HttpsConnector<Connector>, Full<Bytes>>;

pub fn build_client(
    tls: Option<&rustls::ClientConfig>,
    http2_only: bool,
) -> Result<Client, ClientError> {
    let tls = tls
        .cloned()
        .map_or_else(tls::default_client, Ok)
        .map_err(|error| ClientError::InvalidRequest(error.to_string()))?;
    let https = HttpsConnectorBuilder::new().with_tls_config(tls).https_or_http();
    // hyper repeats a request only if no byte of it was written, so none is sent twice.
    Ok(hyper_util::client::legacy::Client::builder(TokioExecutor::new())
        .pool_timer(TokioTimer::new())
        .pool_idle_timeout(POOL_IDLE_TIMEOUT)
        .http1_max_buf_size(MAX_REPLY_HEAD_BYTES)
        .http2_only(http2_only)
        .build(https.enable_all_versions().wrap_connector(Connector)))
}

/// Sends `request` with hyper's client. `connection` must have been captured from `request`.
pub async fn send_with_hyper(
    client: &Client,
    mut request: Request<Bytes>,
    connection: CaptureConnection,
) -> Result<Response<Incoming>, hyper_util::client::legacy::Error> {
    proxy::authorize(&mut request);
    let response = client.request(request.map(Full::new)).await?;
    if response.version() < Version::HTTP_2
        && may_close_after(response.status())
        && let Some(connection) = &*connection.connection_metadata()
    {
        connection.poison();
    }
    Ok(response)
}

/// Whether the server may close the connection unannounced after a reply with this status. uvicorn
/// does so after an exception in the application.
pub fn may_close_after(status: http::StatusCode) -> bool {
    status.is_server_error()
}
