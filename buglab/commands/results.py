"""What `check`, `diff` and `record` return, and the text that they print.

These types are public: a field may be added, but never renamed or removed.
"""

from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, NoReturn, TypeAlias

from buglab.analysis.overview import Overview, overview_lines
from buglab.analysis.wording import count, extent, some_of
from buglab.commands.details import (
    NEVER_RAN,
    Blame,
    Difference,
    Edit,
    Finding,
    Severity,
    blame_text,
    edit_lines,
    finding_text,
    headline,
    labelled,
    side_lines,
    with_values,
)
from buglab.commands.tables import ParameterRow, UpdateRow
from buglab.report.printable import printable

if TYPE_CHECKING:
    import pandas as pd

_FIX_EXISTS = "--diff tries edits and prints those that a rerun proves, and --fix writes them"


@dataclass(frozen=True, kw_only=True)
class CheckResult:
    """`str(result)` is what `buglab check` prints."""

    target: str
    steps: int
    evaluations: int
    findings: tuple[Finding, ...] = ()  # root causes first
    suppressed: int = 0
    not_reached: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    summary: Overview | None = None  # what the run did
    fail_on: Severity = "warning"
    # With `fix` or `diff`: the findings that have a patch, in the order in which those apply.
    fixes: tuple[Finding, ...] = ()
    patch: str | None = None  # all of them as one
    written: tuple[str, ...] = ()  # the files that `fix` changed; the rest describes them as mended
    _updates: tuple[UpdateRow, ...] = field(default=(), repr=False, compare=False)
    _parameters: tuple[ParameterRow, ...] = field(default=(), repr=False, compare=False)

    @cached_property
    def updates(self) -> "pd.DataFrame":
        """A row for each update: `step`, `loss`, `grad_norm`, `lr`, `scale` and `skipped`."""
        import pandas as pd

        table = pd.DataFrame(list(self._updates), columns=UpdateRow._fields)
        return table.astype(dict.fromkeys(("loss", "lr", "scale"), float))

    @cached_property
    def parameters(self) -> "pd.DataFrame":
        """A row for each parameter: `name`, `model`, `size`, `optimizer`, `decay`,
        `got_gradients` and `moved`.
        """
        import pandas as pd

        return pd.DataFrame(list(self._parameters), columns=ParameterRow._fields)

    @property
    def clean(self) -> bool:
        """Whether no finding is as severe as `fail_on`."""
        return not any(map(self.fails_on, self.findings))

    def fails_on(self, finding: Finding) -> bool:
        return finding.severity in ("error", self.fail_on)

    def __bool__(self) -> NoReturn:
        # Or `assert buglab.check(...)` would always pass.
        raise TypeError("a CheckResult is neither true nor false; use its `clean`")

    def __str__(self) -> str:
        return printable(_as_text(self))


@dataclass(frozen=True, kw_only=True)
class DiffResult:
    """`str(result)` is what `buglab diff` prints."""

    old: str
    new: str
    steps: int
    evaluations: int
    differences: tuple[Difference, ...] = ()  # the first in step and causal order leads
    findings: tuple[Finding, ...] = ()  # those that only NEW has
    suppressed: int = 0
    rounding_from: int | None = None  # the step at which a tolerated rounding difference starts
    uncompared: tuple[str, ...] = ()
    edits: tuple[Edit, ...] = ()  # that had run by the first difference, the likeliest cause first
    unexercised: tuple[Edit, ...] = ()  # the edits that never ran
    blame: tuple[Blame, ...] = ()  # if that was asked for, the earliest effect first
    notes: tuple[str, ...] = ()

    @property
    def same(self) -> bool:
        return not self.differences

    @property
    def first_step(self) -> int | None:
        return self.differences[0].step if self.differences else None

    @property
    def cause(self) -> str | None:
        return self.differences[0].cause if self.differences else None

    def __bool__(self) -> NoReturn:
        raise TypeError("a DiffResult is neither true nor false; use its `same`")

    def __str__(self) -> str:
        return printable(_as_text(self))


@dataclass(frozen=True, kw_only=True)
class RecordResult:
    """`str(result)` is what `buglab record` prints."""

    target: str
    out: str
    changed: bool  # false where the file already held this run
    steps: int
    evaluations: int
    notes: tuple[str, ...] = ()

    def __str__(self) -> str:
        return printable(_as_text(self))


Result: TypeAlias = CheckResult | DiffResult | RecordResult


def _as_text(result: Result) -> str:
    blocks = []
    if isinstance(result, DiffResult):
        if result.differences:
            blocks.append(differences_text(result))
        elif result.unexercised:
            blocks.append("\n".join([NEVER_RAN, *edit_lines(result.unexercised)]))
        if result.findings:
            blocks.append(f"Found only in {result.new}:")
        blocks += map(finding_text, result.findings)
    elif isinstance(result, CheckResult):
        blocks += (finding_text(each, "fixed" if result.written else "") for each in result.fixes)
        blocks += (finding_text(each) for each in result.findings if each.patch is None)
    return "\n\n".join([*blocks, summary_text(result)])


def differences_text(result: DiffResult) -> str:
    first, *later = result.differences
    old, new = first.old_location, first.new_location
    # The same text twice would look like the edit, and it is only where the difference showed.
    shared = new if old and new and old.source.strip() == new.source.strip() else None
    lines = [
        headline(first),
        *side_lines("old", first.old, None if shared else old),
        *side_lines("new", first.new, None if shared else new),
        *side_lines("at", "", shared),
    ]
    for label, name in (("layer", first.layer), ("parameter", first.parameter)):
        if name is not None:
            lines.append(labelled(label, name or "the model itself"))
    lines += (labelled("then", with_values(each)) for each in later)
    if result.blame:
        lines += ["", "Edits that change the run, each with its first effect:"]
        lines += map(blame_text, result.blame)
    elif result.edits:
        lines += ["", "Edited lines that had run by then, the likeliest cause first:"]
        lines += edit_lines(result.edits)
    return "\n".join(lines)


def summary_text(result: Result) -> str:
    seen = extent(result.steps, result.evaluations)
    if isinstance(result, CheckResult):
        found = count(len(result.findings), "finding") if result.findings else "no findings"
        lines = [f"{result.target}: {found} in {seen}{_suppressed(result.suppressed)}"]
        if result.findings and result.clean:
            lines[0] += "; no error, so it passes"
        if result.written:
            files = ", ".join(result.written)
            lines.append(labelled("fixed", f"{count(len(result.fixes), 'finding')}, in {files}"))
        if result.summary is not None:
            lines += (labelled(*line) for line in overview_lines(result.summary))
        lines += (labelled("not reached", each) for each in result.not_reached)
        if any(not (each.patch or each.not_fixed) for each in result.findings) and not result.fixes:
            lines.append(labelled("to fix", _FIX_EXISTS))
    elif isinstance(result, DiffResult):
        lines = [f"{_verdict(result)}; compared {seen}{_suppressed(result.suppressed)}"]
        if result.unexercised:
            locations = some_of(str(edit.location) for edit in result.unexercised)
            lines.append(labelled("never ran", locations))
        lines += (labelled("not compared", each) for each in result.uncompared)
    elif result.changed:
        lines = [f"{result.out}: recorded {seen} of {result.target}"]
    else:
        lines = [f"{result.out}: unchanged; it already holds these {seen} of {result.target}"]
    return "\n".join([*lines, *(labelled("note", note) for note in result.notes)])


def _verdict(result: DiffResult) -> str:
    if not result.same:
        return f"{result.new} differs from {result.old}, first at step {result.first_step}"
    same = f"{result.new} trains the same as {result.old}"
    if result.rounding_from is None:
        return same
    return f"{same}, apart from rounding from step {result.rounding_from}"


def _suppressed(number: int) -> str:
    return f" ({count(number, 'finding')} suppressed)" if number else ""
