"""Judges a variant from traces alone, without knowing the mutant's name or expected effect."""

import re
from dataclasses import dataclass, field, replace
from enum import StrEnum

from buglab.analysis.run import Run
from buglab.comparison import Cause, Difference, compare
from buglab.experiment.noise import Noise
from buglab.trace.events import Batch, LoaderPass, Read, Warned


class Verdict(StrEnum):
    """The most serious first. Stored results and expected verdicts hold these values."""

    CRASH = "crash"
    WARNING = "warning"
    SILENT = "silent"
    INCONCLUSIVE = "inconclusive"
    EQUIVALENT = "equivalent"
    DORMANT = "dormant"
    SKIPPED = "skipped"


@dataclass
class Judgement:
    verdict: Verdict
    changes: list[Difference] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    @property
    def first_step(self) -> int | None:
        return self.changes[0].step if self.changes else None


def judge(reference: Run, variant: Run, noise: Noise, *, is_dormant: bool = False) -> Judgement:
    """Compare a variant with its reference. `is_dormant` says that the edit cannot matter here."""
    warnings = new_warnings(reference, variant)
    if not variant.trace.outcome.completed:
        return Judgement(Verdict.CRASH, warnings=warnings)
    # Noise does not affect counts of graphs. Any other difference counts only if it comes first.
    changes = [
        difference
        for difference in compare(reference, variant, exact=True, noisy=noise.printed).differences
        if difference.cause is Cause.MEMORY or noise.comes_after(difference)
    ]
    if not changes and noise.first is None:
        changes = _costs(reference, variant)
    if warnings or changes:
        return Judgement(Verdict.WARNING if warnings else Verdict.SILENT, changes, warnings)
    if noise.first is not None:
        return Judgement(Verdict.INCONCLUSIVE)
    return Judgement(Verdict.DORMANT if is_dormant else Verdict.EQUIVALENT)


def judge_unseeded(
    reference: tuple[Run, Run], variant: tuple[Run, Run], seeded: Noise, *, is_dormant: bool = False
) -> Judgement:
    """Judge by two runs of each that buglab did not seed. `seeded` is the noise when it did."""
    noise = Noise.between(*reference)
    noise = replace(noise, printed=noise.printed | seeded.printed)
    judgement = judge(reference[0], variant[0], noise, is_dormant=is_dormant)
    if judgement.verdict is Verdict.CRASH or noise.first is not None:
        return judgement
    if (first := Noise.between(*variant).first) is not None:
        outcomes = "the same run", f"a change in {first.detail}"
        judgement.changes.insert(
            0, Difference(first.step, Cause.REPEATABILITY, "a second run", *outcomes)
        )
        judgement.verdict = Verdict.WARNING if judgement.warnings else Verdict.SILENT
    return judgement


def new_warnings(reference: Run, variant: Run) -> list[str]:
    known = set(map(_identity, reference.of_all_ranks(Warned)))
    new = {_identity(w): w for w in variant.of_all_ranks(Warned) if _identity(w) not in known}
    return [f"{warning.category}: {warning.message}" for warning in new.values()]


def _identity(warning: Warned) -> tuple[str, str]:
    """A warning without its paths, addresses and numbers, which differ between runs."""
    return warning.category, re.sub(
        r"\S*[/\\]\S*|0x[0-9a-f]+|[-+.\de]*\d|nan|inf", "#", warning.message
    )


def host_syncs(run: Run) -> int:
    return sum(read.count for read in run.of_all_ranks(Read) if read.method != "detach")


def main_process_batches(run: Run) -> int:
    with_workers = {start.loader for start in run.of_all_ranks(LoaderPass) if start.workers}
    return sum(batch.loader not in with_workers for batch in run.of_all_ranks(Batch))


def _costs(reference: Run, variant: Run) -> list[Difference]:
    """Find mistakes that only cost time. They are counted, because timings are not reproducible."""
    counters = {
        (Cause.HOST_SYNCS, "values read from tensors"): host_syncs,
        (Cause.MAIN_PROCESS_BATCHES, "batches that the main process loads"): main_process_batches,
    }
    return [
        Difference(1, cause, f"the number of {counted}", f"{before:,}", f"{after:,}")
        for (cause, counted), counter in counters.items()
        if (after := counter(variant)) > (before := counter(reference))
    ]
