//! Operators can still act when the disk is full.

use std::process::Stdio;

use serde_json::json;
use tokio::io::AsyncReadExt;
use tokio::process::{Child, Command};

use crate::support::{Bank, Upstream, eventually};

/// Mounts a file system of 2 MiB in a process of its own. Returns that and a path that leads there, or
/// `None` if this machine allows no such mount.
async fn small_disk(folder: &std::path::Path) -> Option<(Child, String)> {
    let script = "mount -t tmpfs -o size=2m tmpfs \"$0\" && echo && exec sleep 600";
    let mut command = Command::new("unshare");
    command.args(["-rm", "sh", "-c", script]).arg(folder).stdout(Stdio::piped()).kill_on_drop(true);
    let mut process = command.spawn().ok()?;
    process.stdout.as_mut()?.read_u8().await.ok()?;
    let path = format!("/proc/{}/root{}", process.id()?, folder.display());
    Some((process, path))
}

#[tokio::test]
async fn on_a_full_disk_an_operator_can_block_restart_and_set_keep_size() {
    let folder = tempfile::tempdir().unwrap();
    let Some((_mount, disk)) = small_disk(folder.path()).await else {
        return eprintln!("skipped, since `unshare -rm` does not work here");
    };
    let bank =
        Bank::with_upstream(Upstream::always_ok().await, &format!("data_dir: {disk}/data")).await;
    let look = async |bank: &Bank| {
        let note: Vec<_> = (0..20).map(|_| "x".repeat(900)).collect();
        bank.call("look", json!({"note": note})).send().await.code().to_owned()
    };
    eventually("the disk to fill", async || (look(&bank).await == "UNAVAILABLE").then_some(()))
        .await;
    bank.gateway.wait_for_log("The disk of the audit log has", 1).await;
    std::fs::write(format!("{disk}/rest"), vec![1; 1 << 20]).unwrap_err();

    bank.gateway.run_as_operator("oncall", &["block", "--agent", "bob"]).await.expect(0, "");
    let _ = std::fs::write(format!("{disk}/more"), vec![1; 64 << 10]);
    let bank = bank.restart().await;
    bank.gateway.reload("admin:", "audit: {keep_size: 256KiB}\nadmin:").await;
    eventually("room", async || (look(&bank).await == "ok").then_some(())).await;
    let blocked = bank.gateway.post("bank").by("bob").rpc("look", json!({})).send().await;
    assert!(blocked.message().contains("blocked"), "{}", blocked.text);
    bank.gateway.project.run(&["audit", "verify"]).await.expect(0, "");
}
