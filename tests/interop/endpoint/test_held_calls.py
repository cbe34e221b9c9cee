"""`reachgate connect` puts a held call to the user, where the client and the rule allow that."""

import pytest
from mcp import types

from endpoint.clients import in_both_eras, over_connect, text_of
from endpoint.notes import one_user_config
from harness import Project, refusal_code, reserved_address

pytestmark = pytest.mark.anyio


@pytest.fixture
def folder(tmp_path, notes):
    with reserved_address() as address, reserved_address() as admin:
        config = f"""{one_user_config(address, notes.url)}
rules:
  - {{name: ask-first, kind: approval, calls: notes/write, approvers: origin}}
  - {{name: ask-oncall, kind: approval, calls: notes/read, approvers: oncall}}
admin: {{listen: '{admin}', operators: {{oncall: {{token: oncall-token}}}}}}
"""
        yield Project(tmp_path, config).folder


def user_who_answers(*actions):
    """Returns the client's option, and the list of the questions that it was asked."""
    questions = []

    async def answer(_context, params):
        questions.append(params.message)
        action = actions[len(questions) - 1]
        return types.ElicitResult(action=action, content={} if action == "accept" else None)

    return {"elicitation_callback": answer}, questions


@in_both_eras
async def test_only_the_call_that_the_user_accepts_is_sent(folder, notes, mode):
    user, questions = user_who_answers("decline", "cancel", "accept", "decline")
    texts = ["declined", "dismissed", "accepted", "accepted"]
    async with over_connect(folder, "user-token", mode, **user) as client:
        declined, dismissed, accepted, repeated = [
            await client.call_tool("notes__write", {"text": text}) for text in texts
        ]
    assert refusal_code(declined) == refusal_code(repeated) == "NOT_ALLOWED"
    assert refusal_code(dismissed) == "APPROVAL_REQUIRED"
    assert text_of(accepted) == "Wrote accepted."
    for question, text in zip(questions, texts, strict=True):
        assert "notes/write" in question and f'"text": "{text}"' in question
    assert notes.written() == ["accepted"]


@in_both_eras
async def test_a_client_without_forms_gets_the_refusal(folder, notes, mode):
    async with over_connect(folder, "user-token", mode) as client:
        held = await client.call_tool("notes__write", {"text": "unasked"})
    assert refusal_code(held) == "APPROVAL_REQUIRED"
    assert notes.received("tools/call") == []


@in_both_eras
async def test_the_user_is_not_asked_what_only_an_operator_may_approve(folder, notes, mode):
    user, questions = user_who_answers("accept")
    async with over_connect(folder, "user-token", mode, **user) as client:
        assert refusal_code(await client.call_tool("notes__read")) == "APPROVAL_REQUIRED"
    assert questions == [] and notes.received("tools/call") == []
