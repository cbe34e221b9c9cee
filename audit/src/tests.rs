//! Tests of writing, reading and redacting the audit log.

use std::fs;
use std::path::Path;

use aws_lc_rs::hmac;
use reachgate_core::keys::Keys;
use reachgate_core::record::{Decision, Outcome, OutcomeRecord, Record};
use reachgate_core::redact::Scrubber;
use reachgate_core::text::hex;
use serde_json::{Value, json};

use super::{AuditLog, Reader};
use crate::retention::Retention;

fn open(folder: &Path) -> AuditLog {
    AuditLog::open(folder, Keys::derive("test").audit, "v", Retention::default()).unwrap()
}

fn write(log: &AuditLog, record: Record) {
    log.write(&log.queue_call(&record)).unwrap();
}

fn begin(log: &AuditLog, call: &str) {
    write(log, Record { call: call.to_owned(), decision: Decision::Allow, ..Record::default() });
}

fn end(log: &AuditLog, call: &str) {
    let (time, call, result) = (String::new(), call.to_owned(), "ok".to_owned());
    let outcome = Outcome::Succeeded;
    let line = log.queue_outcome(&OutcomeRecord {
        time,
        call,
        outcome,
        result,
        ..OutcomeRecord::default()
    });
    log.write(&line).unwrap();
}

fn read_outcomes(folder: &Path) -> Vec<(String, Outcome)> {
    Reader::open(folder).unwrap().map(Result::unwrap).map(|r| (r.call, r.outcome)).collect()
}

#[test]
fn a_crash_leaves_open_calls_unknown_and_the_hash_chain_whole() {
    let folder = tempfile::tempdir().unwrap();
    let log = open(folder.path());
    ["outer", "inner", "lost"].into_iter().for_each(|call| begin(&log, call));
    ["inner", "outer"].into_iter().for_each(|call| end(&log, call));
    let first = folder.path().join("audit/00000001.jsonl");
    let whole = fs::read_to_string(&first).unwrap();
    fs::write(&first, format!("{whole}{{\"v\":1,\"seq\":7,\"ty")).unwrap();
    let log = open(folder.path());
    begin(&log, "later");
    end(&log, "later");

    let (done, unknown) = (Outcome::Succeeded, Outcome::Unknown);
    let expected = [("outer", done), ("inner", done), ("lost", unknown), ("later", done)];
    assert_eq!(
        read_outcomes(folder.path()),
        expected.map(|(call, outcome)| (call.to_owned(), outcome))
    );

    // As docs/reference/audit.md describes it.
    let second = fs::read_to_string(folder.path().join("audit/00000002.jsonl")).unwrap();
    let key_of = |secret: &[u8]| hmac::Key::new(hmac::HMAC_SHA256, secret);
    let key = key_of(hmac::sign(&key_of(b"test"), b"audit").as_ref());
    let mut previous = String::new();
    for (position, line) in whole.lines().chain(second.lines()).enumerate() {
        let (signed, _) = line.rsplit_once(",\"mac\":").unwrap();
        let parsed: Value = serde_json::from_str(line).unwrap();
        previous = hex(hmac::sign(&key, (previous + signed).as_bytes()).as_ref());
        assert_eq!((&parsed["seq"], &parsed["mac"]), (&json!(position + 1), &json!(previous)));
    }
}

#[test]
fn a_call_that_stays_open_does_not_hold_the_rest_back() {
    let folder = tempfile::tempdir().unwrap();
    let log = open(folder.path());
    begin(&log, "slow");
    begin(&log, "lost");
    for number in 0..10_100 {
        write(
            &log,
            Record {
                call: number.to_string(),
                outcome: Outcome::NotDispatched,
                ..Record::default()
            },
        );
    }
    end(&log, "slow");
    let read = read_outcomes(folder.path());
    assert_eq!(read.len(), 10_102);
    assert_eq!(read[0].0, "0");
    assert_eq!(
        read[10_100..],
        [("slow".into(), Outcome::Succeeded), ("lost".into(), Outcome::Unknown)]
    );
}

#[test]
fn a_damaged_line_is_reported_and_hides_nothing_after_it() {
    let folder = tempfile::tempdir().unwrap();
    let log = open(folder.path());
    ["one", "two", "three"].into_iter().for_each(|call| begin(&log, call));
    let path = folder.path().join("audit/00000001.jsonl");
    let text = fs::read_to_string(&path).unwrap();
    fs::write(
        &path,
        text.replace("\"one\"", "one").replace("\"v\":1,\"seq\":3", "\"v\":2,\"seq\":3"),
    )
    .unwrap();
    let read: Vec<_> = Reader::open(folder.path()).unwrap().collect();
    let error = |position: usize| read[position].as_ref().unwrap_err().to_string();
    assert!(error(0).ends_with("00000001.jsonl:2 is not an audit record"));
    assert!(error(1).contains(":3 has format 2"));
    assert_eq!(read[2].as_ref().unwrap().call, "three");
}

#[test]
fn redaction_reaches_any_depth_and_spelling_and_secrets_anywhere() {
    let scrubber = Scrubber::new(&["long-secret".to_owned()]).unwrap();
    let args =
        json!({"Card_No": 4111, "list": [{"cardno": {"a": 1}}], "note": "is long-secret ok?"});
    let copy = scrubber.scrub_arguments(args.as_object().unwrap(), &|key| {
        reachgate_core::text::fold_key(key) == "cardno"
    });
    let expected = json!({"Card_No": "[redacted]", "list": [{"cardno": "[redacted]"}], "note": "is [secret] ok?"});
    assert_eq!(Value::Object(copy), expected);
}

#[test]
fn padding_neither_fills_the_disk_nor_hides_an_argument() {
    let args =
        json!({"pad": vec!["x".repeat(20_000); 100], "zeros": vec![0; 100_000], "amount": 9000});
    let copy = Scrubber::new(&[]).unwrap().scrub_arguments(args.as_object().unwrap(), &|_| false);
    assert_eq!(copy["amount"], 9000);
    assert!(Value::Object(copy).to_string().len() < 70_000);
}

#[test]
fn a_batch_that_cannot_be_written_fails_each_of_its_lines_and_leaves_no_gap() {
    let folder = tempfile::tempdir().unwrap();
    let retention = Retention { rotate_size: 1, ..Retention::default() };
    let log =
        AuditLog::open(folder.path(), Keys::open(folder.path()).unwrap().audit, "v", retention)
            .unwrap();
    let queue = |call: &str| log.queue_call(&Record { call: call.to_owned(), ..Record::default() });
    let blocker = folder.path().join("audit/00000002.jsonl");
    std::fs::create_dir(&blocker).unwrap();
    let lost = [queue("a"), queue("b")];
    assert!(log.write(&lost[1]).is_err());

    std::fs::remove_dir(blocker).unwrap();
    let kept = [queue("c"), queue("d")];
    assert_eq!(kept.map(|line| log.write(&line).unwrap()), [2, 3]);
    assert!(log.write(&lost[0]).is_err());
    let calls: Vec<_> = read_outcomes(folder.path()).into_iter().map(|(call, _)| call).collect();
    assert_eq!(calls, ["c", "d"]);
    assert!(super::verify(folder.path(), None).unwrap().errors.is_empty());
}
