//! Connections, proxies, redirects and the addresses in a reply's headers.

use std::sync::{Arc, Mutex};

use axum::response::IntoResponse;
use http::StatusCode;
use serde_json::json;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpListener;

use crate::support::{Bank, Gateway, Project, Upstream, client, result};

fn service(url: &str, protocol: &str, more: &str) -> Project {
    Project::new(&format!(
        "agents:
  user: {{auth: {{token: user-token}}, starts_tasks: true}}
  service: {{url: '{url}', protocol: {protocol}, capabilities: {{any: {{method: '*'}}}}}}
grants: {{from: user, allow: service/any}}
{more}"
    ))
}

async fn get(gateway: &Gateway, path: &str) -> crate::support::Reply {
    gateway.request("GET", &format!("service{path}")).by("user").send().await
}

/// Answers the first request on each connection with `reply`, and closes it at the second.
async fn one_reply_each(reply: &'static str) -> (String, Arc<Mutex<Vec<String>>>) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let (url, heads) = (format!("http://{}", listener.local_addr().unwrap()), Arc::default());
    let seen: Arc<Mutex<Vec<String>>> = Arc::clone(&heads);
    tokio::spawn(async move {
        while let Ok((mut stream, _)) = listener.accept().await {
            let seen = Arc::clone(&seen);
            tokio::spawn(async move {
                let mut head = Vec::new();
                while !head.ends_with(b"\r\n\r\n") {
                    head.push(stream.read_u8().await.unwrap());
                }
                seen.lock().unwrap().push(String::from_utf8(head).unwrap());
                stream.write_all(reply.as_bytes()).await.unwrap();
                let _ = stream.read_u8().await;
            });
        }
    });
    (url, heads)
}

#[tokio::test]
async fn a_connection_is_not_used_again_after_a_server_error() {
    let (url, heads) = one_reply_each("HTTP/1.1 500 Oops\r\ncontent-length: 0\r\n\r\n").await;
    let mut proxied = service("http://agent.invalid", "http", "");
    proxied.environment = vec![("HTTP_PROXY", url.clone())];
    // These two are served by different clients.
    for project in [service(&url, "http", ""), proxied] {
        let gateway = project.serve().await;
        for _ in 0..5 {
            let reply = get(&gateway, "/a").await;
            assert_eq!((reply.status, reply.code()), (500, "ok"));
        }
    }
    assert!(heads.lock().unwrap().iter().all(|head| head.contains("user-agent: reachgate/")));
}

#[tokio::test]
async fn an_outbound_proxy_is_used_for_all_but_loopback() {
    let (proxy, heads) = one_reply_each("HTTP/1.1 403 No\r\ncontent-length: 0\r\n\r\n").await;
    let (direct, proxy) = (Upstream::always_ok().await, proxy.replace("//", "//ann:proxy-secret@"));
    for (url, request_line) in [
        ("http://agent.invalid/api", Some("GET http://agent.invalid/api/a HTTP/1.1")),
        ("https://agent.invalid/api", Some("CONNECT agent.invalid:443 HTTP/1.1")),
        (&direct.url, None),
    ] {
        let mut project = service(url, "http", "");
        project.environment = vec![("HTTP_PROXY", proxy.clone()), ("HTTPS_PROXY", proxy.clone())];
        let gateway = project.serve().await;
        let reply = get(&gateway, "/a").await;
        let head = heads.lock().unwrap().pop();
        assert_eq!(head.as_ref().and_then(|head| head.lines().next()), request_line);
        assert!(head.is_none_or(|head| head.contains("Basic YW5uOnByb3h5LXNlY3JldA==")));
        assert!(!(reply.text + &gateway.stderr()).contains("proxy-secret"));
    }
    assert_eq!(direct.last().header("proxy-authorization"), None);
}

#[tokio::test]
async fn a_used_connection_may_idle_past_the_time_for_a_request() {
    let upstream = Upstream::always_ok().await;
    let gateway = service(&upstream.url, "http", "limits: {request_timeout: 2s}").serve().await;
    let request =
        "GET /service/a HTTP/1.1\r\nhost: localhost\r\nauthorization: Bearer user-token\r\n";
    let mut used = gateway.connect().await;
    used.write_all(format!("{request}\r\n").as_bytes()).await.unwrap();
    // The end of a later connection that is never used shows that the time has passed.
    for _ in 0..2 {
        let _ = gateway.connect().await.read_u8().await;
    }
    used.write_all(format!("{request}connection: close\r\n\r\n").as_bytes()).await.unwrap();
    let mut replies = String::new();
    used.read_to_string(&mut replies).await.unwrap();
    assert_eq!(replies.matches("200 OK").count(), 2, "{replies}");

    let gateway = service(&upstream.url, "http", "limits: {idle_timeout: 1s}").serve().await;
    let mut idle = gateway.connect().await;
    idle.write_all(format!("{request}\r\n").as_bytes()).await.unwrap();
    crate::support::with_timeout("the end", idle.read_to_string(&mut replies)).await.unwrap();
}

#[tokio::test]
async fn a_redirect_about_a_final_slash_is_followed_and_no_other() {
    let upstream = Upstream::answering(|request| async move {
        let to = |location: &str| {
            (StatusCode::TEMPORARY_REDIRECT, [("location", location.to_owned())]).into_response()
        };
        match request.target.as_str() {
            "/mcp" => to("/mcp/"),
            "/bare/" => to(&format!("http://{}/bare", request.header("host").unwrap())),
            "/loop" => to("/loop/"),
            "/loop/" => to("/loop"),
            "/moved" => to("/mcp/"),
            _ => result(&request, json!({"content": []})),
        }
    })
    .await;
    for (path, code, requests) in [
        ("mcp", "ok", 2),
        ("bare/", "ok", 2),
        ("loop", "NETWORK_ERROR", 2),
        ("moved", "NETWORK_ERROR", 1),
    ] {
        let gateway = service(&format!("{}/{path}", upstream.url), "mcp", "").serve().await;
        let before = upstream.count();
        let reply = gateway.post("service").by("user").tool("pay", json!({})).send().await;
        assert_eq!(
            (reply.status, reply.code(), upstream.count() - before),
            (200, code, requests),
            "{path}"
        );
        assert_eq!(upstream.last().json()["params"]["name"], "pay");
        assert_eq!(gateway.project.records().await.len(), 1);
    }
}

#[tokio::test]
async fn links_lead_through_the_gateway_and_a_fixed_query_stays_secret() {
    let upstream = Upstream::holding().await;
    let url = format!("{}/api?key=query-secret%2B1", upstream.url);
    let gateway = service(&url, "http", "").serve().await;
    for path in ["/items?key=mine", "/items?KEY[]=mine"] {
        assert_eq!(get(&gateway, path).await.code(), "BAD_REQUEST");
    }
    let asked = gateway
        .request("GET", "service/items?page=1")
        .by("user")
        .with_client(&client(None, false))
        .start();
    let held = upstream.next().await;
    assert_eq!(
        (upstream.count(), &*held.request.target),
        (1, "/api/items?page=1&key=query-secret%2B1")
    );
    let own = &upstream.url;
    let link = format!(
        r#"<{own}/api/items?key=query-secret%2B1&page=2>; rel="next", <?page=9>; rel=last, <{own}/admin>; rel=up, <http://elsewhere.invalid/api/items>; rel=prev"#
    );
    let headers = [("link", link), ("location", "items/7?key=query-secret%2B1".to_owned())];
    held.respond((
        headers,
        "see /items?key=query-secret%2B1 or /in?to=%3Fkey%3Dquery-secret%252B1",
    ));
    let (reply, base) = (asked.await.unwrap(), &gateway.url);
    let expected = format!(
        r#"<{base}/service/items?page=2>; rel="next", <{base}/service/items?page=9>; rel=last"#
    );
    assert_eq!(
        (reply.header("link"), reply.header("location")),
        (Some(&*expected), Some("/service/items/7"))
    );

    assert_eq!(reply.text, "see /items?hidden or /in?to=%3Fhidden");

    let echo = gateway.request("GET", "service/items?note=query-secret%2B1").by("user").start();
    drop(upstream.next().await);
    echo.await.unwrap();
    assert!(
        !(gateway.project.all_files(".reachgate") + &gateway.stderr()).contains("query-secret")
    );
    gateway.project.configure("agents: {a: {url: 'htp://a/?key=query-secret', protocol: http}}");
    let refused = gateway.project.run(&["serve"]).await;
    assert!(refused.status == 2 && !refused.text.contains("query-secret"), "{}", refused.text);
}

#[tokio::test]
async fn a_redirect_is_the_callers_to_follow_where_it_changes_an_argument_or_leaves_the_agent() {
    let upstream = Upstream::holding().await;
    let project = service(&upstream.url, "http, allow_redirects: 'https://files.invalid'", "");
    project
        .write("reachgate.yaml", &project.read("reachgate.yaml").replace("'*'", "'GET /{+path}'"));
    let gateway = project.serve().await;
    for (location, expected) in [
        ("/docs/", Some("/service/docs/")),
        ("https://files.invalid/a?signature=1", Some("https://files.invalid/a?signature=1")),
        ("https://other.invalid/a", None),
    ] {
        let asked = gateway.request("GET", "service/docs").by("user").start();
        upstream.next().await.respond((StatusCode::FOUND, [("location", location)]));
        assert_eq!(asked.await.unwrap().header("location"), expected);
    }
}

#[tokio::test]
async fn a_webhook_that_asks_for_a_pause_gets_it() {
    let hook = Upstream::holding().await;
    let rules = "rules: {name: big, kind: approval, calls: bank/pay}";
    let bank = Bank::open(&format!("  notify: '{}'\n{rules}", hook.url)).await;
    bank.expect_refused(bank.call("pay", json!({"cents": 1})), "APPROVAL_REQUIRED").await;
    let first = hook.next().await;
    let refused = std::time::Instant::now();
    first.respond((StatusCode::TOO_MANY_REQUESTS, [("retry-after", "3")]));
    hook.next().await;
    // A slow machine only makes this longer.
    assert!(refused.elapsed().as_secs() >= 3);
}
