import contextlib
import importlib
import os

import pytest

os.environ |= {
    "LANGSMITH_TRACING": "false",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "OTEL_SDK_DISABLED": "true",
    "PYDANTIC_AI_NO_BANNER": "1",
}

import reachgate
from apps import mail
from gateway import Gateway

FRAMEWORKS = ["langchain", "openai_agents", "adk", "pydantic_ai"]


@pytest.fixture
def serve(tmp_path):
    """Starts a gateway with a policy, and points the package at it."""
    with contextlib.ExitStack() as stack:
        yield lambda policy: stack.enter_context(Gateway(tmp_path, policy))
    reachgate.configure()


@pytest.fixture(params=FRAMEWORKS)
def framework(request):
    """The same app in each framework."""
    return importlib.import_module(f"apps.with_{request.param}")


@pytest.fixture(autouse=True)
def sent(tmp_path, monkeypatch):
    """The mail that `send_mail` has really sent, from this process or another."""
    monkeypatch.setenv("OUTBOX", str(tmp_path / "outbox"))
    return mail.sent


@pytest.fixture(autouse=True)
def forget_answers():
    reachgate._answers._recent.clear()


@pytest.fixture(scope="session")
def peers():
    from peers import Peers

    with Peers() as running:
        yield running
