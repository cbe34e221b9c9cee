//! The least that a proxy on the gateway's libraries does: it parses both bodies, and forwards.
//! The load benchmark runs it as `floor LISTEN UPSTREAM`, to tell their cost from the gateway's own.

use bytes::Bytes;
use http::{Request, Response};
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::client::legacy::Client;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::{TokioExecutor, TokioIo};

type Error = Box<dyn std::error::Error + Send + Sync>;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

#[tokio::main]
async fn main() -> Result<(), Error> {
    let argument = |position| std::env::args().nth(position).ok_or("usage: floor LISTEN UPSTREAM");
    let listener = tokio::net::TcpListener::bind(argument(1)?).await?;
    let upstream: &str = argument(2)?.leak();
    let mut tcp = HttpConnector::new();
    tcp.set_nodelay(true);
    let client = Client::builder(TokioExecutor::new()).build(tcp);
    loop {
        let (stream, client) = (listener.accept().await?.0, client.clone());
        stream.set_nodelay(true)?;
        let service = service_fn(move |request| forward(client.clone(), upstream, request));
        tokio::spawn(http1::Builder::new().serve_connection(TokioIo::new(stream), service));
    }
}

async fn forward(
    client: Client<HttpConnector, Full<Bytes>>,
    upstream: &str,
    request: Request<Incoming>,
) -> Result<Response<Full<Bytes>>, Error> {
    let (mut head, body) = request.into_parts();
    head.uri = [upstream, head.uri.path()].concat().parse()?;
    let response = client.request(Request::from_parts(head, parsed(body).await?)).await?;
    let (head, body) = response.into_parts();
    Ok(Response::from_parts(head, parsed(body).await?))
}

async fn parsed(body: Incoming) -> Result<Full<Bytes>, Error> {
    let bytes = body.collect().await?.to_bytes();
    std::hint::black_box(serde_json::from_slice::<serde_json::Value>(&bytes)?);
    Ok(Full::new(bytes))
}
