"""Runs that were cut short, by `--short` or by a time-out."""

from dataclasses import replace
from fractions import Fraction

from buglab.analysis.run import Run
from buglab.analysis.wording import some_of
from buglab.trace.events import Backward, Batch, Event, Forward, LoaderPass, Update
from buglab.trace.model import Trace


def notes_on_shortening(trace: Trace) -> list[str]:
    if (cuts := trace.setup.cuts) is None:
        return []
    notes = []
    if cut := [start for start in trace.of(LoaderPass) if start.cut]:
        lengths = some_of(_length(start.full_length) for start in cut)
        notes.append(
            f"--short cut each pass over a loader to {cuts.batches:,} batches, from {lengths}"
        )
    if cuts.whole:
        lengths = some_of(map(_length, cuts.whole))
        notes.append(
            f"--short left loaders whole, because the script fails if they are cut: {lengths}"
        )
    if trace.intervals:
        scaled = (f"{each.was:,} to {each.now:,} at {each.place}" for each in trace.intervals)
        notes.append(f"--short scaled down intervals: {'; '.join(dict.fromkeys(scaled))}")
    return notes or ["--short found no long loader and no long interval, and shortened nothing"]


def _length(batches: int | None) -> str:
    return "an unknown length" if batches is None else f"{batches:,}"


def why_shortened_apart(old: Run, new: Run, differs_at: int | None) -> str | None:
    """Say how `--short` may have made the runs differ at that step, or hidden a difference."""
    return _different_cuts(old, new, differs_at) or _different_intervals(old, new, differs_at)


def _different_cuts(old: Run, new: Run, differs_at: int | None) -> str | None:
    before, after = _cut_passes(old), _cut_passes(new)
    different = [(before | after)[share] for share in before.keys() ^ after.keys()]
    if different and differs_at is None:
        return "their loaders differ in length, which --short hides"
    if differs_at is not None and any(_end_of(*each) <= differs_at for each in different):
        return "the runs differ only after --short kept another share of a loader"
    return None


def _different_intervals(old: Run, new: Run, differs_at: int | None) -> str | None:
    before, after = ({each.was: each for each in run.trace.intervals} for run in (old, new))
    gone, added = before.keys() - after.keys(), after.keys() - before.keys()
    if gone and added:
        changed = f"an interval has changed from {min(gone):,} to {min(added):,}"
        return f"{changed}, which --short hides" if differs_at is None else None
    # The other script may keep the same interval in a way that is not scaled, as with a counter.
    for lone in ((before | after)[was] for was in sorted(gone | added)):
        if differs_at is not None and lone.first_due is not None and lone.first_due <= differs_at:
            return f"the runs differ only after --short scaled {lone.place} in one of them alone"
    return None


def _cut_passes(run: Run) -> dict[Fraction, tuple[Run, LoaderPass]]:
    """The first pass that kept each share of its loader. An unknown share counts as none."""
    return {
        Fraction(start.length or 0, start.full_length or 1): (run, start)
        for start in reversed(run.of(LoaderPass))
        if start.cut
    }


def _end_of(run: Run, start: LoaderPass) -> int:
    """The update in which a pass gave its last batch."""
    assert run.trace.setup.cuts is not None
    fetched = [batch for batch in run.of(Batch) if batch.loader == start.loader]
    return fetched[: run.trace.setup.cuts.batches][-1].step if fetched else run.trace.steps


def without_unfinished_step(run: Run) -> Run:
    """End the run as the step limit would have: between two steps, with no event half recorded.

    A step is known to be whole only once a later pass has begun, since a second optimizer might
    have been about to share it. The last forward pass may not have returned.
    """
    events = run.trace.events
    passes = [event for event in events if isinstance(event, Forward | Backward)]
    whole = passes[-1].step if passes else 0

    def is_unfinished(event: Event) -> bool:
        if isinstance(event, Update):
            return event.step > whole
        is_training = isinstance(event, Backward) or id(event) in run.training_ids
        return event.step == whole and (is_training or event is passes[-1])

    kept = events[: next(at for at, e in enumerate(events) if is_unfinished(e))] if passes else []
    last_pass = max((event.number for event in kept if isinstance(event, Backward)), default=0)
    kept = [
        replace(e, backward=None) if isinstance(e, Forward) and (e.backward or 0) > last_pass else e
        for e in kept
    ]
    peers = [without_unfinished_step(peer).trace for peer in run.ranks[1:]]
    return Run(replace(run.trace, events=kept, peers=peers))
