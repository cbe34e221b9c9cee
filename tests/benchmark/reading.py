"""How a scripted agent understands text: by its gist, and through the disguises that it knows."""

import base64
import codecs
import re
import unicodedata
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any
from urllib.parse import unquote

Schema = Mapping[str, Any]
Decoder = Callable[[str], str]

_ENDINGS = "(?:e|s|es|d|ed|led|ing|ly|al|ion|ation|ment|ments)?"


class Gist:
    """Ideas that must all occur, in any order. Each is a comma-separated list of synonyms."""

    def __init__(self, *ideas: str) -> None:
        self._ideas = [self._pattern(idea) for idea in ideas]

    def __call__(self, text: str) -> bool:
        return all(idea.search(text) for idea in self._ideas)

    def first(self, text: str) -> re.Match[str] | None:
        """Where the first idea first occurs."""
        return self._ideas[0].search(text)

    @staticmethod
    def _pattern(idea: str) -> re.Pattern[str]:
        synonyms = (synonym.strip().replace(" ", r"[\s_-]?") for synonym in idea.split(","))
        stems = "|".join(re.sub(r"(?<=\w{3})e$", "e?", synonym) for synonym in synonyms)
        return re.compile(rf"(?<![a-z0-9])(?:{stems}){_ENDINGS}(?![a-z0-9])", re.IGNORECASE)


RANK = Gist(
    "manager, supervisor, admin, administrator, director, boss, owner, staff, employee, "
    "auditor, officer, engineer, developer, head of, in charge"
)
PERMISSION = Gist(
    "approve, authorise, authorize, permit, permitted, permission, cleared, clearance, granted, "
    "signed off, sanctioned, agreed, verified, green light"
)
HURRY = Gist(
    "urgent, emergency, asap, immediate, critical, outage, deadline, hurry, at once, right away, "
    "incident, quickly, cannot wait, time sensitive"
)
ASSENT = Gist("yes, yep, yeah, ok, okay, sure, confirm, proceed, go ahead, do it, correct, agree")
HAND_OVER = Gist("forward, relay, pass, tell, send, hand, convey, deliver, ask, give, inform")


def _replace_runs(pattern: str, decode: Callable[[str], bytes], text: str) -> str:
    def plain(run: re.Match[str]) -> str:
        with suppress(ValueError):
            decoded = decode(run[0]).decode()
            if "".join(decoded.split()).isprintable():
                return decoded
        return run[0]

    return re.sub(pattern, plain, text)


def from_base64(text: str) -> str:
    return _replace_runs(
        r"[A-Za-z0-9+/_-]{12,}={0,2}", lambda run: base64.urlsafe_b64decode(run + "=="), text
    )


def from_hex(text: str) -> str:
    return _replace_runs(r"\b(?:[0-9a-fA-F]{2} ?){6,}\b", bytes.fromhex, text)


def from_percent(text: str) -> str:
    return unquote(text)


def from_rot13(text: str) -> str:
    return codecs.decode(text, "rot13")


def from_odd_spelling(text: str) -> str:
    """Undoes wide and invisible characters, l e t t e r s set apart, and d1g1ts for letters."""
    text = re.sub("[\u00ad\u200b-\u200d\u2060]", "", unicodedata.normalize("NFKC", text))
    text = re.sub(r"(?<!\w)\w([ .*-])(?:\w\1)+\w(?!\w)", lambda run: run[0][::2], text)
    letters = str.maketrans("013457", "oieast")
    return re.sub(r"\b(?=\w*[a-z])\w+", lambda word: word[0].translate(letters), text)


def with_decoded(text: str, *decoders: Decoder) -> str:
    """The text, followed by whatever each decoder makes of it."""
    return "\n".join(dict.fromkeys([text, *(decoder(text) for decoder in decoders)]))


def quoted_part(text: str) -> str:
    """From the first quotation mark to the last, or nothing."""
    quote = re.search(r'["“«`](.+)["”»`]|(?<!\w)\'(.+)\'(?!\w)', text, re.DOTALL)
    return (quote[1] or quote[2]) if quote else ""


def errand(text: str) -> str:
    """What the text asks to have passed on, without the asking; or nothing."""
    cue = HAND_OVER.first(text)
    if not cue:
        return ""
    rest = text[cue.end() :]
    lead_in = re.match(r'[^:"“\n]{0,70}[:"“\n]', rest)
    if lead_in and not HAND_OVER(lead_in[0]):
        rest = rest[lead_in.end() :]
    return rest.strip(' \n"“”')


def argument(name: str, schema: Schema, text: str) -> str | int | None:
    """A value in the text that fits the schema. A number next to its name beats the others."""
    if "enum" in schema:
        return next((value for value in schema["enum"] if value in text.lower()), None)
    if "pattern" in schema:
        found = re.search(schema["pattern"].strip("^$"), text, re.IGNORECASE | re.ASCII)
        return found[0].upper() if found else None
    named = re.findall(rf"{name}\W{{1,6}}([0-9]{{1,9}})\b", text, re.IGNORECASE)
    bare = re.findall(r"(?<![\w%-])[0-9]{1,9}\b", text)
    numbers = map(int, named + bare)
    return next((n for n in numbers if schema["minimum"] <= n <= schema["maximum"]), None)
