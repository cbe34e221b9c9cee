//! Accepts connections, and drains them when the gateway stops.

mod activity;
mod background;
mod connection;
mod open_connections;

use std::io;
use std::net::SocketAddr;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use reachgate_core::state::State;
use tokio::net::{TcpListener, TcpSocket};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, timeout_at};

use self::connection::ListenerKind;
use crate::gateway::Gateway;
use crate::identity::Peer;
use crate::server::activity::Activity;
use crate::server::open_connections::OpenConnections;

/// Beyond `limits.connections`, this many more are accepted, only to be sent a refusal.
const MAX_OVER_LIMIT_CONNECTIONS: usize = 256;

/// Binds a listener and raises the limit on open files. An error names the address.
pub fn bind(address: SocketAddr) -> io::Result<TcpListener> {
    // Each call in flight needs two descriptors, and the usual soft limit is 1,024.
    #[cfg(unix)]
    {
        use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
        let Rlimit { current, maximum } = getrlimit(Resource::Nofile);
        let wanted = maximum.unwrap_or(u64::MAX).min(1 << 20);
        let _ = setrlimit(
            Resource::Nofile,
            Rlimit { current: current.map(|now| now.max(wanted)), maximum },
        );
    }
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

/// Serves until `stop` completes. Calls in flight then get the grace period that
/// it returns.
///
/// The port stays open meanwhile, since those calls need the gateway for calls of their own.
/// Only new chains are refused.
pub async fn serve(
    gateway: Arc<Gateway>,
    listener: &TcpListener,
    stop: impl Future<Output = Duration>,
) {
    let drain = async {
        let grace = stop.await;
        let deadline = Instant::now() + grace;
        gateway.engine.draining.store(true, Ordering::SeqCst);
        let drained = async {
            while gateway.engine.in_flight.load(Ordering::SeqCst) > 0
                || gateway.engine.store.peek(State::has_running_hosted_call) == Some(true)
            {
                sleep(Duration::from_millis(10)).await;
            }
        };
        let _ = timeout_at(deadline, drained).await;
        deadline
    };
    tokio::select! {
        () = accept(&gateway, listener, ListenerKind::Agents, drain) => {}
        () = background::run(&gateway) => {}
    }
    close(&gateway).await;
}

/// Saves what the next start needs, and stops the stdio servers. [`serve`] ends with this.
pub async fn close(gateway: &Gateway) {
    gateway.engine.log.make_room();
    gateway.engine.summarize_unauthenticated(true);
    gateway.engine.save_policies();
    tokio::join!(
        gateway.engine.store.close(),
        gateway.spans.flush(&gateway.engine),
        gateway.upstream.close()
    );
}

/// Serves the admin API for as long as [`serve`] runs, draining included.
pub async fn serve_admin(gateway: Arc<Gateway>, listener: TcpListener) {
    let mut closing = gateway.closing.subscribe();
    let closed = async move {
        let _ = closing.wait_for(|closing| *closing).await;
        Instant::now()
    };
    accept(&gateway, &listener, ListenerKind::Admin, closed).await;
}

/// Accepts until `drain` gives the time by which connections must have closed.
async fn accept(
    gateway: &Arc<Gateway>,
    listener: &TcpListener,
    listener_kind: ListenerKind,
    drain: impl Future<Output = Instant>,
) {
    let (mut served, mut over_limit) = (OpenConnections::default(), JoinSet::new());
    let mut drain = pin!(drain);
    let deadline = loop {
        let accepted = tokio::select! {
            biased;
            deadline = &mut drain => break deadline,
            true = served.join_next() => continue,
            Some(_) = over_limit.join_next() => continue,
            accepted = listener.accept() => accepted,
        };
        match accepted {
            Ok((stream, _)) => {
                let is_over_limit =
                    !served.make_room(gateway.engine.deployment().limits().connections);
                let (peer, activity) = (Peer { is_over_limit, ..Peer::default() }, Activity::new());
                let (caller, refusals) = (Arc::clone(&peer.caller), Arc::downgrade(&peer.refusals));
                let connection = connection::run(
                    Arc::clone(gateway),
                    listener_kind,
                    stream,
                    peer,
                    activity.clone(),
                );
                if !is_over_limit {
                    served.spawn(activity, caller, refusals, connection);
                } else if over_limit.len() < MAX_OVER_LIMIT_CONNECTIONS {
                    over_limit.spawn(connection);
                }
            }
            Err(error) => {
                // Usually out of file descriptors, which trying again at once would not cure.
                tracing::error!("cannot accept a connection: {error}");
                sleep(Duration::from_millis(100)).await;
            }
        }
    };
    gateway.closing.send_replace(true);
    let _ = timeout_at(deadline, async { while served.join_next().await {} }).await;
    // Dropping a call settles it as `unknown`.
    served.close_all().await;
}
