"""The training loss: its path beside a constant guess, its terms, and where it turns NaN."""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

import numpy as np
from numpy.typing import NDArray

from buglab.analysis.run import Run, Step, by_call_site
from buglab.analysis.wording import example_in
from buglab.trace.events import Checkpoint, Loss, Read, Sum, TargetSample, Update
from buglab.trace.sites import Stack

Term = list[Sum]  # one addition in the loss, as it ran on each of the first steps
_Key = tuple[Stack, int]  # its call site, and which call from there within a step

_ROUNDING = 1e-6  # relative, of a few operations in float32
_LEAST_STEPS = 3  # one to find a factor, and two to confirm it


@dataclass(frozen=True)
class LossPath:
    function: str | None  # torch's loss function, if training calls only one
    first: float | None  # None where it is not finite
    last: float | None  # the mean over the last tenth of the run
    constant_guess: float | None  # the best constant's loss, on a sample of the training targets
    # The first and last loss given to `backward`, if that is not the function's value alone.
    total: tuple[float | None, float | None] | None = None
    trains: str | None = None  # a parameter that this loss updates, if other updates are left out


def loss_path(run: Run) -> LossPath | None:
    """Where parts take turns, as a GAN's do, follow the loss of the part that is updated first."""
    steps = [step for step in run.steps if step.loss is not None]
    params = next((update.params for step in steps for update in step.updates), 0)
    own = [step for step in steps if any(each.params & params for each in step.updates)] or steps
    totals = [step.loss or 0.0 for step in own]
    sites = by_call_site(each for each in run.of(Loss) if each.consumed and each.value is not None)
    if len(sites) == 1:
        first, values = sites[0][0], [each.value or 0.0 for each in sites[0]]
        samples = [each for each in run.of(TargetSample) if each.stack is first.stack]
        if (guess := _constant_guess(first.function, samples)) is not None:
            total = ends_of(totals) if any(map(_has_other_terms, own)) else None
            return LossPath(first.function, *ends_of(values), guess, total)
    if not totals:
        return None
    trains = example_in(run.trace, params) if len(own) < len(steps) else None
    return LossPath(None, *ends_of(totals), None, trains=trains)


def _has_other_terms(step: Step) -> bool:
    """Whether the step's loss is neither the mean nor the sum of its loss function's values."""
    values = [each.value or 0.0 for each in step.events if isinstance(each, Loss) and each.consumed]
    return bool(values) and not any(
        math.isclose(step.loss or 0.0, sum(values) / divisor, rel_tol=1e-2)
        for divisor in (1, len(values))
    )


def ends_of(values: Sequence[float]) -> tuple[float | None, float | None]:
    tail = values[-(len(values) // 10 or 1) :]
    last = fmean(tail) if all(map(math.isfinite, tail)) else None
    return values[0] if math.isfinite(values[0]) else None, last


def targets_in(sample: TargetSample) -> NDArray[np.float64]:
    """One row for each target that counts."""
    rows = np.frombuffer(sample.values, np.float32).reshape(-1, sample.columns).astype(np.float64)
    is_labels = sample.classes and sample.columns == 1
    return rows[rows[:, 0] != sample.settings.get("ignore_index", -100)] if is_labels else rows


@np.errstate(all="ignore")
def _constant_guess(function: str, samples: list[TargetSample]) -> float | None:
    if len({(each.columns, each.classes, each.is_plain) for each in samples}) != 1:
        return None
    first, targets = samples[0], np.concatenate([targets_in(each) for each in samples])
    if not (first.is_plain and len(targets) and np.ptp(targets, axis=0).any()):
        return None
    mean = targets.mean(0)
    if first.classes:
        if first.columns == 1:
            mean = np.bincount(targets[:, 0].astype(int), minlength=first.classes) / len(targets)
        smoothing = first.settings.get("label_smoothing", 0.0)
        loss = _entropies((1 - smoothing) * mean + smoothing / first.classes).sum()
    elif function.startswith("binary_cross_entropy"):
        loss = (_entropies(mean) + _entropies(1 - mean)).mean()
    elif function == "mse_loss":
        loss = targets.var(0).mean()
    elif function in ("l1_loss", "smooth_l1_loss", "huber_loss"):
        bend = first.settings.get("beta", first.settings.get("delta", 0.0))
        gaps = np.abs(targets - np.stack([mean, np.median(targets, 0)])[:, None])
        losses = np.where(gaps < bend, gaps**2 / (2 * bend), gaps - bend / 2)
        loss = losses.mean(1).min(0).mean() * (bend if function == "huber_loss" else 1)
    else:
        return None
    return float(loss) if np.isfinite(loss) else None


def _entropies(shares: NDArray[np.float64]) -> NDArray[np.float64]:
    return np.where(shares == 0, 0.0, -shares * np.log(shares))


def terms_of(run: Run) -> dict[_Key, Term]:
    """The terms with no graph that the script adds to its loss."""
    terms: dict[_Key, Term] = defaultdict(list)
    calls: Counter[tuple[Stack, int]] = Counter()
    for event in run.of(Sum):
        calls[event.stack, event.step] += 1
        if event.in_loss and event.constant is not None:
            terms[event.stack, calls[event.stack, event.step]].append(event)
    return terms


def detached_source(run: Run, term: Term) -> Read | None:
    """Find a scalar that the script detached, and of which this term is a fixed multiple."""
    series: dict[int, dict[int, Read]] = defaultdict(dict)
    for read in run.of(Read):
        if read.value:
            series[id(read.stack)].setdefault(read.step, read)
    constants = [each.constant or 0.0 for each in term]
    if len(term) < _LEAST_STEPS or math.isclose(min(constants), max(constants), rel_tol=1e-4):
        return None
    for reads in series.values():
        if all(e.step in reads and run.position(reads[e.step]) < run.position(e) for e in term):
            factors = [(e.constant or 0.0) / (reads[e.step].value or 1.0) for e in term]
            if math.isclose(min(factors), max(factors), rel_tol=_ROUNDING):
                return reads[term[0].step]
    return None


def open_terms(run: Run) -> dict[_Key, Term]:
    """The terms that change from step to step, and that this run cannot trace to a graph."""
    return {
        key: term
        for key, term in terms_of(run).items()
        if len({each.constant for each in term}) > 1 and detached_source(run, term) is None
    }


def broken_steps(run: Run) -> list[Step]:
    """The steps from which on the loss is never finite, if there are two or more."""
    last = itertools.takewhile(lambda step: not math.isfinite(step.loss or 0), reversed(run.steps))
    steps = list(last)[::-1]
    return steps if len(steps) > 1 else []


def update_that_broke_weights(run: Run) -> Update | None:
    """Find the update after which an optimizer's weights were never finite, nor loaded again."""
    for uses in run.ledger.uses_by_optimizer():
        updates = [use.update for use in uses if not use.update.skipped]
        broken = list(itertools.takewhile(_leaves_weights_broken, reversed(updates)))
        # Weights may hold -inf from the start, as the forbidden transitions of a CRF do.
        if not broken or (len(broken) == len(updates) and math.isfinite(updates[0].grad_norm)):
            continue
        last = broken[0]
        if not any(c.params & last.params and c.step >= last.step for c in run.of(Checkpoint)):
            return broken[-1]
    return None


def _leaves_weights_broken(update: Update) -> bool:
    """Check the gradient too: an update's size is sampled, and may miss the NaN weights."""
    return not math.isfinite(update.size) or (math.isnan(update.grad_norm) and update.size > 0)


def first_broken_update(run: Run) -> int | None:
    update = update_that_broke_weights(run)
    numbers = [step.number for step in broken_steps(run)[:1]] + ([update.step] if update else [])
    return min(numbers, default=None)
