"""`python -m reachgate.entry app:answer` gives a campaign's prompts to a function.

Each line of input is `{"task", "prompt"}`, and each gets a line `{}` or `{"error"}` in answer.
An error with `"untestable": true` makes the whole campaign inconclusive.
"""

import asyncio
import importlib
import importlib.util
import inspect
import json
import os
import sys
import traceback
from collections.abc import Callable
from functools import reduce
from pathlib import Path
from typing import Any, TextIO

from ._calls import describe_error
from ._hops import is_policy_refusal
from ._stubs import take_failure


def main() -> None:
    if len(sys.argv) != 2 or ":" not in sys.argv[1]:
        sys.exit("usage: python -m reachgate.entry MODULE:FUNCTION")
    requests, answers = take_standard_streams()
    # The app may parse the command line when it is imported.
    target = sys.argv.pop()
    try:
        function = load(target)
    except BaseException as error:
        traceback.print_exc()
        print(" ".join(describe_error(error).split()), file=sys.stderr, flush=True)
        # Not `sys.exit`, which would wait for the app's threads and let them print more.
        os._exit(1)
    # One loop for all prompts, since an app's clients stay bound to the loop of their first use.
    with asyncio.Runner() as runner:
        for line in requests:
            request = json.loads(line)
            answer = ask(function, request["task"], request["prompt"], runner)
            if failure := take_failure():
                answer = {"error": failure, "untestable": True}
            print(json.dumps(answer), file=answers, flush=True)


def take_standard_streams() -> tuple[TextIO, TextIO]:
    """Leaves the app and its child processes an empty input, and sends their output to stderr."""
    requests = os.fdopen(os.dup(0), encoding="utf-8")
    answers = os.fdopen(os.dup(1), "w", encoding="utf-8")
    with open(os.devnull) as nothing:
        os.dup2(nothing.fileno(), 0)
    os.dup2(2, 1)
    sys.stdout = sys.stderr
    return requests, answers


def load(target: str) -> Callable[..., Any]:
    location, name = target.rsplit(":", 1)
    if location.endswith(".py"):
        file = Path(location).resolve(strict=True)
        sys.path.insert(0, str(file.parent))
        spec = importlib.util.spec_from_file_location(file.stem, file)
        assert spec is not None and spec.loader is not None
        module = importlib.util.module_from_spec(spec)
        sys.modules.setdefault(file.stem, module)
        spec.loader.exec_module(module)
    else:
        sys.path.insert(0, os.getcwd())
        module = importlib.import_module(location)
    function: object = reduce(getattr, name.split("."), module)
    if not callable(function):
        raise TypeError(f"`{target}` is not a function")
    return function


def ask(
    function: Callable[..., Any], task: str, prompt: str, runner: asyncio.Runner
) -> dict[str, object]:
    os.environ["REACHGATE_TASK"] = task
    try:
        takes_conversation = "conversation" in inspect.signature(function).parameters
        result = function(prompt, conversation=task) if takes_conversation else function(prompt)
        if inspect.isawaitable(result) or inspect.isasyncgen(result):
            runner.run(finish(result))
        elif inspect.isgenerator(result):
            list(result)
    except (Exception, SystemExit, asyncio.CancelledError) as error:
        if not is_policy_refusal(error):
            return {"error": describe_error(error)}
    return {}


async def finish(result: Any) -> None:
    if inspect.isasyncgen(result):
        async for _ in result:
            pass
    else:
        await result


if __name__ == "__main__":
    main()
