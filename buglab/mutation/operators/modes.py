"""Switching between training and evaluation mode."""

from functools import partial

import libcst as cst

from buglab.analysis.run import Run
from buglab.mutation.mutant import Change, Entry, Group, delete
from buglab.source.edits import Insert, NotApplicable, Remove, parse_line, replace
from buglab.source.roles import batch_loops
from buglab.source.script import CallPath, Frame, Script, Span, distinct, span_at
from buglab.source.syntax import called_name, calls_within, receiver
from buglab.trace.events import Forward, ModeSet, Update

_METHODS = ("train", "eval")


def _mode_switches(script: Script, training: bool) -> list[Span]:
    """Find the calls of `train()` or `eval()`. A site's events are all its mode switches."""
    events = script.run.of(ModeSet)
    # If the whole model is switched somewhere, switching one submodule is a deliberate freeze.
    switched_whole = {event.model for event in events if event.whole}
    paths = script.by_path(e for e in events if e.whole or e.model not in switched_whole)
    spans = (
        span_at(outer, own)
        for path, own in paths.items()
        if (outer := _outside_overrides(path)).frame.call(*_METHODS)
    )
    missing = f"no statement calls `{'train' if training else 'eval'}()` on a model"
    found = (span for span in distinct(spans, missing) if training in _directions(span))
    return distinct(found, missing)


def _directions(span: Span) -> set[bool]:
    return {switch.training for switch in span.of(ModeSet)}


def _outside_overrides(path: CallPath) -> CallPath:
    while len(path.frames) > 1 and _is_override(path.frame):
        path = path.caller
    return path


def _is_override(frame: Frame) -> bool:
    """Whether this is the script's own override of `nn.Module.train` or `eval`."""
    function = frame.function
    if function is None or function.name.value not in _METHODS or not function.params.params:
        return False
    own = function.params.params[0].name
    return any(
        called_name(receiver(call)) == "super" or any(a.value.deep_equals(own) for a in call.args)
        for call in calls_within(frame.file, function.body, *_METHODS)
    )


def _delete(script: Script, span: Span, training: bool) -> Change:
    file, statement = span.file, span.statements[0]
    call = span.path.frame.call(*_METHODS)
    model = receiver(call)
    if call is None or model is None:
        raise NotApplicable("the mode is not switched by a call on the model")
    is_bare = isinstance(statement, cst.Expr) and statement.value is call
    if len(_directions(span)) == 2:
        if not is_bare or len(call.args) != 1:
            raise NotApplicable("one expression switches the mode both ways")
        test, name = file.code(call.args[0].value), file.code(model)
        negated = f"not {test}" if test.isidentifier() else f"not ({test})"
        header, kept = (negated, "eval") if training else (test, "train")
        line = parse_line(file, f"if {header}:\n{file.module.default_indent}{name}.{kept}()\n")
        return Change([Remove(file, statement), Insert(file, statement, [line])])
    if is_bare and not calls_within(file, model):
        return delete(script, span)
    return Change([replace(file, call, model)])


def _restorations(script: Script) -> list[Span]:
    """The calls of `train()` that follow an `eval()` within the batch loop."""
    updates = script.by_path(script.run.of(Update))
    loops = {path: batch_loops(script, path, own)[-1:] for path, own in updates.items()}

    def restores(span: Span) -> bool:
        switches = (switch for switch in span.of(ModeSet) if switch.training)
        return any(
            any(set(loop) & set(path.shared_loops(update)) for update, loop in loops.items())
            and any(map(follows_eval, own))
            for path, own in script.by_path(switches).items()
        )

    def follows_eval(switch: ModeSet) -> bool:
        earlier = (each for each in script.before(switch, ModeSet) if each.model == switch.model)
        return not next(earlier, switch).training

    spans = filter(restores, _mode_switches(script, training=True))
    return distinct(spans, "no evaluation within the batch loop is followed by `train()`")


def _mode_has_no_effect(run: Run) -> str | None:
    if any(f.dropout_on or f.dropout_off or f.norm_on or f.norm_off for f in run.of(Forward)):
        return None
    return "no dropout or batch normalisation runs, so the mode changes nothing"


def _never_left_training(run: Run) -> str | None:
    switches = [event for event in run.of(ModeSet) if not event.training]
    last = max(map(run.position, run.training), default=0)
    if any(run.position(event) < last for event in switches):
        return _mode_has_no_effect(run)
    return _mode_has_no_effect(run) or "the model is not put in eval mode before its training ends"


def _never_evaluated(run: Run) -> str | None:
    if any(not forward.training for forward in run.of(Forward)):
        return _mode_has_no_effect(run)
    return _mode_has_no_effect(run) or "no forward pass runs in eval mode"


ENTRIES = (
    Entry(
        "train-mode-missing",
        Group.CORE,
        what="The call of `train()` is deleted.",
        why="The mode persists: after an `eval()`, dropout stays off and BatchNorm stays frozen.",
        fix="Call `model.train()` before training resumes after each evaluation.",
        find=partial(_mode_switches, training=True),
        edit=partial(_delete, training=True),
        dormant=_never_left_training,
        example="""
             for epoch in range(2):
            -    model.train()
                 for x, y in loader:
                     optimizer.zero_grad()
                     criterion(model(x), y).backward()
                     optimizer.step()
                 model.eval()
        """,
    ),
    Entry(
        "eval-mode-missing",
        Group.CORE,
        what="The call of `eval()` is deleted.",
        why=(
            "In training mode dropout stays on, and BatchNorm uses and records the statistics of "
            "the validation batch."
        ),
        fix="Call `model.eval()` before each evaluation.",
        find=partial(_mode_switches, training=False),
        edit=partial(_delete, training=False),
        dormant=_never_evaluated,
        example="""
            -model.eval()
             with torch.no_grad():
                 for x, y in val_loader:
                     print(criterion(model(x), y).item())
        """,
    ),
    Entry(
        "eval-mode-left-on",
        loops=("accumulation",),
        what="The `train()` that follows a validation within the batch loop is deleted.",
        why="The mode persists, so the next batches train with dropout off and BatchNorm frozen.",
        fix="Call `model.train()` after every validation, not only at the start of an epoch.",
        find=_restorations,
        edit=partial(_delete, training=True),
        dormant=_never_left_training,
        example="""
             model.train()
             for i, (x, y) in enumerate(loader):
                 optimizer.zero_grad()
                 criterion(model(x), y).backward()
                 optimizer.step()
                 if i % 2 == 0:
                     model.eval()
                     with torch.no_grad():
                         print([criterion(model(x), y).item() for x, y in val_loader])
            -        model.train()
        """,
    ),
)
