"""Checks a tree of ADK agents, and makes each run of one of them a hop.

ADK's callbacks cannot wrap an agent or a run, and it copies agents as it runs them. So two methods
are intercepted for every instance. They decide nothing outside a guarded run.
"""

from collections.abc import AsyncGenerator, Collection, Iterator
from contextlib import aclosing, contextmanager
from functools import partial
from typing import Any, TypeVar
from urllib.parse import quote

from google.adk.agents import BaseAgent
from google.adk.events import Event
from google.adk.runners import Runner
from google.adk.tools.agent_tool import AgentTool
from google.adk.tools.base_tool import BaseTool
from google.adk.workflow import BaseNode
from google.genai import types

from .._calls import ABSENT
from .._context import Caller, aiterate_in, current_caller, current_hop, in_unguarded_agent, setting
from .._errors import SetupError, unguarded
from .._hops import Hop, astart
from .._introspection import intercept, intercept_class
from .._names import check_distinct
from .._threads import in_thread
from ._remote import class_named, connect_to_chain, is_behind_gateway
from ._run import Run, current_run, step
from ._tools import ToolPlugin, check_tool

N = TypeVar("N", bound=BaseNode)

# These run their tools where ADK does not see them.
_OPAQUE_AGENTS = ("RemoteA2aAgent", "ManagedAgent", "LangGraphAgent", "AntigravityAgent")


def guard(agent: N, *, allow_unguarded: Collection[str] = ()) -> N:
    """Guards a root agent or workflow in place, with its tools and sub-agents, and returns it.

    Args:
        agent: What you pass to `Runner` or `App`, or export as `root_agent`.
        allow_unguarded: The built-in tools and remote agents that may run undecided. The name
            `code_executor` stands for an agent's code executor.
    """
    if not isinstance(agent, BaseNode):
        raise SetupError("`guard` takes the root agent, and not its `Runner` or `App`")
    allowed, found = frozenset(allow_unguarded), [agent]
    for each in found:
        _check(each, allowed)
        for other in _children(each):
            if not any(other is known for known in found):
                found.append(other)
    check_distinct(each.name for each in found if isinstance(each, BaseAgent))
    # ADK's copies of the agent keep its class.
    intercept(agent, {"__reachgate_allowed__": allowed})
    return agent


def _children(node: Any) -> Iterator[Any]:
    yield from getattr(node, "sub_agents", ())
    yield from getattr(getattr(node, "graph", None), "nodes", ())
    yield from (tool.agent for tool in getattr(node, "tools", ()) if isinstance(tool, AgentTool))


def _check(agent: Any, allowed: Collection[str]) -> None:
    name = agent.name
    if is_behind_gateway(agent):
        connect_to_chain(agent)
    elif class_named(agent, *_OPAQUE_AGENTS) and name not in allowed:
        raise unguarded(f"the agent `{name}` runs its tools outside ADK", name)
    if getattr(agent, "code_executor", None) and "code_executor" not in allowed:
        raise unguarded(f"`{name}` runs code that its model writes", "code_executor")
    for tool in getattr(agent, "tools", ()):
        if isinstance(tool, BaseTool):
            check_tool(name, tool, allowed)


def _allowed_for(agent: Any) -> frozenset[str] | None:
    """None if the agent is not guarded. A sub-agent is guarded if its root is."""
    own = getattr(agent, "__reachgate_allowed__", None)
    parent = getattr(agent, "parent_agent", None)
    return _allowed_for(parent) if own is None and parent is not None else own


def _run(runner: Runner, run_async: Any, /, **options: Any) -> AsyncGenerator[Event, None]:
    outer, allowed = current_run.get(), _allowed_for(runner.agent)
    if allowed is None and current_caller.get() is not None:
        allowed = outer.allowed if outer else frozenset()
    events: AsyncGenerator[Event, None] = run_async(**options)
    if allowed is None:
        return aiterate_in(partial(setting, in_unguarded_agent, True), events)
    return _guarded_run(runner, events, options, allowed)


async def _guarded_run(
    runner: Runner, events: Any, options: dict[str, Any], allowed: frozenset[str]
) -> AsyncGenerator[Event, None]:
    ToolPlugin.add_to(runner)
    root: Any = runner.agent
    is_nested = current_run.get() is not None
    if is_nested and is_behind_gateway(root):
        hop = current_hop(f"`{root.name}` was started").retain()
    else:
        # A session's id is unique only for its user.
        conversation = "/".join(
            quote(each, safe="") for each in (options["user_id"], options["session_id"])
        )
        hop = await astart([root.name], _text_of(options.get("new_message")), conversation)
    run = Run(hop, allowed, may_pause=not is_nested)
    async with _Ending(hop, run) as ending, aclosing(_within(run, run.caller, events)) as within:
        async for event in within:
            ending.see(event)
            if not event.partial:
                # Apps often stop reading at the final response, and so before the run ends.
                hop.note_answer(_text_of(event.content))
            yield event
    if ending.replacement is not ABSENT:
        content = types.ModelContent(str(ending.replacement))
        yield Event(author=root.name, content=content)


def _run_agent(agent: BaseAgent, run_agent: Any, context: Any, /, *args: Any) -> Any:
    if (run := current_run.get()) is not None:
        return _guarded_agent(run, agent, context, run_agent(context, *args))
    if _allowed_for(agent) is not None:
        raise SetupError(
            f"`{agent.name}` is guarded, so it must be run by `Runner.run` or `Runner.run_async`, "
            "under a root agent that is guarded too"
        )
    return run_agent(context, *args)


async def _guarded_agent(
    run: Run, agent: BaseAgent, context: Any, events: Any
) -> AsyncGenerator[Event, None]:
    _check(agent, run.allowed)
    if (hop := run.transfers.pop(agent.name, None)) is None:
        if current_caller.get() is run.caller:
            hop = await run.resume(agent, context.session.events)
        else:
            hop = await step(current_hop(f"`{agent.name}` was started"), agent)
    async with _Ending(hop) as ending, aclosing(_within(run, Caller(hop), events)) as within:
        async for event in within:
            name = event.actions.transfer_to_agent
            if name and event.author == agent.name and name not in run.transfers:
                # A callback or a custom agent has transferred, so there is no tool to fail.
                await run.transfer(hop, agent, name, "")
            ending.see(event)
            yield event


def _within(run: Run, caller: Caller, events: Any) -> AsyncGenerator[Event, None]:
    @contextmanager
    def scope() -> Iterator[None]:
        with setting(current_run, run), setting(current_caller, caller):
            yield

    return aiterate_in(scope, events)


class _Ending:
    """Ends a hop with the last text that was said in it."""

    def __init__(self, hop: Hop, run: Run | None = None) -> None:
        self.replacement: Any = ABSENT
        self._hop, self._run, self._answer = hop, run, ""

    def see(self, event: Event) -> None:
        if not event.partial and event.author != "user":
            self._answer = _text_of(event.content) or self._answer

    async def __aenter__(self) -> "_Ending":
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        await in_thread(partial(self._end, error))

    def _end(self, error: BaseException | None) -> None:
        if self._run is not None:
            self._run.drop_transfers()
        if error is not None:
            self._hop.fail(error)
        else:
            self.replacement = self._hop.finish(self._answer)


def _text_of(content: types.Content | None) -> str:
    parts = (content.parts if content else None) or ()
    return "\n".join(part.text for part in parts if part.text and not part.thought)


intercept_class(Runner, "run_async", _run)
intercept_class(BaseAgent, "_run_with_lifecycle", _run_agent)
