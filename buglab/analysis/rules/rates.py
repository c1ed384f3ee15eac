"""Rules for the learning rate: the one that a script sets is the one that the optimizer uses."""

import itertools
import math
from collections.abc import Iterator

from buglab.analysis.findings import Severity
from buglab.analysis.printed_lines import last_place, lines_of
from buglab.analysis.rules.rule import Sighting, rule
from buglab.analysis.run import Run, by_place
from buglab.analysis.schedules import schedules_of
from buglab.analysis.wording import count, figure
from buglab.trace.events import LostWrite, ScheduleStep, Update

_CHANCE = 1e-3  # the most at which a measured number may equal the rate on its first lines


@rule(
    "schedule-overwritten",
    severity=Severity.ERROR,
    what="the rate that the scheduler sets is replaced before it is used",
    why="The optimizer uses whatever was last written to its param_groups.",
    fix="set the learning rate in one place only",
)
def schedule_overwritten(run: Run) -> Iterator[Sighting]:
    for schedule in schedules_of(run):
        pairs = schedule.steps_with_next_update(run.of(ScheduleStep))
        changing = [(step, update) for step, update in pairs if step.before != step.after]
        if len(changing) < 2 or any(step.after == update.lrs for step, update in changing):
            continue
        # A warm-up by hand may fill the whole of a short run.
        if run.ran_to_its_end or len({update.lrs for _, update in changing}) == 1:
            step, update = changing[0]
            seen = f"none of the {len(changing):,} rates that it set was used; at update "
            seen += f"{update.step:,} it had set {figure(max(step.after))}, and the optimizer used "
            seen += figure(max(update.lrs))
            yield Sighting(step.stack, seen, related=(update.stack,))


@rule(
    "schedule-doubled",
    severity=Severity.WARNING,
    what="two schedulers of one kind drive one optimizer, and another optimizer has none",
    why="A scheduler changes the optimizer that it was given. That one's rate decays twice over, "
    "and the other's never does.",
    fix="give each scheduler its own optimizer",
    explains=("schedule-overrun", "schedule-overwritten"),
)
def schedule_doubled(run: Run) -> Iterator[Sighting]:
    schedules = [schedule for schedule in schedules_of(run) if schedule.steps and schedule.updates]
    scheduled = {schedule.built.optimizer for schedule in schedules_of(run)}
    left_out = [update for update in run.of(Update) if update.optimizer not in (*scheduled, None)]
    for first, second in itertools.combinations(schedules[:8] if left_out else [], 2):
        alike = first.built.name == second.built.name and first.updates is second.updates
        if alike and [s.step for s in first.steps] == [s.step for s in second.steps]:
            seen = f"both {first.built.name}s stepped {count(len(first.steps), 'time')}, and "
            seen += f"{len(left_out):,} updates of another optimizer had no schedule"
            yield Sighting(second.built.stack, seen, related=(first.built.stack,))


@rule(
    "optimizer-write-lost",
    severity=Severity.ERROR,
    what="a hyperparameter is written to a copy of the optimizer's settings",
    why="`state_dict()` returns new dictionaries. Changing them does not change the optimizer.",
    fix="write to optimizer.param_groups",
    explains=("logged-rate-not-used",),
)
def optimizer_write_lost(run: Run) -> Iterator[Sighting]:
    for writes in by_place(run.of(LostWrite)):
        last = writes[-1]
        seen = f"{count(len(writes), 'write')} had no effect; the last set {last.key} to "
        seen += f"{figure(last.written)}, and the optimizer kept {figure(last.actual)}"
        yield Sighting(last.stack, seen)


@rule(
    "logged-rate-not-used",
    severity=Severity.WARNING,
    what="the log shows a learning rate that decays, and the optimizer's stays the same",
    why="An optimizer copies its rate when it is built. Changing the variable afterwards changes "
    "the log, and nothing else.",
    fix="write the new rate to each of optimizer.param_groups",
)
def logged_rate_not_used(run: Run) -> Iterator[Sighting]:
    rates = {rate for update in run.of(Update) for rate in update.lrs}
    if len(rates) != 1 or run.of(ScheduleStep):
        return
    [rate] = rates
    for by_step in lines_of(run).values():
        lines = [line for step in by_step.values() for line in step if line.site is not None]
        for texts in zip(*(line.numbers for line in lines), strict=True):
            held = _lines_at_rate([text.replace(",", "") for text in texts], rate)
            if held and (line := lines[held]).step < run.trace.steps and line.site:
                seen = f"a printed number was the rate, {figure(rate)}, on {held:,} lines and fell "
                seen += f"to {texts[held]} by update {line.step:,}; all {run.trace.steps:,} "
                seen += f"updates ran at {figure(rate)}"
                yield Sighting((line.site,), seen, related=(run.of(Update)[0].stack,))


def _lines_at_rate(column: list[str], rate: float) -> int | None:
    """Count the lines on which a column shows the rate, if it does so and then decays.

    It must repeat the rate to more digits than chance would. One line alone proves nothing: an
    exploration rate or a temperature often starts from the same round number.
    """
    values = list(map(float, column))
    held = sum(1 for _ in itertools.takewhile(rate.__eq__, values))
    if not 1 < held < len(values) or not all(a >= b > 0 for a, b in itertools.pairwise(values)):
        return None
    chance = min(min(map(last_place, column)) / rate, 1.0) ** held
    return held if chance <= _CHANCE or math.isclose(chance, _CHANCE) else None
