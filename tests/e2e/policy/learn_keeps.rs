//! What passed in observe mode still passes under the learnt policy, or `learn` says why not.

use serde_json::{Value, json};

use crate::support::{Call, Gateway, Project, Upstream, result};

/// Returns what `learn` said, and a gateway that enforces its file.
async fn learn_and_enforce(gateway: Gateway) -> (String, Gateway) {
    let project = gateway.stop().await;
    let learnt = project.run(&["learn", "--out", "learnt.yaml"]).await;
    learnt.expect(0, "Wrote");
    project.write("reachgate.yaml", &project.read("learnt.yaml"));
    (learnt.text, project.serve().await)
}

fn observing(agents: &str) -> Project {
    let user = "user: {auth: {token: user-token}, starts_tasks: true}";
    Project::new(&format!("mode: observe\nagents:\n  {user}\n{agents}"))
}

#[tokio::test]
async fn ids_lists_and_uploads_of_an_http_api_are_kept() {
    let upstream = Upstream::always_ok().await;
    let routes = "{view: {method: 'GET /customers/{id}'}, file: {method: 'GET /files/{+path}'}}";
    let api = format!("  api: {{url: '{}', protocol: http, capabilities: {routes}}}", upstream.url);
    let gateway = observing(&api).serve().await;
    let send_all = async |gateway: &Gateway| {
        let get = |path: &str| gateway.request("GET", &format!("api/{path}")).by("user");
        for call in [
            get("customers/cus_17"),
            get("customers/0b7e1f6a-52c1-4d0e-9a53-7c1d2e3f4a5b"),
            get("customers/ann.lee@shop.example?tags=a&tags=b&page[size]=2"),
            get("files/docs/a-b.md"),
            get("projects/17/issues?tags=a"),
            gateway
                .post("api/uploads/v1.2_a")
                .by("user")
                .body("<a/>")
                .header("content-type", "text/xml"),
        ] {
            let reply = call.send().await;
            assert_eq!(reply.code(), "ok", "{}", reply.text);
        }
    };
    send_all(&gateway).await;
    // Whether that is safe depends on the server, which one success does not show.
    gateway.request("GET", "api/customers/a%2Fb").by("user").send().await;
    let call = gateway.project.records().await[1]["call"].as_str().unwrap().to_owned();
    let (said, gateway) = learn_and_enforce(gateway).await;
    assert!(
        said.contains("admits 6 of the 7 calls") && said.contains("`encoded_slashes: true`"),
        "{said}"
    );
    gateway.project.run(&["explain", &call]).await.expect(0, "api/view");
    send_all(&gateway).await;
}

async fn files() -> Upstream {
    Upstream::answering(|request| async move {
        let schema = json!({
            "type": "object", "required": ["path"],
            "properties": {"path": {"type": "string"}, "head": {"type": "integer"}, "tail": {"type": "integer"}},
        });
        let answer = match request.json()["method"].as_str() {
            Some("tools/list") => json!({"tools": [{"name": "read", "inputSchema": schema}]}),
            Some("tools/call") if request.json()["params"]["arguments"]["mode"] == "w" => json!({"isError": true}),
            Some("tools/call") => json!({"content": [], "inputRequests": {"1": {"method": "roots/list"}}}),
            _ => json!({"protocolVersion": "2025-11-25"}),
        };
        result(&request, answer)
    })
    .await
}

#[tokio::test]
async fn an_mcp_server_keeps_its_schemas_its_asks_and_its_idle_callers() {
    for lists_tools in [true, false] {
        let upstream = files().await;
        let server = format!("{{url: '{}', protocol: mcp}}", upstream.url);
        let gateway = observing(&format!("  files: {server}\n  unused: {server}")).serve().await;
        let post = |gateway: &Gateway, agent: &str| -> Call { gateway.post(agent).by("user") };
        let read = |gateway: &Gateway, arguments: Value| {
            post(gateway, "files").tool("read", arguments).send()
        };
        post(&gateway, "unused").rpc("initialize", json!({})).send().await;
        if lists_tools {
            post(&gateway, "files").rpc("tools/list", json!({})).send().await;
        }
        read(&gateway, json!({"path": "a", "tail": "5"})).await;
        // The server's refusal of this one must not loosen its schema.
        read(&gateway, json!({"mode": "w"})).await;
        post(&gateway, "files")
            .rpc("resources/subscribe", json!({"uri": "file:///a"}))
            .send()
            .await;

        let before = upstream.count();
        let (said, gateway) = learn_and_enforce(gateway).await;
        assert_eq!(upstream.count(), before, "the gateway has kept the server's list");
        assert!(said.contains("It refuses 1 request, `resources/subscribe`: no grant"), "{said}");
        assert_eq!(said.matches("It refuses").count(), 1, "{said}");
        for (arguments, code) in [
            (json!({"path": "a", "tail": "5"}), "ok"),
            (json!({"path": "b", "head": 2}), "ok"),
            (json!({"head": 2}), "INVALID_PARAM"),
            (json!({"path": "b", "mode": "w"}), "INVALID_PARAM"),
        ] {
            let reply = read(&gateway, arguments).await;
            assert_eq!(reply.code(), code, "{}", reply.text);
        }
        let listed = post(&gateway, "unused").rpc("tools/list", json!({})).send().await;
        assert_eq!(listed.json["result"], json!({"tools": []}));
        assert_eq!(
            post(&gateway, "unused").tool("read", json!({})).send().await.code(),
            "NOT_ALLOWED"
        );
    }
}

const OPENAPI: &str = "openapi: 3.0.3
servers: [{url: URL}]
paths:
  /Accounts/{Sid}.json:
    post:
      requestBody:
        content:
          application/x-www-form-urlencoded:
            schema:
              properties:
                Sid: {type: string}
                seed: {type: integer, minimum: -9223372036854776000, maximum: .inf}
                size: {type: integer, minimum: 0, exclusiveMinimum: true, maximum: 1e400}
                name: {type: string, minLength: -1, format: email}
  /files/{path}:
    get:
      parameters:
        - {name: path, in: path, x-multi-segment: true, schema: {type: string}}
        - {name: 'include[]', in: query, schema: {type: array, items: {enum: [a, b]}}}
        - {name: 'page[size]', in: query, schema: {type: integer}}
        - {name: 'page[after]', in: query, schema: {type: string}}
        - {name: tags, in: query, schema: {type: array, items: {type: integer}}}
        - {name: csv, in: query, explode: false, schema: {type: array, items: {type: integer}}}
        - {name: X-Tenant, in: header}
  /lost: {$ref: other.yaml}
";

#[tokio::test]
async fn init_carries_what_a_document_describes_and_says_what_it_drops() {
    let (upstream, project) = (Upstream::always_ok().await, Project::empty());
    project.write("api.yaml", &OPENAPI.replace("URL", &upstream.url));
    let done = project.run(&["init", "--from", "api=api.yaml", "--listen", "127.0.0.1:0"]).await;
    for text in
        ["`minimum`", "`maximum`", "`minLength`", "`format`", "X-Tenant", "Left out: `/lost`"]
    {
        done.expect(0, text);
    }
    let enforcing = project.read("reachgate.yaml").replace("mode: observe", "mode: enforce");
    project.write(
        "reachgate.yaml",
        &enforcing.replace("grants: []", "grants: {from: user, allow: 'api/*'}"),
    );
    project.write("reachgate.env", "USER_TOKEN=user-token");
    let gateway = project.serve().await;
    let form = |body: &'static str| {
        let call = gateway.post("api/Accounts/AC1.json").body(body);
        call.header("content-type", "application/x-www-form-urlencoded")
    };
    let get = |query: &str| gateway.request("GET", &format!("api/files/a/b?{query}"));
    for (call, code) in [
        (form("Sid=AC2&seed=-9223372036854775808&size=1"), "ok"),
        (form("size=0"), "INVALID_PARAM"),
        (get("include[]=a&include[]=b&page[size]=2&page[after]=x&tags=1&tags=2&csv=1,2"), "ok"),
        (get("include[]=c"), "INVALID_PARAM"),
        (get("page[size]=x"), "INVALID_PARAM"),
    ] {
        let reply = call.by("user").send().await;
        assert_eq!(reply.code(), code, "{}", reply.text);
    }
    assert_eq!(upstream.count(), 2);
}
