//! The format on disk: numbered files of JSON lines, each signed together with the one before.

use std::borrow::Cow;
use std::io;
use std::path::{Path, PathBuf};

use aws_lc_rs::hmac;
use serde::{Deserialize, Serialize};

use super::{Record, Settlement};
use crate::text::hex;

pub(super) const FORMAT: u32 = 1;

/// Far above any line that the gateway writes, whose parts are all cut to size.
pub(super) const LONGEST_LINE: u64 = 4 << 20;

#[derive(Serialize, Deserialize)]
#[expect(clippy::large_enum_variant, reason = "entries exist one at a time")]
#[serde(tag = "type", rename_all = "snake_case")]
pub(super) enum Entry<'a> {
    /// A gateway began to write. No call before this line will get an outcome.
    Start {
        time: String,
        policy_version: String,
    },
    /// A running gateway took up a new policy.
    Reload {
        time: String,
        policy_version: String,
    },
    /// Written before the call is sent, with the outcome `unknown`.
    Call(Cow<'a, Record>),
    Outcome(Cow<'a, Settlement>),
}

/// The end of the hash chain so far.
#[derive(Default, Clone, Deserialize)]
pub(super) struct Head {
    pub(super) seq: u64,
    pub(super) mac: String,
}

impl Head {
    /// The line that follows this head, and the head after it. `entry` is a JSON object.
    pub(super) fn seal(&self, key: &hmac::Key, entry: &str) -> (String, Self) {
        let seq = self.seq + 1;
        let members = entry.strip_prefix('{').and_then(|rest| rest.strip_suffix('}')).unwrap_or("");
        let signed = format!("{{\"v\":{FORMAT},\"seq\":{seq},{members}");
        let mut context = hmac::Context::with_key(key);
        context.update(self.mac.as_bytes());
        context.update(signed.as_bytes());
        let mac = hex(context.sign().as_ref());
        (format!("{signed},\"mac\":\"{mac}\"}}\n"), Self { seq, mac })
    }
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
