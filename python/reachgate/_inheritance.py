"""Carries the running agent and task into the threads and pool jobs that they start.

Python gives those an empty context. An agent that began there would start a new chain, with all of
the user's authority and with its input as the user's words.
"""

from collections.abc import Callable
from concurrent.futures import Future, ProcessPoolExecutor, ThreadPoolExecutor
from contextvars import ContextVar, copy_context
from functools import partial
from multiprocessing.pool import Pool, ThreadPool
from multiprocessing.process import BaseProcess
from queue import Queue
from threading import Thread
from typing import Any

from ._context import (
    CARRIED,
    NO_TASK,
    Caller,
    Inheritance,
    current_caller,
    current_inheritance,
    current_task,
    in_unguarded_agent,
)
from ._introspection import intercept_class

_Values = dict[ContextVar[Any], Any]

_SENDER = "_reachgate_sender"


def install() -> None:
    intercept_class(Thread, "start", _start)
    intercept_class(Future, "add_done_callback", _add_done_callback)
    intercept_class(Queue, "put", _put)
    intercept_class(Queue, "get", _get)
    for executor in (ThreadPoolExecutor, ProcessPoolExecutor):
        intercept_class(executor, "submit", _submit)
    intercept_class(Pool, "__init__", _create_pool)
    for name in ("apply_async", "_map_async", "imap", "imap_unordered"):
        intercept_class(Pool, name, _submit)
    intercept_class(BaseProcess, "start", _start_process)


def _is_in_run() -> bool:
    has_task = current_task.get() is not NO_TASK
    return has_task or current_caller.get() is not None or in_unguarded_agent.get()


def _current_values() -> _Values:
    return {variable: variable.get() for variable in CARRIED}


def _run_with(values: _Values, work: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """In a copy of the context, so that nothing is left for the thread's next job."""
    context = copy_context()
    for variable, value in values.items():
        context.run(variable.set, value)
    return context.run(work, *args, **kwargs)


def _run_without_agent(work: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """A hop cannot move to another process, so the work may make no call there."""
    return _run_with({current_caller: Caller(None)}, work, *args, **kwargs)


def _start(thread: Thread, start: Any, /, *args: Any, **kwargs: Any) -> Any:
    if _is_in_run():
        inheritance = Inheritance(current_caller.get(), current_task.get())
        values = _current_values() | {current_inheritance: inheritance}
        vars(thread)["run"] = partial(_run_with, values, thread.run)
    return start(*args, **kwargs)


def _start_process(process: BaseProcess, start: Any, /) -> Any:
    if _is_in_run():
        vars(process)["run"] = partial(_run_without_agent, process.run)
    return start()


def _submit(pool: object, submit: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not _is_in_run():
        return submit(*args, **kwargs)
    is_local = isinstance(pool, ThreadPoolExecutor | ThreadPool)
    run = partial(_run_with, _current_values()) if is_local else _run_without_agent
    if args:
        args = (partial(run, args[0]), *args[1:])
    elif "func" in kwargs:
        kwargs["func"] = partial(run, kwargs["func"])
    # A worker that starts now will serve other users too.
    return _run_with(CARRIED, submit, *args, **kwargs)


def _create_pool(pool: Pool, create: Any, /, *args: Any, **kwargs: Any) -> None:
    _run_with(CARRIED, create, *args, **kwargs)


def _add_done_callback(future: Future[Any], add: Any, /, fn: Callable[..., Any]) -> None:
    add(partial(_run_with, _current_values(), fn) if _is_in_run() else fn)


def _put(queue: Queue[Any], put: Any, /, *args: Any, **kwargs: Any) -> Any:
    sender = _sender()
    if vars(queue).setdefault(_SENDER, sender) != sender:
        vars(queue)[_SENDER] = None
    return put(*args, **kwargs)


def _get(queue: Queue[Any], get: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A thread that takes work from others no longer acts for the call that started it."""
    item, inheritance = get(*args, **kwargs), current_inheritance.get()
    # Not subclasses, in which HTTP clients keep their connections.
    if inheritance and type(queue) is Queue and vars(queue).get(_SENDER) != _sender():
        inheritance.serves_others = True
    return item


def _sender() -> tuple[object, object]:
    caller = current_caller.get()
    return caller and caller.hop, current_task.get()
