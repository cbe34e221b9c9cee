"""Finds the agents that a run can reach, and makes each handoff a hop."""

import copy
import inspect
from collections.abc import Collection
from dataclasses import dataclass
from functools import partial
from typing import Any

from agents import Agent, FunctionTool, Handoff, RunContextWrapper, handoff
from agents.tool import ProgrammaticToolCallingTool, ToolSearchTool

from .._errors import Refused, SetupError, unguarded
from .._introspection import intercept
from .._names import agent_name, check_distinct
from .._threads import in_thread
from ._history import handoff_targets
from ._run import current_run, running
from ._tools import guarded_copy

# The last two only find and call the agent's other tools.
_DECIDABLE = (FunctionTool, ToolSearchTool, ProgrammaticToolCallingTool)


def guard_all(root: Agent[Any], allowed: Collection[str]) -> None:
    agents = _reachable(root, through_tools=True)
    check_distinct(agent.name for agent in agents)
    for agent in agents:
        _check_tools(agent, agent.tools, allowed)
    for agent in agents:
        intercept(agent, get_all_tools=_get_all_tools)
        _guard_handoffs(agent)


def handoffs_from(root: Agent[Any]) -> list[Agent[Any]]:
    return _reachable(root, through_tools=False)


def _reachable(root: Agent[Any], *, through_tools: bool) -> list[Agent[Any]]:
    agents = [root]
    for agent in agents:
        found = [target for _, target in handoff_targets(agent)]
        if through_tools:
            found += [getattr(tool, "_agent_instance", None) for tool in agent.tools]
        for each in found:
            if each is not None and all(each is not known for known in agents):
                agents.append(each)
    return agents


def _check_tools(agent: Agent[Any], tools: list[Any], allowed: Collection[str]) -> None:
    own = getattr(agent, "_reachgate_allowed", ())
    for tool in tools:
        if not isinstance(tool, _DECIDABLE) and tool.name not in (*allowed, *own):
            what = f"`{agent.name}` has the tool `{tool.name}`, which is not a function tool"
            raise unguarded(what, tool.name)


async def _get_all_tools(agent: Agent[Any], get: Any, run_context: RunContextWrapper[Any]) -> Any:
    """The SDK calls this before each turn, and outside any run when it loads a `RunState`."""
    if (run := current_run.get()) is not None:
        await run.begin_turn(run_context)
    _guard_handoffs(agent)
    tools = await get(run_context)
    if run is not None:
        _check_tools(agent, tools, run.allowed)
    return [guarded_copy(it, agent) if isinstance(it, FunctionTool) else it for it in tools]


def _guard_handoffs(agent: Agent[Any]) -> None:
    if not all(map(_is_guarded, agent.handoffs)):
        agent.handoffs = [it if _is_guarded(it) else _guarded(it) for it in agent.handoffs]


def _is_guarded(item: object) -> bool:
    return isinstance(getattr(item, "on_invoke_handoff", None), _HandOver)


def _guarded(item: Any) -> Any:
    own = item if isinstance(item, Handoff) else handoff(item)
    guarded, hand_over = copy.copy(own), _HandOver(own)
    guarded.on_invoke_handoff, guarded.failure_error_function = hand_over, hand_over.explain
    return guarded


@dataclass
class _HandOver:
    own: Handoff[Any, Any]

    async def __call__(self, context: RunContextWrapper[Any], arguments: str) -> Any:
        run = running()
        text = arguments if self.own.input_json_schema.get("properties") else ""
        hop = await run.hand_over(self.own.agent_name, text)
        try:
            agent = await self.own.on_invoke_handoff(context, arguments)
            if agent_name(agent.name) != hop.agent:
                raise SetupError(f"the handoff to `{hop.agent}` went to `{agent.name}` instead")
            guard_all(agent, run.allowed)
        except BaseException as error:
            await in_thread(partial(hop.fail, error))
            raise
        await run.move_to(hop)
        return agent

    async def explain(self, context: RunContextWrapper[Any], error: Exception) -> str:
        if isinstance(error, Refused):
            return str(error)
        if self.own.failure_error_function is None or isinstance(error, SetupError):
            raise error
        message = self.own.failure_error_function(context, error)
        return await message if inspect.isawaitable(message) else message
