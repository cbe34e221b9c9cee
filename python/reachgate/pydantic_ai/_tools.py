"""Has the gateway decide each call of a Pydantic AI tool."""

import sys
from collections.abc import Awaitable, Callable, Collection, Iterable
from dataclasses import dataclass, is_dataclass, replace
from functools import partial
from typing import Any

from pydantic import BaseModel
from pydantic_ai import RunContext, ToolDefinition, ToolReturn
from pydantic_ai.exceptions import ApprovalRequired, ToolFailed
from pydantic_ai.toolsets import AbstractToolset, ToolsetTool, WrapperToolset

from .._approvals import awith_approver, hold_to_pause_for
from .._calls import Outcome, outcome_of
from .._context import Task, current_hop
from .._decorators import asks_gateway_itself
from .._errors import Held, Refused, unguarded
from .._functions import FunctionCall, ResultFormat
from .._introspection import intercept
from .._network import mcp_meta, refusal_in
from .._settings import is_at_gateway
from .._threads import in_thread


@dataclass
class DecidedToolset(WrapperToolset[Any]):
    """As a toolset, it gets the arguments after validation and after every hook."""

    allowed: Collection[str]
    may_pause: bool

    @staticmethod
    def check_external(tools: Iterable[ToolDefinition], allowed: Collection[str]) -> None:
        for tool in tools:
            if tool.name not in allowed:
                raise unguarded(f"the tool `{tool.name}` runs outside the agent", tool.name)

    async def get_tools(self, ctx: RunContext[Any]) -> dict[str, ToolsetTool[Any]]:
        tools = await super().get_tools(ctx)
        definitions = (tool.tool_def for tool in tools.values())
        self.check_external((each for each in definitions if each.kind == "external"), self.allowed)
        return tools

    async def call_tool(
        self, name: str, tool_args: dict[str, Any], ctx: RunContext[Any], tool: ToolsetTool[Any]
    ) -> Any:
        hop = current_hop(f"`{name}` was called")
        run = partial(self.wrapped.call_tool, name, tool_args, ctx, tool)
        try:
            if _is_decided_elsewhere(tool):
                attempt = partial(awith_approver, run, hop.task)
            else:
                schema = tool.tool_def.parameters_json_schema
                arguments = _as_in_schema(tool_args, schema)
                code = [_function_of(tool), ctx]
                call = FunctionCall(hop, name, arguments, schema, results=_RESULTS, code=code)
                attempt = partial(call.arun, run)
            return await self._with_user(attempt, ctx, tool.tool_def, hop.task)
        except Refused as refusal:
            raise ToolFailed(str(refusal)) from None

    async def _with_user(
        self,
        attempt: Callable[[], Awaitable[Any]],
        ctx: RunContext[Any],
        tool: ToolDefinition,
        task: Task,
    ) -> Any:
        try:
            return await attempt()
        except Held as held:
            if not self._can_ask(ctx) or not (hold := await hold_to_pause_for(held, task)):
                raise
        match ctx.tool_call_metadata:
            case {"hold": {"id": hold.id}}:
                is_about_hold = True
            case _:
                # With `requires_approval`, the first answer is to the tool's own question.
                is_about_hold = tool.kind != "unapproved"
        if not (ctx.tool_call_approved and is_about_hold):
            raise ApprovalRequired({"question": str(hold), "hold": hold.to_dict()})
        await in_thread(hold.approve)
        return await attempt()

    def _can_ask(self, ctx: RunContext[Any]) -> bool:
        root = ctx.root_capability
        return self.may_pause or (root is not None and root._handles_deferred_tool_calls(ctx))


def leaves_of(toolset: AbstractToolset[Any]) -> list[AbstractToolset[Any]]:
    leaves: list[AbstractToolset[Any]] = []
    toolset.apply(leaves.append)
    return leaves


def _as_in_schema(arguments: dict[str, Any], schema: dict[str, Any]) -> Any:
    """If a function's only parameter is a record, the model sees its fields as the arguments."""
    values = list(arguments.values())
    if len(values) == 1 and arguments.keys().isdisjoint(schema.get("properties") or arguments):
        (only,) = values
        if isinstance(only, dict | BaseModel) or is_dataclass(only):
            return only
    return arguments


def _source_of(tool: Any) -> Any:
    return _source_of(tool.source_tool) if hasattr(tool, "source_tool") else tool


def _function_of(tool: Any) -> object:
    schema = getattr(getattr(_source_of(tool), "call_func", None), "__self__", None)
    return schema and schema.function


def _is_decided_elsewhere(tool: Any) -> bool:
    if function := _function_of(tool):
        return asks_gateway_itself(function)
    # Not imported here, since the MCP client is optional.
    mcp, leaves = sys.modules.get("pydantic_ai.mcp"), leaves_of(_source_of(tool).toolset)
    if mcp is None or len(leaves) != 1 or not isinstance(leaves[0], mcp.MCPToolset):
        return False
    toolset: Any = leaves[0]
    if not is_at_gateway(getattr(toolset.client.transport, "url", None)):
        return False
    intercept(toolset, _call_tool_checked=_call_with_chain)
    return True


async def _call_with_chain(
    toolset: object, call: Any, /, *args: Any, metadata: Any, **options: Any
) -> Any:
    try:
        return await call(*args, metadata=mcp_meta(metadata), **options)
    except Exception as error:
        # By default a tool's error asks the model to retry, and the second one ends the run.
        if refusal := refusal_in(str(error)):
            raise refusal from None
        raise


class _Results(ResultFormat):
    def read(self, result: Any) -> Any:
        return result.return_value if isinstance(result, ToolReturn) else result

    def replace(self, result: Any, value: Any) -> Any:
        return replace(result, return_value=value) if isinstance(result, ToolReturn) else value

    def outcome_of(self, error: BaseException) -> Outcome:
        if isinstance(error, ApprovalRequired):
            return "not_dispatched"
        # The framework turns a tool's time-out into `ModelRetry`, and hides the cause.
        return "unknown" if isinstance(error.__context__, TimeoutError) else outcome_of(error)


_RESULTS = _Results()
