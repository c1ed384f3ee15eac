"""`diff --blame`: applying the edits to OLD one at a time, to see which of them change the run."""

import functools
import itertools
import pickle
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from typing import TypeAlias

from buglab.analysis.wording import count
from buglab.commands.details import Edit
from buglab.commands.diff import changes
from buglab.commands.diff.judging import Judged
from buglab.commands.diff.sides import Live
from buglab.comparison import Cause, Difference
from buglab.errors import CannotJudge
from buglab.execution.hardware import Gpus
from buglab.execution.job import Job
from buglab.execution.runner import Runner
from buglab.source.hunks import Hunk, Hunks, smallest
from buglab.trace.model import Trace

# A variant may hang. It gets this many times what the slower side took, but not below a floor.
_TIME_FACTOR, _LEAST_TIMEOUT = 10, 60.0
_MOST_PAIRED = 6  # edits, of which every two are also tried together

# The first difference, none, or why `diff` cannot tell.
Effect: TypeAlias = Difference | CannotJudge | None


@dataclass
class Blamed:
    """Each group of edits that changes the run, with its effect."""

    groups: list[tuple[tuple[Edit, ...], Difference | CannotJudge]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


class Remembering:
    """Runs each job once, however many comparisons ask for it. Each gets a trace of its own."""

    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._started: dict[str, Future[Trace]] = {}

    def submit(self, job: Job) -> Future[Trace]:
        if job.watch.lockstep is not None:
            return self._runner.submit(job)
        if (key := job.key()) not in self._started:
            self._started[key] = self._runner.submit(job)
        copy: Future[Trace] = Future()

        def hand_on(done: Future[Trace]) -> None:
            try:
                copy.set_result(pickle.loads(pickle.dumps(done.result())))
            except BaseException as error:
                copy.set_exception(error)

        self._started[key].add_done_callback(hand_on)
        return copy

    def gpus(self) -> Gpus:
        return self._runner.gpus()


def blame_edits(
    old: Live, new: Live, whole: Judged, judge: Callable[[Live, Live], Judged]
) -> Blamed:
    """`whole` is what `judge` made of the two sides, which differ."""
    return _Search(old, new, whole, judge).run()


class _Search:
    def __init__(
        self, old: Live, new: Live, whole: Judged, judge: Callable[[Live, Live], Judged]
    ) -> None:
        self._old, self._new, self._judge = old, new, judge
        self._symptom = whole.comparison.differences[0]
        used = changes.changed_files(old, new, whole.old.trace, whole.new.trace)
        self._patch = patch = changes.patch_between(old, new, used)
        self._real = [hunk for hunk in patch.hunks if not patch.is_cosmetic(hunk)]
        # Files that were not seen to be read are tried together, and only if something is left.
        self._singles = [hunk for hunk in self._real if hunk.file in used]
        seconds = max(whole.old.trace.seconds, whole.new.trace.seconds)
        self._timeout = min(new.job.timeout, max(_LEAST_TIMEOUT, _TIME_FACTOR * seconds))
        self._effect = functools.cache(self._compare)
        self._unedited: Live | None = None  # OLD, once it is known to be NEW without the edits
        self._guilty: dict[Hunks, Difference | CannotJudge] = {}

    def run(self) -> Blamed:
        found, none = Blamed(), frozenset[Hunk]()
        unedited = self._judged(self._old, self._side(none))
        if unedited is None:
            self._unedited = self._old
        else:
            lead = "with no edit applied, NEW's arguments or other files"
            if isinstance(unedited, CannotJudge) or unedited.cause is Cause.CRASH:
                found.notes.append(f"the edits could not be tried one at a time: {lead} do not run")
                return found
            found.notes.append(f"{lead} already change {unedited.detail} at step {unedited.step:,}")
        groups = dict.fromkeys(self._runnable(hunk) for hunk in self._singles)
        for group in sorted(groups, key=len):
            # What it needs may be guilty too, and must not hide what it does itself.
            base = self._patch.with_needs(h for each in self._guilty if each < group for h in each)
            if (effect := self._effect(base, base | group)) is not None:
                self._guilty[group] = effect
        self._clear_what_cancels()
        self._find_the_rest()

        blamed: set[Hunk] = set()
        for group, effect in self._guilty.items():
            own = group.difference(*(each for each in self._guilty if each < group))
            found.groups.append((tuple(self._edits(own)), effect))
            blamed |= own
        found.groups.sort(key=lambda pair: getattr(pair[1], "order", (float("inf"),)))
        if others := [hunk for hunk in self._singles if hunk not in blamed]:
            tried = count(len(list(self._edits(others))), "other edit" if blamed else "edit")
            found.notes.append(f"{tried} made no difference")
        return found

    def _runnable(self, hunk: Hunk) -> Hunks:
        """The hunk, with those that it needs in order to run."""
        patch, none = self._patch, frozenset[Hunk]()
        group = patch.with_needs([hunk])

        def runs(others: Iterable[Hunk]) -> bool:
            effect = self._effect(none, patch.with_needs([*group, *others]))
            is_crash = isinstance(effect, Difference) and effect.cause is Cause.CRASH
            # NEW's own crash is what is looked for.
            return not is_crash or getattr(effect, "new", "") == self._symptom.new

        if runs(()):
            return group
        return patch.with_needs(
            [*group, *smallest([h for h in patch.hunks if h not in group], runs)]
        )

    def _clear_what_cancels(self) -> None:
        """A computation that has moved is two edits, each of which changes the run by itself."""
        groups = list(self._guilty) if len(self._guilty) <= _MOST_PAIRED else []
        pairs = itertools.combinations(groups, 2)
        for hunks in [*self._blocks(self._singles, changes.CONTEXT), *(a | b for a, b in pairs)]:
            parts = [group for group in self._guilty if not group.isdisjoint(hunks)]
            together = self._patch.with_needs(itertools.chain(hunks, *parts))
            if parts and self._effect(frozenset(), together) is None:
                for part in parts:
                    del self._guilty[part]

    def _find_the_rest(self) -> None:
        """Find edits that change the run only together, until the guilty ones add up to NEW."""
        while True:
            base = frozenset[Hunk]().union(*self._guilty)
            rest = [hunk for hunk in self._real if hunk not in base]

            def effect_of(hunks: Iterable[Hunk], base: Hunks = base) -> Difference | None:
                effect = self._effect(base, base | self._patch.with_needs(hunks))
                return effect if isinstance(effect, Difference) else None

            if not rest or (whole := effect_of(rest)) is None:
                return

            def suffice(hunks: Iterable[Hunk], whole: Difference = whole) -> bool:
                return getattr(effect_of(hunks), "order", None) == whole.order

            needed = smallest(rest, suffice)
            self._guilty[self._patch.with_needs(needed) - base] = effect_of(needed) or whole

    def _compare(self, base: Hunks, variant: Hunks) -> Effect:
        return self._judged(self._side(base), self._side(variant))

    def _judged(self, base: Live, variant: Live) -> Effect:
        try:
            return self._judge(base, variant).comparison.first
        except CannotJudge as error:
            return error

    def _side(self, applied: Hunks) -> Live:
        if not applied and self._unedited is not None:
            return self._unedited
        if applied.issuperset(self._real):
            return self._new
        files, job = self._patch.files(applied), self._new.job
        job = replace(job, files=files, timeout=self._timeout, witnesses=(), witness_until=None)
        return Live(f"{self._new.label} with some edits", job)

    def _blocks(self, hunks: Iterable[Hunk], apart: int) -> Iterator[list[Hunk]]:
        """Neighbouring hunks, in the order of the patch."""
        wanted = set(hunks)
        for file in self._patch.changes:
            by_lines = {hunk.lines: hunk for hunk in file.hunks if hunk in wanted}
            for group in changes.neighbours(by_lines, apart):
                yield [by_lines[lines] for lines in group]

    def _edits(self, hunks: Iterable[Hunk]) -> Iterator[Edit]:
        root = self._new.job.target.project.root
        for block in self._blocks((hunk for hunk in hunks if hunk in self._real), 0):
            file, group = block[0].file, [hunk.lines for hunk in block]
            code = (n for lines in group for n in lines.added if file.new and n in file.new.code)
            yield changes.present(root, file, group, next(code, group[0].follows))
