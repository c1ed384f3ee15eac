"""Measures a script's own noise: how two runs of the very same job differ."""

from dataclasses import dataclass

from buglab.analysis.endings import ending, last_words
from buglab.analysis.run import Run
from buglab.analysis.wording import line_of
from buglab.comparison import Cause, Difference, Ignored, compare
from buglab.comparison.variation import noisy_outputs
from buglab.trace.events import Seed

_UNSEEDED = "a source that buglab cannot seed (torch.seed, os.urandom, secrets, the clock)"
_OTHERS = "threads or other processes"
_SOURCES = {
    Cause.INITIAL_WEIGHTS: f"weights drawn from {_UNSEEDED}, or loaded from a file that changes",
    Cause.BATCH: f"data or its order drawn from {_UNSEEDED}, from {_OTHERS}, or from outside",
    Cause.RNG: f"a generator reseeded from {_UNSEEDED}",
    Cause.FORWARD: f"noise drawn from {_UNSEEDED}, {_OTHERS}, or a nondeterministic operator",
    Cause.GRADIENT: "a nondeterministic operator in the backward pass",
    Cause.LR: "a schedule that depends on the clock",
}


@dataclass(frozen=True)
class Noise:
    printed: frozenset[str] = frozenset()  # the keys of the outputs that vary, as timings do
    differences: tuple[Difference, ...] = ()  # everything else that varies, the earliest first
    explanation: str = ""  # describes `differences`, to follow "it does not repeat: "

    @property
    def first(self) -> Difference | None:
        return self.differences[0] if self.differences else None

    @property
    def training_repeats(self) -> bool:
        return not self.differences

    def comes_after(self, difference: Difference) -> bool:
        """Whether this difference arose while the script was still reproducible."""
        return self.first is None or difference.order < self.first.order

    @classmethod
    def between(cls, run: Run, rerun: Run, *, exact: bool = True) -> "Noise":
        if not (outcome := rerun.trace.outcome).completed:
            failure = Difference(0, Cause.CRASH, "how the run ends", "completed", ending(outcome))
            explanation = f"a second run {ending(outcome)}{last_words(rerun.trace)}"
            return cls(frozenset(), (failure,), explanation)
        printed, outputs = noisy_outputs(run, rerun), (Ignored.PRINTED, Ignored.CHECKPOINT)
        differences = compare(run, rerun, exact=exact, ignore=outputs).differences
        if not differences:
            return cls(printed)
        first = differences[0]
        where = f", on rank {first.ranks[0]}" if first.ranks else ""
        explanation = (
            f"two runs with the same seed differ at step {first.step}, in {first.detail}{where}"
            f"\n  likely source: {_likely_source(run, rerun, first)}"
        )
        return cls(printed, tuple(differences), explanation)


def _likely_source(run: Run, rerun: Run, first: Difference) -> str:
    for a, b in zip(run.of_all_ranks(Seed), rerun.of_all_ranks(Seed), strict=False):
        if a.value != b.value:
            return f"the seed that is set at {line_of(a.stack)} changes from run to run"
    source = _SOURCES.get(first.cause, f"{_OTHERS}, or a decision that depends on {_UNSEEDED}")
    return source + (f", near {first.old_site.place}" if first.old_site else "")
