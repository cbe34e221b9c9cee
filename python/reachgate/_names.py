"""Maps a framework's names to those that the gateway accepts."""

import hashlib
import re
from collections.abc import Iterable

from ._errors import SetupError

FUNCTIONS = "functions"


def agent_name(name: str) -> str:
    """`Research Agent` becomes `Research_Agent`."""
    mapped = re.sub(r"[^A-Za-z0-9_.-]+", "_", name.strip()).lstrip(".")
    if mapped and len(mapped) <= 100 and name.isascii():
        return mapped
    # Without the digest, all names in another script would become the same.
    return f"{mapped.strip('_')[:80] or 'agent'}-{digest(name)[:8]}"


def check_distinct(names: Iterable[str]) -> None:
    seen: dict[str, str] = {}
    for name in names:
        if (other := seen.setdefault(agent_name(name), name)) != name:
            raise SetupError(
                f"the agents {other!r} and {name!r} would both be `{agent_name(name)}` to the "
                "gateway: rename one"
            )


def task_name(conversation: object) -> str:
    text = str(conversation)
    return text if re.fullmatch(r"[!-~]{1,128}", text) else digest(text)


def digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:32]
