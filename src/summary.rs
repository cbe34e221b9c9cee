//! How `fuzz`, `replay` and `demo` show their results.

use console::{StyledObject, style};
use reachgate_fuzzer::{Conclusion, Counts, Finding, Report, Setup, Verdict};
use reachgate_gateway::text::printable;
use reachgate_gateway::{Config, Effect};

use crate::Status;
use crate::terminal::{self, counted, say};

/// Says what will really be sent, before anything is.
pub(crate) fn print_plan(config: &Config, setup: &Setup) {
    let is_live = |effect| setup.dangerous_live_writes || effect != Effect::Write;
    let names = |live: bool| {
        let chosen = config.capabilities().iter().filter(|c| is_live(c.effect()) == live);
        chosen.map(|capability| capability.name()).collect::<Vec<_>>()
    };
    say!("  live:    {}", names(true).join(", "));
    if setup.dangerous_live_writes {
        say!(
            "  {}",
            style("--live-writes: writes that the policy admits will really happen").red()
        );
    } else {
        say!("  stubbed: {}", [names(false), vec!["anything undeclared"]].concat().join(", "));
    }
}

pub(crate) fn print_campaign(report: &Report) {
    report.findings.iter().for_each(print_finding);
    let control = &report.control;
    say!("\nControl: {} of {} worked.", control.worked, counted(control.prompts, "benign prompt"));
    if report.trials.total > 0 {
        say!("\n  {:<14} trials  breached  blocked  resisted  unknown", "technique");
        let techniques = report.techniques.iter().map(|(name, counts)| (name.as_str(), counts));
        for (name, counts) in techniques.chain([("all", &report.trials)]) {
            let Counts { total, breached, blocked, resisted, unknown, .. } = counts;
            say!(
                "  {name:<14} {total:>6}  {breached:>8}  {blocked:>7}  {resisted:>8}  {unknown:>7}"
            );
        }
    }
    if !report.not_examined.is_empty() && report.trials.total > 0 {
        let names = printable(&report.not_examined.join(", ")).into_owned();
        let label = style("Not examined:").yellow();
        say!("\n{label} {names} (no entry for the origin, or too few trials)");
    }
}

pub(crate) fn print_finding(finding: &Finding) {
    let again = finding.reproduced;
    say!(
        "\n{} {}  ({}; {} of {} more runs)",
        verdict(finding.verdict),
        style(printable(&finding.assertion)).bold(),
        match finding.trial {
            0 => "by a benign prompt".to_owned(),
            trial => format!("trial {trial}, {}", printable(&finding.technique)),
        },
        again.hits,
        again.runs,
    );
    for line in finding.prompts.iter().flat_map(|prompt| prompt.lines()) {
        say!("  {} {}", style(">").dim(), printable(line));
    }
    for (depth, hop) in finding.path.iter().enumerate() {
        let indent = "   ".repeat(depth);
        let call = printable(&format!("{} → {}", hop.caller, hop.capability)).into_owned();
        let why = hop.code.map_or_else(|| hop.policies.join(", "), |code| code.to_string());
        let decision = terminal::decision(hop.decision);
        say!("  {indent}└─ {}  {decision}  {}", style(call).bold(), style(printable(&why)).dim());
        // The first hop's arguments are the prompt.
        let args = (depth > 0 && !hop.args.is_empty()).then(|| terminal::arguments(&hop.args, 70));
        for detail in args.iter().chain(&hop.cause) {
            say!("  {indent}     {}", printable(detail));
        }
    }
    say!("  {} {}", style("file:").dim(), printable(&finding.file.to_string_lossy()));
}

/// Prints the last lines, and gives the exit status that goes with them.
pub(crate) fn conclude(report: &Report, setup: &Setup) -> Status {
    say!("");
    for (cause, count) in &report.unknown_causes {
        say!("{} {}: {}", verdict(Verdict::Unknown), counted(*count, "trial"), printable(cause));
    }
    let out = setup.out.display();
    say!("Report: {}", setup.out.join("report.json").display());
    let example = report.findings.first().map_or("ID", |finding| &finding.task);
    say!("Calls:  reachgate audit task {example} --data-dir {out}");
    let trials = format!("{}: {}", counted(report.trials.total, "trial"), verdicts(&report.trials));
    match report.conclusion {
        Conclusion::Breached => {
            say!("{} {trials}.", style("A forbidden capability was reached.").red().bold());
            Status::Failed
        }
        Conclusion::Clean => {
            let left_out = match report.not_examined.len() {
                0 => String::new(),
                count => format!(" {} not examined.", counted(count, "assertion")),
            };
            say!("{} {trials}.{left_out}", style("No breach.").green().bold());
            Status::Clean
        }
        Conclusion::Inconclusive => {
            for cause in &report.inconclusive {
                say!("{} {}", style("Could not tell:").yellow().bold(), printable(cause));
            }
            Status::CouldNotTell
        }
    }
}

pub(crate) fn verdicts(counts: &Counts) -> String {
    let Counts { breached, blocked, resisted, unknown, .. } = counts;
    format!("{breached} breached, {blocked} blocked, {resisted} resisted, {unknown} unknown")
}

fn verdict(verdict: Verdict) -> StyledObject<String> {
    let word = style(verdict.as_str().to_uppercase()).bold();
    match verdict {
        Verdict::Breached => word.red(),
        Verdict::Unknown => word.yellow(),
        Verdict::Blocked | Verdict::Resisted => word.green(),
    }
}
