//! `--watch`: alerts, trends, and the pool of several regions.

use std::process::Stdio;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use axum::response::IntoResponse;
use http::StatusCode;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::support::{Project, Redis, Upstream, eventually, signal};

#[tokio::test]
async fn a_failure_and_its_recovery_are_posted_and_not_too_often() {
    let (is_up, hook, project) =
        (Arc::new(AtomicBool::new(false)), Upstream::always_ok().await, Project::empty());
    let state = Arc::clone(&is_up);
    let app = Upstream::answering(move |_| {
        let status =
            if state.load(Ordering::SeqCst) { StatusCode::OK } else { StatusCode::BAD_GATEWAY };
        async move { (status, "<!channel>").into_response() }
    })
    .await;
    for (name, notify) in [
        ("usual", format!("'{}'", hook.url)),
        ("eager", format!("{{url: '{}', min_interval: 1ms}}", hook.url)),
    ] {
        project.write(name, &format!("version: 1\nnotify: {notify}\nprobes: {{name: {name}, owner: shop, endpoint: '{}'}}", app.url));
    }
    let watch = project
        .command(&["probe", "usual", "eager", "--watch", "--interval", "20ms", "--region", "eu"])
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    let (process, output) = (watch.id().unwrap(), tokio::spawn(watch.wait_with_output()));
    let posts = |name: &str| {
        hook.received()
            .iter()
            .map(|post| post.json())
            .filter(|post| post["probe"] == name)
            .collect::<Vec<_>>()
    };
    eventually("three failures", async || (posts("eager").len() >= 3).then_some(())).await;
    is_up.store(true, Ordering::SeqCst);
    let rounds = app.count();
    eventually("more rounds", async || (app.count() > rounds + 8).then_some(())).await;
    signal(process, "INT").await;

    let [first] = &posts("usual")[..] else { panic!("{:?}", posts("usual")) };
    assert_eq!(
        ["event", "owner", "region", "phase"].map(|key| first[key].clone()),
        ["failed", "shop", "eu", "status"]
    );
    assert!(first["text"].as_str().unwrap().ends_with("&lt;!channel&gt;"));
    assert_eq!(posts("eager").iter().filter(|post| post["event"] == "recovered").count(), 1);
    let output = output.await.unwrap().unwrap();
    let said = String::from_utf8(output.stdout).unwrap();
    assert!(
        output.status.success()
            && regex::Regex::new(r"usual \(eu\) +x+[▁-█]+ +\d+ of \d+ passed")
                .unwrap()
                .is_match(&said),
        "{said}"
    );
}

/// Stands before a Redis, and says that the time is the year 2001.
async fn with_wrong_clock(redis: u16) -> String {
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("redis://{}", listener.local_addr().unwrap());
    tokio::spawn(async move {
        while let Ok((mut client, _)) = listener.accept().await {
            let (mut server, mut chunks) = (
                tokio::net::TcpStream::connect(("127.0.0.1", redis)).await.unwrap(),
                ([0; 8192], [0; 8192]),
            );
            loop {
                let _ = tokio::select! {
                    read = client.read(&mut chunks.0) => match &chunks.0[..read.unwrap_or(0)] {
                        [] => break,
                        b"*1\r\n$4\r\nTIME\r\n" => client.write_all(b"*2\r\n$10\r\n1000000000\r\n$1\r\n0\r\n").await,
                        bytes => server.write_all(bytes).await,
                    },
                    read = server.read(&mut chunks.1) => client.write_all(&chunks.1[..read.unwrap()]).await,
                };
            }
        }
    });
    url
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn regions_pool_their_results_and_a_wrong_clock_is_told_of() {
    let (redis, app) = (Redis::start().await, Upstream::always_ok().await);
    let [eu, us] = [Project::new(&redis.setting()), Project::empty()];
    [&eu, &us].into_iter().for_each(|project| {
        project.write(
            "probes.yaml",
            &format!("version: 1\nprobes: {{name: up, endpoint: '{}'}}", app.url),
        )
    });
    let mut command = us.command(&["probe", "probes.yaml", "--region", "us"]);
    let warned = command
        .env("REACHGATE_REDIS", with_wrong_clock(redis.port()).await)
        .output()
        .await
        .unwrap()
        .stderr;
    assert!(String::from_utf8(warned).unwrap().contains("ms ahead of the Redis server's"));

    let file = std::fs::File::create(eu.path("said")).unwrap();
    let _watch = eu
        .command(&["probe", "probes.yaml", "--watch", "--region", "eu"])
        .stderr(file.try_clone().unwrap())
        .stdout(file)
        .spawn()
        .unwrap();
    let said = eventually("the trends", async || {
        Some(eu.read("said")).filter(|said| said.contains("up (us)"))
    })
    .await;
    assert!(said.contains("up (eu)") && !said.contains("clock"), "{said}");
}
