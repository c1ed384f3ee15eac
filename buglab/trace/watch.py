"""What a job may ask of the probe beyond the usual trace, and the records that come back.

A projection is 16 float32 values: see `probe.fingerprints`.
"""

from dataclasses import dataclass, field
from enum import StrEnum

from buglab.trace.experiments import Inspection, Lines
from buglab.trace.sites import Stack

SET_ORDER = "ranks-order-sets-differently"  # the rule that `Job.reverse_sets` gives evidence for
UPDATES_IN_A_PASS = 12  # few, and a multiple of the small intervals that loops have


@dataclass(frozen=True, slots=True)
class Cuts:
    """Where the passes over a job's loaders end."""

    batches: int = UPDATES_IN_A_PASS
    # Loaders of these lengths are left whole, because the script fails if they are cut.
    whole: tuple[int | None, ...] = ()


@dataclass(slots=True)
class Interval:
    """A test such as `step % 5000 == 0` that was made to hold sooner."""

    place: str = ""
    was: int = 0
    now: int = 0
    first_due: int | None = None  # how many updates had been made when it first came round


class Call(StrEnum):
    """A kind of call, and which of its arguments is followed."""

    MODEL = "model"  # its first input
    LOSS = "loss"  # its targets
    MASK = "mask"  # any operation on activations and a square mask; its stack is a single site


@dataclass(frozen=True)
class Sought:
    """The first such call from this call site, once so many updates have finished."""

    stack: Stack
    step: int = 0
    call: Call = Call.MODEL


@dataclass(slots=True)
class Value:
    """The arrays of one shape that one expression made from one parent."""

    # The user's frames. A method's are preceded by the stack that built its object.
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


@dataclass(frozen=True)
class Lockstep:
    """One of two jobs that run side by side. The follower is given the leader's weights."""

    channel: str  # the same for both jobs
    leads: bool
    gradients: bool = True  # compare them: only an optimizer's step shows when they are complete
    share_gradients: bool = True  # and give the follower the leader's, for the update
    seats: int = 1  # the follower's ranks
    from_first: bool = False  # all follow the leader's rank 0; else rank k follows rank k


@dataclass(frozen=True)
class Watch:
    state: bool = False  # project buffers and untrained parameters, and read all that it leaves
    gradients: bool = False  # project each update's gradient
    nudge: float = 0.0  # compute with weights that are off by this share, as rounding might
    nudge_from: int = 0  # only once so many updates have finished
    scramble: bool = False  # flip half of the weights' signs after every update
    not_finite_at: int | None = None  # find what makes a NaN or an infinity for this update
    rate_factor: float = 1.0  # multiply every learning rate by this
    totals: tuple[Lines, ...] = ()  # follow in float32 the half-precision totals of these lines
    layers_at: int | None = None  # project the batch and each layer's output in this step
    lockstep: Lockstep | None = None
    float32: bool = False  # compute in float32 where the script asks for bfloat16 or float16
    library_frames: tuple[str, ...] = ()  # files of libraries that stacks show too, by full path
    device_digests: bool | None = None  # as in `Trace`; None: if the script uses an accelerator
    inspection: Inspection | None = None
    origins: tuple[Sought, ...] = ()  # record where the data of these calls was made, and stop


class BlindSpot(StrEnum):
    UNREADABLE_WEIGHTS = "unreadable weights"
    OTHER_THREAD = "other thread"
    OTHER_PROCESS = "other process"
    UNCOUNTED_UPDATES = "uncounted updates"


@dataclass(slots=True)
class Projected:
    """A named tensor: a batch's, a layer's output or a buffer."""

    name: str = ""
    shape: tuple[int, ...] = ()
    projection: bytes = b""
    layout: int = 0  # of a saved file, in format 2
    sums: tuple[float, ...] = ()  # of a layer's output: of its values, and of their sizes


@dataclass(slots=True)
class State:
    """The tensors that modules hold and nothing trains, where they are new or have changed."""

    step: int = 0
    final: bool = False  # taken as the run ended, and not just after the update
    tensors: dict[int, Projected] = field(default_factory=dict)  # by a number that each keeps


@dataclass(slots=True)
class Handover:
    """How a follower's step differed from its leader's, by the leader's `name#number`."""

    step: int = 0
    # The distance between the two gradients, and the larger of their norms.
    gradients: dict[str, tuple[float, float]] = field(default_factory=dict)
    norm_gaps: dict[str, float] = field(default_factory=dict)  # between those two norms
    # The distance between the updated weights, their norm, and the update's (estimated).
    weights: dict[str, tuple[float, float, float]] = field(default_factory=dict)
    shared: bool = False  # both updates were computed from the leader's gradients
    edited: list[str] = field(default_factory=list)  # a script changed them since the last update
    unmatched: list[str] = field(default_factory=list)  # trained by one side only


@dataclass(slots=True)
class Drift:
    """How far a nudged run strayed. Each series has the largest relative gap up to each step."""

    series: dict[str, list[float]] = field(default_factory=dict)  # see `comparison.drift`
    # The least tolerance that its evaluations and its printed numbers needed.
    evaluation: float = 0.0
    printed: float = 0.0
