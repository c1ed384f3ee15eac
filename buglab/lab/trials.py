"""Running one subject's mutants."""

from collections.abc import Callable, Mapping
from concurrent.futures import Future

from buglab.analysis.results import Row
from buglab.analysis.run import Run
from buglab.execution.job import Job
from buglab.execution.runner import Runner
from buglab.lab.jobs import variant_job
from buglab.lab.plan import Request
from buglab.lab.references import References
from buglab.lab.rows import judged_row, skipped_row
from buglab.mutation.mutant import Mutant
from buglab.trace.model import Trace

Trial = Callable[[References], Row]  # waits for its jobs, and judges them


class Trials:
    def __init__(self, job: Job, reference: Trace, request: Request, runner: Runner) -> None:
        self._job, self._reference, self._request, self._runner = job, reference, request, runner
        self._setups: dict[object, Future[Trace]] = {}

    def start(self, mutant: Mutant) -> Trial:
        if mutant.not_applicable:
            reason = mutant.not_applicable
            return lambda references: skipped_row(mutant, references.experiment, reason)
        seeds = self._request.mutant_seeds
        bases = [self._set_up(mutant.setup, seed) for seed in seeds] if mutant.setup else []
        futures = [self._submit(mutant.files, mutant.witnesses, seed) for seed in seeds]

        def finish(references: References) -> Row:
            runs = [Run(future.result()) for future in futures]
            before = [Run(future.result()) for future in bases] or references.runs
            pairs = list(zip(before, runs, strict=False))
            return judged_row(mutant, references, self._request, pairs)

        return finish

    def _set_up(self, files: Mapping[str, bytes], seed: int) -> Future[Trace]:
        key = tuple(sorted(files.items())), seed
        if key not in self._setups:
            self._setups[key] = self._submit(files, (), seed)
        return self._setups[key]

    def _submit(
        self, files: Mapping[str, bytes], witnesses: tuple[tuple[str, int], ...], seed: int | None
    ) -> Future[Trace]:
        return self._runner.submit(variant_job(self._job, self._reference, files, witnesses, seed))
