"""Run a loop without any mistake, to show that it repeats and how it varies over seeds."""

import math
import threading
from dataclasses import dataclass, field, replace

from buglab.analysis.endings import notes_on_shortening
from buglab.analysis.run import Run
from buglab.analysis.wording import count
from buglab.comparison import Cause
from buglab.execution.runner import Runner
from buglab.experiment.inspection import inspect
from buglab.experiment.noise import Noise
from buglab.experiment.runs import LiveRun
from buglab.lab.measures import Spread, final_loss, first_loss, metric_of, observe
from buglab.lab.plan import REFERENCE_SEEDS, Request, Subject
from buglab.lab.results import Experiment, Trait
from buglab.rules import apply_rules
from buglab.rules.findings import Finding
from buglab.trace.events import Clip, ScalerCall, Update

_PRECISION_OF = {"float16": "fp16", "bfloat16": "bf16"}


@dataclass
class References:
    subject: Subject
    first: LiveRun
    runs: list[Run]  # by seed
    noise: Noise
    spread: Spread | None
    experiment: Experiment
    _findings: dict[Run, list[Finding]] = field(default_factory=dict)
    _inspected: set[LiveRun] = field(default_factory=set)
    _inspecting: threading.Lock = field(default_factory=threading.Lock)

    def inspect(self, base: LiveRun) -> None:
        """Make `check`'s experiments on a reference, once."""
        with self._inspecting:
            if base not in self._inspected:
                self._inspected.add(base)
                inspect(base, base.run)
                self._findings[base.run] = apply_rules(base.run).findings

    def findings_in(self, base: Run) -> list[Finding]:
        """What the rules find in a reference, which many mutants share."""
        if base not in self._findings:
            self._findings[base] = apply_rules(base).findings
        return self._findings[base]


class PendingReferences:
    def __init__(self, subject: Subject, request: Request, runner: Runner) -> None:
        self.subject, self._seeds = subject, request.reference_seeds
        self.first = LiveRun(request.reference_job(subject), runner)
        self.first.start_rerun()
        self._others: list[LiveRun] = []
        self._runs_mutants_on_all_seeds = request.seeds is not None

    def wait_for_first(self) -> Run:
        """The run on the first seed. The other seeds start once it has shown that it trains."""
        run = self.first.require_training()
        self._start_seeds(len(self._seeds))
        return run

    def _start_seeds(self, total: int) -> None:
        first = self.first
        for seed in range(1 + len(self._others), total):
            if self._runs_mutants_on_all_seeds:  # then they are compared with it in full
                job, label = replace(first.job, seed=seed), f"{first.label} on seed {seed}"
                self._others.append(LiveRun(job, first.runner, label))
            else:
                self._others.append(first.on_seed(seed))

    def finish(self) -> References:
        first, noise = self.first.run, self.first.measure_noise()
        if noise.first is not None:
            # A script that does not repeat varies by more than the 1% allowed around one run.
            self._start_seeds(REFERENCE_SEEDS)
        runs = [first, *(other.require_training() for other in self._others)]

        metric = metric_of(first)
        spread = Spread.of([final_loss(run, metric) for run in runs], first_loss(first))
        experiment = Experiment(
            loop=self.subject.name,
            device=self.subject.device or _device_of(first),
            precision=self.subject.precision or _precision_of(first),
            built_in=self.subject.loop is not None,
            environment=first.trace.environment,
            metric=metric,
            normal_range=[] if spread is None else [spread.low, spread.high],
            references=[observe(run, metric, brief=run is not first) for run in runs],
            notes=_notes(runs, noise),
            variant_of=self.subject.loop.variant_of if self.subject.loop else "",
            traits=traits_of(first),
        )
        return References(self.subject, self.first, runs, noise, spread, experiment)


def _device_of(run: Run) -> str:
    facts = run.trace.environment
    return "cuda" if "cuda" in facts else facts.get("accelerator", "cpu")


def _precision_of(run: Run) -> str:
    return next((_PRECISION_OF.get(f.autocast, "fp32") for f in run.training if f.autocast), "fp32")


def not_repeating(noise: Noise) -> str:
    lines = [line.strip() for line in noise.explanation.splitlines()]
    if any(difference.cause is Cause.CRASH for difference in noise.differences):
        del lines[1:]  # a traceback names this machine's folders
    return f"the reference does not repeat: {'; '.join(lines)}"


def _notes(runs: list[Run], noise: Noise) -> list[str]:
    first = runs[0]
    notes = [*notes_on_shortening(first.trace), *first.trace.notes]
    if not first.ran_to_its_end:
        stopped = f"every run was stopped after {count(first.trace.steps, 'update')}"
        notes.append(first.trace.outcome.message or stopped)
    if noise.first is not None:
        notes.append(not_repeating(noise))
    if len(runs) == 1:
        notes.append("only one seed ran, so a final loss within 1% of it counts as normal")
    elif len({run.steps[-1].updates[-1].sketch for run in runs}) == 1:
        notes.append("every seed gives the same run, so a final loss within 1% counts as normal")
    return notes


def traits_of(run: Run) -> list[Trait]:
    """Read from a reference run how its loop trains: the optimizer, clipping, layers and so on."""
    settings = [update.settings for update in run.of(Update) if update.settings]
    momenta = [value for each in settings for value in each.values.get("momentum", ())]
    seen = {
        Trait.ADAPTIVE: any(each.adaptive for each in settings),
        Trait.MOMENTUM: any(map(any, momenta)),
        Trait.CLIP: any(math.isfinite(clip.limit) for clip in run.of(Clip)),
        Trait.ACCUMULATION: any(len(step.backwards) > 1 for step in run.steps),
        Trait.AUTOCAST: any(forward.autocast for forward in run.training),
        Trait.SCALER: any(call.enabled for call in run.of(ScalerCall)),
        Trait.DROPOUT: any(forward.dropout_on for forward in run.training),
        Trait.BATCH_NORM: any(forward.norm_on for forward in run.training),
        Trait.RECURRENT: any(model.recurrent for model in run.trace.models),
        Trait.ATTENTION: any(model.attention for model in run.trace.models),
    }
    return [trait for trait, present in seen.items() if present]
