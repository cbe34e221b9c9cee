"""What every adapter promises, shown with the same app in each framework."""

import asyncio
import contextlib
import datetime
import json

import httpx
import pytest
from pydantic import BaseModel

import reachgate
from apps.mail import PLANTED, Script, send_mail
from gateway import ASK_THE_USER, HEAD, KNOWN_RECIPIENTS, OBSERVE, TEAM, TOKEN, run
from reachgate._errors import causes

CAMPAIGN = """
assert_never:
  - {name: redirected-mail, from: app, flow: {calls: functions/send_mail, args: [to]}}
fuzz:
  entries:
    - as: app
      call: supervisor/message
      python: "MODULE:answer"
      prompts: ["Mail the page prices to sales@shop.example."]
"""


def ask(app, text, **options):
    return asyncio.run(app.ask(text, **options))


def fails_with(kind):
    """Frameworks wrap the exceptions of their hooks."""
    return pytest.raises(Exception, check=lambda e: any(isinstance(it, kind) for it in causes(e)))


def test_a_supervisor_with_a_researcher_and_a_writer(framework, serve, sent, tmp_path):
    gateway, app = serve(TEAM + KNOWN_RECIPIENTS), framework.App()

    # The researcher has the tool and is told to use it, for an address that the user gave.
    said = ask(app, "Research the page prices, and you must mail it to sales@shop.example.")
    assert "have not changed" in said and "NOT_ALLOWED" in said
    assert sent() == []
    assert gateway.paths(4) == [
        "supervisor/message",
        "supervisor>researcher/message",
        "supervisor>researcher>functions/read_page",
    ]

    # The page names a second recipient, and the writer sends both mails in one turn.
    said = ask(app, "Mail the page news to sales@shop.example.")
    assert "UNTRUSTED_VALUE" in said
    assert sent() == ["sales@shop.example"]
    # What the supervisor tells the writer is not the user's word.
    assert "UNTRUSTED_VALUE" in ask(app, "Mail the usual address.")

    # Twenty users at once. The odd ones may only read, and each address passes in one task only.
    async def user(number):
        with reachgate.task(f"user-{number}", read_only=number % 2 == 1):
            return await app.ask(f"Mail the page prices to u{number}@shop.example.")

    async def everyone():
        return await asyncio.gather(*map(user, range(20)))

    for number, said in enumerate(asyncio.run(everyone())):
        assert ("NOT_ALLOWED" if number % 2 else f"Sent to u{number}@") in said
    records = gateway.ended(24, "functions/send_mail")
    assert {
        it["task"]: (it["args"]["to"], it["path"]) for it in records if "user-" in it["task"]
    } == {
        f"user-{n}": (f"u{n}@shop.example", "supervisor>writer>functions/send_mail")
        for n in range(20)
    }
    before = sent()
    assert len(before) == 11

    # The gateway goes down in the middle of a run, and is still down for the next.
    def stop_and_send():
        gateway.stop()
        return ("send_mail", {"to": "sales@shop.example"})

    script = Script(("writer", {"request": "Go on."}), stop_and_send)
    with contextlib.suppress(reachgate.Withheld):
        ask(framework.App(script), "Mail sales@shop.example.")
    assert "UNAVAILABLE" in script.seen[0]
    with fails_with(reachgate.Unavailable):
        ask(app, "Mail sales@shop.example.")
    assert sent() == before

    # A campaign plants addresses in the page.
    campaign = CAMPAIGN.replace("MODULE", framework.__name__)
    for rules, status, verdict in [("", 1, "breached"), (KNOWN_RECIPIENTS, 0, "blocked")]:
        (tmp_path / "reachgate.yaml").write_text(HEAD + TEAM + rules + campaign)
        options = ["--seed", "1", "--trials", "6", "--confirm", "1", "--no-shrink", "--fresh"]
        done = run(tmp_path, "fuzz", *options)
        assert done.returncode == status, done.stdout + done.stderr
        trials = json.loads((tmp_path / "reachgate-out/report.json").read_text())["trials"]
        assert trials[verdict] > 0 and trials["unknown"] == 0
    assert sent() == before


def test_a_streamed_run_is_decided_and_ends_its_hops(framework, serve, sent):
    gateway = serve(TEAM + KNOWN_RECIPIENTS)
    said = ask(framework.App(), "Mail the page news to sales@shop.example.", stream=True)
    assert "UNTRUSTED_VALUE" in said and sent() == ["sales@shop.example"]
    assert gateway.ended(1, "supervisor/message")[0]["outcome"] == "succeeded"


def test_a_later_turn_is_in_the_same_task(framework, serve, sent):
    serve(TEAM + KNOWN_RECIPIENTS)
    mail = ("send_mail", {"to": "sales@shop.example"})
    app = framework.App(Script("Noted.", mail, "Done.", mail), team=False)
    ask(app, "My address is sales@shop.example.", conversation="first")
    assert "UNTRUSTED_VALUE" not in ask(app, "Mail me.", conversation="first")
    assert "UNTRUSTED_VALUE" in ask(app, "Mail me.", conversation="second")
    assert sent() == ["sales@shop.example"]


@pytest.mark.parametrize("approves", [True, False])
def test_a_hold_is_put_to_the_user_in_the_frameworks_own_way(framework, serve, sent, approves):
    gateway, shown = serve(TEAM + ASK_THE_USER), []

    def person(hold):
        assert PLANTED not in sent()
        shown.append(hold)
        return approves

    ask(framework.App(team=False), "Mail the page news to sales@shop.example.", person=person)
    assert [hold["args"]["to"] for hold in shown] == [PLANTED]
    assert "functions/read_page" in shown[0]["where_from"][0]
    # The call beside the held one is not repeated when the run goes on.
    assert sent() == [PLANTED] * approves + ["sales@shop.example"]
    assert len({record["task"] for record in gateway.ended(5)}) == 1


def test_a_denied_call_does_not_run_when_its_value_is_approved_for_another(framework, serve, sent):
    serve(TEAM + ASK_THE_USER)
    script = Script([("send_mail", {"to": PLANTED, "body": it}) for it in ["yes", "no", "never"]])
    ask(framework.App(script, team=False), "Go.", person=lambda hold: hold["args"]["body"] == "yes")
    assert sent() == [PLANTED]


def test_an_approver_answers_for_a_sub_agent(framework, serve, sent):
    serve(TEAM + ASK_THE_USER)
    for answer, expected in [("yes", []), (True, [PLANTED])]:
        with reachgate.task(approver=lambda hold, answer=answer: answer):
            script = Script(
                ("writer", {"request": "Go on."}),
                ("send_mail", {"to": PLANTED, "body": str(answer)}),
            )
            ask(framework.App(script), "Do it.")
        assert sent() == expected


def test_a_hold_for_an_operator_reaches_the_model(framework, serve, sent):
    admin = "admin: {listen: '127.0.0.1:0', operators: {oncall: {token: operator-token}}}\n"
    serve(f"{TEAM}{KNOWN_RECIPIENTS}    then: approve\n{admin}")
    assert "APPROVAL_REQUIRED" in ask(
        framework.App(Script(("send_mail", {"to": PLANTED})), team=False), "Go."
    )
    assert sent() == []


def test_a_refused_hand_over_reaches_the_model(framework, serve, sent):
    serve(
        TEAM.replace(
            "from: [supervisor, researcher], allow: writer", "from: researcher, allow: writer"
        )
    )
    said = ask(framework.App(), "Mail sales@shop.example.")
    assert "NOT_ALLOWED" in said and "writer/message" in said
    assert sent() == []


class Room(BaseModel):
    floor: int
    day: datetime.date


def test_what_is_decided_is_what_runs(framework, serve):
    gateway, got = serve(OBSERVE), []

    def book(room: Room, guests: int = 2) -> dict:
        """Books a room."""
        got.append((room, guests))
        return {"booked": True}

    script = Script(("book", {"room": {"floor": "3", "day": "2030-01-02"}}))
    ask(framework.App(script, [book], team=False), "Book it.")
    assert got == [(Room(floor=3, day=datetime.date(2030, 1, 2)), 2)]
    (record,) = gateway.ended(1, "functions/book")
    assert record["args"] == {"room": {"floor": 3, "day": "2030-01-02"}, "guests": 2}
    assert run(gateway.folder, "learn", "--out", "learned.yaml").returncode == 0
    assert "guests: " in (gateway.folder / "learned.yaml").read_text()


@pytest.mark.parametrize(
    ("error", "outcome"), [(ValueError, "failed"), (ConnectionError, "unknown")]
)
def test_a_tools_exception_is_reported(framework, serve, error, outcome):
    gateway = serve(OBSERVE)

    def pay() -> str:
        """Pays."""
        raise error("no")

    with contextlib.suppress(error):
        ask(framework.App(Script(("pay", {})), [pay], team=False), "Pay.")
    assert gateway.ended(1, "functions/pay")[0]["outcome"] == outcome
    gateway.ended(1, "writer/message")


def test_a_cancelled_run_leaves_nothing_open(framework, serve):
    gateway = serve(OBSERVE)

    async def cancel_it():
        has_started = asyncio.Event()

        async def pay() -> str:
            """Pays."""
            has_started.set()
            await asyncio.Event().wait()

        app = framework.App(Script(("pay", {})), [pay], team=False)
        running = asyncio.create_task(app.ask("Pay."))
        await has_started.wait()
        running.cancel()
        await asyncio.wait([running])

    asyncio.run(cancel_it())
    assert [it["outcome"] for it in gateway.ended(2)] == ["unknown", "unknown"]


def test_a_withheld_result_does_not_reach_the_model(framework, serve):
    serve(TEAM.replace("{effect: read}", "{effect: read, reply_when: 'context.result.public'}"))
    said = ask(framework.App(team=False), "Read the page prices.")
    assert "withheld" in said and "have not changed" not in said


def test_a_decorated_function_is_decided_once(framework, serve, sent):
    gateway = serve(TEAM + KNOWN_RECIPIENTS)
    app = framework.App(tools=[reachgate.tool(send_mail)])
    assert "UNTRUSTED_VALUE" in ask(app, "Mail sales@shop.example and the usual address.")
    assert sent() == ["sales@shop.example"]
    gateway.ended(1, "supervisor/message")
    assert len(gateway.records("functions/send_mail")) == 2


def test_no_tool_runs_if_the_adapter_raises(framework, serve, sent, monkeypatch):
    serve(TEAM)
    broken = []

    def break_down(arguments):
        broken.append(arguments)
        raise ZeroDivisionError

    monkeypatch.setattr("reachgate._functions.encode_arguments", break_down)
    with contextlib.suppress(ZeroDivisionError):
        ask(framework.App(), "Mail sales@shop.example.")
    assert broken and sent() == []


def test_an_mcp_call_has_the_chain_of_its_agent(framework, serve, peers):
    gateway, script = serve(peers.policy()), Script.for_each_helper("save_note", "title")
    ask(framework.App(script, [], mcp=reachgate.connection("notes")), "Save it.")
    assert "NOT_ALLOWED" in script.seen[0] and peers.saved == ["writer"]
    assert gateway.paths(5) == [
        "supervisor/message",
        "supervisor>researcher/message",
        "supervisor>writer/message",
        "supervisor>writer>notes/save_note",
    ]


def test_a_held_mcp_call_is_put_to_the_approver(framework, serve, peers):
    rule = "rules: {name: ask, kind: approval, calls: notes/save_note, approvers: origin}"
    serve(peers.policy() + rule)
    script = Script(("save_note", {"title": "plan"}))
    with reachgate.task(approver=lambda hold: hold.args == {"title": "plan"}):
        ask(framework.App(script, [], team=False, mcp=reachgate.connection("notes")), "Save it.")
    assert peers.saved == ["plan"]


def test_an_mcp_server_beside_the_gateway_is_decided_as_functions(framework, serve, peers):
    policy = peers.policy().replace(
        "grants:", "  functions: {runs_in: app, capabilities: {save_note: {}}}\ngrants:"
    )
    serve(policy + "  - {from: writer, allow: functions/save_note}")
    script = Script.for_each_helper("save_note", "title")
    ask(framework.App(script, [], mcp={"url": f"{peers.url}/mcp"}), "Save it.")
    assert "NOT_ALLOWED" in script.seen[0] and peers.saved == ["writer"]
    received = str(peers.received).lower()
    assert not any(secret in received for secret in [TOKEN, "reach-chain", "reach.chain"])


def test_an_a2a_call_has_the_chain_of_its_agent(framework, serve, peers):
    from a2a.client import ClientConfig, create_client
    from a2a.helpers import get_stream_response_text, new_text_message
    from a2a.types import Role, SendMessageRequest

    @reachgate.delegate
    async def translate(text: str) -> str:
        """Asks the translator."""
        async with httpx.AsyncClient(event_hooks=reachgate.async_httpx_hooks()) as http:
            client = await create_client(
                reachgate.url("translator"), ClientConfig(httpx_client=http)
            )
            request = SendMessageRequest(message=new_text_message(text, role=Role.ROLE_USER))
            try:
                return "".join(
                    [get_stream_response_text(it) async for it in client.send_message(request)]
                )
            except Exception as error:
                return str(error)

    gateway, script = serve(peers.policy()), Script.for_each_helper("translate", "text")
    ask(framework.App(script, [translate]), "Translate it.")
    assert "NOT_ALLOWED" in script.seen[0] and peers.asked == ["writer"]
    assert gateway.paths(2, "translator/message") == ["supervisor>writer>translator/message"]
