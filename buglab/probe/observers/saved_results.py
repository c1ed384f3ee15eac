"""Results that the script keeps outside torch: NumPy's arrays and TensorBoard's scalars."""

import functools
import math
import os
import sys
from typing import Any

import numpy as np
from xxhash import xxh3_64_intdigest

from buglab.probe.context import Context
from buglab.probe.imports import when_imported
from buglab.probe.recorder import MUTED, Observation
from buglab.probe.tensors import Array
from buglab.trace.events import LoggedScalar, SavedArray

_MOST_SCALARS = 50_000
_WRITERS = ("torch.utils.tensorboard.writer", "tensorboardX.writer")
_PROJECTIONS = 8
_BLOCK = 2**14  # values that are projected at a time, so that a large array is never copied


class SavedResultObserver:
    def __init__(self, context: Context) -> None:
        self._context, self._recorder = context, context.recorder
        self._scalars = 0
        self._recorder.patch(np, "save", self._saved)
        for name in ("savez", "savez_compressed"):
            self._recorder.patch(np, name, self._archived)
        for name in _WRITERS:
            when_imported(name, functools.partial(self._watch_writer, name))

    def _watch_writer(self, module: str) -> None:
        with self._recorder.own_work(module):
            self._recorder.patch(sys.modules[module].FileWriter, "add_summary", self._logged)

    def _logged(self, writer: object, /, summary: Any, *args: Any, **kwargs: Any) -> None:
        self._context.updates.notice_hand_updates()
        for entry in summary.value:
            if entry.HasField("simple_value"):
                numbers = [entry.simple_value]
            else:  # as `new_style` writes a scalar
                numbers = [*entry.tensor.float_val, *entry.tensor.double_val]
            if len(numbers) != 1:
                continue
            self._scalars += 1
            if self._scalars > _MOST_SCALARS:
                self._recorder.note(
                    f"only the first {_MOST_SCALARS:,} logged scalars were recorded"
                )
            else:
                self._recorder.emit(LoggedScalar, tag=entry.tag, value=numbers[0])

    def _saved(self, file: Any, arr: Any, *args: Any, **kwargs: Any) -> Observation:
        return self._record(file, ".npy", {"": arr})

    def _archived(self, file: Any, *args: Any, allow_pickle: bool = True, **kw: Any) -> Observation:
        return self._record(file, ".npz", {f"arr_{i}": arr for i, arr in enumerate(args)} | kw)

    def _record(self, file: Any, suffix: str, arrays: dict[str, Any]) -> Observation:
        self._context.updates.notice_hand_updates()
        yield MUTED
        path = getattr(file, "name", None)
        if isinstance(file, str | os.PathLike):
            path = os.fsdecode(file).removesuffix(suffix) + suffix
        # An earlier array is prepared data, and one saved to memory is on its way elsewhere.
        if not self._context.model_has_run or not isinstance(path, str):
            return
        for key, array in arrays.items():
            if (values := np.asarray(array)).dtype.kind in "biuf":
                name = os.path.basename(path)
                self._recorder.emit(SavedArray, name=name, key=key, **_fingerprint(values))


@np.errstate(all="ignore")
def _fingerprint(array: Array) -> dict[str, Any]:
    flat = np.ascontiguousarray(array).reshape(-1)
    # Baselines store the result, and only this generator's stream is the same in every NumPy.
    draw: Any = functools.partial(np.random.RandomState(0).choice, (-1.0, 1.0))
    signs = draw((min(flat.size, _BLOCK), _PROJECTIONS))
    projections, squares, not_finite = np.zeros(_PROJECTIONS), 0.0, 0
    for start in range(0, flat.size, _BLOCK):
        block = flat[start : start + _BLOCK].astype(np.float64)
        left_out = ~np.isfinite(block)
        block[left_out] = 0
        not_finite += int(left_out.sum())
        squares += float(block @ block)
        projections += block @ signs[: block.size] * draw(_PROJECTIONS)
    return {
        "shape": array.shape,
        "digest": xxh3_64_intdigest(flat.view(np.uint8).data),
        "not_finite": not_finite,
        "norm": math.sqrt(squares),
        "projections": tuple(projections.tolist()),
    }
