"""Ruling out a script's own noise."""

from collections.abc import Iterator
from concurrent.futures import Future

from buglab.analysis.compare import compare, likely_noise_source, noisy_lines
from buglab.analysis.run import Run
from buglab.errors import CannotJudge
from buglab.execution.runner import Runner
from buglab.experiment import endings
from buglab.gate.diff_inputs import Live
from buglab.trace.model import Trace


def printed_noise(
    side: Live, run: Run, on_fast_clock: Future[Trace], runner: Runner, *, exact: bool = False
) -> set[str]:
    """The printed numbers that vary by themselves. Raises CannotJudge if anything else does."""
    problem = ""
    for trace in _reruns(side, on_fast_clock, runner):
        if not trace.outcome.completed:
            problem = f"a second run {endings.ending(trace)}{endings.last_words(trace)}"
            continue
        rerun = Run(trace)
        noisy = noisy_lines(run, rerun)
        comparison = compare(run, rerun, exact=exact, noisy=noisy)
        if (first := comparison.first) is None or comparison.only_printed:
            return noisy
        problem = (
            f"two runs with the same seed differ at step {first.step}, in {first.detail}"
            f"\n  likely source: {likely_noise_source(run, rerun)}"
        )
    raise CannotJudge(f"{side.label} does not repeat: {problem}")


def _reruns(side: Live, on_fast_clock: Future[Trace], runner: Runner) -> Iterator[Trace]:
    yield side.finish(on_fast_clock)
    # A script that acts on the time, as one with a time budget does, is upset by a fast clock.
    yield side.finish(side.start(runner))
