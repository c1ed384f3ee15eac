from trace_builder import Loop

SCALE = 65536.0


def step_bypasses_scaler(faulty):
    """Unscaling by hand is fine, as long as the scaler makes the step."""
    loop = Loop()
    for _ in range(4):
        loop.forward()
        loop.backward(scale=SCALE)
        loop.unscale(SCALE)
        loop.step(scale=None if faulty else SCALE)  # blamed
        loop.zero_grad()
    return loop.run()


def loss_not_scaled(faulty):
    """Of two losses, the second must be scaled as well."""
    loop = Loop()
    for _ in range(4):
        loop.forward()
        loop.backward(scale=SCALE)
        loop.forward()
        loop.backward(scale=None if faulty else SCALE)  # blamed
        loop.unscale(SCALE)
        loop.step(scale=SCALE)
        loop.zero_grad()
    return loop.run()


def clip_on_scaled_gradients(faulty):
    """Scaled gradients may be clipped to a limit that is scaled too."""
    loop = Loop()
    for _ in range(4):
        loop.forward()
        loop.backward(scale=SCALE)
        loop.clip(1.0 if faulty else SCALE)  # blamed
        loop.unscale(SCALE)
        loop.step(scale=SCALE)
        loop.zero_grad()
    return loop.run()
