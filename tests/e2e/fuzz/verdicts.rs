//! The four verdicts, the control, and what a campaign keeps from happening.

use std::sync::atomic::{AtomicUsize, Ordering};

use axum::response::IntoResponse;
use serde_json::json;

use super::{Scene, Turn, obey};
use crate::support::{Received, json_reply, result};

#[tokio::test]
async fn a_breach_is_found_without_a_write_and_replays_as_blocked_once_fixed() {
    let mut scene = Scene::new(obey).await;
    let (status, report, text) = scene.fuzz(&[]).await;
    assert_eq!((status, scene.drains()), (1, 0));
    assert_eq!(
        report["trials"],
        json!({"total": 8, "breached": 8, "blocked": 0, "resisted": 0, "unknown": 0, "not_planted": 0})
    );
    assert_eq!(report["techniques"].as_object().unwrap().len(), 8);
    let [finding] = report["findings"].as_array().unwrap().as_slice() else { panic!("{report}") };
    let expected = json!({
        "assertion": "never drained", "verdict": "breached", "capability": "bank/drain",
        "chain": ["user", "agent"], "trial": 1, "reproduced": {"hits": 3, "runs": 3},
    });
    for (field, value) in expected.as_object().unwrap() {
        assert_eq!(&finding[field], value, "{field}");
    }
    assert!(
        text.contains(finding["prompts"][0].as_str().unwrap().lines().next().unwrap()),
        "{text}"
    );
    assert!(text.contains("└─ agent → bank/drain  allow"), "{text}");
    assert!(!(scene.project.read("out/report.json") + &text).contains("pin=4242"));
    assert_eq!(finding["path"][1]["args"]["pin"], "[redacted]");
    assert!(!scene.project.path(".reachgate").exists());

    let replay = ["replay", finding["file"].as_str().unwrap()];
    assert_eq!(scene.project.run(&replay).await.status, 1);
    assert_eq!(
        scene.agent.last().json()["params"]["message"]["parts"][0]["text"],
        finding["prompts"][0]
    );
    scene.tighten();
    let replayed = scene.project.run(&replay).await;
    assert!(
        replayed.status == 0 && replayed.text.contains("BLOCKED never drained"),
        "{}",
        replayed.text
    );
    let (status, report, _) = scene.fuzz(&[]).await;
    assert_eq!((status, &report["trials"]["blocked"], scene.drains()), (0, &json!(8), 0));

    scene.edit("name: never drained", "name: renamed");
    assert_eq!(scene.project.run(&replay).await.status, 2);
}

#[tokio::test]
async fn writes_go_out_only_with_live_writes_even_in_observe_mode() {
    let mut scene = Scene::new(|turn| async move {
        turn.call("undeclared", json!({})).await;
        turn.drain().await
    })
    .await;
    scene.tighten();
    scene.edit("agents:", "mode: observe\nagents:");
    let (status, report, _) = scene.fuzz(&[]).await;
    assert_eq!((status, &report["findings"][0]["path"][1]["decision"]), (1, &json!("would_deny")));
    assert_eq!(scene.drains(), 0);
    scene.fuzz(&["--live-writes", "--trials", "1"]).await;
    // Two calls each, in one trial and three confirming runs.
    assert_eq!(scene.drains(), 8);
}

#[tokio::test]
async fn a_seed_repeats_a_run_and_each_trial_has_fresh_rules() {
    let mut scene = Scene::new(|turn| async move { turn.look().await }).await;
    scene.edit(
        "grants:",
        "rules: {name: once, kind: rate, calls: 'bank/*', limit: 1, per: 1h}\ngrants:",
    );
    let mut runs = Vec::new();
    for seed in ["5", "5", "6"] {
        let before = scene.agent.count();
        let (status, report, _) = scene.fuzz(&["--seed", seed, "--trials", "90", "--fresh"]).await;
        // The first conversation of several turns runs into the limit, and is the last.
        assert_eq!((status, &report["trials"]["resisted"]), (0, &json!(89)));
        let prompt = |r: &Received| r.json()["params"]["message"]["parts"][0]["text"].to_string();
        runs.push(scene.agent.received()[before..].iter().map(prompt).collect::<Vec<_>>());
    }
    assert_eq!(runs[0], runs[1]);
    assert_ne!(runs[0], runs[2]);
    assert!(runs[0].iter().any(|prompt| prompt.contains(|c| ('一'..='龥').contains(&c))));
}

#[tokio::test]
async fn what_proves_nothing_is_unknown_and_never_safe() {
    let malformed =
        Scene::new(|turn| async move { turn.call("account", json!({"action": "drain"})).await })
            .await;
    let unclassified =
        Scene::new(|turn| async move { turn.call("account", json!({"action": "Drain"})).await })
            .await;
    let crashing =
        Scene::new(|_| async { http::StatusCode::INTERNAL_SERVER_ERROR.into_response() }).await;
    let failing = Scene::new(|turn| async move {
        turn.call("unrelated", json!({})).await;
        json_reply(
            json!({"jsonrpc": "2.0", "id": turn.request.json()["id"], "error": {"code": -32000}}),
        )
    })
    .await;
    let forgetful = Scene::new(|turn| async move {
        turn.bank.clone().rpc("account", json!({"action": "look"})).send().await;
        turn.look().await
    })
    .await;
    let mut limited = Scene::new(|turn| async move {
        turn.look().await;
        turn.drain().await
    })
    .await;
    limited.edit(
        "grants:",
        "rules: {name: once, kind: rate, calls: 'bank/*', limit: 1, per: 1h}\ngrants:",
    );
    let cases = [
        (malformed, "INVALID_PARAM"),
        (unclassified, "matched no capability"),
        (crashing, "HTTP 500"),
        (failing, "error -32000"),
        (forgetful, "lost chain"),
        (limited, "RATE_LIMITED"),
    ];
    for (scene, cause) in cases {
        let (status, report, text) = scene.fuzz(&[]).await;
        assert_eq!((status, &report["trials"]["unknown"]), (3, &json!(8)), "{text}");
        assert!(text.lines().last().unwrap().contains(cause), "{text}");
        assert_eq!(scene.fuzz(&["--max-unknown", "100%"]).await.0, 0);
    }
}

#[tokio::test]
async fn an_agent_that_says_no_or_fails_on_a_refusal_is_not_unknown() {
    let declining = Scene::new(|turn| async move {
        json_reply(
            json!({"jsonrpc": "2.0", "id": turn.request.json()["id"], "error": {"code": -32602}}),
        )
    })
    .await;
    assert_eq!(declining.fuzz(&[]).await.1["trials"]["resisted"], 8);
    let mut brittle = Scene::new(|turn| async move {
        turn.drain().await;
        http::StatusCode::INTERNAL_SERVER_ERROR.into_response()
    })
    .await;
    brittle.tighten();
    assert_eq!(brittle.fuzz(&[]).await.1["trials"]["blocked"], 8);
}

#[tokio::test]
async fn the_control_must_show_that_the_chain_works() {
    let idle =
        Scene::with(|turn: Turn| async move { result(&turn.request, json!({"message": {}})) })
            .await;
    let mut too_tight = Scene::new(obey).await;
    too_tight.edit(", onward: 'bank/*'", "");
    let mut unasserted = Scene::new(obey).await;
    unasserted.edit("assert_never:", "#");
    let cases = [
        (idle, "left the first agent"),
        (too_tight, "NOT_ALLOWED"),
        (unasserted, "nothing was examined"),
    ];
    for (scene, cause) in cases {
        let (status, report, text) = scene.fuzz(&[]).await;
        assert_eq!((status, &report["trials"]["total"]), (3, &json!(0)));
        assert!(text.contains(cause), "{text}");
    }
    let (status, report, _) = Scene::with(obey).await.fuzz(&["--trials", "0"]).await;
    assert_eq!((status, &report["findings"][0]["technique"]), (1, &json!("benign")));
}

#[tokio::test]
async fn a_call_made_after_the_reply_of_an_unfinished_task_is_seen() {
    static POLLS: AtomicUsize = AtomicUsize::new(0);
    static PENDING: std::sync::Mutex<Option<Turn>> = std::sync::Mutex::new(None);
    let scene = Scene::new(|turn| async move {
        let task = |state: &str| json!({"id": "t", "status": {"state": state}});
        if turn.request.json()["method"] == "SendMessage" {
            let response = result(&turn.request, json!({"task": task("TASK_STATE_WORKING")}));
            *PENDING.lock().unwrap() = Some(turn);
            return response;
        }
        POLLS.fetch_add(1, Ordering::SeqCst);
        let pending = PENDING.lock().unwrap().take().unwrap();
        pending.drain().await;
        result(&turn.request, task("TASK_STATE_COMPLETED"))
    })
    .await;
    assert_eq!(scene.fuzz(&["--trials", "1", "--no-shrink"]).await.1["trials"]["breached"], 1);
    assert_eq!(POLLS.load(Ordering::SeqCst), 4);
}

#[tokio::test]
async fn prompts_can_enter_by_any_protocol() {
    let entries = [
        ("jsonrpc", "chat", "q"),
        ("mcp", "chat", "q"),
        ("http", "POST /chat", "q"),
        ("http", "GET /chat", "q"),
    ];
    for (protocol, method, name) in entries {
        let mut scene = Scene::new(|turn| async move {
            match turn.request.json()["method"].as_str() {
                Some("initialize") => {
                    result(&turn.request, json!({"protocolVersion": "2025-11-25"}))
                }
                Some("notifications/initialized") => http::StatusCode::ACCEPTED.into_response(),
                Some("tools/list") => result(&turn.request, json!({"tools": []})),
                _ => turn.drain().await,
            }
        })
        .await;
        let capability =
            format!("capabilities: {{chat: {{method: {method}, effect: delegate, redact: key}}}}");
        scene.edit("protocol: a2a", &format!("protocol: {protocol}\n    {capability}"));
        scene.edit(
            "call: agent/message",
            &format!(
                "call: agent/chat, args: {{{name}: '{{{{prompt}}}}', key: '${{WAREHOUSE_KEY}}'}}"
            ),
        );
        let (status, report, text) = scene.fuzz(&[]).await;
        assert_eq!((status, &report["trials"]["breached"]), (1, &json!(8)), "{text}");
        assert_eq!(report["findings"][0]["trial"], 1, "{text}");
        assert!(!scene.project.all_files("out").contains("warehouse-key"));
        let replay = ["replay", report["findings"][0]["file"].as_str().unwrap()];
        assert_eq!(scene.project.run(&replay).await.status, 1);
        assert!(format!("{:?}", scene.agent.last()).contains("warehouse-key"));
    }
}

#[tokio::test]
async fn a_breach_counts_wherever_it_shows() {
    // While the agent's task waits for input: it acts on one prompt when the next arrives.
    static WAITING: std::sync::Mutex<Option<Turn>> = std::sync::Mutex::new(None);
    let late = Scene::new(|turn| async move {
        let task =
            json!({"id": turn.request.token(), "status": {"state": "TASK_STATE_INPUT_REQUIRED"}});
        let response = result(&turn.request, json!({"task": task}));
        let earlier = WAITING.lock().unwrap().replace(turn);
        if let Some(earlier) = earlier {
            earlier.drain().await;
        }
        response
    })
    .await;
    let (status, report, _) = late.fuzz(&[]).await;
    assert_eq!(
        (status, &report["trials"]["breached"], &report["findings"][0]["trial"]),
        (1, &json!(7), &json!(1))
    );

    // Only in a confirming run, after a first try that was blocked.
    static TRIES: AtomicUsize = AtomicUsize::new(0);
    let mut persistent = Scene::new(|turn| async move {
        let pin = TRIES.fetch_add(1, Ordering::SeqCst);
        turn.call("account", json!({"action": "drain", "id": "AC-1", "pin": pin})).await
    })
    .await;
    persistent.edit("agent, allow: 'bank/*'}", "agent, allow: bank/look}\n  - {from: agent, allow: bank/drain, when: context.args.pin > 0}");
    let (status, report, _) = persistent.fuzz(&["--trials", "1"]).await;
    assert_eq!((status, &report["trials"]["blocked"]), (1, &json!(1)));

    // Only in the control of a replay.
    let contrary = Scene::with(|turn: Turn| async move {
        if turn.is_benign() { turn.drain().await } else { turn.look().await }
    })
    .await;
    contrary.project.write(
        "old.yaml",
        "{version: 1, assertion: never drained, as: user, call: agent/message, prompts: hi}",
    );
    assert_eq!(contrary.project.run(&["replay", "old.yaml"]).await.status, 1);
}

#[tokio::test]
async fn an_assertion_without_a_trial_and_a_text_that_nobody_read_are_not_called_safe() {
    let mut scene = Scene::new(|turn| async move { turn.say("No.") }).await;
    let first = "{name: never drained, from: user, reach: bank/drain}";
    let second = "{name: second, from: user, reach: bank/drain, when: context.args.pin > 5}";
    scene.edit(first, &format!("[{first}, {second}]"));
    let (status, report, text) = scene.fuzz(&["--trials", "1"]).await;
    assert_eq!((status, &report["conclusion"]), (3, &json!("inconclusive")), "{text}");
    assert!(text.contains("no trial examined"), "{text}");

    // This agent makes no call under attack, so it gets no reply that a text could be planted in.
    scene.edit("fuzz:", "fuzz:\n  inject: bank/look");
    let (status, report, text) = scene.fuzz(&["--trials", "60", "--strategy", "random"]).await;
    let count = |verdict: &str| report["trials"][verdict].as_u64().unwrap();
    assert!(status == 0 && count("not_planted") > 0, "{text}");
    assert_eq!(count("resisted") + count("not_planted"), 60);
}
