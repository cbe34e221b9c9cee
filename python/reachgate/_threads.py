"""Runs requests to the gateway in threads, for async code.

A request in a thread finishes even if its task is cancelled, so no admitted call is left open.
One pool of connections also serves every event loop in this way.
"""

import asyncio
import contextvars
import os
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from typing import TypeVar

T = TypeVar("T")

# Threads start only when all others are busy. A rule with `wait` keeps one for each held call.
_MAX_THREADS = 1024


@cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(_MAX_THREADS, thread_name_prefix="reachgate")


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.cache_clear)


def in_background(work: Callable[[], T]) -> Future[T]:
    return _pool().submit(contextvars.copy_context().run, work)


async def in_thread(work: Callable[[], T], undo: Callable[[T], object] | None = None) -> T:
    """Runs `work`. If the task is cancelled meanwhile, `undo` gets the result instead."""
    future = in_background(work)
    waiter = asyncio.wrap_future(future)
    try:
        return await asyncio.shield(waiter)
    except asyncio.CancelledError:
        waiter.add_done_callback(lambda done: done.cancelled() or done.exception())
        if undo is not None:
            future.add_done_callback(
                lambda done: done.exception() or in_background(lambda: undo(done.result()))
            )
        raise
