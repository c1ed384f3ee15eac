"""Keeping `swap_tensors` and CUDA graph capture working under the probe."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from buglab.probe.parameters import ParameterRegistry
from buglab.probe.recorder import Recorder
from buglab.probe.weak import WeakMap


def allow_swaps(parameters: ParameterRegistry, maps: Sequence[WeakMap[Any]]) -> None:
    """Drop the probe's weak references during `swap_tensors`, which refuses them."""
    swap: Any = torch.utils.swap_tensors

    @functools.wraps(swap)
    def swap_tensors(t1: Tensor, t2: Tensor) -> None:
        found = [(tracked, t) for t in (t1, t2) if (tracked := parameters.find(t))]
        for tracked, _ in found:
            tracked.ref = lambda: None
            tracked.release()
        for known in maps:
            known.discard(t1)
            known.discard(t2)
        try:
            swap(t1, t2)
        finally:
            for tracked, tensor in found:
                parameters.attach(tracked, tensor)

    torch.utils.swap_tensors = swap_tensors


def pause_during_capture(recorder: Recorder) -> None:
    """Stop observing while a CUDA graph is captured, when reading a tensor is an error."""
    graph: Any = torch.cuda.CUDAGraph
    begin, end = graph.capture_begin, graph.capture_end
    threads: list[int | None] = []

    @functools.wraps(begin)
    def capture_begin(*args: Any, **kwargs: Any) -> None:
        begin(*args, **kwargs)
        recorder.note("what a CUDA graph captures and replays is not observed")
        threads.append(recorder.thread)
        recorder.switch_off()

    @functools.wraps(end)
    def capture_end(*args: Any, **kwargs: Any) -> None:
        try:
            end(*args, **kwargs)
        finally:
            if threads:
                recorder.thread = threads.pop()

    graph.capture_begin, graph.capture_end = capture_begin, capture_end
