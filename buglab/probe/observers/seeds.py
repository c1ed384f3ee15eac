"""Calls that seed a generator."""

import ctypes
import functools
import gc
import random
from typing import Any

import numpy as np
import torch

from buglab.probe import tensors
from buglab.probe.context import Context
from buglab.probe.recorder import MUTED, Observation, make_picklable
from buglab.trace.events import GeneratorSeeded, Seed

_MOST_FROM_ONE_PLACE = 32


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
        self._calls: dict[int, int] = {}
        self._recorder.patch(np.random, "default_rng", self._own_generator_seeded)
        self._watch_torch_generators()

    def _watch_torch_generators(self) -> None:
        """The class is native and refuses `setattr`, so its dictionary is changed directly."""

        def seeded(generator: object, /, *args: Any) -> None:
            self._own_generator_seeded(*args)

        for methods in gc.get_referents(vars(torch.Generator)):
            if isinstance(methods, dict) and "manual_seed" in methods:
                methods["manual_seed"] = self._recorder.wrap(methods["manual_seed"], seeded)
                make_picklable(methods["manual_seed"], torch.Generator, "manual_seed")
                ctypes.pythonapi.PyType_Modified(ctypes.py_object(torch.Generator))

    def _own_generator_seeded(self, seed: object = None, *_: Any) -> None:
        if isinstance(seed, int) and self._recorder.called_by_user():
            place = id(self._recorder.stacks.current())
            self._calls[place] = self._calls.get(place, 0) + 1
            if self._calls[place] <= _MOST_FROM_ONE_PLACE:
                self._recorder.emit(GeneratorSeeded, value=seed)

    def _seeded(self, library: str, /, *args: Any, **kwargs: Any) -> Observation:
        yield MUTED
        given = next(iter((*args, *kwargs.values())), None)
        value = int(given) if isinstance(given, int | np.integer) else None
        self._recorder.emit(Seed, library=library, value=value, rng=tensors.rng_digest())
