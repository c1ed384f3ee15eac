"""Tries each finding's candidate edits, and applies proven ones until none is left."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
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
Start = Callable[[LiveRun, Files], LiveRun]  # starts a run with these edited files


@dataclass
class Attempt:
    """The edits that were tried for one finding."""

    finding: Finding
    before: Examined
    proven: list[Examined] = field(default_factory=list)  # one for each way in which they train
    rejected: list[str] = field(default_factory=list)  # why each of the others is no fix
    doubt: str = ""  # why a proven edit is not applied

    @property
    def is_fixed(self) -> bool:
        return len(self.proven) == 1 and not self.doubt


@dataclass
class Mending:
    fixed: list[Attempt]  # in the order in which their edits apply
    left: list[Attempt]  # one for each finding of the mended script
    mended: Examined


def mend(
    original: Examined,
    examine: Examine,
    wanted: Callable[[Finding], bool] = lambda _: True,
    start: Start = LiveRun.variant,
) -> Mending:
    """Each fix removes a finding and adds none, so this comes to an end."""
    current, fixed = original, []
    while True:
        left = []
        for finding in filter(wanted, current.results.findings):
            attempt = _attempt(finding, current, examine, start)
            if attempt.is_fixed:
                fixed.append(attempt)
                current = attempt.proven[0]
                break
            left.append(attempt)
        else:
            return Mending(fixed, left, current)


def _attempt(finding: Finding, before: Examined, examine: Examine, start: Start) -> Attempt:
    attempt = Attempt(finding, before)
    for files, doubt in _candidates(attempt):
        with _contained(attempt):
            edited = start(before.live, files)
            if not (outcome := edited.run.trace.outcome).completed:
                attempt.rejected.append(f"the script fails: {error_line(outcome)}")
            elif not any(train_alike(each.run, edited.run) for each in attempt.proven):
                after = examine(edited)
                if objection := next(objections(finding, before, after), None):
                    attempt.rejected.append(objection)
                else:
                    attempt.proven.append(after)
                    attempt.doubt = attempt.doubt or doubt
    return attempt


def _candidates(attempt: Attempt) -> Iterator[tuple[Files, str]]:
    """The edited files of each distinct candidate, and the doubt about it if there is one."""
    job, run = attempt.before.live.job, attempt.before.run
    mistake = Mistake(Script(job.target.project.root, run, replaced=job.files), attempt.finding)
    tried: list[Files] = [{}]
    for repair in REPAIRS.get(attempt.finding.rule, ()):
        with _contained(attempt):
            for candidate in repair(mistake):
                with _contained(attempt):
                    files = edited_files(candidate.edits)
                    # A file that the script itself writes is not one of the user's.
                    if files not in tried and files.keys() <= run.trace.user_files.keys():
                        tried.append(files)
                        yield files, candidate.doubt


@contextmanager
def _contained(attempt: Attempt) -> Iterator[None]:
    """An edit that cannot be written or judged must not cost the other edits, or the findings."""
    try:
        yield
    except NotApplicable:
        pass
    except CannotJudge as error:
        attempt.rejected.append(str(error).partition("\n")[0])
    except Exception as error:
        attempt.rejected.append(f"buglab failed with {error!r}")
