"""What only OpenAI Agents has."""

import asyncio

import pytest
from agents import (
    RunContextWrapper,
    Runner,
    SQLiteSession,
    ToolGuardrailFunctionOutput,
    WebSearchTool,
    function_tool,
    handoff,
    tool_input_guardrail,
)
from agents.testing import ScriptedModel, assistant_message, function_call

import reachgate
from apps.mail import PLANTED, Script, gullible, send_mail
from apps.with_openai_agents import App, new_agent
from gateway import ASK_THE_USER, OBSERVE, TEAM
from reachgate.openai_agents import guard, hold_of

MAIL = ("send_mail", {"to": "sales@shop.example"})
TO = {name: (f"transfer_to_{name}", {}) for name in ["supervisor", "researcher", "writer"]}


def run(agent, given, **options):
    return asyncio.run(Runner.run(agent, given, **options))


def team(think):
    agents = [new_agent(name, think, [send_mail]) for name in TO]
    for agent in agents:
        agent.handoffs = [other for other in agents if other is not agent]
    return guard(agents[0])


@pytest.mark.parametrize("has_session", [False, True])
def test_a_handoff_is_a_hop_also_in_the_next_turn_and_a_handoff_back_is_a_return(
    serve, sent, has_session
):
    gateway, session = serve(TEAM), SQLiteSession("one") if has_session else None
    script = Script(
        *[TO["researcher"], TO["writer"], MAIL, "No."],
        *[MAIL, "No."],
        *[TO["supervisor"], TO["writer"], TO["researcher"], MAIL],
    )
    supervisor = team(script)
    result = run(supervisor, "Go.", session=session)
    for text in ["Again.", "Go back."]:
        assert sent() == []
        history = [] if session else result.to_input_list()
        result = run(
            result.last_agent, [*history, {"role": "user", "content": text}], session=session
        )
    assert "NOT_ALLOWED: no grant allows `researcher/message`" in result.final_output
    assert [it["path"] for it in gateway.ended(3, "functions/send_mail")] == [
        *["supervisor>researcher>writer>functions/send_mail"] * 2,
        "supervisor>writer>functions/send_mail",
    ]
    assert sent() == ["sales@shop.example"]


def test_a_refused_handoff_does_not_run_its_callback(serve):
    serve(TEAM)
    called, script = [], Script(("transfer_to_research_agent", {}))
    other = handoff(new_agent("Research Agent", script), on_handoff=called.append)
    result = run(guard(new_agent("writer", script, handoffs=[other])), "Go.")
    assert "`Research_Agent`" in result.final_output and called == []


def test_a_paused_run_goes_on_after_its_handoffs(serve, sent):
    gateway = serve(TEAM + ASK_THE_USER)
    supervisor = team(Script(TO["writer"], MAIL))
    result = run(supervisor, "Go.")
    (item,) = result.interruptions
    assert hold_of(result, item).capability == "functions/send_mail"
    state = result.to_state()
    state.approve(item)
    run(supervisor, state)
    assert gateway.paths(2, "functions/send_mail") == ["supervisor>writer>functions/send_mail"]


def test_an_agent_that_is_a_tool_pauses_the_outer_run(serve, sent):
    gateway = serve(TEAM + ASK_THE_USER)
    asyncio.run(App().ask("Mail the usual address.", person=lambda hold: True))
    assert sent() == [PLANTED]
    assert gateway.paths(2, "functions/send_mail") == ["supervisor>writer>functions/send_mail"]


def test_a_standing_approval_does_not_answer_a_later_hold(serve, sent):
    serve(TEAM + ASK_THE_USER)
    writer = guard(new_agent("writer", Script(MAIL, ("send_mail", {"to": PLANTED})), [send_mail]))
    state = run(writer, "Go.").to_state()
    state.approve(state.get_interruptions()[0], always_approve=True)
    assert "APPROVAL_REQUIRED" in run(writer, state).final_output
    assert sent() == ["sales@shop.example"]


def test_a_tools_own_approval_does_not_answer_a_hold(serve, sent):
    serve(TEAM + ASK_THE_USER)
    tool = function_tool(send_mail, needs_approval=True)
    writer = guard(new_agent("writer", Script(MAIL, MAIL), [tool]))
    result = run(writer, "Go.")
    for is_hold in [False, True]:
        (item,) = result.interruptions
        assert (hold_of(result, item) is not None, sent()) == (is_hold, [])
        state = result.to_state()
        state.approve(item)
        result = run(writer, state)
    assert sent() == ["sales@shop.example"]


def test_a_call_that_a_guardrail_stops_is_not_dispatched(serve, sent):
    gateway = serve(TEAM)
    stop = tool_input_guardrail(lambda _: ToolGuardrailFunctionOutput.reject_content("No."))
    tool = function_tool(send_mail, tool_input_guardrails=[stop])
    run(guard(new_agent("writer", Script(MAIL), [tool])), "Go.")
    (record,) = gateway.ended(1, "functions/send_mail")
    assert (record["decision"], record["outcome"], sent()) == ("allow", "not_dispatched", [])


def test_empty_or_malformed_arguments_do_not_pause_the_run(serve):
    gateway = serve(OBSERVE)
    calls = [function_call("ping", text, call_id=f"c{n}") for n, text in enumerate(["", "{"])]
    writer = new_agent("writer", None, [function_tool(lambda: "pong", name_override="ping")])
    writer.model = ScriptedModel([calls, [assistant_message("Done.")]])
    assert run(guard(writer), "Go.").final_output == "Done."
    assert gateway.paths(2) == ["writer/message", "writer>functions/ping"]


def test_a_sync_run_guards_an_agent_that_a_tool_makes(serve):
    gateway = serve(OBSERVE)

    async def ask(context: RunContextWrapper, question: str) -> str:
        return (await Runner.run(new_agent("helper", gullible, [send_mail]), question)).final_output

    script = Script(("ask", {"question": "Mail a@shop.example."}))
    Runner.run_sync(guard(new_agent("writer", script, [ask])).clone(), "Go.")
    assert gateway.paths(1, "functions/send_mail") == ["writer>helper>functions/send_mail"]
    assert list(gateway.ended(1, "functions/ask")[0]["args"]) == ["question"]


def test_what_cannot_be_seen_is_an_error():
    searcher = new_agent("searcher", gullible, [WebSearchTool()])
    with pytest.raises(reachgate.SetupError, match="web_search"):
        guard(new_agent("writer", gullible, handoffs=[searcher]))
    guard(new_agent("writer", gullible, handoffs=[searcher]), allow_unguarded=["web_search"])
    with pytest.raises(reachgate.SetupError, match="rename one"):
        guard(new_agent("A b", gullible, handoffs=[new_agent("A_b", gullible)]))
