"""`record`: storing a run that repeats as a baseline."""

from dataclasses import replace
from pathlib import Path

from buglab import output_files
from buglab.analysis.endings import notes_on
from buglab.analysis.run import Run
from buglab.commands.diff.changes import line_digests
from buglab.commands.results import RecordResult
from buglab.comparison import compare, why_unfit
from buglab.comparison.drift import measure_drift
from buglab.comparison.precision import training_ulp
from buglab.comparison.settings import repeated_settings
from buglab.comparison.variation import has_outputs, steady_outputs
from buglab.errors import CannotJudge, UsageError
from buglab.execution.hardware import usable_cores
from buglab.execution.runner import Runner
from buglab.execution.target import Target
from buglab.experiment import rounding, scrub
from buglab.experiment.options import RunOptions
from buglab.experiment.runs import LiveRun, open_runner
from buglab.trace import storage
from buglab.trace.events import Checkpoint, Event, LoggedScalar, Printed
from buglab.trace.model import Trace, Variation
from buglab.trace.ranks import FileAccess


def record_target(
    target: Target, out: Path, options: RunOptions, *, runner: Runner | None = None
) -> RecordResult:
    output_files.require_replaceable({out: output_files.Output.BASELINE})
    job, stored = options.paired_job(target), _load(out)
    if stored is not None:  # or a machine with other cores would rewrite it for no reason
        job = options.job(target, threads=stored.setup.threads)
    with open_runner(min(2, usable_cores()), shared=runner) as runner:
        reference = LiveRun(rounding.watched(job, gradients=True), runner)
        reference.start_rerun()
        run = reference.require_training()
        if reason := why_unfit(run):
            raise CannotJudge(f"{target.label} cannot be a baseline: {reason}")
        nudged = rounding.start_nudged(reference, training_ulp(run))
        trace, noisy = run.trace, reference.require_repeating().printed
        steady = steady_outputs(run, reference.scrambled, noisy) if has_outputs(run) else ()
        trace.variation = Variation(tuple(sorted(noisy)), tuple(sorted(set(steady) - noisy)))
        trace.drift = measure_drift(run, nudged.run, noisy.union(steady))

    baseline = scrub.for_storage(trace, target)
    baseline.settings = repeated_settings(run)
    baseline.line_digests = line_digests(reference.job, trace)
    changed = stored is None or not _already_holds(stored, baseline, noisy)
    if changed:
        text = storage.dumps(baseline)
        if len(text) > storage.MAX_BYTES:
            raise UsageError(f"{trace.steps:,} updates are too many for a baseline; lower --steps")
        output_files.write_files({out: text})
    return RecordResult(
        target=target.label,
        out=str(out),
        changed=changed,
        steps=trace.steps,
        evaluations=len(run.evaluations),
        notes=tuple(notes_on(trace)),
    )


def _load(out: Path) -> Trace | None:
    try:
        return storage.load(out)
    except UsageError:
        return None


def _already_holds(stored: Trace, baseline: Trace, noisy: frozenset[str]) -> bool:
    """Timings and dates alone must not make a change for version control."""
    if stored.variation is None or _without_outputs(stored) != _without_outputs(baseline):
        return False
    old, new, noisy = Run(stored), Run(baseline), noisy.union(stored.variation.noisy)
    return all(
        each.same and not each.unverified
        for each in (compare(a, b, exact=True, noisy=noisy) for a, b in ((old, new), (new, old)))
    )


def _without_outputs(trace: Trace) -> str:
    def steady(event: Event) -> Event:
        if isinstance(event, FileAccess):  # the digest of a path moves with the project
            return replace(event, path=0, name="")
        return replace(event, name="", scalars={}) if isinstance(event, Checkpoint) else event

    events = [steady(e) for e in trace.events if not isinstance(e, Printed | LoggedScalar)]
    bare = replace(trace, events=events, partial_lines=[], variation=None, peers=[])
    own = storage.dumps(replace(bare, files={}, contents={}, writes={}, deleted=[], settings=[]))
    return "".join([own, *map(_without_outputs, trace.peers)])
