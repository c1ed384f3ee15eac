"""The accelerators that the script uses: what they are, and moving tensors to and from them."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from buglab.trace.events import TF32, Forward
from buglab.trace.model import Trace

Item = TypeVar("Item")
HOST = torch.device("cpu")
_BATCH_BYTES = 2**25  # the spare memory that a transfer of many tensors may take

# A process serves one run. torch cannot say whether MPS is in use without starting it.
seen: list[torch.device] = []
_FIRST_WITH_TF32 = 8  # the compute capability of Ampere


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


def uses_cuda() -> bool:
    """Whether the script computes with CUDA. Adam initialises it even for weights on the CPU."""
    return any(device.type == "cuda" for device in seen)


def has_cuda_context() -> bool:
    """Whether the process holds a CUDA context, which shows before any tensor is seen."""
    return bool(torch.cuda.is_initialized())


def cuda_bytes() -> int | None:
    """On every GPU, without the allocator's cache. None if the script uses none."""
    if not uses_cuda():
        return None
    return sum(int(stats["allocated_bytes"]["all"]["current"]) for stats in _allocators())


def describe_cuda(trace: Trace, modules: Iterable[nn.Module]) -> None:
    """Complete the trace of a run that used a GPU."""
    trace.environment |= {"gpu": torch.cuda.get_device_name(), "cuda": str(torch.version.cuda)}
    if torch.cuda.get_device_capability()[0] >= _FIRST_WITH_TF32 and allows_tf32(modules):
        for forward in trace.of(Forward):
            forward.dtypes = (*forward.dtypes, TF32)
    for index, stats in enumerate(_allocators()):
        # A script may catch the error, and go on with a smaller batch.
        trace.outcome.starved |= bool(stats["num_ooms"])
        if (reserved := stats["reserved_bytes"]["all"])["peak"]:
            # The driver's figure includes the context, which the allocator knows nothing of.
            free, total = torch.cuda.mem_get_info(index)
            at_peak = total - free + reserved["peak"] - reserved["current"]
            trace.gpu_share = max(trace.gpu_share, at_peak / total)


def allows_tf32(modules: Iterable[nn.Module]) -> bool:
    """cuDNN's layers use it by default, and matrix products only if the script says so."""
    cudnn, kinds = torch.backends.cudnn, {type(module) for module in modules}
    has_precisions = hasattr(cudnn, "conv")  # since torch 2.9, where `allow_tf32` can raise
    settings: list[Any] = [torch.backends.cuda.matmul]
    for layer, name in ((nn.modules.conv._ConvNd, "conv"), (nn.RNNBase, "rnn")):
        if any(issubclass(kind, layer) for kind in kinds):
            settings.append(getattr(cudnn, name) if has_precisions else cudnn)
    if not has_precisions:
        return any(setting.allow_tf32 for setting in settings)
    return any(setting.fp32_precision == "tf32" for setting in settings)


def _allocators() -> Iterable[dict[str, Any]]:
    """Nested, since flattening a hundred statistics is slow."""
    return map(torch.cuda.memory_stats_as_nested_dict, range(len(torch.cuda.default_generators)))
