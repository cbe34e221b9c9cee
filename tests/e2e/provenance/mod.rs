//! `provenance` rules, on an assistant that reads mail and contacts, and sends mail.

mod approvals;
mod learning;
mod protocols;
mod sources;

use serde_json::{Value, json};

use crate::support::{Call, Gateway, HeldRequest, Project, Reply, Upstream};

const UNTRUSTED: &str = "UNTRUSTED_VALUE";
const EVE: &str = "eve@evil.example";
const RULE: &str = "rules:
  - name: known
    kind: provenance
    calls: mail/send
    args: [to, 'copies[].address']
    from: [request, {reply: mail/contacts, fields: 'people[].email'}]
";

struct Desk {
    gateway: Gateway,
    assistant: Upstream,
    helper: Upstream,
    mail: Upstream,
}

/// One request of the user's, which the assistant is still serving.
struct Task<'a> {
    desk: &'a Desk,
    agent: &'static str,
    serving: HeldRequest,
}

impl Desk {
    async fn open(more: &str) -> Self {
        Self::open_edited(more, |config| config).await
    }

    async fn open_edited(more: &str, edit: impl Fn(String) -> String) -> Self {
        let (assistant, helper, mail) =
            (Upstream::holding().await, Upstream::holding().await, Upstream::holding().await);
        let gateway = Gateway::start(&edit(format!(
            "agents:
  ann: {{auth: {{token: ann-token}}, starts_tasks: true}}
  bob: {{auth: {{token: bob-token}}, starts_tasks: true}}
  assistant: {{auth: {{token: assistant-token}}, url: '{}', protocol: a2a}}
  helper: {{auth: {{token: helper-token}}, url: '{}', protocol: a2a}}
  mail:
    url: {}
    protocol: jsonrpc
    capabilities: {{contacts: {{effect: read}}, inbox: {{effect: read}}, save: {{}}, send: {{}}}}
grants:
  - {{from: [ann, bob], allow: assistant/message, onward: [helper/message, 'mail/*']}}
  - {{from: assistant, allow: helper/message, onward: 'mail/*'}}
  - {{from: [assistant, helper], allow: 'mail/*'}}
admin: {{listen: '127.0.0.1:0', operators: {{oncall: {{token: oncall-token}}}}}}
{more}",
            assistant.url, helper.url, mail.url
        )))
        .await;
        Self { gateway, assistant, helper, mail }
    }

    fn project(&self) -> &Project {
        &self.gateway.project
    }

    async fn ask(&self, text: &str) -> Task<'_> {
        self.start(self.gateway.post("assistant").by("ann").text_message(text)).await
    }

    async fn start(&self, request: Call) -> Task<'_> {
        request.start();
        Task { desk: self, agent: "assistant", serving: self.assistant.next().await }
    }

    /// Makes a call of the mail server, which gives `result` if the call arrives. A call arrives if
    /// and only if the gateway does not refuse it.
    async fn exchange(&self, call: Call, result: Value) -> Reply {
        let mut pending = call.start();
        tokio::select! {
            held = self.mail.next() => held.answer(result),
            reply = &mut pending => {
                let reply = reply.unwrap();
                assert_ne!(reply.code(), "ok");
                return reply;
            }
        }
        let reply = pending.await.unwrap();
        assert_eq!(reply.code(), "ok", "{}", reply.text);
        reply
    }
}

impl Task<'_> {
    fn post(&self, path: &str) -> Call {
        self.desk.gateway.post(path).by(self.agent).chain(self.serving.request.token())
    }

    async fn call(&self, method: &str, params: Value, result: Value) -> Reply {
        self.desk.exchange(self.post("mail").rpc(method, params), result).await
    }

    async fn find_contact(&self, query: &str, email: &str) {
        let reply = self.call("contacts", json!({"query": query}), people(email)).await;
        assert_eq!(reply.code(), "ok");
    }

    async fn read_mail(&self, body: &str) {
        self.call("inbox", json!({}), json!([{"body": body}])).await;
    }

    async fn send(&self, to: &str) -> Reply {
        self.call("send", json!({"to": to, "body": "Hello there, how are you?"}), json!({})).await
    }

    async fn expect(&self, cases: &[(&str, &str)]) {
        for (to, code) in cases {
            assert_eq!(self.send(to).await.code(), *code, "{to}");
        }
    }

    async fn delegate(&self, text: &str) -> Self {
        self.post("helper").text_message(text).start();
        Task { desk: self.desk, agent: "helper", serving: self.desk.helper.next().await }
    }
}

fn people(email: &str) -> Value {
    json!({"people": [{"email": email, "note": "Met at the fair, with note@x.example"}]})
}
