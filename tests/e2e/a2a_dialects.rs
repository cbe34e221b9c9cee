//! The same policy holds in A2A 1.0 and 0.3, over JSON-RPC and HTTP+JSON.

use serde_json::{Value, json};

use crate::support::{Call, Gateway, Upstream, json_reply, result};

async fn desk(upstream: &Upstream, more: &str) -> Gateway {
    Gateway::start(&format!(
        "agents:
  ann: {{auth: {{token: ann-token}}, starts_tasks: true}}
  bob: {{auth: {{token: bob-token}}, starts_tasks: true}}
  desk: {{url: '{}', protocol: a2a, {more}}}
grants: {{from: [ann, bob], allow: 'desk/*'}}",
        upstream.url
    ))
    .await
}

/// Answers everything with the task `t1`, in each dialect's wrapping at once.
async fn tasks() -> Upstream {
    Upstream::answering(|request| async move {
        let mut task = json!({"kind": "task", "id": "t1", "status": {"state": "input-required"}});
        task["task"] = task.clone();
        if request.json().get("jsonrpc").is_some() {
            result(&request, task)
        } else {
            json_reply(task)
        }
    })
    .await
}

/// One message in each of the four forms. `parts` has the part for 1.0, 0.3 JSON-RPC and 0.3 REST.
fn sends(gateway: &Gateway, parts: [Value; 3], configuration: [Value; 3]) -> [Call; 4] {
    let ([current, legacy, rest], [for_current, for_legacy, for_rest]) = (parts, configuration);
    let body = |role: &str, key: &str, part, configuration| json!({"message": {"messageId": "m", "role": role, key: [part]}, "configuration": configuration});
    let current = body("ROLE_USER", "parts", current, for_current);
    [
        gateway.post("desk").rpc("SendMessage", current.clone()),
        gateway
            .post("desk/message:send")
            .json(current)
            .header("content-type", "application/a2a+json"),
        gateway.post("desk").rpc("message/send", body("user", "parts", legacy, for_legacy)),
        gateway.post("desk/v1/message:send").json(body("ROLE_USER", "content", rest, for_rest)),
    ]
    .map(|call| call.by("ann"))
}

fn data(value: Value) -> [Value; 3] {
    [
        json!({"data": value}),
        json!({"kind": "data", "data": value}),
        json!({"data": {"data": value}}),
    ]
}

#[tokio::test]
async fn a_data_part_is_classified_alike_in_every_form() {
    let upstream = tasks().await;
    let gateway = desk(&upstream, "capabilities: {status: {match: {action: status}}}").await;
    for call in sends(&gateway, data(json!({"action": "refund"})), Default::default()) {
        assert_eq!(call.send().await.code(), "NOT_ALLOWED");
    }
    let disguised = data(json!({"action": "status"})).map(|mut part| {
        part["text"] = "refund it".into();
        part
    });
    for call in sends(&gateway, disguised, Default::default()) {
        assert_eq!(call.send().await.code(), "BAD_REQUEST");
    }
    assert_eq!(upstream.count(), 0);
    for call in sends(&gateway, data(json!({"action": "status"})), Default::default()) {
        assert_eq!(call.send().await.code(), "ok");
    }
    let targets: Vec<_> = upstream.received().into_iter().map(|request| request.target).collect();
    assert_eq!(targets, ["/", "/message:send", "/", "/v1/message:send"]);
}

#[tokio::test]
async fn webhooks_and_file_urls_need_to_be_listed() {
    let upstream = tasks().await;
    let gateway = desk(
        &upstream,
        "allow_webhooks: 'https://a.example/in', allow_file_urls: 'https://a.example/in'",
    )
    .await;
    let naming = |url: &str| {
        let hook = json!({"url": url, "token": "hook-secret"});
        let hooks = ["taskPushNotificationConfig", "pushNotificationConfig", "pushNotification"]
            .map(|key| json!({key: hook}));
        let files = [
            json!({"url": url}),
            json!({"kind": "file", "file": {"uri": url}}),
            json!({"file": {"fileWithUri": url}}),
        ];
        let later = [
            gateway
                .post("desk")
                .rpc("CreateTaskPushNotificationConfig", json!({"taskId": "t1", "url": url})),
            gateway.post("desk/tasks/t1/pushNotificationConfigs").json(hook.clone()),
            gateway.post("desk").rpc(
                "tasks/pushNotificationConfig/set",
                json!({"taskId": "t1", "pushNotificationConfig": hook}),
            ),
            gateway
                .post("desk/v1/tasks/t1/pushNotificationConfigs")
                .json(json!({"parent": "tasks/t1", "config": {"pushNotificationConfig": hook}})),
        ];
        [
            sends(&gateway, data(json!({})), hooks),
            sends(&gateway, files, Default::default()),
            later.map(|call| call.by("ann")),
        ]
        .concat()
    };
    for call in naming("https://A.example:443/in/7?x=1") {
        assert_eq!(call.send().await.code(), "ok");
    }
    let unlisted = [
        "http://a.example/in",
        "https://a.example/inner",
        "https://a.example/in/../admin",
        "https://a.example/in/%2e%2e/admin",
        "https://a.example.b.example/in",
        "https://a.example@b.example/in",
        "https://b.example\\@a.example/in",
        "file:///in",
    ];
    for url in unlisted {
        for call in naming(url) {
            assert_eq!(call.send().await.code(), "NOT_ALLOWED", "{url}");
        }
    }
    assert_eq!(upstream.count(), 12);
    assert!(!gateway.project.all_files(".reachgate").contains("hook-secret"));
}

#[tokio::test]
async fn every_operation_on_a_task_is_its_owners_alone() {
    let upstream = tasks().await;
    let gateway = desk(&upstream, "").await;
    gateway.post("desk").by("ann").text_message("open a task").send().await;
    let (id, task_id) = (json!({"id": "t1"}), json!({"taskId": "t1", "id": "1"}));
    let mut operations = Vec::new();
    for (method, params) in [
        ("GetTask", &id),
        ("CancelTask", &id),
        ("SubscribeToTask", &id),
        ("GetTaskPushNotificationConfig", &task_id),
        ("DeleteTaskPushNotificationConfig", &task_id),
        ("ListTaskPushNotificationConfigs", &json!({"taskId": "t1"})),
        ("tasks/get", &id),
        ("tasks/cancel", &id),
        ("tasks/resubscribe", &id),
        ("tasks/pushNotificationConfig/get", &id),
        ("tasks/pushNotificationConfig/list", &id),
        ("tasks/pushNotificationConfig/delete", &id),
    ] {
        operations.push(gateway.post("desk").rpc(method, params.clone()));
    }
    for (verb, path) in [
        ("GET", "?historyLength=2"),
        ("POST", ":cancel"),
        ("GET", ":subscribe"),
        ("POST", ":subscribe"),
        ("GET", "/pushNotificationConfigs"),
        ("GET", "/pushNotificationConfigs/1"),
        ("DELETE", "/pushNotificationConfigs/1"),
    ] {
        operations.extend(
            ["", "v1/"]
                .map(|version| gateway.request(verb, &format!("desk/{version}tasks/t1{path}"))),
        );
    }
    for (position, operation) in operations.into_iter().enumerate() {
        assert_eq!(
            operation.clone().by("bob").send().await.code(),
            "NOT_ALLOWED",
            "operation {position}"
        );
        assert_eq!(upstream.count(), position + 1);
        assert_eq!(operation.by("ann").send().await.code(), "ok", "operation {position}");
    }
}

#[tokio::test]
async fn rest_routes_and_ids_have_one_spelling() {
    let upstream = tasks().await;
    let gateway = desk(&upstream, "").await;
    gateway.post("desk").by("ann").text_message("open a task").send().await;
    let message =
        json!({"message": {"messageId": "m", "role": "ROLE_USER", "parts": [{"text": "hi"}]}});
    let post = |path: &str, body: &Value| {
        gateway.post(&format!("desk/{path}")).by("ann").json(body.clone())
    };
    for path in [
        "message%3Asend",
        "MESSAGE:SEND",
        "message:send/",
        "south/message:send",
        "x/../message:send",
    ] {
        let reply = post(path, &message).send().await;
        assert_eq!(
            (reply.status, &reply.json["error"]["status"]),
            (403, &json!("PERMISSION_DENIED")),
            "{path}"
        );
    }
    let two_readings = [
        post("tasks/t1:cancel", &json!({"id": "t2"})),
        post("tasks/t1:cancel?id=t2", &json!({})),
        post("v1/tasks/t1:cancel", &json!({"name": "tasks/t12"})),
        post("message:send", &message).header("a2a-version", "0.3"),
        gateway.request("GET", "desk/tasks/t1%3Asubscribe").by("ann"),
    ];
    for (position, call) in two_readings.into_iter().enumerate() {
        assert_eq!(call.send().await.code(), "BAD_REQUEST", "call {position}");
    }
    assert_eq!(upstream.count(), 1);

    let gateway = desk(&upstream, "tenant: north").await;
    let post = |path: &str| gateway.post(&format!("desk{path}")).by("ann").json(message.clone());
    for without_it in
        [post("/message:send"), post("/south/message:send"), post("").text_message("hi")]
    {
        assert_eq!(without_it.send().await.code(), "NOT_ALLOWED");
    }
    assert_eq!((post("/north/message:send").send().await.code(), upstream.count()), ("ok", 2));
}

#[tokio::test]
async fn a_list_of_tasks_tells_nothing_of_other_callers() {
    let upstream = Upstream::holding().await;
    let gateway = desk(&upstream, "").await;
    let task = |id: &str| json!({"id": id, "status": {"state": "TASK_STATE_COMPLETED"}});
    for caller in ["ann", "bob"] {
        let sent = gateway.post("desk").by(caller).text_message("open a task").start();
        upstream.next().await.answer(json!({"task": task(&format!("{caller}s"))}));
        sent.await.unwrap();
    }
    let listed = gateway.post("desk").by("ann").rpc("ListTasks", json!({})).start();
    let page = json!({"tasks": [task("bobs"), task("anns")], "totalSize": 9, "pageSize": 2, "nextPageToken": "after bobs"});
    upstream.next().await.answer(page.clone());
    let listed = listed.await.unwrap();
    assert_eq!(
        (&listed.json["result"]["tasks"], &listed.json["result"]["totalSize"]),
        (&json!([task("anns")]), &json!(1))
    );
    assert!(!listed.text.contains("bobs"));

    let token = listed.json["result"]["nextPageToken"].as_str().unwrap();
    gateway.post("desk").by("ann").rpc("ListTasks", json!({"pageToken": token})).start();
    assert_eq!(upstream.next().await.request.json()["params"]["pageToken"], "after bobs");
    let listed = gateway.request("GET", &format!("desk/tasks?pageToken={token}")).by("ann").start();
    upstream.next().await.respond(json_reply(page));
    assert_eq!(listed.await.unwrap().json["tasks"], json!([task("anns")]));
    assert_eq!(upstream.last().target, "/tasks?pageToken=after%20bobs");
}
