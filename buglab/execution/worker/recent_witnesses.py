"""The order in which witnessed statements last ran, up to some event of the run."""

from collections.abc import Iterator, Sequence

from buglab.trace.events import Event


class RecentWitnesses:
    """Yields the statement that ran last first. `until` is as `Job.witness_until`."""

    def __init__(self, events: Sequence[Event], until: tuple[str, int]) -> None:
        self._events, self._counted = events, 0
        self._kind, self._left = until
        self._labels: dict[str, None] = {}

    def add(self, label: str) -> None:
        if self._left > 0:
            fresh, self._counted = self._events[self._counted :], len(self._events)
            self._left -= sum(type(event).__name__ == self._kind for event in fresh)
        if self._left > 0:
            self._labels.pop(label, None)
            self._labels[label] = None

    def __iter__(self) -> Iterator[str]:
        return reversed(self._labels)
