"""Turns the rules' findings into the public ones, with paths from the working directory."""

import os
from dataclasses import dataclass
from pathlib import Path

from buglab.commands import details
from buglab.rules import RuleResults
from buglab.rules.findings import Finding
from buglab.trace.sites import Site


@dataclass(frozen=True)
class Presenter:
    root: Path  # of the project
    main_file: Path  # stands in where a finding has no line of the user's
    world_size: int = 1

    def location(self, site: Site) -> details.Location:
        return details.Location(
            file=shown_file(self.root, site.file),
            line=site.shown_line,
            cell=site.cell,
            source=site.text,
        )

    def finding(self, found: Finding) -> details.Finding:
        nowhere = details.Location(file=shown_path(self.main_file), line=None)
        return details.Finding(
            rule=found.rule,
            location=nowhere if found.site is None else self.location(found.site),
            message=found.message,
            seen=found.seen,
            fix=found.fix,
            related=tuple(map(self.location, found.related)),
            consequences=tuple(map(self.finding, found.consequences)),
            severity=found.severity.value,
            ranks=found.ranks,
            world_size=self.world_size,
        )


def shown_path(path: Path) -> str:
    return os.path.relpath(path)


def shown_file(root: Path, name: str) -> str:
    """`name` is as in a trace: a library's file has its full path, which it keeps."""
    return name if os.path.isabs(name) else shown_path(root / name)


def rule_failures(ruled: RuleResults) -> list[str]:
    return [f"buglab's rule {name} failed with {error!r}" for name, error in ruled.failures.items()]
