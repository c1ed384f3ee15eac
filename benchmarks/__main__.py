"""Measure what buglab costs, and print the figures as Markdown. Use an idle machine."""

import argparse
import importlib.metadata
import platform
import sys
import time

from benchmarks import accuracy, commands, isolation, lab, probe, ranks, rounding, scaling
from buglab.execution.hardware import usable_cores

SECTIONS = {
    "check": commands.check,
    "check-language-model": commands.check_language_model,
    "diff": commands.diff,
    "accuracy": accuracy.measure,
    "fixes": accuracy.fixes,
    "ranks": ranks.measure,
    "instant": commands.instant,
    "probe": probe.on_small_models,
    "probe-transformer": probe.on_transformer,
    "isolation": isolation.measure,
    "sensitivity": rounding.sensitivity,
    "rounding": rounding.cost,
    "lab": lab.measure,
    "mutant": lab.one_mutant,
    "steps": scaling.with_steps,
    "parameters": scaling.with_parameters,
    "mutants": scaling.with_mutants,
    "source": scaling.with_source,
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--only", nargs="+", action="extend", choices=list(SECTIONS))
    parser.add_argument(
        "--quick", action="store_true", help="small runs, which only show that each part works"
    )
    options = parser.parse_args()
    print(
        f"{platform.system()} {platform.machine()}, {usable_cores()} cores, Python "
        f"{platform.python_version()}, torch {importlib.metadata.version('torch')}, on the CPU."
        + " These are --quick runs: do not quote them."
        * options.quick
    )
    for name in options.only or SECTIONS:
        start = time.monotonic()
        print(f"\n{SECTIONS[name](options.quick)}", flush=True)
        print(f"[{name}: {time.monotonic() - start:.0f} s]", file=sys.stderr)


if __name__ == "__main__":
    main()
