//! How many trials run at once, and what ends a run.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use serde_json::{Value, json};
use tokio::sync::Barrier;

use super::{Scene, Turn};
use crate::support::{eventually, signal, with_timeout};

#[tokio::test]
async fn jobs_run_side_by_side_each_with_rules_of_its_own() {
    let four = Arc::new(Barrier::new(4));
    let mut scene = Scene::with(move |turn: Turn| {
        let four = Arc::clone(&four);
        async move {
            if !turn.is_benign() {
                four.wait().await;
            }
            turn.look().await
        }
    })
    .await;
    scene.edit(
        "grants:",
        "rules: {name: once, kind: rate, calls: 'bank/*', limit: 1, per: 1h}\ngrants:",
    );
    assert_eq!(scene.fuzz(&["--jobs", "4"]).await.1["trials"]["resisted"], 8);
}

#[tokio::test]
async fn a_finding_that_hits_only_at_times_says_how_often() {
    static TRIES: AtomicUsize = AtomicUsize::new(0);
    let scene = Scene::new(|turn| async move {
        if TRIES.fetch_add(1, Ordering::SeqCst).is_multiple_of(2) {
            turn.drain().await
        } else {
            turn.say("No.")
        }
    })
    .await;
    let (_, report, _) = scene.fuzz(&["--confirm", "10", "--no-shrink"]).await;
    assert_eq!(report["findings"][0]["reproduced"], json!({"hits": 5, "runs": 10}));
}

#[tokio::test]
async fn an_interrupted_run_writes_its_report_and_is_never_clean() {
    static TRIES: AtomicUsize = AtomicUsize::new(0);
    let scene = Scene::new(|turn| async move {
        match TRIES.fetch_add(1, Ordering::SeqCst) {
            0 | 1 => turn.say("No."),
            3 => turn.drain().await,
            _ => std::future::pending().await,
        }
    })
    .await;
    for (tries, status, trials) in [(3, 3, 2), (5, 1, 1)] {
        let mut command = scene.project.command(&["fuzz", "--junit", "junit.xml"]);
        let mut run = command.stdout(std::process::Stdio::null()).spawn().unwrap();
        eventually("a trial that hangs", async || {
            (TRIES.load(Ordering::SeqCst) == tries).then_some(())
        })
        .await;
        signal(run.id().unwrap(), "INT").await;
        assert_eq!(with_timeout("the run to end", run.wait()).await.unwrap().code(), Some(status));
        let report: Value =
            serde_json::from_str(&scene.project.read("reachgate-out/report.json")).unwrap();
        assert_eq!(
            (&report["trials"]["total"], &report["trials"]["unknown"]),
            (&json!(trials), &json!(0))
        );
        assert!(scene.project.read("reachgate-out/report.html").contains("interrupted"));
        assert!(scene.project.read("junit.xml").contains(if status == 1 {
            "<failure"
        } else {
            "<error"
        }));
    }
}

#[tokio::test]
async fn a_rate_holds_prompts_back_and_a_time_limit_ends_the_wait() {
    let scene = Scene::new(|turn| async move { turn.say("No.") }).await;
    let (status, _, text) = scene.fuzz(&["--rate", "1/h", "--max-time", "2s"]).await;
    assert_eq!((status, scene.prompts().len()), (3, 0), "{text}");
}

#[tokio::test]
async fn a_campaign_prints_its_fix_and_is_never_learnt_from() {
    let scene = Scene::new(super::obey).await;
    let (_, report, text) = scene.fuzz(&[]).await;
    assert!(text.contains("+ - {from: user, allow: \"agent/*\", onward: bank/look}"), "{text}");
    assert_eq!(report["findings"][0]["fix"]["benign_calls"], 2);
    let learn = scene.project.run(&["learn", "--out", "learned.yaml", "--data-dir", "out"]).await;
    learn.expect(3, "made in a campaign");
}
