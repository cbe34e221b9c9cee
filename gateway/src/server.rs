//! Accepting connections.

use std::convert::Infallible;
use std::io;
use std::net::SocketAddr;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::server::graceful::GracefulShutdown;
use tokio::net::{TcpListener, TcpSocket};
use tokio::task::JoinSet;

use crate::gateway::Gateway;
use crate::pipeline;

/// Opens the gateway's port, with an error that says which one.
pub fn bind(address: SocketAddr) -> io::Result<TcpListener> {
    let listen = || {
        let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
        socket.set_reuseaddr(cfg!(unix))?;
        socket.bind(address)?;
        socket.listen(4096)
    };
    listen().map_err(|error| {
        let hint = match error.kind() {
            io::ErrorKind::AddrInUse => " (is a gateway already running there?)",
            _ => "",
        };
        io::Error::new(error.kind(), format!("cannot listen on {address}: {error}{hint}"))
    })
}

/// Serves until `stop` is ready. Calls in flight then get the time that it returns to finish.
pub async fn serve(
    gateway: Arc<Gateway>,
    listener: &TcpListener,
    stop: impl Future<Output = Duration>,
) {
    let limits = &gateway.config.limits;
    let mut http = http1::Builder::new();
    http.timer(TokioTimer::new())
        .header_read_timeout(limits.request_timeout)
        // hyper needs at least this much.
        .max_buf_size(limits.header_size.max(8192));
    let (shutdown, mut connections) = (GracefulShutdown::new(), JoinSet::new());
    let mut stop = pin!(stop);
    let grace = loop {
        let stream = tokio::select! {
            grace = &mut stop => break grace,
            Some(_) = connections.join_next() => continue,
            accepted = listener.accept(), if connections.len() < limits.connections => accepted,
        };
        let stream = match stream {
            Ok((stream, _)) => stream,
            Err(error) => {
                // Usually out of file descriptors, which trying again at once would not cure.
                tracing::error!("cannot accept a connection: {error}");
                tokio::time::sleep(Duration::from_millis(100)).await;
                continue;
            }
        };
        let _ = stream.set_nodelay(true);
        let gateway = Arc::clone(&gateway);
        let service = service_fn(move |request| {
            let response = pipeline::handle(Arc::clone(&gateway), request);
            async { Ok::<_, Infallible>(response.await) }
        });
        connections.spawn(shutdown.watch(http.serve_connection(TokioIo::new(stream), service)));
    };
    let _ = tokio::time::timeout(grace, shutdown.shutdown()).await;
    // Dropping a call settles it as `unknown`.
    connections.shutdown().await;
}
