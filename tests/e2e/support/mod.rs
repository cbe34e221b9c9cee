mod authority;
mod bank;
mod client;
mod gateway;
mod redis;
mod signer;
mod upstream;

use std::time::Duration;

pub(crate) use authority::Authority;
pub(crate) use bank::Bank;
pub(crate) use client::{Call, Reply, client, provider, tls_builder};
pub(crate) use gateway::{Gateway, Project, signal};
pub(crate) use redis::Redis;
pub(crate) use signer::{Signer, claims};
pub(crate) use upstream::{HeldRequest, Received, Upstream, json_reply, result};

/// Only keeps a broken test from hanging. Nothing passes or fails by being quick.
pub(crate) async fn with_timeout<T>(what: &str, future: impl Future<Output = T>) -> T {
    let answer = tokio::time::timeout(Duration::from_secs(60), future).await;
    answer.unwrap_or_else(|_| panic!("gave up waiting for {what}"))
}

/// Asks again until there is an answer.
pub(crate) async fn eventually<T>(what: &str, mut poll: impl AsyncFnMut() -> Option<T>) -> T {
    with_timeout(what, async {
        loop {
            match poll().await {
                Some(answer) => return answer,
                None => tokio::time::sleep(Duration::from_millis(10)).await,
            }
        }
    })
    .await
}

/// A loopback port on which nothing listens, and which stays ours for as long as it is held.
pub(crate) struct ReservedPort(tokio::net::TcpSocket);

impl ReservedPort {
    pub(crate) fn new() -> Self {
        let socket = tokio::net::TcpSocket::new_v4().unwrap();
        // Lets the gateway listen here, which a socket that is only bound does not prevent.
        socket.set_reuseaddr(true).unwrap();
        socket.bind(([127, 0, 0, 1], 0).into()).unwrap();
        Self(socket)
    }

    pub(crate) fn address(&self) -> std::net::SocketAddr {
        self.0.local_addr().unwrap()
    }
}

/// A figure of a process's memory, such as `VmRSS`, in bytes.
#[cfg(target_os = "linux")]
pub(crate) fn memory_of(process: u32, field: &str) -> u64 {
    let status = std::fs::read_to_string(format!("/proc/{process}/status")).unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix(field)).unwrap();
    1024 * line.trim_matches(|c: char| !c.is_ascii_digit()).parse::<u64>().unwrap()
}
