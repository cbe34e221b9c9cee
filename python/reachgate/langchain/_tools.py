"""Has the gateway decide each call of a LangChain tool."""

from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any, TypeVar

from langchain_core.messages import ToolMessage
from langchain_core.tools import BaseTool
from langchain_core.tools.base import _get_runnable_config_param
from langgraph.pregel import Pregel
from langgraph.types import Command, Send

from .._approvals import (
    answer_hold,
    awith_approver,
    deny_call,
    find_hold,
    hold_to_pause_for,
    with_approver,
)
from .._context import current_hop, setting
from .._decorators import asks_gateway_itself
from .._errors import Held, Refused, SetupError
from .._functions import FunctionCall
from .._hops import Hop, aopen
from .._introspection import closure_of, intercept, is_intercepted
from .._threads import in_thread
from ._holds import ask, can_interrupt, denied_hold
from ._mcp import connect_to_chain
from ._messages import ToolResults, record_path
from ._run import GraphRun, ToolStart, current_run, current_tool

T = TypeVar("T", bound=BaseTool)

# langgraph-supervisor and langgraph-swarm put this in the metadata of their hand-over tools.
_HAND_OVER = "__handoff_destination"


def guard_tools(tools: Iterable[T], *, through_gateway: bool | None = None) -> list[T]:
    """Guards tools in place, and returns them. `guard` does this for the tools that it finds.

    Args:
        tools: The tools, such as those that a middleware adds while the agent runs.
        through_gateway: For the tools of an open MCP session, whether it leads to the gateway.
    """
    tools = list(tools)
    for tool in tools:
        if not isinstance(tool, BaseTool):
            raise SetupError("`guard_tools` takes tools: use `@reachgate.tool` on a plain function")
        if is_intercepted(tool):
            continue
        is_function = not (
            connect_to_chain(tool, through_gateway)
            or _HAND_OVER in (tool.metadata or {})
            or _is_graph_as_tool(tool)
            or all(asks_gateway_itself(function) for function in functions_of(tool))
        )
        # `_run` gets the arguments as they are after validation.
        inner: dict[str, Any] = {"_run": _decide if is_function else _pass}
        if type(tool)._arun is not BaseTool._arun:
            inner["_arun"] = _adecide if is_function else _pass
        intercept(tool, run=_run, arun=_arun, **inner)
    return tools


def _is_graph_as_tool(tool: BaseTool) -> bool:
    function = getattr(tool, "func", None)
    if getattr(function, "__module__", None) != "langchain_core.tools.convert":
        return False
    cell = closure_of(function).get("runnable")
    runnable = cell and cell.cell_contents
    return isinstance(getattr(runnable, "bound", runnable), Pregel)


def functions_of(tool: BaseTool) -> list[Any]:
    if functions := [each for name in ("func", "coroutine") if (each := getattr(tool, name, None))]:
        return functions
    return [tool._run] if type(tool)._arun is BaseTool._arun else [tool._run, tool._arun]


def _run(tool: BaseTool, run: Any, /, *args: Any, **options: Any) -> Any:
    hop, call_id = current_hop(f"`{tool.name}` was called"), options.get("tool_call_id")

    def attempt() -> Any:
        with setting(current_tool, ToolStart(tool, call_id)):
            return run(*args, **options)

    try:
        output = _with_user(partial(with_approver, attempt, hop.task), hop)
        for graph, command, agent in _hand_overs(output):
            following = with_approver(partial(hop.hand_over, agent), hop.task)
            _leave_for(graph, following, command, call_id)
    except Refused as refusal:
        return _error(tool, call_id, refusal)
    return output


async def _arun(tool: BaseTool, run: Any, /, *args: Any, **options: Any) -> Any:
    hop, call_id = current_hop(f"`{tool.name}` was called"), options.get("tool_call_id")

    async def attempt() -> Any:
        with setting(current_tool, ToolStart(tool, call_id)):
            return await run(*args, **options)

    try:
        output = await _awith_user(partial(awith_approver, attempt, hop.task), hop)
        for graph, command, agent in _hand_overs(output):
            following = await aopen(partial(hop.hand_over, agent), hop.task)
            _leave_for(graph, following, command, call_id)
    except Refused as refusal:
        return _error(tool, call_id, refusal)
    return output


def _with_user(attempt: Any, hop: Hop) -> Any:
    if approval := denied_hold():
        deny_call(approval, hop.task)
    try:
        return attempt()
    except Held as held:
        if hop.task.approver or not can_interrupt() or not (hold := find_hold(held, hop.task)):
            raise
    answer_hold(hold.id, hop.task, approved=ask(hold))
    return attempt()


async def _awith_user(attempt: Any, hop: Hop) -> Any:
    if approval := denied_hold():
        await in_thread(partial(deny_call, approval, hop.task))
    try:
        return await attempt()
    except Held as held:
        if not can_interrupt() or not (hold := await hold_to_pause_for(held, hop.task)):
            raise
    await in_thread(partial(answer_hold, hold.id, hop.task, approved=ask(hold)))
    return await attempt()


def _error(tool: BaseTool, call_id: str | None, refusal: Refused) -> Any:
    if call_id is None:
        return str(refusal)
    return ToolMessage(str(refusal), tool_call_id=call_id, name=tool.name, status="error")


def _hand_overs(output: Any) -> Iterator[tuple[GraphRun, Command[Any], str]]:
    """The agents that a tool's `Command` goes to, among the nodes beside its own agent."""
    run = current_run.get()
    if run is None or run.parent is None:
        return
    for command in output if isinstance(output, list) else [output]:
        if isinstance(command, Command) and command.graph == Command.PARENT:
            for goto in command.goto if isinstance(command.goto, list | tuple) else [command.goto]:
                node = goto.node if isinstance(goto, Send) else str(goto)
                if agent := run.parent.spec.nodes.get(node):
                    yield run.parent, command, agent


def _leave_for(graph: GraphRun, hop: Hop, command: Command[Any], call_id: str | None) -> None:
    graph.hand_overs.append(hop)
    record_path(command, call_id, hop.path)


def _pass(tool: BaseTool, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    _mark_begun(tool)
    return function(*args, **kwargs)


def _decide(tool: BaseTool, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    run = partial(function, *args, **kwargs)
    return _prepare(tool, function, args, kwargs).run(run) if _mark_begun(tool) else run()


async def _adecide(tool: BaseTool, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    run = partial(function, *args, **kwargs)
    return await (_prepare(tool, function, args, kwargs).arun(run) if _mark_begun(tool) else run())


def _mark_begun(tool: BaseTool) -> bool:
    """Returns False the second time in one call, since `_arun` often calls `_run`."""
    start = current_tool.get()
    if start is None or start.tool is not tool:
        return True
    is_first, start.has_begun = not start.has_begun, True
    return is_first


def _prepare(
    tool: BaseTool, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> FunctionCall:
    # A tool that takes one text has no schema that fits its argument.
    schema: Any = {"type": "object", "properties": tool.args} if args else tool.tool_call_schema
    if not isinstance(schema, dict):
        schema = (getattr(schema, "model_json_schema", None) or schema.schema)()
    declared = list(schema.get("properties", {}))
    shown = tool._filter_injected_args(kwargs).keys() | declared
    shown -= {_get_runnable_config_param(function)}
    arguments = dict(zip([*declared, "input"], args, strict=False))
    arguments |= {name: value for name, value in kwargs.items() if name in shown}
    start = current_tool.get()
    results = ToolResults(
        start.tool_call_id if start else None,
        has_artifact=tool.response_format == "content_and_artifact",
    )
    hop = current_hop(f"`{tool.name}` was called")
    code = [*functions_of(tool), *kwargs.values()]
    return FunctionCall(hop, tool.name, arguments, schema, results=results, code=code)
