"""Graphs are not built in evaluation, or kept across steps, without need."""

from collections.abc import Iterator

from buglab.analysis.leaks import evaluation_graphs, first_leaking_update, most_kept_steps
from buglab.analysis.rules.not_reached import is_cut_short
from buglab.analysis.rules.rule import Sighting, rule
from buglab.analysis.run import Run, by_place
from buglab.analysis.wording import count
from buglab.trace.events import Backward, Forward, GraphHeld, Sum


def needless_graphs(run: Run) -> list[Forward]:
    return [forward for forward in evaluation_graphs(run) if not is_cut_short(run, forward)]


@rule(
    "graph-in-evaluation",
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
    what="the graphs of finished steps are kept alive",
    why="A tensor with a graph holds the whole graph. Added to a running total or a list, the "
    "loss of every step stays in memory with it.",
    fix="keep loss.item() or loss.detach(), and not the tensor itself",
)
def graph_kept(run: Run) -> Iterator[Sighting]:
    update = first_leaking_update(run)
    if update is None:
        return
    sums = [event for event in run.of(Sum) if not event.consumed]
    chains = [group for group in by_place(sums) if any(s.constant is None for s in group)]
    # A running total starts as a plain number, and has a graph from then on.
    totals = [chain[0] for chain in chains if chain[0].constant is not None]
    others = [chain[0] for chain in chains]
    suspects = [*totals, *run.of(GraphHeld), *others, *run.of(Backward), update]
    seen = f"the graphs of up to {most_kept_steps(run):,} earlier steps were alive at once, "
    seen += f"{update.kept_steps} of them by update {update.step:,}"
    yield Sighting(suspects[0].stack, seen)
