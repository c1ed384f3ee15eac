from trace_builder import BODY, HEAD, MODEL, Loop

from buglab.trace.events import Conversion, Read


def parameter_not_optimized(faulty):
    """A layer may be left out of the optimizer if it is frozen."""
    loop = Loop(optimized=0)
    loop.optimizer(HEAD)  # blamed
    for _ in range(4):
        loop.forward()
        loop.backward(MODEL if faulty else HEAD)
        loop.step()
        loop.zero_grad(HEAD)
    return loop.run()


def parameter_not_optimized__replaced_by_a_conversion(faulty):
    loop = Loop(optimized=BODY if faulty else 0)
    loop.emit(Conversion, params=HEAD, replaced=BODY, changed=True)  # blamed
    if not faulty:
        loop.optimizer(HEAD)
    for _ in range(4):
        loop.forward(HEAD)
        loop.backward(HEAD)
        loop.step()
        loop.zero_grad(HEAD)
    return loop.run()


def parameter_without_gradient(faulty):
    """The body's output may be detached if the body is not meant to learn."""
    loop = Loop(optimized=MODEL if faulty else HEAD)
    for _ in range(4):
        loop.forward()
        loop.emit(Read, method="detach", graph=True)  # blamed
        loop.backward(HEAD)
        loop.step()
        loop.zero_grad()
    return loop.run()


def parameter_never_moves(faulty):
    """A warm-up may start from a learning rate of zero."""
    loop = Loop(lr=0.0)
    for _ in range(6):
        loop.train_steps()  # blamed
        loop.lrs[0] += 0.0 if faulty else 0.01
    return loop.run()
