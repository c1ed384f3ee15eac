"""Mistakes with an EMA or a target network, and evaluations that change the model."""

import libcst as cst

from buglab.mutation.entry import Change, Entry, Group, remove_statement
from buglab.mutation.syntax import calls_within, text_of
from buglab.source.definitions import class_around, imported_name
from buglab.source.edits import Insert, NotApplicable, Remove, as_line, parse_line, replace
from buglab.source.executed import search
from buglab.source.file import SourceFile, statements_in
from buglab.source.names import called_name, dotted, receiver
from buglab.source.place import Place, Span, span_at
from buglab.source.roles import distinct
from buglab.source.script import Script
from buglab.trace.events import ModeSet
from buglab.trace.model import Twin

_NO_COPY = "the script calls no EMA or target network"


def _tracking_copies(script: Script) -> list[Twin]:
    """The copies that track a model's weights, as an EMA or a target network does."""
    copies = (snapshot.twin for snapshot in script.run.trace.weights)
    return [each for each in copies if each is not None and each.weights_moved]


def _is_in_place(call: cst.CSTNode) -> bool:
    name = called_name(call)
    return name.endswith("_") and not name.startswith("_")


def _deep_copies(script: Script) -> list[Span]:
    places = filter(None, (script.place_of(each.made_at) for each in _tracking_copies(script)))
    deep = (place for place in places if (call := place.frame.call("deepcopy")) and call.args)
    return distinct(map(span_at, deep), f"{_NO_COPY} that was made with `deepcopy`")


def _shallow(script: Script, span: Span) -> Change:
    call = span.place.frame.call("deepcopy")
    assert call is not None
    if imported_name(span.file, call) != "copy.deepcopy" or receiver(call) is None:
        raise NotApplicable("the `copy` module is not imported")
    return Change([replace(span.file, call.func, call.func.with_changes(attr=cst.Name("copy")))])


def _updates(script: Script) -> list[Span]:
    places = filter(None, (script.place_of(each.written_at) for each in _tracking_copies(script)))
    return distinct(map(span_at, places), f"{_NO_COPY} that is updated in place")


def _out_of_place(script: Script, span: Span) -> Change:
    """Rebind the loop's variable, as `slow = slow.lerp(fast, w)` does."""
    statement = span.place.statement
    if not isinstance(statement, cst.Expr):
        raise NotApplicable("the copy's update is not a separate statement")
    methods, owner = [], statement.value
    while isinstance(owner, cst.Call) and isinstance(owner.func, cst.Attribute):
        methods += [owner.func.attr] if _is_in_place(owner) else []
        owner = owner.func.value
    variable = dotted(owner)
    if not methods or not variable or variable[1:] not in ((), ("data",)):
        raise NotApplicable("the copy's update is not an in-place method call on a variable")
    value: cst.CSTNode = statement.value
    if isinstance(value, cst.Call) and called_name(value) == "copy_" and value.args:
        code = span.file.code(value.args[0].value)
    else:
        code = span.file.code(value)
        for method in methods:
            code = code.replace(f".{method.value}(", f".{method.value[:-1]}(")
    rebinding = cst.Assign([cst.AssignTarget(cst.Name(variable[0]))], cst.parse_expression(code))
    return Change([replace(span.file, statement, rebinding)])


def _buffer_loops(script: Script) -> list[Span]:
    """Find the loops over `buffers()` beside the one that updates the copy's weights."""
    spans = []
    for update in _updates(script):
        file = update.file
        for outer in file.statements_around(update.place.statement):
            for loop in file.siblings(outer):
                if isinstance(loop, cst.For) and not file.holds(loop, update.place.statement):
                    is_over_buffers = calls_within(file, loop.iter, "buffers", "named_buffers")
                    spans += [span_at(update.place.at(loop))] if is_over_buffers else []
    return distinct(spans, "there is no loop over `buffers()` next to the copy's update")


def _copy_and_model(place: Place) -> tuple[cst.BaseExpression, cst.BaseExpression] | None:
    """The two sides of `average = deepcopy(model)`."""
    statement, call = place.statement, place.frame.call("deepcopy")
    if not isinstance(statement, cst.Assign) or call is None or not dotted(call.args[0].value):
        return None
    return statement.targets[0].target, call.args[0].value


def _copy_given(script: Script, place: Place) -> tuple[cst.Arg, cst.BaseExpression] | None:
    """The argument that is a copy of a model, and that model."""
    for made in _deep_copies(script):
        if made.place.frame.scope is place.frame.scope and (sides := _copy_and_model(made.place)):
            for argument in (each for call in place.frame.calls for each in call.args):
                if dotted(argument.value) == dotted(sides[0]) != ():
                    return argument, sides[1]
    return None


def _evaluations_of_copies(script: Script) -> list[Span]:
    """Find the calls that are given the copy, put it in eval mode and evaluate it."""
    _deep_copies(script)
    switches = script.places(script.run.of(ModeSet))
    passes = script.places(f for each in script.run.evaluations for f in each.forwards)
    callers = (Place(place.frames[:n]) for place in passes for n in range(1, len(place.frames)))
    spans = (
        span_at(caller)
        for caller in callers
        if _copy_given(script, caller) and any(s.inside(caller.statement) for s in switches)
    )
    return distinct(spans, "the copy is not passed to a function that evaluates it")


def _evaluate_in_model(script: Script, span: Span) -> Change:
    given, file = _copy_given(script, span.place), span.file
    assert given is not None
    argument, model = given
    load = f"{file.code(model)}.load_state_dict({file.code(argument.value)}.state_dict())"
    return Change(
        [
            Insert(file, span.place.statement, [parse_line(file, load)]),
            replace(file, argument.value, model.deep_clone()),
        ]
    )


def _guards_a_buffer(file: SourceFile, node: cst.If) -> bool:
    """Whether it is an `if self.training` that writes to one of its class's buffers."""
    owner = class_around(file, node)
    if owner is None or dotted(node.test)[1:] != ("training",) or node.orelse is not None:
        return False
    names = (call.args[0].value for call in calls_within(file, owner.node, "register_buffer"))
    buffers = {(text_of(name),) for name in names}
    written = (
        receiver(each) if _is_in_place(each) else getattr(each, "target", None)
        for each in file.walk(node.body)
    )
    return any(dotted(target)[1:2] in buffers for target in written)


def _guarded_statistics(script: Script) -> list[Span]:
    guards = search(
        script,
        b"register_buffer",
        lambda file, node: isinstance(node, cst.If) and _guards_a_buffer(file, node),
    )
    return distinct(map(span_at, guards), "no `if self.training` guards the update of a buffer")


def _unguard(script: Script, span: Span) -> Change:
    guard, file = span.statements[0], span.file
    assert isinstance(guard, cst.If)
    lines = [as_line(file, each) for each in statements_in(guard.body)]
    return Change([Insert(file, guard, lines), Remove(file, guard)])


def _example(*edits: tuple[str, str]) -> str:
    """A loop with an EMA. Each edit is a part of one line, and that line's replacement."""
    loop = """\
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
    for old, new in edits:
        (line,) = (each for each in loop.splitlines(keepends=True) if old in each)
        indent = line[1 : len(line) - len(line.lstrip())]
        added = "".join(f"+{indent}{each}\n" for each in new.splitlines())
        loop = loop.replace(line, f"-{line[1:]}{added}")
    return loop


ENTRIES = (
    Entry(
        "copy-shallow",
        Group.FURTHER,
        loops=("averaged",),
        what="An EMA or target network is made with `copy.copy`.",
        why="It shares every layer with the model, so it is the model and never lags.",
        fix="Make it with `copy.deepcopy`.",
        rule="copy-is-the-model",
        find=_deep_copies,
        edit=_shallow,
        example=_example(("deepcopy", "average = copy.copy(model)")),
    ),
    Entry(
        "copy-update-lost",
        Group.FURTHER,
        loops=("averaged",),
        what="The EMA update assigns to the loop variable, and no longer works in place.",
        why="That rebinds a name. The copy keeps the weights that it was made with.",
        fix="Update in place, with `lerp_` or `copy_`.",
        find=_updates,
        edit=_out_of_place,
        example=_example(("lerp_", "slow = slow.data.lerp(fast.data, 0.1)")),
    ),
    Entry(
        "copy-without-buffers",
        Group.FURTHER,
        loops=("averaged",),
        what="The EMA update covers the model's parameters, but not its buffers.",
        why="It applies trained weights to the running statistics of an untrained model.",
        fix="Copy `buffers()` whenever the weights are updated.",
        find=_buffer_loops,
        edit=remove_statement,
        example=_example(("buffers()", ""), ("own.copy_", "")),
    ),
    Entry(
        "average-left-in-model",
        Group.FURTHER,
        loops=("averaged",),
        what="The EMA weights are loaded into the model for evaluation, and stay there.",
        why="Training goes on from the average, so each evaluation takes back some progress.",
        fix="Evaluate the copy itself, or put the live weights back afterwards.",
        find=_evaluations_of_copies,
        edit=_evaluate_in_model,
        example=_example(
            ("evaluate(average)", "model.load_state_dict(average.state_dict())\nevaluate(model)")
        ),
    ),
    Entry(
        "statistic-updated-in-eval",
        Group.FURTHER,
        loops=("averaged",),
        what="A layer updates its running statistic without checking `self.training`.",
        why="`eval()` only sets that flag, so validation data enters what the model trains with.",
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
