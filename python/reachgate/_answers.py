"""Keeps an agent's answer from counting as the user's words when another run is given it."""

import re
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ._context import Task
from ._encoding import encode_result
from ._settings import campaign_task

# Without the punctuation around it, so that quoting or escaping an answer does not hide it.
_WORD = re.compile(r"""\\[nrt]|(\w(?:[^\s"'`,;<>()\[\]{}\\]*\w)?)""")
# A user may well repeat a shorter line in their reply to the same agent.
_MIN_WORDS = 4
_MAX_ANSWERS = 1000


@dataclass(frozen=True)
class _Answer:
    user: tuple[str | None, str | None]
    agent: str
    # By their longest word, so that few have to be searched for.
    lines: dict[str, set[str]]
    # The words of the request that it answered, which stay the user's.
    requested: frozenset[str]


_recent: deque[_Answer] = deque(maxlen=_MAX_ANSWERS)


def remember(task: Task, agent: str, request: str, answer: object) -> None:
    lines: dict[str, set[str]] = {}
    for text in _texts(encode_result(answer)):
        for words in filter(None, map(_words, text.splitlines())):
            lines.setdefault(max(words, key=len), set()).add(_padded(words))
    if lines:
        _recent.append(_Answer(_user(task), agent, lines, frozenset(_words(request))))


def without_answers(task: Task, agent: str, text: str) -> str:
    """`text` without the words that it has from a recent answer."""
    user, words = _user(task), _words(text)
    padded, distinct, repeated = _padded(words), set(words), set()
    for answer in _recent.copy():
        if answer.user != user:
            continue
        is_other_agent = answer.agent != agent
        # Unnamed tasks belong to many users, so a shared word alone shows nothing there.
        any_word_counts = is_other_agent and user[0] is not None
        for key in answer.lines if any_word_counts else answer.lines.keys() & distinct:
            for line in answer.lines[key]:
                is_long = len(line.split()) >= _MIN_WORDS
                if any_word_counts or ((is_other_agent or is_long) and line in padded):
                    repeated |= set(line.split()) - answer.requested
    return _WORD.sub(lambda word: "…" if (word[1] or "").lower() in repeated else word[0], text)


def _user(task: Task) -> tuple[str | None, str | None]:
    return campaign_task() or task.id, task.subject


def _words(text: str) -> list[str]:
    return [word.lower() for word in _WORD.findall(text) if word]


def _padded(words: list[str]) -> str:
    return f" {' '.join(words)} "


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, dict | list):
        for member in value.values() if isinstance(value, dict) else value:
            yield from _texts(member)
    elif value is not None and not isinstance(value, bool):
        yield str(value)
