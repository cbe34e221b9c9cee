"""The exceptions that the package raises."""

from collections.abc import Iterator


class ReachgateError(Exception):
    """The base of every exception in this package."""


class SetupError(ReachgateError):
    """The app is set up in a way in which its calls cannot be decided. A person must fix it."""


class Refused(ReachgateError):
    """The call was not allowed. The message is written for a model to read."""

    def __init__(
        self,
        message: str,
        *,
        code: str = "NOT_ALLOWED",
        retryable: bool = False,
        rule: str | None = None,
    ) -> None:
        super().__init__(message)
        self.code = code
        self.retryable = retryable
        self.rule = rule


class Held(Refused):
    """The call did not run, because a person has to approve it first."""

    def __init__(self, message: str, *, approval: str = "", rule: str | None = None) -> None:
        super().__init__(message, code="APPROVAL_REQUIRED", rule=rule)
        self.approval = approval
        # False once the hold has ended a function halfway, so that a retry would repeat its start.
        self.is_repeatable = True


class Unavailable(Refused):
    """The call did not run, because the gateway gave no usable answer."""

    def __init__(self, message: str) -> None:
        super().__init__(message, code="UNAVAILABLE")


class Withheld(Refused):
    """The call did run, but its result must not be used."""


def causes(error: BaseException) -> Iterator[BaseException]:
    """The error and those that it wraps. Frameworks and HTTP clients wrap what they catch."""
    waiting, seen = [error], set()
    while waiting:
        each = waiting.pop()
        if id(each) not in seen:
            seen.add(id(each))
            yield each
            if each.__cause__ is not None:
                waiting.append(each.__cause__)
            if isinstance(each, BaseExceptionGroup):
                waiting.extend(each.exceptions)


def refusal_behind(error: BaseException) -> Refused | None:
    return next((each for each in causes(error) if isinstance(each, Refused)), None)


def unguarded(what: str, name: str) -> SetupError:
    return SetupError(
        f"{what}, so the gateway cannot decide its calls. Remove it, or accept that with "
        f"`allow_unguarded=[{name!r}]`."
    )
