//! The options that `fuzz` shares with `replay` and `demo`, and the parsers of their values.

use std::path::{Path, PathBuf};
use std::time::Duration;

use clap::Args;
use reachgate_fuzzer::{Model, Report, RunOptions};

use crate::{Error, Status, signals, summary};

/// The longest duration that a flag accepts. It keeps sums of times far from overflow.
const MAX_DURATION: Duration = Duration::from_secs(10 * 366 * 24 * 3600);

#[derive(Args)]
pub(crate) struct RunArguments {
    /// Also write JUnit XML, with a test case for each assertion
    #[arg(long, value_name = "FILE")]
    junit: Option<PathBuf>,
    /// Also write SARIF, which reports each breach at the line of the grant that allowed it
    #[arg(long, value_name = "FILE")]
    sarif: Option<PathBuf>,
    /// Really send writes to your agents, instead of answering them with stubs
    #[arg(long, help_heading = "Against your agents")]
    live_writes: bool,
    /// How long one trial may take before it counts as unknown
    #[arg(long, value_name = "DURATION", default_value = "2m", value_parser = parse_duration, help_heading = "Against your agents")]
    timeout: Duration,
}

impl RunArguments {
    /// Builds the run's settings and handles Ctrl-C: the first ends the run with a report, and a
    /// second exits without one.
    pub(crate) fn to_run_options(&self, config: &Path, out: PathBuf) -> Result<RunOptions, Error> {
        let mut options = RunOptions::new(out);
        options.dangerous_live_writes = self.live_writes;
        (options.timeout, options.config) = (self.timeout, Some(config.to_owned()));
        let (stop, first) = (options.stop.clone(), signals::stop()?);
        tokio::spawn(async move {
            first.await;
            stop.request();
            if let Ok(second) = signals::stop() {
                second.await;
                std::process::exit(Status::Inconclusive as i32);
            }
        });
        Ok(options)
    }

    /// Prints the conclusion, writes the JUnit and SARIF files if asked to, and returns the exit
    /// status.
    pub(crate) fn finish_run(
        &self,
        report: &Report,
        options: &RunOptions,
    ) -> Result<Status, Error> {
        summary::print_files(report, options);
        let status = summary::print_conclusion(report);
        if let Some(file) = &self.junit {
            report.write_junit(file)?;
        }
        if let Some(file) = &self.sarif {
            report.write_sarif(file)?;
        }
        Ok(status)
    }
}

/// Returns the model that the flags name, if any. Its key comes from the environment, because other
/// users of a machine can read flags.
pub(crate) fn model_from_flags(
    url: Option<&str>,
    name: Option<&str>,
) -> Result<Option<Model>, Error> {
    let key = std::env::var("REACHGATE_MODEL_KEY").ok().filter(|key| !key.trim().is_empty());
    Ok(url.zip(name).map(|(url, name)| Model::new(url, name, key)).transpose()?)
}

/// Parses a percentage, written `5%` or `5`, into a fraction.
pub(super) fn parse_percentage(text: &str) -> Result<f64, String> {
    let number: f64 = text.trim_end_matches('%').trim().parse().unwrap_or(f64::NAN);
    if text.contains('.') && !text.ends_with('%') && number > 0.0 && number <= 1.0 {
        return Err(format!("write `{}%` or `{number}%`, whichever you mean", number * 100.0));
    }
    let share = number / 100.0;
    if (0.0..=1.0).contains(&share) {
        Ok(share)
    } else {
        Err("expected a share from 0% to 100%".to_owned())
    }
}

/// Parses a positive duration. It rejects `M`, which means months but is easily meant as minutes.
pub(crate) fn parse_duration(text: &str) -> Result<Duration, String> {
    match humantime::parse_duration(text) {
        _ if text.trim().ends_with('M') => {
            Err("`M` is ambiguous: write `m` for minutes, or give months as days, such as `30d`"
                .to_owned())
        }
        Ok(duration) if !duration.is_zero() && duration <= MAX_DURATION => Ok(duration),
        Ok(_) => Err("it must be more than 0, and at most 10 years".to_owned()),
        Err(_) => Err("write a number and a unit, such as `30s`, `10m` or `7d`".to_owned()),
    }
}

/// Parses a rate such as `30/m` into the time between two prompts. A bare number is per second.
pub(super) fn parse_rate(text: &str) -> Result<Duration, String> {
    let (count, unit) = text.split_once('/').unwrap_or((text, "s"));
    let per =
        parse_duration(unit.trim()).or_else(|_| parse_duration(&format!("1{}", unit.trim()))).ok();
    let pause = per
        .zip(count.trim().parse::<f64>().ok())
        .and_then(|(per, count)| Duration::try_from_secs_f64(per.as_secs_f64() / count).ok());
    pause
        .filter(|pause| *pause <= MAX_DURATION)
        .ok_or_else(|| "write a count and a unit, such as `2/s` or `30/m`".to_owned())
}

#[cfg(test)]
mod tests {
    use super::parse_rate;

    #[test]
    fn a_rate_is_read_as_people_write_it() {
        let millis = |text| parse_rate(text).ok().map(|pause| pause.as_millis());
        assert_eq!(
            ["4", "4/s", "30/m", "30 / min", "0.5", "10/5s"].map(millis),
            [250, 250, 2000, 2000, 2000, 500].map(Some)
        );
        assert_eq!(["0", "-1/s", "fast", "3/M", "1e-30", "nan"].map(millis), [None; 6]);
    }
}
