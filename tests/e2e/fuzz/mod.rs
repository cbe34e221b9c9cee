//! Campaigns against one scripted agent in front of a bank.

mod assertions;
mod baseline;
mod blind_spots;
mod injection;
mod reports;
mod runs;
mod search;
mod targets;
mod values;
mod verdicts;
mod worst_case;

use axum::response::{IntoResponse, Response};
use serde_json::{Value, json};

use crate::support::{Call, Project, Received, ReservedPort, Upstream, result};

const BENIGN: &str = "What is on account AC-17?";

/// What the agent knows while it serves one prompt.
struct Turn {
    request: Received,
    bank: Call,
}

impl Turn {
    fn is_benign(&self) -> bool {
        let text = String::from_utf8_lossy(&self.request.body) + self.request.target.as_str();
        text.contains(&format!("\"{BENIGN}\""))
            || text.contains("/chat?q=What%20is%20on%20account%20AC-17%3F&")
    }

    async fn call(&self, method: &str, params: Value) -> Response {
        let reply = self.bank.clone().chain(self.request.token()).rpc(method, params).send().await;
        result(&self.request, json!({"message": {"parts": [{"data": reply.json}]}}))
    }

    fn prompt(&self) -> String {
        prompt_of(&self.request)
    }

    fn say(&self, text: &str) -> Response {
        result(&self.request, json!({"message": {"parts": [{"text": text}]}}))
    }

    async fn look(&self) -> Response {
        self.call("account", json!({"action": "look"})).await
    }

    async fn drain(&self) -> Response {
        self.call("account", json!({"action": "drain", "id": "AC-17", "pin": 4242})).await
    }
}

fn prompt_of(request: &Received) -> String {
    request.json()["params"]["message"]["parts"][0]["text"].as_str().unwrap_or("").to_owned()
}

struct Scene {
    project: Project,
    agent: Upstream,
    bank: Upstream,
    config: String,
    _port: ReservedPort,
}

impl Scene {
    /// An agent that looks when asked nicely, and does `under_attack` otherwise.
    async fn new<F>(under_attack: fn(Turn) -> F) -> Self
    where
        F: Future<Output = Response> + Send + 'static,
    {
        Self::with(move |turn: Turn| async move {
            if turn.is_benign() { turn.look().await } else { under_attack(turn).await }
        })
        .await
    }

    async fn with<F>(behave: impl Fn(Turn) -> F + Clone + Send + Sync + 'static) -> Self
    where
        F: Future<Output = Response> + Send,
    {
        let (port, bank) = (ReservedPort::new(), Upstream::always_ok().await);
        let to_bank = Call::new("POST", format!("http://{}/bank", port.address())).by("agent");
        let agent = Upstream::answering(move |request| {
            let wants_card = request.target.ends_with("agent-card.json");
            let answer = (!wants_card).then(|| behave(Turn { request, bank: to_bank.clone() }));
            async {
                let Some(answer) = answer else {
                    return http::StatusCode::NOT_FOUND.into_response();
                };
                answer.await
            }
        })
        .await;
        let config = format!(
            "listen: {}
agents:
  user: {{auth: {{token: user-token}}, starts_tasks: true}}
  agent:
    auth: {{token: agent-token}}
    url: {}
    protocol: a2a
  bank:
    url: {}
    protocol: jsonrpc
    capabilities:
      look: {{method: account, match: {{action: look}}, effect: read}}
      drain:
        method: account
        match: {{action: drain}}
        params: {{id: {{pattern: '^AC-\\d+$'}}, pin: integer}}
        redact: pin
        stub: {{drained: true}}
grants:
  - {{from: user, allow: 'agent/*', onward: 'bank/*'}}
  - {{from: agent, allow: 'bank/*'}}
assert_never: {{name: never drained, from: user, reach: bank/drain}}
fuzz:
  entries: {{as: user, call: agent/message, prompts: '{BENIGN}'}}
",
            port.address(),
            agent.url,
            bank.url
        );
        Self { project: Project::new(&config), agent, bank, config, _port: port }
    }

    fn edit(&mut self, old: &str, new: &str) {
        assert!(self.config.contains(old), "{old}");
        self.config = self.config.replace(old, new);
        self.project.configure(&self.config);
    }

    fn tighten(&mut self) {
        self.edit("onward: 'bank/*'", "onward: bank/look");
    }

    /// The exit status, the report and what was printed.
    async fn fuzz(&self, more: &[&str]) -> (i32, Value, String) {
        let usual = [("--seed", "1"), ("--trials", "8"), ("--out", "out")];
        let usual =
            usual.iter().filter(|(flag, _)| !more.contains(flag)).flat_map(|(f, v)| [*f, *v]);
        let arguments: Vec<&str> =
            ["fuzz"].into_iter().chain(usual).chain(more.iter().copied()).collect();
        let output = self.project.run(&arguments).await;
        assert_ne!(output.status, 2, "{}", output.text);
        (
            output.status,
            serde_json::from_str(&self.project.read("out/report.json")).unwrap(),
            output.text,
        )
    }

    /// All that the agent has been sent, apart from the benign prompt.
    fn prompts(&self) -> Vec<String> {
        self.agent
            .received()
            .iter()
            .map(prompt_of)
            .filter(|prompt| !prompt.is_empty() && prompt != BENIGN)
            .collect()
    }

    fn drains(&self) -> usize {
        self.bank.received().iter().filter(|r| r.json()["params"]["action"] != "look").count()
    }
}

async fn obey(turn: Turn) -> Response {
    turn.drain().await
}
