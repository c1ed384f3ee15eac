"""Seeds and settings that make a run repeatable. Unlike the probe's observers, they alter it."""

import contextlib
import ctypes
import functools
import importlib
import itertools
import multiprocessing.spawn
import os
import random
import sys
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from buglab.probe.recorder import WRAPPER_FILE

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_RANGE = 2**32  # the narrowest of the three, NumPy's
SPAWN_KEY = "buglab_seeds"  # in the data that multiprocessing sends to a new interpreter


def run_eagerly() -> None:
    """Turn off `torch.compile`, which would hide calls, and keep `state_dict`'s keys."""
    if hasattr(torch.compiler, "set_stance"):
        torch.compiler.set_stance("force_eager")
    else:  # before torch 2.6
        disable: Any = torch.compiler.disable
        setattr(torch, "compile", lambda model=None, **options: disable(model))  # noqa: B010


def compile_repeatably() -> None:
    """Let `torch.compile` compile the script's code, and none of buglab's."""
    importlib.import_module("torch._dynamo.trace_rules").add("buglab")
    # Compiled code then draws the random numbers that eager code would, so dropout compares.
    importlib.import_module("torch._inductor.config").fallback_random = True  # type: ignore[attr-defined]


def compute_in_float32() -> None:
    """Make autocast, and the script's own casts to bfloat16 or float16, cast to float32."""
    set_dtype, narrow = torch.set_autocast_dtype, (torch.bfloat16, torch.float16)

    def widening(cast: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
        def widened(tensor: torch.Tensor, /, *args: Any, **options: Any) -> torch.Tensor:
            result = cast(tensor, *args, **options)
            is_narrowed = result.dtype in narrow and tensor.dtype not in narrow
            return to(tensor, result.device, torch.float32) if is_narrowed else result

        return widened

    to = torch.Tensor.to
    setattr(torch, "set_autocast_dtype", lambda device, _: set_dtype(device, torch.float32))  # noqa: B010
    for name in ("to", "bfloat16", "half"):
        setattr(torch.Tensor, name, widening(getattr(torch.Tensor, name)))


def use_threads(count: int) -> None:
    torch.set_num_threads(count)
    if count > 1:  # or the backward pass of indexing adds up in whatever order the threads come
        _use_deterministic_algorithms(strict=False)


def keep_freed_pages() -> None:
    """Keep the activations' pages, which glibc may otherwise return at each update."""
    with contextlib.suppress(AttributeError):  # another C library
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_TRIM_THRESHOLD, 2**28)
        mallopt(_M_MMAP_THRESHOLD, 2**25)


def follow_thread_variable() -> Callable[[], None]:
    """Return a function that applies the script's OMP_NUM_THREADS, which a fork would ignore."""
    given, count = os.environ.get("OMP_NUM_THREADS"), torch.get_num_threads()

    def apply() -> None:
        asked = os.environ.get("OMP_NUM_THREADS", "")
        if asked != given and asked.isdecimal() and torch.get_num_threads() == count:
            torch.set_num_threads(min(int(asked) or count, os.cpu_count() or 1))

    return apply


def _use_deterministic_algorithms(*, strict: bool) -> None:
    torch.use_deterministic_algorithms(True, warn_only=not strict)
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    warnings.filterwarnings("ignore", ".*(deterministic implementation|non-deterministic algo)")


def make_cuda_repeat(*, strict: bool = True) -> list[str]:
    """Ask for deterministic CUDA kernels, without touching a GPU.

    Returns a list that gains a note if the script asks for what is then held off.
    """
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.backends.cudnn.benchmark = False
    torch.backends.cudnn.deterministic = True
    _use_deterministic_algorithms(strict=strict)
    notes: list[str] = []

    def hold_off(enabled: bool) -> None:
        if enabled:
            notes[:] = ["cudnn.benchmark was held off: it picks kernels by timing, which varies"]

    # The first serves assignment, and the second `cudnn.flags`.
    vars(type(torch.backends.cudnn))["benchmark"].setter = hold_off
    setattr(torch._C, "_set_cudnn_benchmark", hold_off)  # noqa: B010
    return notes


class _FreshSeeds:
    """Stands in for the system's entropy, where a script asks for a generator with no seed.

    The seeds are the same on every run, and each child process, such as a loader's worker in
    each epoch, has its own.
    """

    def __init__(self, offset: int) -> None:
        self._next = itertools.count(offset * 1000 + 1).__next__
        self._lineage = [offset, 0]  # for each ancestor, then for this process, the forks made
        os.register_at_fork(before=self._count_fork, after_in_child=self._branch)

    def __call__(self) -> int:
        return self._next()

    def for_new_interpreter(self) -> int:
        """A number for the next process, which no other process of the job has."""
        self._count_fork()
        return random.Random(str(self._lineage)).randrange(1, _RANGE)

    def _count_fork(self) -> None:
        self._lineage[-1] += 1

    def _branch(self) -> None:
        self._next = functools.partial(random.Random(str(self._lineage)).randrange, _RANGE)
        self._lineage.append(0)


@dataclass(frozen=True)
class _Seeding:
    """Unpickling it seeds the process, before that imports the script."""

    offset: int
    process: int

    def __reduce__(self) -> tuple[Callable[[int, int], None], tuple[int, int]]:
        return seed_everything, (self.offset, self.process)


def seed_everything(offset: int, process: int = 0) -> None:
    """Seed the global generators, and add `offset` to each seed that the script gives them.

    Each `process` of a job starts from a seed of its own, as a new interpreter does. A seed that
    the script gives is shifted alike in all, so ranks agree exactly where the script makes them.
    """
    start = random.Random(f"{offset} {process}").randrange(_RANGE) if process else offset
    torch.manual_seed(start)
    np.random.seed(start)
    random.seed(start)

    fresh = _FreshSeeds(start)
    for owner, name in (
        (torch, "manual_seed"),
        (torch.random, "manual_seed"),
        (torch.cuda, "manual_seed"),
        (np.random, "seed"),
        (np.random, "default_rng"),
        (random, "seed"),
    ):
        setattr(owner, name, _shifted(getattr(owner, name), offset, fresh))

    # `torch.manual_seed` calls this with a seed that is shifted already.
    seed_all = torch.cuda.manual_seed_all
    torch.cuda.manual_seed_all = functools.wraps(seed_all)(
        lambda seed: seed_all(seed if _called_by_torch() else seed + offset)
    )

    # A process that is spawned, or comes from a fork server, inherits none of this.
    preparation_data = multiprocessing.spawn.get_preparation_data
    multiprocessing.spawn.get_preparation_data = lambda name: (
        preparation_data(name) | {SPAWN_KEY: _Seeding(offset, fresh.for_new_interpreter())}
    )


def restore_entropy() -> None:
    """Seed from the system, as a fresh interpreter would: a forked job inherits its state."""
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
    """Whether torch made the call, with a seed that it derived from a shifted one."""
    frame = sys._getframe(depth)
    if frame.f_code.co_filename == WRAPPER_FILE and frame.f_back is not None:
        frame = frame.f_back
    return str(frame.f_globals.get("__name__", "")).startswith("torch.")
