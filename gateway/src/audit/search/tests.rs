//! Tests of paged searches of the audit log.

use std::io::Write;
use std::path::Path;

use serde_json::json;

use super::{Start, search, search_within};
use crate::audit::{Criteria, Cursor, Decision, Log, Outcome, Reader, Record, Settlement};
use crate::config::Retention;
use crate::id::Time;
use crate::keys::Keys;

fn open(folder: &Path) -> Log {
    let retention = Retention { rotate_size: 400 << 10, ..Retention::default() };
    Log::open(folder, Keys::derive("test").audit, "v", retention).unwrap()
}

fn time(step: u64) -> String {
    Time(step * 1000).rfc3339()
}

/// Several files, a restart, a line longer than a block, and calls that end late or never.
fn busy_log(folder: &Path) {
    let mut log = open(folder);
    for n in 0..900_u64 {
        if n == 500 {
            log = open(folder);
        }
        let is_denied = n % 7 == 0;
        let text = "x".repeat(if n == 300 { 600 << 10 } else { 500 });
        let record = Record {
            time: time(n),
            call: format!("c-{n}"),
            task: Some(format!("t\"{}", n / 10)),
            chain: vec![format!("agent-{}", n % 3)],
            capability: Some(format!("shop/tool-{}", n % 5)),
            args: json!({"text": text, "task": "t\"3"}).as_object().unwrap().clone(),
            decision: if is_denied { Decision::Deny } else { Decision::Allow },
            outcome: if is_denied { Outcome::NotDispatched } else { Outcome::Unknown },
            ..Record::default()
        };
        log.write(&log.record(&record)).unwrap();
        let Some(ended) = n.checked_sub(40).filter(|n| n % 7 != 0 && !(460..500).contains(n))
        else {
            continue;
        };
        let settlement = Settlement {
            time: time(n),
            call: format!("c-{ended}"),
            outcome: if ended % 11 == 0 { Outcome::Failed } else { Outcome::Succeeded },
            would_deny: ended % 13 == 0,
            ..Settlement::default()
        };
        log.write(&log.settle(&settlement)).unwrap();
    }
}

#[test]
fn pages_add_up_to_what_the_reader_gives_whatever_the_limit_and_the_budget() {
    let folder = tempfile::tempdir().unwrap();
    busy_log(folder.path());
    let mut whole: Vec<Record> = Reader::open(folder.path()).unwrap().flatten().collect();
    whole.sort_by(|one, other| other.time.cmp(&one.time));
    let any = Criteria::default;
    for criteria in [
        any(),
        Criteria { task: Some("t\"3".into()), ..any() },
        Criteria { agent: Some("agent-1".into()), capability: Some("*/*-2".into()), ..any() },
        Criteria { decisions: vec![Decision::WouldDeny, Decision::Deny], ..any() },
        Criteria { outcomes: vec![Outcome::Failed, Outcome::Unknown], ..any() },
        Criteria { since: Some(time(450)), until: Some(time(620)), ..any() },
    ] {
        let expected: Vec<_> = whole.iter().filter(|record| criteria.admit(record)).collect();
        assert!(!expected.is_empty());
        for (limit, budget) in [(97, u64::MAX), (1000, 1)] {
            let (mut found, mut next) = (Vec::new(), Some(Cursor::END));
            while let Some(start) = next.map(Start::Before) {
                let page = search_within(folder.path(), &criteria, start, limit, budget).unwrap();
                assert!(page.calls.len() <= limit && page.damaged == 0);
                found.extend(page.calls.into_iter().map(|found| found.record));
                next = page.next;
            }
            assert!(found.iter().eq(expected.iter().copied()), "{limit} a page");
        }
    }
}

#[test]
fn a_search_ends_with_its_budget_or_at_the_time_that_it_is_for() {
    let folder = tempfile::tempdir().unwrap();
    busy_log(folder.path());
    let mut criteria = Criteria { task: Some("none".into()), ..Criteria::default() };
    let next = |criteria: &Criteria| {
        search_within(folder.path(), criteria, Start::Before(Cursor::END), 10, 600 << 10)
            .unwrap()
            .next
    };
    assert!(next(&criteria).is_some());
    criteria.since = Some(time(890));
    assert!(next(&criteria).is_none());
}

#[test]
fn damage_is_counted_and_a_torn_or_endless_line_is_passed_over() {
    let folder = tempfile::tempdir().unwrap();
    let log = open(folder.path());
    log.write(&log.record(&Record { call: "c-1".into(), ..Record::default() })).unwrap();
    drop(log);
    let path = folder.path().join("audit/00000001.jsonl");
    let mut file = std::fs::File::options().append(true).open(path).unwrap();
    write!(file, "not json\n{}", "x".repeat(20 << 20)).unwrap();
    for start in [Start::Before(Cursor::END), Start::Near(Cursor::parse("1-5").unwrap())] {
        let page = search(folder.path(), &Criteria::default(), start, 10).unwrap();
        assert_eq!((page.calls.len(), page.damaged, page.next), (1, 1, None));
    }
}
