from trace_builder import Loop


def _epoch(loop, *, update):
    for _ in range(2):
        loop.forward(graph=update)
        loop.loss()
        if update:
            loop.backward()
            loop.step()  # blamed
            loop.zero_grad()


def evaluation_updates_weights(faulty):
    """One function may serve both phases, if it updates in only one."""
    loop = Loop(dropout=True)
    for _ in range(3):
        loop.train()
        _epoch(loop, update=True)
        loop.eval()
        _epoch(loop, update=faulty)
    return loop.run()


def training_in_eval_mode(faulty):
    """The mode makes no difference to a model without dropout or BatchNorm."""
    loop = Loop(dropout=faulty)
    for _ in range(3):
        loop.train_steps(2)
        loop.eval()  # blamed
        loop.evaluate()
    return loop.run()


def dropout_ignores_mode(faulty):
    """Monte Carlo dropout is on in eval mode by intent, and repeats each input."""
    loop = Loop()
    functional_dropout = loop.here()  # blamed
    loop.train_steps(4)
    loop.eval()
    for _ in range(1 if faulty else 5):
        loop.evaluate(dropout_on=1, forced_dropout=functional_dropout)
    return loop.run()


def evaluation_in_train_mode(faulty):
    loop = Loop(dropout=True)
    for _ in range(3):
        loop.train()
        loop.train_steps(2)
        if not faulty:
            loop.eval()
        loop.evaluate()  # blamed
    return loop.run()


def evaluation_in_train_mode__with_batch_norm(faulty):
    """Passes whose results nobody reads refresh the running statistics, as after averaging."""
    loop = Loop()
    loop.train_steps(4)
    for _ in range(3):
        loop.forward(graph=False, norm_on=1)  # blamed
        if faulty:
            loop.loss()
    loop.eval()
    return loop.run()
