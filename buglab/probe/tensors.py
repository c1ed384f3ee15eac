"""Reading tensors without changing them: their values, digests, norms and local shards."""

import importlib
import math
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeAlias, TypeGuard, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils._pytree import tree_leaves
from xxhash import xxh3_64_intdigest

from buglab.probe import accelerators
from buglab.trace.events import Summary
from buglab.trace.ranks import Shard

Array: TypeAlias = NDArray[Any]
Value_co = TypeVar("Value_co", covariant=True)
Other = TypeVar("Other")
DIGEST_RANGE = 2**64
_ORDINARY = (Tensor, torch.nn.Parameter)
_NUMPY_TYPES = {
    *(torch.float16, torch.float32, torch.float64),
    *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
}
# The CPU generator's seed, position and first words. Every refill of its state changes those words.
_RNG_HEAD = 64
# As they are before the probe patches them.
_detach, item = Tensor.detach, Tensor.item


@dataclass(slots=True)
class Pending(Generic[Value_co]):
    """A value that `finish` computes from small tensors, once these have been moved to the host."""

    parts: Sequence[Tensor]
    finish: Callable[[Sequence[Tensor]], Value_co]

    def now(self) -> Value_co:
        return self.finish(self.parts and accelerators.to_host(self.parts))

    def map(self, convert: Callable[[Value_co], Other]) -> "Pending[Other]":
        finish = self.finish  # and not `self`, which would keep the parts on their device
        return Pending(self.parts, lambda parts: convert(finish(parts)))


def pending_values(tensor: Tensor) -> Pending[Array]:
    """The values of a small tensor that nothing will change, as a flat array."""
    return Pending([tensor], lambda parts: values_of(parts[0]))


def is_readable(value: object) -> bool:
    """Whether it is a tensor with values to read. Fake and lazy ones have none.

    A DTensor does not count, since any operation on it may be a collective: read its `local` shard.
    """
    if type(value) is not Tensor and (
        not isinstance(value, Tensor)
        or torch.nn.parameter.is_lazy(value)
        or (
            type(value).__torch_dispatch__ is not Tensor.__torch_dispatch__
            and not _is_awaited(value)
        )
    ):
        return False
    return not (value.is_meta or value.is_nested)


def is_strided(value: object) -> TypeGuard[Tensor]:
    """Whether it is a readable tensor with the ordinary layout, unlike a sparse one."""
    return isinstance(value, Tensor) and is_readable(value) and value.layout is torch.strided


def is_distributed(value: object) -> bool:
    """Whether it is a DTensor. `isinstance` would import the class into every job."""
    return type(value) not in _ORDINARY and hasattr(type(value), "_local_tensor")


def _is_awaited(value: object) -> bool:
    """Whether it is the result of a collective that may still be running."""
    return type(value) not in _ORDINARY and hasattr(type(value), "trigger_wait")


def local(tensor: Any) -> Tensor:
    """This rank's shard of a DTensor, and any other tensor as it is."""
    found: Tensor = tensor._local_tensor if is_distributed(tensor) else tensor
    return found


def has_local_values(value: object) -> bool:
    return is_readable(local(value))


def plain(tensor: Tensor) -> Tensor:
    """Detach the local values, without running a subclass's `__torch_function__`."""
    with torch._C.DisableTorchFunction():
        values: Any = local(tensor)
        return _detach(values.trigger_wait() if _is_awaited(values) else values)


def versions(tensor: Tensor) -> tuple[int, ...]:
    """Its version counters. A DTensor and its shard each count only the edits made through it."""
    if tensor.is_inference():
        return ()
    return (tensor._version, *(versions(local(tensor)) if is_distributed(tensor) else ()))


def layout_of(tensor: Tensor) -> object:
    """What tells a tensor from the other views of its storage."""
    return tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype


def as_float(value: Tensor | float) -> float:
    """Convert with `item`: `float` would use up torch's one warning about tensors with graphs."""
    return float(item(value) if isinstance(value, Tensor) else value)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def operands(value: object) -> list[Tensor]:
    """List the tensors among the arguments or the results of one of torch's functions."""
    if isinstance(value, Tensor):  # the usual case, on every backward pass
        return [value]
    return [each for each in tree_leaves(value) if isinstance(each, Tensor)]


def tensors_in(
    value: object, depth: int = 3, *, distributed: bool = False, modules: bool = False
) -> list[Tensor]:
    """List the readable tensors in one of the script's own structures, such as a batch.

    With `distributed` it also lists DTensors, and with `modules` their parameters and buffers.
    Baselines store digests of what it finds, and pytree would find others: that has no depth
    limit, passes over subclasses of `dict`, and opens any class that a library has registered.
    """
    if isinstance(value, Tensor):
        return [value] if is_readable(local(value) if distributed else value) else []
    if modules and isinstance(value, torch.nn.Module):
        return tensors_in([*value.parameters(), *value.buffers()], distributed=distributed)
    found: list[Tensor] = []
    if depth and isinstance(value, (tuple, list, dict)):
        for part in value.values() if isinstance(value, dict) else value:
            found += tensors_in(part, depth - 1, distributed=distributed, modules=modules)
    return found


def address_of(value: object) -> int:
    """Where a tensor's values begin in memory. Zero for anything else."""
    return value.data_ptr() if is_strided(value) else 0


def dense(tensor: Tensor) -> Tensor:
    tensor = plain(tensor)
    if tensor.is_sparse:
        return tensor.coalesce().values()
    if tensor.layout is not torch.strided:
        return tensor.to_dense()
    return tensor.dequantize() if tensor.is_quantized else tensor


def view_of(tensor: Tensor) -> Array | None:
    """Return a flat NumPy view of a contiguous CPU tensor, and None for any other.

    It goes through DLPack, because `Tensor.numpy()` would forbid resizing the tensor from then on.
    """
    if type(tensor) not in _ORDINARY or tensor.dtype not in _NUMPY_TYPES:
        return None
    if not tensor.is_cpu or tensor.layout is not torch.strided or tensor.is_neg():
        return None
    if not (tensor.data_ptr() and tensor.is_contiguous()):
        return None
    if tensor.dtype is torch.bool:  # which DLPack lacks before NumPy 1.25
        return np.from_dlpack(tensor.view(torch.uint8)).view(np.bool_).reshape(-1)
    view: Array = np.from_dlpack(plain(tensor) if tensor.requires_grad else tensor)
    return view.reshape(-1)


def values_of(tensor: Tensor) -> Array:
    """Return the values as a flat array on the host, copying them only where a view cannot do."""
    view = view_of(tensor)
    if view is not None:
        return view
    tensor = dense(tensor).to("cpu", copy=True)  # first, so that a GPU needs no spare memory
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor)
    if tensor.dtype not in _NUMPY_TYPES:
        tensor = tensor.float()
    return tensor.contiguous().view(-1).numpy()


def values_of_each(tensors: Iterable[Tensor]) -> Iterator[Array]:
    """As `values_of`, in any order, with few transfers from an accelerator."""
    host_first = sorted(tensors, key=lambda tensor: not tensor.is_cpu)
    for batch in accelerators.batches(host_first, lambda tensor: tensor):
        arrived = batch if len(batch) == 1 else accelerators.to_host(list(map(dense, batch)))
        yield from map(values_of, arrived)


def digest_of_all(tensors: Iterable[Tensor]) -> int:
    return sum(xxh3_64_intdigest(values.data) for values in values_of_each(tensors)) % DIGEST_RANGE


def digest(tensor: Tensor) -> int:
    """Hash every byte of the tensor. Baselines store the result, so this must never change."""
    return xxh3_64_intdigest(values_of(tensor).data)


@np.errstate(all="ignore")  # or NumPy would warn in the script's name
def summarize(tensors: Iterable[Tensor]) -> Summary | None:
    digests, count, total, squares = 0, 0, [], []
    for values in values_of_each(tensors):
        digests += xxh3_64_intdigest(values.data)
        count += values.size
        if values.dtype.char not in "fd":
            values = values.astype(np.float32)
        square = float(np.vdot(values, values))
        squares.append(square)
        total.append(float(np.add.reduce(values)) if square < math.inf else math.nan)
    return (digests % DIGEST_RANGE, count, add(total), add(squares)) if squares else None


def squared_norms(tensors: Sequence[Tensor]) -> list[float]:
    """Compute each tensor's squared norm, with one transfer from an accelerator for all."""
    return pending_squared_norms(tensors).now()


def pending_squared_norms(tensors: Sequence[Tensor]) -> Pending[list[float]]:
    result: list[float] = []
    kinds: dict[tuple[torch.device, torch.dtype], dict[int, Tensor]] = {}
    for tensor in map(local, tensors):
        view = view_of(tensor)
        if view is not None and view.itemsize >= 4:
            result.append(float(np.vdot(view, view)))
            continue
        if is_readable(tensor) and (values := dense(tensor)).numel():
            kinds.setdefault((values.device, values.dtype), {})[len(result)] = values
        result.append(0.0)
    stacks: list[Tensor] = []
    positions: list[int] = []
    for (_, dtype), alike in kinds.items():
        wide = torch.promote_types(dtype, torch.float32)
        stacks.append(torch.stack(torch._foreach_norm(list(alike.values()), 2, wide)))
        positions += alike

    def finish(parts: Sequence[Tensor]) -> list[float]:
        if parts:
            for position, norm in zip(positions, joined(parts).tolist(), strict=True):
                result[position] = norm * norm
        return result

    return Pending(stacks, finish)


def joined(parts: Sequence[Tensor]) -> Array:
    """Put the values of tensors on the host end to end, as float64."""
    return np.concatenate([values_of(part) for part in parts], dtype=np.float64)


def add(values: Sequence[float]) -> float:
    """Sum exactly, so that reordering parameters changes no figure."""
    try:
        return math.fsum(values)
    except (OverflowError, ValueError):
        return math.nan


def rng_digest() -> int:
    checksum = zlib.crc32(values_of(torch.default_generator.get_state())[:_RNG_HEAD].data)
    for state in accelerators.generator_states():
        checksum = zlib.crc32(values_of(state).data, checksum)
    return checksum


def is_data(item: Any) -> bool:
    """Whether it is a tensor without a graph, a NumPy array or a table that converts to one."""
    if isinstance(item, Tensor):
        return is_strided(item) and not (item.requires_grad or type(item) is torch.nn.Parameter)
    kind = type(item)
    return hasattr(kind, "__array__") and hasattr(kind, "shape") and len(item.shape) > 0


def is_square(item: Any) -> bool:
    """Whether it could be a mask for attention."""
    return (
        isinstance(item, Tensor) and is_data(item) and item.shape[-2:-1] == item.shape[-1:] > (1,)
    )


def shard_of(tensor: Any) -> Shard | None:
    """None for a tensor that is no DTensor."""
    if not is_distributed(tensor):
        return None
    mesh, placements = tensor.device_mesh, tensor.placements
    ranks, coordinate = np.array(mesh.mesh.tolist()), mesh.get_coordinate()
    everyone = tuple(sorted(ranks.ravel().tolist()))
    if coordinate is None:  # this rank is not in the mesh
        return Shard(tuple(tensor.shape), (0,), (0,), everyone)
    # The package has had two names.
    utils = importlib.import_module("._utils", type(tensor._spec).__module__.rpartition(".")[0])
    shape, offset = utils.compute_local_shape_and_global_offset(tensor.shape, mesh, placements)
    copies = [
        slice(None) if how.is_replicate() else at
        for how, at in zip(placements, coordinate, strict=True)
    ]
    holders = tuple(sorted(np.ravel(ranks[tuple(copies)]).tolist()))
    return Shard(tuple(tensor.shape), tuple(offset), tuple(shape), everyone, holders)


def outputs_in(result: object) -> list[Tensor]:
    """Find the tensors in a model's output, also those inside a dataclass or a distribution."""
    if isinstance(result, Tensor):
        return tensors_in(result, distributed=True)
    parts = result if isinstance(result, tuple | list) else [result]
    plain = (Tensor, tuple, list, dict, torch.nn.Module)
    opened = [
        part if isinstance(part, plain) else getattr(part, "__dict__", None) for part in parts
    ]
    return tensors_in(opened, depth=4, distributed=True)


def array_of(tensor: Tensor) -> Array:
    """Copy the values of a real, strided tensor to the host, in its own shape."""
    return np.array(values_of(tensor)).reshape(tensor.shape)
