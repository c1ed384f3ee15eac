"""Running the two sides of a diff, and deciding what their traces prove."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from buglab.analysis import endings
from buglab.analysis.endings import stood_in, why_shortened_apart
from buglab.analysis.run import Run
from buglab.analysis.wording import count
from buglab.commands.diff.sides import Live, Side
from buglab.comparison import Cause, Comparison, Difference, Ignored, compare, why_unfit
from buglab.comparison.difference import are_laid_out_alike
from buglab.comparison.older_baselines import cut_down, fractions_in, is_older
from buglab.comparison.precision import uses_tf32
from buglab.comparison.variation import noisy_outputs, steady_outputs
from buglab.errors import CannotJudge
from buglab.execution.job import Job
from buglab.execution.runner import Runner
from buglab.experiment import rounding
from buglab.experiment.noise import Noise
from buglab.experiment.runs import LiveRun, no_training, require_completed
from buglab.trace.model import Trace
from buglab.trace.sites import innermost

# The facts of an environment that decide how sums are rounded.
_ARITHMETIC = ("torch", "cpu", "cpu_capability", "threads", "gpu", "cuda", "accelerator_name")
_OUTPUTS = {Cause.PRINTED, Cause.CHECKPOINT}
_CRASHES = ("raised", "exited", "died", "deadlock")
# A limit counts against NEW only if OLD stayed this far below it. Otherwise it may be bad luck.
_MARGIN = 2


@dataclass
class Judged:
    old: Run
    new: Run
    comparison: Comparison
    notes: list[str] = field(default_factory=list)
    live: tuple[LiveRun | None, LiveRun | None] = (None, None)  # OLD and NEW, unless a baseline


def compare_sides(
    old: Side, new: Side, runner: Runner, *, exact: bool, ignore: frozenset[Ignored] = frozenset()
) -> Judged:
    """Raises CannotJudge unless the sides are shown to be the same, or to differ."""
    first, second = _started(old, new, runner), _started(new, old, runner)
    before = rounding.run_of(first)
    require_completed(before, old.label)
    after = rounding.run_of(second)
    if isinstance(new, Live) and before.trace.steps and _has_crashed(new, after, before):
        return _crash(before, after, new.label)
    require_completed(after, new.label)
    if not before.trace.steps and not after.trace.steps:
        raise no_training(after, f"{new.label}, like {old.label},")

    _require_one_kind_of_gpu(before, after)
    if before.trace.device_digests != after.trace.device_digests:
        second = _run_again_like(before, second)
        after = second.run

    notes = []
    if changes := _environment_changes(before.trace, after.trace):
        allowed = "rounding is allowed" + (", despite --exact" if exact else "")
        notes.append(f"the two runs were made under {'; '.join(changes)}: {allowed}")
        exact = False
    elif exact and not are_laid_out_alike(before, after):
        notes.append("the ranks or their shards differ: rounding is allowed, despite --exact")
        exact = False
    if ignore:
        notes.append(f"not counted, as asked: {', '.join(sorted(ignore))}")
    comparison = _compare_through_noise(first, second, exact, ignore, notes)
    if comparison.rounding_from is not None and (uses_tf32(before) or uses_tf32(after)):
        notes.append("the GPU was allowed TF32, so rounding is judged as for float16")
    differs_at = comparison.first.step if comparison.first else None
    if reason := why_shortened_apart(before, after, differs_at):
        raise CannotJudge(f"cannot tell whether {new.label} trains the same: {reason}")
    if comparison.same:
        for side, run in ((old, before), (new, after)):
            if reason := why_unfit(run):
                raise CannotJudge(f"cannot tell whether {side.label} trains the same: {reason}")
        if (step := comparison.undecided_after) is not None:
            raise rounding.undecided(step)
        if comparison.unverified:
            raise CannotJudge(
                f"{new.label} trains the same as {old.label}, but a result could not be compared: "
                + "; ".join(list(dict.fromkeys(comparison.unverified))[:3])
            )
    comparison.uncompared += dict.fromkeys(comparison.unverified)
    old_live, new_live = (each if isinstance(each, LiveRun) else None for each in (first, second))
    return Judged(before, after, comparison, notes, (old_live, new_live))


def _require_one_kind_of_gpu(old: Run, new: Run) -> None:
    traces = old.trace, new.trace
    if any(map(stood_in, traces)) and any("cuda" in trace.environment for trace in traces):
        raise CannotJudge(
            "one run had a GPU, and in the other the CPU stood in for one, so they cannot be "
            "compared; with --as-gpu, for `record` too, every machine uses the CPU"
        )


def _started(side: Side, other: Side, runner: Runner) -> rounding.Side:
    """Start a script, with the kind of digest that the other side has if that is a baseline."""
    if not isinstance(side, Live):
        return side.run
    kind = None if isinstance(other, Live) else other.run.trace.device_digests
    return LiveRun(_with_digests(rounding.watched(side.job), kind), runner, side.label)


def _with_digests(job: Job, on_device: bool | None) -> Job:
    return replace(job, watch=replace(job.watch, device_digests=on_device))


def _run_again_like(old: Run, new: rounding.Side) -> LiveRun:
    """Use OLD's kind of digest: two kinds would hide a change, or pass for one."""
    if not isinstance(new, LiveRun):
        raise CannotJudge(
            "one baseline was recorded on an accelerator and the other was not, or by an earlier "
            "release, so their digests cannot be compared; compare each with the script"
        )
    job = _with_digests(new.job, old.trace.device_digests)
    again = LiveRun(job, new.runner, new.label)
    require_completed(again.run, again.label)
    return again


def _compare_through_noise(
    old: rounding.Side,
    new: rounding.Side,
    exact: bool,
    ignore: frozenset[Ignored],
    notes: list[str],
) -> Comparison:
    """Keep the differences that come before the script's own noise, which costs a run to find."""
    live = next((side for side in (old, new) if isinstance(side, LiveRun)), None)

    @functools.cache
    def noise() -> Noise:
        return Noise() if live is None else live.measure_noise(exact=exact)

    proof = None if exact else rounding.prove(old, new, ignore, lambda: noise().printed)
    notes += proof.notes if proof else []
    runs = rounding.as_compared(rounding.run_of(old), rounding.run_of(new), ignore)
    compared = functools.partial(compare, *runs, exact=exact, proof=proof, ignore=ignore)
    stored = rounding.run_of(old).trace.variation
    comparison = compared(noisy=stored.noisy, steady=stored.steady) if stored else compared()
    causes = {difference.cause for difference in comparison.differences}
    if live is None or (causes <= _OUTPUTS if stored else not causes and not comparison.unverified):
        return comparison
    if stored is None:
        older = min(runs, key=lambda run: run.trace.format)
        comparison = _with_outputs_classified(compared, live, older, noise())
    start = noise().first
    if start is not None:
        # Within one step, noise and a change can each be taken for the other's cause.
        in_training = start.order < (start.step, list(Cause).index(Cause.STATE))
        comparison.differences = [
            each
            for each in comparison.differences
            if noise().comes_after(each) and not (in_training and each.step == start.step)
        ]
        if comparison.same:
            last = start.step - in_training
            lead = f"the same up to step {last:,}, and then " if last > 0 else ""
            raise CannotJudge(f"{lead}{live.label} does not repeat: {noise().explanation}")
        comparison.uncompared.append(
            f"from step {start.step:,} on, where {live.label} does not repeat"
        )
    return comparison


def _with_outputs_classified(
    compared: Callable[..., Comparison], live: LiveRun, older: Run, noise: Noise
) -> Comparison:
    """Leave out what a rerun changes. If outputs still differ, also what scrambling does not.

    `older` is the side of the earlier format, which may be a baseline that holds less.
    """
    run, noisy = cut_down(live.run, older), noise.printed
    if is_older(older) and noisy:
        noisy = noisy_outputs(run, cut_down(live.rerun.run, older))
    comparison = compared(noisy=noisy)
    if not comparison.unverified and not _OUTPUTS & {d.cause for d in comparison.differences}:
        return comparison
    steady = steady_outputs(run, cut_down(live.scrambled, older), noisy)
    if is_older(older):  # NEW was scrambled in its place, and a broken result may be a constant
        steady -= fractions_in(run)
    return compared(noisy=noisy, steady=steady)


def _has_crashed(side: Live, new: Run, old: Run) -> bool:
    status = new.trace.outcome.status
    # A baseline holds neither figure.
    if status == "timeout":
        return 0 < old.trace.seconds * _MARGIN < side.job.timeout
    if status == "memory":
        return 0 < old.trace.peak_rss * _MARGIN < new.trace.peak_rss
    return status in _CRASHES


def _crash(old: Run, new: Run, label: str) -> Judged:
    trace, outcome = new.trace, new.trace.outcome
    ending = endings.ending(outcome)
    if outcome.status == "raised" and outcome.message:
        ending += f": {outcome.message.splitlines()[0]}"
    # A script that fails after its last update fails in that step, not in one that never was.
    steps = trace.ranks[outcome.rank or 0].steps
    step = steps if steps == old.trace.steps else steps + 1
    ran = f"ran {count(old.trace.steps, 'update')} without failing"
    crash = Difference(
        step, Cause.CRASH, "how the run ends", ran, ending, None, innermost(outcome.stack)
    )
    if trace.peers and outcome.rank is not None:
        crash = replace(crash, ranks=(outcome.rank,))
    comparison = Comparison([crash], steps=trace.steps, evaluations=len(new.evaluations))
    comparison.weights_identical = False  # nothing has shown that they are
    comparison.uncompared.append("anything but how the runs end")
    return Judged(
        old, new, comparison, [f"{label} {endings.ending(outcome)}{endings.last_words(trace)}"]
    )


def _environment_changes(old: Trace, new: Trace) -> list[str]:
    # A count that a script sets for itself is part of the script.
    before, after = (
        trace.environment | {"threads": str(trace.setup.threads)} for trace in (old, new)
    )
    return [
        f"{fact.replace('_', ' ')} {before.get(fact, 'none')} and {after.get(fact, 'none')}"
        for fact in _ARITHMETIC
        if before.get(fact) != after.get(fact)
    ]
