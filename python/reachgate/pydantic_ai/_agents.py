"""Finds an agent's sub-agents and what cannot be decided, and makes each run a hop."""

import inspect
from collections.abc import Collection, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import partial
from types import UnionType
from typing import Any, TypeVar, Union, get_args, get_origin

from pydantic_ai import Agent, AgentRunResult, DeferredToolRequests, RunContext
from pydantic_ai.capabilities import AbstractCapability, CapabilityOrdering
from pydantic_ai.models import ModelRequestContext
from pydantic_ai.toolsets import AbstractToolset, ExternalToolset, FunctionToolset

from .._calls import ABSENT
from .._context import Caller, carried, current_caller, current_hop, in_unguarded_agent, setting
from .._decorators import asks_gateway_itself
from .._errors import SetupError, unguarded
from .._hops import astart
from .._introspection import intercept_class, referenced_by
from .._names import check_distinct
from .._threads import in_thread
from ._tools import DecidedToolset, leaves_of

A = TypeVar("A", bound=Agent[Any, Any])

# The attribute that marks a guarded agent. It holds the agent's `allow_unguarded`.
_ALLOWED = "_reachgate_allowed"
# It only looks among the tools that the agent has anyway.
_HARMLESS_NATIVE_TOOLS = ("tool_search",)

_running: ContextVar[frozenset[str] | None] = carried("pydantic_ai")


def guard(agent: A, *, allow_unguarded: Collection[str] = ()) -> A:
    """Guards an agent in place, with its tools and the agents that they run, and returns it.

    Args:
        agent: An agent with a `name`, which is also its name at the gateway.
        allow_unguarded: The native tools, external tools and output functions that may run
            undecided.
    """
    if not isinstance(agent, Agent):
        raise SetupError("`guard` takes an `Agent`: guard it before you wrap it")
    found: list[Agent[Any, Any]] = [agent]
    for each in found:
        allowed = getattr(each, _ALLOWED, allow_unguarded)
        _check_native_tools(_name_of(each), each.root_capability.get_native_tools(), allowed)
        for function in _functions_of(each, allowed):
            for _, other in referenced_by(function, Agent):
                if not any(other is known for known in found):
                    found.append(other)
    check_distinct(map(_name_of, found))
    for each in found:
        vars(each).setdefault(_ALLOWED, frozenset(allow_unguarded))
    return agent


def _iter(agent: Agent[Any, Any], iterate: Any, /, *args: Any, **options: Any) -> Any:
    """Every way to run an agent goes through `iter`."""
    allowed = getattr(agent, _ALLOWED, _running.get())
    if allowed is None and current_caller.get() is not None:
        allowed = frozenset()
    added: AbstractCapability[Any] = _Unguarded()
    if allowed is not None:
        outputs = list(_outputs(options.get("output_type") or agent.output_type))
        _output_functions(_name_of(agent), outputs, allowed)
        may_pause = any(each is DeferredToolRequests for each in outputs)
        added = _Guard(_name_of(agent), allowed, may_pause)
    options["capabilities"] = [*(options.get("capabilities") or ()), added]
    return iterate(*args, **options)


@dataclass
class _Unguarded(AbstractCapability[Any]):
    async def wrap_run(self, ctx: RunContext[Any], *, handler: Any) -> AgentRunResult[Any]:
        with setting(in_unguarded_agent, True):
            result: AgentRunResult[Any] = await handler()
        return result


@dataclass
class _Guard(AbstractCapability[Any]):
    name: str
    allowed: frozenset[str]
    may_pause: bool

    def get_ordering(self) -> CapabilityOrdering:
        return CapabilityOrdering(position="outermost")

    def get_wrapper_toolset(self, toolset: AbstractToolset[Any]) -> AbstractToolset[Any]:
        return DecidedToolset(toolset, self.allowed, self.may_pause)

    async def wrap_run(self, ctx: RunContext[Any], *, handler: Any) -> AgentRunResult[Any]:
        hop = await astart([self.name], _text_of(ctx.prompt), ctx.conversation_id)
        try:
            with setting(current_caller, Caller(hop)), setting(_running, self.allowed):
                result: AgentRunResult[Any] = await handler()
        except BaseException as error:
            await in_thread(partial(hop.fail, error))
            raise
        if isinstance(result.output, DeferredToolRequests):
            await in_thread(hop.release)
        elif (replacement := await in_thread(partial(hop.finish, result.output))) is not ABSENT:
            return replace(result, output=replacement)
        return result

    async def prepare_model_request(
        self, ctx: RunContext[Any], request_context: ModelRequestContext
    ) -> ModelRequestContext:
        native = request_context.model_request_parameters.native_tools
        _check_native_tools(self.name, native, self.allowed)
        return request_context

    async def after_output_process(self, ctx: RunContext[Any], *, output: Any, **_: Any) -> Any:
        # The consumer of a stream has the output before the run ends.
        if not ctx.partial_output:
            current_hop(f"`{self.name}` answered").note_answer(output)
        return output


def _name_of(agent: Agent[Any, Any]) -> str:
    if not agent.name:
        raise SetupError("the gateway knows an agent by its name: give each `Agent` a `name`")
    return agent.name


def _text_of(prompt: str | Sequence[object] | None) -> str:
    parts = [prompt] if isinstance(prompt, str) else prompt or ()
    return "\n".join(part for part in parts if isinstance(part, str))


def _check_native_tools(agent: str, tools: Sequence[Any], allowed: Collection[str]) -> None:
    for tool in tools:
        # A function that picks a tool is checked once it has picked one.
        kind = getattr(tool, "kind", None)
        if kind and kind not in (*allowed, *_HARMLESS_NATIVE_TOOLS):
            raise unguarded(f"`{agent}` has the tool `{kind}`, which the provider runs", kind)


def _functions_of(agent: Agent[Any, Any], allowed: Collection[str]) -> Iterator[object]:
    yield from _output_functions(_name_of(agent), list(_outputs(agent.output_type)), allowed)
    for toolset in agent.toolsets:
        for leaf in leaves_of(toolset):
            if isinstance(leaf, FunctionToolset):
                yield from (tool.function for tool in leaf.tools.values())
            elif isinstance(leaf, ExternalToolset):
                DecidedToolset.check_external(leaf.tool_defs, allowed)


def _outputs(spec: Any) -> Iterator[Any]:
    """The types and functions in an `output_type`."""
    if isinstance(spec, list | tuple):
        for each in spec:
            yield from _outputs(each)
    elif type(spec).__module__ == "pydantic_ai.output":
        for name in ("output", "outputs", "output_function"):
            if hasattr(spec, name):
                yield from _outputs(getattr(spec, name))
    elif isinstance(spec, UnionType) or get_origin(spec) is Union:
        yield from _outputs(get_args(spec))
    else:
        yield spec


def _output_functions(agent: str, outputs: list[Any], allowed: Collection[str]) -> list[Any]:
    """The model calls these too, but their result is the run's, so no stub can stand in."""
    functions = [each for each in outputs if inspect.isroutine(each) or isinstance(each, partial)]
    for function in functions:
        name = str(getattr(getattr(function, "func", function), "__name__", "output"))
        if not asks_gateway_itself(function) and name not in allowed:
            raise unguarded(
                f"`{agent}` has the output function `{name}`, which is not marked with "
                "`@reachgate.tool` or `@reachgate.delegate`",
                name,
            )
    return functions


intercept_class(Agent, "iter", _iter)
