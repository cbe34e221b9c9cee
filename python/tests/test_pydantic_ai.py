"""What only Pydantic AI has."""

import asyncio

import pytest
from pydantic import BaseModel
from pydantic_ai import Agent, DeferredToolRequests, RunContext, Tool, WebSearchTool
from pydantic_ai.capabilities import NativeTool

import reachgate
from apps.mail import Script, gullible, send_mail
from apps.with_pydantic_ai import new_agent, new_model
from gateway import ASK_THE_USER, OBSERVE, TEAM
from reachgate.pydantic_ai import guard

MAIL = ("send_mail", {"to": "sales@shop.example"})


def run(agent, *prompt, **options):
    return asyncio.run(agent.run(*prompt, **options))


def test_a_sync_run_guards_an_agent_that_comes_with_the_dependencies(serve):
    gateway = serve(OBSERVE)

    async def ask(context: RunContext[Agent], question: str) -> str:
        return (await context.deps.run(question)).output

    writer = guard(
        new_agent("writer", Script(("ask", {"question": "Mail a@shop.example."})), [ask])
    )
    writer.run_sync("Go.", deps=new_agent("helper", gullible, [send_mail]))
    assert gateway.paths(1, "functions/send_mail") == ["writer>helper>functions/send_mail"]
    assert list(gateway.ended(1, "functions/ask")[0]["args"]) == ["question"]


def test_a_tools_own_approval_does_not_answer_a_hold(serve, sent):
    serve(TEAM + ASK_THE_USER)
    tools, outputs = [Tool(send_mail, requires_approval=True)], [str, DeferredToolRequests]
    writer = guard(new_agent("writer", Script(MAIL), tools, output_type=outputs))
    result = run(writer, "Go.")
    for expected in [[], ["sales@shop.example"]]:
        answers = result.output.build_results(approve_all=True, metadata=result.output.metadata)
        result = run(writer, message_history=result.all_messages(), deferred_tool_results=answers)
        assert sent() == expected


def test_a_hold_reaches_the_model_if_the_run_cannot_pause(serve, sent):
    serve(TEAM + ASK_THE_USER)
    assert (
        "APPROVAL_REQUIRED"
        in run(guard(new_agent("writer", Script(MAIL), [send_mail])), "Go.").output
    )
    assert sent() == []


class Letter(BaseModel):
    to: str


def test_a_single_record_is_decided_as_its_fields_and_a_time_out_is_unknown(serve):
    gateway = serve(OBSERVE)

    async def post(letter: Letter) -> str:
        await asyncio.Event().wait()

    run(
        guard(new_agent("writer", Script(("post", {"to": "a"})), [Tool(post, timeout=0.01)])), "Go."
    )
    (record,) = gateway.ended(1, "functions/post")
    assert (record["args"], record["outcome"]) == ({"to": "a"}, "unknown")


def test_an_output_function_is_decided_if_it_is_marked(serve):
    gateway = serve(OBSERVE)
    with pytest.raises(reachgate.SetupError, match="output function `send_mail`"):
        guard(new_agent("writer", gullible, output_type=send_mail))
    script = Script(("final_result", MAIL[1]))
    run(guard(new_agent("writer", script, output_type=reachgate.tool(send_mail))), "Go.")
    assert gateway.paths(1, "functions/send_mail") == ["writer>functions/send_mail"]


def test_what_cannot_be_seen_is_an_error():
    searcher = new_agent("searcher", gullible, capabilities=[NativeTool(WebSearchTool())])

    async def search(text: str) -> str:
        return (await searcher.run(text)).output

    with pytest.raises(reachgate.SetupError, match="web_search"):
        guard(new_agent("writer", gullible, [search]))
    guard(new_agent("writer", gullible, [search]), allow_unguarded=["web_search"])
    with pytest.raises(reachgate.SetupError, match="`name`"):
        guard(Agent(new_model("writer", gullible)))
