//! Finds the Redis server that takes the gateway's writes: a single one, the primary that Sentinel
//! names, or the node of a cluster that has the gateway's keys.
//!
//! The `redis` crate's cluster client reconnects unseen, which would drop a `WATCH`. So the gateway
//! always talks to one server, and looks for it anew after any error.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use parking_lot::Mutex;
use redis::aio::MultiplexedConnection;
use redis::{
    AsyncConnectionConfig, Client, ConnectionAddr, ConnectionInfo, ErrorKind, InfoDict,
    RedisConnectionInfo, RedisError, RedisResult, TlsCertificates, Value, cmd,
};

const TIMEOUT: Duration = Duration::from_secs(2);
/// A replica acknowledges once a second. One that is further behind is not waited for.
const MAX_REPLICA_LAG_SECONDS: u64 = 2;

/// The configured addresses of Redis, and how to log in there.
#[derive(Clone)]
pub struct RedisServers {
    pub(crate) addresses: Vec<ConnectionInfo>,
    pub(crate) tls: Option<TlsCertificates>,
    pub(crate) sentinel: SentinelSettings,
    pub prefix: String,
    /// The nodes that a cluster has named, for when the configured ones are down.
    cluster_nodes: Arc<Mutex<Vec<ConnectionInfo>>>,
}

/// Which of Sentinel's primaries to use, and the account there if it is not the one at Sentinel.
#[derive(Clone, Default, PartialEq)]
pub(crate) struct SentinelSettings {
    pub(crate) master: Option<String>,
    pub(crate) username: Option<String>,
    pub(crate) password: Option<String>,
}

/// A connection to the server that takes writes.
pub(crate) struct Primary {
    pub(crate) connection: MultiplexedConnection,
    /// The start of every key. In a cluster it is a hash tag, since a transaction needs one slot.
    pub(crate) prefix: String,
    pub(crate) can_fail_over: bool,
}

impl RedisServers {
    pub fn new(addresses: Vec<ConnectionInfo>, prefix: String) -> Self {
        let (sentinel, cluster_nodes) = Default::default();
        Self { addresses, tls: None, sentinel, prefix, cluster_nodes }
    }

    pub(crate) fn is_same(&self, other: &Self) -> bool {
        let settings = |servers: &Self| {
            let addresses = servers.addresses.iter().map(|it| {
                let account = it.redis_settings();
                (
                    it.addr().to_string(),
                    account.db(),
                    [account.username(), account.password()].map(|it| it.map(str::to_owned)),
                )
            });
            let tls = servers.tls.as_ref().map(|tls| {
                (tls.root_cert.clone(), tls.client_tls.as_ref().map(|own| own.client_cert.clone()))
            });
            (addresses.collect::<Vec<_>>(), tls)
        };
        (&self.prefix, &self.sentinel, settings(self))
            == (&other.prefix, &other.sentinel, settings(other))
    }

    pub(crate) async fn connect(&self) -> RedisResult<Primary> {
        let mut result = Err(unusable("no address is given"));
        let known = self.cluster_nodes.lock().clone();
        for address in self.addresses.iter().chain(&known) {
            result = self.connect_through(address).await;
            if result.is_ok() {
                break;
            }
        }
        result
    }

    pub(crate) fn client(&self, address: &ConnectionInfo) -> RedisResult<Client> {
        match &self.tls {
            Some(tls) => Client::build_with_tls(address.clone(), tls.clone()),
            None => Client::open(address.clone()),
        }
    }

    async fn open(&self, address: &ConnectionInfo) -> RedisResult<MultiplexedConnection> {
        let options = AsyncConnectionConfig::new()
            .set_connection_timeout(Some(TIMEOUT))
            .set_response_timeout(Some(TIMEOUT));
        self.client(address)?.get_multiplexed_async_connection_with_config(&options).await
    }

    async fn connect_through(&self, address: &ConnectionInfo) -> RedisResult<Primary> {
        let (mut connection, mut prefix) = (self.open(address).await?, self.prefix.clone());
        let server = info(&mut connection, "server").await;
        let mode = server.get::<String>("redis_mode").or_else(|| server.get("server_mode"));
        let primary = match mode.as_deref() {
            Some("sentinel") => self.ask_sentinels().await?,
            Some("cluster") => {
                prefix = format!("{{{prefix}}}");
                self.ask_cluster(&mut connection, address, &prefix).await?
            }
            _ if self.addresses.len() > 1 => {
                return Err(unusable(
                    "several addresses must be those of Sentinel or of a cluster",
                ));
            }
            _ => return Ok(Primary { connection, prefix, can_fail_over: false }),
        };
        let mut connection = self.open(&primary).await?;
        if info(&mut connection, "replication").await.get::<String>("role").as_deref()
            == Some("slave")
        {
            return Err(unusable("a failover is under way"));
        }
        Ok(Primary { connection, prefix, can_fail_over: true })
    }

    /// Asks every Sentinel, since only the one that leads a failover knows of it at once.
    async fn ask_sentinels(&self) -> RedisResult<ConnectionInfo> {
        let ask = async |address| {
            let mut sentinel = self.open(address).await.ok()?;
            let masters = cmd("SENTINEL")
                .arg("MASTERS")
                .query_async::<Vec<HashMap<String, String>>>(&mut sentinel)
                .await
                .ok()?;
            let is_wanted = |master: &&HashMap<_, _>| match &self.sentinel.master {
                Some(name) => master.get("name") == Some(name),
                None => masters.len() == 1,
            };
            Some((address, masters.iter().find(is_wanted)?.clone()))
        };
        let answers: Vec<_> =
            join_all(self.addresses.iter().map(ask)).await.into_iter().flatten().collect();
        if answers
            .iter()
            .any(|(_, it)| it.get("flags").is_some_and(|it| it.contains("failover_in_progress")))
        {
            return Err(unusable("a failover is under way"));
        }
        let newest =
            answers.iter().max_by_key(|(_, it)| it.get("config-epoch")?.parse::<u64>().ok());
        let found = newest.and_then(|(address, master)| {
            Some(moved_to(address, master.get("ip")?, master.get("port")?.parse().ok()?))
        });
        let address = found
            .ok_or_else(|| unusable("set `state.sentinel.master` to a name that Sentinel knows"))?;
        let mut account = address.redis_settings().clone();
        if let Some(password) = &self.sentinel.password {
            account = RedisConnectionInfo::default().set_password(password);
        }
        if let Some(username) = &self.sentinel.username {
            account = account.set_username(username);
        }
        Ok(address.set_redis_settings(account))
    }

    async fn ask_cluster(
        &self,
        connection: &mut MultiplexedConnection,
        address: &ConnectionInfo,
        prefix: &str,
    ) -> RedisResult<ConnectionInfo> {
        let mut commands = redis::pipe();
        commands.cmd("CLUSTER").arg("KEYSLOT").arg(prefix).cmd("CLUSTER").arg("SLOTS");
        let (slot, ranges): (i64, Vec<Vec<Value>>) = commands.query_async(connection).await?;
        let to_address = |node: &Value| match node.as_sequence()? {
            [host, Value::Int(port), ..] => {
                let host: String = redis::from_redis_value_ref(host).unwrap_or_default();
                Some(moved_to(address, &host, (*port).try_into().ok()?))
            }
            _ => None,
        };
        // Each range is its first and last slot, its primary, and then its replicas.
        let nodes = ranges.iter().find_map(|range| match range.as_slice() {
            [Value::Int(first), Value::Int(last), nodes @ ..]
                if (*first..=*last).contains(&slot) =>
            {
                Some(nodes.iter().filter_map(to_address).collect::<Vec<_>>())
            }
            _ => None,
        });
        let primary = nodes.iter().flatten().next().cloned();
        let primary =
            primary.ok_or_else(|| unusable("no node of the cluster has the gateway's slot"))?;
        *self.cluster_nodes.lock() = nodes.unwrap_or_default();
        Ok(primary)
    }
}

/// How many replicas are keeping up with the primary.
pub(crate) async fn count_replicas(connection: &mut MultiplexedConnection) -> usize {
    let replication = info(connection, "replication").await;
    let replicas = (0..).map_while(|number| replication.get::<String>(&format!("slave{number}")));
    let keeps_up = |replica: &String| {
        let lag =
            replica.split(',').find_map(|field| field.strip_prefix("lag=")?.parse::<u64>().ok());
        replica.contains("state=online") && lag.is_some_and(|lag| lag <= MAX_REPLICA_LAG_SECONDS)
    };
    replicas.filter(keeps_up).count()
}

/// A section of `INFO`. It is empty if the server does not let the gateway ask.
pub(crate) async fn info(connection: &mut MultiplexedConnection, section: &str) -> InfoDict {
    let text: String = cmd("INFO").arg(section).query_async(connection).await.unwrap_or_default();
    InfoDict::new(&text)
}

/// The same settings for another server. An empty host means the same host.
fn moved_to(address: &ConnectionInfo, new_host: &str, new_port: u16) -> ConnectionInfo {
    let mut moved = address.addr().clone();
    if let ConnectionAddr::Tcp(host, port) | ConnectionAddr::TcpTls { host, port, .. } = &mut moved
    {
        *port = new_port;
        if !new_host.is_empty() {
            new_host.clone_into(host);
        }
    }
    address.clone().set_addr(moved)
}

fn unusable(cause: &'static str) -> RedisError {
    (ErrorKind::Client, cause).into()
}
