"""The context manager for an agent that no adapter knows."""

from contextlib import ExitStack
from functools import partial
from types import TracebackType
from typing import Any, Self

from ._calls import ABSENT
from ._context import Caller, current_caller, setting
from ._hops import Hop, astart, start
from ._threads import in_thread


class agent:
    """Runs a `with` or `async with` block as the agent `name`, which is asked `text`.

    Inside another agent, this is a hop from that agent. Otherwise it starts a chain, and `text`
    must be the user's own words. Entering raises `Refused` if the agent may not be called.

    Set `answer` in the block to have the gateway check it, and read it back after the block.
    """

    def __init__(self, name: str, text: str = "") -> None:
        self.name = name
        self.answer: Any = None
        self._text = text
        self._stack = ExitStack()

    def __enter__(self) -> Self:
        return self._enter(start([self.name], self._text))

    def __exit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self._stack.close()
        self._end(error)

    async def __aenter__(self) -> Self:
        return self._enter(await astart([self.name], self._text))

    async def __aexit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self._stack.close()
        await in_thread(partial(self._end, error))

    def _enter(self, hop: Hop) -> Self:
        self._hop = hop
        self._stack.enter_context(setting(current_caller, Caller(hop)))
        return self

    def _end(self, error: BaseException | None) -> None:
        if error is not None:
            return self._hop.fail(error)
        answer, self.answer = self.answer, None
        replacement = self._hop.finish(answer)
        self.answer = answer if replacement is ABSENT else replacement
