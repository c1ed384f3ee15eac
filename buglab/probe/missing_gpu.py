"""Letting the CPU stand in for a GPU that is not there. Unlike the probe, this alters the run.

Functions are replaced by name. A `TorchFunctionMode` would slow every operator, and would be off
in other threads, in the backward pass and in replays.
"""

import contextlib
import functools
import inspect
import sys
import time
import weakref
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
import torch.utils._device
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from buglab.probe.recorder import WRAPPER_FILE, make_picklable

NOTE = (
    "the CPU stood in for the GPU, with the CPU's autocast and GradScaler; a tensor on the wrong "
    "device could not show"
)
_CPU, _GPU = torch.device("cpu"), torch.device("cuda")
_Device = type(_CPU)
# What a script is told of the card: one that has bfloat16, and the same on every machine.
_CARD = SimpleNamespace(
    name="CPU in place of a GPU", major=8, minor=0, total_memory=2**34, multi_processor_count=1
)


class MissingGpu:
    """Making one replaces torch's functions for the rest of the process's life.

    With `pretend_count`, a script that asks is told that it has so many GPUs. With 0 it is told
    the truth, and only calls that would fail change.
    """

    def __init__(self, pretend_count: int) -> None:
        self._index = 0
        self._gpu_seed: int | None = None
        self._on_gpu = weakref.WeakSet[torch.UntypedStorage]()
        self._replace_moves()
        self._replace_factories()
        self._replace_mixed_precision()
        self._replace_cuda_module()
        self._replace_distributed()
        if pretend_count:
            _pretend(pretend_count)

    @property
    def needs_own_generator(self) -> bool:
        """Whether the script seeded the GPU otherwise than the CPU, which has one generator."""
        return self._gpu_seed not in (None, torch.initial_seed())

    def _replace_moves(self) -> None:
        """A move between the host and a GPU makes a copy, and correct scripts rely on that."""
        to = Tensor.to

        def moved(tensor: Tensor, /, *args: Any, **kwargs: Any) -> Tensor:
            device = args[0] if args else kwargs.get("device")
            # A `torch.device("cpu")` may be another tensor's, which the script takes for the GPU.
            to_gpu, to_host = _is_gpu(device), isinstance(device, str) and device == "cpu"
            if to_gpu and args:
                args = (_CPU, *args[1:])
            elif to_gpu:
                kwargs["device"] = _CPU
            result = to(tensor, *args, **kwargs)
            if not (to_gpu or to_host) or (storage := _storage_of(result)) is None:
                return result
            # If its device is unknown, a copy is safe unless the tensor may be a trained leaf.
            must_copy = to_host if storage in self._on_gpu else not tensor.requires_grad
            if result is tensor and must_copy:
                result = to(tensor, _CPU, copy=True)
            return self._placed_on_gpu(result) if to_gpu else result

        def cuda(tensor: Tensor, /, device: Any = None, *args: Any, **kwargs: Any) -> Tensor:
            return moved(tensor, _GPU, *args, **kwargs)

        _replace(Tensor, "to", moved)
        _replace(Tensor, "cuda", cuda)
        _replace(Tensor, "cpu", lambda tensor, /, **kwargs: moved(tensor, "cpu", **kwargs))
        _replace(Tensor, "pin_memory", lambda tensor, /, *_, **__: tensor)
        _replace(Tensor, "record_stream", lambda *_: None)
        _replace(torch.UntypedStorage, "cuda", lambda storage, /, *_, **__: storage)
        _edit_first(torch._C._nn, "_parse_to", _numbered_as_gpu)
        # This deserializer runs before torch's own, which refuses a file that was saved on a GPU.
        torch.serialization.register_package(
            0, _do_nothing, lambda storage, device: storage if _is_gpu(device) else None
        )

    def _placed_on_gpu(self, tensor: Tensor) -> Tensor:
        if (storage := _storage_of(tensor)) is not None:
            self._on_gpu.add(storage)
        return tensor

    def _replace_factories(self) -> None:
        # This call also fills the cache by which `with torch.device(...)` knows the originals.
        known = {function.__name__ for function in torch.utils._device._device_constructors()}
        for name in list(vars(torch)):
            if name in known or name.endswith("_like") or name == "normal":
                _replace_operator(torch, name, self._on_cpu(getattr(torch, name)))
        for name in ("new_tensor", "new_empty", "new_full", "new_ones", "new_zeros"):
            _replace(Tensor, name, self._on_cpu(getattr(Tensor, name)))
        for name in vars(torch.cuda).keys() & vars(torch).keys() - {"Tensor"}:
            if name.endswith("Tensor"):  # such as `torch.cuda.FloatTensor`
                setattr(torch.cuda, name, getattr(torch, name))
        _edit_first(torch, "set_default_tensor_type", _cpu_type)
        _edit_first(torch.utils._device.DeviceContext, "__init__", _cpu_for_gpu, at=1)
        _edit_first(Tensor, "type", _cpu_type, at=1)
        _replace_class("Generator", _cpu_for_gpu)
        _replace_class("device", _numbered_as_gpu)

    def _on_cpu(self, factory: Callable[..., Tensor]) -> Callable[..., Tensor]:
        def make(*args: Any, **kwargs: Any) -> Tensor:
            kwargs.pop("pin_memory", None)
            if not _is_gpu(kwargs.get("device")):
                return factory(*args, **kwargs)
            return self._placed_on_gpu(factory(*args, **kwargs | {"device": _CPU}))

        return make

    def _replace_mixed_precision(self) -> None:
        def edit_autocast(given: dict[str, Any]) -> None:
            if given["device_type"] == "cuda":  # whose default is float16, unlike the CPU's
                dtype = given.get("dtype") or torch.get_autocast_dtype("cuda")
                given.update(device_type="cpu", dtype=dtype)

        def edit_scaler(given: dict[str, Any]) -> None:
            if _is_gpu(given.get("device", "cuda")):
                given["device"] = "cpu"

        def edit_decorator(given: dict[str, Any]) -> None:
            given["device_type"] = str(_cpu_for_gpu(given["device_type"]))

        def lstm(*args: Any) -> Any:
            """oneDNN has a 16-bit LSTM for few CPUs, and raises on the others."""
            was_enabled = torch._C._get_mkldnn_enabled()
            torch._C._set_mkldnn_enabled(was_enabled and not torch.is_autocast_enabled("cpu"))
            try:
                return torch.lstm(*args)
            finally:
                torch._C._set_mkldnn_enabled(was_enabled)

        _replace_operator(torch._VF, "lstm", lstm)
        _edit_arguments(torch.autocast, "__init__", edit_autocast)
        _edit_arguments(torch.amp.GradScaler, "__init__", edit_scaler)
        _edit_arguments(torch.amp, "custom_fwd", edit_decorator)
        _edit_arguments(torch.amp, "custom_bwd", edit_decorator)

    def _replace_cuda_module(self) -> None:
        def set_device(device: Any) -> None:
            self._index = _Device(_numbered_as_gpu(device)).index or 0

        def note_seed(given: dict[str, Any]) -> None:
            self._gpu_seed = int(given["seed"])

        def set_rng_state(new_state: Tensor, device: Any = None) -> None:
            torch.default_generator.set_state(new_state)

        def answer(value: object) -> Callable[..., object]:
            return lambda *_, **__: value

        _edit_arguments(torch.cuda, "manual_seed", note_seed)
        _edit_arguments(torch.cuda, "manual_seed_all", note_seed)
        functions: dict[str, Callable[..., Any]] = {
            "set_device": set_device,
            "current_device": lambda: self._index,
            "get_rng_state": lambda device=None: torch.default_generator.get_state(),
            "set_rng_state": set_rng_state,
            "get_device_name": answer(_CARD.name),
            "get_device_properties": answer(_CARD),
            "get_device_capability": answer((_CARD.major, _CARD.minor)),
            "mem_get_info": answer((_CARD.total_memory, _CARD.total_memory)),
            "memory_summary": answer(""),
            "is_current_stream_capturing": answer(False),
            "current_stream": answer(_Stream()),
            "default_stream": answer(_Stream()),
            "stream": answer(contextlib.nullcontext()),
        }
        for name in ("init", "synchronize", "reset_peak_memory_stats", "set_stream"):
            functions[name] = answer(None)
        for name, function in functions.items():
            _replace(torch.cuda, name, function)
            for module in (torch.cuda.random, torch.cuda.memory):  # where some are defined
                if name in module.__all__:
                    setattr(module, name, function)
        for name in ("range_push", "range_pop", "mark"):
            _replace(torch.cuda.nvtx, name, answer(None))
        for name in ("__enter__", "__exit__"):
            _replace(torch.cuda.device, name, answer(None))
        vars(torch.cuda).update(Stream=_Stream, Event=_Event)
        if hasattr(torch, "accelerator"):  # since torch 2.6
            _replace(torch.accelerator, "synchronize", answer(None))
            _replace(torch.accelerator, "set_device_index", set_device)
            _replace(torch.accelerator, "current_device_index", lambda: self._index)

    def _replace_distributed(self) -> None:
        """`probe.process_groups` puts gloo in place of NCCL."""

        def edit_group(given: dict[str, Any]) -> None:
            if _is_gpu(given.get("device_id")):
                given["device_id"] = None

        def edit_wrapper(given: dict[str, Any]) -> None:
            given.update(device_ids=None, output_device=None)

        _edit_arguments(dist, "init_process_group", edit_group)
        _edit_arguments(torch.nn.parallel.DistributedDataParallel, "__init__", edit_wrapper)
        _edit_first(DeviceMesh, "__init__", lambda kind: str(_cpu_for_gpu(kind)), at=1)


def _pretend(count: int) -> None:
    """Answer the script and its libraries. torch and buglab go on knowing that there is no GPU."""

    def tell_script(owner: Any, name: str, answer: object) -> None:
        truth = getattr(owner, name)

        def ask(*args: Any, **kwargs: Any) -> Any:
            package = str(sys._getframe(1).f_globals.get("__name__")).partition(".")[0]
            return truth(*args, **kwargs) if package in ("torch", "buglab") else answer

        _replace(owner, name, ask)

    for module in filter(None, (torch.cuda, getattr(torch, "accelerator", None))):
        tell_script(module, "is_available", True)
        tell_script(module, "device_count", count)
    tell_script(torch.cuda, "is_bf16_supported", True)
    tell_script(dist, "is_nccl_available", True)
    if hasattr(torch, "accelerator"):
        tell_script(torch.accelerator, "current_accelerator", _GPU)


def _do_nothing(*args: Any, **kwargs: Any) -> None:
    return None


class _Event:
    """The CPU has finished its work when a call returns, so there is nothing to wait for."""

    __init__ = wait = synchronize = _do_nothing

    def record(self, stream: object = None) -> None:
        self.seconds = time.perf_counter()

    def query(self) -> bool:
        return True

    def elapsed_time(self, end: "_Event") -> float:
        return 1000 * (end.seconds - self.seconds)


class _Stream(contextlib.nullcontext[None]):
    wait_stream = wait_event = synchronize = _do_nothing

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__()

    def record_event(self, event: _Event | None = None) -> _Event:
        (event := event or _Event()).record()
        return event


def _is_gpu(device: object) -> bool:
    is_named = isinstance(device, str | _Device) and str(device).startswith("cuda")
    return is_named or type(device) is int


def _cpu_for_gpu(device: object) -> object:
    return _CPU if _is_gpu(device) else device


def _numbered_as_gpu(device: Any) -> Any:
    return f"cuda:{device}" if type(device) is int else device


def _cpu_type(kind: object) -> object:
    return kind.replace("torch.cuda.", "torch.") if isinstance(kind, str) else kind


def _storage_of(tensor: Tensor) -> torch.UntypedStorage | None:
    """None for a tensor with no plain storage: sharded, sparse, or inside a transform."""
    if type(tensor) in (Tensor, torch.nn.Parameter) and not torch.compiler.is_compiling():
        with contextlib.suppress(NotImplementedError):
            return tensor.untyped_storage()
    return None


def _replace(owner: Any, name: str, function: Any) -> None:
    """The replacement stays out of tracebacks, as the probe's wrappers do."""
    function.__code__ = function.__code__.replace(co_filename=WRAPPER_FILE)
    setattr(owner, name, functools.update_wrapper(function, getattr(owner, name)))
    make_picklable(function, owner, name)


def _replace_operator(owner: Any, name: str, function: Any) -> None:
    """TorchScript knows torch's operators by identity, so it is told of the replacement."""
    _replace(owner, name, function)
    torch.jit._builtins._register_builtin(function, f"aten::{name}")


def _edit_first(owner: Any, name: str, edit: Callable[[Any], Any], at: int = 0) -> None:
    """Pass the first argument, which in a method is `at` 1, through `edit`."""
    original = getattr(owner, name)

    def edited(*args: Any, **kwargs: Any) -> Any:
        if args[at:]:
            args = (*args[:at], edit(args[at]), *args[at + 1 :])
        for key in kwargs.keys() & {"device", "device_type"}:
            kwargs[key] = edit(kwargs[key])
        return original(*args, **kwargs)

    _replace(owner, name, edited)


def _edit_arguments(owner: Any, name: str, edit: Callable[[dict[str, Any]], None]) -> None:
    """Let `edit` see and change the arguments of each call, by their names."""
    original = getattr(owner, name)
    signature = inspect.signature(original)

    def edited(*args: Any, **kwargs: Any) -> Any:
        bound = signature.bind(*args, **kwargs)
        edit(bound.arguments)
        return original(*bound.args, **bound.kwargs)

    _replace(owner, name, edited)


def _replace_class(name: str, edit: Callable[[Any], Any]) -> None:
    """A native class cannot be edited. Its stand-in makes real instances, and is equal to it."""
    real = getattr(torch, name)

    class Like(type):
        def __call__(cls, *args: Any, **kwargs: Any) -> Any:
            kwargs |= {key: edit(kwargs[key]) for key in kwargs.keys() & {"device"}}
            return real(*map(edit, args[:1]), *args[1:], **kwargs)

        def __instancecheck__(cls, instance: object) -> bool:
            return isinstance(instance, real)

        def __eq__(cls, other: object) -> bool:
            return other is cls or other is real

        def __hash__(cls) -> int:
            return hash(real)

        def __getattr__(cls, attribute: str) -> Any:
            return getattr(real, attribute)

    setattr(torch, name, Like(name, (), {"__module__": "torch"}))
