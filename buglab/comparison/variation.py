"""Classify a script's outputs by whether they change when it runs again.

An output that changes in a plain rerun is *noisy*, like a timing. One that changes only when the
weights are scrambled is a result. The rest are *steady*, like a version or a setting. Each output
has a key, which names a token in one kind of line, a column in a file, or a whole file.
"""

from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Iterator, Sequence
from difflib import SequenceMatcher

from buglab.analysis.printed_lines import MASK, Line, shown_lines
from buglab.analysis.run import Run
from buglab.comparison.series import Value, agree, series_in
from buglab.comparison.written_files import File, files_of, paired

_Seen = Iterator[tuple[str, bool]]  # an output's key, and whether it changed


def has_outputs(run: Run) -> bool:
    return any(map(shown_lines, run.ranks)) or bool(files_of(run))


def noisy_outputs(run: Run, rerun: Run) -> frozenset[str]:
    """The keys of the outputs that change or are missing in a rerun."""
    seen = list(_compared(run, rerun))
    lacking = {key for key, _ in _compared(run, run)} - {key for key, _ in seen}
    changed = {key for key, has_changed in seen if has_changed}
    files = {file.name for file in files_of(run)}
    return frozenset(lacking | (changed - files))


def steady_outputs(run: Run, scrambled: Run, noisy: Collection[str]) -> frozenset[str]:
    """The keys that scrambling leaves alone. A file is steady if it holds no result."""
    seen = list(_compared(run, scrambled, noisy))
    # The words of a message that needs good weights, such as "best so far", are no result.
    lines = (line for rank in run.ranks for line in shown_lines(rank))
    logs = (line for file in files_of(run) if file.write.is_log for line in file.lines)
    words = {line.key(i) for line in (*lines, *logs) for i, w in enumerate(line.words) if w != MASK}
    return frozenset((words | {key for key, _ in seen}) - {key for key, changed in seen if changed})


def printed_losses(run: Run) -> set[str]:
    """The printed numbers that are rank 0's training loss, which comparing gradients covers."""

    def is_loss(value: Value) -> bool:
        step = value.line.step if value.line else 0
        near = run.steps[max(step - 1, 0) : step + 1]
        losses = [each.loss for each in near] + [b.loss for each in near for b in each.backwards]
        shown = value._replace(tolerance=1e-6)
        return any(agree(shown, Value(f"{loss:.9f}", 0)) for loss in losses if loss is not None)

    every = series_in(shown_lines(run), lambda _: 0.0)
    return {key for key, series in every.items() if all(map(is_loss, series.values))}


def as_keyed_in(again: Run, run: Run, keys: Collection[str]) -> set[str]:
    """Extend `keys` to another run of the script, where a noisy word gives a line another key."""
    if not keys or again is run:
        return set(keys)
    found, ranks = set(keys), zip(run.ranks, again.ranks, strict=False)
    pairs = [pair for a, b in ranks for pair in _counterparts(shown_lines(a), shown_lines(b))]
    for file, other in paired(files_of(run), files_of(again)).items():
        pairs += _counterparts_in_files(file, other) if file.table is None else ()
    for mine, theirs in pairs:
        if theirs and mine.template != theirs.template:
            counted = {j for i, j in _aligned(mine, theirs) if mine.key(i) not in keys}
            found.update(theirs.key(j) for j in range(len(theirs.words)) if j not in counted)
    return found


def _compared(run: Run, other: Run, noisy: Collection[str] | None = None) -> _Seen:
    for a, b in zip(run.ranks, other.ranks, strict=False):
        yield from _in_lines(_counterparts(shown_lines(a), shown_lines(b)))
    for file, theirs in paired(files_of(run), files_of(other)).items():
        if file.table is None and theirs.table is None:
            seen = list(_in_lines(_counterparts_in_files(file, theirs)))
        else:
            seen = list(_in_columns(file, theirs, noisy))
        yield from seen
        yield file.name, any(changed and key not in (noisy or ()) for key, changed in seen)


def _counterparts(
    mine: Iterable[Line], theirs: Iterable[Line]
) -> Iterator[tuple[Line, Line | None]]:
    """Pair the lines that one call site printed in one step. The other run may have none."""
    groups: dict[Hashable, tuple[list[Line], list[Line]]] = defaultdict(lambda: ([], []))
    for side, lines in enumerate((mine, theirs)):
        for line in lines:
            groups[line.step, line.stack, line.source][side].append(line)
    for own, others in groups.values():
        if others:
            yield from _in_order(own, others)


def _counterparts_in_files(file: File, other: File) -> Iterator[tuple[Line, Line | None]]:
    if not file.write.is_log and len(file.lines) > len(other.lines):
        return zip(file.lines, [*other.lines, *[None] * len(file.lines)], strict=False)
    return _in_order(file.lines, other.lines)


def _in_order(mine: Sequence[Line], theirs: Sequence[Line]) -> Iterator[tuple[Line, Line | None]]:
    """Where the counts differ, pair the lines of each kind from the end, and then the others."""
    if len(mine) == len(theirs) and not _are_out_of_step(mine, theirs):
        yield from zip(mine, theirs, strict=True)
        return
    by_kind: dict[str, list[Line]] = defaultdict(list)
    for line in theirs:
        by_kind[line.template].append(line)
    known = {line.template for line in mine}
    others = [line for line in theirs if line.template not in known]
    for line in reversed(mine):
        if candidates := by_kind.get(line.template, others):
            yield line, candidates.pop()


def _are_out_of_step(mine: Sequence[Line], theirs: Sequence[Line]) -> bool:
    """Whether a line with numbers, such as "best so far", stands elsewhere in the other run."""
    kinds = {line.template for line in theirs if line.numbers}
    return any(
        a.template != b.template and a.template in kinds and len(a.words) != len(b.words)
        for a, b in zip(mine, theirs, strict=True)
    )


def _aligned(a: Line, b: Line) -> list[tuple[int, int]]:
    """Pair the indices of two lines' tokens, leaving out fields whose lengths differ."""
    mine, theirs = list(_fields(a)), list(_fields(b))
    pairs = list(zip(mine, theirs, strict=False))
    if len(mine) != len(theirs):
        texts = (
            [a.tokens[f.start : f.stop] for f in mine],
            [b.tokens[f.start : f.stop] for f in theirs],
        )
        blocks = SequenceMatcher(None, *texts).get_opcodes()
        spans = ((mine[start:end], theirs[other:last]) for _, start, end, other, last in blocks)
        pairs = [pair for x, y in spans if len(x) == len(y) for pair in zip(x, y, strict=True)]
    return [pair for x, y in pairs if len(x) == len(y) for pair in zip(x, y, strict=True)]


def _in_lines(pairs: Iterable[tuple[Line, Line | None]]) -> _Seen:
    for a, b in pairs:
        if b and a.text == b.text:
            yield from ((a.key(index), False) for index in range(len(a.words)))
            continue
        same = {i for i, j in _aligned(a, b) if a.tokens[i] == b.tokens[j]} if b else set()
        for field in _fields(a):
            yield from ((a.key(index), not same.issuperset(field)) for index in field)


def _fields(line: Line) -> Iterator[range]:
    """Group tokens into fields. 14:02:59 is one, since a part of it may repeat by chance."""
    start = 0
    for index in range(1, len(line.words) + 1):
        if index == len(line.words) or not _are_joined(line, index):
            yield range(start, index)
            start = index


def _are_joined(line: Line, index: int) -> bool:
    before, after = line.matches[index - 1 : index + 1]
    between = line.text[before.end() : after.start()]
    is_number = line.words[index] == MASK or after[0].strip("_T").isdigit()
    return before[0].strip("_T").isdigit() and is_number and between in ":-/"


def _in_columns(file: File, other: File, noisy: Collection[str] | None) -> _Seen:
    """A noisy column can hold results beside its timings. If only some rows change, list each."""
    old, new = file.contents, other.contents
    for key in (*old.cells, *old.arrays):
        mine, theirs = old.cells.get(key, ()), new.cells.get(key, ())
        yield file.key(key), mine != theirs or old.arrays.get(key) != new.arrays.get(key)
        if len(mine) == len(theirs) and (noisy is None or file.key(key) in noisy):
            changed = [a != b for a, b in zip(mine, theirs, strict=True)]
            if any(changed) and not all(changed):
                yield from ((file.key(key, row), each) for row, each in enumerate(changed, 1))
