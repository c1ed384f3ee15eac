"""In-place changes to a batch that is a slice of the data, and so outlast the step."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from buglab.probe import tensors
from buglab.probe.context import Context
from buglab.trace.events import DataEdited
from buglab.trace.sites import Stack

_ARITHMETIC = ("__iadd__", "__isub__", "__imul__", "__itruediv__", "add_", "sub_", "mul_", "div_")
_MOST_SLICES = 16


@dataclass
class _Slice:
    edited_at: Stack
    # When a model was first given it: the step, the version that it shares with the data, a digest.
    first_use: tuple[int, int, int] | None = None


class BatchEditObserver:
    def __init__(self, context: Context) -> None:
        self._recorder = context.recorder
        self.slices: dict[tuple[int, int], _Slice] = {}
        context.watch_early([*_ARITHMETIC, "masked_fill_"], self._edited)
        context.watch_early(["__setitem__"], self._assigned)

    def given_to_model(self, tensor: Tensor) -> None:
        known = self.slices.get(_place(tensor)) if _is_plain(tensor) else None
        if known is None:
            return
        step, version, digest = self._recorder.step, tensor._version, tensors.digest(tensor)
        if known.first_use is None:
            known.first_use = step, version, digest
            return
        # A fresh copy at the same address starts its versions again.
        first_step, first_version, first_digest = known.first_use
        if step > first_step + 1 and version > first_version and digest != first_digest:
            self._recorder.events.append(DataEdited(step, known.edited_at))
            self.slices.clear()

    def _assigned(self, tensor: Tensor, index: Any, value: Any, /) -> None:
        """Count an assignment under a mask as an edit. A plain one only refills a buffer."""
        if isinstance(index, Tensor) and index.dtype is torch.bool:
            self._edited(tensor)

    def _edited(self, tensor: Tensor, /, *args: Any, **kwargs: Any) -> None:
        if len(self.slices) >= _MOST_SLICES or not _is_plain(tensor) or not tensor.ndim:
            return
        place = _place(tensor)
        if place[1] >= 2 * tensor.nbytes and self._recorder.called_by_user():
            self.slices.setdefault(place, _Slice(self._recorder.stacks.current()))


def _is_plain(tensor: Tensor) -> bool:
    if type(tensor) is not Tensor or not tensors.is_readable(tensor):
        return False
    return tensor.layout is torch.strided and not (tensor.requires_grad or tensor.is_inference())


def _place(tensor: Tensor) -> tuple[int, int]:
    return tensor.data_ptr(), tensor.untyped_storage().nbytes()
