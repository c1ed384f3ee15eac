"""Where a run's data was made. Only a second, closely watched run records it."""

from dataclasses import dataclass, field

from buglab.trace.sites import Stack


@dataclass(frozen=True)
class Sought:
    """The first call of a model or a loss from this place, once so many updates have finished."""

    stack: Stack
    step: int = 0
    is_model: bool = True  # a model that computes its own loss makes both calls from one place


@dataclass(slots=True)
class Value:
    """The arrays of one shape that one expression made from one parent."""

    # The user's frames. Before those of a method stands the place where its object was built.
    route: Stack
    operation: str = ""  # torch's name for it; empty where it is only known by its statement
    shape: tuple[int, ...] = ()
    parent: int | None = None  # the value that it was mainly made from, always an earlier one
    index: int | None = None  # the value that picked its rows
    mean: float = 0.0
    deviation: float = 0.0
    least: float = 0.0
    digest: int = 0  # of the first of them
    dropped: bool = False  # the statement threw it away


@dataclass(slots=True)
class Reached:
    """A sought call, with its values as positions in `Lineage.values`."""

    sought: Sought
    value: int  # a model's first input, or a loss's targets, as a child that the call made
    inputs: tuple[int, ...] = ()  # for a loss: the model's first input, and the embedded tokens


@dataclass(slots=True)
class Lineage:
    values: list[Value] = field(default_factory=list)
    reached: list[Reached] = field(default_factory=list)
