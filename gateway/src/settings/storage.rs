//! The `state` section: where state is stored.

use reachgate_client::tls::{read_client, read_pem};
use reachgate_core::document::{Document, Files};
use reachgate_core::keys::Keys;
use reachgate_core::yaml::{Diagnostic, Fields, Node};
use redis::{Client, ClientTlsConfig, IntoConnectionInfo, TlsCertificates};

const KEYS: &[&str] = &["redis", "key", "prefix", "tls"];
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

/// The Redis server that replicas share, and the secret from which they derive their keys.
pub(crate) struct Redis {
    pub(crate) client: Client,
    pub(crate) prefix: String,
    url: String,
    key: String,
}

impl PartialEq for Redis {
    fn eq(&self, other: &Self) -> bool {
        (&self.url, &self.prefix, &self.key) == (&other.url, &other.prefix, &other.key)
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
        let (client, key) = (build_client(fields, files, secrets)?, fields.require("key")?);
        if key.text()?.trim().len() < MIN_KEY_LENGTH {
            return Err(key
                .diagnostic(format!("`key` needs at least {MIN_KEY_LENGTH} characters"))
                .help("make one with `openssl rand -hex 32`, and give every replica the same"));
        }
        let (key, url) =
            (key.text()?.trim().to_owned(), fields.require("redis")?.text()?.trim().to_owned());
        secrets.push(key.clone());
        let prefix =
            fields.read("prefix", Node::scalar_text)?.unwrap_or_else(|| DEFAULT_PREFIX.to_owned());
        Ok(Self::Redis(Box::new(Redis { client, prefix, url, key })))
    }
}

/// A client for the Redis in the file's `state`, if it has one. This does not need `state.key`.
pub fn read_redis_client(document: &Document) -> Result<Option<Client>, Diagnostic> {
    let Some(mut state) = document.root.get("state").cloned() else { return Ok(None) };
    state.retain(|key, _| key != "key");
    document.variables.expand(&mut state)?;
    let client = build_client(state.fields(KEYS)?, &Files::new(document.folder()), &mut Vec::new());
    client.map(Some).map_err(Diagnostic::without_excerpt)
}

/// The prefix of the keys in Redis.
pub fn read_redis_prefix(document: &Document) -> Result<String, Diagnostic> {
    document
        .value(&["state", "prefix"])?
        .map_or(Ok(DEFAULT_PREFIX.to_owned()), |node| node.scalar_text())
}

fn build_client(
    fields: Fields<'_>,
    files: &Files<'_>,
    secrets: &mut Vec<String>,
) -> Result<Client, Diagnostic> {
    let address = fields.require("redis")?;
    let url = address.text()?.trim();
    let connection = url.into_connection_info().map_err(|_| {
        address.diagnostic("this is not the address of a Redis server").help(
            "write `redis://HOST:PORT`, or `rediss://:PASSWORD@HOST:PORT` for TLS; \
             in a password, write `/`, `?`, `#` and `%` as `%2F`, `%3F`, `%23` and `%25`",
        )
    })?;
    secrets.extend(connection.redis_settings().password().map(str::to_owned));
    let client = match fields.get("tls") {
        Some(node) if !url.starts_with("rediss:") && !url.starts_with("valkeys:") => {
            return Err(node.diagnostic("`tls` goes only with a `rediss://` address"));
        }
        Some(node) => Client::build_with_tls(connection, read_certificates(node, files)?),
        None => Client::open(connection),
    };
    client.map_err(|error| {
        address.diagnostic(format!("cannot create a Redis client for this address: {error}"))
    })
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
