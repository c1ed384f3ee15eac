"""List the files that a run wrote, and pair each with the same file of another run."""

import math
import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from buglab.analysis.printed_lines import Line
from buglab.analysis.run import Run
from buglab.comparison.contents import columns_in, table_in
from buglab.trace.events import Checkpoint, Forward, LoggedScalar, Printed, Read
from buglab.trace.model import (
    OTHER_OUTPUT,
    RETURNED,
    TENSORBOARD_LOGS,
    Contents,
    Fingerprint,
    Write,
)

IN_MEMORY, LOADED = "memory", "<loaded>"
# Once the runs round differently, a tensor that is nearly zero is all rounding error. So a gap is
# divided by at least this share of the norm of the whole file.
_LEAST_SHARE = 0.03


@dataclass(eq=False)
class File:
    path: str
    write: Write
    text: str | None = None
    read: Contents | None = None  # what the job read from it, if its text is not kept
    is_deleted: bool = False
    is_summary: bool = False  # only the probe's sums of the saved tensors are known

    @cached_property
    def table(self) -> Contents | None:
        """The contents by key, or None for plain text."""
        return self.read if self.text is None else table_in(self.path, self.text)

    @cached_property
    def contents(self) -> Contents:
        return self.table or columns_in(self.text or "")

    @cached_property
    def lines(self) -> list[Line]:
        rows = filter(None, map(str.strip, (self.text or "").splitlines()))
        return [Line(self.write.step, row, self.write.stack, self.name) for row in rows]

    @cached_property
    def family(self) -> str:
        """The path with its numbers masked, since they may be a date, a step or a score."""
        return re.sub(r"\d[\d.]*\d|\d", "0", self.path)

    @cached_property
    def name(self) -> str:
        """The base name of `family`, which is the same in every run whatever its folder is."""
        return os.path.basename(self.family)

    @cached_property
    def least_norm(self) -> float:
        arrays = (each for column in self.contents.arrays.values() for each in column)
        return _LEAST_SHARE * math.hypot(*(each.norm for each in arrays if not each.is_discrete))

    def key(self, column: str, row: int | None = None) -> str:
        return f"{self.name}: {column}" + ("" if row is None else f" (row {row})")

    @property
    def is_text(self) -> bool:
        return self.read is None or self.read.is_text


def files_of(run: Run) -> list[File]:
    """The files of a whole job, in the order of their steps."""
    trace, files = run.trace, []
    in_folder = {os.path.dirname(path): write for path, write in trace.writes.items()}
    for path in sorted(trace.files.keys() | trace.contents.keys()):
        # A write by native code is not observed. Take the step of a file in the same folder.
        beside = in_folder.get(os.path.dirname(path) or "/", Write(trace.steps))
        write = trace.writes.get(path) or Write(beside.step)
        if write.is_log or path in (RETURNED, OTHER_OUTPUT, TENSORBOARD_LOGS):
            write = replace(write, step=trace.steps, is_log=path != RETURNED)
        text, read = trace.files.get(path), trace.contents.get(path)
        files.append(File(path, write, text, read, path in trace.deleted))
    files += _summaries(run, files)
    return sorted(files, key=lambda file: file.write.step)


def _summaries(run: Run, files: Sequence[File]) -> Iterable[File]:
    """The checkpoints that were not read from a file, and the last weights that were loaded."""
    names = {os.path.basename(file.path) for file in files}
    stacks = {file.write.stack for file in files if not file.is_text} - {()}
    found = {}
    for event in run.of_all_ranks(Checkpoint):
        is_save = event.action == "save"
        if event.contents is None or (is_save and (event.name in names or event.stack in stacks)):
            continue
        digest, size, total, squares = event.contents
        sums = total / math.sqrt(size or 1), math.sqrt(squares)
        contents = Contents(
            {key: (repr(value),) for key, value in sorted(event.scalars.items())},
            {"": (Fingerprint((size,), digest, norm=sums[1], projections=sums),)},
        )
        path = (event.name or IN_MEMORY) if is_save else LOADED
        found[path] = File(path, Write(event.step, event.stack, True), None, contents, False, True)
    return found.values()


def paired(
    old: Sequence[File], new: Sequence[File], holds: Callable[[File, File], bool] | None = None
) -> dict[File, File]:
    """Pair files one to one. `holds` says whether a renamed file has the same contents."""
    pairs: dict[File, File] = {}

    def groups(key: Callable[[File], Hashable]) -> Iterator[tuple[list[File], list[File]]]:
        taken, sides = {*pairs, *pairs.values()}, defaultdict[Hashable, list[list[File]]](list)
        for side, files in enumerate((old, new)):
            for file in (file for file in files if file not in taken):
                sides.setdefault(key(file), [[], []])[side].append(file)
        return ((mine, theirs) for mine, theirs in sides.values() if mine and theirs)

    def pair_by(key: Callable[[File], Hashable], *, if_alone: bool = False) -> None:
        for mine, theirs in groups(key):
            if not if_alone or sum(key(file) == key(mine[0]) for file in (*old, *new)) == 2:
                pairs.update(zip(mine, theirs, strict=False))

    def pair_equals(key: Callable[[File], Hashable]) -> None:
        for mine, theirs in groups(key) if holds else ():
            for file in mine:
                if found := next((each for each in theirs if holds and holds(file, each)), None):
                    pairs[file] = found
                    theirs.remove(found)

    pair_by(lambda file: (file.path, file.write.step))
    pair_equals(lambda file: (file.family, file.write.step))
    pair_by(lambda file: (file.family, file.write.step))
    pair_by(lambda file: file.path)
    pair_equals(lambda file: file.path == LOADED)
    pair_by(lambda file: (os.path.basename(file.path), file.write.step))
    pair_by(lambda file: file.name, if_alone=True)
    if holds is None:  # two runs of one script, which may draw its names at random
        pair_by(lambda file: (file.write.stack, file.write.step))
    return pairs


class Frequencies:
    """Tells a history, which has fewer rows if logged less often, from a table that lost rows."""

    def __init__(self, old: Run, new: Run) -> None:
        self._runs = old, new

    def explain(self, file: File, old_rows: int, new_rows: int) -> bool:
        """Whether the row counts follow the number of steps, evaluations or printed lines."""
        if old_rows == new_rows or not (old_rows and new_rows):
            return False
        before, after = (
            Counter(sum(step <= file.write.step for step in steps) for steps in side)
            for side in self._steps
        )
        once_a_step = file.write.step in (old_rows, new_rows)
        return once_a_step or old_rows in before - after or new_rows in after - before

    @cached_property
    def _steps(self) -> list[list[set[int]]]:
        """For each side, the steps in which each call site evaluated, read or showed a value."""
        sides = []
        for run in self._runs:
            steps = defaultdict(set)
            for event in run.trace.events:
                if isinstance(event, Forward | Read | Printed | LoggedScalar):
                    kind = Line(0, event.text).template if isinstance(event, Printed) else ""
                    steps[id(event.stack), type(event), getattr(event, "tag", kind)].add(event.step)
            sides.append(list(steps.values()))
        return sides
