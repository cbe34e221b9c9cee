//! Agents and functions that run in one process, through the decision API.

use serde_json::{Value, json};

use crate::support::{Call, Gateway, Project, Redis, Reply, Upstream, eventually, result};

const AGENTS: &str = "agents:
  app: {auth: {token: app-token}, starts_tasks: true}
  other: {auth: {token: other-token}, starts_tasks: true}
  supervisor: {runs_in: app}
  researcher: {runs_in: app}
  functions:
    runs_in: app
    capabilities:
      find: {effect: read}
      order: {effect: read, reply_when: 'context.result.owner == \"ann\"'}
      send: {}
";
const GRANTS: &str = "grants:
  - {from: [app, other], allow: supervisor/message, onward: '*'}
  - {from: supervisor, allow: researcher/message, onward: functions/find}
  - {from: [supervisor, researcher], allow: 'functions/*'}
";

fn request(gateway: &Gateway, chain: &str, capability: &str, args: Value) -> Call {
    let body = json!({"capability": capability, "args": args});
    gateway.post(".reach/v1/calls").by("app").chain(chain).json(body)
}

/// Begins a call in the chain of `parent`.
async fn begin(gateway: &Gateway, parent: &Reply, capability: &str, args: Value) -> Reply {
    request(gateway, parent.json["chain"].as_str().unwrap(), capability, args).send().await
}

async fn ask(gateway: &Gateway, text: &str) -> Reply {
    request(gateway, "", "supervisor/message", json!({"text": text})).send().await
}

fn ending(gateway: &Gateway, begun: &Reply, outcome: &str, result: Value) -> Call {
    let path = format!(".reach/v1/calls/{}", begun.json["call"].as_str().expect(&begun.text));
    gateway.post(&path).by("app").json(json!({"outcome": outcome, "result": result}))
}

async fn end(gateway: &Gateway, begun: &Reply, result: Value) -> Reply {
    ending(gateway, begun, "succeeded", result).send().await
}

#[tokio::test]
async fn a_hand_over_is_a_hop_and_only_the_host_speaks_for_its_agents() {
    let gateway = &Gateway::start(&format!("{AGENTS}{GRANTS}")).await;
    let supervisor = ask(gateway, "Look into it.").await;
    let researcher = begin(gateway, &supervisor, "researcher/message", json!({})).await;
    let refused = begin(gateway, &researcher, "functions/send", json!({})).await;
    assert_eq!((refused.status, &refused.json["error"]["code"]), (403, &json!("NOT_ALLOWED")));
    let found = begin(gateway, &researcher, "functions/find", json!({"q": 1})).await;
    assert_eq!(ending(gateway, &found, "succeeded", json!(1)).by("other").send().await.status, 404);
    assert_eq!(end(gateway, &found, json!(1)).await.json, json!({}));
    assert_eq!(end(gateway, &found, json!(1)).await.status, 404);
    let records = gateway.project.records().await;
    let record = records.iter().find(|it| it["call"] == found.json["call"]).unwrap();
    assert_eq!(
        (&record["chain"], &record["outcome"]),
        (&json!(["app", "supervisor", "researcher"]), &json!("succeeded"))
    );

    let token = supervisor.json["chain"].as_str().unwrap();
    for (call, code) in [
        (request(gateway, token, "functions/send", json!({})), "ok"),
        (request(gateway, token, "functions/send", json!({})).by("other"), "BAD_CHAIN"),
        (request(gateway, "", "supervisor/message", json!({})).by("other"), "NOT_ALLOWED"),
        (request(gateway, "", "functions/send", json!({})), "NOT_ALLOWED"),
        (request(gateway, token, "stranger/message", json!({})), "NOT_ALLOWED"),
        (request(gateway, token, "send", json!({})), "BAD_REQUEST"),
        (gateway.post("functions").by("app").chain(token).rpc("send", json!({})), "NOT_ALLOWED"),
    ] {
        assert_eq!(call.send().await.code(), code);
    }
    end(gateway, &researcher, json!("Done.")).await;
    assert_eq!(begin(gateway, &researcher, "functions/find", json!({})).await.code(), "BAD_CHAIN");
}

#[tokio::test]
async fn hosted_agents_share_their_hosts_mcp_session_and_each_has_its_own_rights() {
    let files = Upstream::answering(|request| async move {
        let tools = ["read", "write", "wipe"].map(|name| json!({"name": name, "inputSchema": {}}));
        let mut reply = result(&request, json!({"tools": tools, "content": []}));
        reply.headers_mut().insert("mcp-session-id", "s1".parse().unwrap());
        reply
    })
    .await;
    let gateway = &Gateway::start(&format!(
        "{AGENTS}  files: {{url: '{}', protocol: mcp, capabilities: {{read: {{effect: read}}, write: {{}}, wipe: {{}}}}}}
{GRANTS}  - {{from: supervisor, allow: [files/read, files/write]}}",
        files.url
    ))
    .await;
    let opened = gateway.post("files").by("app").rpc("initialize", json!({})).send().await;
    let post = || {
        gateway
            .post("files")
            .by("app")
            .header("mcp-session-id", opened.header("mcp-session-id").unwrap())
    };
    let listed = post().rpc("tools/list", json!({})).send().await;
    assert_eq!(listed.json["result"]["tools"].as_array().unwrap().len(), 2, "{}", listed.text);
    let supervisor = ask(gateway, "Save it.").await;
    let researcher = begin(gateway, &supervisor, "researcher/message", json!({})).await;
    for (agent, code) in [(&supervisor, "ok"), (&researcher, "NOT_ALLOWED")] {
        let before = files.count();
        let reply = post()
            .chain(agent.json["chain"].as_str().unwrap())
            .tool("write", json!({}))
            .send()
            .await;
        assert_eq!((reply.code(), files.count() - before), (code, usize::from(code == "ok")));
    }
    assert_eq!(post().tool("write", json!({})).send().await.code(), "NOT_ALLOWED");
}

const RULES: &str = "rules:
  - {name: known, kind: provenance, calls: functions/send, args: to, from: [request, {reply: functions/find, fields: email}]}
  - {name: one, kind: concurrency, calls: functions/send, limit: 1}
";

/// Begins each call at `first` and ends it at `second`.
async fn check_rules_and_results(first: &Gateway, second: &Gateway) {
    let supervisor = ask(first, "Write to ann@x.example.").await;
    let send =
        async |to: &str| begin(first, &supervisor, "functions/send", json!({"to": to})).await;
    let found = begin(second, &supervisor, "functions/find", json!({})).await;
    end(first, &found, json!(r#"{"email": "bob@x.example", "note": "eve@x.example"}"#)).await;
    assert_eq!(send("eve@x.example").await.code(), "UNTRUSTED_VALUE");
    let sending = send("ann@x.example").await;
    assert_eq!(send("bob@x.example").await.code(), "RATE_LIMITED");
    ending(second, &sending, "failed", json!("no route")).send().await;
    assert_eq!(send("bob@x.example").await.code(), "ok");
    for (owner, code) in [("ann", "ok"), ("bob", "NOT_ALLOWED")] {
        let order = begin(first, &supervisor, "functions/order", json!({})).await;
        assert_eq!(end(second, &order, json!({"owner": owner})).await.code(), code);
    }
    let folders = [first, second].map(|it| it.project.path(".reachgate").display().to_string());
    let mut log = vec!["audit", "log", "--json", "--data-dir", &folders[0]];
    log.extend(["--data-dir", &folders[1]].iter().filter(|_| folders[0] != folders[1]));
    let records = first.project.run(&log).await.json();
    let sent = records.iter().find(|it| it["call"] == sending.json["call"]).unwrap();
    assert_eq!(sent["outcome"], "failed");
}

#[tokio::test]
async fn rules_and_reply_conditions_apply_as_on_the_wire() {
    let gateway = Gateway::start(&format!("{AGENTS}{GRANTS}{RULES}")).await;
    check_rules_and_results(&gateway, &gateway).await;
}

#[tokio::test]
#[ignore = "needs redis-server: tests/run runs it"]
async fn a_call_may_begin_on_one_replica_and_end_on_another() {
    let redis = Redis::start().await;
    let config = format!("{AGENTS}{GRANTS}{RULES}{}", redis.setting());
    let (first, second) = (Gateway::start(&config).await, Gateway::start(&config).await);
    check_rules_and_results(&first, &second).await;
    let supervisor = ask(&first, "Go on.").await;
    first.crash().await;
    assert_eq!(begin(&second, &supervisor, "functions/find", json!({})).await.code(), "ok");
    assert_eq!(end(&second, &supervisor, json!("Done.")).await.code(), "ok");
}

#[tokio::test]
async fn a_call_that_is_never_ended_becomes_unknown_and_is_not_repeated_blindly() {
    let agents = AGENTS.replace("    capabilities:", "    timeout: 200ms\n    capabilities:");
    let rule = "rules: {name: once, kind: reconcile, calls: functions/send, after: functions/find}";
    let gateway = &Gateway::start(&format!("{agents}{GRANTS}{rule}")).await;
    let supervisor = ask(gateway, "Send it.").await;
    let lost = begin(gateway, &supervisor, "functions/send", json!({})).await;
    eventually("the time-out", async || {
        (gateway.last_record().await["code"] == "TIMEOUT").then_some(())
    })
    .await;
    assert_eq!(gateway.last_record().await["outcome"], "unknown");
    assert_eq!(
        begin(gateway, &supervisor, "functions/send", json!({})).await.code(),
        "OUTCOME_UNKNOWN"
    );
    assert_eq!(end(gateway, &lost, json!(null)).await.status, 404);
}

#[tokio::test]
async fn learn_writes_the_agents_and_functions_that_observe_mode_saw() {
    let project = Project::empty();
    project
        .run(&["init", "--app", "--listen", "127.0.0.1:0"])
        .await
        .expect(0, "REACHGATE_AGENT_TOKEN");
    project.write("reachgate.env", "REACHGATE_AGENT_TOKEN=app-token");
    let work = async |gateway: &Gateway, to: &str| {
        let supervisor = ask(gateway, "Write to Bob.").await;
        let writer = begin(gateway, &supervisor, "writer/message", json!({"text": "Do it."})).await;
        let found = begin(gateway, &writer, "functions/find", json!({"name": "Bob"})).await;
        end(gateway, &found, json!({"email": "bob@x.example"})).await;
        let properties = json!({"to": {"type": "string"}, "cc": {"type": "string"}, "word": {"type": "string", "writeOnly": true}});
        let schema = json!({"type": "object", "properties": properties, "required": ["to"]});
        let body = json!({"capability": "functions/send", "args": {"to": to, "word": "hunter2"}, "schema": schema});
        let sent = request(gateway, writer.json["chain"].as_str().unwrap(), "", json!({}))
            .json(body)
            .send()
            .await;
        let unseen = begin(gateway, &supervisor, "functions/find", json!({"name": "Bob"}));
        let unseen =
            if to == "bob@x.example" { String::new() } else { unseen.await.code().to_owned() };
        (sent.code().to_owned(), unseen)
    };
    let gateway = project.serve().await;
    assert_eq!(work(&gateway, "bob@x.example").await.0, "ok");
    let project = gateway.crash().await;
    assert!(!project.all_files(".reachgate").contains("hunter2"));
    project
        .run(&["learn", "--provenance", "--out", "learnt.yaml"])
        .await
        .expect(0, "functions/send");
    let learnt = project.read("learnt.yaml");
    assert!(learnt.contains("writer: {runs_in: app}") && learnt.contains("cc:"), "{learnt}");
    project.write("reachgate.yaml", &learnt);
    project
        .run(&["explain", "--chain", "app,supervisor,writer", "--call", "functions/find"])
        .await
        .expect(0, "Decision: allow");
    let gateway = project.serve().await;
    assert_eq!(work(&gateway, "bob@x.example").await.0, "ok");
    assert_eq!(
        work(&gateway, "eve@x.example").await,
        ("APPROVAL_REQUIRED".into(), "NOT_ALLOWED".into())
    );
}

#[tokio::test]
async fn a_hosted_agent_needs_a_host_and_has_no_address() {
    for (agent, message) in [
        ("{runs_in: ap}", "did you mean `app`"),
        ("{runs_in: supervisor}", "nothing can run in it"),
        ("{runs_in: app, url: 'http://a'}", "no address or credential"),
        ("{runs_in: app, starts_tasks: true}", "no address or credential"),
    ] {
        Project::new(&format!("{AGENTS}  new: {agent}")).run(&["check"]).await.expect(2, message);
    }
}
