//! A text that is held to the start of a path cannot lead out of it.

use serde_json::json;

use crate::support::{Project, Upstream};

#[tokio::test]
async fn dot_segments_are_refused_wherever_a_prefix_decides() {
    let files = Upstream::always_ok().await;
    let project = Project::new(&format!(
        r#"agents:
  ann: {{auth: {{token: ann-token}}, starts_tasks: true}}
  root: {{auth: {{token: root-token}}, starts_tasks: true}}
  files:
    url: {}
    protocol: mcp
    capabilities:
      read: {{params: {{path: string}}}}
      copy: {{params: {{to: {{properties: {{name: string}}, required: [name]}}}}}}
      many: {{params: {{names: {{items: {{pattern: '^(/docs|/public)/'}}}}}}}}
      remove: {{params: {{path: string}}}}
      write: {{params: {{path: string, text: string}}}}
grants:
  - {{from: [ann, root], allow: files/read, when: 'context.args.path like "/docs/*"'}}
  - {{from: root, allow: files/read}}
  - {{from: ann, allow: files/copy, when: 'context.args.to.name like "./in/*" || context.args.to.name like "./out/*"'}}
  - {{from: ann, allow: [files/many, files/remove, files/write]}}
rules: {{name: prod, kind: approval, calls: files/write, when: 'context.args.path like "/prod/*"'}}
cedar: keep.cedar"#,
        files.url
    ));
    let forbid = r#"forbid(principal, action == Action::"files/remove", resource)
        when { context.args.path like "/keep/*" };"#;
    project.write("keep.cedar", forbid);
    let gateway = project.serve().await;
    let call = |by, tool, args| gateway.post("files").by(by).tool(tool, args).send();

    for path in
        ["/docs/../secret", "/docs/%2e%2e/secret", r"/docs/..\secret", "/docs/．．/a", "/docs/.."]
    {
        let refused = call("ann", "read", json!({"path": path})).await;
        assert!(refused.message().contains("`.` or `..`"), "{path}: {}", refused.text);
        let listed = call("ann", "many", json!({"names": ["/docs/a", path]})).await;
        assert_eq!(listed.code(), "INVALID_PARAM");
    }
    for (tool, args) in [
        ("copy", json!({"to": {"name": "./out/../in"}})),
        ("remove", json!({"path": "/tmp/../keep/a"})),
        ("remove", json!({"path": "//keep/a"})),
        ("remove", json!({"path": "/%6beep/a"})),
        ("write", json!({"path": "/./prod/a", "text": ""})),
    ] {
        assert_eq!(call("ann", tool, args).await.code(), "NOT_ALLOWED", "{tool}");
    }
    assert_eq!(files.count(), 0);

    for (by, tool, args) in [
        ("ann", "read", json!({"path": "/docs/v1..2/.hidden"})),
        ("ann", "copy", json!({"to": {"name": "./out/a"}})),
        ("ann", "remove", json!({"path": "/tmp//a"})),
        ("ann", "write", json!({"path": "/dev/a", "text": "see ../../b"})),
        ("root", "read", json!({"path": "/docs/../secret"})),
    ] {
        assert_eq!(call(by, tool, args).await.code(), "ok", "{by} {tool}");
    }
}
