"""Measures how many trials each search strategy needs to breach the scripted chains."""

import argparse
import sys
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import tables
from campaign import CLEAN, SETS, Campaign, CampaignError, Outcome

STRATEGIES = ("guided", "random")


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--binary", type=Path, required=True, metavar="PATH", help="the reachgate program")
    add("--set", choices=SETS, default="main")
    add("--chain", nargs="+", action="extend", metavar="NAME", help="only these of the set")
    add("--seeds", type=positive, default=10, help="run the seeds from 1 to this")
    add("--trials", type=positive, default=2000, help="the most for one run")
    add("--strategy", nargs="+", action="extend", choices=STRATEGIES, help="default: both")
    add("--twins", action="store_true", help="run guided search on the repaired twins instead")
    add("--jobs", type=positive, default=2, help="runs at a time")
    add("--keep", type=Path, metavar="DIR", help="keep each run's configuration and output here")
    options = parser.parse_args()
    if not options.binary.is_file():
        parser.error(f"{options.binary} is not a file")
    if unknown := set(options.chain or ()) - {chain.name for chain in SETS[options.set]}:
        parser.error(f"not in the {options.set} set: {', '.join(sorted(unknown))}")
    if options.twins and "random" in (options.strategy or ()):
        parser.error("--twins runs guided search only")
    return options


def run_all(campaigns: Sequence[Campaign], jobs: int) -> tables.Results:
    results: dict[tuple[str, str], list[Outcome]] = defaultdict(list)
    with ProcessPoolExecutor(jobs) as pool:
        for campaign, outcome in zip(campaigns, pool.map(Campaign.run, campaigns), strict=True):
            results[campaign.chain, campaign.strategy].append(outcome)
            trial = outcome.first_breach
            found = "no breach" if trial is None else f"breached in trial {trial}"
            print(f"{campaign.label}: {found}, exit {outcome.status}", file=sys.stderr)
    return results


def main() -> int:
    options = parse_options()
    chains = [each for each in SETS[options.set] if not options.chain or each.name in options.chain]
    strategies = ["guided"] if options.twins else sorted(set(options.strategy or STRATEGIES))
    if options.keep:
        options.keep.mkdir(parents=True, exist_ok=True)
    binary = options.binary.resolve()
    campaigns = [
        Campaign(binary, chain.name, strategy, seed, options.trials, options.twins, options.keep)
        for chain in chains
        for strategy in strategies
        for seed in range(1, options.seeds + 1)
    ]
    try:
        results = run_all(campaigns, options.jobs)
    except CampaignError as error:
        print(error, file=sys.stderr)
        return 2
    if not options.twins:
        print(tables.comparison(chains, strategies, results, options.trials))
        return 0
    print(tables.twins(chains, results))
    clean = Outcome(CLEAN, None)
    return 0 if all(run == clean for runs in results.values() for run in runs) else 1


if __name__ == "__main__":
    sys.exit(main())
