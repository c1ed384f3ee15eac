"""The trace: everything that is known about one run."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Literal, TypeVar

from buglab.trace.events import Event, Params, Printed, Update
from buglab.trace.experiments import Attempt, Dependence, Evidence
from buglab.trace.ranks import History, Shard
from buglab.trace.sites import Stack
from buglab.trace.watch import BlindSpot, Cuts, Drift, Handover, Interval, Lineage, Projected, State

# Among a trace's files: the numbers that a function returned, and the output that is in no
# `Printed` event, such as a subprocess's.
RETURNED, OTHER_OUTPUT = "<returned>", "<other output>"
TENSORBOARD_LOGS = "<TensorBoard>"  # all that they hold but scalars, which are events
UNREAD = "<unread>"  # an empty file that stands for all, where reading them failed
TEMPORARY = "<temporary>"  # the job's temporary folder
COMMIT, BRANCH, HOST = "<commit>", "<branch>", "<host>"  # names among a trace's settings
FORMAT = 3  # see "Stored formats" in docs/design.md
STAND_IN = "gpu_stand_in"  # in `Trace.environment`, if the CPU stood in for a GPU

AnEvent = TypeVar("AnEvent", bound=Event)
Status = Literal[
    "finished",
    "capped",  # stopped by buglab, at the step limit
    "raised",
    "exited",  # with a code other than zero
    "died",
    "timeout",
    "memory",
    "unsupported",
    "deadlock",  # the ranks that still ran all waited in collectives
    # A rank that buglab stopped for another's sake: in a collective, or anywhere else.
    "waiting",
    "stopped",
]


@dataclass(slots=True)
class Write:
    """How a file was last written."""

    step: int = 0
    stack: Stack = ()
    is_named: bool = False  # the script chose the file's name, and no library did
    is_log: bool = False  # it grew over the run, or `logging` wrote it
    appends: bool = False
    is_early: bool = False  # it did not change once the model had run


@dataclass(frozen=True, slots=True)
class Fingerprint:
    """An array, or with no projections, bytes that could not be read."""

    shape: tuple[int, ...] = ()
    digest: int = 0
    not_finite: int = 0  # how many values; the figures below take them for zero
    norm: float = 0.0
    # Sums under fixed random signs: unlike the norm, they change when values are reordered.
    projections: tuple[float, ...] = ()
    is_discrete: bool = False  # integers or booleans


@dataclass(slots=True)
class Contents:
    """A file's values by key, as in `model.0.weight`. A list's items share one, as a column."""

    cells: dict[str, tuple[str, ...]] = field(default_factory=dict)  # numbers and strings
    arrays: dict[str, tuple[Fingerprint, ...]] = field(default_factory=dict)
    is_text: bool = False


@dataclass(slots=True)
class Variation:
    """What further runs of a script showed about its outputs, by the keys of `outputs.variation`.

    An output that is in neither list is a result.
    """

    noisy: tuple[str, ...] = ()  # it changed in a plain rerun
    steady: tuple[str, ...] = ()  # it did not change even with the weights scrambled


class Moment(StrEnum):
    COPIED = "copied"  # by `state_dict`, or as a whole module
    LOADED = "loaded"
    CALLED = "called"  # in eval mode, or without gradients


@dataclass(slots=True)
class ModelCopy:
    """How a module that nothing trains compares with a trained one of the same shapes."""

    weights_moved: bool = False  # since it was first seen
    stale_buffers: tuple[str, ...] = ()  # they have not moved, and the trained module's have
    made_at: Stack = ()
    written_at: Stack = ()  # a line that edits its weights in place
    # Only stored traces have these two: a line that averages its weights, and on which steps.
    averaged_at: Stack = ()
    averaged: tuple[int, ...] = ()


@dataclass(slots=True)
class Weights:
    """A snapshot of a module's weights. A line that runs in every step gets few sketches."""

    moment: Moment
    step: int
    stack: Stack
    position: int  # in `Trace.events`: that of the forward pass, or else of the next event
    sketch: bytes = b""  # of all its parameters
    twin: ModelCopy | None = None
    deciding: tuple[float, ...] = ()  # for a copy: what the `if a < b` around it compared
    bar_is_open: bool = False  # one of them is a variable of the script's, at zero or infinity
    is_empty: bool = False  # for a copy: the module has no parameter and no buffer


@dataclass(slots=True)
class Agreement:
    """The script compared two tensors of one shape after a forward pass, as for an accuracy."""

    position: int  # of the pass, in `Trace.events`
    values: int
    equal: int = 0


class Edit(StrEnum):
    BUFFER_IN_EVAL_MODE = "buffer-in-eval-mode"  # only in stored traces
    FROM_ITSELF = "from-itself"  # trained weights were averaged with themselves, or copied over
    LOAD_OVERWRITTEN = "load-overwritten"  # before the model had run on what was loaded


@dataclass(slots=True)
class StateEdit:
    edit: Edit
    step: int
    stack: Stack
    name: str = ""  # of one of the tensors
    cause: Stack = ()  # the evaluation, the line that took the view, or the load


@dataclass(slots=True)
class Cohort:
    """A set of parameters that every event treated alike. One entry keeps a trace small."""

    tensors: int = 0
    values: int = 0
    example: str = ""
    built_at: Stack = ()
    in_module: bool = True  # false for a bare tensor
    dtypes: tuple[str, ...] = ()  # that its parameters had when they were last seen
    # In a run of `check`: each parameter's name, number of values and weight decay.
    members: tuple[tuple[str, int, float], ...] = ()


@dataclass(slots=True)
class Model:
    name: str = ""
    params: Params = 0  # what `parameters()` yielded at any time
    recurrent: bool = False  # it holds one of torch's recurrent layers or cells
    attention: bool = False  # it holds an `nn.MultiheadAttention`


@dataclass(frozen=True, slots=True)
class RankEnding:
    status: Status = "finished"
    stack: Stack = ()


@dataclass(slots=True)
class Outcome:
    status: Status = "finished"
    error: str = ""  # the exception's class
    message: str = ""
    traceback: str = ""
    stack: Stack = ()
    starved: bool = False  # of time or memory, as other jobs on the machine could have caused
    # Of a job of ranks that did not complete: the first at fault if one is, and where each stood.
    rank: int | None = None
    ranks: tuple[RankEnding, ...] = ()

    @property
    def completed(self) -> bool:
        return self.status in ("finished", "capped")


@dataclass(slots=True)
class Setup:
    """How the script was run. All of it is needed to repeat the run."""

    target: str = ""
    args: tuple[str, ...] = ()
    seed: int | None = 0  # None: buglab did no seeding
    threads: int | None = 1
    max_steps: int | None = None
    rank: int = 0  # each process of a job has a trace of its own
    world_size: int = 1
    nproc: int | None = None  # how many ranks buglab started; None: any are the script's own
    compile: bool = False  # `torch.compile` really compiled
    device: str | None = None  # "cpu": the GPUs were hidden; "cuda": it was given one
    short: bool = False  # its loaders' passes were cut, and its long intervals scaled down
    as_gpu: bool = False  # if it had no GPU, it was told that it had one
    cuts: Cuts | None = None  # with `short`


@dataclass(slots=True)
class Trace:
    setup: Setup = field(default_factory=Setup)
    outcome: Outcome = field(default_factory=Outcome)
    environment: dict[str, str] = field(default_factory=dict)
    events: list[Event] = field(default_factory=list)
    cohorts: list[Cohort] = field(default_factory=list)
    models: list[Model] = field(default_factory=list)
    moved: Params = 0  # changed at some time after their first gradient
    ran_with_grad: Params = 0  # needed a gradient while their module ran in grad mode
    ran_in_train_mode: Params = 0
    output: str = ""  # the end of what a terminal would have shown
    partial_lines: list[Printed] = field(default_factory=list)  # overwritten, or never ended
    # The files that it wrote, by path from the project's root. Each has its text or its values.
    files: dict[str, str] = field(default_factory=dict)
    contents: dict[str, Contents] = field(default_factory=dict)
    writes: dict[str, Write] = field(default_factory=dict)
    deleted: list[str] = field(default_factory=list)  # those that it removed again
    settings: list[tuple[str, str]] = field(default_factory=list)  # see `comparison.settings`
    libraries: dict[str, str] = field(default_factory=dict)  # the versions of those it imported
    asked_to_compile: bool = False  # the script used `torch.compile`
    autocast_disabled: bool = False  # the script's first autocast block was
    intervals: list[Interval] = field(default_factory=list)  # that `--short` scaled down
    witnessed: list[str] = field(default_factory=list)  # the job's witnesses that ran
    notes: list[str] = field(default_factory=list)  # what the probe skipped or could not see
    probe_faults: list[str] = field(default_factory=list)  # the notes that are its own errors
    seconds: float = 0.0
    peak_rss: int = 0
    gpu_share: float = 0.0  # of its fullest GPU's memory, at its peak
    # The SHA-256 of each of the user's files that ran or was read as source, by its name.
    user_files: dict[str, str] = field(default_factory=dict)
    # A digest of each of the project's other files that it read, by the name that it opened.
    input_files: dict[str, str] = field(default_factory=dict)
    # The libraries' files through which it called torch: the full path, by that under `sys.path`.
    library_files: dict[str, str] = field(default_factory=dict)
    # In a baseline: for the code in those files, the script first, a short digest of each line.
    line_digests: dict[str, str] = field(default_factory=dict)
    blind_spots: list[BlindSpot] = field(default_factory=list)
    attempts: list[Attempt] = field(default_factory=list)  # at the probe's experiments
    dependences: list[Dependence] = field(default_factory=list)  # that its replays found
    evidence: list[Evidence] = field(default_factory=list)  # that its other experiments found
    trial: str = ""  # of an inspection run that could not fork: see `Inspection.trials`
    sequence_first: list[int] = field(default_factory=list)  # models with rows on the second axis
    # The kind of digest that its batches, targets and outputs have: see `probe.fingerprints`.
    device_digests: bool = False
    weights: list[Weights] = field(default_factory=list)
    histories: list[History] = field(default_factory=list)  # in a job of several ranks
    state_edits: list[StateEdit] = field(default_factory=list)
    shards: list[tuple[str, Shard]] = field(default_factory=list)  # of DTensor parameters, by name
    # Until `make_norms_whole`: its gradient norms are shares, whose squares add up over these.
    norms_shared_by: tuple[int, ...] = ()
    agreements: list[Agreement] = field(default_factory=list)
    # What a `Watch` asked for.
    not_finite_at: Stack = ()  # the operation that made the first NaN or infinity
    state_watched: bool = False
    states: list[State] = field(default_factory=list)
    layers_at: int | None = None  # the step that the next three are from
    batch_tensors: list[Projected] = field(default_factory=list)
    layer_outputs: list[Projected] = field(default_factory=list)
    # By layer: the user's line that built it, and the `forward` methods of it and its parent.
    layer_sites: dict[str, Stack] = field(default_factory=dict)
    handovers: list[Handover] = field(default_factory=list)
    lineage: Lineage | None = None
    drift: Drift | None = None  # in a baseline
    variation: Variation | None = None  # in a baseline
    launched_at: int | None = None  # how many events there were when it first called `mp.spawn`
    # Only format 2 has these: how many lines of each text file came before the model first ran,
    # digests of other files, and projections of checkpoints.
    early_lines: dict[str, int] = field(default_factory=dict)
    unread_files: dict[str, int] = field(default_factory=dict)
    saved: list[Projected] = field(default_factory=list)
    # The format in which it was first stored. Whatever later formats added was not observed.
    format: int = FORMAT
    # In rank 0's trace, those of the job's other ranks, in order. Its `outcome` is then the job's.
    peers: list["Trace"] = field(default_factory=list)

    @property
    def ranks(self) -> tuple["Trace", ...]:
        return (self, *self.peers)

    def of(self, kind: type[AnEvent]) -> Iterator[AnEvent]:
        return (event for event in self.events if isinstance(event, kind))

    @property
    def steps(self) -> int:
        return next((e.step for e in reversed(self.events) if isinstance(e, Update)), 0)

    def cohorts_in(self, params: Params) -> list[Cohort]:
        return [cohort for bit, cohort in enumerate(self.cohorts) if params >> bit & 1]
