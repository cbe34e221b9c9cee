//! Connects to a server through the proxy that `HTTPS_PROXY`, `HTTP_PROXY` or `ALL_PROXY` names.

use std::error::Error;
use std::io;
use std::pin::Pin;
use std::sync::LazyLock;
use std::task::{Context, Poll};
use std::time::Duration;

use futures_util::future::BoxFuture;
use http::header::PROXY_AUTHORIZATION;
use http::{Request, Uri};
use hyper_util::client::legacy::connect::proxy::Tunnel;
use hyper_util::client::legacy::connect::{Connected, Connection, HttpConnector};
use hyper_util::client::proxy::matcher::{Intercept, Matcher};
use hyper_util::rt::TokioIo;
use reachgate_core::url::is_loopback;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;
use tower_service::Service;

use crate::error::root_cause;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);

/// The proxy to use for `address`. There is none for an address that `NO_PROXY` lists, or for a
/// loopback address, which would mean the proxy's own host.
pub fn for_address(address: &Uri) -> Option<Intercept> {
    static PROXIES: LazyLock<Matcher> = LazyLock::new(Matcher::from_env);
    PROXIES.intercept(address).filter(|_| !address.host().is_some_and(is_loopback))
}

/// Adds the proxy's credential to a request without TLS, which the proxy reads instead of
/// tunnelling.
pub fn authorize<B>(request: &mut Request<B>) {
    if request.uri().scheme_str() == Some("http")
        && let Some(proxy) = for_address(request.uri())
        && let Some(credential) = proxy.basic_auth()
    {
        request.headers_mut().insert(PROXY_AUTHORIZATION, credential.clone());
    }
}

/// Opens TCP connections, directly or through the outbound proxy.
#[derive(Clone)]
pub struct Connector;

impl Service<Uri> for Connector {
    type Response = TokioIo<Socket>;
    type Error = Box<dyn Error + Send + Sync>;
    type Future = BoxFuture<'static, Result<Self::Response, Self::Error>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Self::Error>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, address: Uri) -> Self::Future {
        Box::pin(async move {
            let socket = match for_address(&address) {
                None => Socket {
                    stream: connector().call(address).await?.into_inner(),
                    is_proxy: false,
                },
                Some(proxy) => {
                    tokio::time::timeout(CONNECT_TIMEOUT, connect_via_proxy(&proxy, address))
                        .await
                        .unwrap_or_else(|_| Err("it did not answer".to_owned()))
                        .map_err(|cause| format!("the outbound proxy failed: {cause}"))?
                }
            };
            Ok(TokioIo::new(socket))
        })
    }
}

async fn connect_via_proxy(proxy: &Intercept, address: Uri) -> Result<Socket, String> {
    if proxy.uri().scheme_str() != Some("http") {
        return Err("its address must start with http://".to_owned());
    }
    if address.scheme_str() == Some("http") {
        let stream = connector().call(proxy.uri().clone()).await.map_err(|e| root_cause(&e))?;
        return Ok(Socket { stream: stream.into_inner(), is_proxy: true });
    }
    let mut tunnel = Tunnel::new(proxy.uri().clone(), connector());
    if let Some(credential) = proxy.basic_auth() {
        tunnel = tunnel.with_auth(credential.clone());
    }
    let stream = tunnel.call(address).await.map_err(|error| root_cause(&error))?;
    Ok(Socket { stream: stream.into_inner(), is_proxy: false })
}

/// A connection to a server or to the outbound proxy.
pub struct Socket {
    stream: TcpStream,
    /// Tells hyper to write whole addresses in its request lines.
    is_proxy: bool,
}

impl Connection for Socket {
    fn connected(&self) -> Connected {
        self.stream.connected().proxy(self.is_proxy)
    }
}

impl AsyncRead for Socket {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_read(context, buffer)
    }
}

impl AsyncWrite for Socket {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write(context, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(context)
    }
}

/// A connector for direct TCP connections.
pub fn connector() -> HttpConnector {
    let mut tcp = HttpConnector::new();
    tcp.enforce_http(false);
    tcp.set_nodelay(true);
    tcp.set_connect_timeout(Some(CONNECT_TIMEOUT));
    tcp
}
