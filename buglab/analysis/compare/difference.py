"""What a comparison finds."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from buglab.trace.events import Event
from buglab.trace.sites import Site, innermost

# Within a step, each of these can bring about the ones after it.
CAUSES = (
    *("initial weights", "batch", "RNG", "mode", "forward", "gradient", "LR", "update"),
    *("evaluation", "checkpoint", "printed metric", "memory", "finding"),
)


@dataclass(frozen=True)
class Difference:
    step: int  # the update that differs, or the last one before what differs
    cause: str
    detail: str  # the quantity that `old` and `new` are values of
    old: str
    new: str
    old_site: Site | None = None
    new_site: Site | None = None

    @property
    def order(self) -> tuple[int, int]:
        # A graph that nothing uses is often the next step's, which has lost its backward pass.
        return self.step + (self.cause == "memory"), CAUSES.index(self.cause)


@dataclass
class Comparison:
    differences: list[Difference] = field(default_factory=list)  # the first of each kind, in order
    rounding_from: int | None = None
    uncompared: list[str] = field(default_factory=list)
    steps: int = 0
    evaluations: int = 0
    weights_identical: bool = True

    @property
    def same(self) -> bool:
        return not self.differences

    @property
    def first(self) -> Difference | None:
        return self.differences[0] if self.differences else None

    @property
    def only_printed(self) -> bool:
        return {difference.cause for difference in self.differences} == {"printed metric"}


def between(
    step: int, cause: str, detail: str, values: Iterable[str], sites: Iterable[Site | None]
) -> Difference:
    """From the old and the new value, and the old and the new site."""
    (old, new), (old_site, new_site) = values, sites
    return Difference(step, cause, detail, old, new, old_site, new_site)


def site_of(*events: Event | None) -> Site | None:
    """Of the first that is there."""
    return next((innermost(event.stack) for event in events if event is not None), None)
