//! `reachgate probe`: runs probe files once or repeatedly, and prints the results.

mod trends;

use std::hash::{BuildHasher, RandomState};
use std::path::{Path, PathBuf};
use std::time::Duration;

use clap::Args;
use console::style;
use reachgate_core::text::{printable, printable_json};
use reachgate_gateway::probe_history::{History, ProbeResult, ProbeStatus};
use reachgate_probe::{Alerts, ConfigFile, Options, Suite};
use serde_json::json;
use tokio::time::Instant;

use crate::fuzz::parse_duration;
use crate::terminal::say;
use crate::{Error, Status, signals};

/// With more clock skew than this, the results of two regions cannot be put in order.
const MAX_SKEW_MS: i64 = 500;

#[derive(Args)]
pub(crate) struct Arguments {
    /// The probe files to run
    #[arg(required = true, value_name = "FILE")]
    files: Vec<PathBuf>,
    /// Print the results as JSON, one line for each round
    #[arg(long)]
    json: bool,
    /// Also write JUnit XML
    #[arg(long, value_name = "FILE")]
    junit: Option<PathBuf>,
    /// Run the probes that write, and allow the agents that a probe calls to write
    #[arg(long)]
    live_writes: bool,
    /// The seed for the values that are generated for a probe's `input`
    #[arg(long, value_name = "N", default_value_t = 1)]
    seed: u64,
    /// The folder for history and snapshots [default: probes/ in the configuration's data_dir]
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
    /// The gateway's address [default: from the configuration]
    #[arg(long, value_name = "URL")]
    gateway: Option<String>,
    /// The admin API's address, used to read audit records if REACHGATE_TOKEN is set [default: from
    /// the configuration]
    #[arg(long, value_name = "URL")]
    admin: Option<String>,
    /// Repeat the probes until stopped, show trends, and post alerts to each file's `notify`
    /// webhook
    #[arg(long, help_heading = "Watching")]
    watch: bool,
    /// The time from the start of one round to the start of the next
    #[arg(long, value_name = "DURATION", default_value = "60s", value_parser = parse_duration, requires = "watch", help_heading = "Watching")]
    interval: Duration,
    /// How much earlier or later a round may start, at random [default: 5s, or a twelfth of the
    /// interval if that is less]
    #[arg(long, value_name = "DURATION", value_parser = humantime::parse_duration, requires = "watch", help_heading = "Watching")]
    jitter: Option<Duration>,
    /// The name of the region that these probes run from. Results are shared through the Redis
    /// server in REACHGATE_REDIS, or else the configuration's
    #[arg(long, value_name = "NAME", help_heading = "Watching")]
    region: Option<String>,
}

pub(crate) async fn run(path: &Path, arguments: Arguments) -> Result<Status, Error> {
    let variable = |name: &str| std::env::var(name).ok().filter(|value| !value.trim().is_empty());
    let mut options = Options::default();
    (options.seed, options.dangerous_live_writes, options.operator_token) =
        (arguments.seed, arguments.live_writes, variable("REACHGATE_TOKEN"));
    (options.region, options.gateway, options.admin) =
        (arguments.region.clone(), arguments.gateway.clone(), arguments.admin.clone());
    let suite = Suite::load(&arguments.files, ConfigFile::load(path)?, options)?;
    let history = suite.config_file().history(
        arguments.out.clone(),
        arguments.region.is_some(),
        variable("REACHGATE_REDIS").as_deref(),
    )?;
    if !arguments.watch {
        return Ok(exit_status(&run_round(&suite, &history, &arguments).await?));
    }
    let (mut alerts, mut status, stop) =
        (Alerts::default(), Status::Inconclusive, signals::stop()?);
    let watch = async {
        let jitter = arguments
            .jitter
            .unwrap_or(Duration::from_secs(5).min(arguments.interval / 12))
            .min(arguments.interval);
        loop {
            let (started, results) =
                (Instant::now(), run_round(&suite, &history, &arguments).await?);
            status = exit_status(&results);
            for error in alerts.post(&suite, &results).await {
                warn(&error);
            }
            if !arguments.json {
                trends::print(&history, &results).await;
            }
            let jitter_factor = (RandomState::new().hash_one(()) % 2001) as f64 / 1000.0;
            tokio::time::sleep_until(
                started + arguments.interval - jitter + jitter.mul_f64(jitter_factor),
            )
            .await;
        }
    };
    let ended: Result<(), Error> = tokio::select! {
        () = stop => Ok(()),
        failed = watch => failed,
    };
    ended.map(|()| status)
}

/// Runs every probe once, and prints and saves the results.
async fn run_round(
    suite: &Suite,
    history: &History,
    arguments: &Arguments,
) -> Result<Vec<ProbeResult>, Error> {
    let (session, results) = suite
        .run(history, &|result| {
            if !arguments.json {
                print(result)
            }
        })
        .await;
    let warning = if history.uses_redis() {
        match history.push_to_redis(&results).await {
            Ok(ahead) if ahead.abs() <= MAX_SKEW_MS => None,
            Ok(ahead) => Some(format!(
                "this machine's clock is {} ms {} the Redis server's",
                ahead.abs(),
                if ahead > 0 { "ahead of" } else { "behind" }
            )),
            Err(cause) => Some(cause),
        }
    } else {
        None
    };
    if arguments.json {
        let output = json!({"version": 1, "session": session, "seed": arguments.seed, "probes": results, "warnings": warning.as_slice()});
        say!("{}", printable_json(&output.to_string()));
    } else {
        if let Some(warning) = &warning {
            warn(warning);
        }
        let [passed, failed, skipped] =
            [ProbeStatus::Passed, ProbeStatus::Failed, ProbeStatus::Skipped]
                .map(|health| results.iter().filter(|result| result.status == health).count());
        say!(
            "\n{passed} passed, {failed} failed, {skipped} skipped. {}",
            style(format!("Session {session}.")).dim()
        );
    }
    if let Some(file) = &arguments.junit {
        Suite::write_junit(&results, file)?;
    }
    Ok(results)
}

fn exit_status(results: &[ProbeResult]) -> Status {
    let any = |health| results.iter().any(|result| result.status == health);
    if any(ProbeStatus::Failed) {
        Status::Failed
    } else if any(ProbeStatus::Passed) {
        Status::Clean
    } else {
        Status::Inconclusive
    }
}

fn warn(text: &str) {
    eprintln!("{} {}", style("warning:").for_stderr().yellow().bold(), printable(text));
}

fn print(result: &ProbeResult) {
    let (name, message, timings) =
        (style(printable(&result.name)).bold(), printable(&result.message), result.timings);
    let phases = [
        ("dns", timings.dns),
        ("tcp", timings.tcp),
        ("tls", timings.tls),
        ("first byte", timings.first_byte),
        ("reply", timings.reply),
        ("tool", timings.tool),
        ("total", timings.total),
    ];
    let phases: Vec<String> = phases
        .iter()
        .filter_map(|(phase, timing)| Some(format!("{phase} {:.0}", (*timing)?)))
        .collect();
    let timing = style(format!("{} ms", phases.join(", "))).dim();
    match result.status {
        ProbeStatus::Passed => say!("{} {name}  {message}  {timing}", style("PASS").green().bold()),
        ProbeStatus::Skipped => say!("{} {name}  {message}", style("SKIP").yellow().bold()),
        ProbeStatus::Failed => {
            let owner = result
                .owner
                .as_ref()
                .map(|owner| format!(", owner {}", printable(owner)))
                .unwrap_or_default();
            say!(
                "{} {name}  (phase {}{owner})  {timing}\n     {message}",
                style("FAIL").red().bold(),
                result.phase.as_deref().unwrap_or("")
            );
        }
    }
    for line in &result.details {
        say!("     {}", printable(line));
    }
    for warning in &result.warnings {
        say!("     {} {}", style("warning:").yellow(), printable(warning));
    }
    if let Some(file) = &result.snapshot {
        say!("     {} {}", style("snapshot:").dim(), printable(&file.to_string_lossy()));
    }
}
