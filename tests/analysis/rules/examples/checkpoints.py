from trace_builder import MODEL, Loop, summary

from buglab.trace.events import Checkpoint
from buglab.trace.model import Edit, Moment, StateEdit, Weights


def checkpoint_aliased(faulty):
    """A `state_dict()` that is taken once before training is meant to follow the weights."""
    loop = Loop()
    loop.train_steps(2 if faulty else 0)
    views, taken_after = loop.here(), loop.trace.steps  # blamed
    loop.train_steps(4)
    loop.emit(Checkpoint, action="save", aliased_at=views, aliased_step=taken_after)
    return loop.run()


def checkpoint_not_loaded(faulty):
    """A script may try one spelling of the keys, and then another that matches."""
    loop = Loop()
    load = {"action": "load", "params": MODEL, "contents": summary(1), "entries": 2}
    loop.emit(Checkpoint, missing=2, **load)  # blamed
    if not faulty:
        loop.emit(Checkpoint, missing=0, **load)
    loop.train_steps(4)
    return loop.run()


def checkpoint_overwritten(faulty):
    loop = Loop()
    edit = StateEdit(Edit.LOAD_OVERWRITTEN, 0, loop.here())  # blamed
    loop.trace.state_edits = [edit] if faulty else []
    loop.train_steps(4)
    return loop.run()


def checkpoint_empty(faulty):
    """A script may save its losses with torch.save, and keep its weights in memory."""
    loop = Loop()
    loop.train_steps(4)
    loop.trace.weights = [Weights(Moment.COPIED, 4, loop.here(), 0, is_empty=faulty)]
    loop.emit(Checkpoint, action="save", contents=(0, 0, 0.0, 0.0))  # blamed
    return loop.run()
