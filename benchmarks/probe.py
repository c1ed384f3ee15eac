"""The probe's cost for each update."""

from benchmarks.tables import at_most, table
from benchmarks.turns import WORKLOAD, run_pair
from buglab.lab.plan import LOOPS

COLUMNS = (
    *("model", "parameters", "updates", "with no probe", "second half"),
    *("whole run", "target", "met"),
)


def measure(quick: bool) -> str:
    cases = [
        ("small MLP (the spiral loop)", LOOPS["spiral"].target().file, (), 1 if quick else 5, 1.25),
        ("784-wide MLP", WORKLOAD, ("mlp", 256, 100 if quick else 1000, 10), 1, 1.25),
        ("convolutional net", WORKLOAD, ("convolutional", 32, 20 if quick else 150, 2), 1, 1.05),
        ("transformer", WORKLOAD, ("transformer", 384, 12 if quick else 64, 1), 1, 1.05),
    ]
    rows = []
    for name, script, args, repeats, target in cases:
        pairs = [run_pair(script, args) for _ in range(repeats)]
        plain, probed = (sum(sum(pair[side].turns) for pair in pairs) for side in (0, 1))
        first = pairs[0][1]
        half = len(first.turns) // 2
        late = [sum(sum(pair[side].turns[half:]) for pair in pairs) for side in (0, 1)]
        each = f"{1000 * plain / repeats / first.updates:,.1f} ms"
        updates = f"{first.updates:,}" + (f", {repeats} times" if repeats > 1 else "")
        row = [name, f"{first.parameters:,}", updates, each, f"{late[1] / late[0]:.3f}x"]
        rows.append(row + at_most(probed / plain, target))
    method = (
        "CPU time per update, of two one-thread processes that take turns on one core, with and "
        "without the probe, and with glibc told to keep freed memory; the whole run includes the "
        "closer looks of the first updates."
    )
    return table("The probe", method, COLUMNS, rows)
