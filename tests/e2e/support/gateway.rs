//! The `reachgate` binary, run as an operator would run it.

use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::sync::{Arc, Mutex};

use serde_json::Value;
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::{Child, Command};

use super::{Call, eventually, patiently};

/// A folder with a reachgate.yaml.
pub(crate) struct Project {
    folder: tempfile::TempDir,
    /// How far a file can grow before the disk seems full, in blocks of 512 bytes.
    pub(crate) disk_blocks: Option<u32>,
}

pub(crate) struct Output {
    pub(crate) status: i32,
    /// Standard output, then standard error.
    pub(crate) text: String,
}

impl Project {
    pub(crate) fn empty() -> Self {
        Self { folder: tempfile::tempdir().unwrap(), disk_blocks: None }
    }

    /// `config` lacks `version`, and may lack `listen`.
    pub(crate) fn new(config: &str) -> Self {
        let project = Self::empty();
        project.configure(config);
        project
    }

    pub(crate) fn configure(&self, config: &str) {
        let listen = if config.contains("listen:") { "" } else { "listen: 127.0.0.1:0\n" };
        self.write("reachgate.yaml", &format!("version: 1\n{listen}{config}"));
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
    fn command(&self, arguments: &[&str]) -> Command {
        let binary = env!("CARGO_BIN_EXE_reachgate");
        let mut command = Command::new(if self.disk_blocks.is_some() { "sh" } else { binary });
        if let Some(blocks) = self.disk_blocks {
            command.args([
                "-c",
                &format!("trap '' XFSZ; ulimit -f {blocks}; exec \"$0\" \"$@\""),
                binary,
            ]);
        }
        command.args(arguments).current_dir(self.folder.path()).kill_on_drop(true);
        for name in ["customer", "ops", "guide", "inventory", "staff", "assistant"] {
            command.env(format!("{}_TOKEN", name.to_uppercase()), format!("{name}-token"));
        }
        command.env("WAREHOUSE_KEY", "warehouse-key").env_remove("CLICOLOR_FORCE");
        command
    }

    pub(crate) async fn run(&self, arguments: &[&str]) -> Output {
        let output = patiently("the command", self.command(arguments).output()).await.unwrap();
        let text = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
        Output { status: output.status.code().unwrap(), text }
    }

    pub(crate) async fn records(&self) -> Vec<Value> {
        let log = self.run(&["audit", "log", "--json"]).await;
        assert_eq!(log.status, 0, "{}", log.text);
        log.text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    /// Everything under `folder`, as one text.
    pub(crate) fn all_files(&self, folder: &str) -> String {
        fn gather(path: &Path) -> String {
            match std::fs::read_dir(path) {
                Ok(entries) => entries.map(|entry| gather(&entry.unwrap().path())).collect(),
                Err(_) => String::from_utf8_lossy(&std::fs::read(path).unwrap()).into_owned(),
            }
        }
        gather(&self.path(folder))
    }

    pub(crate) async fn serve(self) -> Gateway {
        let mut process = self.command(&["serve"]).stderr(Stdio::piped()).spawn().unwrap();
        let mut lines = BufReader::new(process.stderr.take().unwrap()).lines();
        let said = Arc::new(Mutex::new(String::new()));
        let log = Arc::clone(&said);
        let reader = tokio::spawn(async move {
            while let Ok(Some(line)) = lines.next_line().await {
                *log.lock().unwrap() += &format!("{line}\n");
            }
        });
        let url = eventually("the gateway to listen", async || {
            let said = said.lock().unwrap();
            assert!(!reader.is_finished(), "the gateway did not start:\n{said}");
            Some(said.split_once("listening on ")?.1.lines().next()?.to_owned())
        })
        .await;
        Gateway { project: self, process, url, said }
    }
}

pub(crate) struct Gateway {
    process: Child,
    pub(crate) project: Project,
    pub(crate) url: String,
    said: Arc<Mutex<String>>,
}

impl Gateway {
    pub(crate) async fn start(config: &str) -> Self {
        Project::new(config).serve().await
    }

    pub(crate) fn request(&self, verb: &str, path: &str) -> Call {
        Call::new(verb, format!("{}/{path}", self.url))
    }

    pub(crate) fn post(&self, path: &str) -> Call {
        self.request("POST", path)
    }

    /// What it has written to standard error.
    pub(crate) fn said(&self) -> String {
        self.said.lock().unwrap().clone()
    }

    pub(crate) async fn last_record(&self) -> Value {
        self.project.records().await.pop().unwrap()
    }

    pub(crate) fn process_id(&self) -> u32 {
        self.process.id().unwrap()
    }

    pub(crate) async fn signal(&self, name: &str) {
        let command = format!("kill -{name} {}", self.process_id());
        assert!(Command::new("sh").args(["-c", &command]).status().await.unwrap().success());
    }

    /// Waits until it has said `text` that many times.
    pub(crate) async fn says(&self, text: &str, times: usize) {
        eventually(text, async || (self.said().matches(text).count() >= times).then_some(())).await;
    }

    pub(crate) async fn exit_status(&mut self) -> Option<i32> {
        patiently("the gateway to exit", self.process.wait()).await.unwrap().code()
    }

    pub(crate) async fn connect(&self) -> tokio::net::TcpStream {
        tokio::net::TcpStream::connect(self.url.split_once("://").unwrap().1).await.unwrap()
    }

    /// As `kill -9`.
    pub(crate) async fn crash(mut self) -> Project {
        self.process.kill().await.unwrap();
        self.project
    }
}
