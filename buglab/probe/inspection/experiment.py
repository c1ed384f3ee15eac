"""How an experiment is declared."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

from torch.utils.data import DataLoader

from buglab.probe.context import Context
from buglab.probe.inspection.tape import Tape
from buglab.probe.inspection.trials import Trials
from buglab.probe.observers.structure import StructureObserver
from buglab.probe.replay.call import Call
from buglab.trace.experiments import Dependence, Evidence, Experiment, Inspection
from buglab.trace.sites import Stack


class When(Enum):
    START = auto()  # before the first batch is fetched or used; a trial lasts two updates
    UPDATE = auto()  # just after the last update on the tape; a trial lasts one more update
    EVALUATION = auto()  # as an evaluation begins; a trial lasts until training goes on
    REPLAY = auto()  # once for each model that trains, with a `call` that can be made again
    END = auto()  # the tape is complete, and there are no more trials


@dataclass
class Scene:
    """What an experiment is given."""

    context: Context
    structure: StructureObserver
    tape: Tape
    trials: Trials
    plan: Inspection
    # By the line that began a pass over it.
    loaders: dict[Stack, DataLoader[Any]] = field(default_factory=dict)
    loader: DataLoader[Any] | None = None  # whose pass is about to begin, for an evaluation
    call: Call = field(init=False)  # for a replay


# It raises `Blocked` if it cannot be made, with `DOES_NOT_APPLY` if there is nothing to test.
Perform = Callable[[Scene], Iterable[Evidence | Dependence]]


@dataclass(frozen=True)
class Declared:
    experiment: Experiment
    when: When
    perform: Perform
    reads_tape: bool


def experiment(
    name: Experiment, when: When, *, reads_tape: bool = True
) -> Callable[[Perform], Declared]:
    """Declare an experiment. One that `reads_tape` counts as not run if the tape fills up."""
    return lambda perform: Declared(name, when, perform, reads_tape)
