"""Follow each gradient from its backward pass to the optimizer step or zero_grad that ends it."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from buglab.trace.events import Backward, Clear, Clip, Event, Nudge, Params, ScalerCall, Update


@dataclass(eq=False)
class Gradient:
    """The gradient that one backward pass added, and what became of it for each parameter."""

    backward: Backward
    waiting: Params  # not yet applied by an optimizer, nor zeroed
    scaled: Params  # still multiplied by the loss scale
    used: Params = 0
    wiped_by: Clear | None = None


@dataclass
class Use:
    """One optimizer step, with the gradients that it applied."""

    update: Update
    sources: list[Gradient] = field(default_factory=list)
    scaled: Params = 0
    added_to: Params = 0  # a backward pass added to a gradient that an earlier step had applied
    added_by: Backward | None = None
    repeated: Params = 0  # an earlier step had applied this same gradient


@dataclass
class Clipping:
    clip: Clip
    scaled: bool
    is_fresh: bool  # it clipped a gradient that no optimizer had used yet
    # The optimizer step that got the clipped gradient, with no backward pass in between.
    guards: Update | None = None


class Ledger:
    """Every gradient, optimizer step and clip of a run, linked to each other."""

    def __init__(self, events: Sequence[Event]) -> None:
        self.gradients: dict[int, Gradient] = {}  # by `Backward.number`
        self.uses: list[Use] = []
        self.clippings: list[Clipping] = []
        self.updated: Params = 0
        for event in events:
            if isinstance(event, Update):
                self.updated |= event.params
        self._use_of: dict[int, Use] = {}
        self._open: list[Gradient] = []
        self._open_clips: list[Clipping] = []
        self._applied: Params = 0  # applied by an optimizer, and not zeroed since
        self._added_to: Params = 0
        self._added_by: Backward | None = None
        for event in events:
            if isinstance(event, Backward):
                self._computed(event)
            elif isinstance(event, Clear):
                self._wiped(event)
            elif isinstance(event, Update):
                self._used(event)
            elif isinstance(event, Nudge):
                self._take(event.params)
            elif isinstance(event, Clip):
                self._clipped(event)
            elif isinstance(event, ScalerCall) and event.method == "unscale" and event.enabled:
                for gradient in self._open:
                    gradient.scaled &= ~event.params

    def use_of(self, update: Update) -> Use:
        return self._use_of[id(update)]

    def uses_by_optimizer(self) -> list[list[Use]]:
        groups: dict[int | None, list[Use]] = defaultdict(list)
        for use in self.uses:
            groups[use.update.optimizer].append(use)
        return list(groups.values())

    def _computed(self, backward: Backward) -> None:
        waiting = backward.reached & self.updated
        gradient = Gradient(backward, waiting, waiting if backward.scale else 0)
        self.gradients[backward.number] = gradient
        if waiting:
            self._open.append(gradient)
        if backward.accumulates:
            if added_to := backward.held & self._applied:
                self._added_to, self._added_by = self._added_to | added_to, backward
            self._applied &= ~backward.reached
            self._open_clips = [c for c in self._open_clips if not c.clip.params & backward.reached]

    def _wiped(self, clear: Clear) -> None:
        self._applied &= ~clear.params
        self._added_to &= ~clear.params
        for gradient in self._open:
            if gradient.waiting & clear.params and gradient.backward.accumulates:
                gradient.waiting &= ~clear.params
                gradient.wiped_by = clear
        self._open = [gradient for gradient in self._open if gradient.waiting]

    def _clipped(self, clip: Clip) -> None:
        present = [gradient for gradient in self._open if gradient.waiting & clip.params]
        scaled = any(gradient.scaled & clip.params for gradient in present)
        self.clippings.append(clipping := Clipping(clip, scaled, bool(present)))
        if present or clip.params & ~self._applied:
            self._open_clips.append(clipping)

    def _used(self, update: Update) -> None:
        use = Use(update, self._take(update.params))
        for gradient in use.sources:
            use.scaled |= gradient.scaled & update.params
        use.added_to, use.added_by = self._added_to & update.params, self._added_by
        use.repeated = self._applied & update.with_gradient & ~update.edited
        self._added_to &= ~update.params
        self._applied |= update.with_gradient
        for clipping in self._open_clips:
            if clipping.clip.params & update.params:
                clipping.guards = update
        self._open_clips = [c for c in self._open_clips if c.guards is None and c.clip.params]
        self.uses.append(use)
        self._use_of[id(update)] = use

    def _take(self, params: Params) -> list[Gradient]:
        taken = [gradient for gradient in self._open if gradient.waiting & params]
        for gradient in taken:
            gradient.used |= gradient.waiting & params
            gradient.waiting &= ~params
        self._open = [gradient for gradient in self._open if gradient.waiting]
        return taken
