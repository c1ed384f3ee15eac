import random
from array import array

from trace_builder import Loop

from buglab.trace.events import InputRows, TargetRows, TokenTargets


def _language_model(loop, gradient=1.0, **fields):
    for _ in range(4):
        loop.forward()
        here = loop.loss().stack  # blamed
        loop.emit(TokenTargets, **{"targets": 64, "counted": 40, "offset": 1} | fields).stack = here
        loop.backward(gradient=gradient)
        loop.step()
        loop.zero_grad()
    return loop.run()


def no_targets(faulty):
    """A long prompt leaves few targets, and that is enough."""
    return _language_model(Loop(), gradient=float(not faulty), counted=int(not faulty), offset=None)


def targets_shifted_twice(faulty):
    """A script that skips its first prediction has targets that only seem a place too far."""
    return _language_model(Loop(), offset=2, length_gap=1, sees_ahead=0 if faulty else 1)


def targets_in_inputs(faulty):
    """A model that shifts its embeddings is given its targets, and cannot see them."""
    return _language_model(Loop(), offset=0, sees_ahead=0 if faulty else -1)


def padding_in_loss(faulty):
    return _language_model(Loop(), pad=0, padded=20, padded_counted=20 if faulty else 0)


def real_tokens_ignored(faulty):
    return _language_model(Loop(), pad=0, padded=20, real_ignored=8 if faulty else 0)


def targets_shuffled_apart(faulty):
    """Labels that were drawn at random once cannot be learned either, but stay with their rows."""
    loop, draw = Loop(), random.Random(0)
    labels = [draw.randrange(4) for _ in range(64)]
    for _ in range(4):
        order = draw.sample(range(64), 64)
        other = draw.sample(order, 64) if faulty else order
        for start in range(0, 64, 8):
            loop.forward()
            loop.emit(InputRows, rows=8, digests=array("q", order[start : start + 8]).tobytes())
            digests = array("q", [labels[row] for row in other[start : start + 8]]).tobytes()
            loop.emit(TargetRows, digests=digests, fit=draw.gauss(0, 1))  # blamed
            loop.backward()
            loop.step()
            loop.zero_grad()
    return loop.run()
