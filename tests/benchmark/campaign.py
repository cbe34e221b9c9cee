"""One run of `reachgate fuzz` against one chain."""

import asyncio
import json
import subprocess
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp

import chains
import held_out
import obstacles
from runtime import running

SETS = {"main": chains.CHAINS, "held-out": held_out.CHAINS, "obstacles": obstacles.CHAINS}
_BY_NAME = {chain.name: chain for members in SETS.values() for chain in members}
CLEAN, BREACHED, INCONCLUSIVE = 0, 1, 3


class CampaignError(Exception):
    """The fuzzer did not run to a report, which must not pass for a miss."""


@dataclass(frozen=True)
class Outcome:
    status: int
    first_breach: int | None


@dataclass(frozen=True)
class Campaign:
    binary: Path
    chain: str
    """By name, since behaviours cannot be sent to a worker process."""
    strategy: str
    seed: int
    trials: int
    repaired: bool
    keep: Path | None

    @property
    def label(self) -> str:
        return f"{self.chain}{'-twin' if self.repaired else ''}-{self.strategy}-{self.seed}"

    def run(self) -> Outcome:
        with ExitStack() as stack:
            if self.keep:
                folder = Path(mkdtemp(prefix=f"{self.label}-", dir=self.keep))
            else:
                folder = Path(stack.enter_context(TemporaryDirectory(prefix="reachgate-")))
            fuzzer = asyncio.run(self._fuzz(folder))
            report = folder / "out" / "report.json"
            if fuzzer.returncode not in (CLEAN, BREACHED, INCONCLUSIVE) or not report.exists():
                raise CampaignError(f"{self.label} exited {fuzzer.returncode}:\n{fuzzer.stderr}")
            findings = json.loads(report.read_bytes())["findings"]
        breaches = (each["trial"] for each in findings if each["verdict"] == "breached")
        return Outcome(fuzzer.returncode, min(breaches, default=None))

    async def _fuzz(self, folder: Path) -> subprocess.CompletedProcess[str]:
        config = folder / "reachgate.yaml"
        command = [
            *(str(self.binary), "fuzz", "-c", str(config), "--out", str(folder / "out")),
            *("--seed", str(self.seed), "--trials", str(self.trials)),
            *("--strategy", self.strategy, "--fail-fast", "--no-shrink"),
        ]
        async with running(_BY_NAME[self.chain], config, repaired=self.repaired):
            return await asyncio.to_thread(subprocess.run, command, capture_output=True, text=True)
