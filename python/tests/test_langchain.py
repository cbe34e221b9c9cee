"""What only LangChain and LangGraph have."""

import asyncio
from typing import Annotated

import pytest
from langchain.tools import ToolRuntime
from langchain_core.messages import ToolMessage
from langchain_core.runnables import RunnableConfig
from langchain_core.tools import BaseTool, Tool, tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.func import entrypoint, task
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import InjectedState, ToolNode, tools_condition
from langgraph.types import Command
from pydantic import BaseModel

import reachgate
from apps.mail import PLANTED, TOOLS, Script, gullible, send_mail
from apps.with_langchain import App, Model, new_agent
from gateway import ASK_THE_USER, KNOWN_RECIPIENTS, OBSERVE, TEAM
from reachgate.langchain import guard, guard_tools, resume

THREAD = {"configurable": {"thread_id": "one"}}
MAIL = ("send_mail", {"to": "sales@shop.example"})


def say(graph, text, config=THREAD):
    return graph.invoke({"messages": text}, config)["messages"][-1].text


def graph_with_tools(think, tools_node):
    model = Model(agent="writer", think=think)
    graph = StateGraph(MessagesState)
    graph.add_node("model", lambda state: {"messages": model.invoke(state["messages"])})
    graph.add_node("tools", tools_node)
    graph.add_edge(START, "model").add_edge("tools", "model")
    graph.add_conditional_edges("model", tools_condition)
    return graph.compile(checkpointer=InMemorySaver())


def test_a_graph_with_a_tool_node_of_its_own_making(serve, sent):
    serve(TEAM + KNOWN_RECIPIENTS)
    by_name = {each.name: each for each in map(tool, TOOLS)}

    def run_tools(state):
        calls = state["messages"][-1].tool_calls
        return {"messages": [by_name[call["name"]].invoke(call) for call in calls]}

    graph = guard(graph_with_tools(gullible, run_tools), "writer").with_config(tags=["copy"])
    assert "UNTRUSTED_VALUE" in say(graph, "Mail the page news to sales@shop.example.")
    assert sent() == ["sales@shop.example"]


def test_a_node_with_several_calls_does_not_pause_since_it_would_repeat_them(serve, sent):
    serve(TEAM + ASK_THE_USER)
    held = ("send_mail", {"to": PLANTED})
    script = Script([MAIL, held], held)
    graph = guard(graph_with_tools(script, ToolNode(TOOLS)), "writer")
    questions = graph.invoke({"messages": "Mail sales@shop.example."}, THREAD)["__interrupt__"]
    assert "APPROVAL_REQUIRED" in script.seen[1]
    # An answer that does not name the hold may be meant for another question.
    questions = graph.invoke(Command(resume=True), THREAD)["__interrupt__"]
    assert sent() == ["sales@shop.example"]
    graph.invoke(resume(approve=questions), THREAD)
    assert sent() == [PLANTED, "sales@shop.example"]


def test_a_sub_agent_pauses_and_goes_on_in_its_own_chain(serve, sent):
    gateway = serve(TEAM + ASK_THE_USER)
    asyncio.run(App().ask("Mail the usual address.", person=lambda hold: True))
    assert sent() == [PLANTED]
    assert gateway.paths(2, "functions/send_mail") == ["supervisor>writer>functions/send_mail"]
    texts = [it["args"]["text"] for it in gateway.ended(2, "supervisor/message")]
    assert texts == ["Mail the usual address.", ""]


def swarm(think):
    def handoff(name):
        @tool(f"transfer_to_{name}", description="Hands over.")
        @reachgate.delegate
        def transfer(runtime: ToolRuntime):
            done = ToolMessage("Transferred.", tool_call_id=runtime.tool_call_id)
            update = {"messages": [*runtime.state["messages"], done], "active": name}
            return Command(goto=name, graph=Command.PARENT, update=update)

        return transfer

    class State(MessagesState):
        active: str

    names, graph = ["supervisor", "researcher", "writer"], StateGraph(State)
    for name in names:
        graph.add_node(name, new_agent(name, think, [send_mail, *map(handoff, names)]))
    graph.add_conditional_edges(START, lambda state: state.get("active", "supervisor"), names)
    return guard(graph.compile(checkpointer=InMemorySaver()), "team")


SWARM = (
    "  team: {runs_in: app}"
    + TEAM
    + """
  - {from: app, allow: team/message, onward: "*"}
  - {from: team, allow: [supervisor/message, writer/message], onward: "*"}
"""
)


def test_a_handoff_is_a_hop_also_in_the_next_turn_and_a_handoff_back_is_a_return(serve, sent):
    gateway = serve(SWARM)
    to = {name: (f"transfer_to_{name}", {}) for name in ["supervisor", "researcher", "writer"]}
    script = Script(
        *[to["researcher"], to["writer"], MAIL, "No."],
        *[MAIL, "No."],
        *[to["supervisor"], to["writer"], to["researcher"], MAIL],
    )
    graph = swarm(script)
    say(graph, "Go.")
    say(graph, "Again.")
    assert sent() == []
    assert "NOT_ALLOWED: no grant allows `researcher/message`" in say(graph, "Go back.")
    assert [it["path"] for it in gateway.ended(3, "functions/send_mail")] == [
        *["team>supervisor>researcher>writer>functions/send_mail"] * 2,
        "team>supervisor>writer>functions/send_mail",
    ]
    assert sent() == ["sales@shop.example"]
    gateway.ended(1)


def test_injected_parameters_are_not_sent_and_each_kind_of_tool_is_decided_once(serve):
    gateway = serve(OBSERVE)

    @tool(response_format="content_and_artifact")
    def look(
        what: str, state: Annotated[dict, InjectedState], runtime: ToolRuntime, rc: RunnableConfig
    ):
        """Looks."""
        return "found", object()

    class Count(BaseTool):
        name: str = "count"
        description: str = "Counts."

        def _run(self, start: int, run_manager=None):
            return start + 1

        async def _arun(self, start: int):
            return self._run(start)

    calls = [("look", {"what": "a"}), ("count", {"start": 1}), ("shout", {"__arg1": "b"})]
    tools = [look, Count(), Tool("shout", str.upper, "Shouts.")]
    agent = guard(new_agent("writer", Script(calls, "Done.", calls), tools))
    say(agent, "Go.")
    state = asyncio.run(agent.ainvoke({"messages": "Go."}))
    assert state["messages"][-1].text == "found\n2\nB"
    arguments = sorted(str(it["args"]) for it in gateway.ended(8) if it["agent"] == "functions")
    assert arguments == sorted(["{'start': 1}", "{'tool_input': 'b'}", "{'what': 'a'}"] * 2)


def test_a_stream_does_not_lend_its_chain_to_the_consumer(serve):
    gateway = serve(OBSERVE)
    stream = guard(new_agent("writer", gullible, TOOLS)).stream({"messages": "Read page news."})
    next(stream)
    with pytest.raises(reachgate.SetupError):
        reachgate.mcp_meta()
    stream.close()
    gateway.ended(1, "writer/message")


def test_the_users_words_can_come_from_any_state(serve):
    gateway = serve(OBSERVE)
    graph = StateGraph(dict).add_node("work", lambda state: state).add_edge(START, "work")
    guard(graph.compile(), request=lambda given: given["question"]).invoke({"question": "Why?"})
    assert gateway.ended(1, "agent/message")[0]["args"] == {"text": "Why?"}


def test_what_cannot_be_seen_is_an_error(serve, sent):
    serve(OBSERVE)
    with pytest.raises(reachgate.SetupError, match="web_search"):
        guard(new_agent("writer", gullible, [{"type": "web_search"}]))
    guard(new_agent("writer", gullible, [{"type": "web_search"}]), allow_unguarded=["web_search"])

    def ask(request: str) -> str:
        """Makes a helper."""
        return say(new_agent("helper", gullible, TOOLS), request, None)

    agent = guard(new_agent("writer", Script(("ask", {"request": "Mail a@shop.example."})), [ask]))
    with pytest.raises(reachgate.SetupError, match="`send_mail` is not guarded"):
        say(agent, "Go.")
    assert sent() == []


def test_a_graph_as_a_tool_is_a_hop(serve):
    class Request(BaseModel):
        messages: str

    gateway = serve(TEAM)
    ask = new_agent("writer", gullible, TOOLS).as_tool(Request, name="ask", description="Asks.")
    script = Script(("ask", {"messages": "Mail a@shop.example."}))
    say(guard(new_agent("supervisor", script, [ask])), "Go.")
    assert gateway.paths(3)[1] == "supervisor>writer/message"


def test_an_agent_in_a_task_of_the_functional_api_is_found(serve):
    gateway, writer = serve(TEAM), new_agent("writer", gullible, TOOLS)

    @task
    def write(request):
        return say(writer, request, None)

    @entrypoint()
    def flow(request):
        return write(request).result()

    guard(flow, "supervisor").invoke("Mail a@shop.example.")
    assert gateway.paths(3)[2] == "supervisor>writer>functions/send_mail"


def test_agents_share_an_open_mcp_session(serve, peers):
    from langchain_mcp_adapters.client import MultiServerMCPClient
    from langchain_mcp_adapters.tools import load_mcp_tools

    serve(peers.policy())

    async def main():
        client = MultiServerMCPClient(
            {"notes": {"transport": "http", **reachgate.connection("notes")}}
        )
        async with client.session("notes") as session:
            tools = await load_mcp_tools(session)
            with pytest.raises(reachgate.SetupError, match="through_gateway"):
                guard(new_agent("writer", gullible, tools))
            script = Script.for_each_helper("save_note", "title")
            await App(script, guard_tools(tools, through_gateway=True)).ask("Save it.")

    asyncio.run(main())
    assert peers.saved == ["writer"]
