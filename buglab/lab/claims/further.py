"""The claims about further mistakes and controls, and the test of each claim on one trial."""

import math
import re

from buglab.analysis.wording import count, figure, told_apart
from buglab.comparison import Cause
from buglab.lab.claims.cases import (
    ADAM,
    BATCH_NORM,
    CLIP,
    DECAY_OVERFLOWS,
    MOMENTUM,
    RECURRENT,
    TRANSFORMER,
    Case,
)
from buglab.lab.claims.core import curve, losses
from buglab.lab.claims.judging import Claim, Reading, how_it_stops

EXPLOSION = 100  # times the largest norm of the clipped run
_DECIMAL = re.compile(r"\d+\.\d+")


def gradient_explodes(case: Case) -> Reading:
    before = curve(case.reference, "grad_norm_before_clip").values()
    old = max(filter(None, before), default=0.0)
    new = case.mutant.measures.largest_grad_norm or 0.0
    if None in curve(case.mutant, "grad_norm").values():
        new = math.inf
    return new > EXPLOSION * old, (
        f"without the clip the gradient's norm reaches {figure(new)}; "
        f"with it, {figure(old)} before clipping"
    )


def loss_turns_nan(case: Case) -> Reading:
    if case.row.verdict == "crash":
        return None, how_it_stops(case)
    if case.mutant.measures.loss_is_finite:
        return False, losses(case)
    return True, "the loss is no longer finite"


def update_ignores_clip(case: Case) -> Reading:
    """Compare the first update, where both sides have the same weights and no optimizer state."""
    old, new = case.reference.measures, case.mutant.measures
    if not (
        old.first_grad_norm
        and new.first_grad_norm
        and old.first_update_size
        and new.first_update_size
    ):
        return None, "the first update was not measured"
    gradient = new.first_grad_norm / old.first_grad_norm
    update = new.first_update_size / old.first_update_size
    if gradient <= 1:
        return None, "the first gradient is under the clipping limit"
    measured = (
        f"without the clip, the first gradient has norm {figure(new.first_grad_norm)} "
        f"(reference: {figure(old.first_grad_norm)}) and the first update "
        f"{figure(new.first_update_size)} (reference: {figure(old.first_update_size)})"
    )
    if not ADAM.holds_in(case):
        return None, f"under SGD, for contrast: {measured}"
    return update < math.sqrt(gradient), measured


def statistics_take_in_validation(case: Case) -> Reading:
    old, new = (run.measures.evaluation_norm_updates for run in (case.reference, case.mutant))
    passes = count(new or 0, "evaluation pass", "evaluation passes")
    return (new or 0) > (old or 0), f"{passes} update the statistics (reference: {old})"


def nothing_changes(case: Case) -> Reading:
    if case.row.verdict == "equivalent":
        return True, "the weights are bit-identical to the reference's"
    return False, f"its verdict is {case.row.verdict}"


def objective_changes(case: Case) -> Reading:
    old, new = case.reference.measures.first_loss, case.mutant.measures.first_loss
    return old != new, "on the same weights and batch the loss is {1}, not {0}".format(
        *told_apart(old, new)
    )


def broadcasts_and_runs_on(case: Case) -> Reading:
    if "loss-broadcast" not in case.row.rules:
        return False, "the loss does not broadcast"
    return True, f"it broadcasts, {'warns' if case.row.warnings else 'does not warn'}, and finishes"


def layers_are_unregistered(case: Case) -> Reading:
    old, new = case.reference.measures.optimized_values, case.mutant.measures.optimized_values
    if old is None or new is None:
        return None, "the parameters were not counted"
    if case.row.verdict == "crash":  # as on a GPU, where the layers stay behind
        return None, how_it_stops(case)
    return new < old, f"the optimizer is given {new:,} values (reference: {old:,})"


def attribute_is_not_saved(case: Case) -> Reading:
    old, new = case.reference.measures.saved_values, case.mutant.measures.saved_values
    if old is None or new is None:
        return None, "no checkpoint was counted"
    return new < old, f"the checkpoint holds {new:,} values (reference: {old:,})"


def attribute_is_not_moved(case: Case) -> Reading:
    if case.row.verdict == "crash":
        return True, how_it_stops(case)
    return None, "it does not fail, which is possible if no model moves or the tensor is a scalar"


def hooks_are_skipped(case: Case) -> Reading:
    if Cause.FORWARD not in case.causes:
        return False, "the forward pass matches the reference's"
    return True, f"a model with a hook computes a different loss from update {case.row.first_step}"


def construction_raises(case: Case) -> Reading:
    if case.row.verdict != "crash":
        return False, "it runs to its end"
    return not case.mutant.measures.steps, f"{how_it_stops(case)} before the first update"


def tensor_is_unconverted(case: Case) -> Reading:
    if case.row.verdict == "crash":
        return True, case.row.reason
    return bool(case.row.changes), "the run changes" if case.row.changes else "nothing changes"


def only_the_printed_mean_changes(case: Case) -> Reading:
    change = next((each for each in case.row.changes if each.cause is Cause.PRINTED), None)
    if change is None:
        return False, "the printed losses match the reference's"
    return True, f"prints “{change.mutant}”, not “{change.reference}”"


def dataset_is_altered(case: Case) -> Reading:
    if "dataset-altered" not in case.row.rules:
        return False, "the dataset's arrays stay as they were"
    return True, f"fetching a row changes the dataset's own array; {losses(case)}"


def host_waits_more(case: Case) -> Reading:
    old, new = case.reference.measures.host_syncs, case.mutant.measures.host_syncs
    return new > old, f"reads {count(new, 'value')} from tensors (reference: {old:,})"


def no_longer_repeats(case: Case) -> Reading:
    if Cause.REPEATABILITY in case.causes:
        return True, "two runs of the mutant differ, although torch is seeded"
    return False, "two runs of the mutant are bit-identical to each other"


def logs_the_next_rate(case: Case) -> Reading:
    change = next((each for each in case.row.changes if each.cause is Cause.PRINTED), None)
    if change is None:
        return False, "the printed learning rates match the reference's"
    pairs = zip(_DECIMAL.findall(change.reference), _DECIMAL.findall(change.mutant), strict=False)
    printed = next((new for old, new in pairs if old != new), None)
    following = curve(case.mutant, "lr").get(change.step + 1)
    if printed is None or following is None:
        return None, "the next update's rate is not stored"
    shown = f"{following:.{len(printed.partition('.')[2])}f}"
    return printed == shown, f"prints {printed} after update {change.step}; the next uses {shown}"


def resumed_run_diverges(case: Case) -> Reading:
    if case.mutant.measures.weights_digest == case.reference.measures.weights_digest:
        return False, "it ends with the weights of the run that restores everything"
    return True, f"it diverges from the run that restores everything; {losses(case)}"


_EXPLODES = (
    f"removing the clip takes the gradient norm above {EXPLOSION} times the largest in the "
    "clipped run"
)
_IDENTICAL = "weights, metrics and memory match the reference's, with no new warning"
_UNREPEATABLE = "two runs of the mutant differ, while two of the reference do not"

FURTHER_CLAIMS = (
    Claim(
        "clip-saves-recurrent-nets",
        "Clipping keeps the gradients of a recurrent net from exploding.",
        _EXPLODES,
        {"clip-missing": ""},
        gradient_explodes,
        shows=["largest_grad_norm", "grad_norm", "grad_norm_before_clip"],
        about=(RECURRENT,),
        causes=[(MOMENTUM,)],
    ),
    Claim(
        "clip-saves-transformers",
        "Clipping keeps the gradients of a transformer from exploding.",
        _EXPLODES,
        {"clip-missing": ""},
        gradient_explodes,
        shows=["largest_grad_norm", "grad_norm", "grad_norm_before_clip"],
        about=(TRANSFORMER,),
        # Adam bounds each update, so a large gradient cannot bring about a larger one.
        causes=[(MOMENTUM,)],
        limit="the transformer is small and shallow, and it warms up",
    ),
    Claim(
        "high-rate-gives-nan",
        "A learning rate that is too high gives NaN.",
        "the loss is not finite at the end, at a million times the learning rate",
        {"lr-too-high": ""},
        loss_turns_nan,
        shows=["final_loss", "loss"],
        reads_crashes=True,
        causes=[(MOMENTUM, ~CLIP), (DECAY_OVERFLOWS,), (RECURRENT,)],
    ),
    Claim(
        "clip-does-not-limit-adam",
        "A clip limits the gradient's norm, and not the size of AdamW's update.",
        "removing the clip enlarges the first update far less than it enlarges the gradient",
        {"clip-missing": ""},
        update_ignores_clip,
        shows=["first_grad_norm", "first_update_size"],
        limit="only the first update is compared, where both sides have the same weights",
    ),
    Claim(
        "statistics-take-in-validation",
        "Without eval(), BatchNorm's running statistics are updated from validation data.",
        "a BatchNorm layer updates its running statistics during an evaluation",
        {"eval-mode-missing": ""},
        statistics_take_in_validation,
        shows=["evaluation_norm_updates"],
        about=(BATCH_NORM,),
    ),
    Claim(
        "late-clearing-is-valid",
        "Clearing the gradients after the step, or between forward and backward, is valid.",
        _IDENTICAL,
        {
            "zero-grad-after-step": "after the step",
            "zero-grad-after-forward": "between forward and backward",
        },
        nothing_changes,
        shows=["weights_digest", "loss"],
    ),
    Claim(
        "inference-mode-is-valid",
        "inference_mode can replace no_grad.",
        _IDENTICAL,
        {"inference-mode": ""},
        nothing_changes,
        shows=["weights_digest", "loss"],
    ),
    Claim(
        "softmax-changes-objective",
        "A softmax before cross-entropy changes the objective.",
        "the first loss differs from the reference's",
        {"softmax-before-loss": ""},
        objective_changes,
        shows=["first_loss", "loss"],
    ),
    Claim(
        "shapes-broadcast",
        "(N,1) predictions against (N,) targets broadcast, may warn, and do not stop the run.",
        "the loss is given shapes that broadcast, and the run completes",
        {"target-broadcast": ""},
        broadcasts_and_runs_on,
        shows=["steps", "output"],
    ),
    Claim(
        "plain-list-is-unregistered",
        "Layers in a plain list are not registered.",
        "fewer parameters reach the optimizer",
        {"layers-in-plain-list": ""},
        layers_are_unregistered,
        shows=["optimized_values"],
        reads_crashes=True,
    ),
    Claim(
        "attribute-is-not-saved",
        "A plain tensor attribute is not saved.",
        "the checkpoint holds fewer values",
        {"buffer-as-attribute": ""},
        attribute_is_not_saved,
        shows=["saved_values"],
    ),
    Claim(
        "attribute-is-not-moved",
        "A plain tensor attribute is not moved with its model.",
        "the run raises once the model is on a GPU",
        {"buffer-as-attribute": ""},
        attribute_is_not_moved,
        shows=["output"],
        reads_crashes=True,
        needs_gpu=True,
    ),
    Claim(
        "forward-skips-hooks",
        "Calling forward directly skips hooks.",
        "a model whose hook changes its input computes a different loss",
        {"forward-called-directly": ""},
        hooks_are_skipped,
        shows=["changes", "loss"],
    ),
    Claim(
        "super-init-is-required",
        "A module's constructor must call super().__init__().",
        "the run raises before its first update",
        {"super-init-missing": ""},
        construction_raises,
        shows=["steps", "output"],
        reads_crashes=True,
    ),
    Claim(
        "to-leaves-its-tensor",
        "x.to(...) leaves x as it was.",
        "the run raises or changes when the result of a real conversion is thrown away",
        {"to-result-discarded": ""},
        tensor_is_unconverted,
        shows=["changes", "output"],
        reads_crashes=True,
    ),
    Claim(
        "short-batch-is-overweighted",
        "A mean of batch means overweights a short batch.",
        "the printed mean differs from the one that weights each batch by its size",
        {"mean-of-batch-means": ""},
        only_the_printed_mean_changes,
        shows=["changes", "output"],
    ),
    Claim(
        "in-place-alters-dataset",
        "An in-place transform of a row alters the dataset.",
        "the dataset's arrays differ after a batch is fetched",
        {"dataset-row-in-place": ""},
        dataset_is_altered,
        shows=["changes", "final_loss", "validation_loss"],
    ),
    Claim(
        "item-waits-for-gpu",
        ".item() on every step makes the host wait for a GPU.",
        "more values are read from a GPU's tensors than in the reference",
        {"item-every-step": ""},
        host_waits_more,
        shows=["host_syncs"],
        needs_gpu=True,
    ),
    Claim(
        "torch-seeds-only-torch",
        "Seeding torch does not seed NumPy or random.",
        _UNREPEATABLE,
        {"numpy-unseeded": "of NumPy", "random-unseeded": "of random"},
        no_longer_repeats,
        shows=["unseeded_runs"],
    ),
    Claim(
        "workers-need-seeding",
        "Loader workers repeat only with a generator and a worker_init_fn.",
        f"{_UNREPEATABLE}, once both are removed",
        {"workers-unseeded": ""},
        no_longer_repeats,
        shows=["unseeded_runs"],
        limit="the worker draws from random, and from a seeded NumPy generator that the dataset "
        "holds; one that was given no seed would not repeat, with or without workers",
    ),
    Claim(
        "logged-rate-is-the-next",
        "A learning rate read after scheduler.step() is that of the next update.",
        "the printed rate is the one that the next update uses",
        {"lr-logged-after-step": ""},
        logs_the_next_rate,
        shows=["changes", "lr"],
    ),
    Claim(
        "weights-alone-do-not-resume",
        "Weights alone do not resume a run: it needs the optimizer's, the scheduler's and the "
        "generators' state too.",
        "leaving out any one of the three changes the final weights",
        {
            "optimizer-not-restored": "of the optimizer's state",
            "scheduler-not-restored": "of the scheduler's state",
            "generator-not-restored": "of the generators' state",
        },
        resumed_run_diverges,
        shows=["weights_digest", "final_loss", "validation_loss"],
    ),
)
