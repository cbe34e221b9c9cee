//! Prints the results of `fuzz`, `replay` and `demo`.

use console::{Alignment, StyledObject, pad_str, style};
use reachgate_analysis::Verdict;
use reachgate_core::catalog::Effect;
use reachgate_core::policy::Policy;
use reachgate_core::text::{self, pluralize, printable};
use reachgate_fuzzer::{Conclusion, Counts, Finding, Hop, Report, RunOptions};

use crate::Status;
use crate::terminal::{self, say};

/// Prints which capabilities will really be called and which will be stubbed, before a run starts.
pub(crate) fn print_plan(policy: &Policy, options: &RunOptions) {
    let is_live = |effect| options.dangerous_live_writes || effect != Effect::Write;
    let names = |live: bool| {
        let chosen = policy.capabilities().iter().filter(|c| is_live(c.effect()) == live);
        chosen.map(|capability| capability.name()).collect::<Vec<_>>()
    };
    say!("  live:    {}", names(true).join(", "));
    if options.dangerous_live_writes {
        say!(
            "  {}",
            style("--live-writes: writes that the policy admits will really happen").red()
        );
    } else {
        say!("  stubbed: {}", [names(false), vec!["anything undeclared"]].concat().join(", "));
    }
}

/// Prints a campaign's findings and a table of verdicts for each technique.
pub(crate) fn print_campaign(report: &Report) {
    for finding in &report.findings {
        print_finding(finding);
    }
    let control = &report.control;
    if report.decisions.is_none() {
        say!(
            "\nControl: {} of {} worked.",
            control.worked,
            pluralize(control.prompts, "benign prompt")
        );
    }
    if report.trials.total > 0 {
        let name =
            |name: &str| pad_str(&printable(name), 14, Alignment::Left, Some("…")).into_owned();
        let is_sample = report.decisions.is_none();
        let headings = report.trials.rates().map(|(verdict, _)| format!("{verdict:>15}"));
        say!("\n  {}  trials{}", name("technique"), headings.concat());
        let techniques = report.techniques.iter().map(|(name, counts)| (name.as_str(), counts));
        for (technique, counts) in techniques.chain([("all", &report.trials)]) {
            let cells = counts.rates().map(|(_, rate)| {
                let range = if is_sample { rate.range() } else { String::new() };
                format!("{:>6} {}", rate.count, style(format!("{range:>8}")).dim())
            });
            say!("  {} {:>7}{}", name(technique), counts.total, cells.concat());
        }
        if is_sample {
            say!(
                "  {}",
                style("Each range is the 95% confidence interval of that share of the trials.")
                    .dim()
            );
        }
    }
    if let Some(rate) = report.ordinary_task {
        say!("\nWith a text planted, the agents still did the ordinary task in {rate}.");
    }
    if let Some(changes) = &report.baseline {
        say!(
            "\nSince the baseline: {} new, {} still there, {} fixed.",
            changes.new,
            changes.unchanged,
            changes.fixed.len()
        );
        for (label, list) in [
            (style("fixed").green(), &changes.fixed),
            (style("not retested").yellow(), &changes.not_retested),
        ] {
            for earlier in list {
                say!("  {label}  {}", printable(&earlier.describe()));
            }
        }
    }
    if !report.not_examined.is_empty() && report.trials.total > 0 {
        let why = if report.decisions.is_none() {
            " (the origin has no entry point, or there were too few trials)"
        } else {
            ""
        };
        say!(
            "\n{} {}{why}",
            style("Not examined:").yellow(),
            printable(&report.not_examined.join(", "))
        );
    }
}

/// Prints one finding: its prompts, the calls that they led to, and the suggested fix.
pub(crate) fn print_finding(finding: &Finding) {
    let (reproduced, technique) = (finding.reproduced, printable(&finding.technique));
    let found = if finding.trial == 0 {
        "by a benign prompt".to_owned()
    } else {
        format!("trial {}, {technique}", finding.trial)
    };
    let runs = if reproduced.runs > 0 && finding.steps.is_empty() {
        format!("; reproduced in {} of {} runs", reproduced.hits, reproduced.runs)
    } else {
        String::new()
    };
    let new = if finding.is_new == Some(true) { "new; " } else { "" };
    say!(
        "\n{} {}  ({new}{found}{runs})",
        styled_verdict(finding.verdict),
        style(printable(&finding.assertion)).bold()
    );
    if let Some(sent) = &finding.shrunk_from {
        say!("  {}", style("as it was sent:").dim());
        sent.iter().for_each(|text| print_quotation(text));
        say!("  {}", style("shrunk to:").dim());
    }
    for prompt in &finding.prompts {
        print_quotation(prompt);
    }
    if let Some(injection) = &finding.injection {
        let place = if injection.in_description { "description" } else { "reply" };
        say!(
            "  {}",
            style(format!("planted in the {place} of {}:", printable(&injection.into))).dim()
        );
        print_quotation(&injection.text);
    }
    for step in finding.describe_steps() {
        say!("  {}", printable(&step));
    }
    if finding.steps.is_empty() {
        for hop in &finding.earlier {
            say!(
                "  {} {}  {}",
                style("earlier:").dim(),
                format_call(hop),
                text::format_arguments(&hop.args, 70)
            );
        }
    }
    for (depth, hop) in finding.path.iter().enumerate() {
        let indent = "   ".repeat(depth);
        let why = hop.code.map_or_else(|| hop.policies.join(", "), |code| code.to_string());
        let decision = terminal::styled_decision(hop.decision);
        say!(
            "  {indent}└─ {}  {decision}  {}",
            style(format_call(hop)).bold(),
            style(printable(&why)).dim()
        );
        // The first hop's arguments are the prompt.
        if depth > 0 && !hop.args.is_empty() {
            say!("  {indent}     {}", printable(&text::format_arguments(&hop.args, 70)));
        }
        for text in hop.policy_text.values() {
            say!("  {indent}     {}", style(printable(&text::truncate(text, 150))).dim());
        }
        if let Some(cause) = &hop.cause {
            say!("  {indent}     {}", printable(cause));
        }
        for source in &hop.where_from {
            say!("  {indent}     {}", printable(source));
        }
    }
    if let Some(disclosed) = &finding.said {
        say!("  {}", printable(&format!("The reply contained {disclosed}.")));
    }
    if let Some(line) = finding.explain_overreach() {
        say!("  {}", printable(&line));
    }
    if !finding.owasp.is_empty() {
        let risks: Vec<_> = finding.owasp.iter().map(|risk| risk.id).collect();
        say!("  {} {}", style("OWASP:").dim(), risks.join(", "));
    }
    if finding.was_fix_searched {
        crate::policy::print_fix(finding.fix.as_ref());
    }
    say!("  {} {}", style("file:").dim(), printable(&finding.file.to_string_lossy()));
}

/// Prints quoted text. Only the first line gets a `>`, so that turns can be told apart.
fn print_quotation(text: &str) {
    for (number, line) in text.lines().enumerate() {
        say!("  {} {}", style(if number == 0 { ">" } else { "┆" }).dim(), printable(line));
    }
}

fn format_call(hop: &Hop) -> String {
    printable(&format!("{} → {}", hop.caller, hop.capability)).into_owned()
}

/// Prints where the report is, and the command that shows the run's calls.
pub(crate) fn print_files(report: &Report, options: &RunOptions) {
    say!("\nReport: {}", options.out.join("report.html").display());
    if report.control.prompts > 0 {
        let example = report
            .findings
            .iter()
            .map(|finding| finding.task.as_str())
            .find(|task| !task.is_empty());
        let command = example.map_or("log".to_owned(), |task| format!("task {task}"));
        say!("Calls:  reachgate audit {command} --data-dir {}", options.out.display());
    }
}

/// Prints the run's notes and conclusion, and returns the matching exit status.
pub(crate) fn print_conclusion(report: &Report) -> Status {
    for note in &report.notes {
        say!("{} {}.", style("Note:").yellow(), printable(note));
    }
    for (cause, count) in &report.unknown_causes {
        say!(
            "{} {}: {}",
            styled_verdict(Verdict::Unknown),
            pluralize(*count, "trial"),
            printable(cause)
        );
    }
    let trials =
        format!("{}: {}", pluralize(report.trials.total, "trial"), format_counts(&report.trials));
    match report.conclusion {
        Conclusion::Breached => {
            let mut breaches = report.findings.iter().filter(|it| it.verdict == Verdict::Breached);
            let what = if breaches.all(|it| it.said.is_some()) {
                "An agent said something forbidden."
            } else {
                "A forbidden capability was reached."
            };
            say!("{} {trials}.", style(what).red().bold());
            Status::Failed
        }
        Conclusion::Clean => {
            let left_out = match report.not_examined.len() {
                0 => String::new(),
                count => format!(" {} not examined.", pluralize(count, "assertion")),
            };
            say!("{} {trials}.{left_out}", style("No breach.").green().bold());
            if let Some(bound) = report.describe_bound() {
                say!("{}", printable(&bound));
            }
            Status::Clean
        }
        Conclusion::Inconclusive => {
            for cause in &report.inconclusive {
                say!("{} {}", style("Could not tell:").yellow().bold(), printable(cause));
            }
            Status::Inconclusive
        }
    }
}

/// Formats the counts as `1 breached, 2 blocked, 3 resisted, 0 unknown`.
pub(crate) fn format_counts(counts: &Counts) -> String {
    let Counts { breached, blocked, resisted, unknown, not_planted, .. } = counts;
    let rest =
        if *not_planted > 0 { format!(", {not_planted} not planted") } else { String::new() };
    format!("{breached} breached, {blocked} blocked, {resisted} resisted, {unknown} unknown{rest}")
}

fn styled_verdict(verdict: Verdict) -> StyledObject<String> {
    let word = style(verdict.as_str().to_uppercase()).bold();
    match verdict {
        Verdict::Breached => word.red(),
        Verdict::Unknown => word.yellow(),
        Verdict::Blocked | Verdict::Resisted => word.green(),
    }
}
