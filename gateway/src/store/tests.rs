//! Tests of the embedded store and its journal.

use std::fs;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use reachgate_core::id::{ReplicaId, Time};
use reachgate_core::keys::Keys;
use reachgate_core::state::{Change, Key, Mark, Namespace};

use super::embedded::Embedded;
use super::{Store, TransactionResult};

fn open(folder: &Path, secret: &str) -> std::io::Result<Store> {
    Embedded::open(folder, &Arc::new(Keys::derive(secret)), ReplicaId(1)).map(Store::Embedded)
}

fn mark(slot: u64) -> Mark {
    Mark { expires: Time(u64::MAX / 2 + slot), amount: 1, label: None }
}

async fn commit(store: &Store, change: Change) {
    let (_, receipt) =
        store.transact(move |_, _| TransactionResult::new((), vec![change.clone()])).await.unwrap();
    receipt.wait().await.unwrap();
}

fn marks(store: &Store, key: Key) -> Vec<Mark> {
    store.peek(|state, now| state.marks(key, now).cloned().collect()).unwrap()
}

#[tokio::test]
async fn a_window_is_journalled_by_its_changes_and_read_back_whole() {
    let (folder, key) = (tempfile::tempdir().unwrap(), Namespace::Rule.key(1));
    let journal = folder.path().join("state.jsonl");
    let store = open(folder.path(), "key").unwrap();
    for slot in (0..100).chain([99, 40]) {
        commit(&store, Change::count(key, &"user".into(), mark(slot))).await;
    }
    commit(&store, Change::uncount(key, mark(70))).await;
    assert!(journal.metadata().unwrap().len() < 30_000);
    let (before, written) = (marks(&store, key), fs::read_to_string(&journal).unwrap());
    drop(store);

    fs::write(&journal, written + r#"{"key":"rule:00"#).unwrap();
    let store = open(folder.path(), "key").unwrap();
    assert_eq!((marks(&store, key), before.len()), (before, 99));
    commit(&store, Change::remove(key)).await;
    drop(store);
    assert_eq!(marks(&open(folder.path(), "key").unwrap(), key), []);
}

#[tokio::test]
async fn a_journal_is_compacted_and_loses_nothing_that_lives() {
    let folder = tempfile::tempdir().unwrap();
    let store = open(folder.path(), "key").unwrap();
    let (kept, lazy, churned) =
        (Namespace::Rule.key(1), Namespace::Rate.key(2), Namespace::Rule.key(3));
    commit(&store, Change::count(kept, &"user".into(), mark(0))).await;
    let label = Some("x".repeat(100_000).into());
    for _ in 0..100 {
        let mark = Mark { label: label.clone(), ..mark(0) };
        commit(&store, Change::count(churned, &"user".into(), mark)).await;
    }
    commit(
        &store,
        Change::count(
            lazy,
            &"user".into(),
            Mark::with_duration(Duration::from_secs(999), Time::now(), None),
        ),
    )
    .await;
    drop(store);
    assert!(folder.path().join("state.jsonl").metadata().unwrap().len() < 5 << 20);
    let store = open(folder.path(), "key").unwrap();
    assert_eq!([kept, lazy, churned].map(|key| marks(&store, key)[0].amount), [1, 1, 100]);
}

#[tokio::test]
async fn a_journal_that_cannot_be_trusted_stops_the_start_and_is_left_as_it_is() {
    let folder = tempfile::tempdir().unwrap();
    let journal = folder.path().join("state.jsonl");
    commit(
        &open(folder.path(), "key").unwrap(),
        Change::count(Namespace::Rule.key(1), &"user".into(), mark(0)),
    )
    .await;
    let whole = fs::read_to_string(&journal).unwrap();
    let cases = [
        ("another", whole.clone(), ":1 was written under another `key` file"),
        ("key", whole.replace("\"v\":1", "\"v\":2"), ":1 has format 2"),
        ("key", whole.replace("window", "wind"), ":2 is damaged"),
        ("key", String::new(), ":1 is damaged"),
    ];
    for (secret, text, cause) in cases {
        fs::write(&journal, &text).unwrap();
        let error = open(folder.path(), secret).err().unwrap().to_string();
        assert!(error.contains(cause), "{error}");
        assert_eq!(fs::read_to_string(&journal).unwrap(), text);
    }
}
