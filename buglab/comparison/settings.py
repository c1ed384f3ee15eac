"""Decide whether a value in a file only repeats the run's configuration.

The configuration is the arguments, each `name = value` in the code and in the files that the run
read, the versions of its libraries, the Git commit and branch, and the host name.
"""

import itertools
import os
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence

from buglab.analysis.printed_lines import Line, shown_lines
from buglab.analysis.run import Run
from buglab.comparison.contents import as_number
from buglab.comparison.series import Series, Value, agree, series_in
from buglab.comparison.written_files import File, files_of
from buglab.trace.events import Forward, Printed
from buglab.trace.model import BRANCH, COMMIT, HOST, RETURNED, Trace

_VALUE = r"""(?:["']([^"'\n]*)["']|([\w./+-]+))"""
_ASSIGNMENT = re.compile(
    rf"""(?<![\w-])([A-Za-z_][\w-]*)(?=["']?[ \t]*(?::[\w\[\]|. ]{{1,40}}=|[=:])[ \t]*{_VALUE})"""
)
_OPTION = re.compile(rf"""["']--([\w-]+)["'](?=(?:[^)]*?default\s*=\s*{_VALUE})?)""")
_WORD = re.compile(r"[\w./+-]+")
_VERSION = re.compile(r"\d+\.\d+\.\d+")
_SIZE_UNIT = re.compile(r" ?([kKMG]i?B|[KMGB])\b")
_EXPRESSION = re.compile(r"\{.*?\}|\[.*?\]|(?<=[\w)])\.\w+\([^\"']*?\)")  # inside a print call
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
    """The settings that the run's outputs show. A baseline keeps no others: they may be secrets."""
    configuration = Configuration(run.trace)
    for file in files_of(run):
        for key, cells in file.table.cells.items() if file.table else ():
            configuration.has(key, cells[-1])
        for line in () if file.table else file.lines:
            configuration.has_line(line.text)
    possible_scores(run, configuration)  # for the printed settings that it asks about
    branch = {pair for pair in run.trace.settings if pair[0] == BRANCH and files_of(run)}
    return sorted(configuration.used | branch)


class Configuration:
    def __init__(self, trace: Trace) -> None:
        self._names: dict[str, set[str]] = defaultdict(set)
        for name, value in trace.settings:
            self._names[value].add(name)
        options = (re.match(r"--?([A-Za-z][\w.-]*)|\+*([\w.]+)=", arg) for arg in trace.setup.args)
        self._options = {_name(found[1] or found[2]) for found in options if found}
        script = os.path.splitext(os.path.basename(trace.setup.target))[0]
        self.facts = trace.libraries | trace.environment | {"script": script}
        self.facts |= {name: value for name, value in trace.settings if name == BRANCH}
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


def possible_scores(run: Run, configuration: Configuration) -> dict[str, bool]:
    """The keys of the numbers that scrambling may leave alone by chance, as a coarse accuracy.

    They are shown after the model has run, hardly vary, and repeat no setting, learning rate or
    counter. Each key maps to whether the number is a fraction, and not a count.
    """
    rates = {rate for step in run.steps for rate in step.lrs}

    def is_score(texts: Collection[str], names: Collection[str]) -> bool:
        """A zero is no setting, since it is also what a total starts from."""
        return len(texts) <= 2 and not all(
            (as_number(text) and any(configuration.has(name, text) for name in names))
            or any(agree(Value(text, 0), Value(repr(rate), 0)) for rate in rates)
            for text in texts
        )

    found, logs = {}, [file for file in files_of(run) if file.write.is_log]
    for file in logs:
        for key, cells in file.contents.cells.items():
            if "." in cells[-1] and as_number(cells[-1]) is not None and is_score({*cells}, [key]):
                found[file.key(key)] = True
    for rank in run.ranks:
        setting_up = itertools.takewhile(lambda e: not isinstance(e, Forward), rank.trace.events)
        early = {event.stack for event in setting_up if isinstance(event, Printed)}
        lines = [line for line in shown_lines(rank) if line.step or line.stack not in early]
        lines += (line for file in logs for line in file.lines)
        evaluated = {each.step for each in rank.evaluations}
        for key, series in series_in(lines, lambda _: 0.0).items():
            line, first, texts = series.line, series.values[0], {v.text for v in series.values}
            names = [line.label(series.index), *_WORD.findall(line.site.text if line.site else "")]
            is_fraction = "." in first.text or first.is_percentage
            counters = {str(n) for n in (0, 1, line.step - 1, line.step, line.step + 1)}
            is_count = len(texts) == 1 and line.step in evaluated and first.text not in counters
            if (is_fraction or is_count) and not _is_descriptive(series) and is_score(texts, names):
                found[key] = is_fraction
    return found


def _is_descriptive(series: Series) -> bool:
    """Whether the number is a size or part of a version, or stands in the print call's text."""
    line, token = series.line, series.line.matches[series.index]
    if _SIZE_UNIT.match(line.text, token.end()):
        return True
    if any(each.start() <= token.start() < each.end() for each in _VERSION.finditer(line.text)):
        return True
    return bool(line.site and token[0] in Line(0, _EXPRESSION.sub("", line.site.text)).numbers)


class SettingChanges:
    """Finds the changes to OLD's files that the configuration explains. For steady values only."""

    def __init__(self, old: Run, new: Run) -> None:
        self._old, self._new = Configuration(old.trace), Configuration(new.trace)
        facts = ((was, self._new.facts.get(fact, was)) for fact, was in self._old.facts.items())
        self._changes = [(was, now) for was, now in facts if was and was != now]
        # With no branch checked out, as in CI, Git calls it HEAD or gives no name.
        self._changes += [(was, "") for was, now in self._changes if now == "HEAD"]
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
        """Whether one of these changes, and another commit or host, turns `old` into `new`."""
        return any(
            text == new
            or self._new.differs_only_in_identity(new, text)
            or self._old.differs_only_in_identity(text, new)
            for text in {old, *(old.replace(was, now) for was, now in changes if was)}
        )


def _parent(key: str) -> str:
    return key.rpartition(".")[0]
