"""The probe's cost for each update."""

import statistics

from benchmarks.tables import at_most, table
from benchmarks.turns import WORKLOAD, run_pair
from buglab.lab.loops import LOOPS

COLUMNS = ("model", "parameters", "updates", "with no probe", "range", "median", "target", "met")


def measure(quick: bool) -> str:
    rounds = 1 if quick else 5
    cases = [
        ("small MLP (the spiral loop)", LOOPS["spiral"].target().file, (), 1.25),
        ("784-wide MLP", WORKLOAD, ("mlp", 256, 100 if quick else 1000, 10), 1.25),
        ("convolutional net", WORKLOAD, ("convolutional", 32, 20 if quick else 150, 2), 1.05),
        ("transformer", WORKLOAD, ("transformer", 384, 12 if quick else 64, 1), 1.05),
    ]
    rows = []
    for name, script, args, target in cases:
        pairs = [run_pair(script, args) for _ in range(rounds)]
        ratios = [sum(probed.turns) / sum(plain.turns) for plain, probed in pairs]
        seen = pairs[0][1]
        each = statistics.median(sum(plain.turns) for plain, _ in pairs) / seen.updates
        row = [name, f"{seen.parameters:,}", f"{seen.updates:,}", f"{1000 * each:,.1f} ms"]
        row.append(f"{min(ratios):.3f} to {max(ratios):.3f}")
        rows.append(row + at_most(statistics.median(ratios), target))
    method = (
        f"CPU time of whole runs, in {rounds} rounds of two one-thread processes that take turns "
        "on one core, with and without the probe, and with glibc told to keep freed memory."
    )
    return table("The probe", method, COLUMNS, rows)
