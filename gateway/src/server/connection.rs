//! Serves one connection: TLS, then HTTP/1.1 or HTTP/2.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use hyper_util::server::conn::auto;
use reachgate_core::catalog::Limits;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio::sync::watch;
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;

use super::activity::Activity;
use crate::gateway::Gateway;
use crate::identity::{Certificate, Peer};
use crate::{admin, proxy};

const STREAMS_PER_CONNECTION: u32 = 256;
/// How long a connection beyond the limit stays open to receive its refusal.
const OVER_LIMIT_TIMEOUT: Duration = Duration::from_secs(3);

/// Which of the gateway's listeners accepted a connection.
#[derive(Clone, Copy)]
pub(super) enum ListenerKind {
    Agents,
    Admin,
}

pub(super) async fn run(
    gateway: Arc<Gateway>,
    listener_kind: ListenerKind,
    stream: TcpStream,
    peer: Peer,
    activity: Activity,
) {
    let _ = stream.set_nodelay(true);
    let is_over_limit = peer.is_over_limit;
    let (tls, limits) = {
        let deployment = gateway.engine.deployment();
        let tls = match listener_kind {
            ListenerKind::Agents => deployment.settings.tls.clone(),
            ListenerKind::Admin => {
                deployment.settings.admin.as_ref().and_then(|admin| admin.tls.clone())
            }
        };
        (tls, deployment.policy.limits.clone())
    };
    let served = async {
        let Some(tls) = tls else {
            return serve_http(gateway, listener_kind, stream, peer, &limits, activity).await;
        };
        // Boxed, so that plain connections do not pay for the size of TLS.
        let handshake = Box::pin(timeout(
            limits.request_timeout,
            TlsAcceptor::from(Arc::clone(&tls.config)).accept(stream),
        ));
        match handshake.await {
            Ok(Ok(stream)) => {
                let certificate = stream
                    .get_ref()
                    .1
                    .peer_certificates()
                    .map(|chain| Certificate::new(chain, &tls));
                Box::pin(serve_http(
                    gateway,
                    listener_kind,
                    stream,
                    Peer { certificate, ..peer },
                    &limits,
                    activity,
                ))
                .await;
            }
            Ok(Err(error)) => tracing::warn!("a TLS handshake failed: {error}"),
            Err(_) => {}
        }
    };
    let served = pin!(served);
    if is_over_limit { drop(timeout(OVER_LIMIT_TIMEOUT, served).await) } else { served.await }
}

async fn serve_http(
    gateway: Arc<Gateway>,
    listener_kind: ListenerKind,
    stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    peer: Peer,
    limits: &Limits,
    activity: Activity,
) {
    // The proxy enforces `header_size` with a proper refusal. This is the hard limit behind it.
    let max_header_bytes = limits.header_size.saturating_mul(2).max(8192);
    let (alive, gone) = watch::channel(());
    let mut builder = auto::Builder::new(StreamExecutor(gone));
    // hyper's timer would also run while a connection is idle. `Activity` bounds both.
    builder.http1().header_read_timeout(None);
    builder.http1().max_buf_size(max_header_bytes).keep_alive(!peer.is_over_limit);
    // Copying a reply behind its head costs less than a vectored write.
    builder.http1().writev(false);
    builder.http2().max_concurrent_streams(STREAMS_PER_CONNECTION);
    builder.http2().max_header_list_size(max_header_bytes.try_into().unwrap_or(u32::MAX));

    let (peer, mut closing) = (Arc::new(peer), gateway.closing.subscribe());
    let service = service_fn(|request: http::Request<Incoming>| {
        let (gateway, peer, guard) = (Arc::clone(&gateway), Arc::clone(&peer), activity.begin());
        let request = request.map(|body| body.map_err(Into::into).boxed_unsync());
        let response: BoxFuture<'static, _> = match listener_kind {
            ListenerKind::Agents => {
                let (head, body) = request.into_parts();
                proxy::handle(gateway, peer, head, body)
            }
            ListenerKind::Admin => Box::pin(admin::handle(gateway, request).map(|it| (it, None))),
        };
        async {
            let guard = guard.ok_or("the connection is closing")?;
            let (response, share) = response.await;
            Ok::<_, &str>(response.map(|body| guard.watch(body, share)))
        }
    });
    let mut connection = pin!(builder.serve_connection(TokioIo::new(stream), service));
    let request_timeout = limits.request_timeout;
    // In a `FuturesUnordered`, this future is polled only when it is woken, not with every request.
    let mut is_stalled = FuturesUnordered::from_iter([async {
        tokio::select! {
            () = activity.wait_until_stalled(request_timeout) => true,
            () = activity.wait_until_unused(request_timeout) => false,
            () = activity.wait_until_idle(limits.idle_timeout) => false,
            _ = closing.wait_for(|closing| *closing) => false,
        }
    }]);
    tokio::select! {
        biased;
        is_stalled = is_stalled.next() => if is_stalled == Some(true) { return },
        _ = &mut connection => return,
    }
    connection.as_mut().graceful_shutdown();
    tokio::select! {
        _ = connection => {}
        () = activity.wait_until_stalled(request_timeout) => {}
        () = async { tokio::join!(tokio::time::sleep(request_timeout), activity.wait_until_idle(request_timeout)) ; } => {}
    }
    drop(alive);
}

/// Runs the streams of an HTTP/2 connection, and ends them with it.
#[derive(Clone)]
struct StreamExecutor(watch::Receiver<()>);

impl<F: Future<Output = ()> + Send + 'static> hyper::rt::Executor<F> for StreamExecutor {
    fn execute(&self, stream: F) {
        let mut connection = self.0.clone();
        tokio::spawn(async move {
            tokio::select! {
                () = stream => {}
                _ = connection.changed() => {}
            }
        });
    }
}
