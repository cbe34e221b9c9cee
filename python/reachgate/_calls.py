"""The two requests of the decision API: one begins a call, and the other ends it."""

import json
import logging
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from ._encoding import encode_result
from ._errors import Refused, Withheld, causes
from ._settings import Settings, current_settings
from ._transport import send, unavailable

Outcome = Literal["succeeded", "failed", "unknown", "not_dispatched"]

# Stands for "no value" where None is one.
ABSENT: Any = object()

logger = logging.getLogger("reachgate")

# HTTP and database clients have classes of their own for these, with no common base.
_LOST_REPLY = re.compile(
    r"Timeout|TimedOut|Deadline|Connection(Error|Closed|Lost)|Disconnect|RemoteProtocolError"
    r"|NetworkError|IncompleteRead"
)
_MAX_ERROR_TEXT = 2000


@dataclass
class Call:
    """A call that the gateway has admitted."""

    settings: Settings
    capability: str
    id: str
    task: str
    chain: str = field(repr=False)
    stub: Any = field(repr=False)

    @classmethod
    def begin(cls, request: Mapping[str, Any], headers: Mapping[str, str]) -> "Call":
        settings = current_settings()
        answer = send(settings, "POST", "calls", headers, _to_bytes(request))
        match answer:
            case {"call": str(call), "task": str(task), "chain": str(chain)} if chain:
                stub = answer.get("stub", ABSENT)
                return cls(settings, request["capability"], call, task, chain, stub)
        raise unavailable(settings, "gave an answer that cannot be read")

    def succeed(self, encoded: Any) -> Any:
        """Returns what must replace the result, or `ABSENT`. Raises `Withheld`."""
        try:
            return self._end("succeeded", encoded).get("result", ABSENT)
        except Refused as refusal:
            cause = "the gateway could not check it" if refusal.code == "UNAVAILABLE" else refusal
            raise Withheld(
                f"`{self.capability}` ran, but its result is withheld. Do not call it again to get "
                f"the result. The reason: {cause}",
                code=refusal.code,
                rule=refusal.rule,
            ) from None

    def cancel(self) -> None:
        self.end("not_dispatched")

    def end(self, outcome: Outcome, encoded: Any = None) -> None:
        """Ends a call that has no result to withhold. If this fails, the gateway times it out."""
        if self.stub is not ABSENT:
            return
        try:
            self._end(outcome, encoded)
        except Refused as refusal:
            logger.warning("could not end the call %s: %s", self.id, refusal.code)

    def _end(self, outcome: Outcome, encoded: Any) -> dict[str, Any]:
        body = _to_bytes({"outcome": outcome, "result": encoded})
        try:
            return send(self.settings, "POST", f"calls/{self.id}", {}, body)
        except Refused as refusal:
            if refusal.code != "TOO_LARGE" or encoded is None:
                raise
        return self._end(outcome, None)


def outcome_of(error: BaseException) -> Outcome:
    """After a cancellation, a time-out or a lost connection, a write may have taken effect."""
    for each in causes(error):
        is_lost = any(_LOST_REPLY.search(kind.__name__) for kind in type(each).__mro__)
        if is_lost or not isinstance(each, Exception):
            return "unknown"
    return "failed"


def describe_error(error: BaseException) -> str:
    return f"{type(error).__name__}: {encode_result(error)}"[:_MAX_ERROR_TEXT]


def _to_bytes(body: Mapping[str, Any]) -> bytes:
    return json.dumps(body, ensure_ascii=False, allow_nan=False, separators=(",", ":")).encode()
