//! Keeps a client from using servers that run with another client's values, such as its keys.
//!
//! The servers get their variables from the `connect` that runs the gateway. That one keeps digests of
//! them in a file, which it holds locked for as long as it runs.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Write};
use std::path::PathBuf;

use reachgate_analysis::init::is_machine_setting;
use reachgate_core::document::{Document, Variables};
use reachgate_core::keys::sha256;
use reachgate_core::private_file::private_file_options;
use reachgate_core::text::hex;
use reachgate_core::yaml::Diagnostic;

const FILE: &str = "connect.json";

pub(super) struct SharedVariables {
    path: PathBuf,
    variables: Variables,
    /// The digests of the variables that the file's agents use.
    digests: BTreeMap<String, String>,
}

impl SharedVariables {
    pub(super) fn new(document: &Document) -> Result<Self, Diagnostic> {
        // A client that lacks a variable can still join a gateway that has it.
        let used = document
            .root
            .get("agents")
            .and_then(|agents| document.variables.expand(&mut agents.clone()).ok());
        let own = used.into_iter().flatten().filter(|(name, _)| !is_machine_setting(name));
        let digests = own.map(|(name, value)| (name, hex(&sha256(value)))).collect();
        Ok(Self {
            path: document.data_dir()?.join(FILE),
            variables: document.variables.clone(),
            digests,
        })
    }

    /// The digests count until the returned file is closed.
    pub(super) fn publish(&self) -> io::Result<File> {
        let mut file =
            private_file_options().create(true).write(true).truncate(true).open(&self.path)?;
        file.write_all(&serde_json::to_vec(&self.digests)?)?;
        file.lock()?;
        Ok(file)
    }

    pub(super) fn check(&self) -> Result<(), String> {
        let file = File::open(&self.path).ok().filter(|file| file.try_lock_shared().is_err());
        let running: BTreeMap<String, String> = file
            .and_then(|it| serde_json::from_reader(io::BufReader::new(it)).ok())
            .unwrap_or_default();
        let passed = |name: &str| std::env::var_os(name).and(self.variables.get(name));
        let differs = |(name, digest): &(&String, &String)| {
            passed(name).is_some_and(|value| hex(&sha256(value)) != **digest)
        };
        match running.iter().find(differs) {
            Some((name, _)) => Err(format!(
                "another client runs this gateway with a different value of {name}. Close that client, or give this one its own configuration and `listen`"
            )),
            None => Ok(()),
        }
    }
}
