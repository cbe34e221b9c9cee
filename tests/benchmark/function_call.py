"""Measures the time that deciding a function call adds, on loopback.

    python tests/benchmark/function_call.py target/release/reachgate

It exits with 1 if a median is 2 ms or more.
"""

import argparse
import asyncio
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[2] / "python"))
import reachgate

LIMIT_MS = 2.0
WARM_UP = 200
CONFIG = """
version: 1
listen: 127.0.0.1:0
agents:
  app: {auth: {token: benchmark-token}, starts_tasks: true}
  assistant: {runs_in: app}
  functions: {runs_in: app, capabilities: {read: {effect: read}, write: {effect: write}}}
grants:
  - {from: app, allow: assistant/message, onward: "functions/*"}
  - {from: assistant, allow: "functions/*"}
"""


def work(order: int, note: str) -> dict[str, object]:
    return {"order": order, "note": note, "status": "shipped"}


async def async_work(order: int, note: str) -> dict[str, object]:
    return work(order, note)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("binary", type=Path)
    parser.add_argument("--calls", type=int, default=3000)
    parser.add_argument("--folder", help="where the gateway syncs its log and state to disk")
    options = parser.parse_args()
    worst = 0.0
    with serving(options.binary.resolve(), options.folder), reachgate.agent("assistant", "Go."):
        print(f"{'call':<12}{'median':>10}{'p99':>10}")
        for effect in ("read", "write"):
            decide = reachgate.tool(name=effect)
            rows = {
                "sync": added(measure(decide(work), options.calls), measure(work, options.calls)),
                "async": added(
                    asyncio.run(measure_async(decide(async_work), options.calls)),
                    asyncio.run(measure_async(async_work, options.calls)),
                ),
            }
            for style, (median, p99) in rows.items():
                print(f"{f'{effect}, {style}':<12}{median:>7.2f} ms{p99:>7.2f} ms")
                worst = max(worst, median)
    return int(worst >= LIMIT_MS)


@contextmanager
def serving(binary: Path, parent: str | None) -> Iterator[None]:
    with tempfile.TemporaryDirectory(dir=parent) as folder:
        Path(folder, "reachgate.yaml").write_text(CONFIG)
        log = Path(folder, "log")
        with log.open("w") as output:
            gateway = subprocess.Popen([binary, "serve"], cwd=folder, stderr=output)
        try:
            while "\n" not in (rest := log.read_text().partition("listening on ")[2]):
                if gateway.poll() is not None:
                    sys.exit(log.read_text())
                time.sleep(0.05)
            reachgate.configure(url=rest.split()[0], token="benchmark-token")
            yield
        finally:
            gateway.kill()
            gateway.wait()


def measure(function: Callable[[int, str], object], calls: int) -> list[float]:
    times = []
    for order in range(WARM_UP + calls):
        started = time.perf_counter()
        function(order, "Leave it at the door.")
        times.append(time.perf_counter() - started)
    return times[WARM_UP:]


async def measure_async(
    function: Callable[[int, str], Awaitable[object]], calls: int
) -> list[float]:
    times = []
    for order in range(WARM_UP + calls):
        started = time.perf_counter()
        await function(order, "Leave it at the door.")
        times.append(time.perf_counter() - started)
    return times[WARM_UP:]


def added(decided: list[float], plain: list[float]) -> tuple[float, float]:
    """The median and the 99th percentile, in milliseconds above the plain call's median."""
    base = statistics.median(plain)
    percentiles = statistics.quantiles([(each - base) * 1000 for each in decided], n=100)
    return percentiles[49], percentiles[98]


if __name__ == "__main__":
    sys.exit(main())
