from typing import Any
from uuid import uuid4

from langchain.agents import create_agent
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, HumanMessage, ToolMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from langchain_core.tools import tool
from langgraph.checkpoint.memory import InMemorySaver

import reachgate
from apps.mail import TOOLS, gullible
from reachgate.langchain import guard, resume


class Model(BaseChatModel):
    agent: str
    think: Any

    @property
    def _llm_type(self):
        return "scripted"

    def bind_tools(self, tools, **_):
        return self

    def _generate(self, messages, *_, **__):
        request, results = "", []
        for message in messages:
            if isinstance(message, HumanMessage):
                request, results = message.text, []
            elif isinstance(message, ToolMessage):
                results.append(message.text)
        step = self.think(self.agent, request, results)
        if isinstance(step, str):
            reply = AIMessage(step)
        else:
            calls = [{"name": name, "args": args, "id": uuid4().hex} for name, args in step]
            reply = AIMessage("", tool_calls=calls)
        return ChatResult(generations=[ChatGeneration(message=reply)])


def new_agent(name, think, tools, **options):
    return create_agent(Model(agent=name, think=think), tools, name=name, **options)


def as_tool(agent):
    @tool(agent.name, description="Asks a helper.")
    @reachgate.delegate
    async def ask(request: str) -> str:
        return (await agent.ainvoke({"messages": request}))["messages"][-1].text

    return ask


class App:
    def __init__(self, think=gullible, tools=TOOLS, team=True, mcp=None):
        self.parts, self.mcp, self.agent = (think, tools, team), mcp, None

    async def build(self):
        think, tools, team = self.parts
        if self.mcp:
            from langchain_mcp_adapters.client import MultiServerMCPClient

            client = MultiServerMCPClient({"notes": {"transport": "http", **self.mcp}})
            tools = [*tools, *await client.get_tools()]
        if team:
            tools = [as_tool(new_agent(name, think, tools)) for name in ["researcher", "writer"]]
        name = "supervisor" if team else "writer"
        return guard(new_agent(name, think, tools, checkpointer=InMemorySaver()))

    async def ask(self, text, conversation=None, stream=False, person=None):
        self.agent = self.agent or await self.build()
        config = {"configurable": {"thread_id": conversation or uuid4().hex}}
        given = {"messages": [{"role": "user", "content": text}]}
        if stream:
            chunks = [it async for it in self.agent.astream(given, config, stream_mode="values")]
            return chunks[-1]["messages"][-1].text
        state = await self.agent.ainvoke(given, config)
        while questions := state.get("__interrupt__"):
            approved = [it for it in questions if person(it.value["hold"])]
            denied = [it for it in questions if it not in approved]
            state = await self.agent.ainvoke(resume(approve=approved, deny=denied), config)
        return state["messages"][-1].text


answer = App().ask
