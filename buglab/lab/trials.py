"""Running one subject's mutants."""

from collections.abc import Callable, Mapping
from concurrent.futures import Future

from buglab.analysis.run import Run
from buglab.execution.job import Job
from buglab.execution.runner import Runner
from buglab.experiment.verdicts import judge_unseeded
from buglab.lab.jobs import variant_job
from buglab.lab.plan import Request
from buglab.lab.references import References, repeat_of
from buglab.lab.results import Row
from buglab.lab.rows import judged_row, skipped_row
from buglab.mutation.mutant import Mutant
from buglab.trace.model import Trace

_DRAWN_SEED = 1
Files = Mapping[str, bytes]
Witnesses = tuple[tuple[str, int], ...]
Trial = Callable[[References], Row]  # waits for its jobs, and judges them


class Trials:
    def __init__(self, job: Job, reference: Trace, request: Request, runner: Runner) -> None:
        self._job, self._reference, self._request, self._runner = job, reference, request, runner
        self._setups: dict[object, Future[Trace]] = {}

    def start(self, mutant: Mutant) -> Trial:
        if mutant.not_applicable:
            reason = mutant.not_applicable
            return lambda references: skipped_row(mutant, references.experiment, reason)
        if mutant.entry.unseeded:
            return self._start_unseeded(mutant)
        seeds = self._request.mutant_seeds
        bases = [self._set_up(mutant.setup, seed) for seed in seeds] if mutant.setup else []
        futures = [self._submit(mutant.files, mutant.witnesses, seed) for seed in seeds]

        def finish(references: References) -> Row:
            runs = [Run(future.result()) for future in futures]
            before = [Run(future.result()) for future in bases] or references.runs
            pairs = list(zip(before, runs, strict=False))
            return judged_row(mutant, references, self._request, pairs)

        return finish

    def _start_unseeded(self, mutant: Mutant) -> Trial:
        futures = [
            *(self._set_up(mutant.setup, None, again) for again in (False, True)),
            *(self._submit(mutant.files, mutant.witnesses, None, again) for again in (False, True)),
        ]
        # A run that does not repeat is a draw of a seed. This is one such draw that does repeat,
        # so that the row's curves and looks are the same every time.
        drawn = self._submit(mutant.files, mutant.witnesses, _DRAWN_SEED)

        def finish(references: References) -> Row:
            base, base_again, run, run_again = (Run(future.result()) for future in futures)
            if not run_again.trace.outcome.completed:  # a crash stands, whichever run has it
                run, run_again = run_again, run
            judgement = judge_unseeded((base, base_again), (run, run_again), references.noise)
            shown = Run(drawn.result())
            wanders = [change.cause for change in judgement.changes[:1]] == ["repeatability"]
            if wanders and shown.trace.outcome.completed:
                run, judgement.changes = shown, judgement.changes[:1]
            return judged_row(mutant, references, self._request, [(base, run)], [judgement])

        return finish

    def _set_up(self, files: Files, seed: int | None, again: bool = False) -> Future[Trace]:
        key = tuple(sorted(files.items())), seed, again
        if key not in self._setups:
            self._setups[key] = self._submit(files, (), seed, again)
        return self._setups[key]

    def _submit(
        self, files: Files, witnesses: Witnesses, seed: int | None, again: bool = False
    ) -> Future[Trace]:
        job = variant_job(self._job, self._reference, files, witnesses, seed)
        return self._runner.submit(repeat_of(job) if again else job)
