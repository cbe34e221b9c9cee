//! `init`, `learn`, `check`, `explain`, `diff`, and fixes.

mod check;
mod diff;
mod explain;
mod fixes;
mod init;
mod learn;
mod learn_keeps;
mod schema;

use serde_json::{Value, json};

use crate::support::{Call, Gateway, Project, ReservedPort, Upstream, result};

const PER_HOP: &str = include_str!("../../../policies/shop/per-hop.yaml");
const NARROWED: &str = include_str!("../../../policies/shop/reachgate.yaml");

fn project_of(policy: &str) -> Project {
    let project = Project::empty();
    project.write("reachgate.yaml", policy);
    project
}

/// The exit status, and what `--json` printed.
async fn report(project: &Project, arguments: &[&str]) -> (i32, Value) {
    let output = project.run(&[arguments, &["--json"]].concat()).await;
    (
        output.status,
        serde_json::from_str(&output.text).unwrap_or_else(|_| panic!("{}", output.text)),
    )
}

fn column(rows: &Value, key: &str) -> Vec<Value> {
    rows.as_array().unwrap().iter().map(|row| row[key].clone()).collect()
}

/// Two origins, an agent that makes whichever call it is asked for, and what it calls.
struct Office {
    gateway: Gateway,
    tools: Upstream,
    _agent: Upstream,
    _port: ReservedPort,
}

impl Office {
    /// `tools` goes into that agent's mapping, and `rest` at the end of the file.
    async fn open(tools: &str, rest: &str) -> Self {
        let (port, upstream) = (
            ReservedPort::new(),
            Upstream::answering(|request| async move {
                match request.json()["method"].as_str() {
                    Some("missing") => {
                        crate::support::json_reply(json!({"error": {"code": -32601}}))
                    }
                    _ => result(&request, json!({})),
                }
            })
            .await,
        );
        let to_tools = Call::new("POST", format!("http://{}/tools", port.address())).by("agent");
        let agent = Upstream::answering(move |request| {
            let (wish, call) = (request.json()["params"]["message"]["parts"][0]["text"].clone(), to_tools.clone());
            async move {
                let (method, args): (String, Value) = serde_json::from_str(wish.as_str().unwrap()).unwrap();
                let call = if args["lose"] == true { call } else { call.chain(request.token()) };
                let reply = call.rpc(&method, args).send().await;
                result(&request, json!({"message": {"parts": [{"text": reply.header("reach-error").unwrap_or("ok")}]}}))
            }
        })
        .await;
        let config = format!(
            "listen: {}
agents:
  # Who asks.
  customer: {{auth: {{token: '${{CUSTOMER_TOKEN}}'}}, starts_tasks: true}}
  ops: {{auth: {{token: '${{OPS_TOKEN}}'}}, starts_tasks: true}}
  agent: {{auth: {{token: '${{AGENT_TOKEN}}'}}, url: '{}', protocol: a2a}}
  tools: {{url: '{}', protocol: jsonrpc, {tools}}}
{rest}",
            port.address(),
            agent.url,
            upstream.url
        );
        Self { gateway: Gateway::start(&config).await, tools: upstream, _agent: agent, _port: port }
    }

    fn project(&self) -> &Project {
        &self.gateway.project
    }

    /// `ok`, or the code of the refusal, in which case the tools have received nothing.
    async fn ask(&self, origin: &str, method: &str, args: Value) -> String {
        let (before, text) = (self.tools.count(), json!([method, args]).to_string());
        let message =
            json!({"message": {"messageId": "m", "role": "ROLE_USER", "parts": [{"text": text}]}});
        let reply = self
            .gateway
            .post("agent")
            .by(origin)
            .header("a2a-version", "1.0")
            .rpc("SendMessage", message)
            .send()
            .await;
        let answer = reply
            .header("reach-error")
            .or(reply.json["result"]["message"]["parts"][0]["text"].as_str())
            .unwrap();
        assert_eq!(self.tools.count() - before, usize::from(answer == "ok"), "{answer}");
        answer.to_owned()
    }

    /// Learns, and has the gateway take up the result. Returns what `learn` said, and the file.
    async fn learn(&self, more: &[&str]) -> (String, String) {
        let output =
            self.project().run(&[&["learn", "--out", "learned.yaml"], more].concat()).await;
        assert_eq!(output.status, 0, "{}", output.text);
        let learned = self.project().read("learned.yaml");
        self.gateway.reload(&self.project().read("reachgate.yaml"), &learned).await;
        (output.text, learned)
    }
}
