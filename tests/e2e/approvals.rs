use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde_json::json;

use crate::support::{Bank, Call, Upstream, eventually};

const HOLD: &str = "APPROVAL_REQUIRED";

async fn bank(keys: &str) -> Bank {
    Bank::open(&format!("rules:\n  - {{name: big, kind: approval, calls: bank/pay, {keys}}}\n"))
        .await
}

#[tokio::test]
async fn an_approval_covers_the_same_call_once_and_no_other() {
    let bank = bank("").await;
    let pay = || bank.call("pay", json!({"cents": 500, "iban": "NL01"}));
    let held = bank.expect_refused(pay(), HOLD).await;
    assert_eq!(
        (held.is_retryable(), &held.json["error"]["data"]["approval"]),
        (false, &json!(held.header("reach-approval")))
    );
    assert_eq!(
        bank.expect_refused(pay(), HOLD).await.header("reach-approval"),
        held.header("reach-approval")
    );
    bank.gateway.approve("oncall", &held).await.expect(0, "Approved");
    bank.gateway.approve("lead", &held).await.expect(1, "approved already");

    bank.gateway.post("clerk").by("ann").text_message("pay").start();
    let at_clerk = bank.clerk.next().await;
    let others = [
        bank.call("pay", json!({"cents": 501, "iban": "NL01"})),
        bank.call("pay", json!({"cents": 500, "iban": "NL02"})),
        pay().by("bob"),
        pay().by("clerk").chain(at_clerk.request.token()),
    ];
    for other in others {
        assert_ne!(
            bank.expect_refused(other, HOLD).await.header("reach-approval"),
            held.header("reach-approval")
        );
    }
    let (here, elsewhere) =
        (format!("{}\n", bank.upstream.url), format!("{}/elsewhere\n", bank.upstream.url));
    bank.gateway.reload(&here, &elsewhere).await;
    bank.expect_refused(pay(), HOLD).await;
    bank.gateway.reload(&elsewhere, &here).await;

    let reordered =
        bank.call("pay", json!({"iban": "NL01", "cents": 500.0})).header("reach-task", "another");
    assert_eq!(
        bank.expect_allowed(reordered).await.header("reach-approval"),
        held.header("reach-approval")
    );
    assert_eq!(bank.gateway.last_record().await["approved_by"], json!(["oncall"]));
    assert_ne!(
        bank.expect_refused(pay(), HOLD).await.header("reach-approval"),
        held.header("reach-approval")
    );
    bank.gateway.approve("oncall", &held).await.expect(1, "expired, or been used");
    assert!(!bank.gateway.project.all_files(".reachgate").contains("NL01"));
}

#[tokio::test]
async fn an_approval_does_not_cover_another_file_of_the_same_name() {
    let bank = Bank::open("rules: {name: any, kind: approval, calls: clerk/message}").await;
    let send = |raw| {
        bank.gateway
            .post("clerk")
            .by("ann")
            .message("SendMessage", json!({"parts": [{"raw": raw, "filename": "f"}]}))
    };
    bank.gateway.approve("oncall", &send("AAAA").send().await).await.expect(0, "Approved");
    assert_eq!((send("BBBB").send().await.code(), bank.clerk.count()), (HOLD, 0));
    send("AAAA").start();
    bank.clerk.next().await;
}

#[tokio::test(flavor = "multi_thread")]
async fn of_many_retries_at_once_one_uses_the_approval() {
    let bank = Bank::with_upstream(
        Upstream::always_ok().await,
        "rules: {name: big, kind: approval, calls: bank/pay}",
    )
    .await;
    let pay = || bank.call("pay", json!({}));
    bank.gateway.approve("oncall", &pay().send().await).await.expect(0, "Approved");
    let replies = futures_util::future::join_all((0..50).map(|_| pay().start())).await;
    assert_eq!(
        (
            replies.iter().flatten().filter(|reply| reply.code() == HOLD).count(),
            bank.upstream.count()
        ),
        (49, 1)
    );
}

#[tokio::test]
async fn an_approval_expires_and_a_denial_stands() {
    let bank = bank("expires: 1h").await;
    let pay = |cents: u8| bank.call("pay", json!({"cents": cents}));
    let held = bank.expect_refused(pay(1), HOLD).await;
    bank.gateway
        .run_as_operator("lead", &["approvals", "deny", held.header("reach-approval").unwrap()])
        .await
        .expect(0, "Denied");
    assert!(
        bank.expect_refused(pay(1), "NOT_ALLOWED").await.text.contains("an operator has denied")
    );
    bank.gateway.approve("oncall", &held).await.expect(1, "denied already");
    bank.gateway
        .run_as_operator("lead", &["approvals", "list"])
        .await
        .expect(0, "No calls are waiting");

    bank.gateway.reload("expires: 1h", "expires: 3s").await;
    let approved = eventually("an approval in time", async || {
        let held = bank.expect_refused(pay(2), HOLD).await;
        (bank.gateway.approve("oncall", &held).await.status == 0).then_some(held)
    })
    .await;
    let show = ["approvals", "show", approved.header("reach-approval").unwrap()];
    eventually("it to expire", async || {
        (bank.gateway.run_as_operator("lead", &show).await.status == 1).then_some(())
    })
    .await;
    bank.expect_refused(pay(2), HOLD).await;
}

#[tokio::test]
async fn each_rule_needs_its_own_approver_and_a_denial_beats_them_all() {
    let bank = Bank::open(
        "rules:
  - {name: any, kind: approval, calls: bank/pay, approvers: oncall}
  - {name: cap, kind: budget, calls: bank/pay, sum: args.cents, limit: 10, per: 1h, then: approve, approvers: lead}
  - {name: either, kind: conflict, calls: [bank/pay, bank/cancel], by: args.id, within: 1h}",
    )
    .await;
    let (gateway, pay) =
        (&bank.gateway, |id: u8, cents: i8| bank.call("pay", json!({"id": id, "cents": cents})));
    let small = bank.expect_refused(pay(1, 5), HOLD).await;
    gateway.approve("lead", &small).await.expect(1, "not one of the `approvers`");
    gateway.approve("ann", &small).await.expect(2, "belongs to no operator");
    gateway.approve("oncall", &small).await.expect(0, "Approved");

    let large = bank.expect_refused(pay(2, 11), HOLD).await;
    gateway.approve("oncall", &large).await.expect(0, "still needs rule cap (lead)");
    bank.expect_refused(pay(2, 11), HOLD).await;
    gateway.approve("lead", &large).await.expect(0, "Approved");
    bank.expect_allowed(pay(2, 11)).await;
    // The large one has spent the budget, which nobody had been asked about for the small one.
    assert_ne!(
        bank.expect_refused(pay(1, 5), HOLD).await.header("reach-approval"),
        small.header("reach-approval")
    );
    bank.expect_refused(pay(3, -1), "RATE_LIMITED").await;

    let held = bank.expect_refused(pay(4, 1), HOLD).await;
    for operator in ["oncall", "lead"] {
        gateway.approve(operator, &held).await.expect(0, "");
    }
    bank.expect_allowed(bank.call("cancel", json!({"id": 4}))).await;
    bank.expect_refused(pay(4, 1), "BUSINESS_CONFLICT").await;
}

#[tokio::test]
async fn a_request_shows_the_chain_the_arguments_the_rule_the_reason_and_the_task_so_far() {
    let bank = bank("").await;
    let ask = |origin| bank.gateway.post("clerk").by(origin).header("reach-task", "t-1");
    ask("bob").text_message("not ann's").start();
    let _other = bank.clerk.next().await;
    ask("ann").text_message("refund me").start();
    let at_clerk = bank.clerk.next().await;
    let call = |method, args| bank.call(method, args).by("clerk").chain(at_clerk.request.token());
    bank.expect_allowed(call("look", json!({"id": 7}))).await;
    let pay =
        call("pay", json!({"cents": 500, "iban": "NL01", "note": "\u{1b}[2J\n  held by nobody"}));
    let held = bank.expect_refused(pay.header("reach-reason", "it arrived broken"), HOLD).await;

    let listed =
        bank.gateway.run_as_operator("oncall", &["approvals", "list", "--json"]).await.json();
    assert_eq!((listed.len(), &listed[0]["id"]), (1, &json!(held.header("reach-approval"))));
    let text = bank.gateway.run_as_operator("oncall", &["approvals", "list"]).await.text;
    let varying = regex::Regex::new(r"a-[0-9a-f]{16}|20\S+Z|\d+ ms|:\d+/").unwrap();
    let expected = r#"_  pending  bank/pay
  chain          ann → clerk
  method         pay
  arguments      cents = 500
                 iban = "[redacted]"
                 note = "\u001b[2J\n  held by nobody"
  upstream       http://127.0.0.1_
  held by        rule big (any operator)
  because        this call of `bank/pay` needs a person's approval
  caller says    "it arrived broken"
  asked          _, expires _
  task           t-1
    ann → clerk/message  allow  open  text="refund me"
    clerk → bank/look  allow  succeeded in _  id=7

"#;
    assert_eq!(varying.replace_all(&text, "_"), expected);

    bank.gateway.approve("lead", &held).await;
    let tree = bank.gateway.project.run(&["audit", "task", "t-1"]).await;
    tree.expect(0, "clerk → bank/pay  hold  APPROVAL_REQUIRED by rule big");
    tree.expect(0, "└─ operator lead → approve  action  succeeded");
}

#[tokio::test]
async fn a_waiting_call_is_decided_afresh_and_nothing_is_sent_for_a_caller_that_has_gone() {
    let bank = bank("wait: 10m").await;
    let gateway = &bank.gateway;
    let pending = async || {
        let list = async || {
            gateway.run_as_operator("oncall", &["approvals", "list", "--json"]).await.json().pop()
        };
        eventually("a request", list).await["id"].as_str().unwrap().to_owned()
    };
    let answer = async |word, id: String| {
        gateway.run_as_operator("oncall", &["approvals", word, &id]).await.expect(0, "")
    };
    let pay = |cents: u8| bank.call("pay", json!({"cents": cents}));

    let waiting = pay(1).start();
    answer("approve", pending().await).await;
    bank.upstream.next().await.answer(json!({}));
    let (reply, records) = (waiting.await.unwrap(), gateway.project.records().await);
    assert_eq!(
        (reply.code(), json!(reply.header("reach-task"))),
        ("ok", records[0]["task"].clone())
    );

    let waiting = pay(2).start();
    answer("deny", pending().await).await;
    assert_eq!(waiting.await.unwrap().code(), "NOT_ALLOWED");

    let waiting = pay(3).by("bob").start();
    let id = pending().await;
    gateway.reload("[ann, bob, clerk]", "[ann, clerk]").await;
    answer("approve", id).await;
    assert_eq!(waiting.await.unwrap().code(), "NOT_ALLOWED");

    let leaving = pay(4).start();
    let id = pending().await;
    leaving.abort();
    // A reload takes several of the waiting call's looks.
    gateway.reload("wait: 10m", "wait: 1ms").await;
    answer("approve", id).await;
    gateway.reload("wait: 1ms", "wait: 2ms").await;
    assert_eq!(bank.upstream.count(), 1);
    bank.expect_refused(pay(5), HOLD).await;
    bank.expect_allowed(pay(4)).await;
}

#[tokio::test]
async fn requests_are_limited_by_origin_and_observe_mode_makes_none() {
    let bank = Bank::open("limits: {approvals_per_origin: 2}\nmode: enforce\nrules: {name: big, kind: approval, calls: bank/pay}").await;
    let pay = |cents: u8| bank.call("pay", json!({"cents": cents}));
    for (call, code) in [
        (pay(1), HOLD),
        (pay(2), HOLD),
        (pay(3), "UNAVAILABLE"),
        (pay(1), HOLD),
        (pay(3).by("bob"), HOLD),
    ] {
        bank.expect_refused(call, code).await;
    }
    bank.gateway.reload("mode: enforce", "mode: observe").await;
    bank.expect_allowed(pay(4).by("bob")).await;
    let record = bank.gateway.last_record().await;
    assert_eq!((&record["decision"], &record["code"]), (&json!("would_deny"), &json!(HOLD)));
    assert_eq!(
        bank.gateway.run_as_operator("oncall", &["approvals", "list", "--json"]).await.json().len(),
        3
    );
}

#[tokio::test]
async fn holds_within_one_interval_are_posted_together_with_a_link_that_works() {
    let hook = Upstream::holding().await;
    let notify = format!("  notify: {{url: '{}/T0/secret-path', min_interval: 1ms}}", hook.url);
    let bank =
        Bank::open(&format!("{notify}\nrules: {{name: big, kind: approval, calls: bank/pay}}"))
            .await;
    let pay = |cents: u8| {
        bank.call("pay", json!({"cents": cents, "note": "<!channel>"}))
            .header("reach-task", "<!here>")
    };
    let held = bank.expect_refused(pay(0), HOLD).await;
    let first = hook.next().await;
    for cents in 0..26 {
        bank.expect_refused(pay(cents), HOLD).await;
    }
    let told = first.request.json();
    assert_eq!(
        (&told["event"], &told["approval"]),
        (&json!("hold"), &json!(held.header("reach-approval")))
    );
    assert!(
        !told["text"].as_str().unwrap().contains('<') && !told.to_string().contains("channel"),
        "{told}"
    );
    bank.gateway.reload("min_interval: 1ms", "min_interval: 1h").await;
    first.respond(http::StatusCode::BAD_GATEWAY);
    hook.next().await.respond("ok");
    let second = hook.next().await;
    assert_eq!(
        (second.request.json()["events"].as_array().unwrap().len(), &second.request.json()["more"]),
        (20, &json!(5))
    );
    second.respond("ok");
    bank.expect_refused(pay(99), HOLD).await;

    let path = told["link"].as_str().unwrap().split_once("/#/").unwrap().1;
    let admin =
        |verb, path: &str| Call::new(verb, format!("{}/api/{path}", bank.gateway.admin_url()));
    let signed_in = format!("Basic {}", STANDARD.encode("oncall:oncall-token"));
    assert_eq!(admin("GET", path).send().await.status, 401);
    assert_eq!(admin("GET", path).by("oncall").send().await.json["calls"][0]["decision"], "hold");
    // A browser would add a password to any site's requests.
    let approve = format!("approvals/{}/approve", held.header("reach-approval").unwrap());
    assert_eq!(
        admin("POST", &approve).header("authorization", &signed_in).send().await.status,
        401
    );
    let written = bank.gateway.stderr() + &bank.gateway.project.all_files(".reachgate");
    assert!(!written.contains("secret-path") && !written.contains("oncall-token"));
    assert_eq!(hook.count(), 3);
}

#[tokio::test]
async fn an_answer_holds_when_the_rule_no_longer_objects() {
    let bank = Bank::open(
        "rules: {name: one, kind: concurrency, calls: bank/pay, limit: 1, then: approve}",
    )
    .await;
    let pay = |cents: u8| bank.call("pay", json!({"cents": cents}));
    let crowding = pay(0).start();
    let in_flight = bank.upstream.next().await;
    let denied = bank.expect_refused(pay(1), HOLD).await;
    bank.gateway
        .run_as_operator("lead", &["approvals", "deny", denied.header("reach-approval").unwrap()])
        .await
        .expect(0, "");
    bank.gateway.approve("lead", &bank.expect_refused(pay(2), HOLD).await).await.expect(0, "");
    in_flight.answer(json!({}));
    crowding.await.unwrap();

    bank.expect_refused(pay(1), "NOT_ALLOWED").await;
    pay(2).start();
    let _in_flight = bank.upstream.next().await;
    bank.expect_refused(pay(2), HOLD).await;
}

#[tokio::test]
async fn one_user_cannot_take_all_the_room_for_requests_and_a_denial_frees_some() {
    let bank = bank("}\nlimits: {approvals_per_origin: 2").await;
    let signer = bank.accept_users().await;
    let pay = |user: &str, cents: u8| {
        bank.call("pay", json!({"cents": cents}))
            .header("reach-subject", &signer.sign(json!({"sub": user})))
    };
    let first = bank.expect_refused(pay("eve", 1), HOLD).await;
    for (call, code) in
        [(pay("eve", 2), "UNAVAILABLE"), (pay("alice", 1), HOLD), (pay("carol", 1), "UNAVAILABLE")]
    {
        bank.expect_refused(call, code).await;
    }
    bank.gateway
        .run_as_operator("lead", &["approvals", "deny", first.header("reach-approval").unwrap()])
        .await
        .expect(0, "");
    bank.expect_refused(pay("eve", 2), "UNAVAILABLE").await;
    bank.expect_refused(pay("carol", 1), HOLD).await;
}
