"""The things that the probe sees happen, in the order in which they happen.

These are observations. What they mean is for `buglab.analysis` to say. Stored traces name these
classes and their fields, so neither may be renamed, and a new field needs a default.
"""

from dataclasses import dataclass, field
from enum import StrEnum
from typing import TypeAlias

from buglab.trace.sites import Stack

# A set of parameters: bit i stands for `Trace.cohorts[i]`.
Params: TypeAlias = int
# A fingerprint of tensors: an exact digest, the number of values, their sum, their sum of squares.
# All four add up over tensors.
Summary: TypeAlias = tuple[int, int, float, float]
# A hyperparameter's value: one number, or several as in Adam's `betas`. None where it is no number.
Setting: TypeAlias = tuple[float | None, ...]
TF32 = "tensorfloat32"  # in `Forward.dtypes`: float32, multiplied with the precision of float16


@dataclass(slots=True)
class OptimizerSettings:
    """An optimizer's numeric hyperparameters, apart from the learning rate."""

    # By name, the distinct values among the parameter groups.
    values: dict[str, tuple[Setting, ...]] = field(default_factory=dict)

    @property
    def adaptive(self) -> bool:
        """Whether it divides by the gradient's size, as Adam does. That needs an epsilon."""
        return any("eps" in name.split("_") for name in self.values)

    @property
    def weight_decays(self) -> list[float]:
        decays = self.values.get("weight_decay", ())
        return [decay for setting in decays for decay in setting if decay is not None]


@dataclass(slots=True)
class Event:
    step: int  # how many updates had finished; an update counts itself
    stack: Stack


@dataclass(slots=True)
class Forward(Event):
    """An outermost call of a module that has parameters, or that cares about its mode."""

    model: int = 0  # index into `Trace.models`: the called module's topmost owner
    params: Params = 0
    training: bool = True
    graph: bool = False  # the output was attached to an autograd graph
    backward: int | None = None  # the number of the last backward pass that ran through the output
    autocast: str = ""  # the dtype, where autocast was on
    rows: int = 0
    inputs: Summary | None = None
    inputs_have_graph: bool = False
    outputs: Summary | None = None  # left out once the call is known to be for training
    rng: int = 0  # digest of torch's generator state before the call
    dropout_on: int = 0
    dropout_off: int = 0
    norm_on: int = 0  # layers that used the batch's statistics and updated their running ones
    norm_off: int = 0
    forced_dropout: Stack = ()  # a functional dropout that ran although its module was in eval mode
    live_graphs: int = 0  # before the call
    memory: int | None = None  # the most bytes in use, as any of its layers returned
    memory_before: int | None = None
    dtypes: tuple[str, ...] = ()  # that it computes in: its float parameters', autocast's, TF32

    @property
    def consumed(self) -> bool:
        return self.backward is not None


@dataclass(slots=True)
class Picture(Event):
    """A decision boundary: the class predicted for each cell of a grid over the input plane."""

    extent: tuple[float, ...] = ()  # left, right, bottom, top
    grid: str = ""  # a digit for each cell, row by row from the bottom; "." for NaN
    points: tuple[tuple[float, ...], ...] = ()  # x, y and class, with the first picture only


@dataclass(slots=True)
class Loss(Event):
    """A call of one of torch's loss functions."""

    function: str = ""
    value: float | None = None  # the mean, whatever the reduction
    rows: int = 0
    graph: bool = False
    consumed: bool = False
    targets: int = 0  # digest, where they are classes
    inspected: bool = False  # the next three are filled in on a call site's first calls
    input_kind: str = ""  # what is wrong with the input, such as "probabilities" or "broadcast"
    shapes: str = ""
    input_made_at: Stack = ()
    # The share of a sum's targets that were not ignored. An older trace has 1, and a `value` that
    # is the sum over all of the targets, so only `value * counted` compares between any two.
    counted: float = 1.0


@dataclass(slots=True)
class Broadcast(Event):
    """Tensors of shapes (n, 1) and (n,) were broadcast to (n, n). Only formats 1 and 2 have it."""

    shapes: str = ""
    consumed: bool = False


@dataclass(slots=True)
class Sum(Event):
    """A scalar with a graph was added to something. Watched during the first updates only."""

    constant: float | None = None  # the other operand, if that had no graph
    of_weights: bool = False  # in a second run, the constant changed with the trained weights
    in_loss: bool = False  # the loss that was differentiated is a linear function of the sum
    consumed: bool = False


@dataclass(slots=True)
class Backward(Event):
    number: int = 0
    loss: float | None = None  # without the loss scale
    scale: float | None = None  # set if the pass ran through an enabled GradScaler's `scale`
    accumulates: bool = True  # false for `autograd.grad`, which leaves `.grad` alone
    reached: Params = 0
    held: Params = 0  # those of `reached` that already had a gradient other than zero
    held_norm: float = 0.0
    norm: float = 0.0  # of `reached`, afterwards
    in_closure: bool = False
    # In a closure, with a gradient held: the optimizer had already moved the weights in this step.
    after_move: bool = False
    weights: Summary | None = None  # of `reached`, before the first update only
    memory: int | None = None


@dataclass(slots=True)
class Clear(Event):
    """Gradients were zeroed, by `zero_grad` or by hand."""

    params: Params = 0
    norm: float = 0.0  # of the gradients that were zeroed
    by_hand: bool = False  # noticed from the gradients, not from a call of `zero_grad`


@dataclass(slots=True)
class Clip(Event):
    params: Params = 0
    limit: float = 0.0
    by_value: bool = False
    before: float = 0.0
    after: float = 0.0


@dataclass(slots=True)
class ScalerCall(Event):
    method: str = ""  # "scale", "unscale", "step" or "update"
    enabled: bool = False
    params: Params = 0
    implicit: bool = False  # the unscaling that `step` does by itself


@dataclass(slots=True)
class OptimizerBuilt(Event):
    optimizer: int = 0
    name: str = ""
    params: Params = 0
    duplicates: int = 0  # entries that repeat a parameter
    lrs: tuple[float, ...] = ()  # before any scheduler has changed them


@dataclass(slots=True)
class Update(Event):
    """One optimizer's step. Optimizers that step with no backward between them share a `step`."""

    optimizer: int | None = None  # None where the script moved the weights by hand
    params: Params = 0
    with_gradient: Params = 0  # those of `params` whose gradient was not zero
    edited: Params = 0  # those whose gradient the script had rewritten itself
    grad_norm: float = 0.0  # as the optimizer saw it
    lrs: tuple[float, ...] = ()
    settings: OptimizerSettings | None = None  # on an optimizer's first step, and when they change
    scale: float | None = None  # set if an enabled GradScaler made the call
    skipped: bool = False
    fresh_state: bool = False  # the optimizer had no state before, and has some now
    size: float = 0.0  # estimated from the sketch
    sketch: bytes = b""  # float32 values
    digest: int | None = None  # of the weights, exact; on some updates only
    live_graphs: int = 0
    kept_steps: int = 0  # how many earlier steps still have a graph alive
    memory: int | None = None
    device_memory: int | None = None  # the part of `memory` that is on a GPU
    rewound: bool = False  # a new optimizer did not find the weights where the last one left them
    gradient: bytes = b""  # its projection, with `Watch.gradients`
    layer_gradients: dict[str, bytes] = field(default_factory=dict)  # the same, on some updates
    # With `settings`: those under weight decay, and which of them are vectors, as a bias is.
    decayed: Params = 0
    decayed_vectors: Params = 0


@dataclass(slots=True)
class Nudge(Event):
    """Weights that an optimizer holds were moved by hand while they had an unused gradient."""

    params: Params = 0


@dataclass(slots=True)
class ScheduleBuilt(Event):
    schedule: int = 0
    optimizer: int = 0
    name: str = ""
    horizon: int | None = None  # the number of steps that it was sized for
    parts: tuple[int, ...] = ()  # the schedules that it drives
    wants: str = ""  # "min" or "max", for one that follows a metric
    holds: bool = False  # past its horizon it goes on at a rate that may be meant
    first_rates: tuple[float, ...] = ()  # where building it changed the optimizer's rates
    arguments: tuple[tuple[int, ...], ...] = ()  # for each frame of the stack, its whole numbers


@dataclass(slots=True)
class ScheduleStep(Event):
    schedule: int = 0
    optimizer: int = 0
    position: float = 0.0
    before: tuple[float, ...] = ()
    after: tuple[float, ...] = ()
    metric: float | None = None


@dataclass(slots=True)
class LostWrite(Event):
    """A hyperparameter was changed in the copy that `Optimizer.state_dict` returns."""

    optimizer: int = 0
    key: str = ""
    written: float = 0.0
    actual: float = 0.0


@dataclass(slots=True)
class RateVariableChanged(Event):
    """A variable that held an optimizer's learning rate holds another, and the optimizer does not.

    The stack is the statement that assigns it, and the step the first update made since.
    """

    optimizer: int | None = None
    variable: str = ""
    rate: float = 0.0
    value: float = 0.0
    has_other_use: bool = False  # it only derives from the rate, and the script computes with it


@dataclass(slots=True)
class ModeSet(Event):
    model: int = 0
    training: bool = True
    whole: bool = True  # false for a part of the model


@dataclass(slots=True)
class GradGuard(Event):
    """`no_grad` or a relative was constructed. Recorded once for each call site."""

    name: str = ""


@dataclass(slots=True)
class Conversion(Event):
    """`Module.to` or a relative."""

    params: Params = 0  # afterwards
    changed: bool = False  # some dtype or device is different now
    replaced: Params = 0  # Parameter objects that the module no longer holds


@dataclass(slots=True)
class LoaderPass(Event):
    """An epoch began: the script started to iterate over a DataLoader."""

    loader: int = 0
    length: int | None = None
    dataset_rows: int | None = None  # of which a sampler may draw only some
    shuffled: bool = False
    workers: int = 0
    built_at: Stack = ()
    dropped: int = 0  # rows that `drop_last` leaves out, unless the loader only draws a sample
    rows: int = 0  # that its sampler gives, `dropped` included; zero where that is not known
    cut: bool = False  # by `--short`, to `length` batches
    full_length: int | None = None  # with `cut`: the length that it had


@dataclass(slots=True)
class WorkerDraws(Event):
    """What a loader's workers drew for their first batch of the pass that has just begun."""

    loader: int = 0
    # For each worker and each generator that moved, a digest of its states before and after.
    streams: tuple[tuple[int, ...], ...] = ()


@dataclass(slots=True)
class InputRows(Event):
    """The batch of the forward pass that has just begun. Only a line's first calls are kept."""

    rows: int = 0
    shape: tuple[int, ...] = ()  # of a row of the first tensor, which the fields below describe
    digests: bytes = b""  # an int64 for each row, over all of the batch's tensors
    moments: tuple[float, ...] = ()  # of floats: the mean, deviation, least and greatest
    continuous: bool = False  # most values are distinct; checked on the first calls only
    rows_after: int | None = None  # where it is a slice: the rows of the whole that follow it
    is_next_slice: bool = False  # of the same unchanged tensor as this line's previous batch
    tensors: int = 1  # how many went into `digests`
    first_digests: bytes = b""  # of the first alone, where there are several


@dataclass(slots=True)
class TargetRows(Event):
    """The targets of the latest `InputRows`."""

    digests: bytes = b""
    fit: float = 0.0  # how much better the predictions suit them than each other's targets
    inspected: bool = False
    column: int | None = None  # of the input, if one holds them; only where `inspected`


@dataclass(slots=True)
class TargetSample(Event):
    """Some of the targets of the loss that has just been computed for training."""

    shape: tuple[int, ...] = ()  # of all of them
    values: bytes = b""  # float32 values, in rows of `columns`
    columns: int = 1
    classes: int = 0  # for a loss over classes
    is_plain: bool = True  # the loss is a mean or a sum, with no weights
    settings: dict[str, float] = field(default_factory=dict)  # such as `ignore_index`


@dataclass(slots=True)
class TokenTargets(Event):
    """The class targets of one of the first losses from a line, against the embedded tokens."""

    targets: int = 0
    counted: int = 0  # those that are not ignored
    offset: int | None = None  # each target is the input token this many positions ahead
    adjacent: bool = False  # a sequence's targets lie side by side in the flattened tensor
    ignore_index: int = -100
    length_gap: int = 0  # how many more positions were embedded than scored
    # Unless the offset is 1: how far ahead of a prediction the last token that it depends on lies.
    sees_ahead: int | None = None
    scattered: bool = False  # a few positions here and there count, as in a masked language model
    pad: int | None = None  # the token that fills one end of the rows
    padded: int = 0  # positions well inside the padding
    padded_counted: int = 0  # those whose target counts, if all have the same one
    real_ignored: int = 0  # last tokens of a row, or real ones with the pad's id, that do not count
    pad_ends_text: bool = False  # nothing marks it as padding, and no other token ends the rows


@dataclass(slots=True)
class Batch(Event):
    loader: int = 0
    # Only stored traces have these two: the fetch altered the dataset's own arrays, and where.
    altered_dataset: bool = False
    altered_at: Stack = ()


@dataclass(slots=True)
class Seed(Event):
    library: str = ""  # "torch", "numpy" or "random"
    value: int | None = None  # as the script gave it
    rng: int = 0  # digest of torch's generator state afterwards


@dataclass(slots=True)
class GeneratorSeeded(Event):
    """The script seeded its own torch or NumPy generator. Only a line's first calls are kept."""

    value: int = 0


@dataclass(slots=True)
class DataEdited(Event):
    """A batch was a view of data, and had changed when the model was given it again.

    The stack is the line that changed it in place, and is empty until an inspection run finds that.
    """

    given_at: Stack = ()  # the call of the model


@dataclass(slots=True)
class Read(Event):
    """A tensor's value was taken out of its graph or off its device."""

    method: str = ""  # "item", "tolist", "numpy" or "detach"
    direct: bool = True  # false where a library did it, as formatting a tensor does
    graph: bool = False
    of_loss: bool = False
    count: int = 1  # repeats at one call site, with nothing else between, share an event
    value: float | None = None  # of a scalar with a graph, during the first updates


@dataclass(slots=True)
class GraphHeld(Event):
    """This line added to a container of tensors that have graphs."""


@dataclass(slots=True)
class Checkpoint(Event):
    """Tensors were saved to a file, or loaded into a module."""

    action: str = ""  # "save" or "load"
    name: str = ""
    contents: Summary | None = None
    scalars: dict[str, float] = field(default_factory=dict)
    params: Params = 0  # those loaded into
    # Set where the tensors are live views of weights that have moved since the views were taken.
    aliased_at: Stack = ()
    aliased_step: int | None = None
    entries: int = 0  # for a load: how many the module has, and how many of them were not given
    missing: int = 0
    misnamed: tuple[str, ...] = ()  # a missing key, and the one under which it was given


class StateKind(StrEnum):
    OPTIMIZER = "optimizer"
    SCHEDULER = "scheduler"
    SCALER = "scaler"
    GENERATOR = "generator"


@dataclass(slots=True)
class Restore(Event):
    """Training state was restored, by `load_state_dict`, `set_rng_state` or a relative."""

    state: StateKind = StateKind.OPTIMIZER
    number: int | None = None  # of the optimizer or scheduler, as in their other events
    generator: str = ""  # "torch", "cuda", "numpy", "random", or "own" for a `torch.Generator`


@dataclass(slots=True)
class Printed(Event):
    text: str = ""


@dataclass(slots=True)
class LoggedScalar(Event):
    """A number was logged to TensorBoard."""

    tag: str = ""
    value: float = 0.0


@dataclass(slots=True)
class SavedArray(Event):
    """NumPy saved an array, once the model had run. Only format 2 has it."""

    name: str = ""  # of the file
    key: str = ""  # within an archive
    shape: tuple[int, ...] = ()
    digest: int = 0
    not_finite: int = 0  # how many values; the figures below take them for zero
    norm: float = 0.0
    # Sums under fixed random signs: unlike the norm, they change when values are reordered.
    projections: tuple[float, ...] = ()


@dataclass(slots=True)
class Warned(Event):
    category: str = ""
    message: str = ""
