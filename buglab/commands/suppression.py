"""Which findings the user has asked not to see: by flag, by setting, or by a comment."""

import io
import os
import re
import tokenize
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from importlib.util import decode_source
from pathlib import Path

from buglab.analysis.run import Run
from buglab.commands.presenting import shown_path
from buglab.errors import UsageError, unknown_name
from buglab.execution.job import Job
from buglab.execution.settings import settings_for
from buglab.rules import RULES, RuleResults, apply_rules
from buglab.rules.findings import Finding
from buglab.source.formats import flatten, is_notebook

_PRAGMA = re.compile(r"#\s*buglab:\s*ignore\b(?:\s*\[([^\]]*)\])?")
_NOT_CODE = (tokenize.COMMENT, tokenize.NL, tokenize.INDENT, tokenize.DEDENT)


@dataclass(frozen=True)
class Pragma:
    line: int
    rules: tuple[str, ...]
    covers: range  # the lines of its statement; of a compound statement, the header only


class Suppression:
    """Raises UsageError for a name that is no rule, which would otherwise suppress nothing."""

    def __init__(self, job: Job, ignore: Sequence[str] = ()) -> None:
        if isinstance(ignore, str):
            raise UsageError(f"ignore must be a list of rule names, not the string {ignore!r}")
        settings = settings_for(job.target)
        _require_rules(ignore, "")
        _require_rules(settings.ignore, settings.origin)
        self._everywhere = {*ignore, *settings.ignore}
        self._job = job
        self._pragmas: dict[str, list[Pragma]] = {}
        self._pragmas_of(os.path.relpath(job.target.file, job.target.project.root))

    def apply_rules(self, run: Run) -> RuleResults:
        """What the rules find in the run, with the user's suppressions in force."""
        # Every file's comments are read, so that a misspelt name is reported even if it is unused.
        stacks = {id(event.stack): event.stack for rank in run.trace.ranks for event in rank.events}
        for file in sorted({site.file for stack in stacks.values() for site in stack}):
            self._pragmas_of(file)
        results = apply_rules(run, self._covers)
        for name in self._everywhere:
            results.failures.pop(name, None)
        return results

    def applied_again(self, results: RuleResults) -> RuleResults:
        """For findings that have moved, perhaps to a line that has a comment."""
        covered = [found for found in results.findings if self._covers(found)]
        kept = [found for found in results.findings if found not in covered]
        return replace(results, findings=kept, suppressed=[*results.suppressed, *covered])

    def _covers(self, finding: Finding) -> bool:
        return finding.rule in self._everywhere or any(
            finding.rule in pragma.rules and site.line in pragma.covers
            for site in (finding.site, *finding.related)
            if site is not None
            for pragma in self._pragmas_of(site.file)
        )

    def _pragmas_of(self, file: str) -> list[Pragma]:
        if file not in self._pragmas:
            path, data = self._job.target.project.root / file, self._job.contents_of(file)
            self._pragmas[file] = _read_pragmas(path, data or b"")
        return self._pragmas[file]


def _read_pragmas(path: Path, data: bytes) -> list[Pragma]:
    if b"buglab:" not in data:
        return []
    try:
        notebook = flatten(data, path.name) if is_notebook(path.name) else None
        pragmas = list(pragmas_in(decode_source(data) if notebook is None else notebook.source))
    except (SyntaxError, ValueError, tokenize.TokenError):
        return []  # code that the script generated, or that has changed since it ran
    for pragma in pragmas:
        line = str(pragma.line)
        if notebook is not None:
            line = "cell {}:{}".format(*notebook.origins[pragma.line - 1])
        where = f"{shown_path(path)}:{line}"
        if not pragma.rules:
            raise UsageError(f"{where}: name the rule to ignore: # buglab: ignore[RULE]")
        _require_rules(pragma.rules, where)
    return pragmas


def _require_rules(names: Sequence[str], where: str) -> None:
    for name in names:
        if name not in RULES:
            raise unknown_name("rule", name, RULES, where)


def pragmas_in(source: str) -> Iterator[Pragma]:
    """The `# buglab: ignore[rule]` comments. Raises SyntaxError or TokenError on bad source."""
    first_line = None
    waiting: list[tuple[int, tuple[str, ...]]] = []
    for token in tokenize.generate_tokens(io.StringIO(source).readline):
        line = token.start[0]
        if token.type == tokenize.COMMENT:
            for listed in _PRAGMA.findall(token.string):
                waiting.append((line, tuple(listed.replace(",", " ").split())))
        elif token.type not in _NOT_CODE and first_line is None:
            first_line = line
        if token.type == tokenize.NEWLINE or first_line is None:
            covered = range(first_line or line, line + 1)
            yield from (Pragma(at, rules, covered) for at, rules in waiting)
            first_line, waiting = None, []
