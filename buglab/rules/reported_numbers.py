"""Rules for the numbers that a run reports: a mean counts each batch and each rank by its share."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

from buglab.analysis.printed_lines import Line, as_line, last_place, lines_of
from buglab.analysis.ranks import Pair, is_sharded, lines_in, pairs_of
from buglab.analysis.row_sets import batches_fed
from buglab.analysis.run import Run
from buglab.analysis.wording import count
from buglab.rules.findings import Severity, Sighting, rule
from buglab.trace.events import Backward, Event, LoggedScalar, Printed, Read
from buglab.trace.experiments import Evidence
from buglab.trace.ranks import Access, Collective, FileAccess
from buglab.trace.sites import innermost

_DIVISIONS = {
    "rows": "the batches' means are summed, and divided by {divisor}, a number of rows",
    "other rows": "the total is divided by {divisor}, which is not the number of rows in it",
    "other batches": "the total is divided by {divisor}, which is not the number of batches in it",
    "index": "the total is divided by {divisor}, one less than the number of batches in it",
    "last alone": "the last batch's value alone is divided by {divisor}",
    "never reset": "it is the mean of this evaluation and all the earlier ones",
    "carried": "the total still holds the previous line's, and is divided by {divisor}",
    "micro-batches": "it is the mean of losses that had been divided for accumulation",
    "ranks summed": "the ranks' parts are added up, and not divided by their number",
    "ranks divided": "it is divided by the number of ranks once too often",
}


def division_shown_by(found: Evidence) -> str:
    names, numbers = found.names, found.numbers
    batches = count(int(numbers["batches"]), "batch", "batches")
    seen = f"in a shortened run, with the values of {batches} set to known amounts, "
    seen += f"the script printed the {names['shown']} in `{names['line']}`, so "
    return seen + _DIVISIONS[names["kind"]].format(divisor=f"{numbers['divisor']:,.0f}")


@rule(
    "metric-misscaled",
    severity=Severity.WARNING,
    what="a reported mean is off by the number of ranks",
    why="`all_reduce` adds the ranks' values. Their sum must be divided by the number of "
    "ranks once, and a value that was not added up must not be.",
    fix="add up both the total and its count over the ranks, and divide once",
    explains=("printed-loss-miscounted", "metric-from-one-rank"),
)
def metric_misscaled(run: Run) -> Iterator[Sighting]:
    # Ranks that each hold a part of one model may rightly add up parts of one loss.
    if any(pair.is_data_parallel for pair in pairs_of(run)):
        for found in run.evidence_for("metric-misscaled"):
            seen, ranks = division_shown_by(found), tuple(range(len(run.ranks)))
            yield Sighting(found.stack, seen, related=found.related, ranks=ranks)


@dataclass
class _Part:
    """The rows that one rank evaluated, and what it did from then until training went on."""

    rows: list[int]  # their digests
    is_fixed: bool  # unlike fresh batches, which give an estimate or samples
    events: list[Event]
    last_batch: int  # its position among the events

    def lines(self, start: int = 0, end: int | None = None) -> list[Line]:
        return [as_line(e) for e in self.events[start:end] if isinstance(e, Printed | LoggedScalar)]

    def writes(self) -> list[FileAccess]:
        return [e for e in self.events if isinstance(e, FileAccess) and e.access is not Access.LOAD]


def _first_parts(run: Run) -> dict[tuple[str, ...], _Part]:
    """A rank's first evaluation of a trained model from each call site."""
    fed = {id(batch.forward): batch for batch in batches_fed(run)}
    parts: dict[tuple[str, ...], _Part] = {}
    for each in (each for each in run.evaluations if each.step):
        first, calls = each.forwards[0], each.calls
        rows = [row for forward in calls for row in fed[id(forward)].rows]
        if (site := lines_in(first.stack)) in parts:
            parts[site].is_fixed = fed[id(first)].source is not None or {*rows} == {
                *parts[site].rows
            }
            continue
        later = run.trace.events[run.position(first) :]
        events = itertools.takewhile(
            lambda e: not (isinstance(e, Backward) or id(e) in run.training_ids), later
        )
        is_fixed = fed[id(first)].source is not None or bool(each.losses)
        last_batch = run.position(calls[-1]) - run.position(first)
        parts[site] = _Part(rows, is_fixed, list(events), last_batch)
    return parts


def split_evaluations(run: Run) -> list[tuple[Pair, _Part, _Part]]:
    """Where two ranks score different parts of one set, and the second one reports nothing."""
    found = []
    for pair in (pair for pair in pairs_of(run) if pair.is_data_parallel):
        own, others = map(_first_parts, pair.runs)
        for ours, theirs in ((part, others[site]) for site, part in own.items() if site in others):
            are_apart = 2 * len({*ours.rows} & {*theirs.rows}) < len({*ours.rows})
            reports = any("." in number for line in theirs.lines() for number in line.numbers)
            if ours.is_fixed and are_apart and not (reports or theirs.writes()):
                found.append((pair, ours, theirs))
    return found


@rule(
    "metric-from-one-rank",
    severity=Severity.WARNING,
    what="a number that is reported for the whole comes from one rank's part",
    why="Each rank scores its own part. Unless the totals are added up across ranks, the number "
    "comes from a fraction of the set, and changes with the number of ranks.",
    fix="all-reduce the totals and the counts before dividing, or score the whole set on one rank",
)
def metric_from_one_rank(run: Run) -> Iterator[Sighting]:
    yield from _norms_of_one_shard(run)
    for pair, ours, theirs in split_evaluations(run):
        sends = any(
            isinstance(e, Collective) and e.values and not e.by_wrapper for e in ours.events
        )
        progress = {line.site for line in ours.lines(end=ours.last_batch)}
        final = {line.site: line for line in ours.lines() if line.site not in progress}
        for found in run.evidence_for("metric-from-one-rank"):
            line, shown = final.get(innermost(found.stack)), found.names["shown"]
            if line and "." in shown and not _is_labelled(run, line, ours):
                seen = f"in a shortened run, changing rank 0's outputs moved the {shown} in "
                seen += f"`{found.names['line']}`, and changing the other ranks' did not"
                reads = [event.stack for event in theirs.events if isinstance(event, Read)]
                stack = reads[-1] if reads and not sends else found.stack
                yield Sighting(stack, seen, related=(found.stack,), ranks=pair.ranks)
                return
        if (writes := ours.writes()) and not sends:
            seen = f"after update {writes[0].step:,}, rank {pair.ranks[0]} wrote {writes[0].name} "
            seen += f"from its own rows, without those that rank {pair.ranks[1]} had scored"
            yield Sighting(writes[0].stack, seen, ranks=pair.ranks)


def _is_labelled(run: Run, line: Line, part: _Part) -> bool:
    """Whether each line of this kind names rank 0, or the number of rows in its part."""
    lines = [each for by_step in lines_of(run)[line.template].values() for each in by_step]
    columns = zip(*(each.numbers for each in lines), strict=True)
    return any({*column} in ({"0"}, {str(len(part.rows))}) for column in columns)


def _norms_of_one_shard(job: Run) -> Iterator[Sighting]:
    """The norm of a DTensor, once read as a number, is that of the local shard."""
    if not (job.trace.peers and is_sharded(job)) or lines_of(job.ranks[1]).keys() & lines_of(job):
        return
    marks = [history.marks() for history in job.trace.histories]
    for by_step in lines_of(job).values():
        lines = [each[0] for each in by_step.values()]
        columns = zip(*(line.numbers for line in lines), strict=True)
        # The line stands before the update or after it, and before the clip or after it.
        for texts, ahead, moment in itertools.product(columns, (0, 1), ("computed", "applied")):
            steps = [line.step + ahead for line in lines]
            norms = [math.hypot(*(getattr(m[s], moment) for m in marks if s in m)) for s in steps]
            wholes = [job.steps[s - 1].grad_norm if 0 < s <= len(job.steps) else 0 for s in steps]
            if _shows(texts, norms) and not _shows(texts, wholes):
                seen = f"on {count(len(steps), 'line')} it was the norm of rank 0's shards of the "
                seen += f"gradient, the last time {texts[-1]}"
                fix = "take full_tensor() of the norm on every rank, or clip_grad_norm_'s result"
                yield Sighting(lines[-1].stack, seen, fix, ranks=(0,))


def _shows(texts: tuple[str, ...], numbers: list[float]) -> bool:
    """Whether the printed numbers are these, to more digits than would match by chance."""
    chance = 1.0
    for text, number in zip((each.replace(",", "") for each in texts), numbers, strict=True):
        slack = last_place(text) / 2 + 1e-5 * number
        if not abs(float(text) - number) <= slack:
            return False
        chance *= slack / number if number else 1
    return chance <= 1e-3
