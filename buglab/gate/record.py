"""`record`: storing a run that repeats as a baseline."""

import re
from dataclasses import replace
from pathlib import Path

from buglab import output_files
from buglab.analysis.compare import compare
from buglab.analysis.run import Run
from buglab.errors import UsageError
from buglab.execution.runner import Runner
from buglab.execution.target import Target
from buglab.experiment import endings, scrub
from buglab.experiment.noise import printed_noise
from buglab.experiment.options import RunOptions
from buglab.gate.diff_inputs import Live
from buglab.gate.results import RecordResult
from buglab.gate.targets import BASELINE_SUFFIX
from buglab.trace import storage
from buglab.trace.events import Printed
from buglab.trace.model import Trace


def record_target(
    target: Target, out: Path, limits: RunOptions, *, runner: Runner | None = None
) -> RecordResult:
    output_files.require_writable(out)
    if out.exists() and not _may_replace(out):
        raise UsageError(f"{out} exists and is not a baseline; remove it, or choose another name")
    side = Live(target.label, limits.job(target))
    with endings.runner_for(runner, jobs=2) as runner:
        first, second = side.start(runner), side.start(runner, fast_clock=True)
        trace = side.finish(first)
        endings.require_completed(trace, side.label)
        if not trace.steps:
            raise endings.no_training(trace, side.label)
        run = Run(trace)
        noisy = printed_noise(side, run, second, runner)

    baseline = scrub.for_storage(trace, target)
    changed = not _already_holds(out, baseline, noisy)
    if changed:
        text = storage.dumps(baseline)
        if len(text) > storage.MAX_BYTES:
            raise UsageError(f"{trace.steps:,} updates are too many for a baseline; lower --steps")
        with output_files.replacing(out) as unfinished:
            unfinished.write_text(text, encoding="utf-8")
    return RecordResult(
        target=target.label,
        out=str(out),
        changed=changed,
        steps=trace.steps,
        evaluations=len(run.evaluations),
        notes=tuple(endings.notes_on(trace)),
    )


def _may_replace(out: Path) -> bool:
    # The suffix lets a baseline that a merge has mangled be recorded again.
    return storage.is_trace(out) or out.suffix == BASELINE_SUFFIX or not out.stat().st_size


def _already_holds(out: Path, baseline: Trace, noisy: set[str]) -> bool:
    """Printed timings alone must not make a change for version control."""
    try:
        stored = storage.load(out)
    except UsageError:
        return False
    if _without_printed_numbers(stored) != _without_printed_numbers(baseline):
        return False
    return compare(Run(stored), Run(baseline), exact=True, noisy=noisy).same


def _without_printed_numbers(trace: Trace) -> str:
    def masked(text: str) -> str:
        return re.sub(r"\s*[\d.]+(e[-+]?\d+)?", "#", text)

    events = [
        replace(event, text=masked(event.text)) if isinstance(event, Printed) else event
        for event in trace.events
    ]
    files = {name: masked(text) for name, text in trace.files.items()}
    return storage.dumps(replace(trace, events=events, files=files))
