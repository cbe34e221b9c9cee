//! The log on disk: verifying it, keeping it, and getting records out of it.

use std::path::Path;
use std::process::Stdio;

use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, BufReader};

use crate::support::{Bank, Project, Upstream, eventually, with_timeout};

async fn busy_bank(more: &str, calls: usize) -> Bank {
    let bank = Bank::with_upstream(Upstream::always_ok().await, more).await;
    for number in 0..calls {
        bank.call("pay", json!({"cents": number})).send().await;
    }
    bank
}

fn files(project: &Project) -> Vec<String> {
    let entries = std::fs::read_dir(project.path(".reachgate/audit")).unwrap();
    let mut files: Vec<_> = entries
        .map(|entry| format!(".reachgate/audit/{}", entry.unwrap().file_name().display()))
        .collect();
    files.sort();
    files
}

async fn head(project: &Project) -> String {
    let verified = project.run(&["audit", "verify"]).await;
    verified.expect(0, "Verified");
    verified.text.split_once("head: ").unwrap().1.trim().to_owned()
}

#[tokio::test]
async fn verify_finds_any_changed_removed_or_moved_record_and_with_a_head_a_cut_tail() {
    let project = busy_bank("audit: {rotate_size: 2kB}", 10).await.gateway.crash().await;
    let (files, head) = (files(&project), head(&project).await);
    assert!(files.len() > 3);
    type Tamper = fn(&mut Vec<String>);
    let tampers: [(Tamper, &str); 6] = [
        (|lines| lines[1] = lines[1].replacen("20", "19", 1), ":2 has been changed"),
        (|lines| lines[1] = lines[1].replace("\"}", "\" }"), ":2 has been changed"),
        (|lines| drop(lines.remove(0)), "records"),
        (|lines| drop(lines.pop()), "removed"),
        (|lines| lines.swap(1, 2), ":2 is record"),
        (|lines| lines.insert(1, lines[1].clone()), ":3 is record"),
    ];
    for file in &files[..2] {
        let whole = project.read(file);
        for (tamper, fault) in tampers {
            let mut lines: Vec<String> = whole.lines().map(str::to_owned).collect();
            tamper(&mut lines);
            project.write(file, &(lines.join("\n") + "\n"));
            project.run(&["audit", "verify"]).await.expect(1, fault);
        }
        std::fs::remove_file(project.path(file)).unwrap();
        project.run(&["audit", "verify"]).await.expect(1, "records");
        project.write(file, &whole);
    }

    let with_head = async |head: &str| project.run(&["audit", "verify", "--head", head]).await;
    with_head(&head).await.expect(0, "Verified");
    with_head("12").await.expect(2, "64 hex digits");
    std::fs::remove_file(project.path(files.last().unwrap())).unwrap();
    with_head(&head).await.expect(1, "the latest records have been removed");
    // A gateway that goes on from the cut makes the log long enough again.
    let gateway = project.serve().await;
    for _ in 0..10 {
        gateway.post("bank").send().await;
    }
    gateway
        .project
        .run(&["audit", "verify", "--head", &head])
        .await
        .expect(1, "cut and written anew");
}

#[tokio::test]
async fn a_torn_last_line_is_no_fault_and_hides_nothing() {
    let bank = busy_bank("", 1).await;
    let (project, before) = (&bank.gateway.project, head(&bank.gateway.project).await);
    project.write(
        &files(project)[0],
        &(project.read(&files(project)[0]) + r#"{"v":1,"seq":4,"type":"ca"#),
    );
    let bank = bank.restart().await;
    bank.call("pay", json!({})).send().await;
    let verified = bank.gateway.project.run(&["audit", "verify", "--head", &before]).await;
    verified.expect(0, "00000001.jsonl:4 was left unfinished");
    assert_eq!(bank.gateway.project.records().await.len(), 2);
}

#[tokio::test]
async fn retention_leaves_a_log_that_verifies_and_is_no_cover_for_removing_more() {
    for setting in ["rotate_size: 2kB, keep_size: 12kB", "rotate_size: 2kB, keep_for: 1ms"] {
        let bank = busy_bank("audit: {rotate_size: 2kB}", 3).await;
        let early = head(&bank.gateway.project).await;
        for _ in 0..40 {
            bank.call("pay", json!({})).send().await;
        }
        bank.gateway.reload("rotate_size: 2kB", setting).await;
        let size = || {
            files(&bank.gateway.project)
                .iter()
                .flat_map(|f| bank.gateway.project.path(f).metadata())
                .map(|f| f.len())
                .sum::<u64>()
        };
        eventually("old files to go", async || (size() <= 12_000).then_some(())).await;
        let project = bank.gateway.crash().await;
        project.run(&["audit", "verify"]).await.expect(0, "that retention dropped");
        project
            .run(&["audit", "verify", "--head", &early])
            .await
            .expect(3, "retention has dropped the head");

        let oldest = files(&project).remove(0);
        let whole = project.read(&oldest);
        project.write(&oldest, &whole.replacen("20", "19", 1));
        project.run(&["audit", "verify"]).await.expect(1, ":1 has been changed");
        project.write(&oldest, whole.split_once('\n').unwrap().1);
        project.run(&["audit", "verify"]).await.expect(1, "retention did not drop them");
    }
}

#[tokio::test]
async fn the_log_is_filtered_and_exported_with_cells_that_stay_text() {
    let bank = busy_bank("", 2).await;
    let hostile = bank.call("=cmd|' /C calc'!A0", json!({"a": "x\",\r\n=1"})).by("bob");
    hostile.header("reach-task", "@SUM(1)").header("reach-reason", "-2+3, \"quoted\"").send().await;
    let project = &bank.gateway.project;
    let last = project.records().await[2]["time"].as_str().unwrap().to_owned();
    let cases: [(&[&str], usize); 11] = [
        (&["--task", "@SUM(1)"], 1),
        (&["--agent", "ann"], 2),
        (&["--agent", "bank"], 3),
        (&["--subject", "alice"], 0),
        (&["--capability", "bank/*"], 2),
        (&["--decision", "deny,hold"], 1),
        (&["--outcome", "succeeded", "--agent", "bob"], 0),
        (&["--outcome", "not_dispatched"], 1),
        (&["--since", "1h"], 3),
        (&["--since", &last], 1),
        (&["--until", &last], 2),
    ];
    for (filter, count) in cases {
        assert_eq!(
            project.run(&[&["audit", "log", "--json"], filter].concat()).await.json().len(),
            count,
            "{filter:?}"
        );
    }
    project.run(&["audit", "log", "--decision", "denied"]).await.expect(2, "possible values");

    bank.call("pay", json!({})).header("reach-task", "00123").send().await;
    project.run(&["audit", "log", "--csv"]).await.expect(0, ",\"'00123\",");
    let table = project.run(&["audit", "log", "--csv", "--agent", "bob"]).await.text;
    let rows: Vec<std::collections::HashMap<String, String>> =
        csv::Reader::from_reader(table.as_bytes()).deserialize().map(Result::unwrap).collect();
    let cells = ["task", "method", "reason"].map(|column| rows[0][column].as_str());
    assert_eq!((rows.len(), cells), (1, ["'@SUM(1)", "'=cmd|' /C calc'!A0", "'-2+3, \"quoted\""]));
    assert_eq!(
        serde_json::from_str::<Value>(&rows[0]["args"]).unwrap(),
        json!({"a": "x\",\r\n=1"})
    );
}

#[tokio::test]
async fn following_shows_each_call_as_it_ends_across_files_and_restarts() {
    let mut bank = Bank::open("audit: {rotate_size: 1kB}").await;
    let mut command = bank.gateway.project.command(&[
        "audit",
        "log",
        "--follow",
        "--json",
        "--capability",
        "bank/pay",
    ]);
    let mut follower = command.stdout(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(follower.stdout.take().unwrap()).lines();
    let mut next = async || {
        let record: Value = serde_json::from_str(
            &with_timeout("a line", lines.next_line()).await.unwrap().unwrap(),
        )
        .unwrap();
        json!([record["args"]["n"], record["outcome"]])
    };
    let open = bank.call("pay", json!({"n": "open"})).start();
    let _held = bank.upstream.next().await;
    for n in 0..4 {
        bank.expect_allowed(bank.call("look", json!({}))).await;
        bank.expect_allowed(bank.call("pay", json!({"n": n}))).await;
        assert_eq!(next().await, json!([n, "succeeded"]));
    }
    bank = bank.restart().await;
    open.abort();
    assert_eq!(next().await, json!(["open", "unknown"]));
    bank.expect_allowed(bank.call("pay", json!({"n": 9}))).await;
    assert_eq!(next().await, json!([9, "succeeded"]));
}

#[tokio::test]
async fn a_log_of_the_first_release_opens_verifies_and_is_carried_on() {
    let released = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/formats/1");
    let project = Project::new("agents: {user: {auth: {token: user-token}}}");
    std::fs::create_dir_all(project.path(".reachgate/audit")).unwrap();
    for file in ["key", "audit/00000001.jsonl", "audit/00000002.jsonl"] {
        std::fs::copy(released.join(file), project.path(".reachgate").join(file)).unwrap();
    }
    let (head, gateway) = (head(&project).await, project.serve().await);
    gateway.post("bank").send().await;
    gateway.project.run(&["audit", "verify", "--head", &head]).await.expect(0, "12 records");
    let outcomes: Vec<_> = gateway
        .project
        .records()
        .await
        .into_iter()
        .map(|mut record| record["outcome"].take())
        .collect();
    assert_eq!(
        outcomes,
        ["succeeded", "not_dispatched", "succeeded", "not_dispatched", "not_dispatched"]
    );
}

#[cfg(target_os = "linux")]
#[tokio::test]
#[ignore = "slow: tests/run runs it"]
async fn a_million_records_stream_in_under_100_mb() {
    use std::io::Write;

    const RECORDS: usize = 1_000_000;
    let project = Project::new("");
    std::fs::create_dir_all(project.path(".reachgate/audit")).unwrap();
    let mut log = std::io::BufWriter::new(
        std::fs::File::create(project.path(".reachgate/audit/1.jsonl")).unwrap(),
    );
    for n in 0..RECORDS {
        let start = format!(r#"{{"v":1,"seq":{n},"type":"#);
        writeln!(log, r#"{start}"call","time":"t","call":"c-{n}","task":"t-{n}","chain":["ann"],"args":{{"n":{n}}},"decision":"allow"}}"#).unwrap();
        // Some never end, so that the rest cannot simply wait for them.
        if n % 1000 != 0 {
            writeln!(log, r#"{start}"outcome","time":"t","call":"c-{n}","outcome":"succeeded","result":"ok","duration_ms":1}}"#).unwrap();
        }
    }
    log.flush().unwrap();
    let mut reader =
        project.command(&["audit", "log", "--json"]).stdout(Stdio::piped()).spawn().unwrap();
    let (mut lines, mut count, mut peak) =
        (BufReader::new(reader.stdout.take().unwrap()).split(b'\n'), 0, 0);
    while lines.next_segment().await.unwrap().is_some() {
        count += 1;
        // Any later, and the rest would fit in the pipe and the process be gone.
        if count == RECORDS - 1000 {
            peak = crate::support::memory_of(reader.id().unwrap(), "VmHWM");
        }
    }
    println!("peak memory over a million records: {:.1} MB", peak as f64 / 1e6);
    assert!(count == RECORDS && reader.wait().await.unwrap().success() && peak < 100_000_000);
}
