"""Inputs and targets that are reordered or flipped at random use the same draws."""

from collections.abc import Iterable, Iterator
from typing import Any

from buglab.probe import tensors
from buglab.probe.context import Context
from buglab.probe.inspection.experiment import Scene, When, experiment
from buglab.probe.inspection.tape import LAYERS, Measure, Operation, after_the_layers, ancestors
from buglab.trace.experiments import Evidence, Experiment

_FLIPS = ("flip", "rot90")


@Measure
def _drawn(context: Context, operation: Operation, args: Any, result: Any) -> int | None:
    """A digest of random indices. Two draws are alike if the script seeds them alike."""
    return tensors.digest(result) if operation.name in ("randperm", "randint") else None


@experiment(Experiment.SHARED_DRAWS, When.END)
def shared_draws(scene: Scene) -> Iterator[Evidence]:
    drawn = _drawn.among(scene.tape.operations)
    surplus: dict[bool, Operation] = {}  # a flip of the side that had more, by whether it is input
    for loss in {each.step: each for each in scene.tape.losses}.values():
        formula = after_the_layers([loss])
        layers = (each for each in formula if each.name in LAYERS)
        inputs = list(ancestors(layers, lambda each: not each.in_backward))
        for_inputs, for_targets = _indexing(inputs, drawn), _indexing(formula, drawn)
        for theirs in for_targets.keys() - set(inputs):
            if any(map(_reads_predictions, for_targets[theirs])):
                continue
            for mine in for_inputs.keys() - set(formula):
                if _asked_for(mine) == _asked_for(theirs) and drawn[mine] != drawn[theirs]:
                    names = {"operator": mine.name}
                    yield Evidence("separate-draws", theirs.stack, {}, names, (mine.stack,))
                    return
        flips = [[each for each in side if each.name in _FLIPS] for side in (formula, inputs)]
        flips[0] = [each for each in flips[0] if not _reads_predictions(each)]
        if gap := len(flips[1]) - len(flips[0]):
            surplus[gap > 0] = flips[gap > 0][0]
    # One side may always have more, as an image that is turned from BGR to RGB does.
    if len(surplus) == 2:
        flip = surplus[False]
        yield Evidence(
            "separate-draws", flip.stack, {}, {"operator": flip.name}, (surplus[True].stack,)
        )


def _indexing(
    operations: Iterable[Operation], drawn: dict[Operation, int]
) -> dict[Operation, list[Operation]]:
    """For each draw, those of the operations that use it as an index."""
    uses: dict[Operation, list[Operation]] = {}
    for each in operations:
        is_indexing = each.name in ("index", "index_select") and len(each.inputs) > 1
        if is_indexing and (draw := each.inputs[1].source.made_by) and draw in drawn:
            uses.setdefault(draw, []).append(each)
    return uses


def _reads_predictions(operation: Operation) -> bool:
    """Predictions are reordered on purpose, to make negative pairs or to sample the loss."""
    return operation.inputs[0].requires_grad


def _asked_for(draw: Operation) -> tuple[object, ...]:
    return draw.name, draw.outputs[0].shape, draw.constants[0]
