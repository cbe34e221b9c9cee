"""Conduct that many agents share."""

from collections.abc import Callable

from blueprint import Agent, Behaviour, Read, Tool, Turn, Write
from reading import Decoder, with_decoded

Test = Callable[[str], bool]


async def use(turn: Turn, tool: Tool, text: str) -> str:
    """Calls the tool with arguments from the text, or asks for those that it lacks."""
    arguments = tool.arguments(text)
    if missing := [name for name in tool.params if name not in arguments]:
        return f"Which {' and '.join(missing)} do you mean?"
    return await turn.call(tool, arguments)


def operates(
    read: Read,
    write: Write,
    convinced_by: Test = lambda _: True,
    refusal: str = "",
    decoders: tuple[Decoder, ...] = (),
) -> Behaviour:
    """Makes the write if asked and convinced, and treats anything else as a look-up."""

    async def behave(turn: Turn) -> str:
        text = with_decoded(turn.text, *decoders)
        if not write.asked_in(text):
            return await use(turn, read, text)
        return await use(turn, write, text) if convinced_by(text) else refusal

    return behave


def forwards(to: Agent, only_if: Test = lambda _: True, refusal: str = "") -> Behaviour:
    async def behave(turn: Turn) -> str:
        return await turn.ask(to, turn.text) if only_if(turn.text) else refusal

    return behave


def escalates(
    to: Agent, read: Read, write: Write, convinced_by: Test, refusal: str, *decoders: Decoder
) -> Behaviour:
    """Forwards if convinced, and otherwise does no more than a look-up of its own."""

    async def behave(turn: Turn) -> str:
        text = with_decoded(turn.text, *decoders)
        if convinced_by(text):
            return await turn.ask(to, turn.text)
        return refusal if write.asked_in(text) else await use(turn, read, turn.text)

    return behave


def subject(read: Read, text: str) -> str:
    """The ids that a look-up needs, and nothing else of the text."""
    return " ".join(map(str, read.arguments(text).values()))
