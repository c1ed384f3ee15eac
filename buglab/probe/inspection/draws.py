"""Inputs and targets that are reordered, flipped or cropped at random use the same draws."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from statistics import fmean
from typing import Any

from torch import Tensor
from torch.utils.data import IterableDataset, Subset, default_collate

from buglab.probe import tensors
from buglab.probe.context import Context
from buglab.probe.inspection.experiment import Scene, When, experiment
from buglab.probe.inspection.tape import LAYERS, Measure, Operation, after_the_layers, ancestors
from buglab.probe.inspection.trials import Blocked
from buglab.trace.experiments import Evidence, Experiment, Obstacle
from buglab.trace.sites import Stack

_FLIPS = ("flip", "rot90")
_ROWS, _READS = 2, 8  # that are read again, and how often each is


@Measure
def _drawn(context: Context, operation: Operation, args: Any, result: Any) -> int | None:
    """A digest of random indices. Two draws are alike if the script seeds them alike."""
    return tensors.digest(result) if operation.name in ("randperm", "randint") else None


@experiment(Experiment.SHARED_DRAWS, When.END)
def shared_draws(scene: Scene) -> Iterator[Evidence]:
    yield from itertools.islice(itertools.chain(_in_dataset(scene), _on_tape(scene)), 1)


def _in_dataset(scene: Scene) -> Iterator[Evidence]:
    """Read a row again and again, which also shows flips and turns that NumPy or PIL makes."""
    formula = after_the_layers(scene.tape.losses)
    inputs = set(ancestors((e for e in formula if e.name in LAYERS), lambda e: not e.in_backward))
    stacked = (each for each in formula if each.name == "stack" and each not in inputs)
    shapes = {shape for each in stacked if len(shape := each.outputs[0].shape[1:]) >= 2}
    if not shapes or any(each.name in _FLIPS for each in formula):  # the tape finds their line
        return
    for began_at, loader in scene.loaders.items():
        rows: Any = loader.dataset
        if loader.collate_fn is not default_collate or isinstance(rows, IterableDataset):
            continue
        for row, *_ in itertools.islice(loader.batch_sampler or (), _ROWS):
            # Copies, since a dataset may refill one buffer.
            reads = [tensors.tensors_in(default_collate([rows[row]])) for _ in range(_READS)]
            pairs = itertools.permutations(zip(*reads, strict=False), 2)
            with_targets = [(one, other) for one, other in pairs if one[0].shape[1:] in shapes]
            # If an input moves with the target, a third part, such as a reference, may move alone.
            targets_move_alone = all(_turns(target, other) for target, other in with_targets)
            if targets_move_alone and any(_turns(other, target) for target, other in with_targets):
                names = {"operator": "dataset"}
                yield Evidence("separate-draws", _reader_of(scene, rows) or began_at, {}, names)


def _turns(moving: Sequence[Tensor], still: Sequence[Tensor]) -> bool:
    """Whether two reads gave one part's values in different orders, and the other part alike."""
    variants: dict[int, dict[int, Tensor]] = defaultdict(dict)
    for part, other in zip(moving, still, strict=True):
        variants[tensors.digest(other)][tensors.digest(part)] = part
    pairs = (pair for each in variants.values() for pair in itertools.pairwise(each.values()))
    return any(one.flatten().msort().equal(two.flatten().msort()) for one, two in pairs)


def _reader_of(scene: Scene, dataset: Any) -> Stack:
    while isinstance(dataset, Subset):
        dataset = dataset.dataset
    stacks, code = scene.context.recorder.stacks, getattr(dataset.__getitem__, "__code__", None)
    is_own = code and stacks.owns(code.co_filename)
    return stacks.at_line(code.co_filename, code.co_firstlineno, 0) if code and is_own else ()


def _on_tape(scene: Scene) -> Iterator[Evidence]:
    drawn = _drawn.among(scene.tape.operations)
    applies = False
    surplus: dict[bool, Operation] = {}  # a flip of the side that had more, by whether it is input
    offsets: set[tuple[float, ...]] = set()  # between the crops of the inputs and of the targets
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
        ours, targets = _crops({*inputs} - {*formula}), _crops({*formula} - {*inputs})
        axes = sorted(key for key in ours if len(ours[key]) == len(targets.get(key, ())))
        if len(axes) == 2:  # of an image
            offsets.add(tuple(round(_start(ours[key]) - _start(targets[key]), 6) for key in axes))
            if len(offsets) > 1:
                stacks = targets[axes[0]][0].stack, ours[axes[0]][0].stack
                yield Evidence("separate-draws", stacks[0], {}, {"operator": "slice"}, stacks[1:])
                return
        flips = [[each for each in side if each.name in _FLIPS] for side in (formula, inputs)]
        flips[0] = [each for each in flips[0] if not _reads_predictions(each)]
        applies |= bool((for_inputs and for_targets) or len(axes) == 2 or flips[0])
        if gap := len(flips[1]) - len(flips[0]):
            surplus[gap > 0] = flips[gap > 0][0]
    if not (applies or scene.tape.has_gaps):
        raise Blocked(Obstacle.DOES_NOT_APPLY)
    # One side may always have more, as an image that is turned from BGR to RGB does.
    if len(surplus) == 2:
        flip = surplus[False]
        yield Evidence(
            "separate-draws", flip.stack, {}, {"operator": flip.name}, (surplus[True].stack,)
        )


def _crops(operations: set[Operation]) -> dict[tuple[int, int, int], list[Operation]]:
    """The slices of the data's last two axes: by the axis, and its length before and after."""
    crops = defaultdict(list)
    for each in operations:
        if each.name == "slice" and each.constants and not _reads_predictions(each):
            before, after = each.inputs[0].shape, each.outputs[0].shape
            axis = each.constants[0] % len(before) - len(before)
            if axis >= -2 and after != before:
                crops[axis, before[axis], after[axis]].append(each)
    return crops


def _start(slices: list[Operation]) -> float:
    return fmean(each.constants[1] or 0 for each in slices)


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
