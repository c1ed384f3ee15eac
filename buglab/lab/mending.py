"""Gives a mutant to `check --fix`, and compares the mended script with the reference."""

from buglab.analysis.run import Run
from buglab.comparison import compare
from buglab.experiment.inspection import inspect
from buglab.experiment.runs import LiveRun
from buglab.fixing.proof import Examined
from buglab.fixing.search import mend
from buglab.lab.references import References
from buglab.lab.results import Mended
from buglab.rules import apply_rules
from buglab.rules.findings import Finding


def mend_mutant(mutant: LiveRun, base: Run, references: References, *, inspected: bool) -> Mended:
    """`inspected` says that the mutant's finding took an inspection run, as its proof then must."""

    def examine(live: LiveRun) -> Examined:
        if inspected and live is not mutant:
            inspect(live, live.run)
        return Examined(live, live.run, apply_rules(live.run))

    def is_the_mutants(finding: Finding) -> bool:
        return not any(map(finding.is_like, references.findings_in(base)))

    mending = mend(examine(mutant), examine, is_the_mutants)
    if mending.left or not mending.fixed:
        return Mended.CHOICE if any(each.proven for each in mending.left) else Mended.NO
    comparison = compare(base, mending.mended.run, noisy=references.noise.printed)
    is_same = comparison.same and comparison.weights_identical
    return Mended.AS_REFERENCE if is_same else Mended.DIFFERENTLY
