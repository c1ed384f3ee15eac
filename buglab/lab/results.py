"""What a lab run found. `results.json` holds exactly this.

Stored results name these fields, so none may be renamed, and a new one needs a default. A number
that was not finite is None.
"""

from dataclasses import dataclass, field
from enum import StrEnum

from buglab.comparison import Cause, Difference, Shown
from buglab.experiment.verdicts import Verdict

FORMAT = 1
# In the order in which pages list them.
VERDICTS = ("crash", "warning", "silent", "equivalent", "dormant", "inconclusive", "skipped")
LOOKS = ("broken", "worse", "unclear", "normal", "better")
MOST_SHARDS = 999_999


@dataclass
class Series:
    """Values by update number. A long series is thinned, keeping its extremes."""

    x: list[int] = field(default_factory=list)
    y: list[float | None] = field(default_factory=list)


@dataclass
class Fit:
    """A straight line through the bytes in use, over the stretches where graphs pile up."""

    per: str = "step"  # or "evaluation batch"
    slope: float = 0.0
    intercept: float = 0.0
    r_squared: float = 0.0
    points: Series = field(default_factory=Series)  # x counts from each stretch's start
    readings: int = 0  # how many points were fitted
    drops: int = 0  # how often the script freed graphs that it had kept across steps
    drops_between_epochs: bool = False  # it did so only from one epoch to the next


@dataclass
class Measures:
    steps: int = 0
    evaluations: int = 0
    first_loss: float | None = None
    final_loss: float | None = None  # of the experiment's `metric`
    loss_is_finite: bool = True
    largest_grad_norm: float | None = None  # as the optimizer saw it
    steps_without_gradient: int = 0
    clip_limit: float | None = None
    steps_clip_bound: int = 0  # updates whose gradient was really clipped
    clips_bound: int | None = None  # clip calls that shrank any gradient, used or not
    first_grad_norm: float | None = None
    first_update_size: float | None = None  # estimated
    weight_decay: float = 0.0  # the largest
    optimized_values: int | None = None  # in the parameters that the optimizers hold
    saved_values: int | None = None  # in the last checkpoint
    evaluation_norm_updates: int | None = None  # evaluation passes that moved running statistics
    first_lr: float | None = None
    lr_sum: float = 0.0
    lr_turns: int = 0  # how often the rate changed from falling to rising
    skipped_steps: int = 0  # by the scaler
    final_loss_scale: float | None = None
    most_kept_steps: int = 0  # earlier steps whose graphs were alive at once
    evaluation_graphs: int = 0
    most_evaluation_graphs: int = 0  # alive at once
    bytes_per_step: float | None = None
    peak_training_bytes: int | None = None  # above the level before the first forward pass
    peak_evaluation_bytes: int | None = None
    leak: Fit | None = None
    host_syncs: int = 0  # values read from tensors; on CUDA each waits for the GPU
    main_process_batches: int = 0
    weights_digest: str = ""  # of the final weights: equal digests are bit-identical weights
    seconds: float = 0.0  # no verdict depends on it
    peak_rss: int = 0
    # At the end, as a share of the weights' norm. None unless several ranks hold the same model.
    replica_distance: float | None = None


@dataclass
class Moment:
    """One call in a step's timeline."""

    action: str = ""  # forward, backward, clear, unscale, clip, step, scaler update or schedule
    place: str = ""
    text: str = ""  # the source line
    grad_norm: float | None = None  # in `.grad` afterwards, loss scale included
    note: str = ""
    skipped: bool = False  # a step that the scaler did not let through


@dataclass
class Boundary:
    """The class that a model with two inputs predicts over a grid, after each of some updates."""

    extent: list[float] = field(default_factory=list)  # left, right, bottom, top
    side: int = 0
    steps: list[int] = field(default_factory=list)
    # For each step, `side` squared digits, row by row from the bottom; "." where the output is NaN.
    grids: list[str] = field(default_factory=list)
    points: list[list[float]] = field(default_factory=list)  # x, y and class of evaluated samples


@dataclass
class Observation:
    """One run."""

    seed: int | None = 0
    measures: Measures = field(default_factory=Measures)
    # loss, validation_loss, grad_norm, grad_norm_before_clip, lr, loss_scale, kept_steps, memory,
    # evaluation_memory (by pass) and, for a mutant, weight_distance (estimated) and loss_gap. Seeds
    # after the first keep only the two losses. On a GPU, device_memory and host_memory too.
    # With several ranks these are rank 0's, and replicas add replica_distance (estimated).
    curves: dict[str, Series] = field(default_factory=dict)
    output: str = ""  # the last lines printed
    boundary: Boundary | None = None
    # With several ranks, each one's loss and grad_norm. On the first seed only.
    ranks: list[dict[str, Series]] = field(default_factory=list)


class Trait(StrEnum):
    """A property of a loop that can decide whether a mistake has an effect."""

    ADAPTIVE = "adaptive"  # Adam or a relative
    MOMENTUM = "momentum"
    CLIP = "clip"
    ACCUMULATION = "accumulation"
    AUTOCAST = "autocast"
    SCALER = "scaler"
    DROPOUT = "dropout"
    BATCH_NORM = "batch norm"
    RECURRENT = "recurrent"
    ATTENTION = "attention"


@dataclass
class Experiment:
    """One loop on one device in one precision."""

    loop: str = ""
    device: str = ""
    precision: str = ""
    built_in: bool = True
    skipped: str = ""  # the reason, if it was not run
    environment: dict[str, str] = field(default_factory=dict)
    metric: str = "validation loss"  # or "training loss": what `looks` is judged on
    normal_range: list[float] = field(default_factory=list)  # of the final metric: low, high
    references: list[Observation] = field(default_factory=list)  # one for each seed
    notes: list[str] = field(default_factory=list)
    variant_of: str = ""  # the loop whose script this one runs, with other arguments
    traits: list[Trait] | None = None  # as its reference showed; None if they were not recorded
    left_out: list[str] = field(default_factory=list)  # entries that only `--all` tries here


@dataclass
class Change:
    """The first difference of one kind."""

    step: int = 0
    cause: Cause = Cause.UPDATE
    detail: str = ""
    reference: str = ""
    mutant: str = ""
    shown: Shown = Shown.VALUES
    ranks: list[int] = field(default_factory=list)  # those that show it, in a distributed job

    @classmethod
    def of(cls, found: Difference) -> "Change":
        values = found.old, found.new, found.shown, list(found.ranks)
        return cls(found.step, found.cause, found.detail, *values)


@dataclass
class PrintedNumber:
    """The first number that the two sides print differently, each time that it is printed."""

    label: str = ""  # the words before it
    per: str = "update"  # or "line", where several are printed after one update
    reference: Series = field(default_factory=Series)
    mutant: Series = field(default_factory=Series)


@dataclass
class Effect:
    """Mutant minus reference in the final metric, paired by seed, with a 95% t interval."""

    seeds: int = 0
    mean: float = 0.0
    low: float = 0.0
    high: float = 0.0


@dataclass
class CapTrial:
    """Both sides, run under one limit on memory."""

    limit_bytes: int = 0
    description: str = ""  # how the loop was run for this
    reference_completed: bool = False
    reference_peak_bytes: int = 0
    mutant_ran_out: bool = False
    mutant_message: str = ""


class SkipReason(StrEnum):
    NOT_APPLICABLE = "not applicable"  # the loop has no code that the edit applies to
    INVALID_PATCH = "invalid patch"
    NO_DEVICE = "no device"


class Mended(StrEnum):
    """What `check --fix` makes of a mutant that `check` finds."""

    AS_REFERENCE = "as the reference"
    DIFFERENTLY = "differently"  # the finding is gone, but the run is not the reference's
    CHOICE = "choice"  # edits are proven, but they train differently or may not be wanted
    NO = "no"


@dataclass
class Row:
    loop: str = ""
    mutant: str = ""
    device: str = ""
    precision: str = ""
    verdict: Verdict = Verdict.SKIPPED
    looks: str | None = None  # one of LOOKS: the final loss beside the reference's normal range
    first_step: int | None = None
    file: str | None = None
    line: int | None = None  # in a notebook, the line in the cell
    tests: str | None = None  # "caught" or "missed"

    cell: int | None = None
    looks_seeds: int = 0  # how many seeds `looks` rests on; 0 if that was not recorded
    entry: str = ""  # the catalogue's name, without a site's suffix
    group: str = ""  # core, control or further
    what: str = ""
    why: str = ""
    fix: str = ""
    sentence: str = ""  # the verdict, computed
    reason: str = ""  # for dormant, inconclusive and skipped
    error: str = ""  # what a crash shows
    exception: str = ""  # its class; empty for a time-out or a death by signal
    skip_reason: SkipReason | None = None
    warnings: list[str] = field(default_factory=list)  # those that the reference does not give
    changes: list[Change] = field(default_factory=list)  # the earliest first
    rules: list[str] = field(default_factory=list)  # of `check`, that fire only on the mutant
    mended: Mended | None = None
    telling_curve: str = ""  # the curve that shows the change best
    printed: PrintedNumber | None = None
    patch: str = ""
    setup_patch: str = ""  # applied to both sides
    same_as: str = ""  # an earlier mutant of the catalogue that makes this very patch here
    command: str = ""
    runs: list[Observation] = field(default_factory=list)  # one for each seed
    reference: Observation | None = None  # only where the set-up gives it a reference of its own
    # For a mistake in seeding: the mutant's two runs that buglab did not seed.
    unseeded_runs: list[Observation] = field(default_factory=list)
    timeline_step: int | None = None
    reference_timeline: list[Moment] = field(default_factory=list)
    timeline: list[Moment] = field(default_factory=list)
    effect: Effect | None = None
    cap_trial: CapTrial | None = None
    tests_status: str = ""  # caught, missed, timeout or not reached; empty if they were not run
    tests_output: str = ""
    tests_hint: str = ""  # for a miss: the pytest that would catch it


@dataclass
class Shard:
    """One part of a run that `--shard` split."""

    index: int = 1
    total: int = 1
    command: str = ""  # of the whole run
    sources: dict[str, str] = field(default_factory=dict)  # a digest of each file that ran


@dataclass
class Results:
    format: int = FORMAT
    environment: dict[str, str] = field(default_factory=dict)
    command: str = ""
    seconds: float = 0.0
    tests_command: str = ""
    shards: list[Shard] = field(default_factory=list)  # those present
    experiments: list[Experiment] = field(default_factory=list)
    results: list[Row] = field(default_factory=list)

    @property
    def counted(self) -> list[Row]:
        """The rows to count. A patch that several mutants make counts once in each experiment."""
        first: dict[tuple[str, ...], Row] = {}
        for row in self.results:
            first.setdefault((row.loop, row.device, row.precision, row.same_as or row.mutant), row)
        return list(first.values())
