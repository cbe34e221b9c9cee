//! The settings that probes need. Each is read on demand, so that unrelated secrets need not be
//! set.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use redis::IntoConnectionInfo;

use super::{Config, Files, Url, Variables, environment, parent_dir, read_address, storage, tls};
use crate::audit::{Scrubber, is_secret_name};
use crate::json::Object;
use crate::probes::History;
use crate::yaml::{Diagnostic, Node, Source};

/// A configuration file whose values are expanded only when they are asked for. The file may be
/// absent.
pub struct LazyConfig {
    path: PathBuf,
    root: Option<Node>,
    variables: Variables,
}

impl LazyConfig {
    pub fn load(path: &Path) -> Result<Self, Diagnostic> {
        let root = path.exists().then(|| Node::parse(&Source::read(path)?)).transpose()?;
        Ok(Self { path: path.to_owned(), root, variables: Variables::load_for_config(path)? })
    }

    /// The file's path, or `None` if the file does not exist.
    pub fn path(&self) -> Option<&Path> {
        self.root.as_ref().map(|_| self.path.as_path())
    }

    /// Expands the `${NAME}` references in a node of another file, and returns the values used.
    pub fn expand(&self, node: &mut Node) -> Result<Vec<String>, Diagnostic> {
        let values = std::cell::RefCell::new(Vec::new());
        environment::expand(node, &|name| {
            self.variables.get(name).inspect(|value| values.borrow_mut().push(value.clone()))
        })?;
        Ok(values.take())
    }

    fn value(&self, keys: &[&str]) -> Result<Option<Node>, Diagnostic> {
        let found = self
            .root
            .as_ref()
            .and_then(|root| keys.iter().try_fold(root, |node, key| node.get(key)));
        found.cloned().map(|mut node| self.expand(&mut node).map(|_| node)).transpose()
    }

    /// The gateway's `public_url`, if it has one, followed by the URL on which it listens.
    pub fn gateway_urls(&self) -> Result<Vec<String>, Diagnostic> {
        let mut listen = self
            .value(&["listen"])?
            .map_or(Ok(([127, 0, 0, 1], 8400).into()), |node| read_address(&node))?;
        if listen.ip().is_unspecified() {
            listen.set_ip([127, 0, 0, 1].into());
        }
        let scheme = if self.root.as_ref().is_some_and(|root| root.get("tls").is_some()) {
            "https"
        } else {
            "http"
        };
        let public = self.value(&["public_url"])?.map(|node| Url::read(&node)).transpose()?;
        Ok(public
            .map(|url| url.to_base_url())
            .into_iter()
            .chain([format!("{scheme}://{listen}")])
            .collect())
    }

    /// The agent's first token, or `None` if it has another kind of credential.
    pub fn agent_token(&self, agent: &str) -> Result<Option<String>, Diagnostic> {
        let tokens = self.value(&["agents", agent, "auth", "token"])?;
        let first = tokens.as_ref().and_then(|tokens| tokens.items().first());
        first
            .map(|token| Ok(token.text().map_err(Diagnostic::without_excerpt)?.trim().to_owned()))
            .transpose()
    }

    pub fn data_dir(&self) -> Result<PathBuf, Diagnostic> {
        super::read_data_dir(self.value(&["data_dir"])?.as_ref(), parent_dir(&self.path))
    }

    pub fn admin_url(&self) -> Option<String> {
        Config::load_admin_url(self.path()?).ok()
    }

    /// Where probe results are stored. If `shares_results` is set, they also go to `redis`, or else
    /// to the Redis in the file's `state`.
    pub fn history(
        &self,
        folder: Option<PathBuf>,
        shares_results: bool,
        redis: Option<&str>,
    ) -> Result<History, Diagnostic> {
        let prefix = || {
            let prefix = self.value(&["state", "prefix"])?;
            prefix.map_or(Ok(storage::DEFAULT_PREFIX.to_owned()), |node| node.scalar_text())
        };
        let client = match (redis, self.root.as_ref().and_then(|root| root.get("state"))) {
            (Some(url), _) => {
                let client = url.trim().into_connection_info().and_then(redis::Client::open);
                Some(client.map_err(|_| {
                    Diagnostic::new("REACHGATE_REDIS is not the address of a Redis server")
                        .help("write `redis://HOST:PORT`")
                })?)
            }
            (None, Some(state)) if shares_results => {
                let (mut state, files) = (
                    state.clone(),
                    Files { folder: parent_dir(&self.path), used: Default::default() },
                );
                state.retain(|key, _| key != "key");
                self.expand(&mut state)?;
                Some(
                    storage::read_client(state.fields(storage::KEYS)?, &files, &mut Vec::new())
                        .map_err(Diagnostic::without_excerpt)?,
                )
            }
            (None, _) => None,
        };
        let folder =
            folder.map_or_else(|| self.data_dir().map(|folder| folder.join("probes")), Ok)?;
        Ok(History {
            folder,
            redis: client
                .filter(|_| shares_results)
                .map(|client| prefix().map(|prefix| (client, prefix)))
                .transpose()?,
        })
    }
}

/// Reads `{ca, cert, key}`, with paths relative to `folder`. Without a node, the client trusts the
/// system's certificate authorities.
pub fn client_tls(
    node: Option<&Node>,
    folder: &Path,
) -> Result<Arc<rustls::ClientConfig>, Diagnostic> {
    match node {
        Some(node) => tls::read_client(node, &Files { folder, used: Default::default() }),
        None => {
            tls::default_client().map(Arc::new).map_err(|error| Diagnostic::new(error.to_string()))
        }
    }
}

/// Removes the given secrets from output, as the audit log does.
pub struct Redactor(Scrubber);

impl Redactor {
    pub fn new(secrets: &[String]) -> Result<Self, Diagnostic> {
        Scrubber::new(secrets).map(Self)
    }

    pub fn redact_text(&self, text: &str, limit: usize) -> String {
        self.0.scrub_text(text, limit)
    }

    /// A truncated copy of `object`, without the values under `names` or under common names of
    /// secrets.
    pub fn redact_object(&self, object: &Object, names: &[String]) -> Object {
        self.0
            .scrub_arguments(object, &|key| super::contains_name(names, key) || is_secret_name(key))
    }
}
