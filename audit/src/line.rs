//! The format on disk: numbered files of JSON lines, each signed together with the one before.

use std::borrow::Cow;
use std::io;
use std::path::{Path, PathBuf};

use reachgate_core::keys::Signer;
use reachgate_core::record::{LateReply, OutcomeRecord, Record};
use reachgate_core::text::{hex, push_hex};
use serde::{Deserialize, Serialize};

pub(super) const FORMAT_VERSION: u32 = 1;

const LINE_PREFIX: &[u8] = b"{\"v\":1,\"seq\":";
const MAC_PREFIX: &str = ",\"mac\":\"";

/// This is far above any line that the gateway writes, because every field is truncated.
pub(super) const MAX_LINE_BYTES: u64 = 4 << 20;

/// One line of the log.
#[derive(Serialize, Deserialize)]
#[expect(clippy::large_enum_variant, reason = "entries exist one at a time")]
#[serde(tag = "type", rename_all = "snake_case")]
pub(super) enum LogEntry<'a> {
    /// A gateway began to write. No call before this line will get an outcome.
    Start {
        time: String,
        policy_version: String,
    },
    /// A running gateway loaded a new policy.
    Reload {
        time: String,
        policy_version: String,
    },
    /// A call's record. It is written before the call is sent, with the outcome `unknown`.
    Call(Cow<'a, Record>),
    Outcome(Cow<'a, OutcomeRecord>),
    Evidence(Cow<'a, LateReply>),
    /// The oldest file is about to be deleted. The rest of the log then follows on from `through`.
    Prune {
        time: String,
        file: String,
        through: Head,
    },
}

/// The end of the hash chain so far.
#[derive(Debug, Default, Clone, PartialEq, Serialize, Deserialize)]
pub(super) struct Head {
    pub(super) seq: u64,
    pub(super) mac: String,
}

impl Head {
    /// Signs `entry`, which is a [`LogEntry`] as JSON, appends it to `lines` as the next line, and advances this head.
    pub(super) fn append_signed(&mut self, key: &Signer, entry: &[u8], lines: &mut Vec<u8>) {
        let start = lines.len();
        self.seq += 1;
        lines.extend_from_slice(LINE_PREFIX);
        let _ = serde_json::to_writer(&mut *lines, &self.seq);
        // The entry's members continue the line's own object, so its braces go.
        if let [b'{', members @ .., b'}'] = entry {
            lines.push(b',');
            lines.extend_from_slice(members);
        }
        let mac = key.sign(&[self.mac.as_bytes(), lines.get(start..).unwrap_or_default()]);
        self.mac.clear();
        push_hex(&mut self.mac, &mac);
        for part in [MAC_PREFIX, &self.mac, "\"}\n"] {
            lines.extend_from_slice(part.as_bytes());
        }
    }

    pub(super) fn sign(&self, key: &Signer, signed: &[u8]) -> String {
        hex(&key.sign(&[self.mac.as_bytes(), signed]))
    }

    /// The head that a line claims, and the part of the line that is signed.
    pub(super) fn from_line(line: &[u8]) -> Option<(Self, &[u8])> {
        let rest = line.strip_suffix(b"\"}\n")?;
        let (rest, mac) = rest.split_last_chunk::<64>()?;
        let signed = rest.strip_suffix(MAC_PREFIX.as_bytes())?;
        let mac = String::from_utf8(mac.to_vec()).ok()?;
        Some((Self { seq: split_seq(signed)?.0, mac }, signed))
    }
}

/// Splits a raw line into its sequence number and the rest.
fn split_seq(line: &[u8]) -> Option<(u64, &[u8])> {
    let rest = line.strip_prefix(LINE_PREFIX)?;
    let (digits, rest) = rest.split_at(rest.iter().position(|byte| *byte == b',')?);
    Some((std::str::from_utf8(digits).ok()?.parse().ok()?, rest))
}

/// The `type` of a line as the gateway writes it, found without parsing the line.
pub(super) fn type_of(line: &[u8]) -> Option<&[u8]> {
    split_seq(line)?.1.strip_prefix(b",\"type\":\"")?.split(|byte| *byte == b'"').next()
}

/// Splits a raw line into its `time` and the rest.
fn split_time(line: &[u8]) -> Option<(&[u8], &[u8])> {
    let (_, rest) = split_text(split_seq(line)?.1, b",\"type\":\"")?;
    split_text(rest, b",\"time\":\"")
}

/// Splits off the JSON string that follows `prefix`. The string must contain no escapes.
fn split_text<'a>(bytes: &'a [u8], prefix: &[u8]) -> Option<(&'a [u8], &'a [u8])> {
    let rest = bytes.strip_prefix(prefix)?;
    let (text, rest) = rest.split_at(rest.iter().position(|byte| *byte == b'"')?);
    Some((text, rest.get(1..)?))
}

pub(super) fn time_of(line: &[u8]) -> Option<&[u8]> {
    Some(split_time(line)?.0)
}

/// The `call` of an outcome or of evidence, found without parsing the line.
pub(super) fn call_id_of(line: &[u8]) -> Option<&[u8]> {
    Some(split_text(split_time(line)?.1, b",\"call\":\"")?.0)
}

/// Parses one line. The error says what is wrong with it.
pub(super) fn parse(line: &[u8]) -> Result<LogEntry<'static>, String> {
    #[derive(Deserialize)]
    struct Versioned {
        v: u32,
    }
    // Deserializing through the enum's tag would make serde copy these common lines twice.
    let entry = match type_of(line) {
        Some(b"call") => serde_json::from_slice(line).map(LogEntry::Call),
        Some(b"outcome") => serde_json::from_slice(line).map(LogEntry::Outcome),
        _ => match serde_json::from_slice(line) {
            Ok(Versioned { v }) if v != FORMAT_VERSION => {
                return Err(format!("has format {v}: use a newer reachgate"));
            }
            _ => serde_json::from_slice(line),
        },
    };
    entry.map_err(|_| "is not an audit record".to_owned())
}

pub(super) fn folder(data_dir: &Path) -> PathBuf {
    data_dir.join("audit")
}

pub(super) fn segment_path(folder: &Path, number: u64) -> PathBuf {
    folder.join(format!("{number:08}.jsonl"))
}

/// The log's files with their numbers, oldest first.
pub(super) fn segments(folder: &Path) -> io::Result<Vec<(u64, PathBuf)>> {
    let mut segments = Vec::new();
    for entry in std::fs::read_dir(folder)? {
        let path = entry?.path();
        let name = path.file_name().and_then(|name| name.to_str());
        if let Some(number) = name.and_then(|name| name.strip_suffix(".jsonl")?.parse().ok()) {
            segments.push((number, path));
        }
    }
    segments.sort();
    Ok(segments)
}
