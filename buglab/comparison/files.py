"""Compare the files that two runs write. NEW must write each of OLD's, with all that it held."""

import itertools
import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from buglab.analysis.printed_lines import Line, excerpt
from buglab.analysis.run import Run
from buglab.analysis.wording import count
from buglab.comparison.contents import (
    array_gap,
    arrays_at,
    as_number,
    described,
    folded,
    is_folded,
    keyed_like,
)
from buglab.comparison.difference import NOTHING, Cause, Difference, Mismatch, Shown, between
from buglab.comparison.precision import Tolerance, gap
from buglab.comparison.printed import line_mismatches
from buglab.comparison.series import Value, agree, column_values, row_clash, series_clash
from buglab.comparison.settings import SettingChanges
from buglab.comparison.written_files import LOADED, File, Frequencies, files_of, paired
from buglab.trace.events import Checkpoint
from buglab.trace.model import RETURNED, Contents
from buglab.trace.sites import innermost

_MOST_FLIPPED = 0.1  # the largest share of predictions that rounding is taken to flip


class FileComparison:
    def __init__(
        self,
        runs: tuple[Run, Run],
        tolerances: tuple[Tolerance, Tolerance],
        noisy: Collection[str],
        steady: Collection[str],
        *,
        has_rounded: bool,
    ) -> None:
        """`tolerances` are those for single numbers, and for arrays."""
        self._runs, (self._number_at, self._array_at) = runs, tolerances
        self._noisy, self._steady, self._has_rounded = noisy, steady, has_rounded
        self._settings, self._frequencies = SettingChanges(*runs), Frequencies(*runs)
        self.added: list[str] = []

    def mismatches(self) -> Iterator[Mismatch]:
        old, new = map(files_of, self._runs)
        loads = {sum(e.action == "load" for e in run.of(Checkpoint)) for run in self._runs}
        if len(loads) > 1:
            old, new = ([file for file in side if file.path != LOADED] for side in (old, new))
        pairs = paired(old, new, self._has_same_contents)
        kept = {a: b for a, b in pairs.items() if a.is_deleted or not b.is_deleted}
        latest = {a.family: a.write.step for a in old if a in kept}
        self.added = sorted(file.path for file in {*new} - {*pairs.values()})
        for file in (file for file in old if self._array_at(file.write.step) is not None):
            if file in kept:
                yield from self._between(file, kept[file])
            # An earlier file of a series may be missing, as when NEW saves checkpoints less often.
            elif latest.get(file.family, -1) <= file.write.step:
                may_go = file.name in self._steady and self._settings.may_go(file)
                lost = _difference(file, None, "", ("written", NOTHING))
                yield Mismatch(file.name, lost, is_setting=may_go)

    def _has_same_contents(self, a: File, b: File) -> bool:
        return all(each.key in self._noisy or each.is_setting for each in self._between(a, b))

    def _between(self, a: File, b: File) -> Iterator[Mismatch]:
        if a.text is not None and a.text == b.text:
            return
        in_lines = self._in_log if a.write.is_log else self._in_text
        is_lenient = a.write.is_log or self._settings.is_librarys(a)
        for each in (self._in_columns if a.table or b.table else in_lines)(a, b):
            is_setting = each.key in self._steady and (each.is_setting or is_lenient)
            yield each._replace(is_setting=is_setting)

    def _in_log(self, a: File, b: File) -> Iterator[Mismatch]:
        lines = [replace(line, step=a.write.step, source=a.name) for line in b.lines]
        for each in line_mismatches(a.lines, lines, self._number_at, {*self._noisy, *self._steady}):
            values = each.difference.old, each.difference.new
            yield each._replace(difference=_difference(a, b, "a line of", values))

    def _in_text(self, a: File, b: File) -> Iterator[Mismatch]:
        """Every old line must remain, in order. A file of results may gain lines of a new kind."""
        kinds = {line.words for line in a.lines} & {line.words for line in b.lines}
        old, new = ([line for line in file.lines if line.words in kinds] for file in (a, b))
        if self._frequencies.explain(a, len(old), len(new)):
            yield from self._in_log(a, b)
            return
        if len(old) != len(new):
            lengths = [count(len(file.lines), "line") for file in (a, b)]
            yield Mismatch(a.name, _difference(a, b, "the length of", lengths))
        lost, added = ([line for line in file.lines if line.words not in kinds] for file in (a, b))
        for mine, theirs in (*zip(old, new, strict=False), *itertools.zip_longest(lost, added)):
            texts = [excerpt(line.text) if line else NOTHING for line in (mine, theirs)]
            for key in self._changed_keys(a, mine, theirs):
                is_setting = self._settings.explain_line(mine, theirs, self._noisy)
                found = _difference(a, b, "a line of", texts)
                yield Mismatch(key, found, True, is_setting, is_discrete="." not in texts[0])

    def _changed_keys(self, file: File, old: Line | None, new: Line | None) -> list[str]:
        if old is None:  # only a file without results, such as a list of labels, may not grow
            return [file.name] * (file.name in self._steady or not self._steady)
        if new is not None and old.text.split() == new.text.split():
            return []
        tolerance = self._number_at(file.write.step) or 0.0
        theirs = [Value(token, tolerance) for token in (new.tokens if new else ())]
        rest, changed = iter(theirs), []
        own = [index for index in range(len(old.tokens)) if old.key(index) not in self._noisy]
        for index in own:
            candidates = [theirs[index]] if len(theirs) == len(old.tokens) else rest
            if not any(agree(Value(old.tokens[index], tolerance), each) for each in candidates):
                changed.append(old.key(index))
                rest = iter(theirs)
        if changed or not new or len(own) < len(old.tokens):
            return changed
        # Every old token is still there. Other punctuation or more data is a change all the same.
        has_grown = len(new.words) > len(old.words) and {*new.words} == {*old.words}
        is_data = file.name in self._steady and len(new.words) > len(old.words)
        return [file.name] * (has_grown or is_data or new.tokens == old.tokens)

    def _in_columns(self, a: File, b: File) -> Iterator[Mismatch]:
        old, new = a.contents, b.contents
        if a.is_deleted:  # nothing can read it after the run, so its keys may be renamed
            new = keyed_like(old, new)
        if is_folded(old) != is_folded(new):
            old, new = folded(old), folded(new)
        changed = [key for key in old.cells if old.cells[key] != new.cells.get(key)]
        lengths = ((len(old.cells[key]), len(new.cells.get(key, ()))) for key in changed)
        is_series = a.write.is_log or any(self._frequencies.explain(a, *pair) for pair in lengths)
        settings = self._settings.explained_keys(a, b, changed)
        kept = {part for key in (*new.cells, *new.arrays) for part in _parents(key)}
        for key in (*old.arrays, *sorted(changed)):
            if key not in new.cells and key not in new.arrays:
                if is_series and a.is_deleted and key in old.cells and "[]" in key:
                    continue  # an early checkpoint that was deleted may have an empty history
                whole = next((part for part in _parents(key) if part not in kept), key)
                found = _difference(a, b, whole and f"{whole!r} in", ("present", NOTHING))
                yield Mismatch(a.key(key), found, is_setting=key in settings)
                continue
            if key in old.arrays or key in new.arrays:
                yield from self._in_arrays(a, b, key, old, new)
            if key in old.cells and key in new.cells:
                for each in self._in_cells(a, b, key, new.cells[key], is_series):
                    yield each._replace(is_setting=key in settings)

    def _in_cells(
        self, a: File, b: File, key: str, cells: Sequence[str], is_series: bool
    ) -> Iterator[Mismatch]:
        tolerance = self._number_at(a.write.step) or 0.0
        old, new = (column_values(side, tolerance) for side in (a.contents.cells[key], cells))
        if not (clash := (series_clash if is_series else row_clash)(old, new)):
            return
        rows = [n for n, pair in enumerate(zip(old, new, strict=False), 1) if not agree(*pair)]
        is_as_long, output = len(old) == len(new), a.key(key)
        if is_as_long and (results := self._result_rows(a, key, rows)):
            rows, output = results, a.key(key, results[0])
            clash = old[rows[0] - 1], new[rows[0] - 1]
        where = [
            f" in row {rows[0]:,}" * (len(old) > 1) if is_as_long else f", of {len(side):,} rows"
            for side in (old, new)
        ]
        values = [(excerpt(v.text) if v else "none") + w for v, w in zip(clash, where, strict=True)]
        is_discrete = (
            is_as_long and len(rows) <= _MOST_FLIPPED * len(old) and "." not in old[0].text
        )
        found = _difference(a, b, key and f"{key!r} in", values)
        yield Mismatch(output, found, is_discrete=is_discrete)

    def _result_rows(self, file: File, key: str, rows: list[int]) -> list[int]:
        """If only some rows of a column are noisy, those of `rows` that hold results."""
        every = range(1, len(file.contents.cells[key]) + 1)
        if not any(file.key(key, row) in self._noisy for row in every):
            return []
        excused = {*self._noisy, *self._steady}
        return [row for row in rows if file.key(key, row) not in excused]

    def _in_arrays(
        self, a: File, b: File, key: str, old: Contents, new: Contents
    ) -> Iterator[Mismatch]:
        subject, tolerance = key and f"{key!r} in", self._array_at(a.write.step) or 0.0
        mine, theirs = arrays_at(old, key), arrays_at(new, key)
        if len(mine) != len(theirs):
            counts = [count(len(side), "array") for side in (mine, theirs)]
            yield Mismatch(a.key(key), _difference(a, b, subject, counts))
        if a.is_summary:  # sums differ little between the weights of two steps
            tolerance *= (a.write.step == b.write.step) * (1 if self._has_rounded else 0.05)
        for x, y in zip(mine, theirs, strict=False):
            size = array_gap(x, y, a.least_norm * self._has_rounded)
            if size > (0.0 if x.is_discrete else tolerance) or (
                a.is_summary and not tolerance and x.digest != y.digest
            ):
                is_discrete = not x.projections or (x.is_discrete and size**2 <= _MOST_FLIPPED)
                is_unread = not (key or x.projections or self._settings.is_librarys(a))
                found = replace(_difference(a, b, subject, described(x, y)), shown=Shown.DIGESTS)
                yield Mismatch(a.key(key), found, is_discrete=is_discrete, is_unread=is_unread)
                return


def _parents(key: str) -> Iterator[str]:
    return itertools.accumulate(key.split("."), "{}.{}".format)


def saved_gaps(run: Run, other: Run, noisy: Collection[str]) -> Iterator[tuple[int, float]]:
    """The step and the gap of each array of floats that both runs save after one update."""
    for a, b in paired(files_of(run), files_of(other)).items():
        for key, arrays in a.contents.arrays.items() if a.write.step == b.write.step else ():
            for x, y in zip(arrays, b.contents.arrays.get(key, ()), strict=False):
                size = array_gap(x, y, a.least_norm)
                if size < math.inf and not x.is_discrete and a.key(key) not in noisy:
                    yield a.write.step, size


def largest_cell_gap(run: Run, other: Run, noisy: Collection[str]) -> float:
    """The smallest tolerance under which the decimal numbers in two runs' tables agree."""
    gaps = [0.0]
    for a, b in paired(files_of(run), files_of(other)).items():
        for key, cells in a.contents.cells.items() if a.table else ():
            theirs = b.contents.cells.get(key, ())
            if len(cells) == len(theirs) and a.key(key) not in noisy:
                for x, y in zip(column_values(cells, 1.0), theirs, strict=True):
                    gaps += [gap(as_number(x.text), as_number(y)) / x.tolerance] * ("." in y)
    return max(filter(math.isfinite, gaps))


def _difference(a: File, b: File | None, subject: str, values: Sequence[str]) -> Difference:
    detail = f"{subject or 'what is saved in'} {a.path}"
    if a.path in (LOADED, RETURNED):
        detail = (
            "the checkpoint that is loaded" if a.path == LOADED else "what the function returns"
        )
    sites = innermost(a.write.stack), innermost(b.write.stack) if b else None
    step = max(a.write.step, b.write.step if b else 0)
    return between(step, Cause.PRINTED if a.is_text else Cause.CHECKPOINT, detail, values, sites)
