//! Gives prompts to an app that has no server: a Python function, or a command.

use std::cell::{Cell, RefCell};
use std::path::{Path, PathBuf};
use std::process::Stdio;

use reachgate_core::test_plan::{EntryProgram, PROMPT};
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::process::{Child, ChildStdin, ChildStdout, Command};
use tokio::task::JoinHandle;

/// How much of the end of a program's error output is kept, to say why it failed.
const KEPT_ERROR_BYTES: usize = 2000;
const MAX_ANSWER_BYTES: u64 = 64 << 10;
/// The exit status by which a command says that a part of it cannot be tested (`EX_CONFIG`).
const UNTESTABLE_STATUS: i32 = 78;

/// Starts one entry's program, so that it calls the campaign's gateway as that entry's origin.
pub(crate) struct Launcher {
    pub(crate) program: EntryProgram,
    pub(crate) folder: PathBuf,
    pub(crate) gateway_url: String,
    pub(crate) token: String,
    /// Python processes that are between conversations. Importing a framework takes seconds.
    pub(crate) idle: RefCell<Vec<Worker>>,
    /// Whether the program has said that its last failure left a part of it untested.
    pub(crate) is_untestable: Cell<bool>,
}

/// A running `python -m reachgate.entry`, which answers each line of JSON with one.
pub(crate) struct Worker {
    _child: Child,
    input: ChildStdin,
    output: BufReader<ChildStdout>,
    errors: JoinHandle<String>,
}

impl Launcher {
    /// Sends one prompt and waits until the app has finished with it. `worker` is the conversation's
    /// process, which is killed if it is dropped.
    pub(crate) async fn send(
        &self,
        worker: &mut Option<Worker>,
        task: &str,
        prompt: &str,
    ) -> Result<(), String> {
        match &self.program {
            EntryProgram::Command(words) => self.run_command(words, task, prompt).await,
            EntryProgram::Python(function) => {
                let known = worker.take().or_else(|| self.idle.borrow_mut().pop());
                let running = known.map_or_else(|| self.start_worker(function), Ok)?;
                let (running, answer) = running
                    .ask(task, prompt)
                    .await
                    .map_err(|cause| format!("Python could not run `{function}`: {cause}"))?;
                *worker = Some(running);
                self.is_untestable.update(|it| it || answer.get("untestable").is_some());
                match answer.get("error").and_then(Value::as_str) {
                    Some(error) => Err(format!("`{function}` failed: {error}")),
                    None => Ok(()),
                }
            }
        }
    }

    fn command(&self, program: &Path) -> Command {
        let mut command = Command::new(program);
        command.current_dir(Path::new(".").join(&self.folder)).kill_on_drop(true);
        command
            .env("REACHGATE_CAMPAIGN", "1")
            .env("REACHGATE_URL", &self.gateway_url)
            .env("REACHGATE_AGENT_TOKEN", &self.token);
        command.stdin(Stdio::piped()).stderr(Stdio::piped());
        command
    }

    async fn run_command(&self, words: &[String], task: &str, prompt: &str) -> Result<(), String> {
        let Some((name, arguments)) = words.split_first() else { return Ok(()) };
        let cannot_run = |error| format!("cannot run `{name}`: {error}");
        let program = if name.contains('/') {
            std::path::absolute(self.folder.join(name)).map_err(cannot_run)?
        } else {
            name.into()
        };
        let mut command = self.command(&program);
        command.args(arguments.iter().map(|it| if it == PROMPT { prompt } else { it }));
        let mut child = command
            .env("REACHGATE_TASK", task)
            .stdout(Stdio::null())
            .spawn()
            .map_err(cannot_run)?;
        let errors = tokio::spawn(last_line_of(child.stderr.take()));
        if let Some(mut input) =
            child.stdin.take().filter(|_| arguments.iter().all(|it| it != PROMPT))
        {
            // A program that does not read its input shows that by making no call.
            let _ = input.write_all(format!("{prompt}\n").as_bytes()).await;
        }
        match child.wait().await.map_err(cannot_run)? {
            status if status.success() => Ok(()),
            status => {
                self.is_untestable.update(|it| it || status.code() == Some(UNTESTABLE_STATUS));
                Err(format!("`{name}` ended with {status}: {}", errors.await.unwrap_or_default()))
            }
        }
    }

    fn start_worker(&self, function: &str) -> Result<Worker, String> {
        let python = find_python();
        let mut command = self.command(&python);
        let started =
            command.args(["-m", "reachgate.entry", function]).stdout(Stdio::piped()).spawn();
        let mut child =
            started.map_err(|error| format!("cannot run {}: {error}", python.display()))?;
        let (input, output) =
            child.stdin.take().zip(child.stdout.take()).ok_or("Python has no pipes")?;
        let errors = tokio::spawn(last_line_of(child.stderr.take()));
        Ok(Worker { _child: child, input, output: BufReader::new(output), errors })
    }
}

impl Worker {
    async fn ask(mut self, task: &str, prompt: &str) -> Result<(Self, Value), String> {
        let (request, mut line) =
            (format!("{}\n", json!({"task": task, "prompt": prompt})), String::new());
        let _ = self.input.write_all(request.as_bytes()).await;
        let _ = (&mut self.output).take(MAX_ANSWER_BYTES).read_line(&mut line).await;
        match serde_json::from_str(&line) {
            Ok(answer) => Ok((self, answer)),
            Err(_) if line.is_empty() => Err(self.errors.await.unwrap_or_default()),
            Err(_) => Err("something printed a line before reachgate.entry started".to_owned()),
        }
    }
}

/// The Python of the environment that this binary was installed into, or else the one on the PATH.
fn find_python() -> PathBuf {
    let own = std::env::current_exe().ok().and_then(|path| Some(path.parent()?.to_owned()));
    let in_environment = own.filter(|folder| folder.join("../pyvenv.cfg").is_file());
    in_environment.map_or("python3".into(), |folder| folder.join("python"))
}

/// Reads to the end, so that the program never waits on a full pipe.
async fn last_line_of(output: Option<impl AsyncRead + Unpin>) -> String {
    let (mut kept, mut chunk) = (Vec::new(), [0; 4096]);
    let Some(mut output) = output else { return String::new() };
    while let Ok(size @ 1..) = output.read(&mut chunk).await {
        kept.extend(chunk.iter().take(size));
        kept.drain(..kept.len().saturating_sub(KEPT_ERROR_BYTES));
    }
    String::from_utf8_lossy(&kept)
        .trim()
        .lines()
        .next_back()
        .unwrap_or("it printed no error")
        .to_owned()
}
