"""A mutant's verdict, from traces alone. Nothing here knows a mutant's name or what is claimed."""

import re
from collections.abc import Collection
from dataclasses import dataclass, field

from buglab.analysis.compare import Cause, Difference, compare, noisy_lines
from buglab.analysis.run import Run
from buglab.lab.measures import host_syncs, main_process_batches
from buglab.lab.results import Change
from buglab.trace.events import Warned


@dataclass(frozen=True)
class Noise:
    """How a second run of the reference differed from the first."""

    printed: Collection[str] = ()
    first: Difference | None = None

    @classmethod
    def between(cls, run: Run, rerun: Run) -> "Noise":
        if not rerun.trace.outcome.completed:
            failure = rerun.trace.outcome.error or rerun.trace.outcome.status
            return cls((), Difference(0, Cause.UPDATE, "the outcome", "completed", failure))
        printed = noisy_lines(run, rerun)
        return cls(printed, compare(run, rerun, exact=True, noisy=printed).first)


@dataclass
class Judgement:
    verdict: str  # never "dormant" or "skipped": those need more than the two traces
    changes: list[Change] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    @property
    def first_step(self) -> int | None:
        return self.changes[0].step if self.changes else None


def judge(reference: Run, mutant: Run, noise: Noise) -> Judgement:
    warnings = new_warnings(reference, mutant)
    if not mutant.trace.outcome.completed:
        return Judgement("crash", warnings=warnings)
    comparison = compare(reference, mutant, exact=True, noisy=noise.printed)
    # Graph counts are exact whatever the weights do. Anything else must come before the noise.
    proven = [
        difference
        for difference in comparison.differences
        if noise.first is None
        or difference.cause == "memory"
        or difference.order < noise.first.order
    ]
    changes = [Change(d.step, d.cause, d.detail, d.old, d.new) for d in proven]
    if not changes and noise.first is None:
        changes = _costs(reference, mutant)
    if warnings:
        verdict = "warning"
    elif changes:
        verdict = "silent"
    else:
        verdict = "equivalent" if noise.first is None else "inconclusive"
    return Judgement(verdict, changes, warnings)


def judge_unseeded(reference: tuple[Run, Run], mutant: tuple[Run, Run], seeded: Noise) -> Judgement:
    """From two runs of each that buglab did not seed. `seeded` is the noise when it did."""
    own_noise = Noise.between(*reference)
    noise = Noise({*seeded.printed, *own_noise.printed}, own_noise.first)
    judgement = judge(reference[0], mutant[0], noise)
    if judgement.verdict == "crash" or noise.first is not None:
        return judgement
    if (first := Noise.between(*mutant).first) is not None:
        outcomes = "the same run", f"a change in {first.detail}"
        judgement.changes.insert(0, Change(first.step, "repeatability", "a second run", *outcomes))
        judgement.verdict = "warning" if judgement.warnings else "silent"
    return judgement


def new_warnings(reference: Run, mutant: Run) -> list[str]:
    known = set(map(_identity, reference.of(Warned)))
    new = {_identity(w): w for w in mutant.of(Warned) if _identity(w) not in known}
    return [f"{warning.category}: {warning.message}" for warning in new.values()]


def _identity(warning: Warned) -> tuple[str, str]:
    return warning.category, re.sub(
        r"\S*[/\\]\S*|0x[0-9a-f]+|[-+.\de]*\d|nan|inf", "#", warning.message
    )


def _costs(reference: Run, mutant: Run) -> list[Change]:
    """Mistakes that cost only time, judged by counts, because a timing would not repeat."""
    costs = []
    for cause, detail, counter in (
        ("host syncs", "the number of values read from tensors", host_syncs),
        (
            "main-process batches",
            "the number of batches that the main process loads",
            main_process_batches,
        ),
    ):
        before, after = counter(reference), counter(mutant)
        if after > before:
            costs.append(Change(1, cause, detail, f"{before:,}", f"{after:,}"))
    return costs
