"""What replaying a batch showed: an output that depends on something that it should not."""

from dataclasses import dataclass
from enum import StrEnum

from buglab.trace.experiments import Experiment
from buglab.trace.sites import Stack


class Mixing(StrEnum):
    """The kind of operation at which the dependence begins."""

    RESHAPE = "reshape"
    RECURRENCE = "recurrence"
    ATTENTION = "attention"
    SOFTMAX = "softmax"
    PRODUCT = "product"
    SUM = "sum"
    STATISTIC = "statistic"  # a mean, a maximum or the like
    SELECTION = "selection"
    WINDOW = "window"  # a convolution or a pooling
    CAST = "cast"  # autocast's copy of a weight
    SNAPSHOT = "snapshot"  # made from weights as the model was built
    OTHER = "other"


@dataclass(slots=True)
class Dependence:
    experiment: Experiment
    stack: Stack  # the line to fix
    called_at: Stack = ()
    model: int = 0  # index into `Trace.models`
    gap: float = 0.0  # how far the output moved, as a share of its largest value
    mixing: Mixing = Mixing.OTHER
    operation: str = ""  # torch's name for it; empty where it could not be found
    layer: str = ""  # the class of the layer that ran it
    changed: int = 0  # how many positions or rows were changed, or how many updates were missed
    of: int = 0
    inverted: bool = False  # changing a real position, unlike the padding, had no effect
    dropped: str = ""  # torch's name for an operation on the line whose result was thrown away
    before_softmax: bool = False  # the line masks scores, and the softmax weighs them all the same
    open_mask: bool = False  # attention was given a mask, which does not hide all later positions
