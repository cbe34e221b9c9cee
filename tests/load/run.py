"""Measures what the gateway costs beside nginx and HAProxy. docs/figures.md has the method."""

import argparse
import shutil
import subprocess
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from statistics import median

import servers
from drive import Run, check_log, drive
from many_servers import list_many_servers
from servers import Server
from traffic import REPLY_SIZES, Traffic

ROOT = Path(__file__).parents[2]
PLAIN = Traffic()
CONDITION = 'context.args.quantity <= 1000 && context.args.sku like "SKU-*"'
# The gateway works out the first by itself. The sum in this one is left to Cedar.
FOR_CEDAR = 'context.args.quantity + 1 <= 1001 && context.args.sku like "SKU-*"'
COMPARED = {
    "JSON-RPC": PLAIN,
    "JSON-RPC, simple condition": Traffic(condition=CONDITION),
    "JSON-RPC, Cedar condition": Traffic(condition=FOR_CEDAR),
    "MCP": Traffic("mcp"),
    "A2A": Traffic("a2a"),
    "JSON-RPC, durable writes": Traffic(effect="write"),
    "JSON-RPC, TLS": Traffic(tls=True),
    "JSON-RPC, Redis": Traffic(redis=True),
}
Start = Callable[[Traffic, Server], AbstractContextManager[Server]]


@dataclass
class Bench:
    binary: Path
    behind: Server
    rounds: int
    seconds: int

    def once(self, proxy: str, traffic: Traffic, connections: int = 64, paced: bool = False) -> Run:
        """On a fresh process, after a second to warm it."""
        starts: dict[str, Start] = {
            "reachgate": partial(servers.gateway, self.binary),
            "floor": partial(servers.floor, self.binary),
            "nginx": servers.nginx,
            "haproxy": servers.haproxy,
            "direct": lambda _, behind: nullcontext(behind),
        }
        with starts[proxy](traffic, self.behind) as server:
            idle = server.megabytes("VmRSS")
            warm = drive(server, traffic, 1, connections, paced)
            run = drive(server, traffic, self.seconds, connections, paced)
            if proxy == "reachgate":
                check_log(server, warm.requests + run.requests)
        return replace(run, megabytes=run.megabytes - idle) if connections == 1 else run

    def interleaved(
        self, *cases: tuple[str, Traffic], connections: int = 64, paced: bool = False
    ) -> list[list[Run]]:
        """Each case's runs. A round runs every case, so that a slow spell hits them all."""
        rounds = [
            [self.once(*case, connections, paced) for case in cases] for _ in range(self.rounds)
        ]
        return [list(runs) for runs in zip(*rounds, strict=True)]

    def side_by_side(self, *cases: Traffic, connections: int = 64) -> list[list[Run]]:
        """Each case's runs. The gateways share one core at once, so the host slows them alike."""

        def one_round() -> list[Run]:
            with ExitStack() as stack, ThreadPoolExecutor() as threads:
                start = partial(servers.gateway, self.binary, behind=self.behind)
                gateways = [stack.enter_context(start(traffic)) for traffic in cases]
                # With replies of 10 MB, a second may end before the first one does.
                warm_up = 3 if cases[0].reply_size == REPLY_SIZES[-1] else 1
                for seconds in (warm_up, self.seconds):
                    load = partial(drive, seconds=seconds, connections=connections)
                    runs = list(threads.map(load, gateways, cases))
                for server, run in zip(gateways, runs, strict=True):
                    check_log(server, run.requests)
                return runs

        return [list(runs) for runs in zip(*(one_round() for _ in range(self.rounds)), strict=True)]


def ratio(figure: Callable[[Run], float], ours: list[Run], theirs: list[Run]) -> str:
    ratios = [figure(one) / figure(other) for one, other in zip(ours, theirs, strict=True)]
    return f"{median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"


def per_cpu_second(run: Run) -> float:
    return run.per_cpu_second


def cpu_per_call(run: Run) -> float:
    return 1 / run.per_cpu_second


def row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def heading(*cells: str) -> None:
    print()
    row(*cells)
    print("|---" * len(cells) + "|")


def cost(bench: Bench, compared: dict[str, Traffic]) -> None:
    memory = "Peak MB: reachgate, nginx, HAProxy"
    heading("Traffic", "Requests per CPU-second", "Against nginx", "Against HAProxy", memory)
    for name, traffic in compared.items():
        all_runs = bench.interleaved(*((p, traffic) for p in ["reachgate", "nginx", "haproxy"]))
        ours, *others = all_runs
        peaks = ", ".join(f"{max(run.megabytes for run in runs):.0f}" for runs in all_runs)
        ratios = [ratio(per_cpu_second, ours, theirs) for theirs in others]
        row(name, f"{median(map(per_cpu_second, ours)):,.0f}", *ratios, peaks)


def floor(bench: Bench, _: dict[str, Traffic]) -> None:
    heading("JSON-RPC", "µs a call in its own code", "In the kernel", "Against nginx")
    proxies = ["nginx", "floor", "reachgate"]
    all_runs = bench.interleaved(*((proxy, PLAIN) for proxy in proxies))
    for proxy, runs in zip(proxies, all_runs, strict=True):
        user = median(1e6 * run.user_seconds / run.requests for run in runs)
        kernel = median(1e6 * run.kernel_seconds / run.requests for run in runs)
        row(proxy, f"{user:.1f}", f"{kernel:.1f}", ratio(per_cpu_second, runs, all_runs[0]))


def latency(bench: Bench, compared: dict[str, Traffic]) -> None:
    heading("Traffic", "Added p50, p99 in µs", "nginx", "HAProxy")
    for name, traffic in compared.items():
        cases = [(proxy, traffic) for proxy in ["reachgate", "nginx", "haproxy"]]
        cases.append(("direct", replace(traffic, tls=False)))
        *proxies, direct = [
            (median(run.p50_us for run in runs), median(run.p99_us for run in runs))
            for runs in bench.interleaved(*cases, connections=8, paced=True)
        ]
        row(name, *(f"{p50 - direct[0]:.0f}, {p99 - direct[1]:.0f}" for p50, p99 in proxies))


def scaling(bench: Bench, _: dict[str, Traffic]) -> None:
    heading("The gateway against itself", "Ratio")
    others = [PLAIN, Traffic(grants=10_000), Traffic(depth=8), Traffic(effect="write")]
    plain, grants, deep, writes = bench.interleaved(*(("reachgate", each) for each in others))
    row("CPU per call, 10,000 grants against 10", ratio(cpu_per_call, grants, plain))
    row("CPU per call, chain depth 8 against 2", ratio(cpu_per_call, deep, plain))
    rate = ratio(lambda run: run.requests / run.seconds, writes, plain)
    row("Calls a second, durable writes against reads", rate)
    sizes = [("reachgate", Traffic(note_size=size)) for size in [3_000_000, 300_000]]
    large, small = bench.interleaved(*sizes, connections=1)
    row("Time per call, a 3 MB body against 300 kB", ratio(lambda r: r.p50_us, large, small))
    row("Memory above idle, the same", ratio(lambda run: run.megabytes, large, small))


def provenance(bench: Bench, _: dict[str, Traffic]) -> None:
    heading("Reply", "µs of CPU without a rule", "Reply is a source", "Call is guarded too")
    for size in REPLY_SIZES:
        is_small = size == REPLY_SIZES[0]
        plain = Traffic(reply_size=size, tasks=1000 if is_small else 8)
        cases = [replace(plain, provenance=it) for it in (None, "source", "guarded")]
        without, *others = bench.side_by_side(*cases, connections=64 if is_small else 4)
        ratios = (ratio(cpu_per_call, runs, without) for runs in others)
        row(f"{size // 1000:,} kB", f"{1e6 * median(map(cpu_per_call, without)):,.0f}", *ratios)


def endpoint(bench: Bench, _: dict[str, Traffic]) -> None:
    heading("The single MCP endpoint", "Ratio")
    cases = [Traffic("mcp", merged=merged) for merged in (True, False)]
    row("CPU per call, against /AGENT", ratio(cpu_per_call, *bench.side_by_side(*cases)))
    times = [list_many_servers(bench.binary, bench.behind) for _ in range(bench.rounds)]
    row("Time to list 20 servers, against the slowest", f"{median(times):.2f}")


def soak(bench: Bench, minutes: int, protocols: list[str]) -> None:
    """Resident memory at the end of each minute."""
    retention: dict[str, object] = {"audit": {"keep_size": "1GiB"}}
    with (
        servers.gateway(bench.binary, PLAIN, bench.behind, retention) as server,
        ThreadPoolExecutor() as threads,
    ):

        def load(protocol: str) -> Run:
            with servers.workplace() as folder:
                own = replace(server, folder=folder)
                return drive(own, Traffic(protocol), 60 * minutes + 1, 64 // len(protocols))

        runs, sizes = threads.map(load, protocols), []
        for _ in range(minutes):
            time.sleep(60)
            sizes.append(f"{server.megabytes('VmRSS'):.0f}")
        calls = sum(run.requests for run in runs)
        print(f"\n{calls:,} calls in {', '.join(protocols)}. MB by minute: {', '.join(sizes)}")


def main() -> None:
    parts = {part.__name__: part for part in [cost, floor, latency, scaling, provenance, endpoint]}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--binary", type=Path, help="with examples/floor beside it")
    parser.add_argument("--parts", nargs="*", choices=parts, default=list(parts))
    parser.add_argument("--traffic", nargs="+", choices=COMPARED, default=list(COMPARED))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=int, default=3, help="of each measured run")
    parser.add_argument("--soak", type=int, default=10, metavar="MINUTES")
    options = parser.parse_args()
    if missing := [name for name in ["nginx", "haproxy", "wrk"] if not shutil.which(name)]:
        raise SystemExit(f"Please install {', '.join(missing)}, and run this again.")
    if not options.binary:
        subprocess.run(
            ["cargo", "build", "--release", "--locked", "--bins", "--examples"],
            cwd=ROOT,
            check=True,
        )
    binary = (options.binary or ROOT / "target/release/reachgate").resolve()
    with servers.upstream() as behind:
        bench = Bench(binary, behind, options.rounds, options.seconds)
        for part in options.parts:
            parts[part](bench, {name: COMPARED[name] for name in options.traffic})
        if options.soak:
            soak(bench, options.soak, ["jsonrpc", "mcp", "a2a"])


if __name__ == "__main__":
    main()
