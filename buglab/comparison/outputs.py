"""Decide for each output of OLD whether NEW has it, may lack it, or differs in it."""

from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace

from buglab.analysis.printed_lines import quoted, shown_lines
from buglab.analysis.run import Run
from buglab.analysis.wording import some_of
from buglab.comparison.difference import (
    NOTHING,
    Cause,
    Comparison,
    Difference,
    Ignored,
    Mismatch,
    Shown,
    between,
    site_of,
)
from buglab.comparison.files import FileComparison
from buglab.comparison.older_baselines import cut_down, is_older, too_old_for
from buglab.comparison.precision import Tolerance
from buglab.comparison.printed import line_mismatches
from buglab.comparison.settings import Configuration, possible_scores
from buglab.comparison.variation import as_keyed_in, printed_losses
from buglab.trace.model import UNREAD
from buglab.trace.ranks import Access, FileAccess

_KINDS = {Cause.PRINTED: Ignored.PRINTED, Cause.CHECKPOINT: Ignored.CHECKPOINT}


@dataclass(frozen=True)
class Outputs:
    keyed_by: Run  # the run of OLD in which the `noisy` and `steady` keys were found
    noisy: Collection[str]
    steady: Collection[str]
    ignore: Collection[Ignored]

    def differences(
        self,
        old: Run,
        new: Run,
        tolerances: tuple[Tolerance, Tolerance],
        result: Comparison,
        *,
        are_alike: bool = True,
    ) -> list[Difference]:
        """Return the first difference of each cause, and note in `result` what was not compared.

        `tolerances` are those for single numbers and for arrays. If the runs do not train the same
        (`are_alike`), only what both print before they diverge is compared.
        """
        if set(_KINDS.values()) <= set(self.ignore):
            return []
        if UNREAD in old.trace.files | new.trace.files:
            result.unverified.append("the files that it wrote, which buglab failed to read")
        noisy, steady = (as_keyed_in(old, self.keyed_by, k) for k in (self.noisy, self.steady))
        older, newer = sorted((old, new), key=lambda run: run.trace.format)
        if is_older(older):
            result.uncompared += too_old_for(newer, older)
            old, new = cut_down(old, older), cut_down(new, older)
        doubtful = steady & _possible_scores(old, new) if steady else set()
        steady -= doubtful
        is_resized = len(old.ranks) != len(new.ranks)
        excused = (
            noisy | steady | (printed_losses(old) & printed_losses(new) if is_resized else set())
        )
        by_rank = list(_printed_by_rank(old, new, tolerances[0], excused))
        found = [each._replace(is_setting=each.key in excused) for r in by_rank for each in r]
        files = FileComparison(
            (old, new), tolerances, noisy, steady, has_rounded=not result.weights_identical
        )
        if not are_alike:
            found = [each for each in found if each.difference.new != NOTHING and each.is_sure]
        elif old.trace.steps == new.trace.steps or (old.ran_to_its_end and new.ran_to_its_end):
            found += files.mismatches()
            if not is_resized and (racing := _more_writers(old, new)):
                found.insert(0, Mismatch("", racing))
        elif written := [*old.trace.files, *old.trace.contents]:
            result.uncompared.append(f"{some_of(written)}, as the runs stopped at other updates")

        named: dict[str, list[str]] = defaultdict(list)
        counted: dict[Cause, list[Difference]] = defaultdict(list)
        for each in (each for each in found if _KINDS[each.difference.cause] not in self.ignore):
            difference, name = each.difference, each.name or each.difference.detail
            is_lost = difference.new == NOTHING and difference.cause is Cause.PRINTED
            has_drifted = (
                not result.weights_identical and each.is_discrete and each.key not in steady
            )
            hint = f"(--ignore {_KINDS[difference.cause]})"
            if each.key in noisy and each.is_unread:
                why = "which changes on every run, in a format that buglab cannot read"
                result.unverified.append(f"{name}, {why} {hint}")
            elif each.key in noisy:
                named["what varies between two runs of one script"].append(name)
            elif each.is_setting:
                named["what differs, but does not depend on the weights"].append(name)
            elif is_older(old) and is_lost:
                named["what NEW no longer prints (the baseline is too old to judge)"].append(name)
            elif each.key in doubtful:
                why = "which differs, and may be a result too coarse to react to scrambled weights"
                result.unverified.append(f"{name}, {why} {hint}")
            elif why := _doubt(each, by_rank if is_resized else [], has_drifted):
                result.unverified.append(f"{name}, {why} {hint}")
            else:
                counted[difference.cause].append(difference)
        if are_alike and not counted:
            named["what only the new run has"] = [*_added_lines(old, new), *files.added]
            result.uncompared += (f"{what}: {some_of(n, 2)}" for what, n in named.items() if n)
        return list(map(_first, counted.values()))


def _possible_scores(old: Run, new: Run) -> set[str]:
    """A count matters only in a line that NEW still has, since rewording often drops a total."""
    before, after = (possible_scores(run, Configuration(run.trace)) for run in (old, new))
    return {key for key, is_fraction in before.items() if is_fraction} | after.keys()


def _first(differences: list[Difference]) -> Difference:
    first = min(differences, key=lambda each: (each.step, each.new == NOTHING))
    ranks = (rank for each in differences if each.step == first.step for rank in each.ranks)
    return replace(first, ranks=tuple(dict.fromkeys(ranks)))


def _printed_by_rank(
    old: Run, new: Run, tolerance_at: Tolerance, excused: Collection[str]
) -> Iterator[list[Mismatch]]:
    """Compare each of NEW's ranks with OLD. A line may move from one rank to another."""
    after, is_resized = [shown_lines(rank) for rank in new.ranks], len(old.ranks) != len(new.ranks)
    for rank, lines in enumerate(after):
        own = old if is_resized else old.ranks[rank]
        elsewhere = [line for others in after if others is not lines for line in others]
        # A final evaluation that NEW leaves out takes its result with it, whatever NEW's period.
        steps = [{each.step for each in run.evaluations} for run in (own, new.ranks[rank])]
        is_lost = own.ran_to_its_end and own.trace.steps in steps[0] - steps[1]
        final_step = own.trace.steps if is_lost else None
        found = line_mismatches(
            shown_lines(own), lines, tolerance_at, excused, elsewhere, final_step
        )
        ranks = (rank,) if new.trace.peers else ()
        yield [each._replace(difference=replace(each.difference, ranks=ranks)) for each in found]


def _doubt(mismatch: Mismatch, by_rank: list[list[Mismatch]], could_be_rounding: bool) -> str:
    """Why this mismatch does not prove a change. `by_rank` is for jobs of different sizes."""
    difference = mismatch.difference
    if not mismatch.is_sure:
        return "which the two runs never report after the same update"
    if could_be_rounding:
        return "which differs, but perhaps only through rounding"
    # A number that all ranks print, a missing file and saved tensors cannot be one rank's share.
    is_shared = all(
        any((each.key, each.difference.new) == (mismatch.key, difference.new) for each in rank)
        for rank in by_rank
    )
    is_whole = not difference.ranks and (
        difference.new == NOTHING or difference.shown is Shown.DIGESTS
    )
    if not by_rank or is_whole or (is_shared and len(by_rank) > 1):
        return ""
    return f"which is now {difference.new[:80]!r} and may be one rank's share of the whole"


def _added_lines(old: Run, new: Run) -> Iterator[str]:
    """The first line of each statement that only NEW has, if it shows a number."""
    before, after = (
        [line for rank in run.ranks for line in shown_lines(rank)] for run in (old, new)
    )
    known = {each for line in before for each in (line.template, line.site and line.site.text)}
    added = {
        line.stack: line for line in reversed(after) if line.numbers and line.template not in known
    }
    return (
        quoted(line, 0) for line in added.values() if not (line.site and line.site.text in known)
    )


def _more_writers(old: Run, new: Run) -> Difference | None:
    """Find a file that more ranks write than before, so that a race decides its contents."""
    before, after = _writers(old), _writers(new)
    for name, saves in after.items():
        if 0 < len(before.get(name, ())) < len(saves):
            added = tuple(rank for rank in saves if rank not in before[name])
            save, counts = saves[added[0]], (str(len(w[name])) for w in (before, after))
            sites = site_of(*before[name].values()), site_of(save)
            detail = f"the number of ranks that write {name}"
            return replace(between(save.step, Cause.CHECKPOINT, detail, counts, sites), ranks=added)
    return None


def _writers(job: Run) -> dict[str, dict[int, FileAccess]]:
    """For each file name, the ranks that write it and their first writes."""
    by_path: dict[tuple[str, int], dict[int, FileAccess]] = defaultdict(dict)
    for rank, run in enumerate(job.ranks):
        for event in run.of(FileAccess):
            if event.access in (Access.WRITE, Access.APPEND):
                by_path[event.name, event.path].setdefault(rank, event)
    return {name: each for (name, _), each in sorted(by_path.items(), key=lambda p: len(p[1]))}
