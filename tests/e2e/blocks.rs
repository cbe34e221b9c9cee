use serde_json::json;

use crate::support::{Bank, Project, Signer};

#[tokio::test]
async fn a_block_stops_open_chains_at_once_in_every_mode_and_is_audited() {
    let bank = Bank::open("mode: observe").await;
    let (gateway, signer) = (&bank.gateway, Signer::new("k"));
    gateway.project.write("keys.json", &signer.key_set().to_string());
    gateway
        .reload(
            "ann-token},",
            "ann-token}, subject_jwt: {issuer: issuer, audience: shop, jwks: keys.json},",
        )
        .await;
    gateway
        .post("clerk")
        .by("ann")
        .header("reach-subject", &signer.sign(json!({})))
        .text_message("pay")
        .start();
    let at_clerk = bank.clerk.next().await;
    let in_chain = || bank.call("pay", json!({})).by("clerk").chain(at_clerk.request.token());
    let targets = [
        ["--agent", "ann"],
        ["--agent", "clerk"],
        ["--subject", "alice"],
        ["--capability", "bank/p*"],
        ["--capability", "clerk/message"],
    ];
    for [flag, name] in targets {
        gateway
            .run_as_operator("oncall", &["block", flag, name, "--reason", "leak"])
            .await
            .expect(0, "Blocked");
        assert!(
            bank.expect_refused(in_chain(), "NOT_ALLOWED")
                .await
                .text
                .contains("an operator has blocked")
        );
        bank.expect_allowed(bank.call("look", json!({})).by("bob")).await;
        gateway.run_as_operator("lead", &["unblock", flag, name]).await.expect(0, "Unblocked");
        bank.expect_allowed(in_chain()).await;
    }
    let records = gateway.project.records().await;
    let order = |n: usize| {
        ["operator", "method", "args", "reason", "outcome"].map(|field| records[n][field].clone())
    };
    assert_eq!(json!(order(1)), json!(["oncall", "block", {"agent": "ann"}, "leak", "succeeded"]));
    assert_eq!(json!(order(4)), json!(["lead", "unblock", {"agent": "ann"}, null, "succeeded"]));
}

#[tokio::test]
async fn a_block_survives_a_crash_and_a_slip_is_not_taken_for_one() {
    let bank = Bank::open("").await;
    let run = async |bank: &Bank, command: &str| {
        bank.gateway.run_as_operator("oncall", &command.split(' ').collect::<Vec<_>>()).await
    };
    run(&bank, "block --agent bnak").await.expect(2, "did you mean `bank`?");
    run(&bank, "block --capability bank/pya").await.expect(2, "did you mean `bank/pay`?");
    run(&bank, "block --agent bank --subject s").await.expect(2, "cannot be used with");
    run(&bank, "unblock --agent bank").await.expect(1, "the agent `bank` is not blocked");
    run(&bank, "block --agent bank").await.expect(0, "Blocked agent bank");
    let bank = bank.restart().await;
    run(&bank, "block --list").await.expect(0, "agent bank  by oncall");
    bank.expect_refused(bank.call("look", json!({})), "NOT_ALLOWED").await;
}

#[tokio::test]
async fn an_operator_needs_no_secret_but_their_own() {
    let bank = Bank::open("").await;
    let address = bank.gateway.admin_url().replace("http://", "");
    let laptop = Project::new(&format!(
        "agents: ${{UNSET}}\nadmin: {{listen: '{address}', operators: {{a: {{token: '${{UNSET}}'}}}}}}"
    ));
    laptop.run(&["block", "--list"]).await.expect(2, "set REACHGATE_TOKEN");
    let status = async || {
        laptop
            .command(&["block", "--list"])
            .env("REACHGATE_TOKEN", "lead-token\n")
            .output()
            .await
            .unwrap()
            .status
            .code()
    };
    assert_eq!(status().await, Some(0));
    let _project = bank.gateway.crash().await;
    assert_eq!(status().await, Some(3));
}
