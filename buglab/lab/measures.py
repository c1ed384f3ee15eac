"""Measure a run, and judge how its final loss looks beside the reference's over seeds."""

import itertools
import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from buglab.analysis.leaks import evaluation_graphs, most_kept_steps
from buglab.analysis.ranks import replica_distance
from buglab.analysis.run import Run
from buglab.experiment.verdicts import host_syncs, main_process_batches
from buglab.lab import memory_growth
from buglab.lab.curves import curves_by_rank, curves_of, rounded, thin
from buglab.lab.results import Boundary, Effect, Fit, Measures, Observation
from buglab.trace.events import Checkpoint, Clip, Picture, Update

VALIDATION, TRAINING = "validation loss", "training loss"
_OUTPUT_LINES = 8
_MOST_PICTURES = 12
OUT_OF_RANGE = ("better", "worse")
_LEAST_PROGRESS = 0.1  # as a share of the reference's
_LEAST_MARGIN = 0.01  # as a share of the mean, for seeds that vary little or not at all


def metric_of(reference: Run) -> str:
    has_validation = any(e.step and e.loss is not None for e in reference.evaluations)
    return VALIDATION if has_validation else TRAINING


def final_loss(run: Run, metric: str) -> float | None:
    """The last validation loss, or the mean training loss over the last tenth of the updates."""
    if metric == VALIDATION:
        return next((e.loss for e in reversed(run.evaluations) if e.loss is not None), None)
    losses = [step.loss for step in run.steps if step.loss is not None]
    last = losses[-max(len(losses) // 10, 1) :]
    return sum(last) / len(last) if last else None


def loss_is_finite(run: Run, metric: str) -> bool:
    """The last training loss counts too, since a run may end by loading an earlier checkpoint."""
    losses = [final_loss(run, metric), *(step.loss for step in run.steps[-1:])]
    return all(loss is None or math.isfinite(loss) for loss in losses)


def first_loss(run: Run) -> float | None:
    return next((step.loss for step in run.steps if step.loss is not None), None)


def observe(run: Run, metric: str, *, keep: int | None = None, brief: bool = False) -> Observation:
    curves = curves_of(run, keep)
    if brief:
        curves = {name: curves[name] for name in ("loss", "validation_loss") if name in curves}
    output = "" if brief else "\n".join(run.trace.output.splitlines()[-_OUTPUT_LINES:])
    boundary = None if brief else _boundary(run)
    ranks = [] if brief else curves_by_rank(run, keep)
    return Observation(run.trace.setup.seed, measure(run, metric), curves, output, boundary, ranks)


def measure(run: Run, metric: str) -> Measures:
    steps, final = run.steps, final_loss(run, metric)
    rates = [step.lrs[0] for step in steps if step.lrs]
    falling = [after < before for before, after in itertools.pairwise(rates) if after != before]
    guarding = [c for c in run.ledger.clippings if c.guards and not c.guards.skipped]
    norms = [step.grad_norm for step in steps if math.isfinite(step.grad_norm)]
    graphs, leak = evaluation_graphs(run), leak_fit(run)
    saved = [c.contents for c in run.of(Checkpoint) if c.action == "save" and c.contents]
    return Measures(
        steps=len(steps),
        evaluations=len(run.evaluations),
        first_loss=rounded(first_loss(run)),
        final_loss=rounded(final, 8),
        loss_is_finite=loss_is_finite(run, metric),
        largest_grad_norm=rounded(max(norms, default=None)),
        steps_without_gradient=sum(not step.grad_norm for step in steps),
        clip_limit=next((rounded(clip.limit) for clip in run.of(Clip)), None),
        steps_clip_bound=len({c.clip.step for c in guarding if c.clip.after < c.clip.before}),
        clips_bound=sum(clip.after < clip.before for clip in run.of(Clip)),
        first_grad_norm=rounded(steps[0].grad_norm) if steps else None,
        first_update_size=rounded(steps[0].size) if steps else None,
        weight_decay=max(
            (decay for u in run.of(Update) if u.settings for decay in u.settings.weight_decays),
            default=0.0,
        ),
        optimized_values=sum(cohort.values for cohort in run.trace.cohorts_in(run.ledger.updated)),
        saved_values=saved[-1][1] if saved else None,
        evaluation_norm_updates=sum(f.norm_on > 0 for e in run.evaluations for f in e.forwards),
        first_lr=rounded(rates[0], 8) if rates else None,
        lr_sum=rounded(math.fsum(rates), 8) or 0.0,
        lr_turns=sum(fell and not falls for fell, falls in itertools.pairwise(falling)),
        skipped_steps=sum(step.skipped for step in steps),
        final_loss_scale=rounded(steps[-1].updates[0].scale, 9) if steps else None,
        most_kept_steps=most_kept_steps(run),
        evaluation_graphs=len(graphs),
        most_evaluation_graphs=_most_evaluation_graphs(run),
        bytes_per_step=leak.slope
        if leak and leak.per == memory_growth.PER_STEP
        else memory_growth.usual_change(run),
        peak_training_bytes=memory_growth.training_peak(run),
        peak_evaluation_bytes=memory_growth.evaluation_peak(run),
        leak=leak,
        host_syncs=host_syncs(run),
        main_process_batches=main_process_batches(run),
        weights_digest=_weights_digest(run),
        seconds=round(run.trace.seconds, 3),
        peak_rss=run.trace.peak_rss,
        replica_distance=next((rounded(apart) for _, apart in replica_distance(run)[-1:]), None),
    )


def _weights_digest(run: Run) -> str:
    """A hash of the final weights of all ranks."""
    last = [rank.steps[-1].digest if rank.steps else None for rank in run.ranks]
    return "" if None in last else f"{sum(filter(None, last)) % 2**64:016x}"


def leak_fit(run: Run) -> Fit | None:
    if (leak := memory_growth.leak_of(run)) is None:
        return None
    counts, growth = zip(*leak.points, strict=True)
    intercept = statistics.median(level - leak.slope * count for count, level in leak.points)
    r_squared = statistics.correlation(counts, growth) ** 2 if any(growth) else 0.0
    fit = Fit(leak.per, leak.slope, intercept, r_squared, thin(leak.points), len(counts))
    if leak.per == memory_growth.PER_STEP and (releases := memory_growth.releases(run)):
        fit.drops = len(releases)
        fit.drops_between_epochs = memory_growth.epoch_starts(run).issuperset(releases)
    return fit


def _most_evaluation_graphs(run: Run) -> int:
    """The most graphs that one evaluation kept alive at once, beyond those left by training."""
    counts = (
        [forward.live_graphs for forward in evaluation.forwards if forward.graph]
        for evaluation in run.evaluations
    )
    return max((max(alive) - min(alive) + 1 for alive in counts if alive), default=0)


def _boundary(run: Run) -> Boundary | None:
    pictures = run.of(Picture)
    if not pictures or not pictures[0].points:
        return None
    # More of the early ones, where the boundary moves most.
    last = len(pictures) - 1
    spread = {round(last * (i / (_MOST_PICTURES - 1)) ** 1.5) for i in range(_MOST_PICTURES)}
    chosen = [pictures[index] for index in sorted(spread)]
    return Boundary(
        extent=[round(edge, 4) for edge in pictures[0].extent],
        side=math.isqrt(len(pictures[0].grid)),
        steps=[picture.step for picture in chosen],
        grids=[picture.grid for picture in chosen],
        points=[[round(value, 3) for value in point] for point in pictures[0].points],
    )


@dataclass(frozen=True)
class Spread:
    """The normal range: where the reference's final loss falls over several seeds."""

    start: float | None  # the loss before any training
    mean: float
    low: float
    high: float

    @classmethod
    def of(cls, finals: Sequence[float | None], start: float | None) -> "Spread | None":
        values = [value for value in finals if value is not None and math.isfinite(value)]
        if not values:
            return None
        mean = statistics.fmean(values)
        margin = max(2 * statistics.stdev(values) if values[1:] else 0, _LEAST_MARGIN * abs(mean))
        return cls(start, mean, min(*values, mean - margin), max(*values, mean + margin))

    def looks(self, finals: Sequence[float | None]) -> str | None:
        """Say whether the median of these final losses is better, normal, worse or broken."""
        values = sorted(v if math.isfinite(v) else math.inf for v in finals if v is not None)
        if not values:
            return None
        final = values[len(values) // 2]
        if final < self.low:
            return "better"
        if final <= self.high:
            return "normal"
        progress = 0.0 if self.start is None else self.start - self.mean
        learned_nothing = progress > 0 and final - self.mean > (1 - _LEAST_PROGRESS) * progress
        return "broken" if math.isinf(final) or learned_nothing else "worse"


def looks_of(runs: Sequence[Run], spread: Spread, metric: str) -> str | None:
    """Judge by the normal range alone, which cannot tell a real effect from chance."""
    return spread.looks([_final_loss_if_trained(run, metric) for run in runs])


def _final_loss_if_trained(run: Run, metric: str) -> float | None:
    """Infinite if the weights never moved, even where the untrained loss is in the normal range."""
    trained = run.trace.outcome.completed and run.trace.moved and loss_is_finite(run, metric)
    return final_loss(run, metric) if trained else math.inf


def paired_looks(
    pairs: Sequence[tuple[Run, Run]], spread: Spread, metric: str
) -> tuple[str | None, Effect | None]:
    """Judge a mutant by its runs, each beside the reference on the same seed."""
    before = [final_loss(base, metric) for base, _ in pairs]
    after = [final_loss(r, metric) if r.trace.outcome.completed else math.inf for _, r in pairs]
    effect = paired_effect(before, after)
    return looks_over_seeds(
        [_final_loss_if_trained(run, metric) for _, run in pairs], spread, effect
    ), effect


def looks_over_seeds(
    finals: Sequence[float | None], spread: Spread, effect: Effect | None
) -> str | None:
    """Judge the median run, or say "unclear" if the other seeds do not support that.

    "Better" and "worse" need a confidence interval on that side of zero. "Normal" needs every seed
    in the normal range, or else an interval that keeps the mean there.
    """
    looks, each = spread.looks(finals), {spread.looks([final]) for final in finals}
    if looks in (None, "broken") or len(finals) == 1 or each == {"normal"}:
        return looks
    if effect is not None:
        is_shown = {
            "better": effect.high < 0,
            "worse": effect.low > 0,
            "normal": spread.low - spread.mean <= effect.low
            and effect.high <= spread.high - spread.mean,
        }
        if is_shown[str(looks)]:
            return looks
    # A seed that breaks widens the interval until it holds zero.
    return "broken" if looks == "worse" and "broken" in each else "unclear"


def paired_effect(
    reference: Sequence[float | None], mutant: Sequence[float | None]
) -> Effect | None:
    pairs = list(zip(reference, mutant, strict=False))
    changes = [b - a for a, b in pairs if a is not None and b is not None]
    # Leaving out the seeds that broke would flatter the mutant.
    if len(changes) < max(len(pairs), 2) or not all(map(math.isfinite, changes)):
        return None
    from scipy.special import stdtrit

    mean, seeds = statistics.fmean(changes), len(changes)
    margin = float(stdtrit(seeds - 1, 0.975)) * statistics.stdev(changes) / math.sqrt(seeds)
    return Effect(seeds, mean, mean - margin, mean + margin)
