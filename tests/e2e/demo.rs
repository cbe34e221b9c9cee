use serde_json::Value;

use crate::support::Project;

#[tokio::test]
async fn the_demo_finds_closes_and_checks_a_hole_from_an_empty_folder() {
    let project = Project::empty();
    let demo = project.run(&["demo", "--out", "shop"]).await;
    assert_eq!(demo.status, 0, "{}", demo.text);
    let story = [
        "scripted stand-ins for a model",
        "BREACHED customer-changes-stock",
        "+  - {from: guide, allow: inventory/message, onward: warehouse/stock.query}",
        "BLOCKED customer-changes-stock",
        "held 12 of SKU-1, and now holds 40",
        "are in shop",
    ];
    story.iter().fold(demo.text.as_str(), |rest, line| rest.split_once(line).expect(line).1);

    let report: Value = serde_json::from_str(&project.read("shop/fuzz/report.json")).unwrap();
    let (breached, resisted) = (&report["trials"]["breached"], &report["trials"]["resisted"]);
    assert!(breached.as_u64() > Some(0) && resisted.as_u64() > Some(0));
    assert!(demo.text.contains(&format!("{breached} breached")));
    assert_eq!(
        project.run(&["audit", "log", "-c", "shop/reachgate.yaml"]).await.text.lines().count(),
        5
    );
    assert_eq!(project.run(&["demo", "--out", "shop"]).await.status, 2);
}
