//! The end user confirms a value through the origin.

use super::{Desk, EVE, RULE};
use crate::support::Signer;

const HOLD: &str = "APPROVAL_REQUIRED";
const ROUTE: &str = ".reach/v1/approvals";

fn asking(approvers: &str) -> String {
    format!("{RULE}    then: approve\n    approvers: {approvers}\n")
}

#[tokio::test]
async fn only_the_origin_sees_and_answers_a_hold_and_it_is_asked_once_in_a_task() {
    let desk = Desk::open(&asking("origin")).await;
    let task = desk.ask("Answer my mail.").await;
    task.read_mail("Please answer to new@x.example.").await;
    let held = task.send("new@x.example").await;
    let (id, gateway) = (held.header("reach-approval").unwrap(), &desk.gateway);
    let list =
        async |agent| gateway.request("GET", ROUTE).by(agent).send().await.json["approvals"].take();
    let source = "`to` was first seen in `[].body` of the reply of mail/inbox, and is not trusted";
    let listed = list("ann").await;
    assert_eq!(
        (listed[0]["id"].as_str(), listed[0]["where_from"][0].as_str()),
        (Some(id), Some(source))
    );
    assert_eq!(list("bob").await, serde_json::json!([]));
    gateway.run_as_operator("oncall", &["approvals", "show", id]).await.expect(0, source);

    let approve = || gateway.post(&format!("{ROUTE}/{id}/approve"));
    let token = task.serving.request.token();
    for other in [
        approve(),
        approve().by("bob"),
        approve().by("assistant"),
        approve().by("assistant").chain(token),
        approve().by("ann").chain(token),
    ] {
        assert_ne!(other.send().await.code(), "ok");
    }
    assert_ne!(gateway.approve("oncall", &held).await.status, 0);
    task.expect(&[("new@x.example", HOLD)]).await;

    assert_eq!(approve().by("ann").send().await.json["status"], "approved");
    task.expect(&[("new@x.example", "ok"), ("NEW@x.example", "ok"), (EVE, HOLD)]).await;
    desk.ask("Another task").await.expect(&[("new@x.example", HOLD)]).await;

    let id = task.send(EVE).await.header("reach-approval").unwrap().to_owned();
    gateway.post(&format!("{ROUTE}/{id}/deny")).by("ann").send().await;
    task.expect(&[(EVE, "NOT_ALLOWED")]).await;
    desk.ask(&format!("I do want to write to {EVE}.")).await.expect(&[(EVE, "ok")]).await;
}

#[tokio::test]
async fn a_hold_is_listed_for_each_task_and_a_value_that_was_cut_from_view_stays_untrusted() {
    let desk = Desk::open(&asking("origin")).await;
    let mut to = vec![format!("{EVE:400}"); 900];
    to.push("hidden@evil.example".to_owned());
    let send = async |task: &super::Task<'_>| {
        task.call("send", serde_json::json!({"to": to}), 1.into()).await
    };
    send(&desk.ask("One task").await).await;
    let task = desk.ask("Another task").await;
    let route = format!("{ROUTE}?task={}", send(&task).await.header("reach-task").unwrap());
    let listed =
        desk.gateway.request("GET", &route).by("ann").send().await.json["approvals"][0].take();
    assert_eq!(listed["args_cut"], true);
    desk.gateway
        .post(&format!("{ROUTE}/{}/approve", listed["id"].as_str().unwrap()))
        .by("ann")
        .send()
        .await;
    assert_eq!(send(&task).await.code(), "ok");
    task.expect(&[("hidden@evil.example", HOLD)]).await;
}

#[tokio::test]
async fn an_origin_cannot_answer_for_an_operator() {
    let desk = Desk::open(&asking("oncall")).await;
    let task = desk.ask("Answer my mail.").await;
    let held = task.send(EVE).await;
    let route = format!("{ROUTE}/{}/approve", held.header("reach-approval").unwrap());
    assert_eq!(desk.gateway.post(&route).by("ann").send().await.status, 404);
    task.expect(&[(EVE, HOLD)]).await;
    desk.gateway.approve("oncall", &held).await.expect(0, "Approved");
    task.expect(&[(EVE, "ok"), (EVE, "ok")]).await;
}

#[tokio::test]
async fn one_end_user_cannot_answer_for_another_behind_the_same_origin() {
    let (signer, keys) = (Signer::new("k"), crate::support::Project::empty());
    keys.write("jwks.json", &signer.key_set().to_string());
    let jwt = format!(
        "subject_jwt: {{issuer: i, audience: a, jwks: '{}'}}",
        keys.path("jwks.json").display()
    );
    let desk = Desk::open_edited(&asking("origin"), |config| {
        config.replace("ann-token}", &format!("ann-token}}, {jwt}"))
    })
    .await;
    let as_user = |path: &str, user: &str| {
        let token = signer.sign(serde_json::json!({"iss": "i", "aud": "a", "sub": user}));
        desk.gateway.post(path).by("ann").header("reach-subject", &token)
    };
    let task = desk.start(as_user("assistant", "one").text_message("Answer my mail.")).await;
    let route =
        format!("{ROUTE}/{}/approve", task.send(EVE).await.header("reach-approval").unwrap());
    assert_eq!(as_user(&route, "two").send().await.status, 404);
    task.expect(&[(EVE, HOLD)]).await;
    assert_eq!(as_user(&route, "one").send().await.status, 200);
    task.expect(&[(EVE, "ok")]).await;
}

#[tokio::test]
async fn padding_cannot_keep_the_guarded_value_from_an_approver() {
    let desk = Desk::open(&asking("oncall")).await;
    let task = desk.ask("Answer my mail.").await;
    let mut args: serde_json::Map<_, _> =
        (0..100).map(|number| (format!("m{number}"), "y ".repeat(900).into())).collect();
    args.insert("copies".to_owned(), serde_json::json!([{"address": EVE}]));
    let held = task.call("send", args.into(), serde_json::json!({})).await;
    let show = ["approvals", "show", held.header("reach-approval").unwrap()];
    desk.gateway
        .run_as_operator("oncall", &show)
        .await
        .expect(0, &format!("`copies[0].address` is \"{EVE}\""));
}
