//! HTTP APIs as they are written: lists, brackets, suffixes, slashes, uploads and large ids.

use serde_json::{Value, json};

use crate::support::{Call, Gateway, Upstream};

const POLICY: &str = "agents:
  user: {auth: {token: user-token}, starts_tasks: true}
  api:
    url: URL
    protocol: http
    capabilities:
      search:
        method: GET /search
        params: {tags: {items: string}, ids: {items: integer}, q: string, scope: {items: string}, all: boolean}
        optional: [all, tags, ids, q, scope]
      charge:
        method: POST /charges
        params:
          metadata: {additionalProperties: string}
          expand: {items: string}
          items: {anyOf: [{items: {properties: {quantity: {type: integer, maximum: 5}}}}, {enum: ['']}]}
        optional: [metadata, expand, items]
      update: {method: 'PUT /users/{id}', params: {id: integer, name: string}}
      rename: {method: 'PATCH /labels/{name}', params: {name: string, body.name: string}, optional: body.name}
      own: {method: 'PATCH /teams/{name}', params: {name: string, body.name: string}, optional: body.name}
      message: {method: 'GET /Messages/{Sid}.json', params: {Sid: string}}
      media: {method: 'GET /Messages/{Sid}/Media.json'}
      project: {method: 'GET /projects/{id}'}
      secrets: {method: 'GET /projects/{id}/secrets'}
      file: {method: 'GET /files/{+path}', params: {path: string}}
      upload: {method: POST /uploads}
      bulk: {method: POST /bulk, params: {_body: {items: integer}}}
      refund: {method: 'POST /refunds/{id}'}
      tweet: {method: 'DELETE /tweets/{id}', params: {id: integer}}
grants:
  - from: user
    allow: [api/charge, api/update, api/rename, api/message, api/project, api/upload, api/bulk, api/refund]
  - {from: user, allow: api/search, when: '!(context.args has scope && context.args.scope.contains(\"admin\"))'}
  - {from: user, allow: api/own, when: 'context.args.name == \"mine\"'}
  - {from: user, allow: api/file, when: 'context.args.path like \"docs/*\"'}
  - {from: user, allow: api/tweet, when: context.args.id != 9007199254740992}
rules:
  - {name: once, kind: rate, calls: [api/tweet, api/refund], limit: 1, per: 1h, by: args.id}";

struct Api {
    upstream: Upstream,
    gateway: Gateway,
}

impl Api {
    async fn open(keys: &str) -> Self {
        let upstream = Upstream::always_ok().await;
        let policy = POLICY.replace("URL", &format!("{}\n    {keys}", upstream.url));
        Self { gateway: Gateway::start(&policy).await, upstream }
    }

    fn call(&self, request: &str) -> Call {
        let (verb, target) = request.split_once(' ').unwrap();
        self.gateway.request(verb, &format!("api{target}")).by("user")
    }

    fn typed(&self, request: &str, content_type: &str, body: &str) -> Call {
        self.call(request).body(body.to_owned()).header("content-type", content_type)
    }

    /// Returns what the upstream was asked for.
    async fn passes(&self, call: Call, args: Value) -> String {
        let reply = call.send().await;
        assert_eq!(reply.code(), "ok", "{}", reply.text);
        assert_eq!(self.gateway.last_record().await["args"], args);
        self.upstream.last().target
    }

    async fn refuses(&self, call: Call, code: &str) {
        let (before, reply) = (self.upstream.count(), call.send().await);
        assert_eq!((reply.code(), self.upstream.count()), (code, before), "{}", reply.text);
    }
}

#[tokio::test]
async fn lists_and_objects_in_a_query_or_a_form_have_their_declared_types() {
    let api = Api::open("").await;
    let args = json!({"tags": ["a,b", "c"], "ids": [7], "q": "x;y"});
    let target = api.passes(api.call("GET /search?tags=a,b&tags=c&ids=7&q=x;y"), args).await;
    assert_eq!(target, "/search?tags=a,b&tags=c&ids=7&q=x%3By");
    let target = api
        .passes(api.call("GET /search/?q=100%&all=True"), json!({"q": "100%", "all": true}))
        .await;
    assert_eq!(target, "/search?q=100%25&all=True");
    let form = |body| {
        api.typed("POST /charges", "application/x-www-form-urlencoded; charset=ISO-8859-1", body)
    };
    let body = "metadata[order]=7&expand[]=x&items[0][quantity]=2";
    let args = json!({"metadata": {"order": "7"}, "expand": ["x"], "items": [{"quantity": 2}]});
    api.passes(form(body), args).await;
    assert_eq!(api.upstream.last().body, body);
    api.passes(form("items=&metadata[0]=a"), json!({"items": "", "metadata": {"0": "a"}})).await;

    for (call, code) in [
        (api.call("GET /search?scope=own&scope=admin"), "NOT_ALLOWED"),
        (api.call("GET /search?scope[]=admin"), "NOT_ALLOWED"),
        (api.call("GET /search?scope=own,admin"), "BAD_REQUEST"),
        (api.call("GET /search?scope=own&scope[x]=admin"), "BAD_REQUEST"),
        (api.call("GET /search?scope[]=own&scope=admin"), "BAD_REQUEST"),
        (api.call("GET /search?q=a&q=b"), "BAD_REQUEST"),
        (api.call("GET /search?q[$ne]=a"), "INVALID_PARAM"),
        (form("items[0][quantity]=6"), "INVALID_PARAM"),
        (form("items[0][quantity]=1&items[0][quantity]=6"), "INVALID_PARAM"),
        (form("items[5][quantity]=6"), "INVALID_PARAM"),
        (form(".method=DELETE"), "BAD_REQUEST"),
    ] {
        api.refuses(call, code).await;
    }
}

#[tokio::test]
async fn a_name_may_be_in_the_path_and_the_body() {
    let api = Api::open("").await;
    let user = |id: Value| api.call("PUT /users/7").json(json!({"id": id, "name": "Ann"}));
    api.passes(user(json!(7)), json!({"id": 7, "name": "Ann"})).await;
    api.refuses(user(json!(8)), "BAD_REQUEST").await;
    let rename = |route| api.call(route).json(json!({"name": "theirs"}));
    api.passes(rename("PATCH /labels/old"), json!({"name": "old", "body.name": "theirs"})).await;
    api.refuses(rename("PATCH /teams/mine"), "BAD_REQUEST").await;
}

#[tokio::test]
async fn a_variable_may_have_a_suffix_span_segments_or_hold_an_escaped_slash() {
    let api = Api::open("").await;
    api.passes(api.call("GET /Messages/SM1.json"), json!({"Sid": "SM1"})).await;
    let target =
        api.passes(api.call("GET /files/docs/a%2Fb%7E.md"), json!({"path": "docs/a/b~.md"})).await;
    assert_eq!(target, "/files/docs/a%2Fb~.md");
    api.passes(api.call("GET /projects/C%23%20100%25"), json!({"id": "C# 100%"})).await;
    // FastAPI and Flask would run `/projects/group/app`, which no capability names.
    api.refuses(api.call("GET /projects/group%2Fapp"), "BAD_REQUEST").await;
    api.refuses(api.call("GET /Messages/SM1%3F.json"), "BAD_REQUEST").await;

    let api = Api::open("encoded_slashes: true").await;
    let target =
        api.passes(api.call("GET /projects/group%2Fapp"), json!({"id": "group/app"})).await;
    assert_eq!(target, "/projects/group%2Fapp");
    for (request, code) in [
        ("GET /projects/7%2Fsecrets", "BAD_REQUEST"),
        ("GET /projects/7%2FSecrets%3Bx", "BAD_REQUEST"),
        ("GET /projects/7%252Fsecrets", "BAD_REQUEST"),
        ("GET /Messages/SM1%2FMedia.json", "BAD_REQUEST"),
        ("GET /Messages/SM1.JSON", "BAD_REQUEST"),
        ("GET /files/docs/..%2Fkeys", "BAD_REQUEST"),
        ("GET /files/docs/%2E%2E/keys", "BAD_REQUEST"),
        ("GET /files/docs/..%3B/keys", "BAD_REQUEST"),
        ("GET /files/keys/docs/a", "NOT_ALLOWED"),
        ("GET /files/docs/%2Fa", "BAD_REQUEST"),
    ] {
        api.refuses(api.call(request), code).await;
    }
}

#[tokio::test]
async fn integers_of_64_bits_stay_exact_in_conditions_rules_and_the_log() {
    let api = Api::open("").await;
    let delete = |id: u64| api.call(&format!("DELETE /tweets/{id}"));
    api.refuses(delete(1 << 53), "NOT_ALLOWED").await;
    for id in [(1 << 53) + 1, (1 << 62) + 1, (1 << 62) + 2] {
        api.passes(delete(id), json!({"id": id})).await;
        api.refuses(delete(id), "RATE_LIMITED").await;
    }
    let user =
        api.call(&format!("PUT /users/{}", u64::MAX)).json(json!({"id": u64::MAX, "name": "Ann"}));
    api.passes(user, json!({"id": u64::MAX, "name": "Ann"})).await;
}

#[tokio::test]
async fn a_body_that_is_not_read_passes_only_where_no_decision_needs_it() {
    let api = Api::open("").await;
    api.passes(api.call("POST /bulk").json(json!([1, 2])), json!({"_body": [1, 2]})).await;
    let part =
        |name| format!("--b\r\nContent-Disposition: form-data; name={name}\r\n\r\n1\r\n--b--\r\n");
    let upload = |request, name| api.typed(request, "multipart/form-data; boundary=b", &part(name));
    api.passes(
        upload("POST /uploads", "\"file\"; filename*=a"),
        json!({"_body": "multipart/form-data"}),
    )
    .await;
    for call in [
        upload("POST /uploads", "_method"),
        upload("POST /uploads", r#""_me\thod""#),
        upload("POST /refunds/1", "id"),
        upload("POST /charges", "items"),
        api.call("GET /search").json(json!({"scope": ["own"]})),
        api.typed("POST /refunds/1", "text/plain", r#"{"id": 2}"#),
    ] {
        api.refuses(call, "BAD_REQUEST").await;
    }
    api.refuses(upload("POST /bulk", "a"), "INVALID_PARAM").await;
}
