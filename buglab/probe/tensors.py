"""Reading tensors without touching them."""

import ctypes
import hashlib
import math
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from buglab.trace.events import Summary

Array: TypeAlias = NDArray[Any]
DIGEST_RANGE = 2**64
_NUMPY_TYPES = {
    getattr(torch, name): np.dtype(name)
    for name in (
        "float16",
        "float32",
        "float64",
        "uint8",
        "int8",
        "int16",
        "int32",
        "int64",
        "bool",
    )
}
_FAST_FLOATS = (torch.float32, torch.float64)
_Memory: Any = ctypes.c_char * (2**62)


def is_readable(value: object) -> bool:
    """Subclasses that dispatch themselves (fake, distributed, lazy) have no plain values."""
    return (
        isinstance(value, Tensor)
        and not value.is_meta
        and not value.is_nested
        and not torch.nn.parameter.is_lazy(value)
        and type(value).__torch_dispatch__ is Tensor.__torch_dispatch__
    )


def tensors_in(value: object, depth: int = 3) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        if is_readable(value):
            yield value
    elif depth and isinstance(value, tuple | list | dict):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from tensors_in(item, depth - 1)


def view_of(tensor: Tensor) -> Array | None:
    """The tensor's own memory, valid while it lives. `.numpy()` would forbid resizing it."""
    dtype = _NUMPY_TYPES.get(tensor.dtype)
    if dtype is None or not tensor.is_cpu or tensor.layout is not torch.strided:
        return None
    if not tensor.is_contiguous() or not (address := tensor.data_ptr()):
        return None
    return np.frombuffer(_Memory.from_address(address), dtype, tensor.numel())


def dense(tensor: Tensor) -> Tensor:
    tensor = tensor.detach()
    if tensor.is_sparse:
        return tensor.coalesce().values()
    if tensor.layout is not torch.strided:
        return tensor.to_dense()
    return tensor.dequantize() if tensor.is_quantized else tensor


def values_of(tensor: Tensor) -> Array:
    """Flat, on the host, and valid while the tensor lives."""
    view = view_of(tensor)
    if view is not None:
        return view
    tensor = dense(tensor)
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.resolve_conj())
    if tensor.dtype not in _NUMPY_TYPES:
        tensor = tensor.float()
    return tensor.to("cpu", copy=True).contiguous().view(-1).numpy()


def exact_digest(tensor: Tensor) -> int:
    return int.from_bytes(hashlib.sha256(values_of(tensor).data).digest()[:8])


def quick_digest(tensor: Tensor) -> int:
    return zlib.crc32(values_of(tensor).data)


def summarize(tensors: Iterable[Tensor], exact: bool = False) -> Summary | None:
    digest, count, total, squares = 0, 0, [], []
    for tensor in tensors:
        values = values_of(tensor)
        digest += exact_digest(tensor) if exact else zlib.crc32(values.data)
        count += values.size
        if values.dtype.char not in "fd":
            values = values.astype(np.float32)
        square = float(np.vdot(values, values))
        squares.append(square)
        # NumPy would warn, in the script's name, on adding infinities.
        total.append(float(values.sum()) if square < math.inf else math.nan)
    return (digest % DIGEST_RANGE, count, add(total), add(squares)) if squares else None


def squared_norms(tensors: Sequence[Tensor]) -> list[float]:
    """One transfer from an accelerator, however many tensors there are."""
    result, pending = [], {}
    for position, tensor in enumerate(tensors):
        view = view_of(tensor) if tensor.dtype in _FAST_FLOATS else None
        if view is not None:
            result.append(float(np.vdot(view, view)))
            continue
        result.append(0.0)
        if is_readable(tensor):
            values = dense(tensor)
            wide = torch.promote_types(values.dtype, torch.float32)
            pending[position] = torch.linalg.vector_norm(values, dtype=wide)
    for position, norm in zip(pending, to_host(list(pending.values())), strict=True):
        result[position] = float(norm) ** 2
    return result


def to_host(tensors: Sequence[Tensor]) -> Array:
    """Tensors of one shape, as the rows of an array."""
    if not tensors:
        return np.empty(0)
    device = tensors[0].device
    return torch.stack([tensor.to(device) for tensor in tensors]).cpu().double().numpy()


def add(values: Sequence[float]) -> float:
    """The same in any order, so that reordering parameters changes no figure."""
    try:
        return math.fsum(values)
    except (OverflowError, ValueError):
        return math.nan


def rng_digest() -> int:
    digest = quick_digest(torch.default_generator.get_state())
    if torch.cuda.is_initialized():
        digest ^= quick_digest(torch.cuda.get_rng_state())
    return digest
