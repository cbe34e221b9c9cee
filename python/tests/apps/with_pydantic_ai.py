import json

from pydantic_ai import Agent, DeferredToolRequests, DeferredToolResults, Tool
from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart
from pydantic_ai.models.function import DeltaToolCall, FunctionModel

import reachgate
from apps.mail import TOOLS, gullible
from reachgate.pydantic_ai import guard


def new_model(agent, think):
    def next_step(messages):
        request, results = "", []
        for part in (part for message in messages for part in message.parts):
            if part.part_kind == "user-prompt":
                request, results = part.content, []
            elif part.part_kind in ("tool-return", "retry-prompt"):
                results.append(str(part.content))
        return think(agent, request, results)

    async def reply(messages, _):
        step = next_step(messages)
        is_text = isinstance(step, str)
        return ModelResponse([TextPart(step)] if is_text else [ToolCallPart(*it) for it in step])

    async def stream(messages, _):
        step = next_step(messages)
        if isinstance(step, str):
            yield step
        else:
            yield {n: DeltaToolCall(name, json.dumps(args)) for n, (name, args) in enumerate(step)}

    return FunctionModel(reply, stream_function=stream)


def new_agent(name, think, tools=(), **options):
    return Agent(new_model(name, think), name=name, tools=tools, **options)


def as_tool(agent):
    @reachgate.delegate
    async def ask(request: str) -> str:
        return (await agent.run(request)).output

    return Tool(ask, name=agent.name)


class App:
    def __init__(self, think=gullible, tools=TOOLS, team=True, mcp=None):
        toolsets = []
        if mcp:
            from pydantic_ai.mcp import MCPToolset

            toolsets = [MCPToolset(mcp["url"], headers=mcp.get("headers"))]
        if team:
            names = ["researcher", "writer"]
            tools = [as_tool(new_agent(name, think, tools, toolsets=toolsets)) for name in names]
        self.agent = new_agent(
            "supervisor" if team else "writer",
            think,
            tools,
            toolsets=[] if team else toolsets,
            output_type=[str, DeferredToolRequests],
        )
        guard(self.agent)
        self.histories = {}

    async def ask(self, text, conversation=None, stream=False, person=None):
        history = self.histories.get(conversation)
        if stream:
            async with self.agent.run_stream(text, message_history=history) as streamed:
                return await streamed.get_output()
        result = await self.agent.run(text, message_history=history)
        while isinstance(requests := result.output, DeferredToolRequests):
            answers = {id: person(it["hold"]) for id, it in requests.metadata.items()}
            result = await self.agent.run(
                message_history=result.all_messages(),
                deferred_tool_results=DeferredToolResults(approvals=answers),
            )
        if conversation:
            self.histories[conversation] = result.all_messages()
        return result.output


answer = App().ask
