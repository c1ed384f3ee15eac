"""Letting the CPU stand in for a rank's missing GPU. Unlike the probe, it alters a run.

Most scripts for several ranks name their GPU with no way out. Only calls that would fail change:
`torch.cuda.is_available()` stays false, so a script that can do without a GPU goes its own way.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.overrides import TorchFunctionMode

NOTE = (
    "the CPU stood in for each rank's GPU, so CUDA's autocast and GradScaler were off, and a "
    "tensor on the wrong device could not show"
)
_CPU = torch.device("cpu")


class MissingGpu(TorchFunctionMode):
    """The mode slows every operation, so it begins only once the script shows that it needs it."""

    def __init__(self) -> None:
        super().__init__()
        self.has_stood_in = self._is_on = False
        self._index = 0
        self._gpu_seed: int | None = None
        self._before(torch.cuda, "manual_seed", self._note_seed)
        self._before(torch.cuda, "manual_seed_all", self._note_seed)
        vars(torch.cuda).update(set_device=self._set_device)
        self._before(dist, "init_process_group", self._join)
        self._before(DeviceMesh, "__init__", self._make_mesh)

    @property
    def needs_own_generator(self) -> bool:
        """Whether the script seeded the GPU otherwise than the CPU, which has one generator."""
        return self.has_stood_in and self._gpu_seed not in (None, torch.initial_seed())

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name in ("cuda", "pin_memory"):
            self.has_stood_in = True
            return args[0]
        if name in ("to", "_parse_to", "device"):
            at = int(name == "to")
            if args[at:] and (name != "device" or type(args[0]) is int):
                args = (*args[:at], self._placed(args[at]), *args[at + 1 :])
        if "device" in kwargs:
            kwargs = kwargs | {"device": self._placed(kwargs["device"])}
        return func(*args, **kwargs)

    def _placed(self, device: Any) -> Any:
        is_named = isinstance(device, str | torch.device) and str(device).startswith("cuda")
        if is_named or type(device) is int:
            self.has_stood_in = True
            return _CPU
        return device

    def _begin(self) -> None:
        if not self._is_on:
            self._is_on = True
            self.__enter__()  # type: ignore[no-untyped-call]
            vars(torch.cuda).update(current_device=lambda: self._index)
            vars(torch.cuda).update(synchronize=lambda device=None: None)
            self._before(torch.nn.parallel.DistributedDataParallel, "__init__", self._wrap_model)
            self._before(torch.serialization, "_get_restore_location", self._load)

    def _set_device(self, device: Any) -> None:
        self._index = device if isinstance(device, int) else torch.device(device).index or 0
        self._begin()

    def _note_seed(self, given: dict[str, Any]) -> None:
        self._gpu_seed = int(given["seed"])

    def _join(self, given: dict[str, Any]) -> None:
        if "nccl" in str(given.get("backend")).lower():
            self._begin()
        if self._placed(given.get("device_id")) is _CPU:
            given["device_id"] = None

    def _make_mesh(self, given: dict[str, Any]) -> None:
        if self._placed(given["device_type"]) is _CPU:
            given["device_type"] = "cpu"
            self._begin()

    def _wrap_model(self, given: dict[str, Any]) -> None:
        given.update(device_ids=None, output_device=None)

    def _load(self, given: dict[str, Any]) -> None:
        given["map_location"] = self._placed(given["map_location"])

    @staticmethod
    def _before(owner: Any, name: str, edit: Callable[[dict[str, Any]], None]) -> None:
        """Let `edit` see and change the arguments of each call, by their names."""
        original = getattr(owner, name)

        @functools.wraps(original)
        def edited(*args: Any, **kwargs: Any) -> Any:
            bound = inspect.signature(original).bind(*args, **kwargs)
            edit(bound.arguments)
            return original(*bound.args, **bound.kwargs)

        setattr(owner, name, edited)
