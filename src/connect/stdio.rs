//! Reads and writes the client's messages, one on each line. Both block, so each has a thread.

use std::io::{BufRead, Read, Write};

use reachgate_client::messages::MAX_MESSAGE_BYTES;
use tokio::sync::{mpsc, oneshot};

/// A line that is longer than the limit is cut, which leaves invalid JSON.
pub(super) fn read_lines() -> mpsc::Receiver<Vec<u8>> {
    let (sender, lines) = mpsc::channel(1);
    std::thread::spawn(move || {
        let mut input = std::io::stdin().lock();
        loop {
            let mut line = Vec::new();
            let read = input.by_ref().take(MAX_MESSAGE_BYTES as u64).read_until(b'\n', &mut line);
            if line.len() == MAX_MESSAGE_BYTES && !line.ends_with(b"\n") {
                let _ = input.skip_until(b'\n');
            }
            if !matches!(read, Ok(1..)) || sender.blocking_send(line).is_err() {
                return;
            }
        }
    });
    lines
}

/// An empty message ends the output, and the receiver then hears that all has been written.
pub(super) fn write_lines() -> (mpsc::Sender<Vec<u8>>, oneshot::Receiver<()>) {
    let ((sender, mut messages), (done, written)) =
        (mpsc::channel::<Vec<u8>>(4), oneshot::channel());
    std::thread::spawn(move || {
        while let Some(mut message) = messages.blocking_recv().filter(|it| !it.is_empty()) {
            // In valid JSON, a line break is only ever white space.
            message.retain(|byte| !matches!(byte, b'\n' | b'\r'));
            message.push(b'\n');
            let _ = std::io::stdout().write_all(&message);
        }
        let _ = done.send(());
    });
    (sender, written)
}
