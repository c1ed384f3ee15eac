"""Where a run's data was made. Only a second, closely watched run records it."""

from dataclasses import dataclass, field
from enum import StrEnum

from buglab.trace.sites import Stack


class Call(StrEnum):
    """A kind of call, and which of its arguments is followed."""

    MODEL = "model"  # its first input
    LOSS = "loss"  # its targets
    MASK = "mask"  # any operation on activations and a square mask; its place is a single site


@dataclass(frozen=True)
class Sought:
    """The first such call from this place, once so many updates have finished."""

    stack: Stack
    step: int = 0
    call: Call = Call.MODEL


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
    skips_first: bool = False  # it is a slice from the second position on


@dataclass(slots=True)
class Reached:
    """A sought call, with its values as positions in `Lineage.values`."""

    sought: Sought
    value: int  # a child of the argument, which stands for the call
    inputs: tuple[int, ...] = ()  # for a loss: the model's first input, and the embedded tokens


@dataclass(slots=True)
class Lineage:
    values: list[Value] = field(default_factory=list)
    reached: list[Reached] = field(default_factory=list)

    def chain(self, number: int | None) -> list[Value]:
        """A value's ancestors, the earliest first, and then the value."""
        chain = []
        while number is not None:
            chain.append(self.values[number])
            number = chain[-1].parent
        return chain[::-1]
