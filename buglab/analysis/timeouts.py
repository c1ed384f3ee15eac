"""What the rules may see of a run that was stopped wherever it happened to be."""

from dataclasses import replace

from buglab.analysis.run import Run
from buglab.trace.events import Backward, Event, Forward, Update


def without_unfinished_step(run: Run) -> Run:
    """End the run as the step limit would have: between two steps, with no event half recorded.

    A step is known to be whole only once a later pass has begun, since a second optimizer might
    have been about to share it. The last forward pass may not have returned.
    """
    events = run.trace.events
    passes = [event for event in events if isinstance(event, Forward | Backward)]
    whole = passes[-1].step if passes else 0

    def is_unfinished(event: Event) -> bool:
        if isinstance(event, Update):
            return event.step > whole
        is_training = isinstance(event, Backward) or id(event) in run.training_ids
        return event.step == whole and (is_training or event is passes[-1])

    kept = events[: next(at for at, e in enumerate(events) if is_unfinished(e))] if passes else []
    last_pass = max((event.number for event in kept if isinstance(event, Backward)), default=0)
    kept = [
        replace(e, backward=None) if isinstance(e, Forward) and (e.backward or 0) > last_pass else e
        for e in kept
    ]
    peers = [without_unfinished_step(peer).trace for peer in run.ranks[1:]]
    return Run(replace(run.trace, events=kept, peers=peers))
