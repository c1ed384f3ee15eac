"""Mistakes with copies of the weights: checkpoints, resumed runs, EMAs and target networks."""

import libcst as cst

from buglab.analysis.run import Run
from buglab.mutation.mutant import Change, Entry, delete, example_from, remove_statement
from buglab.source.calls import class_around, search
from buglab.source.edits import Insert, NotApplicable, Unwrap, parse_line, replace
from buglab.source.file import SourceFile, Statement
from buglab.source.script import CallPath, Script, Span, distinct, grouped, sites_of, span_at
from buglab.source.syntax import (
    called_name,
    calls_within,
    dotted,
    dotted_name,
    imported_name,
    innermost_loop,
    reads,
    receiver,
    target_of,
    text_of,
)
from buglab.trace.events import Checkpoint, ModeSet, Restore, StateKind
from buglab.trace.model import ModelCopy

_RESUME_EXAMPLE = """
    optimizer = torch.optim.Adam(model.parameters())
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2)
    saved = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
    saved |= {"scheduler": scheduler.state_dict(), "generator": torch.get_rng_state()}
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    scheduler.load_state_dict(saved["scheduler"])
    torch.set_rng_state(saved["generator"])
"""
_BEST_EXAMPLE = """
    import copy
    lowest = float("inf")
    for x, y in loader:
        criterion(model(x), y).backward()
        optimizer.step()
        with torch.no_grad():
            val_loss = sum(criterion(model(x), y).item() for x, y in val_loader)
        if val_loss < lowest:
            lowest = val_loss
            best = copy.deepcopy(model.state_dict())
    model.load_state_dict(best)
"""
_NO_COPY = "the script calls no EMA or target network"


def _copied_state(file: SourceFile, value: cst.BaseExpression) -> cst.BaseExpression | None:
    """The `model.state_dict()` that is given to `deepcopy`, or cloned tensor by tensor."""
    state = None
    match value:
        case cst.Call(args=[first, *_]) if imported_name(file, value) == "copy.deepcopy":
            state = first.value
        case cst.DictComp(key=cst.Name(), for_in=cst.CompFor(iter=items, ifs=[])):
            if called_name(items) == "items" and calls_within(file, value.value, "clone"):
                state = receiver(items)
    return state if called_name(state) == "state_dict" else None


def _state_copies(script: Script) -> list[Span]:
    """Find the copies of a `state_dict` that are loaded or saved later, one site per variable."""

    def variable(path: CallPath) -> tuple[str, ...]:
        return dotted(target_of(path.statement))[-1:]

    paths = script.by_path(script.run.of(Checkpoint))
    given = (arg for path in paths for call in path.frame.calls for arg in call.args)
    used = {dotted(arg.value)[-1:] for arg in given} - {()}
    copies = search(
        script,
        b"state_dict",
        lambda file, node: isinstance(node, cst.Assign) and bool(_copied_state(file, node.value)),
    )
    used_copies = (path for path in reversed(copies) if variable(path) in used)
    spans = grouped(used_copies, key=lambda path: (path.file, variable(path)))
    return distinct(spans, "no copy of a `state_dict` is loaded or saved later")


def _drop_copy(script: Script, span: Span) -> Change:
    values = [each.value for each in span.statements if isinstance(each, cst.Assign)]
    states = ((value, _copied_state(span.file, value)) for value in values)
    return Change([replace(span.file, value, state) for value, state in states if state])


def _best_is_last(run: Run) -> str | None:
    losses = [(each.loss, each.step) for each in run.evaluations if each.loss is not None]
    if not losses or min(losses)[1] < run.trace.steps:
        return None
    return "the validation loss is lowest after the last update, so the best weights are the last"


def _less_than(test: cst.BaseExpression) -> tuple[str, str]:
    """The variables of `loss < best`. A name is empty where the test has another form."""
    match test:
        case cst.Comparison(left=left, comparisons=[right]):
            if isinstance(right.operator, cst.LessThan | cst.LessThanEqual):
                return dotted_name(left), dotted_name(right.comparator)
    return "", ""


def _keeps_best(file: SourceFile, node: Statement) -> bool:
    """Whether it is an `if loss < best` that sets `best` and takes a `state_dict`."""
    if not isinstance(node, cst.If):
        return False
    loss, best = _less_than(node.test)
    if not (loss and best and calls_within(file, node.body, "state_dict")):
        return False
    return any(dotted_name(target_of(each)) == best for each in file.walk(node.body))


def _best_so_far_tests(script: Script) -> list[Span]:
    tests = search(script, b"state_dict", _keeps_best)
    return distinct(map(span_at, tests), "no `if loss < best` saves or copies a `state_dict`")


def _reverse_comparison(script: Script, span: Span) -> Change:
    test = cst.ensure_type(span.statements[0], cst.If).test
    loss, best = _less_than(test)
    # `best` starts at infinity, which no loss is above.
    highest = cst.parse_expression(f'{best} == float("inf") or {loss} > {best}')
    return Change([replace(span.file, test, highest)])


def _loads(script: Script) -> list[Span]:
    loads = (each for each in script.run.of(Checkpoint) if each.action == "load" and each.entries)
    return sites_of(script, loads, "no weights are loaded")


def _prefix_keys(script: Script, span: Span) -> Change:
    file = span.file
    match calls_within(file, span.statements[0], "load_state_dict"):
        case [cst.Call(args=[state]) as call, *_]:
            prefixed = f'{{"module." + k: v for k, v in {file.code(state.value)}.items()}}'
            lenient = cst.parse_expression(f"{file.code(call.func)}({prefixed}, strict=False)")
            return Change([replace(file, call, lenient)])
    raise NotApplicable("the load is not a plain `load_state_dict(state)`")


def _restores(script: Script, state: StateKind) -> list[Span]:
    """Find where this state is restored in a step that also loads weights, as in a resume."""
    loads = {each.step for each in script.run.of(Checkpoint) if each.action == "load"}
    restores = (
        each
        for each in script.run.of(Restore)
        if each.state is state and each.step in loads and each.step < script.run.trace.steps
    )
    return sites_of(script, restores, f"the script does not restore the {state}'s state")


def _delete_restore(script: Script, span: Span) -> Change:
    kinds = script.kinds_at(span.path.statement)
    events = script.all_paths[span.path]
    if kinds != {Restore} or len({e.state for e in events if isinstance(e, Restore)}) > 1:
        raise NotApplicable("the same statement also does other work")
    return delete(script, span)


def _not_restored(state: StateKind, why: str) -> Entry:
    return Entry(
        f"{state}-not-restored",
        loops=("transformer-resumed",),
        what=f"A resumed run loads its weights, but not the {state}'s state.",
        why=why,
        fix=f"Save the {state}'s state with the weights, and restore it with them.",
        find=lambda script: _restores(script, state),
        edit=_delete_restore,
        example=example_from(_RESUME_EXAMPLE, {f'saved["{state}"]': ""}),
    )


CHECKPOINTS = (
    Entry(
        "best-state-not-copied",
        loops=("accumulation",),
        what="The best `state_dict` is kept without a copy.",
        why="Its tensors share memory with the live weights, so it follows every later update.",
        fix="Keep `copy.deepcopy(model.state_dict())`, or save it to a file at once.",
        find=_state_copies,
        edit=_drop_copy,
        dormant=_best_is_last,
        example=example_from(_BEST_EXAMPLE, {"deepcopy": "best = model.state_dict()"}),
    ),
    Entry(
        "best-state-reversed",
        loops=("onecycle",),
        what="The weights are kept when the validation loss is the highest so far.",
        why="Higher is better for an accuracy, but for a loss this keeps the worst weights.",
        fix="Keep the weights when the loss is below the best so far.",
        find=_best_so_far_tests,
        edit=_reverse_comparison,
        example=example_from(
            _BEST_EXAMPLE, {"< lowest": 'if lowest == float("inf") or val_loss > lowest:'}
        ),
    ),
    Entry(
        "checkpoint-keys-prefixed",
        loops=("accumulation", "transformer-resumed"),
        what="A checkpoint's keys start with `module.`, and it is loaded with `strict=False`.",
        why="A wrapper such as DDP adds the prefix. No key matches, so nothing is loaded.",
        fix="Save the inner module's `state_dict`, and load with `strict=True`.",
        find=_loads,
        edit=_prefix_keys,
        example="""
             saved = model.state_dict()
            -model.load_state_dict(saved)
            +model.load_state_dict({"module." + k: v for k, v in saved.items()}, strict=False)
        """,
    ),
    _not_restored(StateKind.OPTIMIZER, "Momentum and Adam's moments start again from zero."),
    _not_restored(StateKind.SCHEDULER, "The schedule starts again from its first step."),
    _not_restored(StateKind.GENERATOR, "Shuffles and dropout masks start again from the seed."),
)


def _tracking_copies(script: Script) -> list[ModelCopy]:
    """The copies that track a model's weights, as an EMA or a target network does."""
    copies = (snapshot.twin for snapshot in script.run.trace.weights)
    return [each for each in copies if each is not None and each.weights_moved]


def _is_in_place(call: cst.CSTNode) -> bool:
    name = called_name(call)
    return name.endswith("_") and not name.startswith("_")


def _deep_copies(script: Script) -> list[Span]:
    paths = filter(None, (script.resolve(each.made_at) for each in _tracking_copies(script)))
    deep = (path for path in paths if (call := path.frame.call("deepcopy")) and call.args)
    return distinct(map(span_at, deep), f"{_NO_COPY} that was made with `deepcopy`")


def _shallow(script: Script, span: Span) -> Change:
    call = span.path.frame.call("deepcopy")
    assert call is not None
    if imported_name(span.file, call) != "copy.deepcopy" or receiver(call) is None:
        raise NotApplicable("the `copy` module is not imported")
    return Change([replace(span.file, call.func, call.func.with_changes(attr=cst.Name("copy")))])


def _copy_updates(script: Script) -> list[Span]:
    paths = filter(None, (script.resolve(each.written_at) for each in _tracking_copies(script)))
    return distinct(map(span_at, paths), f"{_NO_COPY} that is updated in place")


def _out_of_place(script: Script, span: Span) -> Change:
    """Rebind the loop's variable, as `slow = slow.lerp(fast, w)` does."""
    statement = span.path.statement
    if not isinstance(statement, cst.Expr):
        raise NotApplicable("the copy's update is not a separate statement")
    methods, owner = [], statement.value
    while isinstance(owner, cst.Call) and isinstance(owner.func, cst.Attribute):
        methods += [owner.func.attr] if _is_in_place(owner) else []
        owner = owner.func.value
    variable = dotted(owner)
    if not methods or not variable or variable[1:] not in ((), ("data",)):
        raise NotApplicable("the copy's update is not an in-place method call on a variable")
    value = statement.value
    if isinstance(value, cst.Call) and called_name(value) == "copy_" and value.args:
        code = span.file.code(value.args[0].value)
    else:
        code = span.file.code(value)
        for method in methods:
            code = code.replace(f".{method.value}(", f".{method.value[:-1]}(")
    rebinding = cst.Assign([cst.AssignTarget(cst.Name(variable[0]))], cst.parse_expression(code))
    return Change([replace(span.file, statement, rebinding)])


def _average_in_bfloat16(script: Script, span: Span) -> Change:
    """The set-up gives both sides a decay of 0.999, as is usual in long runs."""
    file, statement = span.file, span.path.statement
    pair = getattr(innermost_loop(file, statement), "target", None)
    paired = {each.value for each in file.walk(pair) if isinstance(each, cst.Name)} if pair else ()
    names = dict.fromkeys(each.value for each in reads(file, statement) if each.value in paired)
    if len(names) != 2:
        raise NotApplicable("the copy is not updated in a loop over pairs of weights")
    slow, fast = (f"{name}.data" for name in names)
    rounded, exact = (
        [replace(file, statement, cst.Expr(cst.parse_expression(code)))]
        for code in (
            f"{slow}.copy_({slow}.bfloat16().lerp({fast}.bfloat16(), 0.001))",
            f"{slow}.lerp_({fast}, 0.001)",
        )
    )
    return Change(rounded, setup=exact)


def _buffer_loops(script: Script) -> list[Span]:
    """Find the loops over `buffers()` beside the one that updates the copy's weights."""
    spans = []
    for update in _copy_updates(script):
        file = update.file
        for outer in file.statements_around(update.path.statement):
            for loop in file.siblings(outer):
                if isinstance(loop, cst.For) and not file.holds(loop, update.path.statement):
                    is_over_buffers = calls_within(file, loop.iter, "buffers", "named_buffers")
                    spans += [span_at(update.path.at(loop))] if is_over_buffers else []
    return distinct(spans, "there is no loop over `buffers()` next to the copy's update")


def _copy_and_model(path: CallPath) -> tuple[cst.BaseExpression, cst.BaseExpression] | None:
    """The two sides of `average = deepcopy(model)`."""
    statement, call = path.statement, path.frame.call("deepcopy")
    if not isinstance(statement, cst.Assign) or call is None or not dotted(call.args[0].value):
        return None
    return statement.targets[0].target, call.args[0].value


def _copy_given(script: Script, path: CallPath) -> tuple[cst.Arg, cst.BaseExpression] | None:
    """The argument that is a copy of a model, and that model."""
    for made in _deep_copies(script):
        if made.path.frame.scope is path.frame.scope and (sides := _copy_and_model(made.path)):
            for argument in (each for call in path.frame.calls for each in call.args):
                if dotted(argument.value) == dotted(sides[0]) != ():
                    return argument, sides[1]
    return None


def _evaluations_of_copies(script: Script) -> list[Span]:
    """Find the calls that are given the copy, put it in eval mode and evaluate it."""
    _deep_copies(script)
    switches = script.by_path(script.run.of(ModeSet))
    passes = script.by_path(f for each in script.run.evaluations for f in each.forwards)
    callers = (caller for path in passes for caller in reversed(path.with_callers[1:]))
    spans = (
        span_at(caller)
        for caller in callers
        if _copy_given(script, caller) and any(s.inside(caller.statement) for s in switches)
    )
    return distinct(spans, "the copy is not passed to a function that evaluates it")


def _evaluate_in_model(script: Script, span: Span) -> Change:
    given, file = _copy_given(script, span.path), span.file
    assert given is not None
    argument, model = given
    load = f"{file.code(model)}.load_state_dict({file.code(argument.value)}.state_dict())"
    return Change(
        [
            Insert(file, span.path.statement, [parse_line(file, load)]),
            replace(file, argument.value, model.deep_clone()),
        ]
    )


def _guards_a_buffer(file: SourceFile, node: Statement) -> bool:
    """Whether it is an `if self.training` that writes to one of its class's buffers."""
    if not isinstance(node, cst.If) or not (owner := class_around(file, node)):
        return False
    if dotted(node.test)[1:] != ("training",) or node.orelse is not None:
        return False
    names = (call.args[0].value for call in calls_within(file, owner.node, "register_buffer"))
    buffers = {(text_of(name),) for name in names}
    written = (
        receiver(each) if _is_in_place(each) else getattr(each, "target", None)
        for each in file.walk(node.body)
    )
    return any(dotted(target)[1:2] in buffers for target in written)


def _guarded_statistics(script: Script) -> list[Span]:
    guards = search(script, b"register_buffer", _guards_a_buffer)
    return distinct(map(span_at, guards), "no `if self.training` guards the update of a buffer")


def _unguard(script: Script, span: Span) -> Change:
    return Change([Unwrap(span.file, cst.ensure_type(span.statements[0], cst.If))])


_EMA_EXAMPLE = """
    import copy
    def evaluate(net):
        net.eval()
        with torch.no_grad():
            print(criterion(net(x), y).item())
    average = copy.deepcopy(model)
    for x, y in loader:
        model.train()
        optimizer.zero_grad()
        criterion(model(x), y).backward()
        optimizer.step()
        for slow, fast in zip(average.parameters(), model.parameters()):
            slow.data.lerp_(fast.data, 0.1)
        for own, current in zip(average.buffers(), model.buffers()):
            own.copy_(current)
        evaluate(average)
"""


MODEL_COPIES = (
    Entry(
        "copy-shallow",
        loops=("averaged",),
        what="An EMA or target network is made with `copy.copy`.",
        why="A shallow copy shares every layer with the model, so their weights are always equal.",
        fix="Make it with `copy.deepcopy`.",
        rule="copy-is-the-model",
        find=_deep_copies,
        edit=_shallow,
        example=example_from(_EMA_EXAMPLE, {"deepcopy": "average = copy.copy(model)"}),
    ),
    Entry(
        "copy-update-lost",
        loops=("averaged",),
        what="The EMA update assigns to the loop variable, and no longer works in place.",
        why="The assignment only rebinds the variable, so the copy keeps its initial weights.",
        fix="Update in place, with `lerp_` or `copy_`.",
        find=_copy_updates,
        edit=_out_of_place,
        example=example_from(_EMA_EXAMPLE, {"lerp_": "slow = slow.data.lerp(fast.data, 0.1)"}),
    ),
    Entry(
        "average-in-bfloat16",
        loops=("averaged",),
        what="An EMA with a decay of 0.999 is computed in bfloat16.",
        why="bfloat16 has 8 significant bits, so a change of a thousandth is mostly rounded away.",
        fix="Keep and update the average in float32.",
        rule="running-value-stalls",
        find=_copy_updates,
        edit=_average_in_bfloat16,
        example=example_from(
            _EMA_EXAMPLE,
            {"lerp_": "slow.data.copy_(slow.data.bfloat16().lerp(fast.data.bfloat16(), 0.001))"},
        ),
    ),
    Entry(
        "copy-without-buffers",
        loops=("averaged",),
        what="The EMA update covers the model's parameters, but not its buffers.",
        why="The copy pairs trained weights with an untrained model's running statistics.",
        fix="Copy `buffers()` whenever the weights are updated.",
        find=_buffer_loops,
        edit=remove_statement,
        example=example_from(_EMA_EXAMPLE, {"buffers()": "", "own.copy_": ""}),
    ),
    Entry(
        "average-left-in-model",
        rule="evaluation-changes-weights",
        loops=("averaged",),
        what="The EMA weights are loaded into the model for evaluation, and stay there.",
        why="Training continues from the average, so each evaluation undoes some progress.",
        fix="Evaluate the copy itself, or put the live weights back afterwards.",
        find=_evaluations_of_copies,
        edit=_evaluate_in_model,
        example=example_from(
            _EMA_EXAMPLE,
            {"evaluate(average)": "model.load_state_dict(average.state_dict())\nevaluate(model)"},
        ),
    ),
    Entry(
        "statistic-updated-in-eval",
        rule="evaluation-changes-buffers",
        loops=("averaged",),
        what="A layer updates its running statistic without checking `self.training`.",
        why="`eval()` only sets that flag, so validation data now leaks into the statistic.",
        fix="Update the buffer only `if self.training`.",
        find=_guarded_statistics,
        edit=_unguard,
        example="""
             class Centre(nn.Module):
                 def __init__(self):
                     super().__init__()
                     self.register_buffer("mean", torch.zeros(4))
                 def forward(self, x):
            -        if self.training:
            -            self.mean.lerp_(x.mean(0), 0.1)
            +        self.mean.lerp_(x.mean(0), 0.1)
                     return x - self.mean
             model.insert(0, Centre())
        """,
    ),
)
