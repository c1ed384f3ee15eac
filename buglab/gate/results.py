"""What the public functions return. Fields may be added, but never renamed or removed."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Literal, NoReturn, TypeAlias

from buglab.analysis.overview import Overview
from buglab.gate.tables import ParameterRow, UpdateRow

if TYPE_CHECKING:
    import pandas as pd

Severity: TypeAlias = Literal["error", "warning"]


@dataclass(frozen=True, kw_only=True)
class Location:
    """A line of the user's code."""

    file: str  # relative to the working directory
    line: int | None  # in a notebook, within the cell; None if no line of the user's was running
    cell: int | None = None
    source: str = ""

    def __str__(self) -> str:
        cell = "" if self.cell is None else f":cell {self.cell}"
        return self.file if self.line is None else f"{self.file}{cell}:{self.line}"


@dataclass(frozen=True, kw_only=True)
class Finding:
    """A mistake that a run showed."""

    rule: str
    location: Location
    message: str
    seen: str
    fix: str
    related: tuple[Location, ...] = ()
    consequences: tuple["Finding", ...] = ()
    severity: Severity = "error"  # proven harm; a warning is waste, or a likely mistake
    ranks: tuple[int, ...] = (0,)  # that show it; a lone process is rank 0
    world_size: int = 1  # how many ranks there were
    # With `fix` or `diff`: a unified diff that a rerun has proven, and what it changes in the run.
    patch: str | None = None
    effect: str | None = None
    # Or else why there is none, and any proven patches that train differently from each other.
    not_fixed: str | None = None
    alternatives: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Difference:
    """Something that two runs did differently."""

    step: int
    cause: str
    detail: str
    old: str
    new: str
    old_location: Location | None = None
    new_location: Location | None = None
    layer: str | None = None  # the first that differs, as `named_modules()` calls it
    parameter: str | None = None  # as `named_parameters()` calls it
    ranks: tuple[int, ...] = ()  # on which it shows first, if there are several and it has a rank


@dataclass(frozen=True, kw_only=True)
class EditedLine:
    kind: Literal["removed", "added", "context"]
    line: int  # in the old version if it was removed, and otherwise in the new one
    source: str | None  # None for a removed line whose text the baseline does not hold


@dataclass(frozen=True, kw_only=True)
class Edit:
    """Neighbouring lines that were edited, with their context."""

    location: Location  # in the new version
    lines: tuple[EditedLine, ...]


@dataclass(frozen=True, kw_only=True)
class Blame:
    """An edit that changes the run, or several that work only together."""

    edits: tuple[Edit, ...]
    effect: Difference | None  # the first, when these edits are applied to the old version
    undecided: str | None = None  # with no `effect`: why buglab cannot tell whether there is one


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
        return _as_text(self)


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
        return _as_text(self)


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
        return _as_text(self)


Result: TypeAlias = CheckResult | DiffResult | RecordResult


def _as_text(result: Result) -> str:
    from buglab.gate.formats import render

    return render(result, "text")
