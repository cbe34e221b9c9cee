//! Subscriptions and completions are decided as reads, and answers as part of their call.

use serde_json::{Value, json};

use crate::support::{Gateway, Project, Upstream, result};

const ADMIN: &str = "admin: {listen: '127.0.0.1:0', operators: {oncall: {token: oncall-token}}}";

#[tokio::test]
async fn what_may_not_be_read_may_not_be_subscribed_to_or_completed() {
    let (library, guide) = (Upstream::always_ok().await, Upstream::holding().await);
    let project = Project::new(&format!(
        "agents:
  ann: {{auth: {{token: ann-token}}, starts_tasks: true}}
  guide: {{auth: {{token: guide-token}}, url: '{}', protocol: a2a}}
  library:
    url: {}
    protocol: mcp
    capabilities:
      news: {{resource: 'news://today'}}
      pay: {{resource: 'staff://pay'}}
      order: {{resource: 'orders://{{id}}', params: {{id: integer}}}}
      greet: {{prompt: greet}}
grants:
  - {{from: [ann, guide], allow: [library/news, library/pay, library/greet]}}
  - {{from: ann, allow: library/order, when: context.args.id < 10}}
  - {{from: ann, allow: guide/message, onward: library/greet}}
rules: {{name: once, kind: rate, calls: library/news, limit: 1, per: 1h}}
cedar: pay.cedar
{ADMIN}",
        guide.url, library.url
    ));
    project.write("pay.cedar", r#"forbid(principal, action == Action::"library/pay", resource);"#);
    let gateway = project.serve().await;
    let post = |by| gateway.post("library").by(by);
    let subscribe = |by, uri| post(by).rpc("resources/subscribe", json!({"uri": uri}));
    let complete = |reference| post("ann").rpc("completion/complete", json!({"ref": reference}));
    let resource = |uri| json!({"type": "ref/resource", "uri": uri});
    let listen = json!({"notifications": {"resourceSubscriptions": ["orders://1", "staff://pay"]}});
    let _asked = gateway.post("guide").by("ann").text_message("hi").start();
    let held = guide.next().await;

    for (call, code) in [
        (subscribe("ann", "staff://pay"), "NOT_ALLOWED"),
        (post("ann").rpc("subscriptions/listen", listen), "NOT_ALLOWED"),
        (complete(resource("staff://pay")), "NOT_ALLOWED"),
        (subscribe("ann", "orders://10"), "NOT_ALLOWED"),
        (complete(resource("orders://{id}")), "NOT_ALLOWED"),
        (subscribe("guide", "news://today").chain(held.request.token()), "NOT_ALLOWED"),
        (subscribe("guide", "news://today"), "BAD_CHAIN"),
    ] {
        let reply = call.send().await;
        assert_eq!(reply.code(), code, "{}", reply.text);
    }
    assert_eq!(library.count(), 0);

    let greeting = || complete(json!({"type": "ref/prompt", "name": "greet"}));
    for call in [subscribe("ann", "orders://9"), subscribe("ann", "news://today"), greeting()] {
        assert_eq!(call.send().await.code(), "ok");
    }
    assert_eq!(subscribe("ann", "news://today").send().await.code(), "RATE_LIMITED");
    gateway
        .run_as_operator("oncall", &["block", "--capability", "library/greet"])
        .await
        .expect(0, "");
    assert_eq!((greeting().send().await.code(), library.count()), ("NOT_ALLOWED", 3));
}

#[tokio::test]
async fn answers_are_recorded_and_an_approval_covers_only_those_that_it_showed() {
    let tools = Upstream::answering(|request| async move {
        let asks = json!({"resultType": "input_required", "requestState": "s"});
        let is_first = request.json()["params"]["inputResponses"].is_null();
        result(&request, if is_first { asks } else { json!({"content": []}) })
    })
    .await;
    let gateway = Gateway::start(&format!(
        "agents:
  ann: {{auth: {{token: ann-token}}, starts_tasks: true}}
  tools: {{url: '{}', protocol: mcp, capabilities: {{pay: {{}}}}}}
grants: {{from: ann, allow: tools/pay}}
rules: {{name: ask, kind: approval, calls: tools/pay}}
{ADMIN}",
        tools.url
    ))
    .await;
    let pay = |to: Option<&str>| {
        let meta = json!({"io.modelcontextprotocol/protocolVersion": "2026-07-28"});
        let mut params = json!({"name": "pay", "arguments": {}, "_meta": meta});
        if let Some(to) = to {
            params["requestState"] = "s".into();
            params["inputResponses"] = json!({"q": {"content": {"to": to, "pin": 1234}}});
        }
        let call = gateway.post("tools").by("ann").rpc("tools/call", params);
        let call = call.header("mcp-protocol-version", "2026-07-28").header("mcp-name", "pay");
        call.header("mcp-method", "tools/call").send()
    };
    gateway.approve("oncall", &pay(None).await).await.expect(0, "");
    assert_eq!(pay(None).await.code(), "ok");

    let held = pay(Some("bob")).await;
    gateway.run_as_operator("oncall", &["approvals", "list"]).await.expect(0, r#""to":"bob""#);
    gateway.approve("oncall", &held).await.expect(0, "");
    assert_eq!((pay(Some("eve")).await.code(), tools.count()), ("APPROVAL_REQUIRED", 1));
    assert_eq!(pay(Some("bob")).await.code(), "ok");
    let recorded: Value = gateway.last_record().await["answers"].clone();
    assert_eq!(recorded, json!({"q": {"content": {"to": "bob", "pin": "[redacted]"}}}));
}

#[tokio::test]
async fn answers_to_an_approved_task_need_approval_and_one_request_escapes_no_conflict() {
    let tools = Upstream::answering(|request| async move {
        result(&request, json!({"task": {"taskId": "t", "status": "input_required"}}))
    })
    .await;
    let gateway = Gateway::start(&format!(
        "agents:
  ann: {{auth: {{token: ann-token}}, starts_tasks: true}}
  tools:
    url: {}
    protocol: mcp
    capabilities: {{pay: {{}}, a: {{resource: 'a://x'}}, b: {{resource: 'b://x'}}}}
grants: {{from: ann, allow: 'tools/*'}}
rules:
  - {{name: ask, kind: approval, calls: tools/pay}}
  - {{name: wall, kind: conflict, calls: [tools/a, tools/b], by: caller, within: 1h}}
{ADMIN}",
        tools.url
    ))
    .await;
    let call = |method, params| gateway.post("tools").by("ann").rpc(method, params).send();
    let both = json!({"notifications": {"resourceSubscriptions": ["a://x", "b://x"]}});
    assert_eq!(
        (call("subscriptions/listen", both).await.code(), tools.count()),
        ("NOT_ALLOWED", 0)
    );

    let answers = json!({"taskId": "t", "inputResponses": {"q": {"to": "eve"}}});
    let steps = [("tools/call", json!({"name": "pay", "task": {}})), ("tasks/update", answers)];
    for (arrived, (method, params)) in steps.into_iter().enumerate() {
        let held = call(method, params.clone()).await;
        assert_eq!((held.code(), tools.count()), ("APPROVAL_REQUIRED", arrived));
        gateway.approve("oncall", &held).await.expect(0, "can be made once");
        assert_eq!(call(method, params).await.code(), "ok");
    }
}
