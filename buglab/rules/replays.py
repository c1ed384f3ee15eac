"""Rules for what an output may depend on. Each reads an experiment of `buglab.probe.replay`."""

from collections.abc import Iterator
from dataclasses import replace

from buglab.analysis.run import Run
from buglab.analysis.wording import count
from buglab.rules.findings import Remark, Severity, Sighting, rule
from buglab.rules.origins import Inquiry, where_mask_was_made
from buglab.trace.events import Forward, Loss
from buglab.trace.experiments import Dependence, Experiment, Mixing, lines_of
from buglab.trace.watch import Call, Sought

_SWAP_AXES = "swap axes with transpose() or permute(); view() and reshape() only regroup the values"
_SET_LAYOUT = "set batch_first to match the input, or transpose the input"
# The replay shows that the mask failed, and not which of these three it got wrong.
_MASKED_SOFTMAX = (
    "the masked positions kept some weight; in correct code the mask and the softmax both run "
    "along the keys, and a masked score is far below all others"
)
_HIDE_LATER = {
    Mixing.RESHAPE: _SWAP_AXES,
    Mixing.WINDOW: "in a causal model each window ends at its own position",
}


def _found(run: Run, experiment: Experiment) -> Iterator[Dependence]:
    return (each for each in run.trace.dependences if each.experiment == experiment)


def _sighting(
    run: Run, found: Dependence, seen: str, fix: str = "", severity: Severity | None = None
) -> Sighting:
    seen += f" by up to {100 * found.gap:.3g}% of the largest output"
    if found.operation:
        seen += f"; it begins at {found.operation} in {found.layer}"
    if found.before_softmax and not found.inverted:
        fix = _MASKED_SOFTMAX
    if found.dropped:
        fix = f"assign the result: {found.dropped}() returns a new tensor, and changes nothing"
    params = run.trace.models[found.model].params
    return Sighting(found.stack, seen, fix, (found.called_at,), params, severity)


@rule(
    "rows-mixed",
    severity=Severity.ERROR,
    what="a row's output depends on the other rows of its batch",
    why="The rows are separate examples. A layer that runs along the wrong axis mixes them, so a "
    "prediction changes with whatever else is in the batch.",
    fix="run this along the axis of the features or positions, not that of the batch",
    explains=("future-tokens-seen", "padding-has-effect"),
)
def rows_mixed(run: Run) -> Iterator[Sighting]:
    loss_shows_it = any(loss.input_kind == "wrong-axis" for loss in run.of(Loss))
    for found in _found(run, Experiment.OTHER_ROWS):
        seen = f"in eval mode, changing {found.changed} of {found.of} rows moved the other rows"
        if found.mixing == Mixing.RESHAPE:
            yield _sighting(run, found, seen, _SWAP_AXES)
        elif found.mixing in (Mixing.RECURRENCE, Mixing.ATTENTION):
            yield _sighting(run, found, seen, _SET_LAYOUT)
        # A critic may look at its whole batch on purpose, but nothing scores it in eval mode.
        elif _is_evaluated(run, found.model) and not loss_shows_it:
            yield _sighting(run, found, seen, severity=Severity.WARNING)


def _is_evaluated(run: Run, model: int) -> bool:
    return any(
        each.model == model and not (each.training and each.graph) for each in run.of(Forward)
    )


@rule(
    "future-tokens-seen",
    severity=Severity.ERROR,
    what="the model sees the tokens that it is trained to predict",
    why="The targets are the input's next tokens. A model that can read them learns to copy, so "
    "its loss looks very good, and it fails when it has to generate.",
    fix="in a causal model each position uses only itself and earlier ones: attention hides the "
    "later keys, and its softmax runs along the keys",
    explains=("padding-has-effect",),
)
def future_tokens_seen(run: Run) -> Iterator[Sighting]:
    for found in _found(run, Experiment.LATER_TOKENS):
        seen = f"changing the last {found.changed} of {found.of} tokens moved earlier predictions"
        sighting = _sighting(run, found, seen, _HIDE_LATER.get(found.mixing, ""))
        inquiry = Inquiry(where_mask_was_made, (Sought(found.stack[-1:], call=Call.MASK),))
        is_mask_at_fault = (
            found.mixing == Mixing.ATTENTION and found.open_mask and not found.dropped
        )
        yield replace(sighting, inquiry=inquiry) if is_mask_at_fault else sighting


@rule(
    "padding-has-effect",
    severity=Severity.WARNING,
    what="padding that a mask marks changes the output",
    why="An example's output then depends on how far it was padded, which differs between batches "
    "and again when the model is used.",
    fix="correct code hides padded keys from attention, and leaves padding out of a sum, a mean "
    "or the choice of a last position",
)
def padding_has_effect(run: Run) -> Iterator[Sighting]:
    for found in _found(run, Experiment.PADDING):
        seen = f"changing {count(found.changed, 'padded position')} of a row's {found.of} "
        seen += "moved its output"
        if found.inverted:
            seen = f"changing a real position had no effect, while {seen}"
            fix = "the mask acts as if inverted: true means attend for "
            fix += "scaled_dot_product_attention, and hide for key_padding_mask and masked_fill"
            yield _sighting(run, found, seen, fix, Severity.ERROR)
        else:
            yield _sighting(run, found, seen)


@rule(
    "stale-weights",
    severity=Severity.ERROR,
    what="the forward pass uses something made from earlier weights",
    why="Autocast keeps its copies of the weights until its outermost block ends, and a layer may "
    "keep a tensor that it derived from them. Neither follows an update.",
    fix="compute it in every forward pass, or clear it when the weights change",
)
def stale_weights(run: Run) -> Iterator[Sighting | Remark]:
    for found in _found(run, Experiment.CURRENT_WEIGHTS):
        age = count(found.changed, "update")
        if found.mixing == Mixing.SNAPSHOT:
            seen = f"gradients flowed through this tensor to weights that had moved in {age}, "
            yield Sighting(found.stack, seen + "and it had stayed as it was built")
        elif found.mixing == Mixing.CAST:
            seen = f"{age} into this autocast block, casting the weights again moved the output"
            yield _sighting(
                run,
                found,
                seen,
                "enter autocast inside the loop, around the forward pass and the loss",
            )
        else:
            seen = f"computing it again after {age} moved the output"
            # Training may refresh a costly tensor every few updates. Evaluation needs it current.
            if any(lines_of(each.stack) == lines_of(found.called_at) for each in run.training):
                yield Remark(found.stack, f"training keeps a tensor made from the weights; {seen}")
            else:
                yield _sighting(run, found, seen)
