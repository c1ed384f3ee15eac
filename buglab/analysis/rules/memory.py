"""Graphs are not built in evaluation, or kept across steps, without need."""

from collections.abc import Iterator

from buglab.analysis.findings import Severity
from buglab.analysis.leaks import (
    first_leaking_update,
    likely_holder,
    most_kept_steps,
    needless_graphs,
)
from buglab.analysis.rules.rule import Sighting, rule
from buglab.analysis.run import Run, by_place
from buglab.analysis.wording import count


@rule(
    "graph-in-evaluation",
    severity=Severity.WARNING,
    what="evaluation builds autograd graphs that nothing uses",
    why="`eval()` does not turn gradients off. Each pass keeps its activations for a backward "
    "pass that never comes, for as long as anything holds its output.",
    fix="evaluate under torch.no_grad() or torch.inference_mode()",
)
def graph_in_evaluation(run: Run) -> Iterator[Sighting]:
    for forwards in by_place(needless_graphs(run)):
        if len(forwards) == 1 and not forwards[0].step:
            continue  # a look at the shapes before training
        alive = max(forward.live_graphs for forward in forwards) + 1
        passes = count(len(forwards), "evaluation pass", "evaluation passes")
        seen = f"{passes} built a graph that no backward pass used, with up to "
        seen += f"{count(alive, 'graph')} alive at once"
        yield Sighting(forwards[0].stack, seen)


@rule(
    "graph-kept",
    severity=Severity.WARNING,
    what="the graphs of finished steps are kept alive",
    why="A tensor with a graph holds the whole graph. Added to a running total or a list, the "
    "loss of every step stays in memory with it.",
    fix="keep loss.item() or loss.detach(), and not the tensor itself",
)
def graph_kept(run: Run) -> Iterator[Sighting]:
    update = first_leaking_update(run)
    if update is None:
        return
    seen = f"the graphs of up to {most_kept_steps(run):,} earlier steps were alive at once, "
    seen += f"{update.kept_steps} of them by update {update.step:,}"
    yield Sighting(likely_holder(run, update).stack, seen)
