"""Memory, in bytes: how fast it grows, and how high each phase takes it."""

import itertools
import statistics
from collections.abc import Sequence

from buglab.analysis.leaks import first_leaking_update
from buglab.analysis.run import Run
from buglab.lab.curves import thin
from buglab.lab.results import Fit
from buglab.trace.events import Forward

_WARM_UP = 2  # steps in which optimizer state and library workspaces are allocated
Sample = tuple[int, int | None]  # live graphs, bytes in use


def leak_fit(run: Run) -> Fit | None:
    if first_leaking_update(run) is not None:
        updates = [step.updates[-1] for step in run.steps[_WARM_UP:]]
        return _fit("step", _longest_rise([(u.kept_steps, u.memory) for u in updates]))
    # A short last batch would bend the line.
    rises = (
        _longest_rise(
            [(f.live_graphs, f.memory) for f in e.forwards if f.rows == e.forwards[0].rows]
        )
        for e in reversed(run.evaluations)
    )
    return _fit("evaluation batch", max(rises, key=len, default=[]))


def bytes_per_step(run: Run, leak: Fit | None) -> float | None:
    """Over a leak's longest stretch, or else the median change, which one jump does not move."""
    if leak is not None and leak.per == "step":
        return leak.slope
    levels = [m for step in run.steps[_WARM_UP:] if (m := step.updates[-1].memory) is not None]
    changes = [after - before for before, after in itertools.pairwise(levels)]
    return statistics.median(changes) if changes else None


def training_peak(run: Run) -> int | None:
    steps = run.steps[_WARM_UP:]
    return _typical_peak([(s.forwards, [b.memory for b in s.backwards]) for s in steps])


def evaluation_peak(run: Run) -> int | None:
    return _typical_peak([(evaluation.forwards, []) for evaluation in run.evaluations])


def _typical_peak(phases: Sequence[tuple[list[Forward], list[int | None]]]) -> int | None:
    """Above the level at the phase's first forward pass."""
    peaks = []
    for forwards, others in phases:
        levels = [level for level in (*(f.memory for f in forwards), *others) if level is not None]
        if levels and forwards and (start := forwards[0].memory_before) is not None:
            peaks.append(max(max(levels) - start, 0))
    return round(statistics.median(peaks)) if peaks else None


def _longest_rise(samples: Sequence[Sample]) -> list[int]:
    longest: list[int] = []
    current: list[int] = []
    graphs_before = -1
    for graphs, memory in samples:
        if graphs <= graphs_before:
            current = []
        if memory is not None:
            current.append(memory)
        graphs_before = graphs
        longest = current if len(current) >= len(longest) else longest
    return longest


def _fit(per: str, levels: list[int]) -> Fit | None:
    if len(levels) < 3 or len(set(levels)) == 1:
        return None
    counts, growth = list(range(len(levels))), [float(level - levels[0]) for level in levels]
    slope, intercept = statistics.linear_regression(counts, growth)
    points = thin(list(zip(counts, growth, strict=True)))
    return Fit(per, slope, intercept, statistics.correlation(counts, growth) ** 2, points)
