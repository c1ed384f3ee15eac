"""Reading tensors without touching them."""

import ctypes
import math
import zlib
from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor
from xxhash import xxh3_64_intdigest

from buglab.probe.raw import NUMPY_TYPES, Array, view_of
from buglab.trace.events import Summary

DIGEST_RANGE = 2**64
# The CPU generator's seed, position and first words. Every refill of its state changes those words.
_RNG_HEAD = 64
# As they are before the probe patches them.
_detach, item = Tensor.detach, Tensor.item


def is_readable(value: object) -> bool:
    """Subclasses that dispatch themselves (fake, distributed, lazy) have no plain values."""
    if type(value) is not Tensor and (
        not isinstance(value, Tensor)
        or torch.nn.parameter.is_lazy(value)
        or type(value).__torch_dispatch__ is not Tensor.__torch_dispatch__
    ):
        return False
    return not (value.is_meta or value.is_nested)


def plain(tensor: Tensor) -> Tensor:
    """The same memory, with no graph and none of a subclass's behaviour."""
    with torch._C.DisableTorchFunction():
        return _detach(tensor)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def tensors_in(value: object, depth: int = 3) -> list[Tensor]:
    if isinstance(value, Tensor):
        return [value] if is_readable(value) else []
    found: list[Tensor] = []
    if depth and isinstance(value, (tuple, list, dict)):
        for part in value.values() if isinstance(value, dict) else value:
            found += tensors_in(part, depth - 1)
    return found


def dense(tensor: Tensor) -> Tensor:
    tensor = plain(tensor)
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
    tensor = dense(tensor).to("cpu", copy=True)  # first, so that a GPU needs no spare memory
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor)
    if tensor.dtype not in NUMPY_TYPES:
        tensor = tensor.float()
    return tensor.contiguous().view(-1).numpy()


def digest(tensor: Tensor) -> int:
    """Of every byte. Baselines store it, so the function must never change."""
    return xxh3_64_intdigest(values_of(tensor).data)


def summarize(tensors: Iterable[Tensor]) -> Summary | None:
    held = list(tensors)
    return summarize_values(map(values_of, held))


def summarize_values(arrays: Iterable[Array]) -> Summary | None:
    digests, count, total, squares = 0, 0, [], []
    for values in arrays:
        digests += xxh3_64_intdigest(values.data)
        count += values.size
        if values.dtype.char not in "fd":
            values = values.astype(np.float32)
        square = float(np.vdot(values, values))
        squares.append(square)
        # NumPy would warn, in the script's name, on adding infinities.
        total.append(float(np.add.reduce(values)) if square < math.inf else math.nan)
    return (digests % DIGEST_RANGE, count, add(total), add(squares)) if squares else None


def squared_norms(tensors: Sequence[Tensor]) -> list[float]:
    """One transfer from an accelerator, however many tensors there are."""
    result: list[float] = []
    pending: dict[tuple[torch.device, torch.dtype], dict[int, Tensor]] = {}
    for tensor in tensors:
        view = view_of(tensor)
        if view is not None and view.itemsize >= 4:
            result.append(float(np.vdot(view, view)))
            continue
        if is_readable(tensor) and (values := dense(tensor)).numel():
            pending.setdefault((values.device, values.dtype), {})[len(result)] = values
        result.append(0.0)
    if pending:
        norms: dict[int, Tensor] = {}
        for (_, dtype), alike in pending.items():
            wide = torch.promote_types(dtype, torch.float32)
            norms |= zip(alike, torch._foreach_norm(list(alike.values()), 2, wide), strict=True)
        for position, norm in zip(norms, to_host(list(norms.values())).tolist(), strict=True):
            result[position] = norm * norm
    return result


def to_host(tensors: Sequence[Tensor]) -> Array:
    """Tensors of one shape, as the rows of an array."""
    device = tensors[0].device
    return torch.stack([tensor.to(device) for tensor in tensors]).cpu().double().numpy()


def add(values: Sequence[float]) -> float:
    """The same in any order, so that reordering parameters changes no figure."""
    try:
        return math.fsum(values)
    except (OverflowError, ValueError):
        return math.nan


def rng_digest() -> int:
    state = torch.default_generator.get_state()
    checksum = zlib.crc32(ctypes.string_at(state.data_ptr(), _RNG_HEAD))
    if torch.cuda.is_initialized():
        # These states are on the host. The script may use any device, not only the current one.
        for generator in torch.cuda.default_generators:
            state = generator.get_state()
            checksum = zlib.crc32(values_of(state).data, checksum)
    return checksum
