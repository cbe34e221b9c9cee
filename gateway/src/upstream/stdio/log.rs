//! Copies what a stdio server writes to standard error into the gateway's log, without secrets.

use std::collections::VecDeque;
use std::sync::Arc;

use parking_lot::Mutex;
use reachgate_core::id::Name;
use reachgate_core::text::printable;
use tokio::io::{AsyncRead, BufReader};

use super::process::next_line;
use crate::settings::Deployment;

const MAX_LINE_LEN: usize = 16 << 10;
const MAX_PIECES: usize = 1000;
/// A PIN has four digits. Anything shorter is in most lines by chance.
const MIN_PIECE_LEN: usize = 4;
const MAX_PIECE_LEN: usize = 32;

/// The starts of the latest redacted values that a process was sent. Many servers log their arguments.
#[derive(Default)]
pub(super) struct SentSecrets(Mutex<VecDeque<String>>);

impl SentSecrets {
    pub(super) fn add(&self, values: &[String]) {
        // A server may escape these characters, and then only the pieces between them can be found.
        let may_be_escaped = |c: char| !(' '..='~').contains(&c) || "\"'\\".contains(c);
        let pieces =
            values.iter().flat_map(|value| value.lines().chain(value.split(may_be_escaped)));
        let mut known = self.0.lock();
        for piece in pieces.filter(|piece| piece.len() >= MIN_PIECE_LEN).take(MAX_PIECES) {
            let start = piece.get(..piece.floor_char_boundary(MAX_PIECE_LEN)).unwrap_or(piece);
            known.retain(|other| other != start);
            known.push_front(start.to_owned());
            known.truncate(MAX_PIECES);
        }
    }

    /// Ends the line where the first secret in it begins.
    fn cut(&self, line: &mut String) {
        if let Some(start) = self.0.lock().iter().filter_map(|piece| line.find(piece)).min() {
            line.replace_range(start.., "[redacted]");
        }
    }
}

pub(super) async fn relay_log(
    stderr: impl AsyncRead + Unpin,
    agent: Name,
    deployment: Arc<Deployment>,
    secrets: Arc<SentSecrets>,
) {
    let mut stderr = BufReader::new(stderr);
    let mut is_truncated = false;
    while let Some(line) = next_line(&mut stderr, MAX_LINE_LEN).await {
        // The rest of a long line is dropped, since the cut could fall within a secret.
        if !std::mem::replace(&mut is_truncated, line.len() > MAX_LINE_LEN) {
            let mut text = String::from_utf8_lossy(&line).trim_end().to_owned();
            secrets.cut(&mut text);
            tracing::info!(
                "`{agent}` says: {}",
                printable(&deployment.scrubber().scrub_text(&text, 1000))
            );
        }
    }
}
