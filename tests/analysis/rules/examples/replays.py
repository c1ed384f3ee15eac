"""Correct models that look like these mistakes are in tests/probe/test_replays.py."""

from trace_builder import Loop

from buglab.trace.experiments import Dependence, Experiment, Mixing


def _run(loop, stack, experiment, mixing, shown):
    if shown:
        found = Dependence(experiment, stack, (), 0, 0.5, mixing, "mean", "Net", 2, 8)
        loop.trace.dependences.append(found)
    return loop.run()


def _trained():
    loop = Loop()
    loop.train_steps(4)
    return loop


def rows_mixed(faulty):
    """A critic that takes a statistic of its batch is never scored in eval mode."""
    loop = _trained()
    if faulty:
        loop.eval()
        loop.forward(graph=False)
    return _run(loop, loop.here(), Experiment.OTHER_ROWS, Mixing.STATISTIC, True)  # blamed


def future_tokens_seen(faulty):
    loop = _trained()
    return _run(loop, loop.here(), Experiment.LATER_TOKENS, Mixing.ATTENTION, faulty)  # blamed


def padding_has_effect(faulty):
    loop = _trained()
    return _run(loop, loop.here(), Experiment.PADDING, Mixing.STATISTIC, faulty)  # blamed


def stale_weights(faulty):
    loop = _trained()
    return _run(loop, loop.here(), Experiment.CURRENT_WEIGHTS, Mixing.CAST, faulty)  # blamed
