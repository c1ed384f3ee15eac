"""The backward pass, update and loops (micro-batch, batch, epoch) that an event belongs to."""

from collections import Counter

from buglab.source.edits import NotApplicable
from buglab.source.place import Place, Span
from buglab.source.script import Script
from buglab.trace.events import Backward, Event, Params, Update


def next_update(script: Script, event: Event, params: Params) -> Update | None:
    return next((each for each in script.after(event, Update) if each.params & params), None)


def last_backward(script: Script, event: Event | None, params: Params) -> Backward | None:
    passes = script.before(event, Backward) if event else ()
    return next((each for each in passes if each.accumulates and each.reached & params), None)


def next_backward(script: Script, event: Event, params: Params) -> Backward | None:
    passes = script.after(event, Backward)
    return next((each for each in passes if each.accumulates and each.reached & params), None)


def in_loop_with(span: Span, anchor: Place | None, what: str) -> Place:
    if anchor is None:
        raise NotApplicable(f"no {what} was seen that it belongs to")
    if anchor.loops and not span.place.shared_loops(anchor):
        raise NotApplicable(f"it is outside the loop that holds the {what}")
    return anchor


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
