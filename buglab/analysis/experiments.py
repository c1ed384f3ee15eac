"""The words for each experiment, and for each reason why something was not examined."""

from buglab.trace.experiments import Experiment, Obstacle
from buglab.trace.watch import BlindSpot

# To follow "ran:" or "could not run:".
NAMES = {
    Experiment.LATER_TOKENS: "changing later tokens",
    Experiment.OTHER_ROWS: "changing the other rows of a batch",
    Experiment.PADDING: "changing the padding",
    Experiment.CURRENT_WEIGHTS: "looking for stale weights",
    Experiment.METRICS: "changing and regrouping an evaluation's batches",
    Experiment.REPEATED_ROWS: "changing the rows that a distributed sampler repeats",
    Experiment.OTHER_RANKS: "changing the other ranks' part of an evaluation",
    Experiment.SHARES: "adding to each batch's loss, to see the printed means move",
    Experiment.ACCUMULATION: "weighing the micro-batches of an update",
    Experiment.MORE_PADDING: "padding a batch further",
    Experiment.CUSTOM_BACKWARD: "comparing each custom backward with finite differences",
    Experiment.BUFFERS: "following buffers through an evaluation",
    Experiment.STORED_DATA: "reading the same samples again",
    Experiment.OUTPUT_RANGE: "comparing the output's range with what the loss needs",
    Experiment.INITIAL_WEIGHTS: "examining the initial weights",
    Experiment.CONSTANT_TERMS: "looking for constant loss terms",
    Experiment.UNUSED: "looking for unused results and layers",
    Experiment.SHARED_DRAWS: "tracing random draws to inputs and targets",
    Experiment.PRECISION: "following running values in half precision",
    Experiment.BROADCASTS: "looking for broadcasts",
    Experiment.TARGETS: "comparing targets with inputs",
    Experiment.TARGET_REACH: "finding which tokens a prediction depends on",
    Experiment.VALIDATION_DATA: "comparing validation data with training data",
    Experiment.LOSS_TERMS: "nudging the weights under a loss term with no graph",
    Experiment.RESUME: "stopping and resuming",
}
# To follow "because". An obstacle in `INAPPLICABLE` is never shown, and needs no words.
REASONS = {
    Obstacle.INSPECTION_FAILED: "the short second run, in which experiments are made, failed",
    Obstacle.TRIAL_FAILED: "the script failed after the experiment's change",
    Obstacle.TAPE_FULL: "the script runs more torch operators than buglab records",
    Obstacle.TOO_MANY_TRIALS: "other experiments had used up the extra runs that buglab allows",
    Obstacle.SEVERAL_RANKS: "it only works on a single process",
    Obstacle.EVALUATION_TOO_LATE: "the short second run ended before the first evaluation",
    Obstacle.NOTHING_REPORTED: "no number was printed or logged after the first evaluation",
    Obstacle.REPORT_TOO_LATE: "the short second run ended before a result was printed",
    Obstacle.PASS_TOO_LONG: "the evaluation has more than 64 batches",
    Obstacle.OUTPUTS_MOVED: "the change also moved the model's outputs or its random numbers",
    Obstacle.NOT_IN_FLOAT64: "it could not be called alone in float64",
    Obstacle.NO_FORWARD_PASS: "training was not seen to call the model as `model(x)`",
    Obstacle.NO_SEPARATE_ROWS: "buglab could not tell which axis of the batch holds the examples",
    Obstacle.NOT_REPEATABLE: "the model gives different outputs for the same batch",
    Obstacle.REPLAY_RAISED: "it raised an error",
    Obstacle.NOT_REPLAYABLE: "the model cannot safely be called a second time",
    Obstacle.NO_PREDICTIONS: "buglab could not match the model's output to its input",
    Obstacle.TOO_FEW_UPDATES: "the run made too few updates",
    Obstacle.NO_TARGETS: "none of torch's loss functions was given a target for each row",
    Obstacle.NO_OWN_BACKWARD: "the embedding is frozen, or a second backward pass is unsafe",
    Obstacle.NO_INPUT_ROWS: "the inputs of training and evaluation could not be compared",
    Obstacle.NO_RESUME_ARGS: "--resume-args was not given",
    Obstacle.NO_CHECKPOINT: "no checkpoint was saved between two updates",
    Obstacle.CHECKPOINT_IN_CUT_PASS: "every checkpoint fell inside an epoch that --short had cut",
    Obstacle.RUN_UNFINISHED: "the uninterrupted run timed out",
    Obstacle.RUN_NOT_REPEATABLE: "the script does not repeat from run to run",
    Obstacle.FILES_NOT_CARRIED: "the files that the script wrote could not be copied",
    Obstacle.RESUME_FAILED: "the resumed run did not complete",
    Obstacle.CHECKPOINT_NOT_LOADED: "the new process did not load the weights that had been saved",
    Obstacle.RESUME_ROUNDS: "the resumed run differs by a rounding error, which may hide more",
}
# To follow the script's name.
BLIND_SPOTS = {
    BlindSpot.UNREADABLE_WEIGHTS: "trains weights that buglab cannot read",
    BlindSpot.OTHER_THREAD: "trains in a thread other than the main one, which was not examined",
    BlindSpot.OTHER_PROCESS: "also trains in a process that was not examined",
    BlindSpot.UNCOUNTED_UPDATES: "began to update by hand, which an accelerator shows too late",
}
