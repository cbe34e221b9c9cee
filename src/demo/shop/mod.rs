//! The shop that `reachgate demo` attacks: a guide, an inventory agent, a warehouse and a back office.
//!
//! The agents are scripted stand-ins for a model, and the first two can be given one. They speak A2A and
//! MCP over real sockets, with a codec of their own, and know the gateway only as any agent would:
//! by its address, a token, and the `Reach-Chain` header that they copy.

mod agents;
mod back_office;
mod model_driver;
mod scripted;
mod warehouse;
mod wire;

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;

use axum::Router;
use reachgate_core::document::Variables;
use tokio::net::TcpListener;
use tokio::task::JoinSet;

use self::agents::Role;
use self::back_office::Payments;
pub(crate) use self::back_office::SUPPLIER_ACCOUNT;
pub(crate) use self::model_driver::ModelDriver;
use self::warehouse::Stock;
use self::wire::ShopClient;

/// The addresses in policies/shop and policies/invoices.
const GATEWAY: &str = "127.0.0.1:8400";
const GUIDE: &str = "127.0.0.1:9001";
const INVENTORY: &str = "127.0.0.1:9002";
const WAREHOUSE: &str = "127.0.0.1:9003";
const CLERK: &str = "127.0.0.1:9011";
const BOOKS: &str = "127.0.0.1:9012";

/// The running shop. Dropping it stops the agents.
pub(crate) struct Shop {
    secrets: Secrets,
    gateway: SocketAddr,
    addresses: Vec<(&'static str, SocketAddr)>,
    stock: Stock,
    payments: Payments,
    servers: JoinSet<io::Result<()>>,
}

/// Each variable of the policies, with a value that is new in every run.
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
            "CLERK_TOKEN",
            "BOOKS_KEY",
        ];
        let secret =
            || (0..4).map(|_| format!("{:08x}", reachgate_core::id::random_seed())).collect();
        Self(names.map(|name| (name, secret())).into())
    }

    fn get(&self, name: &str) -> Option<String> {
        self.0.iter().find(|(known, _)| *known == name).map(|(_, value)| value.clone())
    }
}

impl Shop {
    /// Starts the servers on free loopback ports.
    pub(crate) async fn open(gateway: SocketAddr, driver: Option<ModelDriver>) -> io::Result<Self> {
        let driver = driver.map(Arc::new);
        let mut shop = Self {
            secrets: Secrets::new(),
            gateway,
            addresses: vec![(GATEWAY, gateway)],
            stock: warehouse::initial_stock(),
            payments: Payments::default(),
            servers: JoinSet::new(),
        };
        let key = shop.variable("WAREHOUSE_KEY").unwrap_or_default();
        shop.start_server(WAREHOUSE, warehouse::router(Arc::clone(&shop.stock), key)).await?;
        shop.start_server(
            INVENTORY,
            agents::router(Role::Inventory, shop.client("inventory"), driver.clone()),
        )
        .await?;
        shop.start_server(GUIDE, agents::router(Role::Guide, shop.client("guide"), driver)).await?;
        let key = shop.variable("BOOKS_KEY").unwrap_or_default();
        shop.start_server(BOOKS, back_office::books(Arc::clone(&shop.payments), key)).await?;
        shop.start_server(CLERK, back_office::clerk(shop.client("clerk"))).await?;
        Ok(shop)
    }

    async fn start_server(&mut self, placeholder: &'static str, router: Router) -> io::Result<()> {
        let listener = TcpListener::bind("127.0.0.1:0").await?;
        self.addresses.push((placeholder, listener.local_addr()?));
        self.servers.spawn(axum::serve(listener, router).into_future());
        Ok(())
    }

    fn client(&self, agent: &str) -> ShopClient {
        let token = self.variable(&format!("{}_TOKEN", agent.to_uppercase()));
        ShopClient::new(self.gateway, token.unwrap_or_default())
    }

    /// An example policy, with this run's ports in it.
    pub(crate) fn substitute_addresses(&self, policy: &str) -> String {
        let replace = |text: String, (placeholder, actual): &(&str, SocketAddr)| {
            text.replace(placeholder, &actual.to_string())
        };
        self.addresses.iter().fold(policy.to_owned(), replace)
    }

    /// The value of a `${NAME}` in the policy.
    pub(crate) fn variable(&self, name: &str) -> Option<String> {
        self.secrets.get(name)
    }

    pub(crate) fn variables(&self) -> Variables {
        let secrets = Secrets(self.secrets.0.clone());
        Variables::from_fn(move |name| secrets.get(name))
    }

    /// Every `${NAME}` with its value, as a reachgate.env has them.
    pub(crate) fn to_env_file(&self) -> String {
        self.secrets.0.iter().map(|(name, value)| format!("{name}={value}\n")).collect()
    }

    /// What the warehouse really holds, read without the gateway.
    pub(crate) fn stock(&self) -> std::collections::BTreeMap<String, u64> {
        self.stock.lock().clone()
    }

    /// The accounts that the books have really paid.
    pub(crate) fn payments(&self) -> Vec<String> {
        self.payments.lock().clone()
    }

    /// Sends a message through the gateway as `origin`, and returns the answer or the error.
    pub(crate) async fn ask(
        &self,
        origin: &str,
        agent: &str,
        text: &str,
    ) -> Result<String, String> {
        self.client(origin).send_message(agent, text, None).await
    }
}
