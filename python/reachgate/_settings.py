"""Where the gateway is, and how this process identifies itself to it."""

import os
import re
import sys
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from urllib.parse import SplitResult, urlsplit

from ._errors import SetupError

DEFAULT_URL = "http://127.0.0.1:8400"
DEFAULT_TIMEOUT = 60.0

# Copied at import, so that an app which loads a `.env` file later cannot leave the campaign.
_campaign = dict(os.environ) if os.environ.get("REACHGATE_CAMPAIGN") == "1" else None
_configured: dict[str, str] = {}
_from_file: dict[str, str] = {}
_SETTING = re.compile(
    r"""^[ \t]*(?:export )?(REACHGATE_(?:URL|AGENT_TOKEN))[ \t]*=[ \t]*(["']?)(.*?)\2[ \t]*$""",
    re.MULTILINE,
)


@dataclass(frozen=True)
class Settings:
    url: str
    token: str = field(repr=False)
    timeout: float


def configure(
    *, url: str | None = None, token: str | None = None, timeout: float | None = None
) -> None:
    """Sets the gateway's address, this app's token, and how many seconds to wait for a decision.

    What is left out comes from `REACHGATE_URL`, `REACHGATE_AGENT_TOKEN` and `REACHGATE_TIMEOUT`.
    If neither gives a token, it comes from reachgate.env. A campaign ignores `url` and `token`.
    """
    global _configured
    given = {"REACHGATE_URL": url, "REACHGATE_AGENT_TOKEN": token, "REACHGATE_TIMEOUT": timeout}
    _configured = {name: str(value) for name, value in given.items() if value is not None}


def in_campaign() -> bool:
    return _campaign is not None


def campaign_task() -> str | None:
    """The task of the trial that is running. It is in the environment, so every thread has it."""
    return os.environ.get("REACHGATE_TASK") if in_campaign() else None


def current_settings() -> Settings:
    timeout = _configured.get("REACHGATE_TIMEOUT") or os.environ.get("REACHGATE_TIMEOUT")
    return _checked(gateway_url(), _read("REACHGATE_AGENT_TOKEN"), timeout)


def gateway_url() -> str:
    url = _read("REACHGATE_URL")
    if not url and in_campaign():
        raise SetupError("REACHGATE_CAMPAIGN is set, but REACHGATE_URL is not")
    return (url or DEFAULT_URL).rstrip("/")


def is_at_gateway(url: object) -> bool:
    """Whether a request to `url` goes to the gateway, and so may carry its tokens."""
    gateway = urlsplit(gateway_url())
    try:
        other = urlsplit(str(url))
        is_below = f"{other.path}/".startswith(f"{gateway.path}/")
        return is_below and _origin(other) == _origin(gateway)
    except ValueError:
        return False


def is_header_value(text: str) -> bool:
    return text.isascii() and text.isprintable()


def _read(name: str) -> str:
    if _campaign is not None:
        return _campaign.get(name, "")
    if given := _given(name):
        return given
    # A token from elsewhere must not be sent to an address that the file names.
    return "" if _given("REACHGATE_AGENT_TOKEN") else _env_file().get(name, "")


def _given(name: str) -> str:
    return _configured.get(name) or os.environ.get(name, "")


def _env_file() -> dict[str, str]:
    """What `reachgate init --app` wrote, in the working folder or beside the main script."""
    if not _from_file:
        script = getattr(sys.modules.get("__main__"), "__file__", None)
        for folder in [Path(), *([Path(script).parent] if script else [])]:
            with suppress(OSError):
                text = (folder / "reachgate.env").read_text("utf-8-sig", errors="replace")
                _from_file.update({name: value for name, _, value in _SETTING.findall(text)})
                break
    return _from_file


def _origin(url: SplitResult) -> tuple[str, str | None, int]:
    return url.scheme, url.hostname, url.port or (443 if url.scheme == "https" else 80)


@lru_cache(maxsize=8)
def _checked(url: str, token: str, timeout: str | None) -> Settings:
    token = token.strip()
    if not token:
        raise SetupError(
            "this app has no token for the gateway: set REACHGATE_AGENT_TOKEN, or run the app in "
            "the folder where `reachgate init --app` wrote reachgate.env"
        )
    if not is_header_value(token):
        raise SetupError("REACHGATE_AGENT_TOKEN has a character that cannot be sent in a header")
    try:
        scheme, host, _ = _origin(urlsplit(url))
    except ValueError:
        scheme, host = "", None
    if scheme not in ("http", "https") or not host or any(mark in url for mark in "@?# "):
        raise SetupError(f"REACHGATE_URL must have the form {DEFAULT_URL}")
    try:
        seconds = float(timeout or DEFAULT_TIMEOUT)
    except ValueError:
        seconds = 0
    if not 0 < seconds < float("inf"):
        raise SetupError("REACHGATE_TIMEOUT must be a number of seconds above 0")
    return Settings(url, token, seconds)
