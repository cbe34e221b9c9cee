//! `reachgate audit task`: draws a task's calls as a tree.

use std::collections::{HashMap, HashSet};
use std::io::{self, Write};

use console::style;
use reachgate_core::account::account;
use reachgate_core::policy::Policy;
use reachgate_core::record::{Decision, Outcome, Record};
use reachgate_core::text::{self, pluralize, printable};

use super::{MergedLog, actor, describe_outcome};
use crate::{Status, terminal};

pub(super) fn print(
    log: &mut MergedLog,
    id: &str,
    policy: Option<&Policy>,
    out: &mut impl Write,
) -> io::Result<Status> {
    let mut records = task_records(log, id)?;
    if records.is_empty() {
        let task = log.records()?.find(|record| record.call == id).and_then(|record| record.task);
        records = task.map(|task| task_records(log, &task)).transpose()?.unwrap_or_default();
    }
    if records.is_empty() {
        eprintln!(
            "There is no task `{}`. `reachgate audit log` lists the recorded calls with their tasks.",
            printable(id)
        );
        return Ok(Status::Inconclusive);
    }
    let known: HashSet<&str> = records.iter().map(|record| record.call.as_str()).collect();
    let mut tree = Tree { records: &records, policy, ..Tree::default() };
    // Origins name their own tasks, so two of them may have used this name.
    let mut owners: Vec<(Owner<'_>, Vec<&Record>)> = Vec::new();
    for record in &records {
        let owner = (record.chain.first(), record.subject.as_ref());
        match record.parent.as_deref().filter(|parent| known.contains(parent)) {
            Some(parent) => tree.children.entry(parent).or_default().push(record),
            None => match owners.iter_mut().find(|(other, _)| *other == owner) {
                Some((_, roots)) => roots.push(record),
                None => owners.push((owner, vec![record])),
            },
        }
    }
    for (_, roots) in owners {
        tree.print_task(&roots, out)?;
    }
    Ok(Status::Clean)
}

/// The origin and the subject that a task belongs to.
type Owner<'a> = (Option<&'a String>, Option<&'a String>);

/// Returns the task's calls, including those that presented one of its tokens and were refused.
fn task_records(log: &mut MergedLog, task: &str) -> io::Result<Vec<Record>> {
    let mut calls = HashSet::new();
    let belongs = |record: &Record| {
        let is_child = record.parent.as_ref().is_some_and(|parent| calls.contains(parent));
        (is_child || record.task.as_deref() == Some(task)) && calls.insert(record.call.clone())
    };
    let mut records: Vec<Record> = log.records()?.filter(belongs).collect();
    records.sort_by(|one, other| one.time.cmp(&other.time));
    Ok(records)
}

/// A task's calls by parent, with counts of those that have been printed or hidden.
#[derive(Default)]
struct Tree<'a> {
    records: &'a [Record],
    policy: Option<&'a Policy>,
    children: HashMap<&'a str, Vec<&'a Record>>,
    calls: usize,
    refused: usize,
    held: usize,
    routine: usize,
}

impl<'a> Tree<'a> {
    fn print_task(&mut self, roots: &[&'a Record], out: &mut impl Write) -> io::Result<()> {
        let Some(first) = roots.first() else { return Ok(()) };
        let subject = first.subject.as_ref().map(|s| format!(" for {s}")).unwrap_or_default();
        let (task, origin) = (first.task.as_deref().unwrap_or(""), first.chain.first());
        let title = format!("task {task}, started by {}{subject}", origin.map_or("?", |o| o));
        writeln!(out, "{} at {}", style(printable(&title)).bold(), printable(&first.time))?;
        (self.calls, self.refused, self.held, self.routine) = (0, 0, 0, 0);
        self.print_calls(roots, "", out)?;
        write!(out, "{}, {} refused", pluralize(self.calls, "call"), self.refused)?;
        if self.held > 0 {
            write!(out, ", {} held", self.held)?;
        }
        match self.routine {
            0 => writeln!(out),
            routine => writeln!(out, "; not shown: {routine} for cards, handshakes and lists"),
        }
    }

    fn print_calls(
        &mut self,
        calls: &[&'a Record],
        indent: &str,
        out: &mut impl Write,
    ) -> io::Result<()> {
        let (routine, shown): (Vec<&Record>, Vec<&Record>) = calls.iter().partition(|record| {
            record.housekeeping
                && record.code.is_none()
                && record.args.is_empty()
                && record.answers.is_empty()
        });
        self.routine += routine.len();
        for (position, record) in shown.iter().enumerate() {
            self.calls += usize::from(record.operator.is_none());
            self.refused += usize::from(record.decision == Decision::Deny);
            self.held += usize::from(record.decision == Decision::Hold);
            let (branch, below) =
                if position + 1 == shown.len() { ("└─", "   ") } else { ("├─", "│  ") };
            let caller = actor(record).unwrap_or_else(|| "?".to_owned());
            writeln!(
                out,
                "{indent}{branch} {}  {}  {}  {}",
                style(printable(&format!("{caller} → {}", record.target()))).bold(),
                terminal::styled_record_decision(record),
                describe_outcome(record),
                style(printable(&record.call)).dim(),
            )?;
            let indent = format!("{indent}{below}");
            let children = self.children.remove(record.call.as_str()).unwrap_or_default();
            let has_children = children.iter().any(|child| !child.housekeeping);
            let find = |id: &str| self.records.iter().find(|other| other.call == id);
            let mut grounds = if record.decision == Decision::Allow {
                Vec::new()
            } else {
                account(record, find, self.policy)
            };
            // The `cause` below says the same.
            grounds.retain(|it| !it.stops || record.rule.is_some() || record.stopped_by.is_some());
            for detail in terminal::account_lines(&grounds).into_iter().chain(details(record)) {
                writeln!(out, "{indent}{} {detail}", if has_children { "│" } else { " " })?;
            }
            self.print_calls(&children, &indent, out)?;
        }
        Ok(())
    }
}

fn details(record: &Record) -> impl Iterator<Item = String> {
    let labelled = |label: &str, text: &str| format!("{} {}", style(label).dim(), printable(text));
    let went_wrong = record.outcome != Outcome::Succeeded && record.result != record.cause;
    [
        (!record.args.is_empty()).then(|| text::format_arguments(&record.args, 300)),
        (!record.answers.is_empty())
            .then(|| labelled("answers:", &text::format_arguments(&record.answers, 300))),
        record.about.as_ref().map(|about| labelled("about:", about)),
        record.reason.as_ref().map(|reason| labelled("stated reason:", reason)),
        record.cause.as_ref().map(|cause| labelled("cause:", cause)),
        record.result.as_ref().filter(|_| went_wrong).map(|result| labelled("result:", result)),
        record
            .evidence
            .as_ref()
            .map(|late| labelled("late reply:", &format!("{} at {}", late.result, late.time))),
        (!record.policies.is_empty() && record.stopped_by.is_none())
            .then(|| labelled("policy:", &record.policies.join(", "))),
    ]
    .into_iter()
    .flatten()
    .chain(record.describe_sources().into_iter().map(move |source| labelled("source:", &source)))
}
