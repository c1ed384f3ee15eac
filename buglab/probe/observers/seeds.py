"""Calls that seed a global generator."""

import functools
import random
from typing import Any

import numpy as np
import torch

from buglab.probe import tensors
from buglab.probe.context import Context
from buglab.probe.recorder import MUTED, Observation
from buglab.trace.events import Seed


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

    def _seeded(self, library: str, /, *args: Any, **kwargs: Any) -> Observation:
        yield MUTED
        given = next(iter((*args, *kwargs.values())), None)
        value = int(given) if isinstance(given, int | np.integer) else None
        self._recorder.emit(Seed, library=library, value=value, rng=tensors.rng_digest())
