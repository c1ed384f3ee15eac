"""The built-in loops, and which mutants each of them runs by default and under `--all`."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from buglab import loops
from buglab.execution.target import Target, script_target
from buglab.lab.claims.raising import THE_EIGHT
from buglab.mutation.catalogue import CATALOGUE, FOR_RANKS
from buglab.mutation.entry import Group
from buglab.mutation.operators import conversion, grad_scaler, model_copies, resuming

Names = frozenset[str]  # of entries in the catalogue

_OF_RANKS = Names(entry.name for family in FOR_RANKS for entry in family.ENTRIES)
_OF_SHARDS = Names({"optimizer-before-fully-shard", "clip-on-local-shards"})
_EVERY = Names(CATALOGUE) - _OF_RANKS
_CORE = Names(name for name, entry in CATALOGUE.items() if entry.group is Group.CORE)
_CONTROLS = Names(name for name, entry in CATALOGUE.items() if entry.group is Group.CONTROL)
_RESUMING = Names(entry.name for entry in resuming.ENTRIES)
# The core mistakes that change the gradient or the rate, which the optimizer and the clip act on.
_OF_THE_UPDATE = Names(
    name for name in _CORE if name.startswith(("zero-grad-", "clip-", "scheduler-"))
)
# Any loop has a place for these. `onecycle`, the quickest, runs them by default.
_ANYWHERE = {"seed-missing", "seed-after-model", "seed-reset-each-epoch", "clip-spent-generator"}
_ANYWHERE |= {"optimizer-rebuilt-each-epoch", "scheduler-never-stepped"}
_ANYWHERE |= {"targets-in-another-order", "validation-drops-last", "validation-rows-trained-on"}
_ANYWHERE |= {"updates-stop"}
_USUAL = _EVERY - _ANYWHERE
# These do nothing on most loops. `regression` is the one that they bite.
_MOSTLY_DORMANT = {"forward-called-directly", "to-result-discarded"}
# Other loops show the same of these, for less time.
_REPEATED_ON_AMP = {"softmax-before-loss", "mean-of-batch-means", "best-state-reversed"}
_REPEATED_ON_AMP |= {"lr-too-high", "clip-missing", "eval-mode-missing", "scheduler-before-step"}
_REPEATED_ON_AMP |= _CONTROLS
_REPEATED_ON_ACCUMULATION = {"softmax-before-loss", "item-every-step", "best-state-reversed"}
_REPEATED_ON_ACCUMULATION |= {"clip-missing", "zero-grad-missing", *_CONTROLS}
_REPEATED_ON_REGRESSION = {"zero-grad-missing", "zero-grad-after-backward", "item-every-step"}
_REPEATED_ON_REGRESSION |= {"mean-of-batch-means", "super-init-missing", "lr-too-high"}
_REPEATED_ON_REGRESSION |= {"no-grad-missing-retained", *_CONTROLS}
# Neither the optimizer nor the clip changes the first two, and an early clip does as a late one.
_REPEATED_ON_VARIANTS = {"zero-grad-after-backward", "scheduler-before-step"}
_REPEATED_ON_VARIANTS |= {"clip-before-backward"}
_OF_THE_LABELS = {"labels-shifted-twice", "padding-not-ignored"}
_CONVERSIONS = {entry.name for entry in conversion.ENTRIES}
_OF_THE_SCALER = {entry.name for entry in grad_scaler.ENTRIES}
# In fp32 these are dormant, as `unscale-missing` shows.
_NEED_HALF_PRECISION = _OF_THE_SCALER - {"unscale-missing"} | {"autocast-around-loop"}
_OF_THE_MASKS = {"causal-mask-late", "padding-mask-inverted"}
_OF_REAL_MODELS = Names({"zero-grad-missing", "clip-missing", "loss-accumulated", "lr-too-high"})


@dataclass(frozen=True)
class Loop:
    name: str
    takes_precision: bool = False
    # Arguments that make its evaluation large enough for a leak to exhaust a real limit.
    enlarged: tuple[str, ...] = ()
    variant_of: str = ""  # the loop whose script it runs, with `args`
    args: tuple[str, ...] = ()
    nproc: int | None = None  # its ranks, if it has several
    covers: Names = _EVERY
    # What the default run has time for, by precision. A precision that is not named gets all.
    by_default: Mapping[str, Names] = field(default_factory=dict)

    def needs_all(self, mutant: str, precision: str) -> bool:
        """Whether the default run leaves this trial out."""
        return mutant.partition("@")[0] not in self.by_default.get(precision, self.covers)

    def target(self, args: Sequence[str] = ()) -> Target:
        file = f"{self.variant_of or self.name}.py"
        target = script_target(Path(loops.__file__).with_name(file), (*self.args, *args))
        return dataclasses.replace(target, label=f"buglab/loops/{file}")


def _spiral(name: str, *args: str) -> Loop:
    rate = {"lr-too-high"}
    return Loop(
        name,
        variant_of="spiral",
        args=args,
        covers=_CORE | rate,
        by_default={"fp32": _OF_THE_UPDATE - _REPEATED_ON_VARIANTS | rate},
    )


LOOPS = {
    loop.name: loop
    for loop in (
        Loop(
            "spiral",
            by_default={
                "fp32": _OF_THE_UPDATE | {"train-mode-missing", "eval-mode-missing", "lr-too-high"}
            },
        ),
        Loop(
            "amp",
            takes_precision=True,
            enlarged=("--width", "1024", "--validation-rows", "12800"),
            by_default={
                "fp32": _USUAL - _MOSTLY_DORMANT - _REPEATED_ON_AMP - _NEED_HALF_PRECISION,
                "bf16": Names(THE_EIGHT) | {"autocast-around-loop"},
                "fp16": Names(THE_EIGHT) | _OF_THE_SCALER | _CONVERSIONS,
            },
        ),
        Loop("onecycle"),
        Loop(
            "accumulation",
            by_default={
                "fp32": _USUAL - _CONVERSIONS - _MOSTLY_DORMANT - _REPEATED_ON_ACCUMULATION
            },
        ),
        Loop("regression", by_default={"fp32": _USUAL - _CONVERSIONS - _REPEATED_ON_REGRESSION}),
        Loop(
            "transformer",
            by_default={
                "fp32": _OF_REAL_MODELS - {"zero-grad-missing"}
                | _OF_THE_LABELS
                | _OF_THE_MASKS
                | {"schedule-sized-in-micro-batches"}
            },
        ),
        Loop("recurrent", by_default={"fp32": _OF_REAL_MODELS | {"batch-first-missing"}}),
        Loop(
            "averaged",
            covers=Names(entry.name for entry in model_copies.ENTRIES),
            by_default={
                "fp32": Names({"copy-update-lost", "copy-without-buffers", "average-left-in-model"})
            },
        ),
        Loop("distributed", nproc=2, covers=_OF_RANKS - _OF_SHARDS),
        _spiral("spiral-unclipped", "--max-norm", "inf"),
        _spiral("spiral-sgd", "--optimizer", "sgd"),
        _spiral("spiral-sgd-unclipped", "--optimizer", "sgd", "--max-norm", "inf"),
        Loop(
            "transformer-resumed",
            variant_of="transformer",
            args=("--restart-after", "2"),
            covers=_RESUMING | {"checkpoint-keys-prefixed"},
            by_default={"fp32": _RESUMING},
        ),
        Loop(
            "distributed-fsdp",
            variant_of="distributed",
            args=("--shard",),
            nproc=2,
            covers=_OF_SHARDS,
        ),
    )
}
