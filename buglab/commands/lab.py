"""`run`, `mutants`, `orderings` and `report`: runs the lab's jobs, and writes their files."""

import contextlib
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from buglab.errors import UsageError
from buglab.execution.hardware import usable_cores
from buglab.execution.runner import Runner
from buglab.experiment.runs import LiveRun, open_runner
from buglab.lab import expectations, plan
from buglab.lab.job_store import JobStore, manifest_in
from buglab.lab.laboratory import run_lab
from buglab.lab.plan import LOOPS, Request, Subject, subjects_of
from buglab.lab.results import Results, Row
from buglab.mutation.catalogue import CATALOGUE
from buglab.mutation.generate import generate
from buglab.mutation.mutant import Mutant
from buglab.orderings.results import Orderings
from buglab.orderings.study import judge_orders
from buglab.output_files import (
    Output,
    keep_if_edited,
    lab_outputs,
    locked_folder,
    replace_outputs,
    require_replaceable,
)
from buglab.suite.score import least_score
from buglab.suite.scoring import Scoring
from buglab.suite.suite import Suite

# Given what is counted, it yields a function to call with how many are done and how many are known.
ShowProgress = Callable[[str], contextlib.AbstractContextManager[Callable[[int, int], None]]]
_MUTANT_NAME = re.compile(r"(?P<entry>[a-z0-9-]+)(@[\w.]+(-\d+)?)?")


@dataclass(frozen=True)
class LabCommand:
    request: Request
    out: Path
    jobs: int | None = None
    ray: str | None = None
    resume: bool = False
    expect: Path | None = None
    write_verdicts: Path | None = None
    tests: str | None = None
    min_score: str | None = None

    def __post_init__(self) -> None:
        if self.tests is None:
            if self.min_score is not None:
                raise UsageError("--min-score needs --tests COMMAND")
        elif not self.tests.strip():
            raise UsageError('--tests needs a command, as in --tests "pytest -x"')
        elif self.request.target is None:
            raise UsageError("--tests needs the loop that they test: give SCRIPT or -m MODULE")
        least_score(self.min_score)

    @property
    def command_line(self) -> str:
        return self.request.command_with(("--tests", self.tests), ("--min-score", self.min_score))


@dataclass(frozen=True)
class LabOutcome:
    results: Results
    report: Path
    expected: expectations.Outcome | None


def run(
    command: LabCommand,
    progress: ShowProgress,
    say: Callable[[str], None],
    judged: Callable[[Row], None] = lambda row: None,
) -> LabOutcome:
    """Run the lab and the user's tests. `judged` is given each row when it has its verdict."""
    request = command.request
    expected = None if command.expect is None else expectations.read(command.expect)
    outputs = lab_outputs(command.out) | {manifest_in(command.out): Output.JOB_MANIFEST}
    if (verdicts := command.write_verdicts) is not None:
        if verdicts.resolve() in {path.resolve() for path in outputs}:
            raise UsageError(f"--write-verdicts names {verdicts}, which --out holds already")
        outputs[verdicts] = Output.VERDICTS
    require_replaceable(outputs)

    jobs = command.jobs
    if jobs is None and command.ray is None:
        jobs = max(1, usable_cores() // (request.options.threads or 1))
    with open_runner(jobs, ray=command.ray) as runner:
        gpus = runner.gpus()
        subjects = subjects_of(request, gpus)  # so that bad usage leaves --out as it was
        may_use_gpu = gpus.found and any(subject.device != "cpu" for subject in subjects)
        conditions = request.conditions | {"the GPU": gpus.found[0].name if may_use_gpu else ""}
        with locked_folder(command.out):
            scoring = _start_tests(command, say)

            def add(row: Row, mutant: Mutant) -> None:
                judged(row)
                if scoring is not None:
                    scoring.add(row, mutant)

            with progress("jobs") as advance:
                store = JobStore(runner, command.out, conditions, command.resume, advance)
                results = run_lab(request, store, add)
            if command.resume:
                say(f"resumed: {store.reused} of {store.known} jobs were done")
            if scoring is not None:
                with progress("test runs") as advance:
                    scoring.finish(store, advance)
                if command.resume:
                    done = f"{scoring.suite.reused} of {len(scoring.rows)}"
                    say(f"resumed: {done} test runs were done")
            results.tests_command = command.tests or ""
            results.command = command.command_line

            from buglab.report.outputs import write_outputs  # pandas is slow to import

            report = write_outputs(results, command.out)
    if verdicts is not None:
        earlier = None
        with contextlib.suppress(UsageError):  # as when there is no such file yet
            earlier = expectations.read(verdicts)
        replace_outputs({verdicts: expectations.to_csv(results, earlier)})
    if expected is None:
        return LabOutcome(results, report, None)
    return LabOutcome(results, report, expectations.check(results, expected, request.is_partial))


def _start_tests(command: LabCommand, say: Callable[[str], None]) -> Scoring | None:
    """Run the user's tests on the unmutated code."""
    request = command.request
    if command.tests is None or request.target is None:
        return None
    jobs = command.jobs or usable_cores()
    if command.ray is not None:  # then --jobs is meant for the cluster, and the tests run here
        jobs = min(jobs, usable_cores())
    say("running the tests on the unmutated code")
    suite = Suite(command.tests, request.target, command.out, jobs, request.options.timeout)
    for note in suite.notes:
        say(f"note: in the tests, {note}")
    return Scoring(suite, request)


def orderings(
    request: Request,
    statements: Sequence[str],
    out: Path,
    progress: ShowProgress,
    *,
    jobs: int | None = None,
    ray: str | None = None,
) -> tuple[Orderings, Path]:
    """Judge every order of a step. Returns the results, and the path of the page."""
    data, page = out / "orderings.json", out / "orderings.html"
    require_replaceable({data: Output.ORDERINGS, page: Output.PAGE})
    with open_runner(jobs, ray=ray) as runner, locked_folder(out):
        with progress("orders") as advance:
            results = judge_orders(request, runner, statements, advance)

        from buglab.report.orderings_page import render_orderings  # plotly is slow to import

        replace_outputs({data: f"{results.as_json()}\n", page: render_orderings(results)})
    return results, page


def report(runs: Sequence[Path], out: Path | None) -> tuple[Results, Path]:
    """Merge stored runs, and render them again in `out` or else beside the first one."""
    from buglab.report import results_file
    from buglab.report.outputs import write_outputs  # pandas is slow to import
    from buglab.report.results_file import merge

    results = merge([results_file.load(path) for path in runs])
    if out is not None:
        return results, write_outputs(results, out)
    # The stored results stay as they are: they may hold fields from a later version.
    folder = runs[0] if runs[0].is_dir() else runs[0].parent
    return results, write_outputs(results, folder, with_results=False)


def list_mutants(
    request: Request, out: Path | None, noted: Callable[[list[str]], None]
) -> tuple[dict[str, list[Mutant]], list[Path]]:
    """Returns each loop's mutants, and the patches that were written."""
    if out is None:
        folders = {}
    elif request.target is None:
        folders = {name: out / name for name in request.loops or LOOPS}
    else:
        folders = {request.target.label: out}
    # Which patches there will be is known only after training, so any that could be is checked.
    for folder in folders.values():
        named = (path for path in _named_as_patches(folder) if _is_wanted(path, request))
        require_replaceable(dict.fromkeys([folder / ".patch", *named], Output.PATCH))
    with open_runner() as runner:
        found = mutants_by_loop(request, runner, noted)
    written: list[Path] = []
    for name, mutants in found.items() if folders else ():
        written += write_patches(mutants, folders[name], remove_stale=not request.only)
    return found, written


def mutants_by_loop(
    request: Request, runner: Runner, noted: Callable[[list[str]], None] = lambda notes: None
) -> dict[str, list[Mutant]]:
    """Each loop's mutants. The sites come from a run of the reference, so this trains once."""
    if request.target is not None:
        subjects = [Subject(request.target.label, request.target)]
    else:
        subjects = []
        for loop in (each for each in LOOPS.values() if each.name in (request.loops or LOOPS)):
            if why := loop.why_unavailable():
                noted([f"{loop.name} is left out: {why}"])
            else:
                subjects.append(Subject(loop.name, loop.target(), loop, "cpu"))
    started = [LiveRun(request.reference_job(each), runner, each.name) for each in subjects]
    found = {}
    for subject, live in zip(subjects, started, strict=True):
        reference = live.require_training()
        noted(reference.trace.notes)
        covered = partial(request.covers, subject.loop)
        found[subject.name] = generate(live, covered)
    plan.check_all_found(request.only, (m for mutants in found.values() for m in mutants))
    return {name: plan.chosen(mutants, request.only) for name, mutants in found.items()}


def write_patches(mutants: list[Mutant], folder: Path, remove_stale: bool) -> list[Path]:
    """Write a patch for each mutant, and remove those of buglab's that no longer have one."""
    patches = {folder / f"{m.name}.patch": m.patch for m in mutants if not m.not_applicable}
    require_replaceable(dict.fromkeys(patches, Output.PATCH))
    replace_outputs(patches)
    for path in _named_as_patches(folder) if remove_stale else ():
        if path not in patches and Output.PATCH.describes(path):
            keep_if_edited(path)
            try:
                path.unlink()
            except OSError as error:
                raise UsageError(f"cannot remove the stale {path}: {error.strerror}") from None
    return list(patches)


def _named_as_patches(folder: Path) -> list[Path]:
    """The files in `folder` that have exactly the name of some mutant's patch."""
    names = ((path, _MUTANT_NAME.fullmatch(path.stem)) for path in folder.glob("*.patch"))
    return [path for path, name in names if name and name["entry"] in CATALOGUE]


def _is_wanted(patch: Path, request: Request) -> bool:
    return not request.only or bool({patch.stem, patch.stem.partition("@")[0]} & {*request.only})
