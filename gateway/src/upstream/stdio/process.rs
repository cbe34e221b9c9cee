//! Runs one stdio server process, and handles its stdin, stdout and stderr.

use std::io;
use std::process::{ExitStatus, Stdio};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use reachgate_core::id::Name;
use tokio::io::{AsyncBufRead, AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::process::{Child, ChildStdin, Command};
use tokio::sync::mpsc;

use super::log::{SentSecrets, relay_log};
use super::router::{Inbox, Message, Router};
use crate::engine::CallContext;
use crate::sandbox::Sandbox;
use crate::settings::{Deployment, Program};
use crate::upstream::SendError;

/// The wait between closing a server's input and SIGTERM, and again between SIGTERM and SIGKILL.
const EXIT_GRACE_PERIOD: Duration = Duration::from_secs(2);

/// A running server. Dropping it stops the server.
pub(super) struct Process {
    input: mpsc::Sender<Vec<u8>>,
    router: Arc<Mutex<Router>>,
    sandbox: Sandbox,
    secrets: Arc<SentSecrets>,
}

impl Process {
    pub(super) fn start(
        agent: &Name,
        program: &Program,
        is_session: bool,
        live_processes: Option<Arc<()>>,
        deployment: &Arc<Deployment>,
    ) -> io::Result<Self> {
        let mut command = Command::new(&program.path);
        command.args(&program.arguments).current_dir(&program.folder).kill_on_drop(true);
        command.env_clear().envs(program.environment.iter().cloned());
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        // So that a launcher's children can be stopped with it, and Ctrl-C reaches only the gateway.
        #[cfg(unix)]
        command.process_group(0);
        let (mut child, sandbox) = if program.is_sandboxed {
            deployment.settings.protected_files.run_sandboxed(|| command.spawn())?
        } else {
            (command.spawn()?, Sandbox::default())
        };
        let (Some(stdin), Some(mut stdout), Some(stderr)) =
            (child.stdin.take(), child.stdout.take(), child.stderr.take())
        else {
            return Err(io::Error::other("its streams could not be opened"));
        };
        let (input, lines) = mpsc::channel(4);
        let router = Arc::new(Mutex::new(Router::new(is_session)));
        let secrets = Arc::<SentSecrets>::default();
        tokio::spawn(relay_log(
            stderr,
            agent.clone(),
            Arc::clone(deployment),
            Arc::clone(&secrets),
        ));
        let (agent, limit, shared) =
            (agent.clone(), deployment.limits().reply_size, Arc::clone(&router));
        tokio::spawn(async move {
            let _live_guard = live_processes;
            let mut group = ProcessGroup { leader: child.id(), child };
            let cause = tokio::select! {
                cause = write_input(stdin, lines) => cause,
                cause = read_output(&mut stdout, limit, &shared) => Some(cause),
            };
            shared.lock().end(cause.clone().unwrap_or_else(|| "its session was ended".to_owned()));
            // A server that writes while it stops must not find the pipe closed or full.
            tokio::spawn(async move { tokio::io::copy(&mut stdout, &mut tokio::io::sink()).await });
            let status = group.stop().await;
            if let Some(cause) = cause {
                let status = status.map_or("killed".to_owned(), |status| status.to_string());
                tracing::warn!(
                    "`{agent}`: {cause} ({status}); it will be started again when needed"
                );
            }
        });
        Ok(Self { input, router, sandbox, secrets })
    }

    /// Whether a reload has added a protected file that this process can reach.
    pub(super) fn can_reach_protected_file(&self, deployment: &Deployment) -> bool {
        self.sandbox.exposes(&deployment.settings.protected_files)
    }

    /// Must come before the call's message is sent.
    pub(super) fn prepare_for(&self, call: &CallContext) -> Result<(), SendError> {
        self.secrets.add(&call.redacted_values);
        let renewed = self.sandbox.renew(&call.deployment.settings.protected_files);
        renewed.map_err(|error| {
            SendError::unsent(format!("its sandbox could not be renewed: {error}"))
        })
    }

    /// Sends a message. If it is a request, returns the inbox where the replies will arrive.
    pub(super) async fn send(&self, message: &Message) -> Result<Option<Inbox>, SendError> {
        let permit =
            self.input.reserve().await.map_err(|_| SendError::unsent(self.exit_cause()))?;
        let (line, inbox) =
            Router::register(&self.router, message, &self.input).map_err(SendError::unsent)?;
        if let Some(line) = line {
            permit.send(line);
        }
        Ok(inbox)
    }

    pub(super) fn end_session(&self) {
        self.router.lock().end("its session was ended".to_owned());
    }

    pub(super) fn listen(&self) -> Inbox {
        self.router.lock().listen()
    }

    pub(super) fn is_alive(&self) -> bool {
        self.router.lock().exit_cause.is_none()
    }

    pub(super) fn is_busy(&self) -> bool {
        self.router.lock().is_busy()
    }

    pub(super) fn exit_cause(&self) -> String {
        self.router.lock().exit_cause.clone().unwrap_or_else(|| "its process ended".to_owned())
    }
}

/// Writes lines to the process. Returns the cause if that fails, or `None` once the process is no
/// longer needed.
async fn write_input(mut stdin: ChildStdin, mut lines: mpsc::Receiver<Vec<u8>>) -> Option<String> {
    while let Some(mut line) = lines.recv().await {
        // In valid JSON, a line break is only ever white space.
        line.iter_mut().filter(|byte| matches!(byte, b'\n' | b'\r')).for_each(|byte| *byte = b' ');
        line.push(b'\n');
        if stdin.write_all(&line).await.is_err() {
            return Some("its process stopped reading".to_owned());
        }
    }
    None
}

/// Routes the process's output until it ends, and returns the cause.
async fn read_output(
    stdout: impl AsyncRead + Unpin,
    limit: usize,
    router: &Mutex<Router>,
) -> String {
    let mut stdout = BufReader::new(stdout);
    while let Some(line) = next_line(&mut stdout, limit).await {
        if line.len() > limit {
            return format!("its process wrote a message larger than the limit of {limit} bytes");
        }
        let routed = router.lock().route(line);
        if let Some((inbox, delivery)) = routed {
            // The caller may have gone.
            let _ = inbox.send(delivery).await;
        }
    }
    "its process ended".to_owned()
}

/// Reads a line without its newline. A line longer than `limit` is cut at `limit + 1` bytes.
pub(super) async fn next_line(
    reader: &mut (impl AsyncBufRead + Unpin),
    limit: usize,
) -> Option<Vec<u8>> {
    let mut line = Vec::new();
    let length = reader.take(limit as u64 + 1).read_until(b'\n', &mut line).await.ok()?;
    line.pop_if(|byte| *byte == b'\n');
    (length > 0).then_some(line)
}

/// A process and whatever it has started.
struct ProcessGroup {
    child: Child,
    leader: Option<u32>,
}

impl ProcessGroup {
    /// Waits for a process whose input has been closed, then sends SIGTERM to its group. Whatever
    /// is left is killed on drop.
    async fn stop(&mut self) -> Option<ExitStatus> {
        let _ = tokio::time::timeout(EXIT_GRACE_PERIOD, self.child.wait()).await;
        #[cfg(unix)]
        if let Some(leader) = self.leader()
            && rustix::process::kill_process_group(leader, rustix::process::Signal::TERM).is_ok()
        {
            let all_gone = async {
                let _ = self.child.wait().await;
                while rustix::process::test_kill_process_group(leader).is_ok() {
                    tokio::time::sleep(Duration::from_millis(20)).await;
                }
            };
            let _ = tokio::time::timeout(EXIT_GRACE_PERIOD, all_gone).await;
        }
        self.child.try_wait().ok()?
    }

    #[cfg(unix)]
    fn leader(&self) -> Option<rustix::process::Pid> {
        rustix::process::Pid::from_raw(self.leader?.try_into().ok()?)
    }
}

impl Drop for ProcessGroup {
    fn drop(&mut self) {
        #[cfg(unix)]
        if let Some(leader) = self.leader() {
            // It has usually gone already.
            let _ = rustix::process::kill_process_group(leader, rustix::process::Signal::KILL);
        }
    }
}
