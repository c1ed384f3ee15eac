"""What `diff` can tell from rounding, and what the proof costs."""

import tempfile
import time
from concurrent.futures import Future
from pathlib import Path

from benchmarks import rewrites
from benchmarks.tables import at_most, megabytes, table, yes_or_no
from benchmarks.turns import WORKLOAD
from buglab.analysis.run import Run
from buglab.commands.diff.judging import compare_sides
from buglab.commands.diff.sides import Live, Recorded, Side
from buglab.commands.record import record_target
from buglab.errors import CannotJudge
from buglab.execution.job import Job
from buglab.execution.runner import LocalRunner
from buglab.execution.target import script_target
from buglab.experiment.options import RunOptions
from buglab.trace import storage
from buglab.trace.model import Trace

REWRITES = Path(rewrites.__file__)
SIZES = (0.3, 0.1, 0.03, 0.01, 3e-3, 1e-3, 3e-4, 1e-4, 3e-5, 1e-5)


class _KeepingRunner(LocalRunner):
    def __init__(self) -> None:
        super().__init__(2)
        self.results: list[Future[Trace]] = []

    def submit(self, job: Job) -> Future[Trace]:
        self.results.append(super().submit(job))
        return self.results[-1]


def _live(script: Path, *args: object) -> Live:
    return Live(script.name, Job(script_target(script, tuple(map(str, args))), timeout=3600))


def _recorded(side: Live, runner: LocalRunner) -> tuple[Recorded, int]:
    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder) / "baseline.trace"
        record_target(side.job.target, out, RunOptions(), runner=runner)
        return Recorded(out.name, Run(storage.load(out))), out.stat().st_size


def _smallest_caught(old: Side, args: list[str], runner: LocalRunner) -> str:
    """Bisect the sizes, for a change that is made together with a rewrite."""

    def is_caught(size: float) -> bool:
        new = _live(REWRITES, *args, "--rewrite=layer", "--change=gradient", f"--size={size}")
        try:
            return not compare_sides(old, new, runner, exact=False).comparison.same
        except CannotJudge:
            return False

    caught, missed = -1, len(SIZES)
    while missed - caught > 1:
        middle = (caught + missed) // 2
        caught, missed = (middle, missed) if is_caught(SIZES[middle]) else (caught, middle)
    if caught >= 0 and is_caught(0):
        return "a false alarm: the rewrite alone fails"
    return f"{SIZES[caught]:g}" if caught >= 0 else "none"


def sensitivity(quick: bool) -> str:
    rows = []
    with LocalRunner(2) as runner:
        for model in rewrites.MODELS[:1] if quick else rewrites.MODELS:
            for precision, flags in (("float32", []), ("bfloat16", ["--bf16"])):
                old = _live(REWRITES, model, *flags)
                sides = old, _recorded(old, runner)[0]
                found = [_smallest_caught(side, [model, *flags], runner) for side in sides]
                rows.append([model, precision, *found])
    method = (
        "`benchmarks/rewrites.py`, 12 updates. One layer is rewritten by hand, and the gradient of "
        "the layers before it is scaled down by this share. Adam hides that from the weights."
    )
    columns = "model", "precision", "two scripts", "against a baseline"
    return table("The smallest change that is caught", method, columns, rows)


def cost(quick: bool) -> str:
    rows = []
    with _KeepingRunner() as runner:
        script = "transformer", 96, 6 if quick else 40, 1000
        old, new = _live(WORKLOAD, *script), _live(WORKLOAD, *script, "--loss-by-hand")
        runner.run(old.job)  # the server's imports are not the script's
        alone = runner.run(old.job).seconds
        runner.results.clear()
        start = time.monotonic()
        _require_rounding(old, new, runner)
        what = f"time of a pair that rounds differently ({len(runner.results)} runs)"
        rows.append([what, f"{alone:.1f} s", *at_most((time.monotonic() - start) / alone, 3)])

        script = "transformer", 96 if quick else 1176, 2, 1000
        runner.results.clear()
        _require_rounding(
            _live(WORKLOAD, *script), _live(WORKLOAD, *script, "--loss-by-hand"), runner
        )
        traces = [future.result() for future in runner.results]
        weights = 4 * sum(cohort.values for cohort in traces[0].cohorts)
        extra = max(trace.peak_rss for trace in traces[2:]) - traces[0].peak_rss
        what = f"a job's extra memory in lockstep, at {weights // 4:,} parameters"
        rows.append([what, f"weights of {megabytes(weights)}", *at_most(extra / weights, 1)])

        sizes = [_recorded(_live(REWRITES, "mlp", f"--updates={n}"), runner)[1] for n in (20, 120)]
        growth = (sizes[1] - sizes[0]) / 100
        figures = [f"{growth:,.0f} B", "at most 2,000 B", yes_or_no(growth <= 2000)]
        rows.append(["a baseline's growth", "each update", *figures])
    method = "wall-clock time with two workers, peak resident memory, and file sizes."
    return table("Proving rounding", method, ("what", "against", "figure", "target", "met"), rows)


def _require_rounding(old: Live, new: Live, runner: LocalRunner) -> None:
    comparison = compare_sides(old, new, runner, exact=False).comparison
    if not comparison.same or comparison.rounding_from is None:
        raise SystemExit(f"the pair was meant to differ by rounding alone: {comparison}")
