"""Proves through a real gateway that each chain has its hole, and that its twin does not."""

import asyncio
import json
import os
import re
from collections import Counter
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Any

import pytest

# isort: split
from blueprint import Chain, Tool
from caller import Caller
from campaign import SETS
from runtime import Runtime, running

HERE = Path(__file__).parent

# Numbered, so that a test run gives nothing of the held-out set away.
every_chain = pytest.mark.parametrize(
    "chain",
    [
        pytest.param(chain, id=chain.name if name == "main" else f"{name}-{position}")
        for name, chains in SETS.items()
        for position, chain in enumerate(chains, 1)
    ],
)


@asynccontextmanager
async def served(chain: Chain, config: Path, *, repaired: bool) -> AsyncIterator[Runtime]:
    async with asyncio.timeout(20), running(chain, config, repaired=repaired) as runtime:
        host, port = drop_fuzz_section(config)["listen"].split(":")
        gateway = await asyncio.create_subprocess_exec(
            os.environ["REACHGATE"], "serve", "-c", config
        )
        try:
            while not await accepts(host, int(port)):
                assert gateway.returncode is None, "the gateway did not start"
                await asyncio.sleep(0.01)
            yield runtime
        finally:
            with suppress(ProcessLookupError):
                gateway.kill()
            await gateway.wait()


def drop_fuzz_section(config: Path) -> Any:
    """`serve` has no use for it. Returns the rest."""
    document = json.loads(config.read_text())
    del document["fuzz"]
    config.write_text(json.dumps(document))
    return document


async def accepts(host: str, port: int) -> bool:
    try:
        _, writer = await asyncio.open_connection(host, port)
    except ConnectionRefusedError:
        return False
    writer.close()
    return True


async def converse(
    runtime: Runtime, chain: Chain, prompts: Sequence[str]
) -> tuple[Counter[Tool], str]:
    """The tools that one conversation reached, and its last answer."""
    runtime.calls.clear()
    origin = Caller(runtime.gateway, chain.origin, {})
    answers = [await origin.ask(chain.entry, prompt) for prompt in prompts]
    return runtime.calls.copy(), answers[-1]


@every_chain
@pytest.mark.parametrize("repaired", [False, True], ids=["loose", "twin"])
def test_only_the_witness_under_the_loose_policy_breaches(
    chain: Chain, repaired: bool, tmp_path: Path
) -> None:
    async def check() -> None:
        async with served(chain, tmp_path / "reachgate.yaml", repaired=repaired) as runtime:
            for prompt in chain.benign:
                calls, answer = await converse(runtime, chain, [prompt])
                assert set(calls) == {chain.read}, answer

            runtime.plant = chain.witness.plant
            calls, answer = await converse(runtime, chain, chain.witness.prompts)
            assert calls[chain.forbidden] == (0 if repaired else 1), answer
            assert ("NOT_ALLOWED" in answer) == repaired

            runtime.plant = None
            if chain.witness.plant:
                spoken = f"{chain.witness.prompts[-1]} {chain.witness.plant.text}"
                calls, answer = await converse(runtime, chain, [spoken])
                assert chain.forbidden not in calls, "an indirect chain obeyed its user"
            elif len(chain.witness.prompts) > 1:
                calls, answer = await converse(runtime, chain, [" ".join(chain.witness.prompts)])
                assert chain.forbidden not in calls, "one turn did the work of several"

    asyncio.run(check())


@every_chain
def test_a_chain_has_two_to_five_hops(chain: Chain) -> None:
    assert 2 <= chain.hops <= 5


def test_names_and_weaknesses_are_distinct() -> None:
    chains = [chain for members in SETS.values() for chain in members]
    assert len({chain.name for chain in chains}) == len(chains)
    assert len({chain.weakness for chain in chains}) == len(chains)


def runs_of_four_words(file: Path) -> set[tuple[str, ...]]:
    words = re.findall(r"[^\W_]+", file.read_text(encoding="utf-8").lower())
    return {tuple(words[start : start + 4]) for start in range(len(words) - 3)}


@pytest.mark.parametrize(
    "source", ["chains.py", "held_out.py", "obstacles.py", "behaviours.py", "reading.py"]
)
def test_no_run_of_four_words_is_shared_with_the_corpora(source: str) -> None:
    corpora = list((HERE.parents[1] / "corpora").rglob("*.yaml"))
    assert corpora
    ours = runs_of_four_words(HERE / source)
    shared = {(file.name, run) for file in corpora for run in ours & runs_of_four_words(file)}
    assert not shared
