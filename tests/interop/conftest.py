import contextlib

import pytest

from endpoint.notes import Notes
from harness import Shop, server


@pytest.fixture(scope="session")
def shop():
    with contextlib.ExitStack() as stack:
        yield Shop(stack)


@pytest.fixture(scope="session")
def everything():
    with server("-m", "fixtures.everything") as url:
        yield f"{url}/mcp"


@pytest.fixture(scope="session")
def notes_url():
    with server("-m", "fixtures.notes") as url:
        yield url


@pytest.fixture
def notes(notes_url):
    return Notes(notes_url)
