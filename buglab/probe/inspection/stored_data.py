"""Reading a sample leaves the stored data as it was, whatever container holds that."""

import itertools
import random
import sys
import zlib
from collections.abc import Callable, Iterator
from types import FrameType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset, _utils

from buglab.probe import tensors
from buglab.probe.inspection.attempts import Blocked
from buglab.probe.inspection.experiment import Scene, When, experiment
from buglab.trace.experiments import Evidence, Experiment, Obstacle
from buglab.trace.sites import Stack

_ROWS = 16
_MOST_OBJECTS = 500_000
_MOST_BYTES = 2**28  # of an array that is compared
_PLAIN = (bool, int, float, str, bytes, np.generic, type(None))
_GENERATORS = (random.Random, np.random.RandomState, np.random.Generator, torch.Generator)


@experiment(Experiment.STORED_DATA, When.END, reads_tape=False)
def read_samples_again(scene: Scene) -> Iterator[Evidence]:
    loaders = [pair for pair in scene.loaders.items() if _can_be_read_again(pair[1])]
    if not loaders:
        raise Blocked(Obstacle.DOES_NOT_APPLY)
    for began_at, loader in loaders:
        yield from _alterations(scene, loader, began_at)


def _can_be_read_again(loader: DataLoader[Any]) -> bool:
    return loader.batch_sampler is not None and not isinstance(loader.dataset, IterableDataset)


def _alterations(scene: Scene, loader: Any, began_at: Stack) -> Iterator[Evidence]:
    fetcher = _utils.fetch._MapDatasetFetcher(loader.dataset, True, loader.collate_fn, False)
    rows = list(next(iter(loader.batch_sampler)))[:_ROWS]
    generators: list[Any] = []

    def read(seed: int) -> list[object]:
        for each in (random, np.random, *generators):
            _reseed(each, seed)
        torch.manual_seed(seed)
        return [_contents(part) for part in _parts([fetcher.fetch(rows)])]

    def repeats() -> bool:
        """With the same draws, the same rows come back, whatever was drawn in between."""
        first = read(0)
        return all(read(seed) and read(0) == first for seed in (1, 2))

    if repeats():
        return
    owns = scene.context.recorder.stacks.owns
    functions = (type(loader.dataset).__getitem__, loader.collate_fn)
    shared = [
        f.__globals__ for f in functions if hasattr(f, "__code__") and owns(f.__code__.co_filename)
    ]
    stored = list(_parts([loader.dataset, loader.collate_fn, *(dict(each) for each in shared)]))
    generators += [each for each in stored if isinstance(each, _GENERATORS)]
    if repeats():
        return
    before = [_contents(each) for each in stored]
    read(3)
    altered = [each for each, was in zip(stored, before, strict=True) if _contents(each) != was]
    # An object's own numbers, such as a count of its calls, are no data.
    attributes = {id(getattr(each, "__dict__", None)) for each in stored}
    if altered := [each for each in altered if id(each) not in attributes]:
        line = _line_that_alters(scene, altered[:_ROWS], lambda: read(4))
        names = {"container": type(altered[-1]).__name__}
        yield Evidence("dataset-altered", line or began_at, names=names, related=(began_at,))


def _reseed(generator: Any, seed: int) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(seed).state
    elif isinstance(generator, torch.Generator):
        generator.manual_seed(seed)
    else:
        generator.seed(seed)


def _parts(roots: list[Any]) -> Iterator[Any]:
    """Every object that these hold, nearest first, apart from plain values and code."""
    pending, seen = list(roots), set(map(id, roots))
    for each in itertools.islice(pending, _MOST_OBJECTS):
        yield each
        if isinstance(each, dict):
            held: Any = each.values()
        elif isinstance(each, list | tuple) or (
            isinstance(each, np.ndarray) and each.dtype.hasobject
        ):
            held = each
        else:
            held = [getattr(each, "__dict__", None)]
        for part in itertools.islice(held, _MOST_OBJECTS):
            if id(part) not in seen and not isinstance(part, (*_PLAIN, type, ModuleType)):
                seen.add(id(part))
                pending.append(part)


def _contents(value: Any) -> object:
    """What an array holds, or the plain values and the arrays that a container holds directly."""
    if isinstance(value, Tensor):
        return (
            tensors.digest(value)
            if tensors.is_readable(value) and value.nbytes <= _MOST_BYTES
            else None
        )
    if isinstance(value, np.ndarray):
        return zlib.crc32(value.tobytes()) if value.nbytes <= _MOST_BYTES else None
    if isinstance(value, dict | list):
        held = value.values() if isinstance(value, dict) else value
        return hash(
            tuple(repr(each) if isinstance(each, _PLAIN) else _array(each) for each in held)
        )
    return None


def _array(value: Any) -> object:
    return _contents(value) if isinstance(value, Tensor | np.ndarray) else None


def _line_that_alters(scene: Scene, altered: list[Any], read: Callable[[], object]) -> Stack:
    stacks, before = scene.context.recorder.stacks, list(map(_contents, altered))
    ran: list[Stack] = [()]

    def trace(frame: FrameType, event: str, arg: Any) -> Any:
        if not stacks.owns(frame.f_code.co_filename) or list(map(_contents, altered)) != before:
            return None
        ran.append(stacks.of(frame.f_back if event == "return" else frame))
        return trace

    tracing = sys.gettrace()
    sys.settrace(trace)
    try:
        read()
    finally:
        sys.settrace(tracing)
    return ran[-1][-1:]
