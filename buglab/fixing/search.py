"""Tries each finding's candidate edits, and applies proven ones until none is left."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field

from buglab.analysis.endings import error_line
from buglab.errors import CannotJudge
from buglab.experiment.runs import Files, LiveRun
from buglab.fixing import call_repairs, step_repairs  # noqa: F401  (they fill REPAIRS)
from buglab.fixing.mistake import REPAIRS, Mistake
from buglab.fixing.proof import Examined, objections, train_alike
from buglab.rules.findings import Finding
from buglab.source.edits import NotApplicable
from buglab.source.rewrite import edited_files
from buglab.source.script import Script

Examine = Callable[[LiveRun], Examined]


@dataclass
class Attempt:
    """The edits that were tried for one finding."""

    finding: Finding
    before: Examined
    proven: list[Examined] = field(default_factory=list)  # one for each way in which they train
    rejected: list[str] = field(default_factory=list)  # why each of the others is no fix

    @property
    def is_fixed(self) -> bool:
        return len(self.proven) == 1


@dataclass
class Mending:
    fixed: list[Attempt]  # in the order in which their edits apply
    left: list[Attempt]  # one for each finding of the mended script
    mended: Examined


def has_repair(finding: Finding) -> bool:
    return finding.rule in REPAIRS


def mend(
    original: Examined, examine: Examine, wanted: Callable[[Finding], bool] = lambda _: True
) -> Mending:
    """Each fix removes a finding and adds none, so this comes to an end."""
    current, fixed = original, []
    while True:
        left = []
        for finding in filter(wanted, current.results.findings):
            attempt = _attempt(finding, current, examine)
            if attempt.is_fixed:
                fixed.append(attempt)
                current = attempt.proven[0]
                break
            left.append(attempt)
        else:
            return Mending(fixed, left, current)


def _attempt(finding: Finding, before: Examined, examine: Examine) -> Attempt:
    attempt, job = Attempt(finding, before), before.live.job
    for files in _candidates(finding, before):
        edited = before.live.variant(files, seed=job.seed)
        if not edited.run.trace.outcome.completed:
            attempt.rejected.append(f"the script fails: {error_line(edited.run.trace.outcome)}")
        elif not any(train_alike(each.run, edited.run) for each in attempt.proven):
            after = examine(edited)
            if objection := next(objections(finding, before, after), None):
                attempt.rejected.append(objection)
            else:
                attempt.proven.append(after)
    return attempt


def _candidates(finding: Finding, before: Examined) -> Iterator[Files]:
    """The edited files of each distinct candidate."""
    job = before.live.job
    mistake = Mistake(Script(job.target.project.root, before.run, replaced=job.files), finding)
    tried: list[Files] = [{}]
    for repair in REPAIRS.get(finding.rule, ()):
        with suppress(NotApplicable, CannotJudge):  # the second, for a file that libcst rejects
            for edits in repair(mistake):
                with suppress(NotApplicable):
                    if (files := edited_files(edits)) not in tried:
                        tried.append(files)
                        yield files
