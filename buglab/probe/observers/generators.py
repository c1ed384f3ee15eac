"""Random number generators: seeding, restoring, and what a loader's workers draw."""

import ctypes
import functools
import gc
import itertools
import mmap
import pickle
import random
import struct
import sys
from collections import Counter
from collections.abc import Callable
from types import FunctionType, ModuleType
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, _utils, get_worker_info
from xxhash import xxh3_64_intdigest

from buglab.probe import tensors
from buglab.probe.context import Context
from buglab.probe.frames import reachable
from buglab.probe.recorder import MUTED, WRAPPER_FILE, Observation, Observer, make_picklable
from buglab.trace.events import GeneratorSeeded, LoaderPass, Restore, Seed, StateKind, WorkerDraws

_MOST_FROM_ONE_SITE = 32
_CHECKED_PASSES = 4  # over the loaders that are built at one call site
_MOST_OBJECTS, _LONGEST_LIST = 2000, 32
_SLOT = struct.Struct("8Q")  # for each worker: a digest of each stream that it drew from


class SeedObserver:
    def __init__(self, context: Context) -> None:
        self._recorder = context.recorder
        for library, owner, name in (
            ("torch", torch, "manual_seed"),
            ("torch", torch.random, "manual_seed"),
            ("numpy", np.random, "seed"),
            ("random", random, "seed"),
        ):
            self._recorder.patch(owner, name, functools.partial(self._seeded, library))
        self._calls = Counter[int]()
        self._recorder.patch(np.random, "default_rng", self._own_generator_seeded)
        self._patch_generator("manual_seed", lambda _, *args: self._own_generator_seeded(*args))
        for generator, owner, name in (
            ("torch", torch, "set_rng_state"),
            ("torch", torch.random, "set_rng_state"),
            ("cuda", torch.cuda, "set_rng_state"),
            ("cuda", torch.cuda, "set_rng_state_all"),
            ("numpy", np.random, "set_state"),
            ("random", random, "setstate"),
        ):
            self._recorder.patch(owner, name, functools.partial(self._restored, generator))
        self._patch_generator("set_state", functools.partial(self._restored, "own"))

    def _patch_generator(self, name: str, observer: Observer) -> None:
        """Wrap a method of `torch.Generator`, a native class that refuses `setattr`."""
        for methods in gc.get_referents(vars(torch._C.Generator)):
            if isinstance(methods, dict) and name in methods:
                methods[name] = self._recorder.wrap(methods[name], observer)
                make_picklable(methods[name], torch._C.Generator, name)
                ctypes.pythonapi.PyType_Modified(ctypes.py_object(torch._C.Generator))

    def _restored(self, generator: str, /, *args: Any, **kwargs: Any) -> Observation:
        # torch rewinds generators for its own ends, as in activation checkpointing.
        if not self._recorder.caller().f_globals.get("__name__", "").startswith("torch."):
            yield MUTED
            self._recorder.emit(Restore, state=StateKind.GENERATOR, generator=generator)

    def _own_generator_seeded(self, seed: object = None, *_: Any) -> None:
        if isinstance(seed, int) and self._recorder.called_by_user():
            site = id(self._recorder.stacks.current())
            self._calls[site] += 1
            if self._calls[site] <= _MOST_FROM_ONE_SITE:
                self._recorder.emit(GeneratorSeeded, value=seed)

    def _seeded(self, library: str, /, *args: Any, **kwargs: Any) -> Observation:
        yield MUTED
        given = next(iter((*args, *kwargs.values())), None)
        value = int(given) if isinstance(given, int | np.integer) else None
        self._recorder.emit(Seed, library=library, value=value, rng=tensors.rng_digest())


class WorkerDrawObserver:
    """Digests the random numbers of each worker's first batch, through shared memory."""

    def __init__(self, context: Context) -> None:
        self._recorder = context.recorder
        self._passes = Counter[int]()
        self._slots: mmap.mmap | None = None
        self._watched: list[tuple[WorkerDraws, mmap.mmap]] = []
        fetcher: Any = _utils.fetch._MapDatasetFetcher
        fetcher.fetch = self._watching(fetcher.fetch)

    def before_pass(self, loader: DataLoader[Any], built_at: object) -> None:
        self._passes[id(built_at)] += 1
        is_checked = loader.num_workers and self._passes[id(built_at)] <= _CHECKED_PASSES
        self._slots = mmap.mmap(-1, _SLOT.size * loader.num_workers) if is_checked else None

    def pass_started(self, start: LoaderPass) -> None:
        if self._slots is not None:
            event = self._recorder.emit(WorkerDraws, loader=start.loader)
            self._watched.append((event, self._slots))
        self._slots = None

    def finish(self) -> None:
        for event, slots in self._watched:
            event.streams = tuple(tuple(filter(None, slot)) for slot in _SLOT.iter_unpack(slots))

    def _watching(self, fetch: Callable[..., Any]) -> Callable[..., Any]:
        def watched(fetcher: Any, indices: Any) -> Any:
            worker, slots = get_worker_info(), self._slots
            if worker is None or slots is None:
                return fetch(fetcher, indices)
            self._slots = None
            states: list[tuple[Callable[[], object], bytes]] = []
            with self._recorder.own_work("a worker's generators"):
                states = [(read, pickle.dumps(read())) for read in self._generators(fetcher)]
            batch = fetch(fetcher, indices)
            with self._recorder.own_work("a worker's generators"):
                # The state afterwards tells a stream from a generator that each row seeds anew.
                moves = [(before, pickle.dumps(read())) for read, before in states]
                streams = [xxh3_64_intdigest(old + new) for old, new in moves if old != new]
                _SLOT.pack_into(slots, worker.id * _SLOT.size, *(streams + [0] * 8)[:8])
            return batch

        watched.__code__ = watched.__code__.replace(co_filename=WRAPPER_FILE)
        return functools.wraps(fetch)(watched)

    def _generators(self, fetcher: object) -> list[Callable[[], object]]:
        """Find a way to read the state of each generator that the dataset's code can reach."""
        found = [np.random.get_state, random.getstate, _reader(torch.default_generator)]
        found += map(_reader, itertools.islice(reachable([fetcher], self._parts), _MOST_OBJECTS))
        return [read for read in found if read is not None]

    def _parts(self, item: Any) -> list[object]:
        kind = type(item)
        if kind in (list, tuple, dict):
            values = item.values() if kind is dict else item
            return list(values) if len(item) <= _LONGEST_LIST else []
        if kind is FunctionType:
            return [*(item.__closure__ or ()), *self._globals(item.__module__)]
        if kind.__name__ == "cell":
            return [item.cell_contents]
        if issubclass(kind, ModuleType | type) or not kind.__dictoffset__:
            return []
        return [*vars(item).values(), *self._globals(kind.__module__)]

    def _globals(self, module: str) -> list[object]:
        names = getattr(sys.modules.get(module), "__dict__", {})
        is_users = self._recorder.stacks.owns(names.get("__file__") or "")
        return [value for value in names.values() if is_users and _reader(value)]


def _reader(item: Any) -> Callable[[], object] | None:
    if type(item) is np.random.Generator:
        return lambda: item.bit_generator.state
    if type(item) is np.random.RandomState:
        return lambda: item.get_state(legacy=False)
    if type(item) is torch._C.Generator:
        return lambda: item.get_state().numpy()
    return item.getstate if type(item) is random.Random else None
