"""Where the part of a parameter that one rank holds lies in the whole."""

import math
from dataclasses import dataclass

# The attributes under which DDP, FSDP, `torch.compile` and activation checkpointing keep a module.
_WRAPPERS = ("module", "_fsdp_wrapped_module", "_orig_mod", "_checkpoint_wrapped_module")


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
