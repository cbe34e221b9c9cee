"""Wraps the SDK's runner, which is the only place that sees each run start and end."""

import asyncio
from collections.abc import Collection
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from agents import Agent
from agents.run import AgentRunner, get_default_agent_runner, set_default_agent_runner

from .._context import current_caller, in_unguarded_agent, setting
from .._errors import Refused
from .._introspection import is_intercepted
from .._threads import in_background, in_thread
from ._agents import guard_all, handoffs_from
from ._run import Run, current_run
from ._tools import run_malformed_calls_unasked

A = TypeVar("A", bound=Agent[Any])


def guard(agent: A, *, allow_unguarded: Collection[str] = ()) -> A:
    """Guards an agent in place, with every agent that it hands off to or runs, and returns it.

    Args:
        agent: The agent that takes the user's request.
        allow_unguarded: The hosted and built-in tools that may run undecided, by name.
    """
    guard_all(agent, allow_unguarded)
    for each in handoffs_from(agent):
        vars(each).setdefault("_reachgate_root", agent)
        vars(each)["_reachgate_allowed"] = allow_unguarded
    vars(agent)["_reachgate_root"] = agent
    _wrap_runner()
    return agent


def _wrap_runner() -> None:
    if not isinstance(runner := get_default_agent_runner(), _GuardedRunner):
        set_default_agent_runner(_GuardedRunner(runner))
        run_malformed_calls_unasked()


class _GuardedRunner(AgentRunner):
    def __init__(self, inner: AgentRunner) -> None:
        self._inner = inner

    async def run(self, starting_agent: Any, input: Any, **options: Any) -> Any:
        if (run := _new_run(starting_agent, input, options)) is None:
            with setting(in_unguarded_agent, True):
                return await self._inner.run(starting_agent, input, **options)
        try:
            await run.hop()
            with run.scope():
                result = await self._inner.run(starting_agent, input, **options)
        except BaseException as error:
            await in_thread(partial(run.end, None, error))
            raise
        await in_thread(partial(run.end, result, None))
        return result

    def run_sync(self, starting_agent: Any, input: Any, **options: Any) -> Any:
        if (run := _new_run(starting_agent, input, options)) is None:
            with setting(in_unguarded_agent, True):
                return self._inner.run_sync(starting_agent, input, **options)
        try:
            with run.scope():
                result = self._inner.run_sync(starting_agent, input, **options)
        except BaseException as error:
            run.end(None, error)
            raise
        run.end(result, None)
        return result

    def run_streamed(self, starting_agent: Any, input: Any, **options: Any) -> Any:
        if (run := _new_run(starting_agent, input, options)) is None:
            with setting(in_unguarded_agent, True):
                return self._inner.run_streamed(starting_agent, input, **options)
        with run.scope():
            result = self._inner.run_streamed(starting_agent, input, **options)

        def end(error: BaseException | None) -> None:
            # The answer has been streamed, so it is too late to withhold it.
            with suppress(Refused):
                run.end(result, error)

        def on_done(task: asyncio.Task[Any]) -> None:
            error = asyncio.CancelledError() if task.cancelled() else task.exception()
            # Now, since the app can start its next run before this one has been ended.
            run.note_answer(result.final_output)
            in_background(partial(end, error))

        assert result.run_loop_task is not None
        result.run_loop_task.add_done_callback(on_done)
        return result


def _new_run(agent: Any, input: Any, options: dict[str, Any]) -> Run | None:
    """An agent that a guarded one starts is guarded too."""
    if not is_intercepted(agent) and current_caller.get() is None:
        return None
    outer = current_run.get()
    allowed = getattr(agent, "_reachgate_allowed", outer.allowed if outer else ())
    # Again for each run, since an app may add tools and handoffs at any time.
    guard_all(agent, allowed)
    return Run(agent, input, options, allowed)


_wrap_runner()
