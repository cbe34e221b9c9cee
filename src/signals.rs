//! Signal handling: SIGTERM and Ctrl-C stop the gateway or a campaign, and SIGHUP reloads the
//! gateway.

#[cfg(not(unix))]
pub(crate) use elsewhere::{Hangups, stop};
#[cfg(unix)]
pub(crate) use unix::{Hangups, stop};

#[cfg(unix)]
mod unix {
    use std::io;

    use tokio::signal::unix::{Signal, SignalKind, signal};

    /// Returns a future that completes at the next SIGTERM or SIGINT.
    pub(crate) fn stop() -> io::Result<impl Future<Output = ()>> {
        let (mut terminate, mut interrupt) =
            (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
        Ok(async move {
            tokio::select! {
                _ = terminate.recv() => {}
                _ = interrupt.recv() => {}
            }
        })
    }

    /// The SIGHUP signals that the process receives.
    pub(crate) struct Hangups(Signal);

    impl Hangups {
        pub(crate) fn new() -> io::Result<Self> {
            // Handle SIGXFSZ, so that a write past the file size limit fails instead of killing the
            // process.
            drop(signal(SignalKind::from_raw(rustix::process::Signal::XFSZ.as_raw()))?);
            signal(SignalKind::hangup()).map(Self)
        }

        pub(crate) async fn next(&mut self) {
            self.0.recv().await;
        }
    }
}

#[cfg(not(unix))]
mod elsewhere {
    use std::io;

    pub(crate) fn stop() -> io::Result<impl Future<Output = ()>> {
        Ok(async { drop(tokio::signal::ctrl_c().await) })
    }

    /// This platform has no SIGHUP, so `next` never completes.
    pub(crate) struct Hangups;

    impl Hangups {
        pub(crate) fn new() -> io::Result<Self> {
            Ok(Self)
        }

        pub(crate) async fn next(&mut self) {
            std::future::pending().await
        }
    }
}
