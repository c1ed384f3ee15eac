"""What changed between the two sides of a diff: code, files that the script read, libraries."""

import functools
import os
import posixpath
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from buglab.commands.details import Edit, EditedLine, Location
from buglab.commands.diff.sides import Live, Side
from buglab.commands.presenting import shown_file
from buglab.execution.job import Job, Link
from buglab.source.formats import format_of
from buglab.source.hunks import FileChange, Patch
from buglab.source.versions import (
    Replacement,
    Text,
    Version,
    file_digest,
    read_digests,
    replacements,
)
from buglab.trace.model import Trace

CONTEXT = 2  # lines around an edit
_MOST_LINES = 14  # of one edit
_MOST_TEXT_BYTES = 2**17  # a larger input file is data, and is compared as a whole
_IMPORT = re.compile(r"^[ \t]*(?:from +(\.*)([\w.]*) +)?import +(\([^)]*|[^\n#;]+)", re.MULTILINE)
_LIBRARY = "<library>/"  # before a library's file, among a baseline's line digests


@dataclass(eq=False)
class ChangedFile(FileChange):
    """Against a baseline only `new` is known, and `changes` come from the digests of lines."""

    changes: Sequence[Replacement] = ()  # to the lines that can change a run
    old_text: Mapping[int, str] = field(default_factory=dict)

    @property
    def is_library(self) -> bool:
        return os.path.isabs(self.name)


def line_digests(job: Job, trace: Trace) -> dict[str, str]:
    """What a baseline keeps of the code that ran, so that later edits can be found."""
    paths = {name: name for name in code_names(job, trace)}
    paths |= {_LIBRARY + name: path for name, path in trace.library_files.items()}
    versions = {key: _version(name, job.contents_of(name)) for key, name in paths.items()}
    return {key: version.stored_digests for key, version in versions.items() if version}


def code_names(job: Job, trace: Trace | None = None) -> list[str]:
    """The user's code that ran, the script first."""
    script = os.path.relpath(job.target.file, job.target.project.root).replace(os.sep, "/")
    return list(dict.fromkeys([script, *(trace.user_files if trace else ())]))


def imported_names(job: Job, start: Iterable[str]) -> list[str]:
    """`start`, and the project's modules that its import statements lead to, run or not."""
    root, names = job.target.project.root, list(start)
    searched = [job.target.file.parent, job.target.cwd, root, root / "src"]
    folders = list(dict.fromkeys(os.path.relpath(folder, root) for folder in searched))
    tried = set(names)
    for name in names:
        for level, module in _imports(name, job.contents_of(name) or b""):
            for folder in [posixpath.join(name, *[".."] * level)] if level else folders:
                path = posixpath.normpath(f"{folder}/{module}")
                for file in (f"{path}.py", f"{path}/__init__.py"):
                    if file not in tried and not file.startswith(".."):
                        tried.add(file)
                        if (
                            job.files.get(file, os.path.isfile(f"{root}/{file}") or None)
                            is not None
                        ):
                            names.append(file)
    return names


@functools.lru_cache(maxsize=1024)
def _imports(name: str, data: bytes) -> list[tuple[int, str]]:
    """The level and the path of each module that the file may import. Parsing would take long."""
    try:
        source = format_of(name, data).text
    except (SyntaxError, ValueError):
        return []
    found: list[tuple[int, str]] = []
    for dots, package, imported in _IMPORT.findall(source):
        for word in re.findall(r"[\w.]+|\*", imported):
            parts = f"{package}.{word}".lstrip(".").split(".")
            found += ((len(dots), "/".join(parts[:n])) for n in range(1, len(parts) + 1))
    return list(dict.fromkeys(found))


def changed_code(
    old: Side, new: Live, old_names: Sequence[str], names: Sequence[str]
) -> Iterator[ChangedFile]:
    """Pair these files of the two sides, each list led by its script, and compare them."""
    if not isinstance(old, Live):
        stored = old.run.trace.line_digests
        old_names = [name for name in stored if not name.startswith(_LIBRARY)]
    if not old_names:
        return
    for name, old_name in _counterparts(names, old_names).items():
        data = new.job.contents_of(name)
        if not isinstance(old, Live):
            yield from _against_digests(name, data, old.run.trace, old_name or "")
            continue
        if old_name is None and name in old.job.files:
            old_name = name
        was = old.job.contents_of(old_name) if old_name else None
        if was != data and (version := _version(name, data)):
            previous = _version(old_name or name, was)
            changes = list(replacements(previous.code if previous else {}, version.code))
            text = previous.text if previous else {}
            yield ChangedFile(name, was, data, previous, version, changes, text)


def changed_inputs(old: Side, new: Live, before: Trace, after: Trace) -> Iterator[ChangedFile]:
    """The files other than code that both runs read, and found different."""
    old_script = code_names(old.job)[0] if isinstance(old, Live) else before.setup.target
    script = code_names(new.job)[0]
    pairs = _counterparts([script, *after.input_files], [old_script, *before.input_files])
    for name, old_name in pairs.items():
        if name == script or old_name is None:
            continue
        is_tracked_change = isinstance(old, Live) and name in old.job.files
        if before.input_files[old_name] == after.input_files[name] and not is_tracked_change:
            continue
        data = new.job.contents_of(name)
        was = old.job.contents_of(old_name) if isinstance(old, Live) else None
        previous, text = _text(old_name, was), _text(name, data)
        if previous and text:
            changes = list(replacements(previous.code, text.code))
            yield ChangedFile(name, was, data, previous, text, changes, previous.text)
        else:
            yield ChangedFile(name, was, data, changes=[Replacement((), (), 0)])


def changed_libraries(before: Trace, after: Trace) -> Iterator[ChangedFile]:
    """The libraries' files that differ from what a baseline holds of them."""
    for name, path in after.library_files.items():
        library = name.partition("/")[0]
        is_upgraded = before.libraries.get(library) != after.libraries.get(library)
        is_known = _LIBRARY + name in before.line_digests
        if is_known or (is_upgraded and library in before.libraries):
            for file in _against_digests(path, Path(path).read_bytes(), before, _LIBRARY + name):
                if not is_known:  # it has changed in some way, and the baseline cannot say where
                    file.changes = ()
                yield file


def changed_files(old: Side, new: Live, before: Trace, after: Trace) -> list[ChangedFile]:
    """The user's files that the runs used, and that differ."""
    old_names = code_names(old.job, before) if isinstance(old, Live) else ()
    code = changed_code(old, new, old_names, code_names(new.job, after))
    return [*code, *changed_inputs(old, new, before, after)]


def patch_between(old: Live, new: Live, used: Sequence[ChangedFile]) -> Patch:
    """What makes NEW's job of OLD's. Any other tracked change is a hunk too: native code reads."""
    names = {file.name for file in used}
    others = (
        FileChange(name, was, _in_work_tree(new.job, name))
        for name, was in old.job.files.items()
        if name not in names
    )
    return Patch([*others, *used])


def _in_work_tree(job: Job, name: str) -> bytes | None:
    path = job.target.project.root / name
    return Link(os.readlink(bytes(path))) if path.is_symlink() else job.contents_of(name)


def _against_digests(
    name: str, data: bytes | None, baseline: Trace, old_name: str
) -> Iterator[ChangedFile]:
    whole, digests = read_digests(baseline.line_digests.get(old_name, ""))
    version = None if whole == file_digest(data or b"") else _version(name, data)
    if version and (changes := list(replacements(digests, version.digests))):
        stacks = {id(event.stack): event.stack for event in baseline.events}.values()
        text = {s.line: s.text for stack in stacks for s in stack if s.file == old_name}
        yield ChangedFile(name, None, data, None, version, changes, text)


@functools.lru_cache(maxsize=256)
def _version(name: str, data: bytes | None) -> Version | None:
    try:
        return None if data is None else Version(name, data)
    except (SyntaxError, ValueError):
        return None


def _text(name: str, data: bytes | None) -> Text | None:
    try:
        return None if data is None or len(data) > _MOST_TEXT_BYTES else Text(name, data)
    except ValueError:
        return None


def _counterparts(new: Sequence[str], old: Sequence[str]) -> dict[str, str | None]:
    """Pair the scripts, then files at the same place beside them or in the project."""
    paired: dict[str, str | None] = dict.fromkeys(new[:1], old[0])
    for name in new[1:]:
        beside = posixpath.relpath(name, posixpath.dirname(new[0]) or ".")
        moved = posixpath.normpath(posixpath.join(posixpath.dirname(old[0]), beside))
        paired[name] = next((each for each in (moved, name) if each in old), None)
    gone = [name for name in old if name not in paired.values()]
    come = [name for name in new if paired[name] is None]
    if len(gone) == len(come) == 1:
        paired[come[0]] = gone[0]
    return paired


def neighbours(changes: Iterable[Replacement], apart: int) -> list[list[Replacement]]:
    """Group changes that have at most so many lines between them."""
    groups: list[list[Replacement]] = []
    end = -apart - 1
    for change in changes:
        if change.follows - end > apart:
            groups.append([])
        groups[-1].append(change)
        end = max((change.follows, *change.added))
    return groups


def present(
    root: Path, file: FileChange, group: Sequence[Replacement], line: int, context: int = 0
) -> Edit:
    """Some neighbouring changes to a file as an edit, which is located at `line` of NEW."""
    new, path = file.new, shown_file(root, file.name)
    if new is None or not new.text:
        return Edit(location=Location(file=path, line=None), lines=())
    old_text = file.old_text if isinstance(file, ChangedFile) else {}
    edited = file.changes if context and isinstance(file, ChangedFile) else group
    added = {number for change in edited for number in change.added}
    # A removed line stands just before the lines that took its place.
    starts = [min(change.added, default=change.follows + 1) for change in group]
    end = max(group[-1].added, default=group[-1].follows)
    rows = [
        (start, EditedLine(kind="removed", line=_shown(file.old, n), source=old_text.get(n)))
        for start, change in zip(starts, group, strict=True)
        for n in change.removed
        if old_text.get(n) != ""
    ] + [
        (n, EditedLine(kind="added" if n in added else "context", line=_shown(new, n), source=text))
        for n in range(starts[0] - context, end + context + 1)
        if (text := new.text.get(n))
    ]
    rows.sort(key=lambda row: row[0])
    middle = sum(number < line for number, _ in rows)
    first = max(0, min(middle - _MOST_LINES // 2, len(rows) - _MOST_LINES))
    line = max(line, 1)
    location = Location(
        file=path, line=_shown(new, line), cell=new.cell_of(line)[0], source=new.text[line]
    )
    return Edit(location=location, lines=tuple(row for _, row in rows[first:][:_MOST_LINES]))


def _shown(text: Text | None, line: int) -> int:
    """In a notebook, a line is counted within its cell."""
    return (text.cell_of(line)[1] if text else None) or line
