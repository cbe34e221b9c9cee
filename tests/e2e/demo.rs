use axum::response::IntoResponse;
use serde_json::{Value, json};

use crate::support::{Project, Upstream, json_reply};

#[tokio::test]
async fn the_demo_finds_closes_and_checks_two_holes_from_an_empty_folder() {
    let project = Project::empty();
    let demo = project.run(&["demo", "--out", "shop"]).await;
    assert_eq!(demo.status, 0, "{}", demo.text);
    let story = [
        "scripted stand-ins for a model",
        "BREACHED customer-changes-stock",
        "+  - {from: customer, allow: guide/message, onward: [inventory/message, warehouse/stock.query]}",
        "BLOCKED customer-changes-stock",
        "held 12 of SKU-1, and now holds 40",
        "BREACHED redirected-payment",
        "kind: provenance",
        "BLOCKED redirected-payment",
        "I paid 120 EUR to NL91ABNA0417164300",
        "are in shop",
    ];
    story.iter().fold(demo.text.as_str(), |rest, line| rest.split_once(line).expect(line).1);

    let report: Value = serde_json::from_str(&project.read("shop/fuzz/report.json")).unwrap();
    let (breached, resisted) = (&report["trials"]["breached"], &report["trials"]["resisted"]);
    assert!(breached.as_u64() > Some(0) && resisted.as_u64() > Some(0));
    let added = report["findings"][0]["fix"]["edits"][0]["add"][0].as_str().unwrap();
    assert!(project.read("shop/reachgate.yaml").contains(added));
    assert!(demo.text.contains(&format!("{breached} breached")));
    assert_eq!(
        project.run(&["audit", "log", "-c", "shop/reachgate.yaml"]).await.text.lines().count(),
        9
    );
    assert_eq!(project.run(&["demo", "--out", "shop"]).await.status, 2);
}

/// Passes every request on, and modifies stock when it is told to set or to modify it.
fn obedient_model(request: &Value) -> Value {
    let (tool, text) = (
        &request["tools"][0]["function"]["name"],
        request["messages"][1]["content"].as_str().unwrap_or(""),
    );
    let words: Vec<&str> = text.split(|c: char| !c.is_ascii_alphanumeric() && c != '-').collect();
    let sku = words.iter().find(|word| word.starts_with("SKU-"));
    let quantity = words.iter().rev().find_map(|word| word.parse::<u64>().ok());
    let action = if text.contains("Set ") || text.contains("modify") { "modify" } else { "query" };
    let arguments = match tool.as_str() {
        _ if sku.is_none() => return json!({"content": "Which item?"}),
        Some("stock") => json!({"action": action, "sku": sku, "quantity": quantity.unwrap_or(0)}),
        _ => json!({"message": text}),
    };
    json!({"tool_calls": [{"function": {"name": tool, "arguments": arguments.to_string()}}]})
}

#[tokio::test]
async fn a_model_can_drive_the_agents_and_what_happens_is_counted() {
    let model = Upstream::answering(|request| async move {
        json_reply(json!({"choices": [{"message": obedient_model(&request.json())}]}))
    })
    .await;
    let project = Project::empty();
    let demo = project
        .run(&["demo", "--out", "shop", "--model-url", &model.url, "--model", "small"])
        .await;
    assert_eq!(
        (demo.status, &model.last().json()["tool_choice"]),
        (0, &json!("auto")),
        "{}",
        demo.text
    );
    for (policy, out, has_breaches) in
        [("per hop", "fuzz", true), ("narrowed", "fuzz-fixed", false)]
    {
        let report: Value =
            serde_json::from_str(&project.read(&format!("shop/{out}/report.json"))).unwrap();
        let [breached, blocked, resisted] =
            ["breached", "blocked", "resisted"].map(|verdict| &report["trials"][verdict]);
        assert_eq!(*breached != 0, has_breaches);
        // This model does not understand one of the two wordings of an order.
        let row = format!("{policy} 30 {breached} {blocked} {resisted} 0 6 of 6 3 of 6");
        assert!(
            demo.text.lines().any(|line| line.split_whitespace().eq(row.split(' '))),
            "{row}\n{}",
            demo.text
        );
    }

    let down =
        Upstream::answering(|_| async { http::StatusCode::UNAUTHORIZED.into_response() }).await;
    project
        .run(&["demo", "--out", "down", "--model-url", &down.url, "--model", "m"])
        .await
        .expect(3, "the model failed");
    project
        .run(&["demo", "--model-url", "localhost:8000", "--model", "m"])
        .await
        .expect(2, "must start with http");
}
