"""Decides whether two runs differ only by floating-point rounding, with one of two experiments.

In lockstep, both scripts run side by side, and one is given the other's weights at each update, so
rounding cannot build up. Where that is impossible, a run is repeated with its weights nudged by a
few ULPs, and how far it drifts shows how much rounding alone can explain.
"""

import itertools
import uuid
from collections.abc import Callable, Collection
from concurrent.futures import FIRST_EXCEPTION, wait
from dataclasses import replace
from functools import cached_property
from typing import Any

from buglab.analysis.endings import ending, last_words
from buglab.analysis.run import Run
from buglab.analysis.wording import count
from buglab.comparison import Cause, Ignored, precision
from buglab.comparison.difference import (
    Proof,
    are_laid_out_alike,
    has_whole_replicas,
    is_sharded,
    proof_of_ranks,
    rank_pairs,
)
from buglab.comparison.drift import (
    NUDGE_ULPS,
    first_blind_step,
    measure_drift,
    prove_by_drift,
)
from buglab.comparison.first_step import first_divergence, judge_ranks
from buglab.comparison.lockstep import CONTROL_ULPS, LockstepPair
from buglab.comparison.parallel import ParallelPair
from buglab.comparison.precision import gap, rounding_of
from buglab.errors import CannotJudge
from buglab.execution.job import Job
from buglab.execution.scheduler import GPU_ROOM
from buglab.experiment.runs import LiveRun, require_completed
from buglab.experiment.scrub import portable_run
from buglab.trace.events import Update
from buglab.trace.watch import Lockstep

_SLOWER = 4  # timeout factor: a job waits for its partner, and they may share a core
_CONFIRMING_STEPS = 4
_NEVER_ROUNDING = (Cause.MODE, Cause.LR)

Side = LiveRun | Run  # a script, which can run again, or a stored baseline


class _NoLockstep(Exception):
    """Two jobs could not run side by side to their end. The message says why."""


class _Raised(CannotJudge):
    """A further run ended in an exception."""


class _FurtherRun(LiveRun):
    """A side's job, run again with these `Watch` fields. Reading `run` raises if it failed."""

    def __init__(self, side: LiveRun, purpose: str, **watch: Any) -> None:
        job = side.job
        job = replace(job, watch=replace(job.watch, **watch), timeout=_SLOWER * job.timeout)
        super().__init__(job, side.runner, side.label)
        self._subject = f"a further run of {side.label}, {purpose},"

    @cached_property
    def run(self) -> Run:
        run = super().run
        if (outcome := run.trace.outcome).completed:
            return run
        failure = _Raised if outcome.status == "raised" else CannotJudge
        raise failure(f"{self._subject} {ending(outcome)}{last_words(run.trace)}")


def run_of(side: Side) -> Run:
    return side.run if isinstance(side, LiveRun) else side


def as_compared(old: Run, new: Run, ignore: Collection[Ignored]) -> tuple[Run, Run]:
    old, new = precision.under_tf32_alike(old, new)
    return precision.under_one_autocast(old, new) if Ignored.AUTOCAST in ignore else (old, new)


def prove(
    old: Side, new: Side, ignore: Collection[Ignored], noisy: Callable[[], Collection[str]]
) -> Proof | None:
    """Test whether rounding alone explains why two runs diverge. None if no test is needed.

    `noisy` returns the printed numbers that vary from run to run. Calling it may cost a run.
    """
    proof = _prove_as_written(old, new, ignore, noisy)
    if proof is None or proof.difference is not None or proof.holds_until is not None:
        return proof
    if not (isinstance(old, LiveRun) and isinstance(new, LiveRun)):
        return proof
    forwards = (each for side in (old, new) for rank in side.run.ranks for each in rank.training)
    if precision.weights_ulp(old.run) > precision.FLOAT32:
        return _judged_coarsely(proof, "the weights themselves have 16 bits")
    if precision.coarsest_ulp(forward.autocast for forward in forwards) == precision.FLOAT32:
        return proof
    # Under autocast a small change hides in the rounding. In float32 the change stays.
    wide = [_FurtherRun(side, "with autocast off", float32=True) for side in (old, new)]
    try:
        in_float32 = _prove_as_written(wide[0], wide[1], ignore, noisy)
    except _Raised as error:
        return _judged_coarsely(proof, str(error).partition("\n")[0])
    if in_float32 is None:  # they are identical
        return proof
    if in_float32.difference is None:
        return replace(proof, holds_until=in_float32.holds_until)
    note = "the change is smaller than autocast's rounding; it showed in runs with autocast off"
    return replace(
        in_float32, old=proof.old, new=proof.new, tolerances=proof.tolerances, notes=[note]
    )


def undecided(last_judged: int) -> CannotJudge:
    fewer = f"only {count(last_judged, 'step')} with --steps, or " if last_judged else ""
    return CannotJudge(
        f"cannot tell: the runs differ, and from step {last_judged + 1:,} on rounding alone moves "
        f"this script so far that a real change could hide in it. Compare {fewer}two scripts whose "
        "parameters correspond, as --against does"
    )


def _judged_coarsely(proof: Proof, reason: str) -> Proof:
    note = f"a change of a few percent could pass for rounding, since {reason}"
    return replace(proof, notes=[*proof.notes, note])


def _prove_as_written(
    old: Side, new: Side, ignore: Collection[Ignored], noisy: Callable[[], Collection[str]]
) -> Proof | None:
    before, after = as_compared(run_of(old), run_of(new), ignore)
    if len(before.ranks) != len(after.ranks):
        return _across_sizes(old, new, ignore)
    diverged_at = first_divergence(before, after)
    if diverged_at is None or _step_unevenly(before, after):
        return None
    seen = judge_ranks(before, after, diverged_at, exact=False)
    if seen is not None and seen.cause in _NEVER_ROUNDING:
        return None
    is_alike = are_laid_out_alike(before, after)
    can_follow = is_alike or not (is_sharded(before) and is_sharded(after))
    if isinstance(old, LiveRun) and isinstance(new, LiveRun) and can_follow:
        leader = new if is_sharded(before) and not is_alike else old
        # What looks like a change needs only a few steps to be confirmed and located.
        for max_steps in [diverged_at + _CONFIRMING_STEPS] * (seen is not None) + [None]:
            try:
                proof = _in_lockstep(old, new, leader, ignore, diverged_at, max_steps)
            except _NoLockstep as reason:
                if not is_alike and seen is not None:
                    return None
                if not is_alike:
                    raise CannotJudge(f"only lockstep can compare these, and {reason}") from None
                note = f"lockstep could not run, since {reason}; a nudged run judged rounding"
                proof = _by_drift(old, new, ignore, diverged_at, noisy)
                return replace(proof, notes=[f"{note}, and is less sensitive"])
            if proof.difference is not None:
                return proof
            if proof.holds_until is not None:
                break
        else:
            return proof
    if is_alike:
        return _by_drift(old, new, ignore, diverged_at, noisy)
    if seen is None:
        raise CannotJudge(
            "the two runs shard their weights differently, which only lockstep can compare. That "
            "takes two scripts that run side by side, one of them with whole weights, whose "
            "parameters correspond"
        )
    return None


def _step_unevenly(old: Run, new: Run) -> bool:
    """Whether only some ranks make more updates, or fewer. In lockstep all would hang."""
    return len({b.trace.steps - a.trace.steps for a, b in rank_pairs(old, new)}) > 1


def _across_sizes(old: Side, new: Side, ignore: Collection[Ignored]) -> Proof | None:
    """Compare jobs with different numbers of ranks. Their hashes never match, so use lockstep."""
    before, after = run_of(old), run_of(new)
    lead = f"cannot compare {count(len(before.ranks), 'rank')} with {len(after.ranks)}"
    if not (isinstance(old, LiveRun) and isinstance(new, LiveRun)):
        raise CannotJudge(f"{lead} against a baseline, which holds no weights; give two scripts")
    leader = min(old, new, key=lambda side: len(side.run.ranks))
    if not has_whole_replicas(leader.run):
        raise CannotJudge(
            f"{lead}: the ranks of {leader.label} hold different weights; compare each side with "
            "one process"
        )
    if _step_unevenly(before, after) or not (before.steps and after.steps):
        return None
    first = before.steps[0]
    looks_changed = gap(first.grad_norm, after.steps[0].grad_norm) > rounding_of(first.forwards)
    for max_steps in [1 + _CONFIRMING_STEPS] * looks_changed + [None]:
        try:
            proof = _in_lockstep(old, new, leader, ignore, 1, max_steps)
        except _NoLockstep as reason:
            raise CannotJudge(f"{lead}, since {reason}") from None
        if proof.difference is not None:
            break
        if proof.holds_until is not None:
            raise CannotJudge(
                f"{lead} from step {proof.holds_until + 1:,} on: not every rank trains the "
                "parameters that the other side does, as in a pipeline or under FSDP1"
            )
    return proof


def watched(job: Job, *, gradients: bool = False) -> Job:
    """The job, with the fingerprints that a comparison needs."""
    return replace(job, watch=replace(job.watch, state=True, gradients=gradients))


def start_nudged(side: LiveRun, ulp: float) -> LiveRun:
    """Start a run whose weights are nudged by a few of this `ulp`, to measure its drift."""
    return _FurtherRun(side, "on nudged weights", nudge=precision.nudge(ulp, NUDGE_ULPS))


def _by_drift(
    old: Side,
    new: Side,
    ignore: Collection[Ignored],
    diverged_at: int,
    noisy: Callable[[], Collection[str]],
) -> Proof:
    stored = [side.trace.drift for side in (old, new) if isinstance(side, Run) and side.trace.drift]
    ulp = precision.training_ulp(as_compared(run_of(old), run_of(new), ignore)[0])
    # A drift that was measured in float32 says nothing of a narrower type.
    drift = stored[0] if stored and ulp == precision.training_ulp(run_of(old)) else None
    if stored:
        old, new = (
            LiveRun(watched(s.job, gradients=True), s.runner, s.label)
            if isinstance(s, LiveRun)
            else s
            for s in (old, new)
        )
    live = [side for side in (old, new) if isinstance(side, LiveRun)]
    if drift is None:
        if not live:
            raise CannotJudge(
                f"the baselines diverge at step {diverged_at:,}, and neither records how much "
                "rounding alone changes the run; record one of them again"
            )
        nudged, timings = start_nudged(live[0], ulp), noisy()
        drift = measure_drift(live[0].run, nudged.run, timings)
    for side in live:
        require_completed(side.run, f"a further run of {side.label}")
    runs = as_compared(run_of(old), run_of(new), ignore)
    proof = prove_by_drift(*runs, drift, diverged_at)
    if proof.difference is None and not stored:
        live[0].require_repeating()  # otherwise noise inflates the drift and hides changes
    # Two scripts are compared again in float32, but a baseline cannot be run again.
    if len(live) < 2 and (step := first_blind_step(drift, ulp, diverged_at)) is not None:
        known = step if proof.holds_until is None else proof.holds_until
        proof.holds_until = min(step - 1, known)
    return proof


def _in_lockstep(
    old: LiveRun,
    new: LiveRun,
    leader: LiveRun,
    ignore: Collection[Ignored],
    diverged_at: int,
    max_steps: int | None,
) -> Proof:
    """Run both sides in lockstep. `leader` is one of them, and the other is given its weights."""
    ulp = precision.training_ulp(as_compared(old.run, new.run, ignore)[0])
    updates = (update for side in (old, new) for update in side.run.of_all_ranks(Update))
    role = Lockstep("", True, gradients=all(update.optimizer is not None for update in updates))

    def run_pair(follower: LiveRun, role: Lockstep, nudge: float) -> tuple[Run, Run]:
        """Return the two runs as OLD and NEW, or for a control the leader's first."""
        sizes = [len(side.run.ranks) for side in (leader, follower)]
        role = replace(role, seats=sizes[1], from_first=sizes[0] != sizes[1])
        shares = [side.run.trace.gpu_share for side in (leader, follower)]
        if all(shares) and sum(shares) > GPU_ROOM:
            raise _NoLockstep("two runs do not fit on one GPU")
        channel, pending = uuid.uuid4().hex, []
        for side, leads in ((leader, True), (follower, False)):
            job, lockstep = side.job, replace(role, channel=channel, leads=leads)
            watch = replace(
                job.watch, lockstep=lockstep, layers_at=diverged_at, nudge=nudge * (not leads)
            )
            steps = min(filter(None, (max_steps, job.max_steps)), default=None)
            job = replace(job, watch=watch, max_steps=steps, timeout=_SLOWER * job.timeout)
            pending.append(side.runner.submit(job))
        # A job that cannot be started would leave its partner waiting.
        for future in wait(pending, return_when=FIRST_EXCEPTION).done:
            future.result()
        for outcome in (future.result().outcome for future in pending):
            if outcome.starved:
                raise _NoLockstep(f"a further run {ending(outcome)}")
        leading = portable_run(pending[0].result(), leader.job.target)
        following = portable_run(pending[1].result(), follower.job.target)
        runs = (following, leading) if follower is old is not leader else (leading, following)
        return as_compared(*runs, ignore)

    runs = run_pair(new if leader is old else old, role, 0.0)
    is_resized = len(runs[0].ranks) != len(runs[1].ranks)
    pairs = [
        ParallelPair(a, b, ulp, runs) if is_resized else LockstepPair(a, b, ulp)
        for a, b in rank_pairs(*runs)
    ]
    controls: list[LockstepPair | None] = [None]
    if any(pair.suspects for pair in pairs):
        role = replace(role, share_gradients=all(pair.shared_gradients for pair in pairs))
        nudged = run_pair(leader, role, precision.nudge(ulp, CONTROL_ULPS))
        _require_ends(nudged)
        controls = [LockstepPair(a, b, ulp) for a, b in rank_pairs(*nudged)]
    by_rank = [pair.prove(control) for pair, control in zip(pairs, itertools.cycle(controls))]
    proof = proof_of_ranks(*runs, by_rank)
    if proof.difference is None:
        _require_ends(runs)
        if any(controls):
            leader.require_repeating()  # otherwise noise inflates the control and hides changes
    return proof


def _require_ends(runs: tuple[Run, Run]) -> None:
    for run in runs:
        if not run.trace.outcome.completed:
            raise _NoLockstep(f"a further run {ending(run.trace.outcome)}")
