use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use axum::response::IntoResponse;
use serde_json::{Value, json};

use crate::support::{Gateway, Project, Reply, Upstream, eventually, result};

const SAMPLE: usize = 20;

/// An A2A agent whose tasks end in these states, in turn. `crash` is an HTTP 500.
async fn version(states: &'static [&'static str]) -> Upstream {
    let served = Arc::new(AtomicUsize::new(0));
    Upstream::answering(move |request| {
        let number = served.fetch_add(1, Ordering::SeqCst);
        let id = format!("{}-{number}", request.header("host").unwrap());
        async move {
            let state = states[number % states.len()];
            if state == "crash" {
                return http::StatusCode::INTERNAL_SERVER_ERROR.into_response();
            }
            let status = json!({"state": format!("TASK_STATE_{state}")});
            result(&request, json!({"task": {"id": id, "contextId": id, "status": status}}))
        }
    })
    .await
}

struct Rollout {
    gateway: Gateway,
    stable: Upstream,
    canary: Upstream,
    hook: Upstream,
}

impl Rollout {
    async fn of(states: &'static [&'static str]) -> Self {
        Self::between("protocol: a2a", version(&["COMPLETED"]).await, version(states).await).await
    }

    async fn between(protocol: &str, stable: Upstream, canary: Upstream) -> Self {
        let hook = Upstream::always_ok().await;
        let gateway = Gateway::start(&format!(
            "agents:
  ann: {{auth: {{token: ann-token}}, starts_tasks: true}}
  guide: {{url: '{}/v1', {protocol}, canary: {{url: '{}/v2', percent: 50, min_tasks: {SAMPLE}}}}}
grants: {{from: ann, allow: 'guide/*'}}
admin: {{listen: '127.0.0.1:0', operators: {{oncall: {{token: oncall-token}}}}, notify: '{}'}}",
            stable.url, canary.url, hook.url
        ))
        .await;
        Self { gateway, stable, canary, hook }
    }

    /// Returns whether the canary got it.
    async fn ask(&self, task: Option<&str>) -> (bool, Reply) {
        let (before, call) =
            (self.canary.count(), self.gateway.post("guide").by("ann").text_message("hi"));
        let reply =
            task.into_iter().fold(call, |call, task| call.header("reach-task", task)).send().await;
        (self.canary.count() > before, reply)
    }

    /// How many of so many new tasks the canary got.
    async fn share_of(&self, tasks: usize) -> usize {
        let before = self.canary.count();
        for _ in 0..tasks {
            self.ask(None).await;
        }
        self.canary.count() - before
    }

    /// Sends tasks until the operators are told something.
    async fn notice(&self) -> Value {
        let told = async || {
            self.share_of(10).await;
            self.hook.received().first().map(|post| post.json())
        };
        eventually("a notice", told).await
    }

    async fn status(&self) -> Value {
        self.gateway.rollouts().await["canaries"][0].take()
    }

    async fn orders(&self) -> Vec<String> {
        let records = self.gateway.project.records().await;
        let orders = records.iter().filter(|record| record["operator"].is_string());
        let words = |order: &Value| {
            ["operator", "method", "agent", "outcome"]
                .map(|key| order[key].as_str().unwrap())
                .join(" ")
        };
        orders.map(words).collect()
    }
}

#[tokio::test]
async fn a_bad_canary_is_rolled_back_and_stays_so_through_a_crash_until_it_is_resumed() {
    let mut bad = Rollout::of(&["COMPLETED", "COMPLETED", "FAILED"]).await;
    let told = bad.notice().await;
    assert_eq!((&told["event"], &told["agent"]), (&json!("canary_rolled_back"), &json!("guide")));
    assert!(told["text"].as_str().unwrap().contains("tasks, and the stable version"), "{told}");
    assert!(bad.canary.count() >= SAMPLE);
    assert_eq!(bad.share_of(40).await, 0);
    assert_eq!(bad.orders().await, ["(gateway) canary roll-back guide succeeded"]);
    assert_eq!(
        bad.gateway.metric(r#"canary_stage{agent="guide",stage="rolled_back"}"#).await,
        Some(1.0)
    );
    bad.gateway
        .run_as_operator("oncall", &["rollout", "status"])
        .await
        .expect(0, "by (gateway): it completed");

    bad.gateway = bad.gateway.crash().await.serve().await;
    assert_eq!(bad.share_of(40).await, 0);
    bad.gateway
        .run_as_operator("oncall", &["rollout", "pause", "guide"])
        .await
        .expect(1, "rolled back already");
    bad.gateway
        .run_as_operator("oncall", &["rollout", "resume", "giude"])
        .await
        .expect(2, "`guide`");
    bad.gateway
        .run_as_operator("oncall", &["rollout", "resume", "guide"])
        .await
        .expect(0, "running");
    assert!(bad.share_of(30).await > 0);
}

#[tokio::test]
async fn a_good_canary_is_left_alone_and_gets_its_share_at_its_own_address() {
    let good = Rollout::of(&["COMPLETED"]).await;
    let share = good.share_of(200).await;
    // Seven standard deviations.
    assert!((50..=150).contains(&share), "{share}");
    let status = good.status().await;
    assert_eq!(
        (&status["stage"], &status["canary"]["completed"]),
        (&json!("running"), &json!(share))
    );
    assert_eq!(status["stable"]["completed"], 200 - share);
    assert_eq!(
        (good.stable.last().target, good.canary.last().target),
        ("/v1".into(), "/v2".into())
    );
    assert_eq!((good.orders().await.len(), good.hook.count()), (0, 0));
}

#[tokio::test]
async fn errors_pause_a_canary_and_questions_only_raise_an_alert() {
    const ONE_IN_FOURTEEN: [&str; 14] = {
        let mut states = ["COMPLETED"; 14];
        states[13] = "crash";
        states
    };
    let shaky = Rollout::of(&ONE_IN_FOURTEEN).await;
    assert_eq!(shaky.notice().await["event"], "canary_paused");
    assert_eq!(shaky.share_of(40).await, 0);
    assert_eq!(shaky.orders().await, ["(gateway) canary pause guide succeeded"]);

    let asking = Rollout::of(&["COMPLETED", "INPUT_REQUIRED"]).await;
    assert_eq!(asking.notice().await["event"], "canary_alert");
    assert!(asking.share_of(40).await > 0);
    assert_eq!(asking.orders().await, ["(gateway) canary alert guide succeeded"]);
}

#[tokio::test]
async fn a_task_stays_on_its_side_through_a_pause_and_a_new_share() {
    let rollout = Rollout::of(&["COMPLETED"]).await;
    let sides = async || {
        let mut sides = Vec::new();
        for number in 0..30 {
            sides.push(rollout.ask(Some(&format!("task-{number}"))).await.0);
        }
        sides
    };
    let first = sides().await;
    assert!(first.contains(&true) && first.contains(&false));
    rollout.gateway.reload("percent: 50", "percent: 100").await;
    assert_eq!((sides().await, rollout.share_of(5).await), (first.clone(), 5));
    rollout
        .gateway
        .run_as_operator("oncall", &["rollout", "pause", "guide", "--reason", "lunch"])
        .await
        .expect(0, "by oncall: lunch");
    assert_eq!((sides().await, rollout.share_of(5).await), (first, 0));
    rollout
        .gateway
        .run_as_operator("oncall", &["rollout", "roll-back", "guide"])
        .await
        .expect(0, "rolled back");
    assert!(!sides().await.contains(&true));
}

#[tokio::test]
async fn a_session_goes_on_with_the_side_that_opened_it() {
    let server = |name: &'static str| {
        Upstream::answering(move |request| async move {
            ([("mcp-session-id", name)], result(&request, json!({}))).into_response()
        })
    };
    let tools = "protocol: mcp, capabilities: {look: {effect: read}}";
    let Rollout { gateway, stable, canary, .. } =
        Rollout::between(tools, server("old").await, server("new").await).await;
    while stable.count().min(canary.count()) == 0 {
        assert_eq!(
            gateway.post("guide").by("ann").rpc("initialize", json!({})).send().await.code(),
            "ok"
        );
    }
    for session in ["old", "new"].repeat(15) {
        let look = gateway
            .post("guide")
            .by("ann")
            .header("mcp-session-id", session)
            .tool("look", json!({}));
        assert_eq!(look.send().await.header("mcp-session-id"), Some(session));
    }
}

#[tokio::test]
async fn what_a_canary_may_not_ask_is_refused_to_the_canary() {
    let tools = "protocol: mcp, capabilities: {look: {effect: read}}";
    let Rollout { gateway, stable, canary, .. } =
        Rollout::between(tools, Upstream::always_ok().await, Upstream::holding().await).await;
    gateway.reload("percent: 50", "percent: 100").await;
    let opening = tokio::spawn(gateway.post("guide").by("ann").tool("look", json!({})).open());
    let feed = canary.next().await.stream();
    let _stream = opening.await.unwrap();
    feed.raw(format!("data: {}\n\n", json!({"jsonrpc": "2.0", "id": 7, "method": "roots/list"})));
    let rebuff = canary.next().await.request;
    assert_eq!((&*rebuff.target, &rebuff.json()["error"]["code"]), ("/v2", &json!(-31403)));
    assert_eq!(stable.count(), 0);
}

#[tokio::test]
async fn a_canary_that_could_be_misread_is_refused() {
    let cases = [
        ("url: 'https://b', percent: 0.1", "write `0.1%` or `10%`"),
        ("url: 'https://b', percent: 120", "from 0 to 100"),
        ("url: 'http://b', percent: 5%", "without TLS"),
        ("url: 'https://a/', percent: 5", "the agent's own address"),
    ];
    for (canary, message) in cases {
        let project = Project::new(&format!(
            "agents: {{a: {{url: 'https://a', protocol: a2a, canary: {{{canary}}}}}}}"
        ));
        project.run(&["serve"]).await.expect(2, message);
    }
}
