"""Making a script repeat. This is set-up, apart from the probe, which changes nothing."""

import functools
import itertools
import random
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from buglab.probe.recorder import WRAPPER_FILE

_RANGE = 2**32  # the narrowest of the three, NumPy's


def seed_everything(offset: int) -> None:
    """Seed the global generators, and add `offset` to each seed that the script gives them."""
    torch.manual_seed(offset)
    np.random.seed(offset)
    random.seed(offset)

    fresh = itertools.count(offset * 1000 + 1)
    for owner, name in (
        (torch, "manual_seed"),
        (torch.random, "manual_seed"),
        (torch.cuda, "manual_seed"),
        (np.random, "seed"),
        (np.random, "default_rng"),
        (random, "seed"),
    ):
        setattr(owner, name, _shifted(getattr(owner, name), offset, fresh.__next__))

    # `torch.manual_seed` calls this with a seed that is shifted already.
    seed_all = torch.cuda.manual_seed_all
    torch.cuda.manual_seed_all = functools.wraps(seed_all)(
        lambda seed: seed_all(seed if _called_by_torch() else seed + offset)
    )


def restore_entropy() -> None:
    """A forked job inherits its parent's generators, which a fresh interpreter would not."""
    torch.default_generator.seed()
    np.random.seed()
    random.seed()


def _shifted(seed: Callable[..., Any], offset: int, fresh: Callable[[], int]) -> Callable[..., Any]:
    def shift(value: Any) -> Any:
        if value is None:
            return fresh()
        if offset and isinstance(value, int | np.integer) and not _called_by_torch(depth=3):
            return (int(value) + offset) % _RANGE if 0 <= value < _RANGE else int(value) + offset
        return value

    @functools.wraps(seed)
    def shifted(*args: Any, **kwargs: Any) -> Any:
        if kwargs and not args:
            key = next(iter(kwargs))
            if key in ("seed", "a"):
                kwargs[key] = shift(kwargs[key])
                return seed(**kwargs)
        return seed(shift(args[0] if args else None), *args[1:], **kwargs)

    return shifted


def _called_by_torch(depth: int = 2) -> bool:
    """torch derives seeds of its own, for loader workers say, from ones that are shifted."""
    frame = sys._getframe(depth)
    if frame.f_code.co_filename == WRAPPER_FILE and frame.f_back is not None:
        frame = frame.f_back
    return str(frame.f_globals.get("__name__", "")).startswith("torch.")
