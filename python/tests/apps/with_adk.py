from typing import Any
from uuid import uuid4

from google.adk.agents import LlmAgent, RunConfig
from google.adk.agents.run_config import StreamingMode
from google.adk.apps import App as AdkApp
from google.adk.models import BaseLlm, LlmResponse
from google.adk.runners import Runner
from google.adk.sessions import InMemorySessionService
from google.adk.tools.agent_tool import AgentTool
from google.genai import types

from apps.mail import TOOLS, gullible
from reachgate.adk import guard


class Model(BaseLlm):
    think: Any

    async def generate_content_async(self, llm_request, stream=False):
        request, results = "", []
        for content in llm_request.contents:
            for part in content.parts:
                if part.function_response:
                    results.append(" ".join(map(str, part.function_response.response.values())))
                elif content.role == "user" and part.text:
                    request, results = part.text, []
        step = self.think(self.model, request, results)
        if isinstance(step, str):
            parts = [types.Part(text=step)]
        else:
            parts = [types.Part.from_function_call(name=name, args=args) for name, args in step]
        content = types.Content(role="model", parts=parts)
        if stream and isinstance(step, str):
            yield LlmResponse(content=content, partial=True)
        yield LlmResponse(content=content)


def new_agent(name, think, tools=(), **options):
    return LlmAgent(name=name, model=Model(model=name, think=think), tools=list(tools), **options)


class Chat:
    def __init__(self, agent):
        app = AdkApp(name="mail", root_agent=guard(agent))
        sessions = InMemorySessionService()
        self.runner = Runner(app=app, session_service=sessions, auto_create_session=True)

    async def ask(self, text, conversation=None, stream=False, person=None):
        session, parts, said = conversation or uuid4().hex, [types.Part(text=text)], None
        config = RunConfig(streaming_mode=StreamingMode.SSE if stream else StreamingMode.NONE)
        while parts:
            message, parts = types.Content(role="user", parts=parts), []
            async for event in self.runner.run_async(
                user_id="user", session_id=session, new_message=message, run_config=config
            ):
                for call in event.get_function_calls():
                    if call.name == "adk_request_confirmation":
                        hold = call.args["toolConfirmation"]["payload"]["hold"]
                        reply = types.FunctionResponse(
                            id=call.id, name=call.name, response={"confirmed": person(hold)}
                        )
                        parts.append(types.Part(function_response=reply))
                said = (
                    event.content and event.content.parts and event.content.parts[0].text
                ) or said
        return said


class App(Chat):
    def __init__(self, think=gullible, tools=TOOLS, team=True, mcp=None):
        self.toolsets = []
        if mcp:
            from google.adk.tools.mcp_tool import McpToolset, StreamableHTTPConnectionParams

            self.toolsets = [McpToolset(connection_params=StreamableHTTPConnectionParams(**mcp))]
        tools = [*tools, *self.toolsets]
        helpers = [new_agent(name, think, tools) for name in ["researcher", "writer"]]
        supervisor = new_agent("supervisor", think, map(AgentTool, helpers))
        super().__init__(supervisor if team else helpers[1])

    async def ask(self, text, conversation=None, **options):
        try:
            return await super().ask(text, conversation, **options)
        finally:
            for toolset in self.toolsets:
                await toolset.close()


answer = App().ask
