//! The `state` and `audit` sections: where state is stored, and how long audit records are kept.

use std::time::Duration;

use redis::{Client, ClientTlsConfig, IntoConnectionInfo, TlsCertificates};

use super::{Files, tls};
use crate::keys::Keys;
use crate::yaml::{Diagnostic, Fields, Node};

pub(super) const KEYS: &[&str] = &["redis", "key", "prefix", "tls"];
pub(super) const DEFAULT_PREFIX: &str = "reachgate";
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
        let (client, key) = (read_client(fields, files, secrets)?, fields.require("key")?);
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

pub(super) fn read_client(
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
    tls::read_client(node, files)?;
    let pem =
        |key| node.get(key).map(|file| Ok(tls::read_pem(file, files)?.text().into())).transpose();
    let identity = pem("cert")?.zip(pem("key")?);
    Ok(TlsCertificates {
        client_tls: identity
            .map(|(client_cert, client_key)| ClientTlsConfig { client_cert, client_key }),
        root_cert: pem("ca")?,
    })
}

/// When the audit log begins a new file, and when it drops an old one.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Retention {
    pub(crate) rotate_size: u64,
    pub(crate) keep_for: Option<Duration>,
    pub(crate) keep_size: Option<u64>,
}

impl Default for Retention {
    fn default() -> Self {
        Self { rotate_size: 64 << 20, keep_for: None, keep_size: None }
    }
}

impl Retention {
    pub(super) fn read(node: &Node) -> Result<Self, Diagnostic> {
        let fields = node.fields(&["rotate_size", "keep_for", "keep_size"])?;
        let size = |key| fields.read(key, |node| Ok(node.size()? as u64));
        let keep_size = size("keep_size")?;
        // Files are deleted whole, so each should be a small part of what is kept.
        let default_size =
            Self::default().rotate_size.min(keep_size.map_or(u64::MAX, |size| size / 8));
        let rotate_size = size("rotate_size")?.unwrap_or(default_size);
        if keep_size.is_some_and(|size| size < rotate_size.saturating_mul(2)) {
            return Err(fields
                .require("keep_size")?
                .diagnostic("`keep_size` must be at least twice `rotate_size`"));
        }
        Ok(Self { rotate_size, keep_for: fields.read("keep_for", Node::duration)?, keep_size })
    }
}
