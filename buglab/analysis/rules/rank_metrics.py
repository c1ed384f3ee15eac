"""Rules for the numbers that a job reports: one for the whole is the mean over all the ranks."""

import itertools
import math
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean

from buglab.analysis.evaluations import Evaluation
from buglab.analysis.findings import Severity
from buglab.analysis.printed_columns import ROUNDING, Column, columns_of
from buglab.analysis.printed_lines import last_place, lines_of
from buglab.analysis.ranks import Pair, is_sharded, lines_in, pairs_of
from buglab.analysis.row_sets import Fed, batches_fed
from buglab.analysis.rules.rule import Sighting, rule
from buglab.analysis.run import Run
from buglab.analysis.wording import count, figure
from buglab.trace.events import Backward, Event, Loss, Printed, Read
from buglab.trace.ranks import Access, Collective, FileAccess, ValueRead
from buglab.trace.sites import Site

_CHANCE = 1e-3  # the most at which an unrelated number may match to all of its digits


def _is_measured(column: Column) -> bool:
    """Whether it has digits enough that a match is no accident. A count has none."""
    if not all(map(math.isfinite, column.values)):
        return False
    return any(last_place(text) < 1 for text in column.texts) and column.chance() <= _CHANCE


def _columns(run: Run, steps: set[int] | None = None) -> Iterator[list[Column]]:
    """For each template, the columns of its first line at each of these steps."""
    for by_step in lines_of(run).values():
        firsts = (each[0] for step, each in by_step.items() if steps is None or step in steps)
        yield columns_of([line for line in firsts if line.site])


@dataclass
class _Part:
    """What one rank evaluated, and what it did from then until training went on."""

    evaluation: Evaluation
    batches: list[Fed]
    events: list[Event]
    progress: set[Site]  # the lines that printed while batches were still to come

    @cached_property
    def rows(self) -> frozenset[int]:
        return frozenset(row for batch in self.batches for row in batch.rows)

    @cached_property
    def size(self) -> int:
        return sum(batch.forward.rows for batch in self.batches)

    @cached_property
    def series(self) -> dict[Hashable, list[float]]:
        """The losses and the values that it read, by place."""
        series: dict[Hashable, list[float]] = defaultdict(list)
        for event in self.events:
            if isinstance(event, ValueRead | Loss) and event.value is not None:
                series[isinstance(event, Loss), lines_in(event.stack)].append(event.value)
        return series

    def results(self, world: int) -> dict[Hashable, float]:
        """Every figure that the rank could have formed from what it read, as a share or in %."""
        found: dict[Hashable, float] = {"loss": self.evaluation.loss or math.nan}
        for place, values in self.series.items():
            for way, by in enumerate((1, len(values), self.size, self.size * world)):
                found |= {(place, way, unit): unit * sum(values) / by for unit in (1, 100)}
        return found

    def sends(self) -> bool:
        return any(isinstance(e, Collective) and e.values and not e.by_wrapper for e in self.events)

    def writes(self) -> list[FileAccess]:
        return [e for e in self.events if isinstance(e, FileAccess) and e.access is not Access.LOAD]


def _parts(run: Run) -> dict[Hashable, dict[int, _Part]]:
    """A rank's evaluations, by their place and then their step."""
    fed = {id(batch.forward): batch for batch in batches_fed(run)}
    found: dict[Hashable, dict[int, _Part]] = defaultdict(dict)
    for each in run.evaluations:
        first, events = each.forwards[0], run.trace.events
        later = range(run.position(first), len(events))
        ends = (
            at
            for at in later
            if isinstance(events[at], Backward) or id(events[at]) in run.training_ids
        )
        batches = [fed[id(f)] for f in each.forwards if f.stack is first.stack]
        following = events[later.start : next(ends, None)]
        last = max(
            at
            for at, event in enumerate(following)
            if event.stack is first.stack and id(event) in fed
            if fed[id(event)].source is batches[0].source
        )
        progress = {s for e in following[:last] if isinstance(e, Printed) for s in e.stack[-1:]}
        part = _Part(each, batches, following, progress)
        found[lines_in(first.stack)].setdefault(each.step, part)
    return found


def _split_evaluations(pair: Pair) -> Iterator[dict[int, tuple[_Part, _Part]]]:
    """The places at which the two ranks score different parts of one fixed set."""
    ours, theirs = map(_parts, pair.runs)
    for place, own in ours.items():
        both = {step: (own[step], other) for step, other in theirs[place].items() if step in own}
        known = [(a, b) for a, b in both.values() if a.rows and b.rows]
        if not known or any(2 * len(a.rows & b.rows) > len(a.rows) for a, b in known):
            continue
        first = known[0][0]
        # Fresh batches, as for an estimate or for samples, are no part of anything.
        is_fixed = len({a.rows for a, _ in known}) < len(known)
        is_scored_once = len(known) == 1 and bool(first.evaluation.losses)
        if is_fixed or is_scored_once or first.batches[0].source is not None:
            yield both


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
    for pair in pairs_of(run):
        for both in _split_evaluations(pair) if pair.is_data_parallel else ():
            is_shown = any(
                _is_measured(c) for row in _columns(pair.runs[1], set(both)) for c in row
            )
            if is_shown or any(theirs.writes() for _, theirs in both.values()):
                continue  # each rank speaks for itself
            step, is_sent = max(both), any(ours.sends() for ours, _ in both.values())
            if column := _reported_alone(pair, both, len(run.ranks)):
                step, shown, did = (
                    column.lines[-1].step,
                    column.stack,
                    f"reported {column.texts[-1]}",
                )
            elif (writes := both[step][0].writes()) and not is_sent:
                shown, did = writes[0].stack, f"wrote {writes[0].name}"
            else:
                continue
            ours, theirs = both[step]
            reads = [event.stack for event in theirs.events if isinstance(event, Read)]
            seen = f"after update {step:,}, rank {pair.ranks[0]} {did} from its "
            seen += f"{count(ours.size, 'row')}, without the {theirs.size:,} others that rank "
            seen += f"{pair.ranks[1]} had scored"
            stack = reads[-1] if column and reads and not is_sent else shown
            yield Sighting(stack, seen, related=(shown,), ranks=pair.ranks)


def _norms_of_one_shard(job: Run) -> Iterator[Sighting]:
    """The norm of a DTensor, once read as a number, is that of the local shard."""
    if not (job.trace.peers and is_sharded(job)):
        return
    marks = [history.marks() for history in job.trace.histories]
    spoken_for = lines_of(job.ranks[1]).keys() & lines_of(job).keys()
    for column in (each for row in _columns(job) for each in row if not spoken_for):
        # The line stands before the update or after it, and before the clip or after it.
        for ahead, moment in itertools.product((0, 1), ("computed", "applied")):
            steps = [line.step + ahead for line in column.lines]
            norms = [math.hypot(*(getattr(m[s], moment) for m in marks if s in m)) for s in steps]
            wholes = [job.steps[s - 1].grad_norm if 0 < s <= len(job.steps) else 0 for s in steps]
            if _is_measured(column) and column.shows(norms) and not column.shows(wholes):
                seen = f"on {count(len(steps), 'line')} it was the norm of rank 0's shards of the "
                seen += f"gradient, the last time {column.texts[-1]}"
                fix = "take full_tensor() of the norm on every rank, or clip_grad_norm_'s result"
                yield Sighting(column.stack, seen, fix, ranks=(0,))


def _is_training_loss(column: Column, run: Run) -> bool:
    """A rank may log that as its own, and read it only after the evaluation."""
    ends = [0, *(line.step for line in column.lines)]
    spans = [[s.loss or 0 for s in run.steps[a:b]] or [0] for a, b in itertools.pairwise(ends)]
    readings = [(span[-1], sum(span), sum(span) / len(span)) for span in spans]
    return any(map(column.shows, zip(*readings, strict=True)))


def _reported_alone(pair: Pair, both: dict[int, tuple[_Part, _Part]], world: int) -> Column | None:
    """Find a reported number that is the first rank's own result, and is not labelled so."""
    columns = []
    for row in _columns(pair.runs[0], set(both)):
        sizes = [both[line.step][0].size for column in row[:1] for line in column.lines]
        labels = sizes, [pair.ranks[0]] * len(sizes)
        if not any(
            each.shows(label) and not _is_measured(each) for each in row for label in labels
        ):
            columns += [each for each in row if _is_measured(each)]
    progress = {site for ours, _ in both.values() for site in ours.progress}
    columns = [each for each in columns if each.lines[-1].site not in progress]
    columns = [each for each in columns if not _is_training_loss(each, pair.runs[0])]
    results = {step: [part.results(world) for part in parts] for step, parts in both.items()}

    def readings(column: Column, key: Hashable) -> list[list[float]]:
        return [[side.get(key, math.nan) for side in results[line.step]] for line in column.lines]

    for column in columns:
        for key in results[column.lines[0].step][0]:
            ours, theirs = zip(*readings(column, key), strict=True)
            is_own = column.shows(ours) and math.isfinite(sum(theirs)) and not column.shows(theirs)
            # Beside the whole's figure, it is shown as a part's.
            wholes = (each.shows(list(map(fmean, readings(each, key)))) for each in columns)
            if is_own and not any(wholes):
                return column
    # Whatever the number is, nothing of the other rank's has reached it.
    if not any(ours.sends() for ours, _ in both.values()):
        for column in reversed(columns):
            line = column.lines[-1]
            if any(event.stack[-1:] == (line.site,) for event in both[line.step][0].events):
                return column
    return None


@rule(
    "metric-misscaled",
    severity=Severity.WARNING,
    what="a reported mean is off by the number of ranks",
    why="`all_reduce` adds the ranks' mean losses. Their sum must be divided by the number of "
    "ranks once, and a loss that was not added up must not be.",
    fix="add the loss up over the ranks, and divide by their number once",
    explains=("printed-loss-miscounted",),
)
def metric_misscaled(run: Run) -> Iterator[Sighting]:
    ranks, world = tuple(range(len(run.ranks))), len(run.ranks)
    yield from _divided_by_own_rows(run) if world > 1 else ()
    for row in _columns(run) if world > 1 else ():
        measured = [column for column in row if _is_measured(column)]
        steps = [line.step for column in measured[:1] for line in column.lines]
        for losses in zip(*(_mean_losses(rank, steps, world) for rank in run.ranks), strict=True):
            by_line = list(zip(*losses, strict=True))
            formulas = {
                "the sum of the ranks' mean losses": [sum(each) for each in by_line],
                f"their mean loss, divided by {world} again": [fmean(e) / world for e in by_line],
                f"rank 0's own mean loss, divided by {world}": [e[0] / world for e in by_line],
            }
            for column in measured:
                for what in (what for what, numbers in formulas.items() if column.shows(numbers)):
                    seen = f"on {count(len(steps), 'line')} it was {what}; the last showed "
                    seen += f"{column.texts[-1]} for a mean of {figure(fmean(by_line[-1]), 4)}"
                    yield Sighting(column.stack, seen, ranks=ranks)


def _divided_by_own_rows(job: Run) -> Iterator[Sighting]:
    """A total over all the ranks' batches, divided by the rows that one of them evaluated."""
    own, *others = map(_parts, job.ranks)
    for place, by_step in own.items():
        steps = set(by_step).intersection(*(each[place] for each in others))
        for column in (each for row in _columns(job, steps) for each in row if _is_measured(each)):
            parts = [[each[place][line.step] for each in (own, *others)] for line in column.lines]
            if any(_is_over_own_rows(column, parts, read) for read in parts[0][0].series):
                seen = f"it showed {column.texts[-1]}, the total of {len(job.ranks)} ranks over "
                seen += f"the {count(parts[-1][0].size, 'row')} of one"
                fix = "all-reduce the count as well as the total"
                yield Sighting(column.stack, seen, fix, ranks=tuple(range(len(job.ranks))))


def _is_over_own_rows(column: Column, parts: list[list[_Part]], read: Hashable) -> bool:
    """`parts` has, for each line, those of all ranks."""
    values = [[v for part in each for v in part.series.get(read, [math.nan])] for each in parts]
    shares = [sum(own) / each[0].size for own, each in zip(values, parts, strict=True)]
    means = [sum(own) / len(own) for own in values]

    def shows(numbers: list[float]) -> bool:
        return column.shows(numbers) or column.shows([100 * each for each in numbers])

    # For some numbers of rows, the mean of what was read is the very same figure.
    return shows(shares) and not shows(means) and parts[0][0].rows != parts[0][1].rows


def _mean_losses(run: Run, steps: Sequence[int], world: int) -> list[list[float]]:
    """At each of these steps: the last training loss, the mean since the one before, validation.

    A loss counts only where it is known to be a mean, since a factor may be meant otherwise.
    """
    trained = []
    for step in run.steps:
        losses = [e.value or 0 for e in step.events if isinstance(e, Loss) and e.consumed]
        is_mean = losses and math.isclose(fmean(losses), step.loss or 0, rel_tol=ROUNDING)
        trained.append(fmean(losses) if is_mean and len(losses) != world else math.nan)
    scored = {
        e.step: e.loss or math.nan for e in run.evaluations if e.losses and e.losses[0].targets
    }
    spans = [trained[start:end] or [math.nan] for start, end in itertools.pairwise([0, *steps])]
    return [
        [span[-1] for span in spans],
        [sum(span) / len(span) for span in spans],
        [scored.get(step, math.nan) for step in steps],
    ]
