import math

from trace_builder import HEAD, MODEL, Loop


def clip_before_backward(faulty):
    """A clip after each micro-batch precedes a backward pass too, except for the last."""
    loop = Loop()
    for _ in range(4):
        for _micro_batch in range(2):
            loop.forward()
            if faulty:
                loop.clip()  # blamed
            loop.backward()
            if not faulty:
                loop.clip()
        loop.step()
        loop.zero_grad()
    return loop.run()


def clip_after_step(faulty):
    """With an infinite limit the call only measures the norm, which it may do at any time."""
    loop = Loop()
    for _ in range(4):
        loop.forward()
        loop.backward()
        loop.step()
        loop.clip(1.0 if faulty else math.inf)  # blamed
        loop.zero_grad()
    return loop.run()


def clip_without_parameters(faulty):
    """A generator of parameters is empty after its first use. Clipping one layer alone is fine."""
    loop = Loop()
    for params in [MODEL, 0, 0, 0] if faulty else [HEAD] * 4:
        loop.forward()
        loop.backward()
        loop.clip(1.0, params)  # blamed
        loop.step()
        loop.zero_grad()
    return loop.run()
