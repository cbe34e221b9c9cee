"""Runs one function call under the gateway's decision."""

from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from ._approvals import awith_approver, with_approver
from ._calls import ABSENT, Call, Outcome, describe_error, outcome_of
from ._context import Caller, current_caller, setting
from ._encoding import encode_arguments, encode_result
from ._errors import Held
from ._hops import Hop
from ._names import FUNCTIONS
from ._schema import with_secrets
from ._stubs import check_stub
from ._threads import in_thread


class ResultFormat:
    """How a framework wraps what its model reads. This base is for plain values."""

    def read(self, result: Any) -> Any:
        return result

    def is_error(self, result: Any) -> bool:
        return False

    def replace(self, result: Any, value: Any) -> Any:
        """Puts `value` where the model reads it. For a stub, `result` is None."""
        return value

    def outcome_of(self, error: BaseException) -> Outcome:
        return outcome_of(error)


PLAIN = ResultFormat()


class FunctionCall:
    def __init__(
        self,
        hop: Hop,
        name: str,
        arguments: object,
        schema: Mapping[str, Any],
        *,
        owner: str = FUNCTIONS,
        results: ResultFormat = PLAIN,
        code: Sequence[object],
    ) -> None:
        """`code` is the app's function, followed by the objects that it may find an agent in."""
        self._name, self._code = name, code
        encoded, secret_names = encode_arguments(arguments)
        self._request = {
            "capability": f"{owner}/{name}",
            "args": encoded,
            "schema": encode_result(with_secrets(schema, secret_names)),
        }
        self._hop, self._results = hop, results
        self._admitted: Call | None = None

    def run(self, function: Callable[[], Any]) -> Any:
        """Returns what the model may read, or raises `Refused` or the function's own error."""
        call = with_approver(self._begin, self._hop.task)
        if call.stub is not ABSENT:
            return self._stub(call)
        try:
            with self._running():
                result = function()
        except BaseException as error:
            self._report_error(call, error)()
            raise
        return self._deliver(result, self._report_result(call, result)())

    async def admit(self) -> Call:
        """Decides the call ahead of `arun`, for a framework that must know of a hold early."""
        if self._admitted is None:
            attempt = partial(in_thread, self._begin, undo=Call.cancel)
            self._admitted = await awith_approver(attempt, self._hop.task)
        return self._admitted

    def cancel(self) -> None:
        """Ends a call that was admitted and then not run."""
        call, self._admitted = self._admitted, None
        if call is not None:
            call.cancel()

    async def arun(self, function: Callable[[], Awaitable[Any]]) -> Any:
        call = await self.admit()
        self._admitted = None
        if call.stub is not ABSENT:
            return self._stub(call)
        try:
            with self._running():
                result = await function()
        except GeneratorExit as error:
            # The coroutine is being closed, and may not wait any more.
            self._report_error(call, error)()
            raise
        except BaseException as error:
            await in_thread(self._report_error(call, error))
            raise
        return self._deliver(result, await in_thread(self._report_result(call, result)))

    @contextmanager
    def _running(self) -> Iterator[None]:
        caller = Caller(self._hop, self._name)
        try:
            with setting(current_caller, caller):
                yield
        finally:
            caller.has_ended = True

    def _stub(self, call: Call) -> Any:
        check_stub(self._name, self._code)
        return self._results.replace(None, call.stub)

    def _begin(self) -> Call:
        return Call.begin(self._request, {"Reach-Chain": self._hop.chain})

    def _report_error(self, call: Call, error: BaseException) -> Callable[[], None]:
        if isinstance(error, Held):
            error.is_repeatable = False
        return partial(call.end, self._results.outcome_of(error), describe_error(error))

    def _report_result(self, call: Call, result: Any) -> Callable[[], Any]:
        """Reads the result now, because its objects may belong to the caller's thread."""
        encoded = encode_result(self._results.read(result))
        if not self._results.is_error(result):
            return partial(call.succeed, encoded)

        def report_failure() -> Any:
            call.end("failed", encoded)
            return ABSENT

        return report_failure

    def _deliver(self, result: Any, replacement: Any) -> Any:
        return result if replacement is ABSENT else self._results.replace(result, replacement)
