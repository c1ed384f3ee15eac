from trace_builder import Loop

from buglab.trace.model import Edit, ModelCopy, Moment, StateEdit, Weights

COPY = 0b100


def _evaluate(loop, params=0b11, **fields):
    look = Weights(Moment.CALLED, loop.trace.steps, loop.here(), len(loop.trace.events), **fields)
    loop.trace.weights.append(look)
    loop.evaluate(params=params, training=False)
    return look


def copy_buffers_stale(faulty):
    """An untrained baseline keeps its first buffers, and its first weights too."""
    loop = Loop()
    twin = ModelCopy(faulty, ("norm.running_mean",), loop.here())  # blamed
    loop.train_steps(4)
    _evaluate(loop, COPY, twin=twin)
    return loop.run()


def copy_never_updated(faulty):
    """A baseline is evaluated beside the model."""
    loop = Loop()
    twin = ModelCopy(made_at=loop.here())  # blamed
    for _ in range(3):
        loop.train_steps(4)
        _evaluate(loop, COPY, twin=twin)
        if not faulty:
            _evaluate(loop)
    return loop.run()


def copy_is_the_model(faulty):
    loop = Loop()
    loop.train_steps(4)
    edit = StateEdit(Edit.FROM_ITSELF, 1, loop.here(), "body.weight")  # blamed
    loop.trace.state_edits = [edit] if faulty else []
    return loop.run()
