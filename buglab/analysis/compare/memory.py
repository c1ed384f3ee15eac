"""Memory that has got worse. Graph counts decide, because they are exact on every system."""

from buglab.analysis.compare.difference import Cause, Difference, between, site_of
from buglab.analysis.leaks import (
    first_leaking_update,
    likely_holder,
    most_kept_steps,
    needless_graphs,
)
from buglab.analysis.run import Run


def memory_difference(old: Run, new: Run) -> Difference | None:
    found = []
    leak = first_leaking_update(new)
    kept = most_kept_steps(old), most_kept_steps(new)
    if leak is not None and (first_leaking_update(old) is None or kept[1] > 2 * kept[0]):
        site = site_of(likely_holder(new, leak))
        detail = "the most earlier steps whose graphs are still alive"
        found.append(
            Difference(leak.step, Cause.MEMORY, detail, f"{kept[0]:,}", f"{kept[1]:,}", None, site)
        )

    graphs = needless_graphs(old), needless_graphs(new)
    rows = [sum(forward.rows or 1 for forward in side) for side in graphs]
    without = [
        sum(f.rows or 1 for evaluation in run.evaluations for f in evaluation.forwards) - with_graph
        for run, with_graph in zip((old, new), rows, strict=True)
    ]
    # More of what the old script did already is not new.
    if graphs[1] and (not graphs[0] or (rows[1] > rows[0] and without[1] < without[0])):
        detail = "the evaluation passes that build a graph"
        old_site = site_of(*(evaluation.forwards[0] for evaluation in old.evaluations))
        counts = (f"{len(side):,}" for side in graphs)
        first = graphs[1][0]
        found.append(between(first.step, Cause.MEMORY, detail, counts, (old_site, site_of(first))))
    return min(found, key=lambda difference: difference.step, default=None)
