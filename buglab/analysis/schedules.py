"""Each learning-rate scheduler, with its steps and the updates of its optimizer."""

from collections import defaultdict
from dataclasses import dataclass

from buglab.analysis.run import Run
from buglab.trace.events import ScheduleBuilt, ScheduleStep, Update


@dataclass
class Schedule:
    built: ScheduleBuilt
    steps: list[ScheduleStep]
    updates: list[Update]

    @property
    def rates(self) -> list[float]:
        return [max(update.lrs, default=0.0) for update in self.updates]

    def steps_with_next_update(
        self, every_step: list[ScheduleStep]
    ) -> list[tuple[ScheduleStep, Update]]:
        """Pair each update with the scheduler step just before it, if that step was this one's."""
        last = {s.step: s for s in every_step if s.optimizer == self.built.optimizer}
        return [
            (step, update)
            for update in self.updates
            if (step := last.get(update.step - 1)) and step.schedule == self.built.schedule
        ]


def schedules_of(run: Run) -> list[Schedule]:
    """List the run's schedulers, without those inside another, such as a SequentialLR."""
    parts = {part for built in run.of(ScheduleBuilt) for part in built.parts}
    steps, updates = defaultdict(list), defaultdict(list)
    for step in run.of(ScheduleStep):
        steps[step.schedule].append(step)
    for update in run.of(Update):
        updates[update.optimizer].append(update)
    return [
        Schedule(built, steps[built.schedule], updates[built.optimizer])
        for built in run.of(ScheduleBuilt)
        if built.schedule not in parts
    ]
