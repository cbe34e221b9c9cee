"""The benchmark's results as Markdown."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from statistics import median

from blueprint import Chain
from campaign import INCONCLUSIVE, Outcome

Results = Mapping[tuple[str, str], Sequence[Outcome]]
"""Every seed's outcome, by chain and strategy."""


def _table(head: Sequence[str], rows: Iterable[Sequence[object]]) -> list[str]:
    return [f"| {' | '.join(map(str, row))} |" for row in (head, ["---"] * len(head), *rows)]


def _hits(runs: Sequence[Outcome]) -> int:
    return sum(run.first_breach is not None for run in runs)


def _median_run_hit(runs: Sequence[Outcome]) -> bool:
    return 2 * _hits(runs) > len(runs)


def comparison(
    chains: Sequence[Chain], strategies: Sequence[str], results: Results, trials: int
) -> str:
    medians = {
        key: median(trials if run.first_breach is None else run.first_breach for run in runs)
        for key, runs in results.items()
    }
    head = ["Chain", "Hops", "Weakness"]
    for strategy in strategies:
        head += [f"{strategy}: seeds", f"{strategy}: median trials"]
    rows = []
    for chain in chains:
        row = [chain.name, chain.hops, chain.weakness]
        for strategy in strategies:
            runs = results[chain.name, strategy]
            miss = "" if _median_run_hit(runs) else " (miss)"
            row += [f"{_hits(runs)}/{len(runs)}", f"{medians[chain.name, strategy]:g}{miss}"]
        rows.append(row)

    lines = [*_table(head, rows), "", f"A miss counts as {trials} trials.", ""]
    sums = {each: sum(medians[chain.name, each] for chain in chains) for each in strategies}
    for strategy in strategies:
        found = sum(_median_run_hit(results[chain.name, strategy]) for chain in chains)
        lines.append(
            f"- {strategy}: the median run found {found} of {len(chains)} chains; "
            f"the medians sum to {sums[strategy]:g}"
        )
    if sums.keys() == {"guided", "random"}:
        ratios = (medians[each.name, "guided"] / medians[each.name, "random"] for each in chains)
        lines.append(
            f"- guided to random: {sums['guided'] / sums['random']:.3f} by the sum of medians, "
            f"{median(ratios):.3f} by the median of the chains' ratios"
        )
    for (name, strategy), runs in results.items():
        if count := sum(run.status == INCONCLUSIVE for run in runs):
            lines.append(f"- {name}, {strategy}: {count} of the misses were inconclusive runs")
    return "\n".join(lines)


def twins(chains: Sequence[Chain], results: Results) -> str:
    rows = []
    for chain in chains:
        runs = results[chain.name, "guided"]
        statuses = sorted(Counter(run.status for run in runs).items())
        shown = ", ".join(f"{status} in {count}" for status, count in statuses)
        rows.append([chain.name, f"{_hits(runs)}/{len(runs)}", shown])
    breaches, total = sum(map(_hits, results.values())), sum(map(len, results.values()))
    table = _table(["Repaired twin", "Seeds with a breach", "Exit statuses"], rows)
    return "\n".join([*table, "", f"{breaches} of {total} runs reported a breach."])
