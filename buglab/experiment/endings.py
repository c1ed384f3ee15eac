"""Getting a runner, and saying how a run ended."""

import contextlib
from collections.abc import Iterator

from buglab.analysis.wording import count
from buglab.errors import CannotJudge
from buglab.execution.runner import LocalRunner, Runner, usable_cores
from buglab.trace.model import Trace

_OUTPUT_LINES = 15


@contextlib.contextmanager
def runner_for(shared: Runner | None, jobs: int) -> Iterator[Runner]:
    if shared is not None:
        yield shared
        return
    with LocalRunner(min(jobs, usable_cores())) as own:
        yield own


def require_completed(trace: Trace, label: str) -> None:
    outcome = trace.outcome
    if outcome.completed:
        return
    if outcome.status == "unsupported":
        raise CannotJudge(
            f"{label}: a multi-process launch is not supported, and {outcome.message}; "
            "run it as one process"
        )
    message = f"{label} {ending(trace)}"
    if trace.steps:
        message += f" after update {trace.steps:,}"
    elif trace.environment:  # a process that was killed leaves no record of its updates
        message += " before its first update"
    if outcome.status == "timeout":
        message += "; raise --timeout, or stop earlier with --steps"
    raise CannotJudge(message + last_words(trace))


def no_training(trace: Trace, subject: str) -> CannotJudge:
    cause = f" ({trace.outcome.message})" if trace.outcome.message else ""
    return CannotJudge(
        f"{subject} did no training: no weights were updated{cause}{last_words(trace)}"
    )


def ending(trace: Trace) -> str:
    """For a run that did not complete; it follows the script's name."""
    outcome = trace.outcome
    if outcome.status == "raised":
        return f"raised {outcome.error}"
    if outcome.status == "exited":
        is_code = outcome.message.lstrip("-").isdigit()
        return f"exited with {f'code {outcome.message}' if is_code else repr(outcome.message)}"
    return outcome.message


def last_words(trace: Trace) -> str:
    """The script's own traceback, or else where it was and the end of its output."""
    if trace.outcome.status == "raised":
        return f"\n{trace.outcome.traceback.rstrip()}"
    lines = [f"  at {site.place} | {site.text.strip()}" for site in trace.outcome.stack[-1:]]
    # A progress bar has drawn over all but the last part of its line.
    shown = (line.rstrip().rpartition("\r")[2] for line in trace.output.split("\n"))
    if output := [line for line in shown if line][-_OUTPUT_LINES:]:
        lines += ["  its last output:", *(f"    {line}" for line in output)]
    return "".join(f"\n{line}" for line in lines)


def notes_on(trace: Trace) -> list[str]:
    notes = []
    if trace.outcome.status == "capped":
        cap = f"stopped at the cap of {count(trace.steps, 'update')}; --steps sets it"
        notes.append(trace.outcome.message or cap)
    return notes + trace.notes
