//! The real upstream: pooled HTTP connections, and the programs that the gateway runs.

use std::error::Error;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::{BoxFuture, join_all};
use http::{HeaderName, Request, Response, Version};
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper_rustls::{HttpsConnector, HttpsConnectorBuilder};
use hyper_util::client::legacy::connect::{CaptureConnection, HttpConnector, capture_connection};
use hyper_util::rt::{TokioExecutor, TokioTimer};
use parking_lot::Mutex;

use super::plain::Pool;
use super::proxy::{self, Connector};
use super::{Dispatch, ResponseFuture, SendError, Upstream, headers};
use crate::config::{Endpoint, Name, UpstreamTransport, tls};
use crate::fast_hash::FastMap;
use crate::protocol::{Outbound, StdioBridge};

pub(super) const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// gunicorn closes an idle connection after 2 s, and some servers are set to 1 s. A call that races
/// with that would have an unknown outcome, so the gateway closes the connection first.
pub(super) const POOL_IDLE_TIMEOUT: Duration = Duration::from_millis(800);
/// How long to wait for programs to exit. One that outlasts SIGKILL is not waited for.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(5);
/// This also limits how much is read ahead of a slow caller.
pub(super) const MAX_REPLY_HEAD_BYTES: usize = 128 << 10;

pub(super) type Client = hyper_util::client::legacy::Client<HttpsConnector<Connector>, Full<Bytes>>;

/// Keeps each agent's connections or processes for as long as its configuration stays the same.
#[derive(Default)]
pub struct Network(Mutex<FastMap<Name, Transports>>);

struct Transports {
    link: UpstreamTransport,
    /// The transport for each origin. An agent with a canary has two.
    by_origin: Vec<(String, Transport)>,
}

/// The way in which requests reach an agent.
#[derive(Clone)]
enum Transport {
    Plain(Arc<Pool>),
    /// hyper's client, which is used for TLS, HTTP/2 or a proxy.
    Hyper(Arc<Client>),
    Stdio(Arc<StdioBridge>),
}

impl Transport {
    fn for_endpoint(
        Endpoint { agent, transport: link, url, .. }: &Endpoint,
    ) -> Result<Self, String> {
        let is_direct = url.origin.parse().is_ok_and(|url| proxy::for_address(&url).is_none());
        Ok(match link {
            UpstreamTransport::Http { http2_only: false, .. }
                if url.origin.starts_with("http:") && is_direct =>
            {
                Self::Plain(Arc::new(Pool::new(url.origin.clone())))
            }
            UpstreamTransport::Http { tls, http2_only } => {
                Self::Hyper(Arc::new(build_client(tls.as_deref(), *http2_only)?))
            }
            UpstreamTransport::Program(program) => {
                Self::Stdio(StdioBridge::new(agent.clone(), Arc::clone(program)))
            }
        })
    }
}

/// How far a call's first request has got.
#[derive(Default)]
pub(crate) enum SendProgress {
    /// The transport does not report progress, so the request counts as sent.
    #[default]
    Untracked,
    Unsent,
    Sent,
    /// The request counts as sent once it has a connection.
    Watched(CaptureConnection),
}

impl SendProgress {
    pub(super) fn is_unsent(&self) -> bool {
        match self {
            Self::Unsent => true,
            Self::Watched(connection) => connection.connection_metadata().is_none(),
            Self::Untracked | Self::Sent => false,
        }
    }

    fn track(&mut self, first: impl FnOnce() -> Self) {
        if matches!(self, Self::Untracked) {
            *self = first();
        }
    }
}

impl Network {
    fn transport(&self, endpoint: &Endpoint) -> Result<Transport, String> {
        let (mut all, origin) = (self.0.lock(), &endpoint.url.origin);
        let known =
            all.get_mut(&endpoint.agent).filter(|known| known.link.is_same(&endpoint.transport));
        let mut transports = known.iter().flat_map(|known| &known.by_origin);
        if let Some((_, transport)) = transports.find(|(known_origin, _)| known_origin == origin) {
            return Ok(transport.clone());
        }
        let transport = Transport::for_endpoint(endpoint)?;
        let mut by_origin = known.map_or_else(Vec::new, |it| std::mem::take(&mut it.by_origin));
        by_origin.push((origin.clone(), transport.clone()));
        all.insert(
            endpoint.agent.clone(),
            Transports { link: endpoint.transport.clone(), by_origin },
        );
        Ok(transport)
    }
}

impl Upstream for Network {
    fn close(&self) -> BoxFuture<'_, ()> {
        let all = std::mem::take(&mut *self.0.lock());
        let transports = all.into_values().flat_map(|transports| transports.by_origin);
        let closing = join_all(transports.map(async |(_, transport)| {
            if let Transport::Stdio(bridge) = transport {
                bridge.close().await;
            }
        }));
        Box::pin(async { drop(tokio::time::timeout(CLOSE_TIMEOUT, closing).await) })
    }

    fn send(&self, Dispatch { outbound, context, .. }: Dispatch) -> ResponseFuture<'_> {
        match self.transport(&context.endpoint) {
            Ok(Transport::Plain(pool)) => {
                context.progress.lock().track(|| SendProgress::Unsent);
                let endpoint = Arc::clone(&context.endpoint);
                let keep_header = move |name: &HeaderName| headers::is_returned(name, &endpoint);
                let on_sent = move || *context.progress.lock() = SendProgress::Sent;
                Box::pin(pool.send(outbound, on_sent, keep_header))
            }
            Ok(Transport::Hyper(client)) => Box::pin(async move {
                let mut request = to_http_request(*outbound)?;
                let connection = capture_connection(&mut request);
                context.progress.lock().track(|| SendProgress::Watched(connection.clone()));
                match send_with_hyper(&client, request, connection).await {
                    Ok(response) => {
                        Ok(response.map(|body| body.map_err(Into::into).boxed_unsync()))
                    }
                    Err(error) => {
                        Err(SendError { sent: !error.is_connect(), cause: root_cause(&error) })
                    }
                }
            }),
            Ok(Transport::Stdio(bridge)) => Box::pin(async move {
                let (caller, subject) = (&context.caller, context.chain.user.subject.as_ref());
                bridge
                    .send(
                        to_http_request(*outbound)?,
                        caller,
                        subject,
                        context.sessions(),
                        &context.config,
                    )
                    .await
            }),
            Err(cause) => Box::pin(async { Err(SendError::unsent(cause)) }),
        }
    }
}

/// Sends `request` with hyper's client. `connection` must have been captured from `request`.
pub(super) async fn send_with_hyper(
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
pub(super) fn may_close_after(status: http::StatusCode) -> bool {
    status.is_server_error()
}

fn to_http_request(outbound: Outbound) -> Result<Request<Bytes>, SendError> {
    let mut request = Request::new(outbound.body);
    *request.method_mut() = outbound.verb;
    *request.uri_mut() =
        outbound.url.parse().map_err(|_| SendError::unsent("the path is not valid"))?;
    *request.headers_mut() = outbound.headers;
    Ok(request)
}

pub(super) fn connector() -> HttpConnector {
    let mut tcp = HttpConnector::new();
    tcp.enforce_http(false);
    tcp.set_nodelay(true);
    tcp.set_connect_timeout(Some(CONNECT_TIMEOUT));
    tcp
}

pub(super) fn build_client(
    tls: Option<&rustls::ClientConfig>,
    http2_only: bool,
) -> Result<Client, String> {
    let tls =
        tls.cloned().map_or_else(tls::default_client, Ok).map_err(|error| error.to_string())?;
    let https = HttpsConnectorBuilder::new().with_tls_config(tls).https_or_http();
    // hyper repeats a request only if no byte of it was written, so none is sent twice.
    Ok(hyper_util::client::legacy::Client::builder(TokioExecutor::new())
        .pool_timer(TokioTimer::new())
        .pool_idle_timeout(POOL_IDLE_TIMEOUT)
        .http1_max_buf_size(MAX_REPLY_HEAD_BYTES)
        .http2_only(http2_only)
        .build(https.enable_all_versions().wrap_connector(Connector)))
}

pub(super) fn root_cause(error: &(dyn Error + 'static)) -> String {
    let causes = std::iter::successors(Some(error), |error| (*error).source());
    causes.last().unwrap_or(error).to_string()
}
