"""The probe's cost for each update."""

import statistics
from collections.abc import Sequence
from pathlib import Path

from benchmarks.tables import at_most, table, without_target
from benchmarks.turns import WORKLOAD, run_pair
from buglab.lab.plan import LOOPS

COLUMNS = ("model", "parameters", "updates", "with no probe", "range", "median", "target", "met")
TARGET = 1.05
_METHOD = (
    "CPU time of whole runs, in {} of two one-thread processes that take turns on one core, with "
    "and without the probe, and with glibc told to keep freed memory."
)


def on_small_models(quick: bool) -> str:
    rounds = 1 if quick else 3
    cases = [
        ("small MLP (the spiral loop)", LOOPS["spiral"].target().file, (), None),
        ("784-wide MLP", WORKLOAD, ("mlp", 256, 100 if quick else 500, 10), None),
        ("convolutional net", WORKLOAD, ("convolutional", 32, 20 if quick else 150, 2), TARGET),
    ]
    rows = [_row(*case, rounds) for case in cases]
    return table("The probe", _METHOD.format(f"{rounds} rounds"), COLUMNS, rows)


def on_transformer(quick: bool) -> str:
    row = _row("transformer", WORKLOAD, ("transformer", 384, 12 if quick else 64, 1), TARGET, 1)
    return table("The probe on a transformer", _METHOD.format("one round"), COLUMNS, [row])


def _row(
    name: str, script: Path, args: Sequence[object], target: float | None, rounds: int
) -> list[str]:
    pairs = [run_pair(script, args) for _ in range(rounds)]
    ratios = [sum(probed.turns) / sum(plain.turns) for plain, probed in pairs]
    seen, ratio = pairs[0][1], statistics.median(ratios)
    each = statistics.median(sum(plain.turns) for plain, _ in pairs) / seen.updates
    row = [name, f"{seen.parameters:,}", f"{seen.updates:,}", f"{1000 * each:,.1f} ms"]
    row.append(f"{min(ratios):.3f} to {max(ratios):.3f}")
    return row + (without_target(ratio) if target is None else at_most(ratio, target))
