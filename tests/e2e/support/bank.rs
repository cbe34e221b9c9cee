//! A gateway in front of a bank whose answers the test gives, for the tests of rules.

use serde_json::{Value, json};

use super::{Call, Gateway, Project, Reply, Signer, Upstream};

const ADMIN: &str = "admin:
  listen: 127.0.0.1:0
  operators: {oncall: {token: oncall-token}, lead: {token: lead-token}}
";

pub(crate) struct Bank {
    pub(crate) gateway: Gateway,
    pub(crate) upstream: Upstream,
    pub(crate) clerk: Upstream,
}

impl Bank {
    pub(crate) async fn open(extra_config: &str) -> Self {
        Self::with_upstream(Upstream::holding().await, extra_config).await
    }

    pub(crate) async fn with_upstream(upstream: Upstream, extra_config: &str) -> Self {
        let clerk = Upstream::holding().await;
        let project = Project::new(&format!(
            "agents:
  ann: {{auth: {{token: ann-token}}, starts_tasks: true}}
  bob: {{auth: {{token: bob-token}}, starts_tasks: true}}
  clerk: {{auth: {{token: clerk-token}}, url: '{}', protocol: a2a}}
  bank:
    url: {}
    protocol: jsonrpc
    timeout: 1m
    capabilities: {{look: {{effect: read}}, pay: {{redact: iban}}, cancel: {{}}}}
grants:
  - {{from: [ann, bob, clerk], allow: 'bank/*'}}
  - {{from: [ann, bob], allow: clerk/message, onward: 'bank/*'}}
{ADMIN}{extra_config}",
            clerk.url, upstream.url
        ));
        Self { gateway: project.serve().await, upstream, clerk }
    }

    /// Lets ann act for end users, whose tokens come from the signer.
    pub(crate) async fn accept_users(&self) -> Signer {
        let signer = Signer::new("k");
        self.gateway.project.write("keys.json", &signer.key_set().to_string());
        let setting = "ann-token}, subject_jwt: {issuer: issuer, audience: shop, jwks: keys.json},";
        self.gateway.reload("ann-token},", setting).await;
        signer
    }

    /// Sends the clerk a message that it answers with an unfinished task. Returns its chain token.
    pub(crate) async fn start_task(&self, message: Call, id: &str) -> String {
        let reply = message.text_message("work").start();
        let held = self.clerk.next().await;
        let token = held.request.token().to_owned();
        held.answer(json!({"task": {"id": id, "status": {"state": "TASK_STATE_WORKING"}}}));
        assert_eq!(reply.await.unwrap().code(), "ok");
        token
    }

    /// The clerk's call in the chain of `token`.
    pub(crate) fn clerk_call(&self, token: &str, method: &str) -> Call {
        self.gateway.post("bank").by("clerk").chain(token).rpc(method, json!({}))
    }

    /// A second gateway with the same file.
    pub(crate) async fn replica(&self) -> Gateway {
        let project = Project::empty();
        project.write("reachgate.yaml", &self.gateway.project.read("reachgate.yaml"));
        project.serve().await
    }

    /// After `kill -9`.
    pub(crate) async fn restart(self) -> Self {
        Self { gateway: self.gateway.crash().await.serve().await, ..self }
    }

    pub(crate) fn call(&self, method: &str, params: Value) -> Call {
        self.gateway.post("bank").by("ann").rpc(method, params)
    }

    /// Makes a call that must arrive, and answers it with this JSON-RPC response.
    pub(crate) async fn exchange(&self, call: Call, response: Value) -> Reply {
        let mut pending = call.start();
        tokio::select! {
            held = self.upstream.next() => held.respond(super::json_reply(response)),
            reply = &mut pending => panic!("the call did not arrive: {}", reply.unwrap().text),
        }
        pending.await.unwrap()
    }

    pub(crate) async fn expect_allowed(&self, call: Call) -> Reply {
        self.exchange(call, json!({"result": {}})).await
    }

    /// Makes a call that must be stopped with `code`, and must not arrive.
    pub(crate) async fn expect_refused(&self, call: Call, code: &str) -> Reply {
        let (before, reply) = (self.upstream.count(), call.send());
        let reply = tokio::select! {
            held = self.upstream.next() => panic!("this arrived: {}", held.request.json()),
            reply = reply => reply,
        };
        assert_eq!((reply.code(), self.upstream.count()), (code, before), "{}", reply.text);
        reply
    }
}
