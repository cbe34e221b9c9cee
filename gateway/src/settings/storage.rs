//! The `state` section: where state is stored.

use reachgate_client::tls::{read_client, read_pem};
use reachgate_core::document::{Document, Files};
use reachgate_core::keys::Keys;
use reachgate_core::yaml::{Diagnostic, Fields, Node};
use redis::{ClientTlsConfig, ConnectionAddr, IntoConnectionInfo, TlsCertificates};

use crate::redis_servers::{RedisServers, SentinelSettings};

const KEYS: &[&str] = &["redis", "key", "prefix", "tls", "sentinel"];
const DEFAULT_PREFIX: &str = "reachgate";
/// A shorter key could be found by brute force from any chain token.
const MIN_KEY_LENGTH: usize = 16;

/// Where the gateway stores its state.
#[derive(PartialEq)]
pub(crate) enum Storage {
    /// Nothing is kept, as in a campaign.
    Memory,
    /// A journal in `data_dir`.
    Journal,
    Redis(Box<Redis>),
}

/// The Redis that replicas share, and the secret from which they derive their keys.
pub(crate) struct Redis {
    pub(crate) servers: RedisServers,
    key: String,
}

impl PartialEq for Redis {
    fn eq(&self, other: &Self) -> bool {
        self.key == other.key && self.servers.is_same(&other.servers)
    }
}

impl Redis {
    pub(crate) fn keys(&self) -> Keys {
        Keys::derive(&self.key)
    }
}

impl Storage {
    pub(super) fn read(
        node: &Node,
        files: &Files<'_>,
        secrets: &mut Vec<String>,
    ) -> Result<Self, Diagnostic> {
        let fields = node.fields(KEYS)?;
        let (servers, key) = (read_servers(fields, files, secrets)?, fields.require("key")?);
        if key.text()?.trim().len() < MIN_KEY_LENGTH {
            return Err(key
                .diagnostic(format!("`key` needs at least {MIN_KEY_LENGTH} characters"))
                .help("make one with `openssl rand -hex 32`, and give every replica the same"));
        }
        let key = key.text()?.trim().to_owned();
        secrets.push(key.clone());

        Ok(Self::Redis(Box::new(Redis { servers, key })))
    }
}

/// The Redis in the file's `state`, if it has one. This does not need `state.key`.
pub fn read_redis_servers(document: &Document) -> Result<Option<RedisServers>, Diagnostic> {
    let Some(mut state) = document.root.get("state").cloned() else { return Ok(None) };
    state.retain(|key, _| key != "key");
    document.variables.expand(&mut state)?;
    let servers =
        read_servers(state.fields(KEYS)?, &Files::new(document.folder()), &mut Vec::new());
    servers.map(Some).map_err(Diagnostic::without_excerpt)
}

/// The prefix of the keys in Redis.
pub fn read_redis_prefix(document: &Document) -> Result<String, Diagnostic> {
    document
        .value(&["state", "prefix"])?
        .map_or(Ok(DEFAULT_PREFIX.to_owned()), |node| node.scalar_text())
}

fn read_servers(
    fields: Fields<'_>,
    files: &Files<'_>,
    secrets: &mut Vec<String>,
) -> Result<RedisServers, Diagnostic> {
    let prefix = fields.read("prefix", Node::scalar_text)?;
    let mut servers =
        RedisServers::new(Vec::new(), prefix.unwrap_or_else(|| DEFAULT_PREFIX.to_owned()));
    if let Some(node) = fields.get("sentinel") {
        let sentinel = node.fields(&["master", "username", "password"])?;
        let text = |key| sentinel.read(key, Node::scalar_text);
        let (master, username, password) = (text("master")?, text("username")?, text("password")?);
        secrets.extend(password.clone());
        servers.sentinel = SentinelSettings { master, username, password };
    }
    servers.tls = fields.read("tls", |node| read_certificates(node, files))?;
    let addresses = fields.require("redis")?;
    for node in addresses.items() {
        let address = node.text()?.trim().into_connection_info().map_err(|_| {
            node.diagnostic("this is not the address of a Redis server").help(
                "write `redis://HOST:PORT`, or `rediss://:PASSWORD@HOST:PORT` for TLS; \
                 in a password, write `/`, `?`, `#` and `%` as `%2F`, `%3F`, `%23` and `%25`",
            )
        })?;
        secrets.extend(address.redis_settings().password().map(str::to_owned));
        if let Some(tls) = fields.get("tls")
            && !matches!(address.addr(), ConnectionAddr::TcpTls { .. })
        {
            return Err(tls.diagnostic("`tls` goes only with a `rediss://` address"));
        }
        servers.client(&address).map_err(|error| {
            node.diagnostic(format!("cannot create a Redis client for this address: {error}"))
        })?;
        servers.addresses.push(address);
    }
    if servers.addresses.is_empty() {
        return Err(addresses.diagnostic("`redis` needs at least one address"));
    }
    Ok(servers)
}

fn read_certificates(node: &Node, files: &Files<'_>) -> Result<TlsCertificates, Diagnostic> {
    // Called only to validate, because its errors name the file at fault.
    read_client(node, files)?;
    let pem = |key| node.get(key).map(|file| Ok(read_pem(file, files)?.text().into())).transpose();
    let identity = pem("cert")?.zip(pem("key")?);
    Ok(TlsCertificates {
        client_tls: identity
            .map(|(client_cert, client_key)| ClientTlsConfig { client_cert, client_key }),
        root_cert: pem("ca")?,
    })
}
