//! Prints each probe's recent results in each region as a sparkline.

use console::{Alignment, measure_text_width, pad_str, style};
use reachgate_core::text::printable;
use reachgate_gateway::probe_history::{History, ProbeResult, ProbeStatus};

use crate::terminal::say;

const ROUNDS: usize = 30;
const BARS: [char; 8] = ['▁', '▂', '▃', '▄', '▅', '▆', '▇', '█'];

/// Prints the trend of each probe that has a result in `current`.
pub(super) async fn print(history: &History, current: &[ProbeResult]) {
    let (mut series, _) = history.recent(ROUNDS).await;
    series.retain(|(name, _), _| current.iter().any(|result| result.name == *name));
    let label = |(name, region): &(String, Option<String>)| {
        printable(&format!(
            "{name}{}",
            region.as_ref().map(|region| format!(" ({region})")).unwrap_or_default()
        ))
        .into_owned()
    };
    let width = series.keys().map(|key| measure_text_width(&label(key))).max().unwrap_or(0);
    for (key, results) in &series {
        let times: Vec<f64> = results
            .iter()
            .filter(|result| result.status == ProbeStatus::Passed)
            .filter_map(|result| result.timings.total)
            .collect();
        let slowest = times.iter().copied().fold(0.1, f64::max);
        let bar = |result: &ProbeResult| match result.status {
            ProbeStatus::Passed => BARS
                .get((result.timings.total.unwrap_or(0.0) / slowest * 7.0) as usize)
                .unwrap_or(&'█')
                .to_string(),
            ProbeStatus::Failed => style("x").red().to_string(),
            ProbeStatus::Skipped => "·".to_owned(),
        };
        let (earlier, later) = times.split_at(times.len() / 2);
        let latency = match (median(earlier), median(later)) {
            (Some(before), Some(now))
                if earlier.len() >= 3 && (now > 1.5 * before || before > 1.5 * now) =>
            {
                format!(", {now:.0} ms (earlier {before:.0} ms)")
            }
            (_, now) => now.map(|now| format!(", {now:.0} ms")).unwrap_or_default(),
        };
        let bars: String = results.iter().map(bar).collect();
        say!(
            "  {}  {}  {} of {} passed{latency}",
            pad_str(&label(key), width, Alignment::Left, None),
            pad_str(&bars, ROUNDS, Alignment::Left, None),
            times.len(),
            results.len()
        );
    }
    say!();
}

fn median(times: &[f64]) -> Option<f64> {
    let mut sorted = times.to_vec();
    sorted.sort_by(f64::total_cmp);
    sorted.get(sorted.len() / 2).copied()
}
