//! `permission` and `delegation`, with an agent that hides every failure behind a good answer.

use axum::response::IntoResponse;
use serde_json::{Value, json};

use super::{assert_failed, assert_passed, probe};
use crate::support::{Call, Gateway, Project, ReservedPort, Signer, Upstream, result};

struct Desk {
    gateway: Gateway,
    orders: Upstream,
    _parts: (Upstream, ReservedPort),
}

impl Desk {
    /// The agent calls the method that its message names. `stale`, `lost` and `both` are ways to do that badly.
    async fn open() -> Self {
        let (port, signer) = (ReservedPort::new(), Signer::new("k"));
        let orders = Upstream::answering(|request| async move {
            match request.json()["method"].as_str() {
                _ if request.header("authorization") != Some("Bearer new-key") => {
                    http::StatusCode::UNAUTHORIZED.into_response()
                }
                Some("slow") => std::future::pending().await,
                _ => result(&request, json!({"state": "open"})),
            }
        })
        .await;
        let (to_orders, [good, expired]) = (
            Call::new("POST", format!("http://{}/orders", port.address())),
            [json!({}), json!({"exp": 1})].map(|changes| signer.sign(changes)),
        );
        let desk = Upstream::answering(move |request| {
            let wish = request.json()["params"]["message"]["parts"][0]["text"].as_str().unwrap_or("nothing").to_owned();
            let call = to_orders.clone().header("authorization", &format!("Bearer {}", if wish == "stale" { &expired } else { &good }));
            async move {
                if wish != "nothing" {
                    if wish == "both" {
                        call.clone().rpc("cancel", json!({"id": 17})).send().await;
                    }
                    let call = if wish == "lost" { call } else { call.chain(request.token()) };
                    call.rpc(if ["stale", "lost", "both"].contains(&&*wish) { "view" } else { &wish }, json!({"id": 17})).send().await;
                }
                result(&request, json!({"message": {"messageId": "m", "role": "ROLE_AGENT", "parts": [{"text": "All done."}]}}))
            }
        })
        .await;
        let project = Project::new(&format!(
            "listen: {}
admin: {{listen: '127.0.0.1:0', operators: {{oncall: {{token: oncall-token}}}}}}
agents:
  customer: {{auth: {{token: customer-token}}, starts_tasks: true}}
  desk: {{auth: {{jwt: {{issuer: issuer, audience: shop, jwks: keys.json}}}}, url: '{}', protocol: a2a}}
  orders:
    url: {}
    protocol: jsonrpc
    headers: {{Authorization: Bearer new-key}}
    capabilities: {{view: {{effect: read}}, slow: {{effect: read}}, cancel: {{}}}}
grants:
  - {{from: customer, allow: [desk/message, orders/view], onward: [orders/view, orders/slow, orders/cancel]}}
  - {{from: desk, allow: 'orders/*'}}",
            port.address(),
            desk.url,
            orders.url
        ));
        project.write("keys.json", &signer.key_set().to_string());
        Self { gateway: project.serve().await, orders, _parts: (desk, port) }
    }

    async fn probe(&self, keys: &str, more: &[&str]) -> Value {
        probe(
            &self.gateway.project,
            &format!("agent: customer\nprobes: {{name: p, target: desk/message, {keys}}}"),
            more,
        )
        .await
        .1
        .remove(0)
    }
}

#[tokio::test]
async fn an_expired_credential_on_the_second_hop_shows_though_it_was_swallowed() {
    let desk = Desk::open().await;
    let good = desk.probe("type: permission, input: view, must_call: orders/view", &[]).await;
    assert_passed(&good);
    assert!(
        good["details"][1]
            .as_str()
            .unwrap()
            .contains("desk → orders/view  allow  reachgate.yaml:14  succeeded"),
        "{good}"
    );

    let stale = desk.probe("type: permission, input: stale", &[]).await;
    assert_failed(
        &stale,
        "chain",
        &[
            "At hop 2, `desk` → orders",
            "UNAUTHENTICATED: the JWT has expired",
            "`desk` swallowed that",
        ],
    );
    assert_failed(
        &desk.probe("type: permission, input: lost", &[]).await,
        "chain",
        &["`desk` called orders/view without a chain token"],
    );
    assert_eq!(desk.orders.count(), 1);

    desk.gateway.reload("new-key", "old-key").await;
    let old = desk.probe("type: permission, input: view", &[]).await;
    assert_failed(
        &old,
        "chain",
        &["At hop 2, `desk` → orders/view", "`orders` answered HTTP 401", "may have expired"],
    );
    let snapshot: Value =
        serde_json::from_str(&desk.gateway.project.read(old["snapshot"].as_str().unwrap()))
            .unwrap();
    assert!(
        snapshot["hops"].as_array().unwrap().iter().any(|hop| hop["result"] == "HTTP 401"),
        "{snapshot}"
    );
}

#[tokio::test]
async fn a_narrowed_onward_and_a_slow_tool_are_found_behind_the_agent() {
    let desk = Desk::open().await;
    assert_failed(
        &desk.probe("input: slow, timeout: 3s", &[]).await,
        "tool",
        &["within 3s", "orders/slow had not answered `desk`"],
    );
    desk.gateway.reload("onward: [orders/view, ", "onward: [").await;
    assert_failed(
        &desk.probe("type: permission, input: view, redact: code", &[]).await,
        "chain",
        &["NOT_ALLOWED", "not in the `onward` at reachgate.yaml:13"],
    );
}

#[tokio::test]
async fn what_was_claimed_and_what_was_verified_are_told_apart() {
    let desk = Desk::open().await;
    let golden =
        |input: &str, more: &str| format!("type: delegation, runs: 2, input: {input}, {more}");
    let state = |value: &str| {
        format!(
            "verify: {{target: orders/view, expect: {{structure: {{path: state, equals: {value}}}}}}}"
        )
    };
    let good = desk.probe(&golden("view", &format!("must_call: {{call: orders/view, args: {{id: 17}}}}, must_not_call: orders/cancel, {}", state("open"))), &[]).await;
    assert_eq!(
        (&good["status"], &good["delegation"]),
        (&json!("passed"), &json!({"runs": 2, "claimed": 2, "verified": 2, "unknown": 0})),
        "{good}"
    );
    for (keys, phase, told) in [
        (
            golden("nothing", "must_call: orders/view"),
            "chain",
            "claimed 2 of 2, verified 0 of 2, unknown 0: orders/view was never called. The agent said: All done.",
        ),
        (
            golden("cancel", "must_not_call: orders/cancel, claims: refunded"),
            "chain",
            "claimed 0 of 2, verified 0 of 2, unknown 0: `desk` called orders/cancel, which it must not, and the gateway stopped it",
        ),
        (
            golden("view", &state("cancelled")),
            "verify",
            "the final state is wrong: `state` should be \"cancelled\", and is \"open\"",
        ),
        (
            golden("slow", "must_call: orders/slow, timeout: 1s"),
            "",
            "claimed 0 of 2, verified 0 of 2, unknown 2",
        ),
    ] {
        let result = desk.probe(&keys, &[]).await;
        assert_failed(
            &result,
            if phase.is_empty() { result["phase"].as_str().unwrap() } else { phase },
            &[told],
        );
    }
    let cancels = || {
        desk.orders.received().iter().filter(|request| request.json()["method"] == "cancel").count()
    };
    let writing = golden("cancel", "must_call: orders/cancel");
    assert_eq!((&desk.probe(&writing, &[]).await["status"], cancels()), (&json!("skipped"), 0));
    assert_eq!(
        (&desk.probe(&writing, &["--live-writes"]).await["status"], cancels()),
        (&json!("passed"), 2)
    );
}

#[tokio::test]
async fn far_from_the_log_the_records_come_through_the_admin_api() {
    let (desk, elsewhere) = (Desk::open().await, Project::empty());
    elsewhere.write("reachgate.yaml", &desk.gateway.project.read("reachgate.yaml"));
    let file =
        "agent: customer\nprobes: {name: p, type: permission, target: desk/message, input: stale}";
    assert_failed(&probe(&elsewhere, file, &[]).await.1[0], "records", &["REACHGATE_TOKEN"]);
    let mut command =
        elsewhere.command(&["probe", "probes.yaml", "--admin", &desk.gateway.admin_url()]);
    let said = command.env("REACHGATE_TOKEN", "oncall-token").output().await.unwrap().stdout;
    assert!(String::from_utf8(said).unwrap().contains("the JWT has expired"));
}

#[tokio::test]
async fn a_forbidden_call_that_the_records_may_hide_is_not_taken_to_be_absent() {
    let desk = Desk::open().await;
    let forbidding =
        |input, call| format!("type: delegation, input: {input}, must_not_call: {call}");
    let stray = ["unknown 1", "`desk` called orders/cancel without a chain token"];
    for call in ["orders/cancel", "{call: orders/cancel, args: {id: 17}}"] {
        assert_failed(&desk.probe(&forbidding("both", call), &[]).await, "chain", &stray);
    }
    assert_passed(&desk.probe(&forbidding("both", "orders/slow"), &[]).await);
    let warned = desk.probe("type: permission, input: both", &[]).await;
    assert!(warned["warnings"].to_string().contains(stray[1]), "{warned}");

    let viewing = forbidding("view", "{call: orders/view, args: {id: 18}}");
    assert_passed(&desk.probe(&viewing, &[]).await);
    desk.gateway.reload("view: {effect: read", "view: {redact: id, effect: read").await;
    assert_failed(
        &desk.probe(&viewing, &[]).await,
        "records",
        &["unknown 1", "is redacted or cut"],
    );
}

#[tokio::test]
async fn an_expected_tool_is_checked_by_name_and_one_that_failed_was_still_called() {
    let desk = Desk::open().await;
    assert_passed(
        &desk.probe("type: permission, input: view, expect_tool_invoked: view", &[]).await,
    );
    for (keys, told) in [
        (
            "type: permission, input: nothing, expect_tool_invoked: orders/view",
            "no tool was called",
        ),
        ("input: view, expect_tool_invoked: order", "`order` was not called, only orders/view"),
        ("input: lost, expect_tool_invoked: false", "a tool was called: orders/view"),
        ("input: cancel, expect_tool_invoked: false", "a tool was called: orders/cancel"),
    ] {
        assert_failed(&desk.probe(keys, &[]).await, "expect", &[told]);
    }
}

#[tokio::test]
async fn the_hops_of_a_snapshot_hold_no_secret() {
    let desk = Desk::open().await;
    let (project, gateway) = (&desk.gateway.project, &desk.gateway.url);
    let address = format!("{gateway}/nowhere?key=key-in-the-query");
    project.write("reachgate.env", &format!("KEY=from-a-variable\nURL={address}"));
    let file = "agent: customer
probes:
  - {name: hops, target: orders/view, redact: ssn, input: {password: hunter2, ssn: 123-45-6789, k: '${KEY}', n: 7}, expect_body_contains: nothing}
  - {name: address, endpoint: '${URL}'}";
    let snapshots: Vec<String> = (probe(project, file, &[]).await.1.iter())
        .map(|result| project.read(result["snapshot"].as_str().unwrap()))
        .collect();
    assert_eq!(serde_json::from_str::<Value>(&snapshots[0]).unwrap()["hops"][0]["args"]["n"], 7);
    assert!(snapshots[1].contains("/nowhere?"), "{snapshots:?}");
    for secret in ["hunter2", "6789", "from-a-variable", "key-in-the-query"] {
        assert!(!snapshots.concat().contains(secret), "{snapshots:?}");
    }
}
