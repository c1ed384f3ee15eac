"""Rules for evaluation's side effects, and for copies that follow a model, as an EMA does."""

from collections.abc import Iterator

from buglab.analysis.row_sets import evaluations_of_data
from buglab.analysis.run import Run
from buglab.analysis.wording import count, line_of, some_of
from buglab.rules.findings import Remark, Severity, Sighting, rule
from buglab.trace.events import Checkpoint, Forward
from buglab.trace.model import Edit, ModelCopy

_REPLACEMENTS = {
    "averaged": "a running average of earlier weights",
    "rounded": "weights that had been rounded to half precision",
}


@rule(
    "evaluation-changes-weights",
    severity=Severity.WARNING,
    what="the weights are replaced for an evaluation or a save, and training goes on from them",
    why="An average lags behind training, and half precision rounds small updates away. Left in "
    "the model, either takes back progress, so results depend on how often you evaluate or save.",
    fix="keep a clone of the live weights and copy it back afterwards, or work on a copy",
)
def evaluation_changes_weights(run: Run) -> Iterator[Sighting | Remark]:
    for found in run.evidence_for("evaluation-changes-weights"):
        [stack], names = found.related, found.names
        occasion = f"the {names['occasion']} at {line_of(stack, found.stack)}"
        events = (*run.of(Forward), *run.of(Checkpoint))
        steps = {each.step for each in events if each.stack == stack} - {0, run.trace.steps}
        # Once is a second stage, which starts from the result of the first.
        if names["kind"] in _REPLACEMENTS and len(steps) > 1:
            seen = f"in a shortened run, the update after {occasion} started from "
            yield Sighting(found.stack, seen + _REPLACEMENTS[names["kind"]], related=found.related)
        else:
            yield Remark(
                found.stack, f"training goes on from weights that change around {occasion}"
            )


@rule(
    "evaluation-changes-buffers",
    severity=Severity.WARNING,
    what="a running statistic is updated in eval mode",
    why="`eval()` only sets a flag. A layer that does not read it folds the validation data into "
    "the buffers that it is trained and saved with.",
    fix="update the buffer only `if self.training`",
    explains=("rows-mixed",),
)
def evaluation_changes_buffers(run: Run) -> Iterator[Sighting]:
    for found in run.evidence_for("evaluation-changes-buffers"):
        seen = f"the evaluation at {line_of(found.related[0], found.stack)} changed "
        seen += f"{found.names['buffer']}, and the next update went on from the new values"
        yield Sighting(found.stack, seen, related=found.related)


def _copies(run: Run) -> Iterator[tuple[list[Forward], ModelCopy]]:
    """Each untrained module with a trained one's shapes: its passes, and its latest state."""
    latest: dict[int, ModelCopy] = {}
    for snapshot in run.trace.weights:
        if snapshot.twin is not None and snapshot.position < len(run.trace.events):
            forward = run.trace.events[snapshot.position]
            if isinstance(forward, Forward) and not forward.params & run.ledger.updated:
                latest[forward.params] = snapshot.twin
    for params, copy in latest.items():
        yield [forward for forward in run.of(Forward) if forward.params == params], copy


@rule(
    "copy-buffers-stale",
    severity=Severity.ERROR,
    what="a copy follows the model's weights, but not its buffers",
    why="`parameters()` leaves out BatchNorm's running statistics. In eval mode the copy then "
    "applies trained weights to the statistics of an untrained model.",
    fix="copy the model's buffers() whenever the copy's weights are updated",
)
def copy_buffers_stale(run: Run) -> Iterator[Sighting]:
    for forwards, copy in _copies(run):
        used = [forward for forward in forwards if not forward.training and forward.step]
        if copy.weights_moved and copy.stale_buffers and used:
            seen = f"it ran in eval mode after update {used[-1].step:,} with the first values of "
            seen += f"{some_of(copy.stale_buffers, 2)}, while the model's had moved"
            lines = copy.written_at, copy.made_at, used[0].stack
            yield Sighting(next(filter(None, lines), ()), seen, related=lines)


@rule(
    "copy-never-updated",
    severity=Severity.WARNING,
    what="a copy that should follow the model never changes",
    why="`deepcopy` takes the weights once. Assigning to a loop's variable, or to an entry of a "
    "`state_dict()`, does not write to the copy, which stays the model as it was before training.",
    fix="update the copy's weights in place after each step, as with lerp_ or copy_",
)
def copy_never_updated(run: Run) -> Iterator[Sighting]:
    if lost := run.evidence_for("copy-never-updated"):
        seen = "this line averages a copy's weights with the model's, and nothing takes the result"
        yield from (Sighting(each.stack, seen) for each in lost)
        return
    passes = [forward for each in evaluations_of_data(run) for forward in each.forwards]
    evaluating = set(map(id, passes))
    for forwards, copy in _copies(run):
        steps = {forward.step for forward in forwards}
        # A teacher feeds the loss, a policy acts, and a baseline is evaluated beside the model.
        is_only_evaluated = all(id(forward) in evaluating for forward in forwards)
        is_baseline = any(forward.params & run.ledger.updated for forward in passes)
        is_stuck = run.ran_in_full and not copy.weights_moved and len(steps) > 1
        if is_stuck and is_only_evaluated and not is_baseline:
            seen = f"it had the same weights in {count(len(steps), 'evaluation')}, up to update "
            seen += f"{max(steps):,}, and the trained model was never evaluated"
            yield Sighting(copy.made_at or forwards[0].stack, seen, related=(forwards[0].stack,))


@rule(
    "copy-is-the-model",
    severity=Severity.ERROR,
    what="a copy that should follow the model shares its weights",
    why="Assignment, `copy.copy`, `.data` and `detach()` copy nothing. The average or the target "
    "network then never lags, and an in-place update of it edits the model.",
    fix="make the copy with copy.deepcopy(model), or clone() each tensor",
)
def copy_is_the_model(run: Run) -> Iterator[Sighting]:
    for edit in run.trace.state_edits:
        if edit.edit is Edit.FROM_ITSELF:
            seen = f"after update {edit.step:,}, {line_of(edit.stack, edit.cause or edit.stack)} "
            seen += f"updated {edit.name or 'a trained tensor'} from its own memory"
            yield Sighting(edit.cause or edit.stack, seen, related=(edit.stack,))
