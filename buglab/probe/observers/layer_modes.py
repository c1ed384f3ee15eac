"""Dropout and normalisation layers: whether each ran in train mode or in eval mode."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

from torch import nn

from buglab.probe.recorder import Recorder
from buglab.trace.events import Forward

MODAL = ("dropout", "norm", "inner dropout")
_DROPOUT_FUNCTIONS = (
    *("dropout", "dropout1d", "dropout2d", "dropout3d"),
    *("alpha_dropout", "feature_alpha_dropout"),
)
_BASES = (
    ("dropout", getattr(nn.modules.dropout, "_DropoutNd", nn.Dropout)),
    ("norm", getattr(nn.modules.batchnorm, "_NormBase", (nn.BatchNorm1d, nn.BatchNorm2d))),
    ("inner dropout", (nn.RNNBase, nn.MultiheadAttention)),
    ("", (nn.Softmax, nn.LogSoftmax)),
)


class _Kinds(dict[type, str]):
    """What a class of module does with its mode. Most of torch's own are "inert"."""

    def __missing__(self, kind: type) -> str:
        is_torchs = kind.__module__.startswith("torch.nn.modules.")
        found = (name for name, bases in _BASES if issubclass(kind, bases))
        name = next(found, "inert" if is_torchs else "")
        if is_torchs:  # a class of the script's may hold its objects, and must be free to die
            self[kind] = name
        return name


KINDS = _Kinds()


class LayerModes:
    """Counts a forward pass's layers by mode. `ForwardObserver` sets `event` and `running`."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self.event: Forward | None = None
        self.running: nn.Module | None = None  # the innermost module
        for name in _DROPOUT_FUNCTIONS:
            default = "alpha" not in name
            recorder.patch(nn.functional, name, functools.partial(self._dropout, default))

    def count(self, layer: Any, event: Forward) -> None:
        kind = KINDS[type(layer)]
        if kind == "norm":
            if layer.track_running_stats:
                event.norm_on += layer.training
                event.norm_off += not layer.training
        elif kind in MODAL and drops(layer):
            event.dropout_on += layer.training
            event.dropout_off += not layer.training

    def note_forced(self, event: Forward) -> None:
        """Note where dropout is active although the module that calls it is in eval mode."""
        if self.running is not None and not self.running.training and not event.forced_dropout:
            event.forced_dropout = self._recorder.stacks.current()

    @contextlib.contextmanager
    def watching_attention(self) -> Iterator[None]:
        """Watch attention's dropout during one forward pass."""
        functions = vars(nn.functional)
        name = "scaled_dot_product_attention"
        original = functions[name]

        def observe(*args: Any, **kwargs: Any) -> Any:
            self._functional(args[4] if len(args) > 4 else kwargs.get("dropout_p", 0), True)
            # torch knows this function by identity, so the original is back during the call.
            installed, functions[name] = functions[name], original
            try:
                yield None
            finally:
                functions[name] = installed

        functions[name] = self._recorder.wrap(original, observe)
        try:
            yield
        finally:
            functions[name] = original

    def _dropout(self, default: bool, /, *args: Any, **kwargs: Any) -> None:
        share = args[1] if len(args) > 1 else kwargs.get("p", 0.5)
        self._functional(share, args[2] if len(args) > 2 else kwargs.get("training", default))

    def _functional(self, share: float, training: object) -> None:
        event, module = self.event, self.running
        if event is None or module is None or KINDS[type(module)] in MODAL or not share:
            return
        event.dropout_on += bool(training)
        event.dropout_off += not training
        if training:
            self.note_forced(event)


def drops(layer: Any) -> bool:
    if KINDS[type(layer)] == "dropout":
        return bool(layer.p)
    return bool(layer.dropout) and getattr(layer, "num_layers", 2) > 1
