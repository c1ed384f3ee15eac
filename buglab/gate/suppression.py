"""Which findings the user has asked not to see."""

import tokenize
from collections.abc import Sequence
from importlib.util import decode_source
from pathlib import Path

from buglab.analysis.findings import Finding
from buglab.analysis.rules import RULES
from buglab.did_you_mean import unknown_name
from buglab.errors import UsageError
from buglab.execution.settings import settings_for
from buglab.execution.target import Target
from buglab.gate.pragmas import Pragma, pragmas_in
from buglab.gate.presenting import shown_path
from buglab.source.notebook import flatten, is_notebook
from buglab.trace.model import Trace


class Suppression:
    """Raises UsageError for a name that is no rule, which would otherwise suppress nothing."""

    def __init__(self, target: Target, ignore: Sequence[str] = ()) -> None:
        if isinstance(ignore, str):
            raise UsageError(f"ignore must be a list of rule names, not the string {ignore!r}")
        settings = settings_for(target)
        _require_rules(ignore, "")
        _require_rules(settings.ignore, settings.origin)
        self._everywhere = {*ignore, *settings.ignore}
        self._root = target.project.root
        self._pragmas = {target.file: _read_pragmas(target.file)}
        self.suppressed: list[Finding] = []

    def read_comments_of(self, trace: Trace) -> None:
        """So that a misspelt name is reported even where nothing is found."""
        stacks = {id(event.stack): event.stack for event in trace.events}
        for file in sorted({site.file for stack in stacks.values() for site in stack}):
            self._pragmas_of(file)

    def covers(self, finding: Finding) -> bool:
        covered = finding.rule in self._everywhere or any(
            finding.rule in pragma.rules and site.line in pragma.covers
            for site in (finding.site, *finding.related)
            if site is not None
            for pragma in self._pragmas_of(site.file)
        )
        if covered and finding not in self.suppressed:
            self.suppressed.append(finding)
        return covered

    def _pragmas_of(self, file: str) -> list[Pragma]:
        path = self._root / file
        if path not in self._pragmas:
            self._pragmas[path] = _read_pragmas(path)
        return self._pragmas[path]


def _read_pragmas(path: Path) -> list[Pragma]:
    try:
        data = path.read_bytes()
        if b"buglab:" not in data:
            return []
        notebook = flatten(data, path.name) if is_notebook(path.name) else None
        pragmas = list(pragmas_in(decode_source(data) if notebook is None else notebook.source))
    except (OSError, SyntaxError, ValueError, tokenize.TokenError):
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
