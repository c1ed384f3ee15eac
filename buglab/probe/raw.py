"""NumPy views of tensors' own memory.

`Tensor.numpy()` would forbid resizing the tensor from then on, and a torch operator costs several
times as much as NumPy's on a small tensor. A view owns nothing: keep its tensor alive.
"""

import ctypes
from typing import Any, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Array: TypeAlias = NDArray[Any]
_ORIGIN = 64  # NumPy refuses address zero
_TYPE_NAMES = ("float16", "float32", "float64", "uint8", "int8", "int16", "int32", "int64", "bool")
_everything: Any = (ctypes.c_char * 2**62).from_address(_ORIGIN)
# The whole address space as an array of each type. Only slices of these may be read.
_SPACES = {getattr(torch, name): np.frombuffer(_everything, name) for name in _TYPE_NAMES}
NUMPY_TYPES = frozenset(_SPACES)
_PLAIN = (Tensor, torch.nn.Parameter)


def view_of(tensor: Tensor) -> Array | None:
    """Flat. None unless the values lie in order in the host's memory."""
    space = _SPACES.get(tensor.dtype)
    if space is None or type(tensor) not in _PLAIN or not tensor.is_cpu or tensor.is_neg():
        return None
    try:
        address = tensor.data_ptr()
        if not (address and tensor.is_contiguous()):
            return None
    except RuntimeError:  # sparse, and so without memory of its own
        return None
    start, misaligned = divmod(address - _ORIGIN, space.itemsize)
    return None if misaligned else space[start : start + tensor.numel()]


def float32_index(address: int) -> int:
    return (address - _ORIGIN) // 4


def gather_float32(indices: Array) -> Array:
    """Values from any number of live tensors, in one call."""
    values: Array = _SPACES[torch.float32][indices]
    return values
