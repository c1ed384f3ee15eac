from trace_builder import BODY, HEAD, MODEL, Loop


def step_before_backward(faulty):
    """One empty step before the loop is a known way to silence a scheduler's warning."""
    loop = Loop()
    if not faulty:
        loop.step()
    for _ in range(4):
        loop.forward()
        if faulty:
            loop.step()  # blamed
        loop.zero_grad()
        loop.backward()
        if not faulty:
            loop.step()
    return loop.run()


def gradient_wiped(faulty):
    """`zero_grad` may come after the forward pass, as long as it precedes the backward pass."""
    loop = Loop()
    for _ in range(4):
        loop.forward()
        if not faulty:
            loop.zero_grad()
        loop.backward()
        if faulty:
            loop.zero_grad()  # blamed
        loop.step()
    return loop.run()


def gradient_wiped__in_accumulation(faulty):
    loop = Loop()
    for _ in range(4):
        for micro_batch in range(3):
            if faulty or micro_batch == 0:
                loop.zero_grad()  # blamed
            loop.forward()
            loop.backward()
        loop.step()
    return loop.run()


def gradient_reused(faulty):
    """Accumulation adds to a gradient too, but to one that no update has used."""
    loop = Loop()
    for batch in range(8):
        loop.forward()
        loop.backward()  # blamed
        if faulty or batch % 2:
            loop.step()
        if batch % 2:
            loop.zero_grad()
    return loop.run()


def gradient_reused__by_a_second_step(faulty):
    loop = Loop()
    for _ in range(4):
        loop.train_steps()
        loop.forward()
        loop.backward()
        loop.step()
        if not faulty:
            loop.zero_grad()
            loop.forward()
            loop.backward()
        loop.step()  # blamed
        loop.zero_grad()
    return loop.run()


def closure_keeps_gradient(faulty):
    """A closure may accumulate micro-batches, which all see the same weights."""
    loop = Loop()
    for _ in range(4):
        loop.zero_grad()
        for call in range(3):
            loop.forward()
            loop.backward(in_closure=True, after_move=faulty and call > 0)  # blamed
        loop.step()
    return loop.run()


def gradient_leak(faulty):
    """A generator's loss runs through the discriminator, whose gradient must then be cleared."""
    loop = Loop(optimized=0)
    generator, discriminator = loop.optimizer(BODY), loop.optimizer(HEAD)
    for _ in range(4):
        if not faulty:
            loop.zero_grad(HEAD)
        loop.forward(HEAD)
        loop.backward(HEAD)
        loop.step(discriminator)
        loop.zero_grad()
        loop.forward(MODEL)
        loop.backward(MODEL)  # blamed
        loop.step(generator)
    return loop.run()


def update_without_gradient(faulty):
    """An optimizer that uses no gradient, such as an evolution strategy, moves the weights."""
    loop = Loop()
    for _ in range(4):
        loop.forward(graph=False)
        loop.step()  # blamed
    loop.trace.moved = 0 if faulty else MODEL
    return loop.run()


def updates_stop(faulty):
    """The last accumulation window may be left incomplete."""
    loop = Loop()
    for batch in range(1, 24):
        loop.forward()
        loop.backward()
        if batch % 4 == 0 and (batch <= 8 or not faulty):
            loop.step()  # blamed
            loop.zero_grad()
    return loop.run()
