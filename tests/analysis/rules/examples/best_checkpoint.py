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
    """A fixed threshold that every epoch meets keeps the last weights too."""
    loop = Loop()
    for loss in (0.5, 0.3, 0.4):
        loop.train_steps(4)
        loop.evaluate(loss)
        sketch = str(loss).encode()
        look = _look(loop, Moment.COPIED, sketch)
        look.stack = loop.here()  # blamed
        look.deciding, look.bar_is_open = (loss, float("inf") if faulty else 0.6), faulty
    _look(loop, Moment.LOADED, sketch)
    return loop.run()
