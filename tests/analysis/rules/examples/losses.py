import math

from trace_builder import Loop

from buglab.trace.events import Broadcast, Read, Sum


def _update(loop):
    loop.backward()
    loop.step()
    loop.zero_grad()


def wrong_loss_input(faulty):
    """Logits may look like probabilities once, by chance."""
    loop = Loop()
    softmax = loop.here()  # blamed
    for step in range(4):
        loop.forward()
        kind = "probabilities" if faulty or step == 0 else ""
        loop.loss(inspected=True, input_kind=kind, input_made_at=softmax)
        _update(loop)
    return loop.run()


def loss_broadcast(faulty):
    """A square of pairwise differences is fine where nothing is trained on it."""
    loop = Loop()
    for _ in range(4):
        loop.forward()
        loop.emit(Broadcast, shapes="(8, 1) and (8,)", consumed=faulty)  # blamed
        _update(loop)
    return loop.run()


def loss_term_detached(faulty):
    """A term of the data may be added just after the script has read its loss."""
    loop = Loop()
    for read, other in [(0.5, 0.2), (0.4, 0.3), (0.6, 0.1), (0.3, 0.4)]:
        loop.forward()
        loop.emit(Read, method="item", graph=True, value=read)  # blamed
        loop.emit(Sum, constant=read / 10 if faulty else other, in_loss=True, consumed=True)
        _update(loop)
    return loop.run()


def loss_not_finite(faulty):
    """A loss that overflows for a while and recovers, as under a GradScaler, does no harm."""
    loop = Loop()
    for loss in [1.0, 0.9, math.inf, math.nan, math.nan if faulty else 0.8]:
        loop.train_steps(loss=loss)  # blamed
    return loop.run()


def loss_not_finite__in_the_last_update(faulty):
    """A GradScaler skips the update that would have spoiled the weights."""
    loop = Loop()
    loop.train_steps(4)
    loop.forward()
    loop.backward(loss=math.nan, gradient=math.nan)  # blamed
    loop.step(skipped=not faulty)
    return loop.run()


def wrong_loss_input__late(faulty):
    """One late batch of logits may look like probabilities too."""
    loop = Loop()
    for step in range(6):
        loop.forward()
        kind = "probabilities" if step >= (3 if faulty else 5) else ""
        loop.loss(inspected=True, input_kind=kind)  # blamed
        _update(loop)
    return loop.run()


def loss_term_detached__weight_penalty(faulty):
    """A ramped term moves as steadily as a weight penalty, and not with nudged weights."""
    loop = Loop()
    for term in [0.5, 0.4, 0.3, 0.2]:
        loop.forward()
        loop.emit(Sum, constant=term, in_loss=True, of_weights=faulty)  # blamed
        _update(loop)
    return loop.run()


def loss_broadcast__in_validation_too(faulty):
    loop = Loop()
    unfit = {"input_kind": "broadcast" if faulty else "", "shapes": "(8, 1) and (8,)"}
    for _ in range(4):
        loop.forward()
        loop.loss(function="mse_loss", **unfit)  # blamed
        _update(loop)
    loop.eval()
    loop.forward(graph=False)
    loop.loss(function="mse_loss", **unfit)
    return loop.run()
