"""The built-in loops, and which mutants run on each of them.

The default run holds:
- every core mistake and every control on the tutorial loops, in each of their precisions;
- every core mistake of `zero_grad`, clipping or scheduling on each variant of a tutorial loop;
- every mistake on the loops that its catalogue entry names.

`--all` adds the other core mistakes on the variants, and every mistake that is not about ranks
on the tutorial and general loops.
"""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from pathlib import Path
from types import MappingProxyType

from buglab import loops
from buglab.execution.target import Target, script_target
from buglab.mutation.catalogue import CATALOGUE, FOR_RANKS
from buglab.mutation.mutant import Entry, Group
from buglab.mutation.operators import gradients, optimizer

_OF_THE_UPDATE = (*gradients.ZERO_GRAD, *gradients.CLIPPING, *optimizer.SCHEDULING)


class Purpose(Enum):
    TUTORIAL = auto()  # one of the three loops that the tutorials teach
    VARIANT = auto()  # a tutorial loop with another optimizer, or without clipping
    GENERAL = auto()  # a complete loop of another kind, which many mistakes apply to
    SPECIAL = auto()  # written for the few mistakes that name it


@dataclass(frozen=True)
class Loop:
    name: str
    purpose: Purpose
    takes_precision: bool = False
    # Arguments that make its evaluation large enough for a leak to exhaust a real limit.
    enlarged: tuple[str, ...] = ()
    variant_of: str = ""  # the loop whose script it runs, with `args`
    args: tuple[str, ...] = ()
    nproc: int | None = None  # its ranks, if it has several

    def runs_by_default(self, entry: Entry) -> bool:
        if self.name in entry.loops:
            return True
        if self.purpose is Purpose.VARIANT:
            return entry.group is Group.CORE and entry in _OF_THE_UPDATE
        return self.purpose is Purpose.TUTORIAL and entry.group is not Group.FURTHER

    def runs_under_all(self, entry: Entry) -> bool:
        if self.name in entry.loops:
            return True
        if self.purpose is Purpose.VARIANT:
            return entry.group is Group.CORE
        return self.purpose is not Purpose.SPECIAL and entry not in FOR_RANKS

    def left_to_all(self) -> list[str]:
        """The entries that `--all` runs on this loop and the default run does not."""
        return [
            name
            for name, entry in CATALOGUE.items()
            if self.runs_under_all(entry) and not self.runs_by_default(entry)
        ]

    def target(self, args: Sequence[str] = ()) -> Target:
        file = f"{self.variant_of or self.name}.py"
        target = script_target(Path(loops.__file__).with_name(file), (*self.args, *args))
        return dataclasses.replace(target, label=f"buglab/loops/{file}")


def _spiral(name: str, *args: str) -> Loop:
    return Loop(name, Purpose.VARIANT, variant_of="spiral", args=args)


_IN_ORDER = (
    Loop("spiral", Purpose.TUTORIAL),
    Loop(
        "amp",
        Purpose.TUTORIAL,
        takes_precision=True,
        enlarged=("--width", "1024", "--validation-rows", "12800"),
    ),
    Loop("onecycle", Purpose.TUTORIAL),
    Loop("accumulation", Purpose.GENERAL),
    Loop("regression", Purpose.GENERAL),
    Loop("transformer", Purpose.GENERAL),
    Loop("recurrent", Purpose.GENERAL),
    Loop("averaged", Purpose.SPECIAL),
    Loop("distributed", Purpose.SPECIAL, nproc=2),
    _spiral("spiral-unclipped", "--max-norm", "inf"),
    _spiral("spiral-sgd", "--optimizer", "sgd"),
    _spiral("spiral-sgd-unclipped", "--optimizer", "sgd", "--max-norm", "inf"),
    Loop(
        "transformer-resumed",
        Purpose.SPECIAL,
        variant_of="transformer",
        args=("--restart-after", "2"),
    ),
    Loop("distributed-fsdp", Purpose.SPECIAL, variant_of="distributed", args=("--shard",), nproc=2),
)
# Read-only, because results and shards follow this order.
LOOPS = MappingProxyType({loop.name: loop for loop in _IN_ORDER})
