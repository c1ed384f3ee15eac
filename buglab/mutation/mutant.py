"""The types of the catalogue: an entry, its change at one site, and the resulting mutant."""

import textwrap
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from enum import StrEnum

from buglab.analysis.run import Run
from buglab.source.edits import Edit, Remove
from buglab.source.moves import deletion
from buglab.source.script import Script, Span
from buglab.trace.sites import Site


class Group(StrEnum):
    CORE = "core"
    CONTROL = "control"  # a valid variation, which should change nothing
    FURTHER = "further"


@dataclass(frozen=True)
class Change:
    """What an operator does to the script at one site."""

    edits: Sequence[Edit]  # turn the original into the mutant, so they include the set-up
    setup: Sequence[Edit] = ()  # turn the original into what the mutant is compared with
    site: Site | None = None  # the line to report, if that is not the site that `find` gave


@dataclass(frozen=True)
class Entry:
    """One mistake, or one valid variation, that can be written into any training loop."""

    name: str
    group: Group = Group.FURTHER
    _: KW_ONLY
    what: str  # the edit, in one sentence
    why: str  # the mechanism only, because outcomes are measured
    fix: str
    # The operator. `find` raises `NotApplicable` for the whole script, and `edit` for one site.
    find: Callable[[Script], list[Span]]
    edit: Callable[[Script, Span], Change]
    # A loop whose lines start with " ", "-" or "+". It is run as the entry's test.
    example: str
    # Called with the reference run when the mutant changed nothing. Returns why this loop cannot
    # show the mistake, or None if it could.
    dormant: Callable[[Run], str | None] = lambda run: None
    # buglab's own seeding would hide the mistake, so mutant and reference run twice without it.
    unseeded: bool = False
    # The built-in loops that show it in the default run. A further mistake needs one; core
    # mistakes and controls run on the tutorial loops anyway.
    loops: tuple[str, ...] = ()
    # The rule that finds it, if that rule needs `check`'s experiments. The lab then runs them.
    rule: str = ""

    @property
    def before(self) -> str:
        return self._without("+")

    @property
    def after(self) -> str:
        return self._without("-")

    def _without(self, mark: str) -> str:
        lines = textwrap.dedent(self.example).strip("\n").splitlines()
        return "".join(f"{line[1:]}\n" for line in lines if not line.startswith(mark))


@dataclass(frozen=True)
class Mutant:
    """An entry applied at one site of one script, with its files and diffs."""

    name: str  # the entry's, plus "@" and a suffix where there are several sites
    entry: Entry
    not_applicable: str = ""  # why it is skipped, as shown to users; then it has no files
    site: Site | None = None  # the mutated statement, in the original source
    setup: Mapping[str, bytes] = field(default_factory=dict)  # files that its reference runs too
    files: Mapping[str, bytes] = field(default_factory=dict)  # set-up and mutation
    witnesses: tuple[tuple[str, int], ...] = ()  # lines whose running proves the mutant ran
    diff: str = ""  # the mutation alone, against the set-up source
    setup_diff: str = ""
    patch: bytes = b""  # from the original to `files`, for `git apply` in the project's root
    edit_failed: bool = False  # skipped because of a bug in buglab, not for lack of a site
    same_as: str = ""  # an earlier mutant of the script that has the same patch


def delete(script: Script, span: Span) -> Change:
    """An edit that deletes the site, unless it also does other work or other code needs it."""
    return Change(deletion(script, span))


def remove_statement(script: Script, span: Span) -> Change:
    """An edit that deletes the site's statement unchecked, for a site that has no events."""
    return Change([Remove(span.file, span.statements[0])])


STEP_EXAMPLE = """
    for x, y in loader:
        optimizer.zero_grad()
        loss = criterion(model(x), y)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        scheduler.step()
"""


def example_from(script: str, changes: Mapping[str, str]) -> str:
    """Write an entry's example from a script that several entries share.

    Each key of `changes` is a part of one line, and its value replaces that whole line. In a
    value, `{old}` stands for the line.
    """
    lines = [f" {line}" for line in textwrap.dedent(script).strip("\n").splitlines()]
    for part, replacement in changes.items():
        (index,) = (i for i, line in enumerate(lines) if part in line)
        old = lines[index][1:]
        new = replacement.replace("{old}", old.lstrip())
        added = textwrap.indent(new, "+" + old.removesuffix(old.lstrip()))
        lines[index] = f"-{old}\n{added}".rstrip()
    return "\n".join(lines)
