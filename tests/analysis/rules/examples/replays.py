"""The experiments behind this family's rules run on real models in tests/probe/test_replays.py."""

from trace_builder import Loop

from buglab.trace.experiments import Dependence, Experiment, Mixing


def rows_mixed(faulty):
    """A critic may mix its rows on purpose, but it is never scored in eval mode."""
    loop = Loop()
    loop.train_steps(4)
    if faulty:
        loop.eval()
        loop.forward(graph=False)
    stack = loop.here()  # blamed
    loop.trace.dependences.append(
        Dependence(Experiment.OTHER_ROWS, stack, (), 0, 0.5, Mixing.STATISTIC, "mean", "Net", 2, 8)
    )
    return loop.run()
