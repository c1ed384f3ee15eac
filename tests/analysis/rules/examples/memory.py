from trace_builder import Loop

from buglab.trace.events import GraphHeld


def graph_in_evaluation(faulty):
    """One pass before training, to look at the shapes, may build a graph."""
    loop = Loop()
    loop.evaluate(graph=True)
    for _ in range(3):
        loop.train_steps(2)
        loop.evaluate(graph=faulty)  # blamed
    return loop.run()


def graph_kept(faulty):
    """A list of losses may hold graphs if it is emptied before they pile up."""
    loop = Loop()
    for step in range(8):
        loop.train_steps(kept_steps=step if faulty else step % 2)
        loop.emit(GraphHeld)  # blamed
    return loop.run()
