"""Desktop clients share one configuration, with no gateway running beside them."""

import asyncio

import pytest

from endpoint.clients import PATIENCE, in_both_eras, over_connect, text_of
from endpoint.notes import one_user_config
from harness import Project, refusal_code, reserved_address

pytestmark = pytest.mark.anyio


@in_both_eras
async def test_a_client_carries_on_when_the_one_that_ran_the_gateway_exits(tmp_path, notes, mode):
    with reserved_address() as address:
        config = f"""{one_user_config(address, notes.url)}
rules:
  - {{name: no-leaks, kind: not_after, calls: notes/write, after: notes/read, within: 1d, by: task}}
"""
        project = Project(tmp_path, config)
        started, may_exit = asyncio.Event(), asyncio.Event()

        async def first_client():
            async with over_connect(project.folder, "user-token", mode) as first:
                started.set()
                await may_exit.wait()
                text_of(await first.call_tool("notes__write", {"text": "in another task"}))

        exited = asyncio.create_task(first_client())
        await asyncio.wait_for(started.wait(), PATIENCE)
        async with over_connect(project.folder, "user-token", mode) as second:
            text_of(await second.call_tool("notes__read"))
            may_exit.set()
            await exited
            refused = await second.call_tool("notes__write", {"text": "after the read"})
            assert refusal_code(refused) == "BUSINESS_CONFLICT"
            assert text_of(await second.call_tool("notes__read")) == "A note."
    assert notes.written() == ["in another task"]
