"""Decide whether a value in a file only repeats the run's configuration.

The configuration is the arguments, each `name = value` in the code and in the files that the run
read, the versions of its libraries, the Git commit and the host name.
"""

import itertools
import os
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence

from buglab.analysis.printed_lines import Line
from buglab.analysis.run import Run
from buglab.comparison.contents import as_number
from buglab.comparison.written_files import File, files_of
from buglab.trace.model import COMMIT, HOST, RETURNED, Trace

_VALUE = r"""(?:["']([^"'\n]*)["']|([\w./+-]+))"""
_ASSIGNMENT = re.compile(
    rf"""(?<![\w-])([A-Za-z_][\w-]*)(?=["']?[ \t]*(?::[\w\[\]|. ]{{1,40}}=|[=:])[ \t]*{_VALUE})"""
)
_OPTION = re.compile(rf"""["']--([\w-]+)["'](?=(?:[^)]*?default\s*=\s*{_VALUE})?)""")
_WORD = re.compile(r"[\w./+-]+")
_SHORTEST_HASH = 7  # as Git abbreviates a commit
_UNSET = ("none", "true", "false")  # what an option holds that has no default, or takes no value


def settings_in(text: str) -> Iterator[tuple[str, str]]:
    for name, quoted, bare in _ASSIGNMENT.findall(text):
        yield _name(name), _value(quoted or bare)
    for name, quoted, bare in _OPTION.findall(text):
        yield from ((_name(name), _value(each)) for each in (quoted or bare, *_UNSET))


def _name(text: str) -> str:
    return "".join(f" {word}" for word in re.findall(r"[a-z\d]+", text.lower()))


def _value(text: str) -> str:
    number = as_number(text)
    return text.lower().replace("null", "none") if number is None else repr(number)


def repeated_settings(run: Run) -> list[tuple[str, str]]:
    """The settings that the run's files show. A baseline keeps no others, which may be secrets."""
    configuration = Configuration(run.trace)
    for file in files_of(run):
        for key, cells in file.table.cells.items() if file.table else ():
            configuration.has(key, cells[-1])
        for line in () if file.table else file.lines:
            configuration.has_line(line.text)
    return sorted(configuration.used)


class Configuration:
    def __init__(self, trace: Trace) -> None:
        self._names: dict[str, set[str]] = defaultdict(set)
        for name, value in trace.settings:
            self._names[value].add(name)
        options = (re.match(r"--?([A-Za-z][\w.-]*)|\+*([\w.]+)=", arg) for arg in trace.setup.args)
        self._options = {_name(found[1] or found[2]) for found in options if found}
        script = os.path.splitext(os.path.basename(trace.setup.target))[0]
        self.facts = trace.libraries | trace.environment | {"script": script}
        self._identity = {name: value for name, value in trace.settings if name in (COMMIT, HOST)}
        self.used: set[tuple[str, str]] = set()

    def has(self, key: str, value: str) -> bool:
        """Whether a setting has this value, and its name matches the end of the key."""
        last, value = _name(re.sub(r"\[\d*\]", "", key).rpartition(".")[2]), _value(value)
        names = self._names.get(value, ())
        found = [name for name in names if last and (last.endswith(name) or name.endswith(last))]
        self.used.update((name, value) for name in found)
        return bool(found) or self.is_option(key)

    def differs_only_in_identity(self, own: str, other: str) -> bool:
        """Whether `other` is this run's text `own`, but with another commit hash or host name."""

        def pattern(part: str) -> str:
            if len(part) >= _SHORTEST_HASH and self._identity.get(COMMIT, "").startswith(part):
                return "[0-9a-f]+"
            return r"[\w.-]+" if part == self._identity.get(HOST) else re.escape(part)

        host = re.escape(self._identity.get(HOST, ""))
        parts = re.split(rf"((?<![^\W_]){host}(?![^\W_])|[0-9a-f]{{{_SHORTEST_HASH},}})", own)
        return bool(self._identity and re.fullmatch("".join(map(pattern, parts)), other))

    def is_option(self, key: str) -> bool:
        return any(_name(re.sub(r"\[\d*\]", "", key)).endswith(name) for name in self._options)

    def has_line(self, text: str, but_not: str = "") -> bool:
        """Whether the line shows a setting, with a value that the line `but_not` lacks."""
        known, pairs = _WORD.findall(but_not), itertools.pairwise(_WORD.findall(text))
        return sum(self.has(name, value) for name, value in pairs if value not in known) > 0


class SettingChanges:
    """Finds the changes to OLD's files that the configuration explains. For steady values only."""

    def __init__(self, old: Run, new: Run) -> None:
        self._old, self._new = Configuration(old.trace), Configuration(new.trace)
        facts = ((was, self._new.facts.get(fact, was)) for fact, was in self._old.facts.items())
        self._changes = [(was, now) for was, now in facts if was and was != now]
        versions = old.trace.libraries.items()
        self._is_upgraded = any(new.trace.libraries.get(name, was) != was for name, was in versions)

    def is_librarys(self, file: File) -> bool:
        """Whether a library wrote the file for itself: a cache, a configuration or its version."""
        is_apart = file.write.is_early or file.path.startswith(("/", "<"))
        return not file.write.is_named and file.path != RETURNED and (is_apart or self._is_upgraded)

    def may_go(self, file: File) -> bool:
        """Whether NEW may leave the file out: it is mostly settings, temporary, or a library's."""
        if file.table is None:
            shown = [self._old.has_line(line.text) for line in file.lines]
        else:
            shown = [self._old.has(key, cells[-1]) for key, cells in file.table.cells.items()]
            shown += [False] * len(file.table.arrays)
        is_lock = not shown and not file.write.is_named
        return 2 * sum(shown) > len(shown) or file.is_deleted or is_lock or self.is_librarys(file)

    def explain_line(self, old: Line | None, new: Line | None, noisy: Collection[str]) -> bool:
        if old is None or new is None or len(old.words) != len(new.words):
            # A timing may come, go or be reworded, and so may a version.
            is_timed = old and any(old.key(index) in noisy for index in range(len(old.words)))
            if is_timed or (old is None and new and new.numbers):
                return True
        if new is None:
            return old is not None and self._old.has_line(old.text)
        was = old.text if old else ""
        return self._new.has_line(new.text, was) or self._follows(was, new.text, self._changes)

    def explained_keys(self, file: File, other: File, changed: Sequence[str]) -> set[str]:
        """The changed keys that repeat a setting, or are derived from one."""
        old, new = file.contents, other.contents
        given = {key for key, cells in old.cells.items() if self._old.has(key, cells[-1])}
        # A key may go from a mapping that is mostly settings, as `vars(args)` is.
        sizes = Counter(map(_parent, (*old.cells, *old.arrays)))
        copies = {p for p, n in Counter(map(_parent, given)).items() if 2 * n > sizes[p] > 1}
        found = {
            key for key in given.intersection(changed) - {*new.cells} if _parent(key) in copies
        }
        found |= {key for key in changed if self._old.is_option(key) or self._new.is_option(key)}
        single = (key for key in changed if len(old.cells[key]) == 1 == len(new.cells.get(key, ())))
        both = {key: (old.cells[key][0], new.cells[key][0]) for key in single}
        before, after = (sorted(pair[side] for pair in both.values()) for side in (0, 1))
        if before == after:
            return found  # the values were only swapped, as in a changed table of labels
        for key, (_, now) in both.items():
            # A library has defaults of its own, which no line of the script shows.
            if (key in given) + self._new.has(key, now) + (not file.write.is_named) >= 2:
                found.add(key)
        if found and not file.write.is_named:
            return found | both.keys()  # a library derives settings from one another
        folders = zip(file.path.split("/")[:-1], other.path.split("/")[:-1], strict=False)
        changes = [*(pair for key, pair in both.items() if key in found), *self._changes, *folders]
        return found | {key for key, pair in both.items() if self._follows(*pair, changes)}

    def _follows(self, old: str, new: str, changes: Sequence[tuple[str, str]]) -> bool:
        """Whether one of these changes, or another commit or host, turns `old` into `new`."""
        return (
            any(was and old.replace(was, now) == new for was, now in changes)
            or self._new.differs_only_in_identity(new, old)
            or self._old.differs_only_in_identity(old, new)
        )


def _parent(key: str) -> str:
    return key.rpartition(".")[0]
