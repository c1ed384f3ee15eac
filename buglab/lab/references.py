"""A subject's reference runs: proof that it repeats, and its spread over seeds."""

import dataclasses
from concurrent.futures import Future
from dataclasses import dataclass

from buglab.analysis.compare import likely_noise_source
from buglab.analysis.run import Run
from buglab.analysis.wording import count
from buglab.errors import CannotJudge
from buglab.execution.job import Job
from buglab.execution.runner import Runner
from buglab.experiment.endings import no_training, require_completed
from buglab.experiment.verdicts import Noise
from buglab.lab.jobs import reference_job
from buglab.lab.loss_spread import Spread
from buglab.lab.measures import final_loss, first_loss, metric_of, observe
from buglab.lab.plan import REFERENCE_SEEDS, Request, Subject
from buglab.lab.results import Experiment
from buglab.trace.model import Trace

_PRECISION_OF = {"float16": "fp16", "bfloat16": "bf16"}


@dataclass
class References:
    subject: Subject
    job: Job
    runs: list[Run]  # by seed
    noise: Noise
    spread: Spread | None
    experiment: Experiment


class PendingReferences:
    def __init__(self, subject: Subject, request: Request, runner: Runner) -> None:
        self._subject, self._runner = subject, runner
        self._job = reference_job(subject, request)
        self._seeds = request.reference_seeds
        self._first = runner.submit(self._job)
        # With the clock sped up, the second run also shows which printed numbers are times.
        self._again = runner.submit(dataclasses.replace(self._job, fast_clock=True))
        self._others: list[Future[Trace]] = []

    def first(self) -> Run:
        """Other seeds are started only once this one has shown that the script trains."""
        run = require_training(self._first.result(), self._subject.target.label)
        if self._subject.device == "cuda" and "gpu" not in run.trace.environment:
            raise CannotJudge(
                f"{self._subject.target.label} was given a GPU and did not use it; "
                "pass its own option for that after --"
            )
        self._start_seeds(len(self._seeds))
        return run

    def _start_seeds(self, total: int) -> None:
        for seed in range(1 + len(self._others), total):
            self._others.append(self._runner.submit(dataclasses.replace(self._job, seed=seed)))

    def finish(self, first: Run) -> References:
        label = self._subject.target.label
        rerun = Run(self._again.result())
        noise = Noise.between(first, rerun)
        if noise.first is not None:
            # Perhaps only the fast clock upset it.
            rerun = Run(self._runner.submit(repeat_of(self._job)).result())
            plain = Noise.between(first, rerun)
            noise = Noise({*noise.printed, *plain.printed}, plain.first)
        if noise.first is not None:
            # Its own noise is wider than the 1% that `looks` would allow around a single run.
            self._start_seeds(REFERENCE_SEEDS)
        runs = [first]
        for seed, future in enumerate(self._others, 1):
            runs.append(require_training(future.result(), f"{label} on seed {seed}"))

        metric = metric_of(first)
        spread = Spread.of([final_loss(run, metric) for run in runs], first_loss(first))
        experiment = Experiment(
            loop=self._subject.name,
            device=self._subject.device or ("cuda" if "gpu" in first.trace.environment else "cpu"),
            precision=self._subject.precision or _precision_of(first),
            built_in=self._subject.loop is not None,
            environment=first.trace.environment,
            metric=metric,
            normal_range=[] if spread is None else [spread.low, spread.high],
            references=[observe(run, metric, brief=run is not first) for run in runs],
            notes=_notes(runs, rerun, noise),
        )
        return References(self._subject, self._job, runs, noise, spread, experiment)


def require_training(trace: Trace, label: str) -> Run:
    require_completed(trace, label)
    if not trace.steps:
        raise no_training(trace, label)
    return Run(trace)


def repeat_of(job: Job) -> Job:
    """The same run under another key, so that a stored trace is not taken for a second run."""
    return dataclasses.replace(job, witnesses=(*job.witnesses, ("", 0)))


def _precision_of(run: Run) -> str:
    return next((_PRECISION_OF.get(f.autocast, "fp32") for f in run.training if f.autocast), "fp32")


def _notes(runs: list[Run], rerun: Run, noise: Noise) -> list[str]:
    first = runs[0]
    notes = list(first.trace.notes)
    if not first.ran_to_its_end:
        stopped = f"every run was stopped after {count(first.trace.steps, 'update')}"
        notes.append(first.trace.outcome.message or stopped)
    if noise.first is not None and not rerun.trace.outcome.completed:
        notes.append(f"the reference does not repeat: a second run failed ({noise.first.new})")
    elif noise.first is not None:
        notes.append(f"the reference does not repeat: {likely_noise_source(first, rerun)}")
    if len(runs) == 1:
        notes.append("with one seed there is no spread, so `looks` allows 1% either way")
    elif len({run.steps[-1].updates[-1].sketch for run in runs}) == 1:
        notes.append(
            "the seeds do not vary this run (buglab cannot change the seed of a torch.Generator), "
            "so `looks` allows 1% either way"
        )
    return notes
