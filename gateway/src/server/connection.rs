//! Serves one connection: TLS, then HTTP/1.1 or HTTP/2.

use std::convert::Infallible;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::future::BoxFuture;
use futures_util::stream::FuturesUnordered;
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use hyper_util::server::conn::auto;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio::sync::watch;
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;

use super::activity::Activity;
use crate::config::Limits;
use crate::gateway::Gateway;
use crate::identity::Certificate;
use crate::{admin, pipeline};

const STREAMS_PER_CONNECTION: u32 = 256;
/// How long a connection beyond the limit stays open to receive its refusal.
const TIME_TO_TURN_AWAY: Duration = Duration::from_secs(3);

/// What the connection tells about its caller.
#[derive(Default)]
pub(crate) struct Peer {
    pub(crate) certificate: Option<Certificate>,
    /// Whether the connection arrived when `limits.connections` were already open.
    pub(crate) is_crowded: bool,
}

/// Which of the gateway's listeners accepted a connection.
#[derive(Clone, Copy)]
pub(super) enum Port {
    Agents,
    Admin,
}

pub(super) async fn run(
    gateway: Arc<Gateway>,
    port: Port,
    stream: TcpStream,
    is_crowded: bool,
    closing: watch::Receiver<bool>,
) {
    let _ = stream.set_nodelay(true);
    let (tls, limits) = {
        let config = gateway.config();
        let tls = match port {
            Port::Agents => config.tls.clone(),
            Port::Admin => config.admin.as_ref().and_then(|admin| admin.tls.clone()),
        };
        (tls, config.limits.clone())
    };
    let served = async {
        let Some(tls) = tls else {
            return speak(
                gateway,
                port,
                stream,
                Peer { certificate: None, is_crowded },
                &limits,
                closing,
            )
            .await;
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
                Box::pin(speak(
                    gateway,
                    port,
                    stream,
                    Peer { certificate, is_crowded },
                    &limits,
                    closing,
                ))
                .await;
            }
            Ok(Err(error)) => tracing::warn!("a TLS handshake failed: {error}"),
            Err(_) => {}
        }
    };
    let served = pin!(served);
    if is_crowded { drop(timeout(TIME_TO_TURN_AWAY, served).await) } else { served.await }
}

async fn speak(
    gateway: Arc<Gateway>,
    port: Port,
    stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    peer: Peer,
    limits: &Limits,
    mut closing: watch::Receiver<bool>,
) {
    // The pipeline enforces `header_size` with a proper refusal. This is the hard limit behind it.
    let headers_at_most = limits.header_size.saturating_mul(2).max(8192);
    let (alive, gone) = watch::channel(());
    let mut builder = auto::Builder::new(Streams(gone));
    // hyper's timer would also run while a connection is idle. `Activity` bounds both.
    builder.http1().header_read_timeout(None);
    builder.http1().max_buf_size(headers_at_most).keep_alive(!peer.is_crowded);
    // Copying a reply behind its head costs less than a vectored write.
    builder.http1().writev(false);
    builder.http2().max_concurrent_streams(STREAMS_PER_CONNECTION);
    builder.http2().max_header_list_size(headers_at_most.try_into().unwrap_or(u32::MAX));

    let (peer, activity) = (Arc::new(peer), Activity::new());
    let service = service_fn(|request: http::Request<Incoming>| {
        let (gateway, peer, ticket) = (Arc::clone(&gateway), Arc::clone(&peer), activity.begin());
        let request = request.map(|body| body.map_err(Into::into).boxed_unsync());
        // Boxed, so that a long stream does not keep the pipeline's memory.
        let response: BoxFuture<'static, _> = match port {
            Port::Agents => {
                let (head, body) = request.into_parts();
                Box::pin(pipeline::handle(gateway, peer, head, body))
            }
            Port::Admin => Box::pin(admin::handle(gateway, request)),
        };
        async { Ok::<_, Infallible>(response.await.map(|body| ticket.watch(body))) }
    });
    let mut connection = pin!(builder.serve_connection(TokioIo::new(stream), service));
    let patience = limits.request_timeout;
    // In a `FuturesUnordered`, this future is polled only when it is woken, not with every request.
    let mut is_stalled = FuturesUnordered::from_iter([async {
        tokio::select! {
            () = activity.stalled(patience) => true,
            () = activity.unused(patience) => false,
            () = activity.idle(limits.idle_timeout) => false,
            _ = closing.changed() => false,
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
        () = activity.stalled(patience) => {}
        () = async { tokio::join!(tokio::time::sleep(patience), activity.idle(patience)) ; } => {}
    }
    drop(alive);
}

/// Runs the streams of an HTTP/2 connection, and ends them with it.
#[derive(Clone)]
struct Streams(watch::Receiver<()>);

impl<F: Future<Output = ()> + Send + 'static> hyper::rt::Executor<F> for Streams {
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
