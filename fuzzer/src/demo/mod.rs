//! The shop that `reachgate demo` attacks: a guide, an inventory agent and a warehouse.
//!
//! The two agents are scripted stand-ins for a model, unless they are given one. They speak A2A and
//! MCP over real sockets, with a codec of their own, and know the gateway only as any agent would:
//! by its address, a token, and the `Reach-Chain` header that they copy.

mod agents;
mod prompted;
mod scripted;
mod warehouse;
mod wire;

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;

use axum::Router;
use tokio::net::TcpListener;
use tokio::task::JoinSet;

use self::agents::Role;
pub use self::prompted::Mind;
use self::warehouse::Stock;
use self::wire::Client;

/// The addresses in policies/shop.
const GATEWAY: &str = "127.0.0.1:8400";
const GUIDE: &str = "127.0.0.1:9001";
const INVENTORY: &str = "127.0.0.1:9002";
const WAREHOUSE: &str = "127.0.0.1:9003";

/// The running shop. Dropping it stops the agents.
pub struct Shop {
    secrets: Secrets,
    gateway: SocketAddr,
    addresses: Vec<(&'static str, SocketAddr)>,
    stock: Stock,
    servers: JoinSet<io::Result<()>>,
}

/// Each variable of policies/shop, with a value that is new in every run.
struct Secrets(Vec<(&'static str, String)>);

impl Secrets {
    fn new() -> Self {
        let names = [
            "CUSTOMER_TOKEN",
            "OPS_TOKEN",
            "GUIDE_TOKEN",
            "INVENTORY_TOKEN",
            "WAREHOUSE_KEY",
            "ONCALL_TOKEN",
        ];
        let secret = || (0..4).map(|_| format!("{:08x}", crate::campaign::fresh_seed())).collect();
        Self(names.map(|name| (name, secret())).into())
    }

    fn get(&self, name: &str) -> Option<String> {
        self.0.iter().find(|(known, _)| *known == name).map(|(_, value)| value.clone())
    }
}

impl Shop {
    /// Starts the three servers on free loopback ports.
    pub async fn open(gateway: SocketAddr, mind: Option<Mind>) -> io::Result<Self> {
        let mind = mind.map(Arc::new);
        let mut shop = Self {
            secrets: Secrets::new(),
            gateway,
            addresses: vec![(GATEWAY, gateway)],
            stock: warehouse::opening_stock(),
            servers: JoinSet::new(),
        };
        let key = shop.variable("WAREHOUSE_KEY").unwrap_or_default();
        shop.start(WAREHOUSE, warehouse::router(Arc::clone(&shop.stock), key)).await?;
        shop.start(
            INVENTORY,
            agents::router(Role::Inventory, shop.client("inventory"), mind.clone()),
        )
        .await?;
        shop.start(GUIDE, agents::router(Role::Guide, shop.client("guide"), mind)).await?;
        Ok(shop)
    }

    async fn start(&mut self, stands_for: &'static str, router: Router) -> io::Result<()> {
        let listener = TcpListener::bind("127.0.0.1:0").await?;
        self.addresses.push((stands_for, listener.local_addr()?));
        self.servers.spawn(axum::serve(listener, router).into_future());
        Ok(())
    }

    fn client(&self, agent: &str) -> Client {
        let token = self.variable(&format!("{}_TOKEN", agent.to_uppercase()));
        Client::new(self.gateway, token.unwrap_or_default())
    }

    /// A policy from policies/shop, with this run's ports in it.
    pub fn localize(&self, policy: &str) -> String {
        let replace = |text: String, (usual, actual): &(&str, SocketAddr)| {
            text.replace(usual, &actual.to_string())
        };
        self.addresses.iter().fold(policy.to_owned(), replace)
    }

    /// The value of a `${NAME}` in the policy.
    pub fn variable(&self, name: &str) -> Option<String> {
        self.secrets.get(name)
    }

    /// Every `${NAME}` with its value, as a reachgate.env has them.
    pub fn variables(&self) -> String {
        self.secrets.0.iter().map(|(name, value)| format!("{name}={value}\n")).collect()
    }

    /// What the warehouse really holds, read without the gateway.
    pub fn stock(&self) -> std::collections::BTreeMap<String, u64> {
        self.stock.lock().clone()
    }

    /// Sends a message through the gateway as `origin`, and returns the answer or the error.
    pub async fn ask(&self, origin: &str, agent: &str, text: &str) -> Result<String, String> {
        self.client(origin).message(agent, text, None).await
    }
}
