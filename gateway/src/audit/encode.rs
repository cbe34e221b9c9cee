//! A fast JSON encoder for call and outcome lines. It writes the same bytes as serde in a third of
//! the time, because it does not escape fixed keys.

use serde::Serialize;
use serde_json::Value;

use super::line::LogEntry;
use super::{OutcomeRecord, Record};

/// Writes each member of the entry's JSON object, with a comma before it.
pub(super) fn write_entry(entry: &LogEntry<'_>, out: &mut Vec<u8>) {
    match entry {
        LogEntry::Call(record) => write_call(record, out),
        LogEntry::Outcome(outcome_record) => write_outcome(outcome_record, out),
        _ => write_with_serde(entry, out),
    }
}

fn write_with_serde(entry: &LogEntry<'_>, out: &mut Vec<u8>) {
    let start = out.len();
    write_json(entry, out);
    out.pop();
    out.splice(start..=start, [b',']);
}

pub(super) fn write_json(value: &(impl Serialize + ?Sized), out: &mut Vec<u8>) {
    // Writing to memory does not fail, and every key here is text.
    let _ = serde_json::to_writer(out, value);
}

/// Writes each named variable under its name.
macro_rules! write_members {
    ($out:ident: $($name:ident $(if $is_written:expr)?),*) => {
        $(if true $(&& $is_written)? {
            $out.extend_from_slice(concat!(",\"", stringify!($name), "\":").as_bytes());
            $name.encode($out);
        })*
    };
}

fn write_call(record: &Record, out: &mut Vec<u8>) {
    #[rustfmt::skip]
    let Record {
        time, task, call, parent, chain, caller, subject, agent, method, capability, housekeeping,
        args, answers, reason, decision, code, cause, rule, flagged, policies, outcome, result,
        duration_ms, policy_version, policy_files, count, approval, approved_by, scores, operator, fuzzing, evidence,
    } = record;
    out.extend_from_slice(br#","type":"call""#);
    write_members!(out:
        time, task, call, parent, chain, caller, subject, agent, method, capability, housekeeping,
        args, answers if !answers.is_empty(), reason, decision, code, cause, rule, flagged, policies,
        outcome, result, duration_ms, policy_version, policy_files if policy_files.is_some(),
        count if count.is_some(), approval if approval.is_some(), approved_by if !approved_by.is_empty(),
        scores if !scores.is_empty(), operator if operator.is_some(), fuzzing if *fuzzing,
        evidence if evidence.is_some()
    );
}

fn write_outcome(outcome_record: &OutcomeRecord, out: &mut Vec<u8>) {
    let OutcomeRecord {
        time,
        call,
        outcome,
        code,
        result,
        duration_ms,
        would_deny,
        listening,
        task_running,
    } = outcome_record;
    out.extend_from_slice(br#","type":"outcome""#);
    write_members!(out:
        time, call, outcome, code, result, duration_ms, would_deny if *would_deny,
        listening if *listening, task_running if *task_running
    );
}

trait Encode: Serialize {
    fn encode(&self, out: &mut Vec<u8>) {
        write_json(self, out);
    }
}

impl Encode for bool {}
impl Encode for u64 {}
impl Encode for super::Decision {}
impl Encode for super::Outcome {}
impl Encode for super::LateReply {}
impl Encode for crate::refusal::Code {}
impl Encode for std::collections::BTreeMap<String, Option<f64>> {}

impl Encode for String {
    fn encode(&self, out: &mut Vec<u8>) {
        // A fold has no early exit, so the compiler can test many bytes at once.
        let is_special = |byte: u8| (byte < b' ') | (byte == b'"') | (byte == b'\\');
        if self.bytes().fold(false, |found, byte| found | is_special(byte)) {
            return write_json(self, out);
        }
        out.push(b'"');
        out.extend_from_slice(self.as_bytes());
        out.push(b'"');
    }
}

impl<T: Encode> Encode for Option<T> {
    fn encode(&self, out: &mut Vec<u8>) {
        match self {
            Some(value) => value.encode(out),
            None => out.extend_from_slice(b"null"),
        }
    }
}

impl Encode for Vec<String> {
    fn encode(&self, out: &mut Vec<u8>) {
        out.push(b'[');
        for (position, text) in self.iter().enumerate() {
            if position > 0 {
                out.push(b',');
            }
            text.encode(out);
        }
        out.push(b']');
    }
}

impl Encode for crate::json::Object {
    fn encode(&self, out: &mut Vec<u8>) {
        out.push(b'{');
        for (position, (key, value)) in self.iter().enumerate() {
            if position > 0 {
                out.push(b',');
            }
            key.encode(out);
            out.push(b':');
            match value {
                Value::String(text) => text.encode(out),
                other => write_json(other, out),
            }
        }
        out.push(b'}');
    }
}

#[cfg(test)]
mod tests {
    use std::borrow::Cow;

    use serde_json::json;

    use super::*;

    fn assert_same_as_serde(entry: &LogEntry<'_>) {
        let (mut actual, mut expected) = (Vec::new(), Vec::new());
        write_entry(entry, &mut actual);
        write_with_serde(entry, &mut expected);
        assert_eq!(String::from_utf8(actual), String::from_utf8(expected));
    }

    #[test]
    fn lines_are_those_that_serde_writes() {
        assert_same_as_serde(&LogEntry::Call(Cow::Owned(Record::default())));
        assert_same_as_serde(&LogEntry::Outcome(Cow::Owned(OutcomeRecord::default())));
        for character in ('\0'..='\u{a0}').chain(['库', '\u{2028}']) {
            let t = format!("{}{character}", "x".repeat(character as usize % 70));
            let outcome_json = json!({
                "time": t, "call": t, "outcome": "not_dispatched", "code": "BAD_CHAIN", "result": t,
                "duration_ms": 12, "would_deny": true, "listening": true, "task_running": true,
            });
            let record = json!({
                "time": t, "task": t, "call": t, "parent": t, "chain": [t, t], "caller": t,
                "subject": t, "agent": t, "method": t, "capability": t, "housekeeping": true,
                "args": {&t: t, "n": [1.5, {&t: null}]}, "reason": t, "decision": "would_deny",
                "code": "TIMEOUT", "cause": t, "rule": t, "flagged": [t], "policies": [t],
                "outcome": "failed", "result": t, "duration_ms": 7, "policy_version": t,
                "approval": t, "approved_by": [t], "scores": {&t: 0.5}, "operator": t,
                "fuzzing": true, "evidence": outcome_json, "answers": {&t: t}, "policy_files": t, "count": 3,
            });
            assert_same_as_serde(&LogEntry::Call(serde_json::from_value(record).unwrap()));
            assert_same_as_serde(&LogEntry::Outcome(serde_json::from_value(outcome_json).unwrap()));
        }
    }
}
