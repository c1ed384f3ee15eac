"""What the tutorials claim about the core mistakes, and the test of each claim on one trial."""

import itertools

from buglab.analysis.wording import count, figure, size_in_bytes, told_apart
from buglab.comparison import Cause
from buglab.lab.claims.cases import (
    ACCUMULATION,
    BATCH_NORM,
    CLIP,
    DROPOUT,
    LARGE_GRAPH,
    MOMENTUM,
    SCALER,
    Case,
)
from buglab.lab.claims.judging import Claim, Reading
from buglab.lab.results import Moment, Observation

LARGE_MEMORY = 16 * 10**9  # leaks are extrapolated until they would fill this
LONG_RUN_STEPS = 100_000
DIVERGENCE = 10  # times the untrained loss; a run that merely wanders stays near that loss


def optimizer_is_orphaned(case: Case) -> Reading:
    if case.row.verdict == "equivalent":
        return False, "the weights are bit-identical to the reference's"
    return _no_update_had_a_gradient(case), _updates_without_gradient(case)


def gradients_pile_up(case: Case) -> Reading:
    old, new = map(_norm_before_backward, (case.row.reference_timeline, case.row.timeline))
    if new is None:
        return (
            False if case.row.verdict == "equivalent" else None,
            "no leftover gradient was recorded",
        )
    if new and not old:
        return True, "the backward pass adds to the gradient of the step before"
    return False, "the backward pass starts from the same gradient as the reference's"


def training_diverges(case: Case) -> Reading:
    measures = case.mutant.measures
    climbed = (measures.final_loss or 0) > DIVERGENCE * abs(measures.first_loss or 0)
    return climbed or not measures.loss_is_finite, losses(case)


def gradients_accumulate(case: Case) -> Reading:
    holds = gradients_pile_up(case)[0] and not case.mutant.measures.steps_without_gradient
    return bool(holds), _updates_without_gradient(case)


def gradients_are_wiped(case: Case) -> Reading:
    return _no_update_had_a_gradient(case), _updates_without_gradient(case)


def clip_does_nothing(case: Case) -> Reading:
    old, new = case.reference.measures, case.mutant.measures
    if not old.steps_clip_bound:
        return None, "the reference's gradients never reach the clipping limit"
    return not new.steps_clip_bound, (
        f"clips {new.steps_clip_bound:,} of {count(new.steps, 'update')} "
        f"(reference: {old.steps_clip_bound:,})"
    )


def early_clip_does_nothing(case: Case) -> Reading:
    """With gradient accumulation, a clip before `backward` sees the earlier micro-batches."""
    bound = case.mutant.measures.clips_bound
    if bound is None:  # older results hold one step's calls, and no count
        calls = itertools.pairwise(case.row.timeline)
        bound = sum(
            b.action == "clip" and (b.grad_norm or 0) < (a.grad_norm or 0) for a, b in calls
        )
    if bound:
        return False, f"it clips a partly accumulated gradient {count(bound, 'time')}"
    if ACCUMULATION.holds_in(case):
        return None, "it sees partly accumulated gradients, which stay under its limit"
    return clip_does_nothing(case)


def schedule_runs_too_fast(case: Case) -> Reading:
    old, new = case.reference.measures, case.mutant.measures
    rates = [rate for rate in curve(case.reference, "lr").values() if rate is not None]
    if not rates or not old.lr_sum:
        return None, "no learning rate was seen"
    # Allow a tenth of the rate's range, since a thinned curve may lack the exact point.
    last = rates[-1] + (max(rates) - rates[-1]) / 10
    early, late = (_first_step_down_to(run, last) for run in (case.mutant, case.reference))
    if early is None or late is None:
        return False, "the learning rate never falls as far as the reference's"
    measured = f"the learning rate has fallen by update {early:,} (reference: {late:,})"
    if new.lr_turns > old.lr_turns:
        measured += f", and rises again {count(new.lr_turns, 'time')}"
    sums = f"the rates sum to {figure(new.lr_sum)} (reference: {figure(old.lr_sum)})"
    return 2 * early <= late, f"{measured}; {sums}"


def first_rate_is_skipped(case: Case) -> Reading:
    old, new = case.reference.measures.first_lr, case.mutant.measures.first_lr
    if old == new:
        return False, f"the first update uses {figure(new)}, as the reference's does"
    return True, "the first update uses {1} (reference: {0})".format(*told_apart(old, new))


def pytorch_warns(case: Case) -> Reading:
    warned = any("lr_scheduler.step()" in warning for warning in case.row.warnings)
    return warned, "PyTorch warns about the order" if warned else "no new warning about the order"


def trains_in_eval_mode(case: Case) -> Reading:
    step = next((change.step for change in case.row.changes if change.cause is Cause.MODE), None)
    if step is None:
        return False, "training runs in the same mode as the reference"
    return True, f"eval mode from update {step:,}; {losses(case)}"


def validation_is_corrupted(case: Case) -> Reading:
    old, new = (curve(run, "validation_loss") for run in (case.reference, case.mutant))
    if not old:
        return None, "no validation loss was seen"
    return old != new, losses(case)


def evaluation_graphs_pile_up(case: Case) -> Reading:
    old, new = case.reference.measures, case.mutant.measures
    if new.leak and new.leak.slope > 0 and not old.leak:
        return True, f"grows by {size_in_bytes(new.leak.slope)} per {new.leak.per}"
    if 0 < new.evaluation_graphs <= 2 * new.evaluations:
        return None, "evaluation has too few batches to show growth"
    alive = count(new.most_evaluation_graphs, "graph")
    return False, f"no growth: at most {alive} alive, of {new.evaluation_graphs:,} built"


def graphs_are_kept(case: Case) -> Reading:
    old, new = case.reference.measures.most_kept_steps, case.mutant.measures.most_kept_steps
    return new > old, f"graphs of {count(new, 'earlier step')} are alive (reference: {old:,})"


def memory_explodes(case: Case) -> Reading:
    leak = case.mutant.measures.leak
    if case.row.precision != "fp32":
        return None, "not counted: what half-precision kernels allocate depends on the processor"
    if leak is None or not leak.slope > 0:
        grows, measured = graphs_are_kept(case)
        return None if grows else False, measured
    explodes = leak.slope * LONG_RUN_STEPS >= LARGE_MEMORY
    return explodes, f"grows by {size_in_bytes(leak.slope)} per {leak.per}"


def _no_update_had_a_gradient(case: Case) -> bool:
    measures = case.mutant.measures
    return 0 < measures.steps_without_gradient >= measures.steps - measures.skipped_steps


def _updates_without_gradient(case: Case) -> str:
    measures = case.mutant.measures
    return (
        f"no gradient on {measures.steps_without_gradient:,} of {count(measures.steps, 'update')}"
    )


def losses(case: Case) -> str:
    old, new = case.reference.measures.final_loss, case.mutant.measures.final_loss
    shown = "NaN" if new is None and not case.mutant.measures.loss_is_finite else figure(new)
    return f"{case.experiment.metric} {shown} (reference: {figure(old)})"


def _norm_before_backward(timeline: list[Moment]) -> float | None:
    backward = next((i for i, moment in enumerate(timeline) if moment.action == "backward"), 0)
    return (timeline[backward - 1].grad_norm or 0.0) if backward else None


def curve(run: Observation, name: str) -> dict[int, float | None]:
    series = run.curves.get(name)
    return dict(zip(series.x, series.y, strict=False)) if series else {}


def _first_step_down_to(run: Observation, level: float) -> int | None:
    """The first step at which the learning rate is back down to `level`, after any warm-up."""
    was_above = False
    for step, rate in curve(run, "lr").items():
        if rate is not None and rate > level:
            was_above = True
        elif rate is not None and was_above:
            return step
    return None


CORE_CLAIMS = (
    Claim(
        "conversion-orphans-optimizer",
        "Converting the model after the optimizer is built makes new parameters, and the "
        "optimizer goes on updating the discarded ones.",
        "no update has a gradient",
        {
            "convert-after-optimizer": "with PyTorch's defaults",
            "convert-after-optimizer-overwrite": (
                "under set_overwrite_module_params_on_conversion(True)"
            ),
        },
        optimizer_is_orphaned,
        shows=["steps", "steps_without_gradient", "grad_norm", "weights_digest"],
        causes=[(~SCALER,)],
        dormant_counts=True,
    ),
    Claim(
        "gradients-pile-up",
        "Without zero_grad, gradients pile up.",
        "a gradient is still there when the next backward pass starts",
        {"zero-grad-missing": ""},
        gradients_pile_up,
        shows=["timeline"],
    ),
    Claim(
        "training-diverges",
        "Without zero_grad, training diverges.",
        f"the loss turns NaN, or ends above {DIVERGENCE} times the untrained loss",
        {"zero-grad-missing": ""},
        training_diverges,
        shows=["first_loss", "final_loss", "validation_loss"],
        causes=[(MOMENTUM, ~CLIP)],
    ),
    Claim(
        "late-zero-grad-accumulates",
        "With zero_grad between backward and step, gradients accumulate (says one tutorial).",
        "updates have a gradient, and it is still there at the next backward pass",
        {"zero-grad-after-backward": ""},
        gradients_accumulate,
        shows=["steps", "steps_without_gradient", "grad_norm"],
    ),
    Claim(
        "late-zero-grad-wipes",
        "With zero_grad between backward and step, gradients are wiped and the loop runs on "
        "without learning (says another).",
        "the run completes, and no update has a gradient",
        {"zero-grad-after-backward": ""},
        gradients_are_wiped,
        shows=["steps", "steps_without_gradient", "grad_norm"],
        causes=[(~SCALER,)],
    ),
    Claim(
        "early-clip-does-nothing",
        "Clipping before backward is a no-op: nothing gets clipped.",
        "no gradient is ever clipped, although the reference's are",
        {"clip-before-backward": ""},
        early_clip_does_nothing,
        shows=["steps", "steps_clip_bound", "grad_norm", "clips_bound"],
        causes=[(~ACCUMULATION,)],
    ),
    Claim(
        "late-clip-does-nothing",
        "Clipping after the step has no effect on the update.",
        "no update uses a clipped gradient, although the reference's do",
        {"clip-after-step": ""},
        clip_does_nothing,
        shows=["steps", "steps_clip_bound", "grad_norm"],
    ),
    Claim(
        "schedule-too-fast",
        "A per-epoch schedule that is stepped on every batch runs far too fast.",
        "the learning rate falls by 90% of its range in at most half as many updates",
        {"scheduler-per-batch": ""},
        schedule_runs_too_fast,
        shows=["lr", "lr_sum", "lr_turns"],
    ),
    Claim(
        "first-rate-skipped",
        "Stepping the scheduler before the optimizer skips the first learning rate.",
        "the first update's learning rate differs from the reference's",
        {"scheduler-before-step": ""},
        first_rate_is_skipped,
        shows=["lr", "first_lr"],
    ),
    Claim(
        "scheduler-order-warns",
        "PyTorch warns when the scheduler steps before the optimizer.",
        "it gives that warning, and the reference does not",
        {"scheduler-before-step": ""},
        pytorch_warns,
        shows=["output"],
    ),
    Claim(
        "trains-in-eval-mode",
        "Without train(), the model trains with dropout off and BatchNorm frozen.",
        "a training forward pass runs in eval mode",
        {"train-mode-missing": ""},
        trains_in_eval_mode,
        shows=["changes", "final_loss", "validation_loss"],
    ),
    Claim(
        "validation-corrupted",
        "Without eval(), validation metrics are corrupted.",
        "a validation loss differs from the reference's",
        {"eval-mode-missing": ""},
        validation_is_corrupted,
        shows=["final_loss", "validation_loss"],
        causes=[(DROPOUT,), (BATCH_NORM,)],
        dormant_counts=True,
    ),
    Claim(
        "evaluation-leaks",
        "Without no_grad, each validation batch adds a graph, until memory runs out.",
        "graphs and memory grow from batch to batch",
        {
            "no-grad-missing": "when each loss is read as a number",
            "no-grad-missing-retained": "when the losses are summed as tensors",
        },
        evaluation_graphs_pile_up,
        shows=["evaluation_graphs", "most_evaluation_graphs", "leak", "evaluation_memory"],
    ),
    Claim(
        "summed-loss-keeps-graphs",
        "Summing the loss tensor keeps the graph of every step.",
        "more graphs are alive at once than in the reference",
        {"loss-accumulated": ""},
        graphs_are_kept,
        shows=["most_kept_steps", "kept_steps"],
    ),
    Claim(
        "summed-loss-explodes",
        "Summing the loss tensor makes memory explode.",
        f"the growth would fill {size_in_bytes(LARGE_MEMORY)} within "
        f"{LONG_RUN_STEPS:,} steps, which takes "
        f"{size_in_bytes(LARGE_MEMORY / LONG_RUN_STEPS)} per step",
        {"loss-accumulated": ""},
        memory_explodes,
        shows=["most_kept_steps", "leak", "memory"],
        causes=[(LARGE_GRAPH,)],
    ),
    Claim(
        "logging-pins-graph",
        "Passing the loss tensor to a call that prints it pins its graph.",
        "more graphs outlive their step than in the reference",
        {"loss-logged": ""},
        graphs_are_kept,
        shows=["most_kept_steps", "kept_steps"],
        dormant_counts=True,
        limit="the call formats the tensor and returns; a logger that stored it would keep its "
        "graph, as a sum does",
    ),
)
