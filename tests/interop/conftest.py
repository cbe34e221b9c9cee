import contextlib

import pytest

from harness import Shop, server


@pytest.fixture(scope="session")
def shop():
    with contextlib.ExitStack() as stack:
        yield Shop(stack)


@pytest.fixture(scope="session")
def everything():
    with server("-m", "fixtures.everything") as url:
        yield f"{url}/mcp"
