from trace_builder import Loop

from buglab.trace.events import Read
from buglab.trace.model import Moment, Weights


def _look(loop, moment, sketch):
    look = Weights(moment, loop.trace.steps, loop.here(), len(loop.trace.events), sketch)
    loop.trace.weights.append(look)
    return look


def best_checkpoint_is_worst(faulty):
    """An accuracy that peaks in the first epoch rightly keeps it, while the loss still falls."""
    loop = Loop()
    for epoch, accuracy in enumerate((0.5, 0.7, 0.9) if faulty else (0.9, 0.8, 0.9)):
        loop.train_steps(4)
        loop.evaluate(1 / (epoch + 1))
        loop.emit(Read, method="item")
        loop.print(f"loss {1 / (epoch + 1):.3f} accuracy {accuracy}")
        if not epoch:
            _look(loop, Moment.COPIED, b"first").stack = loop.here()  # blamed
    _look(loop, Moment.LOADED, b"first")
    return loop.run()


def best_score_never_updated(faulty):
    """A run may copy its initial weights as a fallback, if a better score then replaces them."""
    loop, kept = Loop(), b"initial"
    _look(loop, Moment.COPIED, kept)
    for loss in (0.5, 0.4, 0.3):
        loop.train_steps(4)
        loop.evaluate(loss)
        if not faulty:
            _look(loop, Moment.COPIED, kept := str(loss).encode())
    _look(loop, Moment.LOADED, kept).stack = loop.here()  # blamed
    _look(loop, Moment.CALLED, kept)
    return loop.run()
