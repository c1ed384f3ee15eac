"""The experiments of `check`: what an inspection run is asked for, and what comes back.

Stored traces hold these values. Their words are in `buglab.analysis.experiments`.
"""

from dataclasses import dataclass, field
from enum import StrEnum

from buglab.trace.sites import Stack

Lines = tuple[tuple[str, int], ...]  # a call stack's files and lines
MOST_TRIAL_JOBS = 24  # where a trial cannot be a fork
FORK_LOST = "its fork hung or was killed"  # the trials are then made again, as jobs
STALLED = "running-value-stalls"  # its evidence with no numbers names a total for a second run
EDITED = "weights-edited"  # evidence from the main run, which calls for the experiment on weights
UPDATES_IN_A_SHORT_INTERVAL = 3  # it takes three values to see that a variable counts updates


class Experiment(StrEnum):
    LATER_TOKENS = "later-tokens"
    OTHER_ROWS = "other-rows"
    PADDING = "padding"
    CURRENT_WEIGHTS = "current-weights"

    OUTPUT_RANGE = "output-range"
    INITIAL_WEIGHTS = "initial-weights"
    CONSTANT_TERMS = "constant-terms"
    UNUSED = "unused"
    SHARED_DRAWS = "shared-draws"
    PRECISION = "precision"

    METRICS = "metrics"
    REPEATED_ROWS = "repeated-rows"
    OTHER_RANKS = "other-ranks"
    SHARES = "shares"
    ACCUMULATION = "accumulation"
    MORE_PADDING = "more-padding"
    CUSTOM_BACKWARD = "custom-backward"
    GRADIENT = "gradient"
    WEIGHTS = "weights"
    BUFFERS = "buffers"
    STORED_DATA = "stored-data"
    BROADCASTS = "broadcasts"

    TARGETS = "targets"
    TARGET_REACH = "target-reach"
    VALIDATION_DATA = "validation-data"

    LOSS_TERMS = "loss-terms"
    RESUME = "resume"


IN_INSPECTION = (
    Experiment.BROADCASTS,
    *(Experiment.OUTPUT_RANGE, Experiment.INITIAL_WEIGHTS, Experiment.CONSTANT_TERMS),
    *(Experiment.UNUSED, Experiment.SHARED_DRAWS, Experiment.PRECISION),
    *(Experiment.LATER_TOKENS, Experiment.OTHER_ROWS, Experiment.PADDING),
    Experiment.CURRENT_WEIGHTS,
    *(Experiment.METRICS, Experiment.REPEATED_ROWS, Experiment.ACCUMULATION),
    *(Experiment.MORE_PADDING, Experiment.CUSTOM_BACKWARD, Experiment.STORED_DATA),
    *(Experiment.BUFFERS, Experiment.OTHER_RANKS, Experiment.SHARES),
    *(Experiment.GRADIENT, Experiment.WEIGHTS),
)


class Obstacle(StrEnum):
    DOES_NOT_APPLY = "does-not-apply"
    INSPECTION_FAILED = "inspection-failed"
    TRIAL_FAILED = "trial-failed"
    TAPE_FULL = "tape-full"
    TOO_MANY_TRIALS = "too-many-trials"
    SEVERAL_RANKS = "several-ranks"
    EVALUATION_TOO_LATE = "evaluation-too-late"
    NOTHING_REPORTED = "nothing-reported"
    REPORT_TOO_LATE = "report-too-late"
    PASS_TOO_LONG = "pass-too-long"
    NO_PLAIN_BATCHES = "no-plain-batches"
    OUTPUTS_MOVED = "outputs-moved"
    WEIGHTS_EDITED = "weights-edited"
    NO_DIVISOR = "no-divisor"
    NO_SLOPE = "no-slope"
    NOT_IN_FLOAT64 = "not-in-float64"
    NO_FORWARD_PASS = "no-forward-pass"
    NO_NEXT_TOKEN = "no-next-token"
    NO_MASK = "no-mask"
    NO_SEPARATE_ROWS = "no-separate-rows"
    NOT_REPEATABLE = "not-repeatable"
    REPLAY_RAISED = "replay-raised"
    NOT_REPLAYABLE = "not-replayable"
    NO_PREDICTIONS = "no-predictions"
    TOO_FEW_UPDATES = "too-few-updates"

    NO_TARGETS = "no-targets"
    NO_OWN_BACKWARD = "no-own-backward"
    NO_INPUT_ROWS = "no-input-rows"
    NO_EVALUATION = "no-evaluation"

    NO_RESUME_ARGS = "no-resume-args"
    NO_CHECKPOINT = "no-checkpoint"
    CHECKPOINT_IN_CUT_PASS = "checkpoint-in-cut-pass"
    RUN_UNFINISHED = "run-unfinished"
    RUN_NOT_REPEATABLE = "run-not-repeatable"
    FILES_NOT_CARRIED = "files-not-carried"
    RESUME_FAILED = "resume-failed"
    CHECKPOINT_NOT_LOADED = "checkpoint-not-loaded"
    RESUME_ROUNDS = "resume-rounds"


# The script has nothing for the experiment to test, so the summary does not mention it.
INAPPLICABLE = {
    Obstacle.DOES_NOT_APPLY,
    Obstacle.NO_NEXT_TOKEN,
    Obstacle.NO_MASK,
    Obstacle.NO_EVALUATION,
}


@dataclass(frozen=True, slots=True)
class Attempt:
    """An experiment ran, whatever it found, or met an obstacle."""

    experiment: Experiment
    obstacle: Obstacle | None = None
    detail: str = ""  # shown after the reason, such as the error that was raised


def lines_of(stack: Stack) -> Lines:
    return tuple((site.file, site.line) for site in stack)


@dataclass(frozen=True)
class Inspection:
    """A short run that is thrown away, so that experiments may do to it what they like."""

    updates: int  # it makes at least so many, unless the script ends
    patience: float  # in seconds, for a fork that keeps busy and does not answer
    # The main run's calls of a model, each with its `training` flag, since one line may serve both.
    training_calls: tuple[tuple[Lines, bool], ...] = ()
    evaluation_calls: tuple[tuple[Lines, bool], ...] = ()
    # The passes over loaders that fed its evaluations, each with its dataset's length.
    evaluation_passes: tuple[tuple[Lines, int | None], ...] = ()
    passes: int = 1  # the most backward passes in one of the first updates
    # Each printed result's template, with the update until which it is awaited. None if none is.
    reports: tuple[tuple[str, int], ...] | None = None
    pauses_by: int = 0  # the update after its first evaluation and save, if training goes on
    edits_weights: bool = False  # the main run changed its weights between two updates
    hurries: bool = False  # every test such as `step % 100 == 0` is made to hold within 3 updates
    splits_evaluation: bool = False  # ranks that train one model each evaluate other rows
    may_fork: bool = True
    # Without forks each trial is a job. These are the pickled results of the earlier ones, in hex.
    trials: tuple[str, ...] = ()


@dataclass(slots=True)
class Evidence:
    """What an experiment measured against a rule. The rule puts it into words."""

    rule: str
    stack: Stack  # the line to fix
    numbers: dict[str, float] = field(default_factory=dict)
    names: dict[str, str] = field(default_factory=dict)  # of a layer or an operator, for example
    related: tuple[Stack, ...] = ()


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
