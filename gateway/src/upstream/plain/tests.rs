//! The client against scripted servers, with hyper's client as the reference for what a reply means.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use bytes::Bytes;
use http::{Method, Request};
use http_body_util::{BodyExt, Full};
use reachgate_client::pool::build_client;
use reachgate_core::protocol::Outbound;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};

use super::{Pool, wire};

/// A status and a body, or `None` for a reply that could not be read.
type ParsedReply = Option<(u16, Bytes)>;

struct Server {
    origin: String,
    connections: Arc<AtomicUsize>,
}

async fn serve<F>(script: impl Fn(TcpStream) -> F + Send + 'static) -> Server
where
    F: Future<Output: Send> + Send + 'static,
{
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let origin = format!("http://{}", listener.local_addr().unwrap());
    let connections = Arc::new(AtomicUsize::new(0));
    let counted = Arc::clone(&connections);
    tokio::spawn(async move {
        while let Ok((stream, _)) = listener.accept().await {
            counted.fetch_add(1, Ordering::SeqCst);
            tokio::spawn(script(stream));
        }
    });
    Server { origin, connections }
}

async fn read_head(stream: &mut TcpStream) -> Option<()> {
    let mut head = Vec::new();
    while !head.ends_with(b"\r\n\r\n") {
        head.push(stream.read_u8().await.ok()?);
    }
    Some(())
}

/// Gives each request this reply. It hangs up after one that ends in `|`.
async fn serve_fixed_reply(reply: &str) -> Server {
    let (text, hangs_up) =
        (Bytes::from(reply.trim_end_matches('|').to_owned()), reply.ends_with('|'));
    serve(move |mut stream| {
        let text = text.clone();
        async move {
            while read_head(&mut stream).await.is_some() {
                if stream.write_all(&text).await.is_err() || hangs_up {
                    return;
                }
            }
        }
    })
    .await
}

impl Server {
    fn pool(&self) -> Arc<Pool> {
        Arc::new(Pool::new(self.origin.clone()))
    }

    async fn send_with_hyper(&self, verb: Method) -> ParsedReply {
        let request = Request::builder().method(verb).uri(&self.origin).body(Full::default());
        let response = build_client(None, false).unwrap().request(request.unwrap()).await.ok()?;
        Some((response.status().as_u16(), response.collect().await.ok()?.to_bytes()))
    }
}

async fn send(pool: &Arc<Pool>, verb: Method, body: Bytes) -> ParsedReply {
    let outbound = Outbound { verb, url: pool.origin.clone(), body, ..Outbound::default() };
    let response = Arc::clone(pool).send(Box::new(outbound), || (), |_| true).await.ok()?;
    Some((response.status().as_u16(), response.collect().await.ok()?.to_bytes()))
}

const OK: &str = "HTTP/1.1 200 OK\r\n";
const CHUNKED: &str = "HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n";

#[tokio::test]
async fn a_reply_means_what_it_does_to_hyper_and_only_a_clean_one_is_followed_by_another() {
    let long = "x".repeat(300_000);
    let (reused, once, unreadable) = (Some(true), Some(false), None);
    let cases = [
        (format!("{OK}Content-Length: 2\r\n\r\nhi"), reused),
        (format!("{OK}content-length: 2, 2\r\nContent-Length: 02\r\n\r\nhi"), reused),
        (format!("{OK}Content-Length: 300000\r\n\r\n{long}"), reused),
        (format!("{OK}{}Content-Length: 0\r\n\r\n", "a: b\r\n".repeat(99)), reused),
        ("HTTP/1.1 200\nContent-Length: 2\n\nhi".to_owned(), reused),
        ("HTTP/1.1 204 No Content\r\n\r\n".to_owned(), reused),
        (format!("HTTP/1.1 100 Continue\r\n\r\nHTTP/1.1 103 \r\n\r\n{CHUNKED}0\r\n\r\n"), reused),
        (format!("{CHUNKED}2;a=b\r\nhi\r\nA \r\n0123456789\r\n0\r\nSum: 1\r\n\r\n"), reused),
        (format!("{CHUNKED}493e0\r\n{long}\r\n000\r\n\r\n"), reused),
        (format!("{OK}Connection: x, Close\r\nContent-Length: 2\r\n\r\nhi"), once),
        ("HTTP/1.0 200 OK\r\nContent-Length: 2\r\n\r\nhi".to_owned(), once),
        (format!("{OK}\r\nuntil the end|"), once),
        (format!("{OK}Transfer-Encoding: chunked, x\r\n\r\n2\r\nhi|"), once),
        (format!("{OK}Content-Length: 2\r\n\r\nhi{OK}Content-Length: 3\r\n\r\nbad"), once),
        (format!("{CHUNKED}0\r\n\r\n{OK}Content-Length: 3\r\n\r\nbad"), once),
        (format!("{OK}Content-Length: 9\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n\r\n"), once),
        ("HTTP/1.1 304 Not Modified\r\nContent-Length: 5\r\n\r\n".to_owned(), once),
        ("|".to_owned(), unreadable),
        ("SSH-2.0\r\n".to_owned(), unreadable),
        (format!("{OK}Content-Length: 3\r\n\r\nhi|"), unreadable),
        (format!("{OK}Content-Length: 2\r\nContent-Length: 3\r\n\r\nhi!"), unreadable),
        (format!("{OK}Content-Length: +2\r\n\r\nhi"), unreadable),
        (format!("{OK}Content-Length:\r\n\r\n"), unreadable),
        (format!("{OK}Content-Length: 99999999999999999999\r\n\r\n"), unreadable),
        (format!("{OK}Content-Length : 2\r\n\r\nhi"), unreadable),
        (format!("{OK}a: b\r\n folded\r\nContent-Length: 0\r\n\r\n"), unreadable),
        (format!("{OK}{}Content-Length: 0\r\n\r\n", "a: b\r\n".repeat(100)), unreadable),
        (format!("{OK}a: {long}"), unreadable),
        ("HTTP/1.0 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n\r\n".to_owned(), unreadable),
        (format!("{CHUNKED}2\r\nhi\r\n|"), unreadable),
        (format!("{CHUNKED}2\r\nhi!\r\n0\r\n\r\n"), unreadable),
        (format!("{CHUNKED}2\nhi\r\n0\r\n\r\n"), unreadable),
        (format!("{CHUNKED}\r\n\r\n"), unreadable),
        (format!("{CHUNKED}1ffffffffffffffff\r\n"), unreadable),
        (format!("{CHUNKED}1;{long}"), unreadable),
        (format!("{CHUNKED}0\r\n{}", "a: b\r\n".repeat(5000)), unreadable),
    ];
    for (reply, is_reused) in cases {
        let (server, shown) =
            (serve_fixed_reply(&reply).await, reachgate_core::text::quoted(&reply));
        let pool = server.pool();
        let parsed = send(&pool, Method::GET, Bytes::new()).await;
        assert_eq!(parsed.is_some(), is_reused.is_some(), "{shown}");
        assert!(send(&pool, Method::GET, Bytes::new()).await == parsed, "{shown}");
        let connections = server.connections.load(Ordering::SeqCst);
        assert_eq!(connections, if is_reused == reused { 1 } else { 2 }, "{shown}");
        assert!(server.send_with_hyper(Method::GET).await == parsed, "{shown}");
    }
}

#[tokio::test]
async fn the_reply_to_head_has_no_body_and_an_upgrade_is_no_reply() {
    let server = serve_fixed_reply(&format!("{OK}Content-Length: 5\r\n\r\n")).await;
    assert_eq!(send(&server.pool(), Method::HEAD, Bytes::new()).await, Some((200, Bytes::new())));
    let server = serve_fixed_reply("HTTP/1.1 101 Switching Protocols\r\n\r\n").await;
    assert_eq!(send(&server.pool(), Method::GET, Bytes::new()).await, None);
}

#[tokio::test]
async fn a_server_may_answer_before_it_has_read_the_body() {
    let body = Bytes::from(vec![b'x'; 32 << 20]);
    let refusing = serve(|mut stream| async move {
        read_head(&mut stream).await;
        stream.write_all(b"HTTP/1.1 413 \r\nContent-Length: 2\r\n\r\nno").await.unwrap();
        std::future::pending::<()>().await;
    })
    .await;
    let pool = refusing.pool();
    assert_eq!(send(&pool, Method::POST, body.clone()).await, Some((413, "no".into())));
    assert!(pool.take().is_none(), "the rest of the body would begin the next request");

    let echoing = serve(|mut stream| async move {
        read_head(&mut stream).await;
        let (mut from, mut to) = stream.split();
        to.write_all(format!("{OK}Content-Length: {}\r\n\r\n", 32 << 20).as_bytes()).await.unwrap();
        tokio::io::copy(&mut from, &mut to).await.ok()
    })
    .await;
    assert!(send(&echoing.pool(), Method::POST, body.clone()).await == Some((200, body)));
}

#[tokio::test]
async fn a_server_that_accepts_before_it_reads_still_gets_the_whole_body() {
    let mut body = vec![0; 32 << 20];
    for reply in [
        format!("{OK}Content-Length: 0\r\n\r\n"),
        format!("{OK}Content-Length: 2\r\n\r\nhi"),
        format!("{OK}Connection: close\r\nContent-Length: 2\r\n\r\nhi"),
        format!("{CHUNKED}2\r\nhi\r\n0\r\n\r\n"),
    ] {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let pool = Arc::new(Pool::new(format!("http://{}", listener.local_addr().unwrap())));
        let sending = send(&pool, Method::POST, body.clone().into());
        let (parsed, read) = tokio::join!(sending, async {
            let (mut stream, _) = listener.accept().await.unwrap();
            read_head(&mut stream).await;
            stream.write_all(reply.as_bytes()).await.unwrap();
            stream.read_exact(&mut body).await
        });
        assert_eq!(parsed, Some((200, if reply.contains("hi") { "hi" } else { "" }.into())));
        assert!(read.is_ok(), "{reply}");
    }
}

#[tokio::test]
async fn an_idle_connection_that_has_closed_or_spoken_is_not_used() {
    for afterwards in ["", "HTTP/1.1 200 OK\r\nContent-Length: 3\r\n\r\nbad"] {
        let (go, done) =
            (Arc::new(tokio::sync::Notify::new()), Arc::new(tokio::sync::Notify::new()));
        let signals = (Arc::clone(&go), Arc::clone(&done));
        let server = serve(move |mut stream| {
            let (go, done) = signals.clone();
            async move {
                read_head(&mut stream).await;
                stream.write_all(format!("{OK}Content-Length: 2\r\n\r\nhi").as_bytes()).await.ok();
                go.notified().await;
                stream.write_all(afterwards.as_bytes()).await.ok();
                let _kept_open = (!afterwards.is_empty()).then_some(stream);
                done.notify_one();
                std::future::pending::<()>().await;
            }
        })
        .await;
        let pool = server.pool();
        for _ in 0..2 {
            assert_eq!(send(&pool, Method::GET, Bytes::new()).await, Some((200, "hi".into())));
            go.notify_one();
            done.notified().await;
            // Gives the runtime time to notice what the server did.
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
        assert_eq!(server.connections.load(Ordering::SeqCst), 2);
    }
}

#[tokio::test]
async fn an_idle_connection_is_closed_without_another_call() {
    let (closed, mut closings) = tokio::sync::mpsc::unbounded_channel();
    let server = serve(move |mut stream| {
        let closed = closed.clone();
        async move {
            read_head(&mut stream).await;
            stream.write_all(b"HTTP/1.1 204 \r\n\r\n").await.unwrap();
            closed.send(read_head(&mut stream).await).unwrap();
        }
    })
    .await;
    let pool = server.pool();
    send(&pool, Method::GET, Bytes::new()).await.unwrap();
    assert_eq!(
        tokio::time::timeout(Duration::from_secs(60), closings.recv()).await,
        Ok(Some(None))
    );
}

#[test]
fn a_request_goes_only_to_a_plain_path_at_the_origin() {
    let written = |verb, url: &str| {
        let request = Outbound { verb, url: url.to_owned(), ..Outbound::default() };
        wire::encode_request(&request, "http://a:1")
            .map(|parts| String::from_utf8(parts.concat()).unwrap())
    };
    assert_eq!(written(Method::GET, "http://a:1").unwrap(), "GET / HTTP/1.1\r\nhost: a:1\r\n\r\n");
    assert_eq!(
        written(Method::POST, "http://a:1/b?c").unwrap(),
        "POST /b?c HTTP/1.1\r\nhost: a:1\r\ncontent-length: 0\r\n\r\n"
    );
    for url in ["http://a:12/", "http://b:1/", "http://a:1/b c", "http://a:1/\r\nx", "http://a:1/#"]
    {
        assert_eq!(written(Method::GET, url), None, "{url}");
    }
}
