//! Tests of paged searches of the audit log.

use std::io::Write;
use std::path::Path;

use reachgate_core::id::Time;
use reachgate_core::keys::Keys;
use reachgate_core::record::{Decision, Outcome, OutcomeRecord, Record};
use serde_json::json;

use super::{SearchStart, search, search_with_budget};
use crate::cursor::Cursor;
use crate::filter::SearchFilter;
use crate::reader::Reader;
use crate::retention::Retention;
use crate::writer::AuditLog;

fn open(folder: &Path) -> AuditLog {
    let retention = Retention { rotate_size: 400 << 10, ..Retention::default() };
    AuditLog::open(folder, Keys::derive("test").audit, "v", retention).unwrap()
}

fn time(step: u64) -> String {
    Time(step * 1000).rfc3339()
}

/// Several files, a restart, a line longer than a block, and calls that end late or never.
fn write_busy_log(folder: &Path) {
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
        log.write(&log.queue_call(&record)).unwrap();
        let Some(ended) = n.checked_sub(40).filter(|n| n % 7 != 0 && !(460..500).contains(n))
        else {
            continue;
        };
        let outcome_record = OutcomeRecord {
            time: time(n),
            call: format!("c-{ended}"),
            outcome: if ended % 11 == 0 { Outcome::Failed } else { Outcome::Succeeded },
            would_deny: ended % 13 == 0,
            ..OutcomeRecord::default()
        };
        log.write(&log.queue_outcome(&outcome_record)).unwrap();
    }
}

#[test]
fn pages_add_up_to_what_the_reader_gives_whatever_the_limit_and_the_budget() {
    let folder = tempfile::tempdir().unwrap();
    write_busy_log(folder.path());
    let mut all_records: Vec<Record> = Reader::open(folder.path()).unwrap().flatten().collect();
    all_records.sort_by(|one, other| other.time.cmp(&one.time));
    let any = SearchFilter::default;
    for filter in [
        any(),
        SearchFilter { task: Some("t\"3".into()), ..any() },
        SearchFilter { agent: Some("agent-1".into()), capability: Some("*/*-2".into()), ..any() },
        SearchFilter { decisions: vec![Decision::WouldDeny, Decision::Deny], ..any() },
        SearchFilter { outcomes: vec![Outcome::Failed, Outcome::Unknown], ..any() },
        SearchFilter { since: Some(time(450)), until: Some(time(620)), ..any() },
    ] {
        let expected: Vec<_> = all_records.iter().filter(|record| filter.matches(record)).collect();
        assert!(!expected.is_empty());
        for (limit, budget) in [(97, u64::MAX), (1000, 1)] {
            let (mut found, mut next) = (Vec::new(), Some(Cursor::END));
            while let Some(start) = next.map(SearchStart::Before) {
                let page =
                    search_with_budget(folder.path(), &filter, start, limit, budget).unwrap();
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
    write_busy_log(folder.path());
    let mut filter = SearchFilter { task: Some("none".into()), ..SearchFilter::default() };
    let next = |filter: &SearchFilter| {
        search_with_budget(folder.path(), filter, SearchStart::Before(Cursor::END), 10, 600 << 10)
            .unwrap()
            .next
    };
    assert!(next(&filter).is_some());
    filter.since = Some(time(890));
    assert!(next(&filter).is_none());
}

#[test]
fn damage_is_counted_and_a_torn_or_endless_line_is_passed_over() {
    let folder = tempfile::tempdir().unwrap();
    let log = open(folder.path());
    log.write(&log.queue_call(&Record { call: "c-1".into(), ..Record::default() })).unwrap();
    drop(log);
    let path = folder.path().join("audit/00000001.jsonl");
    let mut file = std::fs::File::options().append(true).open(path).unwrap();
    write!(file, "not json\n{}", "x".repeat(20 << 20)).unwrap();
    for start in
        [SearchStart::Before(Cursor::END), SearchStart::Near(Cursor::parse("1-5").unwrap())]
    {
        let page = search(folder.path(), &SearchFilter::default(), start, 10).unwrap();
        assert_eq!((page.calls.len(), page.damaged, page.next), (1, 1, None));
    }
}
