from trace_builder import BODY, HEAD, Loop


def optimizer_never_stepped(faulty):
    """A second optimizer may step less often than the first."""
    loop = Loop(optimized=BODY)
    second = loop.optimizer(HEAD)  # blamed
    for batch in range(4):
        loop.forward()
        loop.backward()
        loop.step()
        loop.zero_grad(BODY)
        if batch == 3 and not faulty:
            loop.step(second)
    return loop.run()


def optimizer_state_reset(faulty):
    """Each fold of a cross-validation has a new optimizer too, but starts from new weights."""
    loop = Loop(optimized=0)
    for _ in range(3):
        optimizer = loop.optimizer()  # blamed
        for batch in range(3):
            first = batch == 0
            loop.train_steps(optimizer=optimizer, fresh_state=first, rewound=first and not faulty)
    return loop.run()


def parameter_listed_twice(faulty):
    """The repeat does no harm in an optimizer of parameters that are never trained."""
    loop = Loop(optimized=0)
    repeating = loop.optimizer(HEAD, duplicates=1)  # blamed
    other = loop.optimizer(BODY)
    optimizer, layer = (repeating, HEAD) if faulty else (other, BODY)
    for _ in range(4):
        loop.forward(layer)
        loop.backward(layer)
        loop.step(optimizer)
        loop.zero_grad()
    return loop.run()
