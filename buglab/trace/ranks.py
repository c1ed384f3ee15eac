"""What is observed only in a job of several ranks. As in `events`, no name here may change."""

import math
import struct
from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple

from buglab.trace.events import Event, Params
from buglab.trace.sites import Stack

# The attributes under which DDP, FSDP, `torch.compile` and activation checkpointing keep a module.
_WRAPPERS = ("module", "_fsdp_wrapped_module", "_orig_mod", "_checkpoint_wrapped_module")


class Exchange(StrEnum):
    ALL_REDUCE = "all_reduce"
    REDUCE = "reduce"
    REDUCE_SCATTER = "reduce_scatter"
    ALL_GATHER = "all_gather"
    GATHER = "gather"
    BROADCAST = "broadcast"
    SCATTER = "scatter"
    ALL_TO_ALL = "all_to_all"
    BARRIER = "barrier"
    SEND = "send"
    RECV = "recv"


class Subject(StrEnum):
    WEIGHTS = "weights"
    GRADIENTS = "gradients"
    RATES = "rates"


@dataclass(slots=True)
class Collective(Event):
    """This rank began an exchange with others."""

    kind: Exchange = Exchange.ALL_REDUCE
    values: int = 0  # in the operator's first argument, which is its result if it has one
    group: tuple[int, ...] = ()
    by_wrapper: bool = False  # DDP or FSDP made it, or else a backward pass
    carries: Subject | None = None  # set where the tensor is a parameter's own, and no copy


@dataclass(slots=True)
class Wrapped(Event):
    """A module was given to DDP or FSDP, which is to average its gradients over the group."""

    group: tuple[int, ...] = ()
    shards: bool = False
    replaced: Params = 0  # Parameter objects that the module no longer holds
    methods: tuple[str, ...] = ()  # the functions of the script's own classes among its modules


@dataclass(slots=True)
class WrapperCall(Event):
    """DDP's forward pass ran with gradients on. It decides whether the backward pass averages."""

    averages: bool = True
    no_sync_at: Stack = ()


@dataclass(slots=True)
class HandEdit(Event):
    """This line changed something that replicas share. Rates are always watched, the rest early."""

    subject: Subject = Subject.GRADIENTS


@dataclass(slots=True)
class GradientSketch(Event):
    """For the first updates, sketches of the gradient without the loss scale, as float32 values."""

    computed: bytes = b""  # the sum of what this rank's backward passes gave
    applied: bytes = b""  # as the optimizer got it


@dataclass(slots=True)
class SamplerPass(Event):
    """The `LoaderPass` that follows draws from a DistributedSampler."""

    built_at: Stack = ()
    rank: int = 0
    replicas: int = 1
    seed: int | None = None  # None where it does not shuffle
    epoch: int = 0
    rows: int = 0  # of the whole dataset
    batch_size: int = 1


@dataclass(slots=True)
class Draw(Event):
    """Normal or uniform random numbers were drawn, in the second or third step."""

    rows: int = 0
    digest: int = 0
    seed: int | None = None  # of the script's own generator; None for the global one
    for_a_sample: bool = False  # a dataset drew them, for the sample at one index


@dataclass(slots=True)
class ValueRead(Event):
    """A result of `item` in an evaluation. Only baselines of format 2 hold these."""

    value: float = 0.0


class Access(StrEnum):
    WRITE = "write"
    APPEND = "append"
    LOAD = "load"
    RENAME = "rename"  # to this path


@dataclass(slots=True)
class FileAccess(Event):
    access: Access = Access.WRITE
    name: str = ""
    path: int = 0  # a digest of the whole path
    holds_shard: bool = False  # what was saved has only this rank's part of a parameter


class Standing(StrEnum):
    """What the wrappers make of a parameter."""

    OUTSIDE = "outside"
    AVERAGED = "averaged"
    FROZEN = "frozen"  # when DDP was built, so that DDP leaves it out for good
    EXEMPT = "exempt"  # the script told DDP to leave it out
    SHARDED = "sharded"


class Mark(NamedTuple):
    """One update of one parameter. The gradient's norms are those of this rank's part."""

    step: int
    before: int  # a checksum of the weights' sample in the step's first backward pass
    computed: float  # the norm after the last backward pass
    applied: float
    after: int


MARK = struct.Struct("<IIffI")


@dataclass(slots=True)
class History:
    """A trained parameter on one rank."""

    name: str = ""
    values: int = 0
    built_at: Stack = ()
    standing: Standing = Standing.OUTSIDE
    initial: int = 0  # an exact digest, from before its first update
    packed: bytes = b""  # a `MARK` for each update, or in a long run of a large model for some

    def marks(self) -> dict[int, Mark]:
        return {row[0]: Mark(*row) for row in MARK.iter_unpack(self.packed)}


@dataclass(frozen=True)
class Shard:
    """A rank's part of a DTensor. It may be empty, or all of a replicated one."""

    whole: tuple[int, ...] = ()  # the DTensor's shape
    offset: tuple[int, ...] = ()
    shape: tuple[int, ...] = ()
    mesh: tuple[int, ...] = ()  # the ranks that the DTensor is laid out over
    holders: tuple[int, ...] = ()  # those of `mesh` that have this same part

    @property
    def parts(self) -> int:
        """Into how many the DTensor is cut."""
        return len(self.mesh) // max(len(self.holders), 1)

    @property
    def is_whole(self) -> bool:
        return self.holders == self.mesh

    @property
    def is_empty(self) -> bool:
        return not math.prod(self.shape)

    @property
    def slices(self) -> tuple[slice, ...]:
        return tuple(slice(at, at + n) for at, n in zip(self.offset, self.shape, strict=True))


def unwrapped(name: str) -> str:
    """A layer's or a parameter's name, as it would be without wrappers such as DDP."""
    return ".".join(part for part in name.split(".") if part not in _WRAPPERS)
