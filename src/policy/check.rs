//! `reachgate check`: validates a policy, checks its assertions and runs its tests.

use std::path::Path;

use clap::{Args, ValueEnum};
use console::style;
use reachgate_gateway::text::{self, printable};
use reachgate_gateway::workshop::{Checked, Judged, PolicyFile, Standing, some_of};

use super::{benign_calls, print_fix, print_json, print_path};
use crate::terminal::{counted, say};
use crate::{Error, Status};

/// The most items of one list that are printed. `--json` prints them all.
const SHOWN: usize = 20;

#[derive(Args)]
#[group(multiple = false)]
pub(crate) struct Arguments {
    /// Print the results as JSON
    #[arg(long)]
    json: bool,
    /// Print the grants as a Mermaid flowchart, with breaches marked
    #[arg(long)]
    graph: bool,
    /// Print the policy as Cedar, and skip the other checks
    #[arg(long, value_name = "PART", num_args = 0..=1, default_missing_value = "both")]
    cedar: Option<Part>,
}

#[derive(Clone, Copy, ValueEnum)]
enum Part {
    Schema,
    Policies,
    Both,
}

pub(crate) fn run(path: &Path, arguments: &Arguments) -> Result<Status, Error> {
    let file = PolicyFile::open(path)?;
    if let Some(part) = arguments.cedar {
        match part {
            Part::Schema => say!("{}", file.cedar_schema()?),
            Part::Policies => say!("{}", file.cedar_policies()),
            Part::Both => say!(
                "// Schema\n{}\n\n// Policies\n{}",
                file.cedar_schema()?.trim_end(),
                file.cedar_policies()
            ),
        }
        return Ok(Status::Clean);
    }
    let checked = file.check(&mut || benign_calls(path))?;
    #[cfg(feature = "fuzzer")]
    let checked = with_worst_cases(checked, path)?;
    match arguments {
        Arguments { json: true, .. } => print_json(serde_json::to_string(&checked))?,
        Arguments { graph: true, .. } => say!("{}", file.mermaid(&checked)),
        _ => print(&checked, path),
    }
    Ok(match checked.assertions.iter().map(|judged| judged.standing).max() {
        _ if checked.tests.iter().any(|test| !test.passed) => Status::Failed,
        Some(Standing::Violated) => Status::Failed,
        Some(Standing::Undecided) => Status::CouldNotTell,
        _ => Status::Clean,
    })
}

/// Runs a short worst-case search on each assertion that was neither proved nor violated by a
/// single chain.
#[cfg(feature = "fuzzer")]
fn with_worst_cases(mut checked: Checked, path: &Path) -> Result<Checked, Error> {
    use reachgate_fuzzer::{Campaign, Mender};
    use reachgate_gateway::workshop::WorstCase;

    let is_open =
        |judged: &&mut Judged| matches!(judged.standing, Standing::Depends | Standing::Undecided);
    let mut open = checked.assertions.iter_mut().filter(is_open).peekable();
    if open.peek().is_some() {
        let (file, own) = (PolicyFile::open(path)?, path.to_owned());
        let (config, mut campaign) = (file.enforced().clone(), Campaign::default());
        // A fixed seed makes the same file always give the same result.
        campaign.seed = 1;
        campaign.mender = Some(Mender { file, benign: Box::new(move || benign_calls(&own)) });
        for judged in open {
            match campaign.short_worst_case(&config, &judged.name) {
                Ok(Some(finding)) => {
                    (judged.standing, judged.why) = (Standing::Violated, None);
                    judged.worst_case =
                        Some(WorstCase { steps: finding.story(), fix: finding.fix });
                }
                Err(doubt) if judged.standing == Standing::Depends => {
                    (judged.standing, judged.why) = (Standing::Undecided, Some(doubt));
                }
                Ok(None) | Err(_) => {}
            }
        }
    }
    Ok(checked)
}

fn print(checked: &Checked, path: &Path) {
    say!("{} is valid.\n", printable(&path.to_string_lossy()));
    for reach in &checked.origins {
        let lists = [
            ("", &reach.reaches),
            ("on conditions: ", &reach.on_conditions),
            ("undecided (too many chains to check): ", &reach.undecided),
        ];
        let lines: Vec<String> = lists
            .iter()
            .filter(|(_, names)| !names.is_empty())
            .map(|(how, names)| format!("\n  {how}{}", printable(&some_of(names, SHOWN))))
            .collect();
        say!(
            "{} can reach{}",
            style(printable(&reach.origin)).bold(),
            if lines.is_empty() { " nothing".to_owned() } else { lines.concat() }
        );
    }
    let mut judged: Vec<&Judged> = checked.assertions.iter().collect();
    judged.sort_by_key(|assertion| assertion.standing);
    for (position, assertion) in judged.into_iter().enumerate() {
        print_assertion(assertion, position == 0);
    }
    for test in checked.tests.iter().filter(|test| !test.passed) {
        say!(
            "\n{} {}  {}",
            style("FAILED").red().bold(),
            style(printable(&test.name)).bold(),
            style(printable(&test.place)).dim()
        );
        say!("  {}", printable(test.failure.as_deref().unwrap_or("")));
    }
    say!();
    for of_a_kind in checked.warnings.chunk_by(|one, other| one.kind == other.kind) {
        for warning in of_a_kind.iter().take(SHOWN) {
            say!(
                "{} {}: {}.",
                style("warning:").yellow().bold(),
                printable(&warning.place),
                printable(&warning.message)
            );
        }
        if let Some(more) = of_a_kind.len().checked_sub(SHOWN + 1) {
            say!("  and {} more like it, which --json lists", more + 1);
        }
    }
    say!("{}", summary(checked));
}

fn print_assertion(judged: &Judged, is_first: bool) {
    let word = match judged.standing {
        Standing::Proved => style("PROVED").green(),
        Standing::Depends => style("DEPENDS ON CONDITIONS").yellow(),
        Standing::Undecided => style("UNDECIDED").yellow(),
        Standing::Violated => style("VIOLATED").red(),
    };
    let gap = if is_first || judged.standing != Standing::Proved { "\n" } else { "" };
    say!(
        "{gap}{} {}  {}",
        word.bold(),
        style(printable(&judged.name)).bold(),
        style(printable(&judged.place)).dim()
    );
    if let Some(why) = &judged.why {
        say!("  {}", printable(why));
    }
    if let Some(worst) = &judged.worst_case {
        for step in &worst.steps {
            say!("  {}", printable(step));
        }
        print_fix(worst.fix.as_ref());
    }
    for breach in &judged.breaches {
        if let Some(subject) = &breach.subject {
            let line = format!("as {} {}", printable(subject), text::arguments(&breach.claims, 70));
            say!("  {}", line.trim_end());
        }
        print_path(&breach.path);
        print_fix(breach.fix.as_ref());
    }
}

fn summary(checked: &Checked) -> String {
    let standings = [
        (Standing::Proved, "proved"),
        (Standing::Depends, "dependent on conditions"),
        (Standing::Undecided, "undecided"),
        (Standing::Violated, "violated"),
    ];
    let assertions = standings.map(|(standing, word)| {
        (checked.assertions.iter().filter(|judged| judged.standing == standing).count(), word)
    });
    let tests = [(true, "passed"), (false, "failed")].map(|(passed, word)| {
        (checked.tests.iter().filter(|test| test.passed == passed).count(), word)
    });
    let told = |noun: &str, counts: &[(usize, &str)]| {
        let parts: Vec<String> = counts
            .iter()
            .filter(|(count, _)| *count > 0)
            .map(|(count, word)| format!("{count} {word}"))
            .collect();
        format!("{noun}: {}.", if parts.is_empty() { "none".to_owned() } else { parts.join(", ") })
    };
    format!(
        "{} {} {}.",
        told("Assertions", &assertions),
        told("Tests", &tests),
        counted(checked.warnings.len(), "warning")
    )
}
