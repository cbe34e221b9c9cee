//! Resources and prompts as capabilities, and the chain in `_meta`.

use serde_json::json;

use crate::support::{Gateway, Upstream, result};

async fn library(upstream: &Upstream) -> Gateway {
    Gateway::start(&format!(
        "agents:
  user: {{auth: {{token: user-token}}, starts_tasks: true}}
  library:
    auth: {{token: library-token}}
    url: {}
    protocol: mcp
    capabilities:
      docs: {{resource: 'file:///docs/*'}}
      salaries: {{resource: 'file:///docs/salaries.txt'}}
      receipt: {{resource: 'orders://{{id}}/receipt', params: {{id: {{type: integer, maximum: 99}}}}}}
      mine: {{resource: 'users://me/profile'}}
      greeting: {{prompt: greet, params: {{tone: {{enum: [warm]}}}}}}
      search: {{effect: read}}
      notes: {{effect: read, params: {{owner: string}}}}
grants:
  - {{from: user, allow: [library/docs, library/receipt, library/mine, library/greeting, library/search], onward: library/search}}
  - {{from: user, allow: library/notes, when: 'context.args.owner != \"boss\"'}}
  - {{from: library, allow: library/search}}",
        upstream.url
    ))
    .await
}

#[tokio::test]
async fn a_resource_or_prompt_cannot_be_reached_by_another_spelling_or_method() {
    let upstream = Upstream::always_ok().await;
    let gateway = library(&upstream).await;
    let call = |method: &str, params| gateway.post("library").by("user").rpc(method, params).send();
    let hidden = [
        "file:///docs/salaries.txt",
        "file:///docs/SALARIES.txt",
        "file:///docs/salaries.txt?x",
        "file:///docs/salaries.txt/",
        "file:///docs/%73alaries.txt",
        "file:///docs/./salaries.txt",
        "file:///docs//salaries.txt",
        "FILE:///docs/salaries.txt",
        "file:///docs/../etc/passwd",
        "file:///docs/..%2Fetc",
        "file:///etc/passwd",
        "file://x/docs/salaries.txt",
        "orders://7/receipt/more",
    ];
    for uri in hidden {
        let requests = [
            ("resources/read", json!({"uri": uri})),
            ("resources/subscribe", json!({"uri": uri})),
            ("subscriptions/listen", json!({"notifications": {"resourceSubscriptions": [uri]}})),
            ("completion/complete", json!({"ref": {"type": "ref/resource", "uri": uri}})),
        ];
        for (method, params) in requests {
            assert!(
                matches!(call(method, params).await.code(), "NOT_ALLOWED" | "BAD_REQUEST"),
                "{method} {uri}"
            );
        }
    }
    assert_eq!(
        call("resources/read", json!({"uri": "orders://100/receipt"})).await.code(),
        "INVALID_PARAM"
    );
    assert_eq!(
        call("prompts/get", json!({"name": "greet", "arguments": {"tone": "rude"}})).await.code(),
        "INVALID_PARAM"
    );
    assert_eq!(call("prompts/get", json!({"name": "search"})).await.code(), "NOT_ALLOWED");
    assert_eq!(call("tools/call", json!({"name": "greet"})).await.code(), "NOT_ALLOWED");
    for owner in ["null", " [\"boss\"]"] {
        let arguments = json!({"name": "notes", "arguments": {"owner": owner}});
        assert_eq!(call("tools/call", arguments).await.code(), "INVALID_PARAM");
    }
    assert_eq!(upstream.count(), 0);

    for uri in ["file:///docs/a/my%20notes.txt", "orders://99/receipt"] {
        assert_eq!(call("resources/read", json!({"uri": uri})).await.code(), "ok");
    }
    assert_eq!(gateway.last_record().await["args"], json!({"id": 99}));
    assert_eq!(
        call("prompts/get", json!({"name": "greet", "arguments": {"tone": "warm"}})).await.code(),
        "ok"
    );
}

#[tokio::test]
async fn lists_keep_what_the_caller_could_use_at_least_in_part() {
    let each =
        |key: &str, names: &[&str]| names.iter().map(|name| json!({key: name})).collect::<Vec<_>>();
    let everything = json!({
        "resources": each("uri", &["file:///docs/a.txt", "file:///docs/salaries.txt", "file:///etc/passwd"]),
        "resourceTemplates": each("uriTemplate", &["orders://{n}/receipt", "users://{name}/profile", "orders://{n}/card"]),
        "prompts": each("name", &["greet", "search"]),
    });
    let upstream = Upstream::answering(move |request| {
        std::future::ready(result(&request, everything.clone()))
    })
    .await;
    let gateway = library(&upstream).await;
    let expected = json!({
        "resources": each("uri", &["file:///docs/a.txt"]),
        "resourceTemplates": each("uriTemplate", &["orders://{n}/receipt", "users://{name}/profile"]),
        "prompts": each("name", &["greet"]),
    });
    for method in ["resources/list", "resources/templates/list", "prompts/list"] {
        let reply =
            gateway.post("library").by("user").rpc(method, json!({"cursor": "2"})).send().await;
        assert_eq!(reply.json["result"], expected);
    }
}

#[tokio::test]
async fn the_chain_travels_in_meta_both_ways() {
    let upstream = Upstream::holding().await;
    let gateway = library(&upstream).await;
    gateway.post("library").by("user").tool("search", json!({})).start();
    let first = upstream.next().await;
    let baggage = format!("reach.chain={}", first.request.token());
    assert_eq!(first.request.json()["params"]["_meta"]["baggage"], baggage);

    let params = json!({"name": "search", "_meta": {"baggage": format!("team=a,{baggage}")}});
    let onward = gateway.post("library").by("library").rpc("tools/call", params);
    assert_eq!(onward.clone().chain("another").send().await.code(), "BAD_CHAIN");
    assert_eq!(upstream.count(), 1);
    onward.start();
    let second = upstream.next().await.request;
    assert_eq!(
        second.json()["params"]["_meta"]["baggage"],
        format!("reach.chain={},team=a", second.token())
    );
}

#[tokio::test]
async fn a_chain_outlives_a_stream_that_the_client_will_resume() {
    let upstream = Upstream::holding().await;
    let gateway = library(&upstream).await;
    let opening = tokio::spawn(gateway.post("library").by("user").tool("search", json!({})).open());
    let held = upstream.next().await;
    let onward =
        gateway.post("library").by("library").chain(held.request.token()).tool("search", json!({}));
    held.stream().raw("id: 1\ndata:\n\n");
    assert_eq!(opening.await.unwrap().event().await, None);

    let meanwhile = onward.clone().start();
    upstream.next().await.answer(json!({}));
    assert_eq!(meanwhile.await.unwrap().code(), "ok");

    let resuming = tokio::spawn(
        gateway.request("GET", "library").by("user").header("last-event-id", "1").open(),
    );
    upstream
        .next()
        .await
        .stream()
        .raw("data: {\"jsonrpc\": \"2.0\", \"id\": 7, \"result\": {}}\n\n");
    assert_eq!(resuming.await.unwrap().event().await.unwrap()["id"], 7);
    assert_eq!(onward.send().await.code(), "BAD_CHAIN");
    assert_eq!(upstream.count(), 3);
}
