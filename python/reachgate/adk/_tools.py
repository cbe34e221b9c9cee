"""Has the gateway decide each call of an ADK tool, and each transfer that a tool asks for."""

import inspect
from collections.abc import Awaitable, Callable, Collection
from functools import partial
from typing import Any

from google.adk.agents.callback_context import CallbackContext
from google.adk.plugins import BasePlugin
from google.adk.runners import Runner
from google.adk.tools.agent_tool import AgentTool
from google.adk.tools.base_tool import BaseTool
from google.adk.tools.exit_loop_tool import exit_loop
from google.adk.tools.function_tool import FunctionTool
from google.adk.tools.get_user_choice_tool import get_user_choice
from google.adk.tools.tool_context import ToolContext
from google.adk.tools.transfer_to_agent_tool import transfer_to_agent

from .._approvals import answer_hold, awith_approver, deny_call, hold_to_pause_for
from .._context import current_hop
from .._decorators import asks_gateway_itself
from .._errors import Held, refusal_behind, unguarded
from .._functions import FunctionCall, ResultFormat
from .._hops import Hop
from .._introspection import intercept
from .._network import mcp_meta, refusal_in
from .._settings import is_at_gateway
from .._threads import in_thread
from ._remote import class_named
from ._run import Run, current_run

# These only steer the run.
_CONTROL_FUNCTIONS = (transfer_to_agent, exit_loop, get_user_choice)
_CONTROL_TOOLS = ("FinishTaskTool", "SetModelResponseTool")
# These only add text to the prompt.
_PROMPT_TOOLS = ("PreloadMemoryTool", "ExampleTool")


def check_tool(agent: str, tool: BaseTool, allowed: Collection[str]) -> None:
    is_built_in = type(tool).run_async is BaseTool.run_async or class_named(
        tool, "VertexAiRagRetrieval"
    )
    if is_built_in and not class_named(tool, *_PROMPT_TOOLS) and tool.name not in allowed:
        raise unguarded(f"`{agent}` has the tool `{tool.name}`, which the provider runs", tool.name)


class ToolPlugin(BasePlugin):
    """Sees the tools that toolsets make during a run."""

    @classmethod
    def add_to(cls, runner: Runner) -> None:
        plugins = runner.plugin_manager.plugins
        # First, since a plugin that answers a callback hides it from the later ones.
        if not plugins or not isinstance(plugins[0], cls):
            plugins[:] = [cls("reachgate"), *(p for p in plugins if not isinstance(p, cls))]

    async def before_model_callback(
        self, *, callback_context: CallbackContext, llm_request: Any
    ) -> None:
        if (run := current_run.get()) is not None:
            for tool in callback_context._invocation_context.canonical_tools_cache or ():
                check_tool(callback_context.agent_name, tool, run.allowed)

    async def before_tool_callback(
        self, *, tool: BaseTool, tool_args: dict[str, Any], tool_context: ToolContext
    ) -> None:
        # The decision waits for `run_async`, since later callbacks may still change the arguments.
        if _is_mcp_at_gateway(tool):
            intercept(tool, run_async=_run_tool, _call_tool_on_session=_call_with_chain)
        elif type(tool) is not BaseTool:
            intercept(tool, run_async=_run_tool)


async def _run_tool(
    tool: BaseTool, run_async: Any, /, *, args: dict[str, Any], tool_context: ToolContext
) -> Any:
    attempt = partial(run_async, args=args, tool_context=tool_context)
    if (run := current_run.get()) is None:
        return await attempt()
    hop, actions = current_hop(f"`{tool.name}` was called"), tool_context.actions
    try:
        result = await _with_user(_decided(tool, hop, args, attempt), run, hop, tool_context)
        if name := actions.transfer_to_agent:
            source: Any = tool_context._invocation_context.agent
            await run.transfer(hop, source, name, actions.transfer_reason or "")
    except Exception as error:
        actions.transfer_to_agent = actions.transfer_reason = None
        if (refusal := refusal_behind(error)) is None:
            raise
        actions.skip_summarization = None
        return {"error": str(refusal)}
    return result


def _decided(
    tool: BaseTool, hop: Hop, args: dict[str, Any], run: Callable[[], Awaitable[Any]]
) -> Callable[[], Awaitable[Any]]:
    if _is_mcp_at_gateway(tool):
        return partial(awith_approver, partial(_raise_refusals, run), hop.task)
    function = getattr(tool, "func", None)
    if (
        isinstance(tool, AgentTool)
        or class_named(tool, *_CONTROL_TOOLS)
        or function in _CONTROL_FUNCTIONS
        or asks_gateway_itself(function)
    ):
        return run
    arguments, code = _arguments(tool, args), [function or run]
    call = FunctionCall(hop, tool.name, arguments, _schema_of(tool), results=_RESULTS, code=code)
    return partial(call.arun, run)


async def _with_user(
    attempt: Callable[[], Awaitable[Any]], run: Run, hop: Hop, context: ToolContext
) -> Any:
    if context.tool_confirmation is not None and (asked := _hold_asked_about(context)):
        if not context.tool_confirmation.confirmed:
            await in_thread(partial(deny_call, asked, hop.task))
        await in_thread(partial(answer_hold, asked, hop.task, approved=True))
    try:
        return await attempt()
    except Held as held:
        if not run.may_pause or not (hold := await hold_to_pause_for(held, hop.task)):
            raise
        context.request_confirmation(hint=str(hold), payload={"hold": hold.to_dict()})
        context.actions.skip_summarization = True
        return {"error": str(held)}


def _hold_asked_about(context: ToolContext) -> str | None:
    """A confirmation that the tool itself asked for answers no hold."""
    for event in reversed(context.session.events):
        if asked := event.actions.requested_tool_confirmations.get(context.function_call_id or ""):
            match asked.payload:
                case {"hold": {"id": str(approval)}}:
                    return approval
            break
    return None


def _arguments(tool: BaseTool, args: dict[str, Any]) -> dict[str, Any]:
    """The arguments as a `FunctionTool` passes them: converted, with defaults, and no others."""
    if not isinstance(tool, FunctionTool) or not tool._spec.has_signature:
        return args
    converted, _ = tool._preprocess_args_with_validation(args)
    # A subclass may use arguments that its function's signature does not show.
    is_plain = inspect.unwrap(type(tool).run_async) is inspect.unwrap(FunctionTool.run_async)
    arguments = {} if is_plain else dict(converted)
    for name, parameter in tool._spec.signature.parameters.items():
        value = converted.get(name, parameter.default)
        if name not in tool._ignore_params and value is not parameter.empty:
            arguments[name] = value
    return arguments


def _schema_of(tool: BaseTool) -> Any:
    declaration = tool._get_declaration()
    if declaration is not None and declaration.parameters is not None:
        schema = declaration.parameters.json_schema
        return schema.model_dump(mode="json", by_alias=True, exclude_none=True)
    return (declaration and declaration.parameters_json_schema) or {"type": "object"}


def _is_mcp_at_gateway(tool: Any) -> bool:
    if class_named(tool, "McpTool") is None:
        return False
    return is_at_gateway(getattr(tool._mcp_session_manager._connection_params, "url", None))


async def _call_with_chain(tool: object, call: Any, /, *args: Any) -> Any:
    """In `_meta`, since ADK would keep a session open for each value of a header."""
    *others, meta = args
    return await call(*others, mcp_meta(meta))


async def _raise_refusals(run: Callable[[], Awaitable[Any]]) -> Any:
    match result := await run():
        case {"isError": True, "content": [{"text": str(text)}]} if refusal := refusal_in(text):
            raise refusal
    return result


class _Results(ResultFormat):
    def is_error(self, result: Any) -> bool:
        """ADK's own tools report a failure in one of these ways."""
        return isinstance(result, dict) and bool(result.get("error") or result.get("isError"))


_RESULTS = _Results()
