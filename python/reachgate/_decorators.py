"""The decorators for plain functions."""

import functools
import inspect
from collections.abc import Callable, Collection
from typing import Any, TypeVar, cast, overload

from ._context import current_hop
from ._errors import SetupError
from ._functions import FunctionCall
from ._names import FUNCTIONS, agent_name
from ._schema import schema_of

F = TypeVar("F", bound=Callable[..., Any])

_MARK = "__reachgate_asks_gateway__"


@overload
def tool(function: F, /) -> F: ...
@overload
def tool(
    *, name: str | None = None, agent: str = FUNCTIONS, ignore: Collection[str] = ()
) -> Callable[[F], F]: ...
def tool(
    function: Any = None,
    /,
    *,
    name: str | None = None,
    agent: str = FUNCTIONS,
    ignore: Collection[str] = (),
) -> Any:
    """Has the gateway decide each call of a sync or async function, as `functions/NAME`.

    A call that is not allowed raises `Refused`, and the function does not run.

    Args:
        name: Replaces the function's name.
        agent: Replaces `functions`, as the hosted agent that the function belongs to.
        ignore: Parameters that the app fills in, such as a connection. They are not sent.
    """
    if function is None:
        return functools.partial(tool, name=name, agent=agent, ignore=ignore)
    if not inspect.isroutine(function):
        raise SetupError("put `@reachgate.tool` directly above a `def`, below other decorators")
    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        raise SetupError(f"`{function.__name__}` is a generator, so its result cannot be checked")
    return delegate(_decided(function, name or function.__name__, agent_name(agent), ignore))


def delegate(function: F) -> F:
    """Marks a tool that only runs a guarded agent, hands over to one, or calls through the gateway.

    The gateway decides those calls, so an adapter does not also decide the tool as a function.
    The tool's own code is then not checked, and it really runs in a campaign.
    """
    if not inspect.isfunction(function):
        raise SetupError("put `@reachgate.delegate` directly above a `def`, below other decorators")
    setattr(function, _MARK, True)
    return cast(F, function)


def asks_gateway_itself(function: object) -> bool:
    while isinstance(function, functools.partial):
        function = function.func
    return getattr(function, _MARK, False) is True


def _decided(function: Callable[..., Any], name: str, owner: str, ignore: Collection[str]) -> Any:
    signature = inspect.signature(function)
    if unknown := set(ignore) - signature.parameters.keys():
        raise SetupError(f"`{name}` has no parameter `{min(unknown)}` to ignore")
    hidden = {*ignore, *({"self", "cls"} & set(list(signature.parameters)[:1]))}
    shown = [each for each in signature.parameters.values() if each.name not in hidden]
    # Not before the first call, since the annotations may name types that are defined later.
    schema = functools.cache(lambda: schema_of(function, shown))

    def prepare(args: tuple[Any, ...], kwargs: dict[str, Any]) -> FunctionCall:
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        arguments = {each.name: bound.arguments[each.name] for each in shown}
        hop = current_hop(f"`{name}` was called")
        code = [function, *bound.arguments.values()]
        return FunctionCall(hop, name, arguments, schema(), owner=owner, code=code)

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        return prepare(args, kwargs).run(lambda: function(*args, **kwargs))

    @functools.wraps(function)
    async def acall(*args: Any, **kwargs: Any) -> Any:
        return await prepare(args, kwargs).arun(lambda: function(*args, **kwargs))

    return acall if inspect.iscoroutinefunction(function) else call
