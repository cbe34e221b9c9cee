//! The `reachgate` binary, run as an operator would run it.

use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::sync::{Arc, Mutex};

use serde_json::Value;
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::{Child, Command};

use super::{Call, Redis, eventually, with_timeout};

/// A folder with a reachgate.yaml.
pub(crate) struct Project {
    folder: tempfile::TempDir,
    /// The start of a shell command that runs the binary.
    pub(crate) launcher: Option<String>,
    pub(crate) environment: Vec<(&'static str, String)>,
    redis: Option<Redis>,
}

pub(crate) struct Output {
    pub(crate) status: i32,
    /// Standard output, then standard error.
    pub(crate) text: String,
}

impl Output {
    async fn capture(command: &mut Command) -> Self {
        let output = with_timeout("the command", command.output()).await.unwrap();
        let text = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
        Self { status: output.status.code().unwrap(), text }
    }

    /// The JSON Lines of a command that succeeded.
    pub(crate) fn json(&self) -> Vec<Value> {
        assert_eq!(self.status, 0, "{}", self.text);
        self.text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    #[track_caller]
    pub(crate) fn expect(&self, status: i32, text: &str) {
        assert!(
            self.status == status && self.text.contains(text),
            "{}: {}",
            self.status,
            self.text
        );
    }
}

pub(super) fn read_recursively(path: &Path) -> String {
    match std::fs::read_dir(path) {
        Ok(entries) => entries.map(|entry| read_recursively(&entry.unwrap().path())).collect(),
        Err(_) => String::from_utf8_lossy(&std::fs::read(path).unwrap()).into_owned(),
    }
}

pub(crate) async fn signal(process: u32, name: &str) {
    let command = format!("kill -{name} {process}");
    assert!(Command::new("sh").args(["-c", &command]).status().await.unwrap().success());
}

impl Project {
    pub(crate) fn empty() -> Self {
        Self {
            folder: tempfile::tempdir().unwrap(),
            launcher: None,
            environment: Vec::new(),
            redis: None,
        }
    }

    /// `config` lacks `version`, and may lack `listen`.
    pub(crate) fn new(config: &str) -> Self {
        let project = Self::empty();
        project.configure(config);
        project
    }

    pub(crate) fn configure(&self, config: &str) {
        let listen = if config.lines().any(|line| line.starts_with("listen:")) {
            ""
        } else {
            "listen: 127.0.0.1:0\n"
        };
        let state = self.redis.as_ref().map(Redis::setting).unwrap_or_default();
        self.write("reachgate.yaml", &format!("version: 1\n{listen}{config}\n{state}"));
    }

    pub(crate) fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub(crate) fn write(&self, name: &str, text: &str) {
        std::fs::write(self.path(name), text).unwrap();
    }

    pub(crate) fn read(&self, name: &str) -> String {
        std::fs::read_to_string(self.path(name)).unwrap()
    }

    /// Every `${NAME_TOKEN}` of the examples is `name-token`.
    pub(crate) fn command(&self, arguments: &[&str]) -> Command {
        let binary = env!("CARGO_BIN_EXE_reachgate");
        let mut command = Command::new(if self.launcher.is_some() { "sh" } else { binary });
        if let Some(launcher) = &self.launcher {
            command.args(["-c", &format!("{launcher} \"$0\" \"$@\""), binary]);
        }
        command.args(arguments).current_dir(self.folder.path()).kill_on_drop(true);
        for name in [
            "customer",
            "ops",
            "guide",
            "inventory",
            "staff",
            "assistant",
            "oncall",
            "lead",
            "agent",
            "clerk",
        ] {
            command.env(format!("{}_TOKEN", name.to_uppercase()), format!("{name}-token"));
        }
        command.env("REACH_KEY", "the-key-of-all-replicas").env("ORDERS_KEY", "orders-key");
        command.env("BOOKS_KEY", "books-key");
        command.env("WAREHOUSE_KEY", "warehouse-key").env_remove("CLICOLOR_FORCE");
        command.envs(self.environment.clone());
        command
    }

    pub(crate) async fn run(&self, arguments: &[&str]) -> Output {
        Output::capture(&mut self.command(arguments)).await
    }

    pub(crate) async fn records(&self) -> Vec<Value> {
        self.run(&["audit", "log", "--json"]).await.json()
    }

    /// Everything under `folder`, and in the project's Redis, as one text.
    pub(crate) fn all_files(&self, folder: &str) -> String {
        read_recursively(&self.path(folder))
            + &self.redis.as_ref().map(Redis::files).unwrap_or_default()
    }

    /// With `REACHGATE_TEST_STORE=redis`, every test that names no store gets a Redis of its own.
    async fn choose_store(&mut self) {
        let config = self.read("reachgate.yaml");
        if std::env::var("REACHGATE_TEST_STORE").is_ok_and(|store| store == "redis")
            && !config.contains("\nstate:")
        {
            if self.redis.is_none() {
                self.redis = Some(Redis::start().await);
            }
            self.write(
                "reachgate.yaml",
                &format!("{config}\n{}", self.redis.as_ref().unwrap().setting()),
            );
        }
    }

    pub(crate) async fn serve(self) -> Gateway {
        self.serve_with(&[]).await
    }

    pub(crate) async fn serve_with(mut self, flags: &[&str]) -> Gateway {
        self.choose_store().await;
        let mut process =
            self.command(&["serve"]).args(flags).stderr(Stdio::piped()).spawn().unwrap();
        let mut lines = BufReader::new(process.stderr.take().unwrap()).lines();
        let stderr = Arc::new(Mutex::new(String::new()));
        let log = Arc::clone(&stderr);
        let reader = tokio::spawn(async move {
            while let Ok(Some(line)) = lines.next_line().await {
                *log.lock().unwrap() += &format!("{line}\n");
            }
        });
        let url = eventually("the gateway to listen", async || {
            let stderr = stderr.lock().unwrap();
            assert!(!reader.is_finished(), "the gateway did not start:\n{stderr}");
            Some(stderr.split_once("listening on ")?.1.split(['\n', '"']).next()?.to_owned())
        })
        .await;
        Gateway { project: self, process, url, stderr }
    }
}

pub(crate) struct Gateway {
    process: Child,
    pub(crate) project: Project,
    pub(crate) url: String,
    stderr: Arc<Mutex<String>>,
}

impl Gateway {
    pub(crate) async fn start(config: &str) -> Self {
        Project::new(config).serve().await
    }

    pub(crate) fn request(&self, method: &str, path: &str) -> Call {
        Call::new(method, format!("{}/{path}", self.url))
    }

    pub(crate) fn post(&self, path: &str) -> Call {
        self.request("POST", path)
    }

    /// What it has written to standard error.
    pub(crate) fn stderr(&self) -> String {
        self.stderr.lock().unwrap().clone()
    }

    pub(crate) async fn last_record(&self) -> Value {
        self.project.records().await.pop().unwrap()
    }

    pub(crate) fn process_id(&self) -> u32 {
        self.process.id().unwrap()
    }

    pub(crate) async fn signal(&self, name: &str) {
        signal(self.process_id(), name).await;
    }

    pub(crate) fn admin_url(&self) -> String {
        format!(
            "http://{}",
            self.stderr().split_once("admin API is on ").unwrap().1.lines().next().unwrap()
        )
    }

    /// Without a token.
    pub(crate) async fn get_monitoring(&self, path: &str) -> super::Reply {
        Call::new("GET", format!("{}/{path}", self.admin_url())).send().await
    }

    /// The value of one series, named as `/metrics` spells it after `reachgate_`.
    pub(crate) async fn metric(&self, series: &str) -> Option<f64> {
        let (page, start) =
            (self.get_monitoring("metrics").await.text, format!("reachgate_{series} "));
        page.lines().find_map(|line| line.strip_prefix(&start)?.parse().ok())
    }

    pub(crate) async fn rollouts(&self) -> Value {
        self.run_as_operator("oncall", &["rollout", "status", "--json"]).await.json().remove(0)
    }

    /// Runs a command as the operator whose token is `{operator}-token`.
    pub(crate) async fn run_as_operator(&self, operator: &str, arguments: &[&str]) -> Output {
        let mut command = self.project.command(arguments);
        command
            .args(["--admin", &self.admin_url()])
            .env("REACHGATE_TOKEN", format!("{operator}-token"));
        Output::capture(&mut command).await
    }

    pub(crate) async fn approve(&self, operator: &str, held: &super::Reply) -> Output {
        self.run_as_operator(
            operator,
            &["approvals", "approve", held.header("reach-approval").unwrap()],
        )
        .await
    }

    /// Edits the policy on disk, and waits until the gateway has taken it up.
    pub(crate) async fn reload(&self, old: &str, new: &str) {
        let (policy, reloads) =
            (self.project.read("reachgate.yaml"), self.stderr().matches("INFO reloaded").count());
        assert!(policy.contains(old), "{old}");
        self.project.write("reachgate.yaml", &policy.replace(old, new));
        self.wait_for_log("INFO reloaded", reloads + 1).await;
    }

    /// Waits until it has said `text` that many times.
    pub(crate) async fn wait_for_log(&self, text: &str, times: usize) {
        eventually(text, async || (self.stderr().matches(text).count() >= times).then_some(()))
            .await;
    }

    pub(crate) async fn exit_status(&mut self) -> Option<i32> {
        with_timeout("the gateway to exit", self.process.wait()).await.unwrap().code()
    }

    pub(crate) async fn connect(&self) -> tokio::net::TcpStream {
        tokio::net::TcpStream::connect(self.url.split_once("://").unwrap().1).await.unwrap()
    }

    pub(crate) async fn stop(mut self) -> Project {
        self.signal("TERM").await;
        assert_eq!(self.exit_status().await, Some(0));
        self.project
    }

    /// As `kill -9`.
    pub(crate) async fn crash(mut self) -> Project {
        self.process.kill().await.unwrap();
        self.project
    }
}
