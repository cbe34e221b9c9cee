//! What probes need from reachgate.yaml. Each value is read on demand, so that unrelated secrets
//! need not be set.

use std::path::{Path, PathBuf};

use reachgate_core::document::{Document, Variables};
use reachgate_core::yaml::{Diagnostic, Source};
use reachgate_gateway::probe_history::History;
use reachgate_gateway::redis_servers::RedisServers;
use reachgate_gateway::settings::{read_redis_prefix, read_redis_servers};
use redis::IntoConnectionInfo;

/// The configuration file, which may be absent.
pub struct ConfigFile {
    /// The parsed file, or an empty one.
    pub(crate) document: Document,
    pub(crate) exists: bool,
}

impl ConfigFile {
    pub fn load(path: &Path) -> Result<Self, Diagnostic> {
        let exists = path.exists();
        let source = if exists { Source::read(path)? } else { Source::new("", "{}") };
        Ok(Self {
            document: Document::parse(source, path, Variables::load_for_config(path)?)?,
            exists,
        })
    }

    /// The agent's first token, or `None` if it has another kind of credential.
    pub(crate) fn agent_token(&self, agent: &str) -> Result<Option<String>, Diagnostic> {
        let tokens = self.document.value(&["agents", agent, "auth", "token"])?;
        let Some(first) = tokens.as_ref().and_then(|tokens| tokens.items().first()) else {
            return Ok(None);
        };
        Ok(Some(first.text().map_err(Diagnostic::without_excerpt)?.trim().to_owned()))
    }

    /// Where probe results are stored. If `shares_results` is set, they also go to `redis`, or else
    /// to the Redis in the file's `state`.
    pub fn history(
        &self,
        folder: Option<PathBuf>,
        shares_results: bool,
        redis: Option<&str>,
    ) -> Result<History, Diagnostic> {
        let redis = match redis {
            Some(url) => {
                let address = url.trim().into_connection_info().map_err(|_| {
                    Diagnostic::new("REACHGATE_REDIS is not the address of a Redis server")
                        .help("write `redis://HOST:PORT`")
                })?;
                Some(RedisServers::new(vec![address], read_redis_prefix(&self.document)?))
            }
            None if shares_results => read_redis_servers(&self.document)?,
            None => None,
        };
        let folder = match folder {
            Some(folder) => folder,
            None => self.document.data_dir()?.join("probes"),
        };
        Ok(History { folder, redis: redis.filter(|_| shares_results) })
    }
}
