"""Perturbing the weights or the learning rate, to see what depends on them.

A nudge measures what rounding can do to a script. It is taken back at the next update, so only its
effect on the gradient stays, as with another way of rounding. Scrambling the weights
shows which of a script's outputs are results.
"""

from torch import Tensor, nn
from torch.optim import optimizer as optimizers

from buglab.probe import fingerprints
from buglab.probe.context import Context
from buglab.probe.parameters import ParameterSet, TrackedParameter
from buglab.probe.readings import Number
from buglab.probe.updates import UpdateListener
from buglab.trace.events import Update

_PERIOD = 4099  # a prime, so that the signs line up with no tensor's rows


class Nudger(UpdateListener):
    def __init__(self, context: Context, share: float, first_step: int) -> None:
        self._context, self._share, self._first_step = context, share, first_step
        self._nudged: dict[TrackedParameter, int] = {}  # with the step that chose the signs
        self._undo_first_patch = context.recorder.patch(nn.Module, "__call__", self._called)

    def _called(self, module: nn.Module, /, *args: object, **kwargs: object) -> None:
        """Nudge the initial weights too, so that the first step shows its rounding."""
        if not (self._first_step or self._context.recorder.step or self._context.in_backward):
            trainable: list[Tensor] = [p for p in module.parameters() if p.requires_grad]
            members = self._context.parameters.group(trainable).members
            fresh = ParameterSet(
                [t for t in members if t not in self._nudged and t.follow() is not None]
            )
            self._context.updates.prepare(fresh.mask)  # lockstep knows them by their true values
            self._nudge(fresh)

    def gradient_ready(self, step: int, group: ParameterSet, scale: Number, ahead: bool) -> None:
        if ahead:
            self._take_back(group)
            self._context.updates.sampler.resample(
                ParameterSet([t for t in group.members if t.sample])
            )

    def weights_updated(self, event: Update, trained: ParameterSet) -> None:
        self._take_back(trained)

    def update_recorded(self, event: Update, trained: ParameterSet) -> None:
        self._undo_first_patch()
        if event.step >= self._first_step:
            self._nudge(trained)

    def _nudge(self, group: ParameterSet) -> None:
        for tracked in group.members:
            if (alias := tracked.follow()) is not None:
                step = self._nudged[tracked] = self._context.recorder.step
                alias.data.mul_(self._factors(alias, step))
        self._context.updates.sampler.resample(group)  # so that the nudge is no update

    def _take_back(self, group: ParameterSet) -> None:
        for tracked in group.members:
            step = self._nudged.pop(tracked, None)
            if step is not None and (alias := tracked.follow()) is not None:
                alias.data.div_(self._factors(alias, step))

    def _factors(self, weights: Tensor, step: int) -> Tensor:
        return 1 + self._share * _signs_like(weights, step)


class Scrambler(Nudger):
    """Flips half of the weights' signs, at the start and after each update, for good."""

    def __init__(self, context: Context) -> None:
        super().__init__(context, 0.0, 0)

    def _take_back(self, group: ParameterSet) -> None:
        pass

    def _factors(self, weights: Tensor, step: int) -> Tensor:
        return _signs_like(weights, step)


def multiply_rates(factor: float) -> None:
    """Make each step at a multiple of the script's rate. Its schedules see the rate unchanged."""

    def multiply(optimizer: optimizers.Optimizer, by: float) -> None:
        for group in optimizer.param_groups:
            if group.get("lr") is not None:
                group["lr"] = group["lr"] * by

    optimizers.register_optimizer_step_pre_hook(lambda each, *_: multiply(each, factor))
    optimizers.register_optimizer_step_post_hook(lambda each, *_: multiply(each, 1 / factor))


def _signs_like(weights: Tensor, step: int) -> Tensor:
    period, size = fingerprints.signs(_PERIOD, step, weights.device), weights.numel()
    return period.repeat(size // _PERIOD + 1)[:size].view(weights.shape)
