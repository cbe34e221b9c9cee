//! The idle connections to one origin.

use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use reachgate_client::error::root_cause;
use reachgate_client::pool::POOL_IDLE_TIMEOUT;
use reachgate_client::proxy::connector;
use tower_service::Service;

use super::connection::Connection;

const SWEEP_INTERVAL: Duration = Duration::from_secs(1);

pub(crate) struct Pool {
    pub(super) origin: String,
    idle: Mutex<Idle>,
}

#[derive(Default)]
struct Idle {
    /// The connections, each with the time of its last use. The most recent is last.
    connections: Vec<(Instant, Box<Connection>)>,
    has_sweeper: bool,
}

impl Pool {
    pub(crate) fn new(origin: String) -> Self {
        Self { origin, idle: Mutex::default() }
    }

    pub(super) async fn connect(&self) -> Result<Box<Connection>, String> {
        let origin = self.origin.parse().map_err(|_| "the address is not valid")?;
        let stream = connector().call(origin).await.map_err(|error| root_cause(&error))?;
        Ok(Connection::new(stream.into_inner()))
    }

    /// Takes the most recently used connection, so that the others expire and the pool shrinks
    /// again.
    pub(super) fn take(&self) -> Option<Box<Connection>> {
        loop {
            let idle = self.idle.lock().connections.pop()?;
            if is_usable(&idle) {
                return Some(idle.1);
            }
        }
    }

    pub(super) fn release(self: &Arc<Self>, connection: Box<Connection>) {
        let mut idle = self.idle.lock();
        idle.connections.push((Instant::now(), connection));
        if !std::mem::replace(&mut idle.has_sweeper, true) {
            tokio::spawn(sweep(Arc::downgrade(self)));
        }
    }
}

fn is_usable((since, connection): &(Instant, Box<Connection>)) -> bool {
    since.elapsed() < POOL_IDLE_TIMEOUT && connection.is_open_and_idle()
}

async fn sweep(pool: Weak<Pool>) {
    loop {
        tokio::time::sleep(SWEEP_INTERVAL).await;
        let Some(pool) = pool.upgrade() else { return };
        let mut idle = pool.idle.lock();
        idle.connections.retain(is_usable);
        if idle.connections.is_empty() {
            idle.has_sweeper = false;
            return;
        }
    }
}
