"""Candidate edits that change one call or expression: an argument, an axis, a copy."""

from collections.abc import Iterator

import libcst as cst
from libcst import matchers as m

from buglab.fixing.mistake import Candidate, Candidates, Mistake, repairs
from buglab.source.calls import class_around
from buglab.source.edits import (
    Alter,
    Edit,
    add_import,
    drop_keyword,
    from_template,
    reduce_to,
    replace,
    rewrite_as,
    set_keyword,
    torch_at,
)
from buglab.source.file import SourceFile
from buglab.source.script import CallPath, first_call
from buglab.source.syntax import (
    argument,
    bindings,
    bound_in,
    called_name,
    calls_within,
    dotted,
    imported_name,
    reads,
    receiver,
    target_of,
    updated_by,
    variables_read,
)
from buglab.trace import events as ev

_SOFTMAXES = ("softmax", "log_softmax", "Softmax", "LogSoftmax")
_SQUASHES = ("softmax", "sigmoid", "Softmax", "Sigmoid")
_SEQUENCE_LAYERS = (
    *("RNN", "LSTM", "GRU", "MultiheadAttention"),
    *("Transformer", "TransformerEncoderLayer", "TransformerDecoderLayer"),
)
_SAME_FOR_LOGITS = ("argmax", "argsort", "indices", "size", "shape", "dtype", "device")
_PASS_VALUES_ON = (
    *("view", "reshape", "flatten", "squeeze", "unsqueeze", "transpose", "permute", "contiguous"),
    *("data", "detach", "float", "to", "cpu", "numpy", "values", "max", "topk"),
)
_KEEP_THE_OUTPUT = ("Sequential", "to", "cuda")  # of a module that they are given
_TEST_OF_SIGN = m.Comparison(comparisons=[m.ComparisonTarget(comparator=m.Integer("0"))])
_GENERATOR = m.GeneratorExp() | m.Call(m.Name("filter") | m.Attribute(attr=m.Name("parameters")))
_GROUPS_OF_A_COPY = m.Subscript(
    m.Call(m.Attribute(attr=m.Name("state_dict"))),
    [m.SubscriptElement(m.Index(m.SimpleString(m.MatchRegex(".param_groups."))))],
)


def _calls(mistake: Mistake, *names: str) -> list[tuple[SourceFile, cst.Call]]:
    """The calls with these names on the finding's lines, or else those that build layers."""
    for path in mistake.paths:
        is_simple = isinstance(path.statement, cst.BaseSmallStatement)
        if is_simple and (here := calls_within(path.file, path.statement, *names)):
            return [(path.file, call) for call in here]
    return [
        (file, call)
        for file in mistake.script.files_with(b"nn")
        for call in calls_within(file, file.module, *names)
        if imported_name(file, call).startswith("torch.nn.") and called_name(call)[0].isupper()
    ]


def _operand(file: SourceFile, call: cst.Call) -> cst.BaseExpression | None:
    """The `x` of `torch.f(x)` and of `x.f()`. None for a call that builds a layer."""
    if called_name(call)[0].isupper():
        return None
    is_function = imported_name(file, call).startswith("torch.")
    return argument(call, "input", 0) if is_function else receiver(call)


def _renamed(file: SourceFile, call: cst.Call, name: str) -> list[Edit]:
    """Call another function of the same module, unless this one was imported by its own name."""
    if not isinstance(call.func, cst.Attribute):
        return []
    return [replace(file, call.func.attr, cst.Name(name))]


@repairs("wrong-loss-input")
def _give_the_loss_what_it_takes(mistake: Mistake) -> Candidates:
    loss = mistake.event(ev.Loss)
    path = mistake.locate(loss)
    call = first_call(path)
    predictions, targets = argument(call, "input", 0), argument(call, "target", 1)
    if loss.input_kind == "swapped" and predictions and targets:
        yield Candidate(
            [replace(path.file, predictions, targets), replace(path.file, targets, predictions)]
        )
    elif loss.input_kind == "unnormalised" and predictions:
        yield Candidate([rewrite_as(path.file, predictions, "{old}.log_softmax(dim=1)")])
    elif loss.input_kind in ("probabilities", "sigmoid"):
        for file, each in _calls(mistake, *_SQUASHES):
            logits = _operand(file, each)
            if loss.function in ("nll_loss", "kl_div"):
                edits = _renamed(file, each, "log_softmax" if logits else "LogSoftmax")
            elif logits:
                edits = [reduce_to(file, each, logits)]
            elif edits := _renamed(file, each, "Identity"):
                edits.append(Alter(file, each, lambda old: old.with_changes(args=())))
            yield Candidate(edits, doubt=next(_other_uses(mistake, file, each), ""))


def _other_uses(mistake: Mistake, file: SourceFile, call: cst.Call) -> Iterator[str]:
    """Name each line that may use a softmax's or sigmoid's output beyond the loss and argmax."""
    run, script = mistake.run, mistake.script
    same_loss = [e for e in run.of(ev.Loss) if e.function == mistake.event(ev.Loss).function]
    models = {called_name(first_call(path)) for path in script.by_path(run.of(ev.Forward))}
    losses = {called_name(first_call(path)) for path in script.by_path(same_loss)}
    # Beside the softmax, `super().forward(x)` gives its input and not its output.
    inputs = calls_within(file, file.function_of(call) or call, "forward")
    followed: set[tuple[cst.Call, int | None]] = set()

    def calls_of(*names: str) -> list[tuple[SourceFile, cst.Call]]:
        files = script.files_with(b"") if names else []
        return [(f, c) for f in files for c in calls_within(f, f.module, *names) if c not in inputs]

    def from_calls(names: set[str], index: int | None = None) -> Iterator[str]:
        for each, caller in calls_of(*names):
            if (caller, index) not in followed:
                followed.add((caller, index))
                yield from follow(each, caller, index)

    def from_module(file: SourceFile, built: cst.Call, index: int | None = None) -> Iterator[str]:
        """Follow each call of the module that is built here, as its parent module makes them."""
        wrappers = [each for each in file.outward(built) if called_name(each) in _KEEP_THE_OUTPUT]
        name = dotted(target_of(file.parent([built, *wrappers][-1])))[-1:]
        is_model = {*map(called_name, (built, *wrappers))} & {e.name for e in run.trace.models}
        yield from from_calls({*name, *(models if is_model else ())}, index)
        if not name and not is_model:
            yield f"the module built at {file.site_of(built).place} may need the probabilities"

    def follow(file: SourceFile, value: cst.CSTNode, index: int | None = None) -> Iterator[str]:
        """With `index`, the value is a tuple, and the output is that item of it."""
        user, function = file.parent(value), file.function_of(value)
        name = user.attr.value if isinstance(user, cst.Attribute) else ""
        if isinstance(user, cst.Arg):
            name = called_name(user := file.parent(user))
        target = target_of(user)
        if index is not None and isinstance(target, cst.Tuple):
            target, index = target.elements[index].value, None
        if isinstance(target, cst.Name):
            for read in reads(file, function or file.module, target.value):
                yield from follow(file, read, index) if file.start(read) > file.end(user) else ()
        elif isinstance(user, cst.Element) and isinstance(whole := file.parent(user), cst.Tuple):
            yield from follow(file, whole, whole.elements.index(user))
        elif isinstance(user, cst.Return) and function:
            yield from from_calls({function.name.value}, index)
            if function.name.value == "forward" and (owner := class_around(file, function)):
                for each, built in (instances := calls_of(owner.node.name.value)):
                    yield from from_module(each, built, index)
                if not instances:  # a subclass inherits it
                    yield from from_calls(models, index)
        elif isinstance(user, cst.Subscript):
            if index is None or file.code(user.slice[0]) == str(index):
                yield from follow(file, user)
        elif name in _PASS_VALUES_ON or getattr(user, "func", None) is value:
            yield from follow(file, user, 0 if name in ("max", "topk") else index)
        elif name not in {*losses, *_SAME_FOR_LOGITS} - {""} and not m.matches(user, _TEST_OF_SIGN):
            yield f"{file.site_of(value).place} uses the probabilities too, and would lose them"

    builds_a_layer = called_name(call)[0].isupper()
    return from_module(file, call) if builds_a_layer else follow(file, call)


@repairs("wrong-loss-input", "rows-mixed", "future-tokens-seen", "padding-has-effect")
def _normalise_over_another_axis(mistake: Mistake) -> Candidates:
    rule = mistake.finding.rule
    if rule == "wrong-loss-input" and mistake.event(ev.Loss).input_kind != "wrong-axis":
        return
    doubt = "" if rule in ("wrong-loss-input", "rows-mixed") else "the mask's axis may be at fault"
    for file, call in _calls(mistake, *_SOFTMAXES):
        position = int(_operand(file, call) not in (None, receiver(call)))
        yield Candidate([set_keyword(file, call, "dim", "-1", position)])
        yield Candidate([set_keyword(file, call, "dim", "1", position)], doubt)


@repairs("rows-mixed")
def _set_batch_first(mistake: Mistake) -> Candidates:
    layers = _calls(mistake, *_SEQUENCE_LAYERS)
    for value in ("True", "False"):
        edits = [
            set_keyword(file, call, "batch_first", value)
            for file, call in layers
            if (dotted(argument(call, "batch_first")) or ("False",)) != (value,)
        ]
        yield Candidate(edits)
        yield from (Candidate([edit]) for edit in edits)


@repairs("loss-broadcast")
def _give_both_sides_one_shape(mistake: Mistake) -> Candidates:
    pairs = {(path.file, pair) for path in mistake.paths if (pair := _operands(path))}
    for template in ("{old}.squeeze(-1)", "{old}.reshape(-1, 1)"):
        for side in (0, 1):
            yield Candidate([rewrite_as(file, pair[side], template) for file, pair in pairs])


def _operands(path: CallPath) -> tuple[cst.BaseExpression, cst.BaseExpression] | None:
    """The two sides of the innermost operation that starts at this call site."""
    for node in path.file.outward(path.frame.node):
        if isinstance(node, cst.BinaryOperation):
            return node.left, node.right
        if isinstance(node, cst.Comparison):
            return node.left, node.comparisons[0].comparator
        if isinstance(node, cst.Call) and node in path.frame.calls and len(node.args) > 1:
            return node.args[0].value, node.args[1].value
    return None


@repairs("loss-term-detached", "parameter-without-gradient")
def _keep_the_graph(mistake: Mistake) -> Candidates:
    call = mistake.path.frame.call("detach", "item")
    if call and (tensor := receiver(call)):
        may_freeze = mistake.finding.rule != "loss-term-detached" and mistake.run.given_gradients
        doubt = "the script may mean to freeze these layers" if may_freeze else ""
        yield Candidate([reduce_to(mistake.path.file, call, tensor)], doubt)


@repairs("graph-kept")
def _keep_numbers(mistake: Mistake) -> Candidates:
    script, run = mistake.script, mistake.run
    sums = (each for each in run.of(ev.Sum) if not each.consumed)
    holders, names = script.by_path([*sums, *run.of(ev.GraphHeld)]), set[str]()
    for path in script.by_path([*run.training, *run.of(ev.Loss)]):
        names |= bound_in(path.file, path.statement)
    for path in script.by_path(run.of(ev.Backward)):
        names |= variables_read(path.file, path.statement)
    for method in ("item", "detach"):
        for paths in ([mistake.path], holders):
            kept = {(each.file, node) for each in paths for node in _kept_tensors(each, names)}
            yield Candidate([rewrite_as(file, node, f"{{old}}.{method}()") for file, node in kept])


def _kept_tensors(path: CallPath, names: set[str]) -> list[cst.BaseExpression]:
    """The variables with a graph in what a statement adds to a total or a list, or all of that."""
    file, statement = path.file, path.statement
    value = getattr(statement, "value", None)
    if isinstance(statement, cst.Expr) and isinstance(value, cst.Call) and value.args:
        value = value.args[-1].value
    if not isinstance(value, cst.BaseExpression):
        return []
    wanted = names - set(dotted(updated_by(statement)))
    variables = [name for name in reads(file, value) if name.value in wanted]
    bare = [v for v in variables if not isinstance(file.parent(v), cst.Attribute | cst.Arg)]
    return [*bare] or ([] if isinstance(statement, cst.Assign) else [value])


@repairs("clip-without-parameters")
def _keep_the_parameters_in_a_list(mistake: Mistake) -> Candidates:
    path = mistake.path
    name = dotted(argument(first_call(path), "parameters", 0))[-1:]
    for found in m.findall(path.file.module, m.Assign(value=_GENERATOR)):
        if name and dotted(target_of(found))[-1:] == name:
            yield Candidate(
                [rewrite_as(path.file, cst.ensure_type(found, cst.Assign).value, "list({old})")]
            )


@repairs("parameter-not-optimized", "checkpoint-empty")
def _register_the_layers(mistake: Mistake) -> Candidates:
    file, function = mistake.path.file, mistake.path.frame.function
    attribute = m.Assign([m.AssignTarget(m.Attribute())], m.List() | m.ListComp())
    for statement in m.findall(function, attribute) if function else ():
        is_imported = file.scope_of(statement).get_qualified_names_for("nn")
        torch, imports = torch_at(file, statement)
        module, imports = ("nn", []) if is_imported else (f"{torch}.nn", imports)
        layers = cst.ensure_type(statement, cst.Assign).value
        template = cst.parse_expression(f"{module}.ModuleList()")
        yield Candidate(
            [*imports, replace(file, layers, template.with_changes(args=[cst.Arg(layers)]))]
        )


@repairs("checkpoint-aliased", "copy-is-the-model")
def _make_a_real_copy(mistake: Mistake) -> Candidates:
    file, statement = mistake.path.file, mistake.path.statement
    calls = calls_within(file, statement)
    if shallow := next((call for call in calls if imported_name(file, call) == "copy.copy"), None):
        yield Candidate(_renamed(file, shallow, "deepcopy"))
        return
    states = (call for call in calls if called_name(call) == "state_dict")
    whole = [call for call in states if not isinstance(file.parent(call), cst.Attribute)]
    kept = [statement.value] if not whole and isinstance(statement, cst.Assign) else [*whole]
    function = cst.parse_expression("copy.deepcopy")
    edits: list[Edit] = [replace(file, each, cst.Call(function, [cst.Arg(each)])) for each in kept]
    is_imported = bindings(file.scope_of(statement), "copy")
    yield Candidate(
        edits if is_imported or not edits else [add_import(file, "import copy"), *edits]
    )


@repairs("dropout-ignores-mode")
def _follow_the_modules_mode(mistake: Mistake) -> Candidates:
    file, frame = mistake.path.file, mistake.path.frame
    if not (frame.function and frame.function.params.params and frame.calls):
        return
    call, training = frame.calls[0], f"{frame.function.params.params[0].name.value}.training"
    if share := argument(call, "dropout_p"):
        yield Candidate([rewrite_as(file, share, f"{{old}} if {training} else 0.0")])
    elif called_name(call)[:1].isupper():
        yield Candidate([rewrite_as(file, call, f"{{old}}.train({training})")])
    else:
        yield Candidate([set_keyword(file, call, "training", training, 2)])


@repairs("evaluation-drops-rows")
def _keep_the_last_batch(mistake: Mistake) -> Candidates:
    for call in mistake.path.frame.calls[:1]:
        yield Candidate([drop_keyword(mistake.path.file, call, "drop_last")])


@repairs("plateau-wrong-direction")
def _set_the_plateaus_mode(mistake: Mistake) -> Candidates:
    mode = '"max"' if mistake.event(ev.ScheduleBuilt).wants == "min" else '"min"'
    for call in mistake.path.frame.calls[:1]:
        yield Candidate([set_keyword(mistake.path.file, call, "mode", mode, 1)])


@repairs("schedule-stalled")
def _step_with_no_argument(mistake: Mistake) -> Candidates:
    if call := mistake.path.frame.call("step"):
        yield Candidate([replace(mistake.path.file, call, call.with_changes(args=()))])


@repairs("optimizer-write-lost")
def _write_to_the_optimizers_own_groups(mistake: Mistake) -> Candidates:
    file, frame = mistake.path.file, mistake.path.frame
    for node in m.findall(frame.function or file.module, _GROUPS_OF_A_COPY):
        if optimizer := receiver(cst.ensure_type(node, cst.Subscript).value):
            yield Candidate([replace(file, node, from_template("{it}.param_groups", it=optimizer))])
