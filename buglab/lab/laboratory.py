"""Runs the lab's trials. Every job starts as early as it can, and is judged in a fixed order."""

import collections
import dataclasses
import itertools
import time
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import replace
from functools import partial

from buglab.analysis.run import Run
from buglab.comparison import Cause, compare
from buglab.execution.job import Job
from buglab.execution.runner import Runner
from buglab.experiment.inspection import inspect
from buglab.experiment.runs import Files, LiveRun
from buglab.experiment.verdicts import Verdict, judge, judge_unseeded
from buglab.fixing.proof import Examined
from buglab.fixing.search import Start, mend
from buglab.lab import plan
from buglab.lab.measures import OUT_OF_RANGE, observe
from buglab.lab.plan import Request, Subject, subjects_of
from buglab.lab.references import PendingReferences, References
from buglab.lab.results import CapTrial, Experiment, Mended, Results, Row, Shard, SkipReason
from buglab.lab.rows import add_rules, add_seeds, judged_row, skipped_row
from buglab.mutation.generate import generate
from buglab.mutation.mutant import Mutant
from buglab.rules import apply_rules
from buglab.rules.findings import Finding
from buglab.version import VERSION

_EXAMPLE_SEED = 1
Trial = Callable[[References], Row]  # waits for its jobs, and judges them
FollowUp = Callable[[], None]  # waits for further jobs, and amends a row
Judged = Callable[[Row, Mutant], None]
_HEADROOM = 128 * 2**20


class Trials:
    """Starts the jobs of one subject's mutants at once, and judges them when asked."""

    def __init__(
        self, pending: PendingReferences, mutants: list[Mutant], request: Request, threads: Executor
    ) -> None:
        self._pending, self._reference, self._request = pending, pending.first, request
        self._threads = threads
        self._setups: dict[object, LiveRun] = {}
        self._shown: dict[str, LiveRun] = {}  # each mutant's first seeded run, until it is judged
        self._checks: list[FollowUp] = []
        self._jobs = {self._edits_in({}): self._reference.job}  # on the first seed, by their edits
        self._queue = collections.deque((mutant, self._start(mutant)) for mutant in mutants)

    def judge_all(self, results: Results, judged: Judged) -> list[FollowUp]:
        references, later = self._pending.finish(), []
        references.experiment.left_out = self._request.left_out(references.subject.loop)
        results.experiments.append(references.experiment)
        while self._queue:  # popped, so that each mutant's traces are freed once it is judged
            mutant, trial = self._queue.popleft()
            row = trial(references)
            later += self._follow_ups(mutant, row, references)
            results.results.append(row)
            judged(row, mutant)
        # A check waits for one job after another, so several are made at once.
        later += (self._threads.submit(check).result for check in self._checks)
        self._checks.clear()
        return later

    def _start(self, mutant: Mutant) -> Trial:
        if why := mutant.not_applicable:
            kind = SkipReason.INVALID_PATCH if mutant.edit_failed else SkipReason.NOT_APPLICABLE
            return lambda references: skipped_row(mutant, references.experiment, kind, why)
        if mutant.entry.unseeded:
            return self._start_unseeded(mutant)
        seeds = self._request.mutant_seeds
        bases = [self._set_up(mutant.setup, seed) for seed in seeds] if mutant.setup else []
        variants = [self._variant(mutant, seed) for seed in seeds]
        self._shown[mutant.name] = variants[0]

        def finish(references: References) -> Row:
            before = [base.run for base in bases] or references.runs
            pairs = list(zip(before, (variant.run for variant in variants), strict=False))
            return judged_row(
                mutant,
                references,
                self._request,
                pairs,
                lambda base, run, dormant: judge(base, run, references.noise, is_dormant=dormant),
            )

        return finish

    def _follow_ups(self, mutant: Mutant, row: Row, references: References) -> list[FollowUp]:
        """Further runs that add evidence to a judged row. None of them can change its verdict."""
        shown = self._shown.pop(mutant.name, None)
        if shown is None or not row.runs:
            return []
        follow_ups: list[FollowUp] = []
        if (mutant.entry.rule or row.rules) and row.verdict is not Verdict.CRASH:
            base = self._set_up(mutant.setup, shown.job.seed) if mutant.setup else self._reference
            check = partial(_check_and_mend, shown, base, row, references, self._start_fix)
            self._checks.append(partial(check, with_experiments=bool(mutant.entry.rule)))
        if row.looks in OUT_OF_RANGE and row.looks_seeds < len(self._request.reference_seeds):
            follow_ups.append(self._start_more_seeds(mutant, shown, row, references))
        if _can_exhaust_memory(row, references):
            follow_ups.append(partial(_run_under_memory_limit, mutant, row, references))
        return follow_ups

    def _start_more_seeds(
        self, mutant: Mutant, shown: LiveRun, row: Row, references: References
    ) -> FollowUp:
        """Run the other seeds too, since one loss outside the normal range may be chance."""
        seeds = self._request.reference_seeds
        bases = [self._set_up(mutant.setup, seed) for seed in seeds] if mutant.setup else []
        variants = [shown if seed == shown.job.seed else shown.on_seed(seed) for seed in seeds]

        def finish() -> None:
            before = [base.run for base in bases] or references.runs
            add_seeds(row, references, list(zip(before, (v.run for v in variants), strict=False)))

        return finish

    def _start_unseeded(self, mutant: Mutant) -> Trial:
        bases = self._set_up(mutant.setup, None), self._set_up(mutant.setup, None, again=True)
        first = self._variant(mutant, None)
        second = LiveRun(first.job.repeated(), first.runner)
        # Every unseeded run is different. The row shows this seeded one as an example, so that its
        # curves and its `looks` are the same every time.
        example = self._variant(mutant, _EXAMPLE_SEED)
        self._shown[mutant.name] = example

        def finish(references: References) -> Row:
            base, run, rerun = bases[0].run, first.run, second.run
            if not rerun.trace.outcome.completed:  # a crash in either run is the verdict
                run, rerun = rerun, run
            dormant = base.trace.outcome.completed and bool(mutant.entry.dormant(base))
            judgement = judge_unseeded(
                (base, bases[1].run), (run, rerun), references.noise, is_dormant=dormant
            )
            is_unrepeatable = any(
                change.cause is Cause.REPEATABILITY for change in judgement.changes
            )
            if is_unrepeatable and example.run.trace.outcome.completed:
                run, judgement.changes = example.run, judgement.changes[:1]
            row = judged_row(mutant, references, self._request, [(base, run)], lambda *_: judgement)
            if row.runs:
                metric = references.experiment.metric
                row.unseeded_runs = [observe(r.run, metric, brief=True) for r in (first, second)]
            return row

        return finish

    def _set_up(self, files: Files, seed: int | None, again: bool = False) -> LiveRun:
        """The reference with only a mutant's set-up patch applied. Mutants share these runs."""
        key = tuple(sorted(files.items())), seed, again
        if key not in self._setups:
            job = self._reference.variant_job(files, seed=seed)
            self._setups[key] = self._started(job.repeated() if again else job)
        return self._setups[key]

    def _variant(self, mutant: Mutant, seed: int | None) -> LiveRun:
        return self._started(self._reference.variant_job(mutant.files, mutant.witnesses, seed))

    def _started(self, job: Job) -> LiveRun:
        if job.seed == self._reference.job.seed:
            self._jobs.setdefault(self._edits_in(job.files), job)
        return LiveRun(job, self._reference.runner)

    def _start_fix(self, mutant: LiveRun, files: Files) -> LiveRun:
        """Most fixes give the reference's source or a control's, whose job the store then has."""
        job = self._jobs.get(self._edits_in({**mutant.job.files, **files}))
        return mutant.variant(files) if job is None else LiveRun(job, mutant.runner)

    def _edits_in(self, files: Mapping[str, bytes | None]) -> frozenset[tuple[str, bytes | None]]:
        original = self._reference.job.contents_of
        return frozenset((name, data) for name, data in files.items() if data != original(name))


def run_lab(request: Request, runner: Runner, judged: Judged = lambda row, mutant: None) -> Results:
    threads = ThreadPoolExecutor()
    try:
        return _run(request, runner, judged, threads)
    finally:
        threads.shutdown(wait=False, cancel_futures=True)  # the runner ends the jobs they wait for


def _run(request: Request, runner: Runner, judged: Judged, threads: Executor) -> Results:
    began = time.monotonic()
    subjects = subjects_of(request, runner.gpus())
    runnable = [subject for subject in subjects if not subject.skipped]
    waiting = [PendingReferences(subject, request, runner) for subject in runnable]
    firsts = [pending.wait_for_first() for pending in waiting]
    results = Results(shards=_shard_of(request, firsts))

    # Generate first: finding where to edit can take a job, which would queue behind the trials.
    generated = [_generate(pending, request) for pending in waiting]
    if runnable:
        plan.check_all_found(request.only, itertools.chain(*generated))

    started: collections.deque[Trials] = collections.deque()
    mutants_of: dict[str, list[Mutant]] = {}
    for index, subject in enumerate(runnable):
        mutants = plan.chosen(generated[index], request.only)
        mutants = plan.in_shard(mutants, request.shard, index)
        mutants_of.setdefault(subject.name, mutants)
        started.append(Trials(waiting[index], mutants, request, threads))
    del waiting, firsts

    later: list[FollowUp] = []  # these need more jobs, which queue behind the trials
    for subject in subjects:
        if subject.skipped:
            _add_skipped(results, subject, mutants_of.get(subject.name, []))
        else:
            later += started.popleft().judge_all(results, judged)
    for finish in later:
        finish()
    for experiment in reversed(results.experiments):
        results.environment |= experiment.environment
    results.environment["buglab"] = VERSION
    results.seconds = round(time.monotonic() - began, 1)
    return results


def _generate(references: PendingReferences, request: Request) -> list[Mutant]:
    loop = references.subject.loop
    left_out = request.left_out(loop)
    return generate(
        references.first, lambda name: request.covers(loop, name) and name not in left_out
    )


def _shard_of(request: Request, references: Iterable[Run]) -> list[Shard]:
    if request.shard is None:
        return []
    sources = {name: was for run in references for name, was in run.trace.user_files.items()}
    return [Shard(*request.shard, replace(request, shard=None).command, sources)]


def _add_skipped(results: Results, subject: Subject, mutants: list[Mutant]) -> None:
    experiment = Experiment(subject.name, subject.device or "", subject.precision or "")
    experiment.skipped = subject.skipped
    results.experiments.append(experiment)
    results.results += (
        skipped_row(mutant, experiment, SkipReason.NO_DEVICE, subject.skipped) for mutant in mutants
    )


def _can_exhaust_memory(row: Row, references: References) -> bool:
    """Whether this is a leak in evaluation, in a loop that has arguments to make it large."""
    loop, leak = references.subject.loop, row.runs[0].measures.leak if row.runs else None
    if loop is None or not loop.enlarged or leak is None or leak.per != "evaluation batch":
        return False
    return (row.device, row.precision) == ("cpu", "fp32")


def _run_under_memory_limit(mutant: Mutant, row: Row, references: References) -> None:
    """Show that a leak exhausts a memory limit which the reference stays within."""
    loop = references.subject.loop
    assert loop is not None
    target = loop.target((*references.subject.target.args, *loop.enlarged))
    steps = next(
        evaluation.step for evaluation in references.runs[0].evaluations if evaluation.step
    )
    job, runner = references.first.job, references.first.runner
    base = dataclasses.replace(job, target=target, files=mutant.setup, max_steps=steps)
    limit = runner.submit(base).result().peak_rss + _HEADROOM

    capped = dataclasses.replace(base.repeated(), memory_limit=limit)
    futures = runner.submit(capped), runner.submit(dataclasses.replace(capped, files=mutant.files))
    reference, mutated = (future.result() for future in futures)
    row.cap_trial = CapTrial(
        limit_bytes=limit,
        description=f"{loop.name} with {' '.join(loop.enlarged)}, up to its first evaluation; a "
        "process is killed when its resident memory passes the limit",
        reference_completed=reference.outcome.completed,
        reference_peak_bytes=reference.peak_rss,
        mutant_ran_out=mutated.outcome.status == "memory",
        mutant_message=mutated.outcome.message,
    )


def _check_and_mend(
    mutant: LiveRun,
    base: LiveRun,
    row: Row,
    references: References,
    start: Start,
    *,
    with_experiments: bool,
) -> None:
    """Give a mutant to `check --fix`, and compare the mended script with the reference."""

    def examine(live: LiveRun) -> Examined:
        if with_experiments:
            inspect(live, live.run)
        return Examined(live, live.run, apply_rules(live.run))

    def is_the_mutants(finding: Finding) -> bool:
        return not any(map(finding.is_like, references.findings_in(base.run)))

    examined = examine(mutant)
    if with_experiments:
        references.inspect(base)
        add_rules(row, references, base.run, mutant.run)
    if not row.rules:
        return
    mending = mend(examined, examine, is_the_mutants, start)
    if mending.left or not mending.fixed:
        row.mended = Mended.CHOICE if any(each.proven for each in mending.left) else Mended.NO
    else:
        comparison = compare(base.run, mending.mended.run, noisy=references.noise.printed)
        is_same = comparison.same and comparison.weights_identical
        row.mended = Mended.AS_REFERENCE if is_same else Mended.DIFFERENTLY
