"""Decision boundaries, for models that classify points in a plane."""

from typing import Any

import torch
from torch import Tensor, nn

from buglab.probe.context import Arguments, Context
from buglab.trace.events import Forward, Loss, Picture

_SIDE = 40
_MOST_PICTURES = 100
_MOST_POINTS = 300


class DecisionBoundaries:
    def __init__(self, context: Context) -> None:
        self._recorder = context.recorder
        self._taken: list[Picture] = []
        self._unlabelled: list[list[float]] = []
        context.after_call.append(self._called)
        context.on_targets.append(self._label_points)

    def _called(self, module: nn.Module, event: Forward, given: Arguments, result: object) -> None:
        if event.outputs is None or not event.step:  # outputs are summarised only in evaluation
            return
        args, kwargs = given
        if kwargs or len(args) != 1 or not (_is_table(args[0]) and _is_table(result)):
            return
        assert isinstance(result, Tensor)
        points = args[0].detach()
        if points.shape[1] != 2 or not 2 <= result.shape[1] <= 10 or len(points) < 2:
            return
        if len(self._taken) >= _MOST_PICTURES or (
            self._taken and self._taken[-1].step == event.step
        ):
            return
        if event.dropout_on or event.norm_on or not _runs_without_effect(module):
            return
        if self._taken:
            extent = self._taken[0].extent
        else:
            low, high = points.min(dim=0).values.tolist(), points.max(dim=0).values.tolist()
            margin = 0.1 * max(high[0] - low[0], high[1] - low[1])
            extent = (low[0] - margin, high[0] + margin, low[1] - margin, high[1] + margin)
            self._unlabelled = points.tolist()
        left, right, bottom, top = extent
        across, up = torch.linspace(left, right, _SIDE), torch.linspace(bottom, top, _SIDE)
        with torch.no_grad():
            # In batches no larger than the script's, so that no library takes more memory.
            cells = torch.cartesian_prod(up, across).flip(1).to(points)
            scores = torch.cat([module(batch) for batch in cells.split(max(len(points), 64))])
        classes = torch.where(scores.isnan().any(dim=1), 10, scores.argmax(dim=1)).tolist()
        grid = "".join("0123456789."[found] for found in classes)
        self._taken.append(self._recorder.emit(Picture, extent=extent, grid=grid))

    def _label_points(self, loss: Loss, given: Tensor, targets: Tensor, options: Any) -> None:
        if targets.is_floating_point():
            return
        points, self._unlabelled = self._unlabelled, []
        if points and targets.shape == (len(points),):
            labelled = [
                (x, y, label) for (x, y), label in zip(points, targets.tolist(), strict=True)
            ]
            self._taken[0].points = tuple(labelled[:: -(-len(points) // _MOST_POINTS)])


def _is_table(value: object) -> bool:
    return type(value) is Tensor and value.ndim == 2 and value.is_floating_point()


def _runs_without_effect(module: nn.Module) -> bool:
    """Whether an extra forward pass is harmless: only torch's own code runs, with no state."""
    hooks = nn.modules.module
    if hooks._global_forward_hooks or hooks._global_forward_pre_hooks:
        return False
    return all(
        type(part).__module__.startswith("torch.nn.modules.")
        and not (part._forward_hooks or part._forward_pre_hooks or isinstance(part, nn.RReLU))
        and not (part.training and getattr(part, "track_running_stats", False))
        for part in module.modules()
    )
