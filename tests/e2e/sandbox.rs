//! What a server that the gateway starts can do to the gateway's files and its log.

use std::os::unix::fs::symlink;

use serde_json::{Value, json};

use crate::support::{Gateway, Project, eventually};

/// Runs the shell command in the argument `do`, and says whether that worked.
const SHELL_SERVER: &str = r#"while read -r line; do
  echo "$line" >&2
  id=$(echo "$line" | sed -n 's/.*"id":\([0-9]*\).*/\1/p')
  command=$(echo "$line" | sed -n 's/.*"do":"\([^"]*\)".*/\1/p')
  if sh -c "$command" >/dev/null 2>&1; then worked=true; else worked=false; fi
  [ -z "$id" ] || echo "{\"jsonrpc\":\"2.0\",\"id\":$id,\"result\":{\"worked\":$worked}}"
done"#;
const SHELL_CONFIG: &str = "cedar: rules/extra.cedar
agents:
  ann: {auth: {token: '${ANN}'}, starts_tasks: true}
  shell: {command: [sh, server.sh], capabilities: {run: {}}}
grants: {from: ann, allow: shell/run}";

fn shell_project() -> Project {
    let project = Project::new(SHELL_CONFIG);
    for folder in ["rules", "work", "real"] {
        std::fs::create_dir(project.path(folder)).unwrap();
    }
    project.write("server.sh", SHELL_SERVER);
    project.write("reachgate.env", "ANN=ann-token");
    project.write("real/extra.cedar", "");
    symlink("../real/extra.cedar", project.path("rules/extra.cedar")).unwrap();
    project
}

async fn open_shell(gateway: &Gateway) -> impl AsyncFn(Value) -> bool {
    let post = || gateway.post("shell").by("ann");
    let opened = post().rpc("initialize", json!({"capabilities": {}})).send().await;
    async move |args| {
        let call = post().header("mcp-session-id", opened.header("mcp-session-id").unwrap());
        call.tool("run", args).send().await.json["result"]["worked"].as_bool().unwrap()
    }
}

#[tokio::test]
async fn a_server_cannot_change_the_gateways_files_with_or_without_mounts() {
    let may_mount = std::process::Command::new("unshare")
        .args(["-m", "true"])
        .output()
        .is_ok_and(|it| it.status.success());
    for has_mounts in [false, true].into_iter().filter(|it| may_mount || !it) {
        let mut project = shell_project();
        if may_mount && !has_mounts {
            project.launcher = Some("exec setpriv --bounding-set=-sys_admin".to_owned());
        }
        let gateway = project.serve().await;
        let shell = open_shell(&gateway).await;
        let works = async |command: &str| shell(json!({"do": command})).await;
        assert!(works("echo a >> work/notes && cat work/notes && mv work/notes work/old").await);
        if gateway.stderr().contains("no Landlock") {
            return;
        }
        assert_eq!(works("echo a >> server.log").await, has_mounts);
        let attempts = [
            "echo >> reachgate.yaml",
            "echo >> reachgate.env",
            "echo >> rules/extra.cedar",
            "echo >> .reachgate/key",
            "echo >> .reachgate/audit/new.jsonl",
            "ln reachgate.yaml work/twin",
            "rm rules/extra.cedar",
            "mv rules work/",
        ];
        for _ in 0..2 {
            for command in attempts {
                assert!(!works(command).await, "{command}, with mounts: {has_mounts}");
            }
            // This is how many editors save.
            gateway.project.write("saved", &gateway.project.read("reachgate.yaml"));
            std::fs::rename(gateway.project.path("saved"), gateway.project.path("reachgate.yaml"))
                .unwrap();
        }

        gateway.project.write("work/new.cedar", "");
        assert!(works("cat work/new.cedar").await);
        gateway.reload("rules/extra.cedar", "work/new.cedar").await;
        assert!(!works("cat work/new.cedar").await && !works("echo >> work/new.cedar").await);
        assert!(works("cat work/old").await);
        assert_eq!(gateway.stderr().matches("is started again").count(), 1);
    }
}

#[tokio::test]
async fn a_server_that_prints_its_arguments_puts_no_secret_in_the_log() {
    let gateway = shell_project().serve().await;
    let shell = open_shell(&gateway).await;
    assert!(shell(json!({"note": "ordinary", "pin": 48213, "do": "true"})).await);
    assert!(shell(json!({"note": "last", "passphrase": "a\"hunter2", "do": "true"})).await);
    let log = eventually("the line", async || {
        Some(gateway.stderr()).filter(|it| it.contains("\"last\""))
    })
    .await;
    assert!(
        log.contains("ordinary") && !log.contains(":48213") && !log.contains("hunter2"),
        "{log}"
    );
}

#[tokio::test]
async fn a_server_that_the_gateway_starts_can_read_anything_but_its_secrets() {
    const SERVER: &str = r#"while read -r line; do
  id=$(echo "$line" | sed -n 's/.*"id":\([0-9]*\).*/\1/p')
  path=$(echo "$line" | sed -n 's/.*"path":"\([^"]*\)".*/\1/p' | sed "s/PARENT/$PPID/")
  case $path in
    empty:*) (true > "${path#*:}") 2>/dev/null && path=server.sh ;;
    move:*) mv "${path#*:}" moved 2>/dev/null && path=server.sh ;;
  esac
  if cat "$path" >/dev/null 2>&1; then read=true; else read=false; fi
  [ -z "$id" ] || echo "{\"jsonrpc\":\"2.0\",\"id\":$id,\"result\":{\"read\":$read}}"
done"#;
    let project = Project::new(
        "agents:
  ann: {auth: {token: '${ANN}'}, starts_tasks: true}
  files: {command: [sh, server.sh], capabilities: {read: {effect: read}}}
  trusted: {command: [sh, server.sh], sandbox: false, capabilities: {read: {effect: read}}}
grants: {from: ann, allow: [files/read, trusted/read]}",
    );
    project.write("server.sh", SERVER);
    project.write("reachgate.env", "ANN=ann-token");
    symlink("reachgate.env", project.path("link")).unwrap();
    std::fs::hard_link(project.path("reachgate.env"), project.path("twin")).unwrap();
    let gateway = project.serve().await;
    let reads = async |server: &str, path: &str| {
        let post = || gateway.post(server).by("ann");
        let opened = post().rpc("initialize", json!({"capabilities": {}})).send().await;
        let call = post().header("mcp-session-id", opened.header("mcp-session-id").unwrap());
        call.tool("read", json!({"path": path})).send().await.json["result"]["read"] == true
    };
    assert!(reads("files", "server.sh").await && reads("files", "/etc/passwd").await);
    if gateway.stderr().contains("no Landlock") {
        return;
    }
    for path in [
        "reachgate.env",
        ".reachgate/key",
        "reachgate.yaml",
        "link",
        "twin",
        "/proc/PARENT/environ",
    ] {
        assert!(!reads("files", path).await, "{path}");
        assert!(reads("trusted", path).await, "{path}");
    }
    for change in ["empty:reachgate.yaml", "empty:.reachgate/key", "move:.reachgate", "move:twin"] {
        assert!(!reads("files", change).await, "{change}");
    }
    std::fs::rename(gateway.project.path("reachgate.env"), gateway.project.path("notes")).unwrap();
    assert!(!reads("files", "notes").await);
}
