import contextlib
import json
from uuid import uuid4

from agents import Agent, Runner, RunState, SQLiteSession, function_tool
from agents.mcp import MCPServerStreamableHttp
from agents.models.interface import Model as BaseModel
from agents.testing import ScriptedModel, assistant_message, function_call

from apps.mail import TOOLS, gullible
from reachgate.openai_agents import guard, hold_of


class Model(BaseModel):
    def __init__(self, agent, think):
        self.agent, self.think = agent, think

    async def get_response(self, system_instructions, input, *args, **kwargs):
        return await self.reply(input).get_response(system_instructions, input, *args, **kwargs)

    def stream_response(self, system_instructions, input, *args, **kwargs):
        return self.reply(input).stream_response(system_instructions, input, *args, **kwargs)

    def reply(self, items):
        request, results = "", []
        for item in items:
            if item.get("role") == "user":
                request, results = item["content"], []
            elif item.get("type") == "function_call_output":
                results.append(str(item["output"]))
        step = self.think(self.agent, request, results)
        if isinstance(step, str):
            return ScriptedModel([[assistant_message(step, item_id=uuid4().hex)]])
        calls = [
            # `as_tool` names its argument `input`.
            function_call(
                name, {"input": args["request"]} if "request" in args else args, call_id=uuid4().hex
            )
            for name, args in step
        ]
        return ScriptedModel([calls])


def new_agent(name, think, tools=(), **options):
    tools = [function_tool(it) if callable(it) else it for it in tools]
    return Agent(name=name, model=Model(name, think), tools=tools, **options)


class App:
    def __init__(self, think=gullible, tools=TOOLS, team=True, mcp=None):
        self.servers = (
            [MCPServerStreamableHttp(mcp, client_session_timeout_seconds=60)] if mcp else []
        )
        helpers = [
            new_agent(name, think, tools, mcp_servers=self.servers)
            for name in ["researcher", "writer"]
        ]
        tools = [it.as_tool(it.name, "Asks a helper.") for it in helpers]
        self.agent = guard(new_agent("supervisor", think, tools) if team else helpers[1])
        self.sessions = {}

    async def ask(self, text, conversation=None, stream=False, person=None):
        session = conversation and self.sessions.setdefault(
            conversation, SQLiteSession(conversation)
        )
        async with contextlib.AsyncExitStack() as stack:
            for server in self.servers:
                await stack.enter_async_context(server)
            if stream:
                result = Runner.run_streamed(self.agent, text, session=session)
                async for _ in result.stream_events():
                    pass
            else:
                result = await Runner.run(self.agent, text, session=session)
            while result.interruptions:
                # As an app would that saves the run until the user answers.
                saved = json.loads(result.to_state().to_string())
                state = await RunState.from_json(self.agent, saved)
                for item in state.get_interruptions():
                    is_approved = person(hold_of(state, item).to_dict())
                    (state.approve if is_approved else state.reject)(item)
                result = await Runner.run(self.agent, state, session=session)
        return result.final_output


answer = App().ask
