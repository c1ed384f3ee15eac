"""Rules for modes: train mode and autograd graphs are for training, and end with it."""

from collections import Counter
from collections.abc import Iterator

from buglab.analysis.evaluations import Evaluation
from buglab.analysis.leaks import (
    first_leaking_update,
    is_cut_short,
    likely_holder,
    most_kept_steps,
    needless_graphs,
)
from buglab.analysis.row_sets import batches_fed
from buglab.analysis.run import Run, by_call_site
from buglab.analysis.wording import count, line_of
from buglab.rules.findings import Remark, Severity, Sighting, rule
from buglab.trace.events import Forward, ModeSet


def _layers(dropout: int, norm: int) -> str:
    kinds = ((dropout, "dropout layer"), (norm, "normalisation layer"))
    return " and ".join(count(number, noun) for number, noun in kinds if number)


def _trains(run: Run, forward: Forward) -> int:
    gradient = run.ledger.gradients.get(forward.backward or 0)
    return 0 if gradient is None else gradient.used & forward.params


@rule(
    "evaluation-updates-weights",
    severity=Severity.ERROR,
    what="the weights are updated during a phase that runs in eval mode",
    why="A loop that serves both phases trains in both, unless the update is left out of one. The "
    "model then learns its validation data, and the validation loss looks better than it is.",
    fix="run backward() and step() in the training phase only",
    explains=("training-in-eval-mode",),
)
def evaluation_updates_weights(run: Run) -> Iterator[Sighting]:
    fed = [batch for batch in batches_fed(run) if _trains(run, batch.forward)]
    usual = [batch for batch in fed if batch.forward.training]
    # A loader may be rebuilt in each epoch, so identify it by its line and its size.
    loaders = {id(b.forward): b.source and (b.source.built_at, b.source.dataset_rows) for b in fed}
    for_training = {loaders[id(batch.forward)] for batch in usual}
    for forwards in by_call_site(batch.forward for batch in fed if not batch.forward.training):
        first, steps = forwards[0], {forward.step for forward in forwards}
        same_model = [batch.forward for batch in usual if batch.forward.params == first.params]
        is_other_data = None not in for_training and loaders[id(first)] not in {*for_training, None}
        is_shared_step = all(f.stack is not first.stack for f in same_model) and any(
            f.stack[-1:] == first.stack[-1:] for f in same_model
        )
        # Adapting to test data comes after training, and an attack shares its update with training.
        is_between = same_model and same_model[0].step < first.step < same_model[-1].step
        is_phase = is_between and steps.isdisjoint(forward.step for forward in same_model)
        if is_phase and (is_other_data or is_shared_step):
            update = run.steps[first.step].updates[0]
            seen = f"{len(steps):,} of {run.trace.steps:,} updates, from update {update.step:,} "
            seen += "on, came from passes in eval mode"
            callers = tuple(first.stack[:depth] for depth in range(1, len(first.stack)))
            yield Sighting(update.stack, seen, related=callers[-1:], params=first.params)


@rule(
    "training-in-eval-mode",
    severity=Severity.ERROR,
    what="the model is trained in eval mode",
    why="`eval()` stays in force until `train()` is called. Dropout is then off and BatchNorm "
    "frozen, so the training loss often looks better than it should.",
    fix="call model.train() before training goes on",
)
def training_in_eval_mode(run: Run) -> Iterator[Sighting]:
    for forwards in by_call_site(f for f in run.training if _trains(run, f)):
        most_dropout = max(forward.dropout_on for forward in forwards)
        ever_on = any(forward.dropout_on or forward.norm_on for forward in forwards)
        wrong = [
            forward
            for forward in forwards
            if _is_off(forward, most_dropout)
            # A model with frozen parts that is never put in train mode is being fine-tuned.
            and (ever_on or _trains(run, forward) == forward.params)
        ]
        if not wrong:
            continue
        first = wrong[0]
        switches = (e for e in reversed(run.before(first, ModeSet)) if e.model == first.model)
        stack = next((each.stack for each in switches if not each.training), ()) or first.stack
        seen = f"{len(wrong):,} of {len(forwards):,} training passes, from update "
        seen += f"{first.step + 1:,} on, ran with {_layers(first.dropout_off, first.norm_off)} off"
        fix = f"call model.train() before {line_of(first.stack, stack)} runs again"
        if first.training:
            fix = "the model is in train mode, and these layers are not: switch them back too"
        yield Sighting(stack, seen, fix, (first.stack,), first.params)


def _is_off(forward: Forward, most_dropout: int) -> bool:
    """Whether layers ran in eval mode. Frozen BatchNorm in a train-mode model does not count."""
    if forward.training:
        return bool(forward.dropout_off) and forward.dropout_on < most_dropout
    return bool(forward.dropout_off or forward.norm_off) and not forward.norm_on


def _scored_passes(run: Run) -> list[Forward]:
    """The passes of the evaluations that score the model.

    That leaves out a shape check before training, passes that only refresh BatchNorm's statistics,
    Monte Carlo dropout, and passes that prepare each update's data.
    """
    first_passes = by_call_site(evaluation.forwards[0] for evaluation in run.evaluations)
    preparing = {id(each[0].stack) for each in first_passes if _prepares_each_update(run, each)}
    return [
        forward
        for each in run.evaluations
        if each.read and (each.step or each.losses) and not _samples_dropout(each)
        if id(each.forwards[0].stack) not in preparing and not is_cut_short(run, each.forwards[0])
        for forward in each.forwards
    ]


def _prepares_each_update(run: Run, forwards: list[Forward]) -> bool:
    """Whether these run before every update and not after the last, as pseudo-labelling does."""
    steps, last = {forward.step for forward in forwards}, run.trace.steps
    return last > 0 and steps >= set(range(last)) and not (run.ran_to_its_end and last in steps)


def _samples_dropout(evaluation: Evaluation) -> bool:
    """Whether a loop runs one input through active dropout again, as Monte Carlo dropout does."""
    calls = [(id(f.stack), f.params, f.inputs) for f in evaluation.forwards if f.dropout_on]
    return len(set(calls)) < len(calls)


@rule(
    "dropout-ignores-mode",
    severity=Severity.ERROR,
    what="dropout stays on in a module that is in eval mode",
    why="`eval()` reaches registered layers only. `F.dropout` and attention's `dropout_p` know "
    "nothing of it, and nor does an `nn.Dropout` that is made inside `forward`.",
    fix="make it depend on self.training, or use an nn.Dropout that is built in __init__",
)
def dropout_ignores_mode(run: Run) -> Iterator[Sighting]:
    forced = [forward for forward in _scored_passes(run) if forward.forced_dropout]
    for site, passes in Counter(forward.forced_dropout[-1] for forward in forced).items():
        seen = f"it dropped units in {count(passes, 'evaluation pass', 'evaluation passes')}"
        yield Sighting((site,), seen)


@rule(
    "evaluation-in-train-mode",
    severity=Severity.WARNING,
    what="the model is evaluated in train mode",
    why="Dropout makes the metric noisy and worse. BatchNorm uses the evaluation batch's "
    "statistics, and folds them into the running ones that are saved with the model.",
    fix="call eval() on this model before the evaluation, and train() only after it",
)
def evaluation_in_train_mode(run: Run) -> Iterator[Sighting | Remark]:
    for forwards in by_call_site(_scored_passes(run)):
        wrong = [f for f in forwards if (f.dropout_on or f.norm_on) and not f.forced_dropout]
        if wrong:
            first = wrong[0]
            seen = f"{len(wrong):,} of {len(forwards):,} evaluation passes ran with "
            seen += f"{_layers(first.dropout_on, first.norm_on)} in train mode"
            fix = "" if first.training else "eval() reaches only the layers that a model registers"
            found = Sighting(first.stack, seen, fix, params=first.params)
            yield found.only_noted_if(_is_switched_on(run, first))


def _is_switched_on(run: Run, forward: Forward) -> bool:
    """Whether the script put the model in eval mode, and then some layers back in train mode."""
    earlier = run.before(forward, ModeSet)
    switches = [e for e in earlier if e.step == forward.step and e.model == forward.model]
    return bool(switches) and not forward.training and switches[-1].training


@rule(
    "graph-in-evaluation",
    severity=Severity.WARNING,
    what="forward passes build autograd graphs that nothing uses",
    why="`eval()` does not turn gradients off. Each pass keeps its activations for a backward "
    "pass that never comes, for as long as anything holds its output.",
    fix="make these calls under torch.no_grad() or torch.inference_mode()",
)
def graph_in_evaluation(run: Run) -> Iterator[Sighting]:
    for forwards in by_call_site(needless_graphs(run)):
        if len(forwards) == 1 and not forwards[0].step:
            continue  # a check of the shapes before training
        alive = max(forward.live_graphs for forward in forwards) + 1
        passes = count(len(forwards), "forward pass", "forward passes")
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
