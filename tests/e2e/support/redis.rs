//! A real Redis or Valkey server, for one test.

use std::process::Stdio;

use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::process::{Child, Command};

use super::{ReservedPort, with_timeout};

pub(crate) struct Redis {
    port: ReservedPort,
    folder: tempfile::TempDir,
    options: Vec<String>,
    process: Option<Child>,
}

impl Redis {
    pub(crate) async fn start() -> Self {
        Self::start_with("--port PORT").await
    }

    /// `PORT` in `options` stands for the server's port.
    pub(crate) async fn start_with(options: &str) -> Self {
        let port = ReservedPort::new();
        let options = options.replace("PORT", &port.address().port().to_string());
        let options = options.split_whitespace().map(str::to_owned).collect();
        let mut redis = Self { port, folder: tempfile::tempdir().unwrap(), options, process: None };
        // Sentinel has to have a file that it can rewrite.
        std::fs::write(redis.folder.path().join("server.conf"), "").unwrap();
        redis.resume().await;
        redis
    }

    pub(crate) fn port(&self) -> u16 {
        self.port.address().port()
    }

    /// The line for reachgate.yaml.
    pub(crate) fn setting(&self) -> String {
        format!("state: {{redis: 'redis://{}', key: '${{REACH_KEY}}'}}\n", self.port.address())
    }

    /// As `kill -9`. What it has acknowledged is in its append-only file.
    pub(crate) async fn crash(&mut self) {
        self.process.take().unwrap().kill().await.unwrap();
    }

    pub(crate) async fn resume(&mut self) {
        let spawn = |program| {
            Command::new(program)
                .arg("server.conf")
                .args([
                    "--bind",
                    "127.0.0.1",
                    "--save",
                    "",
                    "--appendonly",
                    "yes",
                    "--appendfsync",
                    "no",
                ])
                .args(&self.options)
                .current_dir(self.folder.path())
                .stdout(Stdio::piped())
                .kill_on_drop(true)
                .spawn()
        };
        let process = spawn("redis-server").or_else(|_| spawn("valkey-server"));
        let process = self.process.insert(process.expect("tests/setup installs redis-server"));
        let (mut lines, mut output) =
            (BufReader::new(process.stdout.take().unwrap()).lines(), String::new());
        while !output.contains("Ready to accept") && !output.contains("Sentinel ID is") {
            let line = with_timeout("Redis to start", lines.next_line()).await.unwrap();
            output += &line.unwrap_or_else(|| panic!("Redis did not start:\n{output}"));
        }
        tokio::spawn(async move { while let Ok(Some(_)) = lines.next_line().await {} });
    }

    /// Waits until the answer to a command has `text`.
    pub(crate) async fn wait_for(&self, command: &str, text: &str) {
        super::eventually(text, async || {
            let mut stream = tokio::net::TcpStream::connect(self.port.address()).await.ok()?;
            stream.write_all(format!("{command}\r\n").as_bytes()).await.ok()?;
            stream.shutdown().await.ok()?;
            let mut answer = String::new();
            tokio::io::AsyncReadExt::read_to_string(&mut stream, &mut answer).await.ok()?;
            answer.contains(text).then_some(())
        })
        .await;
    }

    /// Sends one command, as words on a line, and waits for it to succeed.
    pub(crate) async fn command(&self, command: &str) {
        let stream = tokio::net::TcpStream::connect(self.port.address()).await.unwrap();
        let (mut stream, mut answer) = (BufReader::new(stream), String::new());
        stream.write_all(format!("{command}\r\n").as_bytes()).await.unwrap();
        stream.read_line(&mut answer).await.unwrap();
        assert!(answer.starts_with(['+', ':']), "{command}: {answer}");
    }

    pub(crate) async fn signal(&self, name: &str) {
        super::gateway::signal(self.process.as_ref().unwrap().id().unwrap(), name).await;
    }

    /// Everything that it has written to disk.
    pub(crate) fn files(&self) -> String {
        super::gateway::read_recursively(self.folder.path())
    }
}
