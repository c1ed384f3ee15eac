"""The loops around an update: over micro-batches, over batches and over epochs."""

from collections import Counter

from buglab.mutation.change import NotApplicable
from buglab.source.place import Place
from buglab.source.roles import last_backward
from buglab.source.script import Script
from buglab.trace.events import Backward, Params, Update


def updates_of(script: Script, params: Params) -> tuple[Place, list[Update]] | None:
    """The place that updates these parameters most often."""
    places = script.places(each for each in script.run.of(Update) if each.params & params)
    return max(places.items(), key=lambda item: len(item[1]), default=None)


def accumulating_pass(script: Script, updates: list[Update]) -> Place | None:
    """The backward pass that a loop runs several times for one of these updates."""

    def repeated(update: Update) -> Backward | None:
        sources = (each.backward for each in script.run.ledger.use_of(update).sources)
        passes = [each for each in sources if each.accumulates and not each.in_closure]
        counts = Counter(id(each.stack) for each in passes)
        return next((each for each in passes if counts[id(each.stack)] > 1), None)

    place = script.usual(updates, repeated)
    return place if place and place.loops else None


def batch_loops(script: Script, place: Place, updates: list[Update]) -> list[int]:
    """The levels of the loops that hold both the update and its backward pass, outermost first."""
    backward = script.usual(updates, lambda update: last_backward(script, update, update.params))
    return place.shared_loops(backward or place)


def epoch_loop(script: Script, place: Place, updates: list[Update]) -> int:
    outer = batch_loops(script, place, updates)[:-1]
    if not outer:
        raise NotApplicable("no loop over epochs holds the batch loop")
    if not hasattr(place.levels[outer[-1]].statement, "body"):
        raise NotApplicable("the loop over epochs is a comprehension, which can hold no statement")
    return outer[-1]
