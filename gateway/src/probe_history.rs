//! Stores the results of probes. `reachgate probe` writes them, and the admin API reads them.

use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use reachgate_core::id::Time;
use reachgate_core::keys::sha256;
use reachgate_core::private_file::write_private_file;
use reachgate_core::text::hex;
use serde::{Deserialize, Serialize};

use crate::redis_servers::RedisServers;

const FORMAT_VERSION: u32 = 1;
/// The number of results that are kept for each probe and region.
const MAX_RESULTS: usize = 500;
const MAX_SERIES: usize = 1000;
const REDIS_TTL: Duration = Duration::from_secs(7 * 24 * 3600);

/// The result of one run of a probe. docs/reference/probes.md describes the fields.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct ProbeResult {
    pub name: String,
    pub status: ProbeStatus,
    pub phase: Option<String>,
    pub message: String,
    pub timings: Timings,
    #[serde(rename = "type")]
    pub kind: String,
    pub owner: Option<String>,
    pub region: Option<String>,
    pub time: String,
    pub task: Option<String>,
    pub warnings: Vec<String>,
    /// One line for each hop, or for each block of a context.
    pub details: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub delegation: Option<DelegationCounts>,
    /// The file of a failure's snapshot.
    pub snapshot: Option<PathBuf>,
}

/// Whether a probe passed.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ProbeStatus {
    Passed,
    #[default]
    Failed,
    Skipped,
}

/// How long each phase took, in milliseconds. A phase that did not happen has no value.
#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Timings {
    pub dns: Option<f64>,
    pub tcp: Option<f64>,
    pub tls: Option<f64>,
    pub first_byte: Option<f64>,
    pub reply: Option<f64>,
    pub tool: Option<f64>,
    pub total: Option<f64>,
}

/// The counts from the runs of a delegation probe.
#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
pub struct DelegationCounts {
    pub runs: usize,
    pub claimed: usize,
    pub verified: usize,
    pub unknown: usize,
}

/// A result as it is stored, with the version of its format.
#[derive(Serialize, Deserialize)]
struct StoredResult {
    version: u32,
    #[serde(flatten)]
    result: ProbeResult,
}

/// The results of each probe and region, oldest first.
pub type Series = BTreeMap<(String, Option<String>), Vec<ProbeResult>>;

/// The store of probe results: a folder, and optionally a Redis that pools the results of several
/// machines.
pub struct History {
    pub folder: PathBuf,
    pub redis: Option<RedisServers>,
}

impl History {
    pub fn folder(&self) -> &Path {
        &self.folder
    }

    pub fn uses_redis(&self) -> bool {
        self.redis.is_some()
    }

    /// An id for the probe and region that is safe as a file name, whatever the probe is called.
    pub fn series_id(result: &ProbeResult) -> String {
        let key = serde_json::json!([result.name, result.region]).to_string();
        hex(&sha256(key)).chars().take(16).collect()
    }

    /// Appends a result to its probe's file, and drops the oldest past the limit.
    pub fn append(&self, result: &ProbeResult) -> io::Result<()> {
        let (path, line) = (
            self.folder.join(Self::series_id(result)).with_extension("jsonl"),
            to_json_line(result)?,
        );
        let earlier = match std::fs::read(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Vec::new(),
            earlier => earlier?,
        };
        let earlier = String::from_utf8_lossy(&earlier);
        let lines: Vec<&str> = earlier.lines().chain([line.as_str()]).collect();
        let text =
            lines.get(lines.len().saturating_sub(MAX_RESULTS)..).unwrap_or(&lines).join("\n")
                + "\n";
        write_private_file(&path, &text)
    }

    /// Adds results to Redis. Returns how many milliseconds, at least, this machine's clock is
    /// ahead of the server's.
    pub async fn push_to_redis(&self, results: &[ProbeResult]) -> Result<i64, String> {
        self.with_redis(async |connection, prefix| {
            let (mut writes, seconds) = (redis::pipe(), REDIS_TTL.as_secs());
            for result in results {
                let (index, list) = (
                    format!("{prefix}:probes"),
                    format!("{prefix}:probes:{}", Self::series_id(result)),
                );
                writes
                    .cmd("RPUSH")
                    .arg(&list)
                    .arg(to_json_line(result)?)
                    .cmd("LTRIM")
                    .arg(&list)
                    .arg(-(MAX_RESULTS as i64))
                    .arg(-1);
                writes
                    .cmd("SADD")
                    .arg(&index)
                    .arg(&list)
                    .cmd("EXPIRE")
                    .arg(&list)
                    .arg(seconds)
                    .cmd("EXPIRE")
                    .arg(&index)
                    .arg(seconds);
            }
            writes.exec_async(connection).await?;
            let before = Time::now().0 as i64;
            let (seconds, microseconds): (i64, i64) =
                redis::cmd("TIME").query_async(connection).await?;
            // The server read its clock at some time between the two readings here.
            let server = seconds.saturating_mul(1000).saturating_add(microseconds / 1000);
            Ok(server.clamp(before, before.max(Time::now().0 as i64)).saturating_sub(server))
        })
        .await
    }

    /// The last `count` results of each probe and region, and a warning if Redis failed. Results
    /// from Redis replace those from the folder.
    pub async fn recent(&self, count: usize) -> (Series, Option<String>) {
        let mut series = Series::new();
        let mut add = |lines: Vec<String>| {
            let last = lines.iter().skip(lines.len().saturating_sub(count));
            let read = last
                .filter_map(|line| serde_json::from_str::<StoredResult>(line).ok())
                .filter(|line| line.version == FORMAT_VERSION);
            let results: Vec<ProbeResult> = read.map(|line| line.result).collect();
            if let Some(last) = results.last() {
                series.insert((last.name.clone(), last.region.clone()), results);
            }
        };
        let files = std::fs::read_dir(&self.folder)
            .into_iter()
            .flatten()
            .flatten()
            .map(|entry| entry.path());
        for file in files
            .filter(|file| file.extension().is_some_and(|extension| extension == "jsonl"))
            .take(MAX_SERIES)
        {
            add(std::fs::read_to_string(file)
                .unwrap_or_default()
                .lines()
                .map(str::to_owned)
                .collect());
        }
        let pooled = self.with_redis(async |connection, prefix| {
            let lists: Vec<String> = redis::cmd("SMEMBERS")
                .arg(format!("{prefix}:probes"))
                .query_async(connection)
                .await?;
            let mut reads = redis::pipe();
            for list in lists.iter().take(MAX_SERIES) {
                reads.cmd("LRANGE").arg(list).arg(-(count as i64)).arg(-1);
            }
            if lists.is_empty() {
                Ok(Vec::new())
            } else {
                reads.query_async::<Vec<Vec<String>>>(connection).await
            }
        });
        let warning = pooled.await.map(|lists| lists.into_iter().for_each(&mut add)).err();
        (series, warning)
    }

    async fn with_redis<T: Default>(
        &self,
        work: impl AsyncFnOnce(&mut redis::aio::MultiplexedConnection, &str) -> redis::RedisResult<T>,
    ) -> Result<T, String> {
        let Some(servers) = &self.redis else { return Ok(T::default()) };
        let done = match servers.connect().await {
            Ok(mut primary) => work(&mut primary.connection, &primary.prefix).await,
            Err(error) => Err(error),
        };
        done.map_err(|error| {
            format!("cannot use the probe results that are pooled in Redis: {error}")
        })
    }
}

fn to_json_line(result: &ProbeResult) -> io::Result<String> {
    Ok(serde_json::to_string(&StoredResult { version: FORMAT_VERSION, result: result.clone() })?)
}
