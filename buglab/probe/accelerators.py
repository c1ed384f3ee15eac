"""The accelerators that the script has been seen to use, and moving tensors to and from them."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

import torch
from torch import Tensor

Item = TypeVar("Item")
HOST = torch.device("cpu")
_BATCH_BYTES = 2**25  # the spare memory that a transfer of many tensors may take

# A process serves one run. torch cannot say whether MPS is in use without starting it.
seen: list[torch.device] = []


def notice(tensors: Iterable[Tensor]) -> None:
    for tensor in tensors:
        if not tensor.is_cpu and tensor.device not in seen:
            accelerator = _current_accelerator()
            if accelerator is not None and tensor.device.type == accelerator.type:
                seen.append(tensor.device)


def _current_accelerator() -> torch.device | None:
    if hasattr(torch, "accelerator"):
        return torch.accelerator.current_accelerator()
    return torch.device("cuda")  # before torch 2.6


def describe() -> dict[str, str]:
    """Name the accelerator in use, unless it is CUDA's."""
    if not seen or seen[0].type == "cuda":
        return {}
    kind = seen[0].type
    name = getattr(torch.get_device_module(kind), "get_device_name", lambda _: kind)(seen[0])
    return {"accelerator": kind, "accelerator_name": name}


def generator_states() -> list[Tensor]:
    """Get the state of each accelerator's generator. These are kept on the host."""
    return [torch.get_device_module(device).get_rng_state(device) for device in seen]


def current_streams() -> set[torch.Stream]:
    return {getattr(torch, "accelerator", torch.cuda).current_stream(device) for device in seen}


def flat(tensor: Tensor) -> Tensor:
    """Give a strided tensor's values with a stride of one, which a view as another dtype needs."""
    values = tensor.resolve_conj().resolve_neg().contiguous()
    return values.as_strided((values.numel(),), (1,))


def moved(tensors: Sequence[Tensor], devices: Sequence[torch.device]) -> list[Tensor]:
    """Move each strided tensor to its device, with one transfer for all that go the same way."""
    result = list(tensors)
    routes: dict[tuple[torch.device, torch.device], list[int]] = {}
    for index, (tensor, device) in enumerate(zip(tensors, devices, strict=True)):
        if tensor.device != device:
            routes.setdefault((tensor.device, device), []).append(index)
    for (_, device), indices in routes.items():
        if len(indices) == 1:
            result[indices[0]] = tensors[indices[0]].to(device)
            continue
        indices.sort(key=lambda index: -tensors[index].element_size())  # so that each is aligned
        parts = [flat(tensors[index]).view(torch.uint8) for index in indices]
        arrived = torch.cat(parts).to(device).split([len(part) for part in parts])
        for index, part in zip(indices, arrived, strict=True):
            result[index] = part.view(tensors[index].dtype).view(tensors[index].shape)
    return result


def to_host(tensors: Sequence[Tensor]) -> list[Tensor]:
    return moved(tensors, [HOST] * len(tensors))


def batches(items: Iterable[Item], tensor_of: Callable[[Item], Tensor]) -> Iterator[list[Item]]:
    """Group items for one transfer each. A tensor on the host waits for no other."""
    batch: list[Item] = []
    size = 0
    for item in items:
        tensor = tensor_of(item)
        more = tensor.numel() * tensor.element_size()
        if batch and size + more > _BATCH_BYTES:
            yield batch
            batch, size = [], 0
        batch.append(item)
        size += more
        if tensor.is_cpu:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
