"""Candidate edits that change one call or expression: an argument, an axis, a copy."""

from collections.abc import Iterator

import libcst as cst
from libcst import matchers as m

from buglab.fixing.mistake import Candidates, Mistake, repairs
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
from buglab.source.script import CallPath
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
    call = path.frame.calls[0] if path.frame.calls else None
    predictions, targets = argument(call, "input", 0), argument(call, "target", 1)
    if loss.input_kind == "swapped" and predictions and targets:
        yield [replace(path.file, predictions, targets), replace(path.file, targets, predictions)]
    elif loss.input_kind == "unnormalised" and predictions:
        yield [rewrite_as(path.file, predictions, "{old}.log_softmax(dim=1)")]
    elif loss.input_kind == "probabilities" and loss.function in ("nll_loss", "kl_div"):
        for file, each in _calls(mistake, "softmax", "Softmax"):
            yield _renamed(file, each, "log_softmax" if _operand(file, each) else "LogSoftmax")
    elif loss.input_kind in ("probabilities", "sigmoid") and not _has_a_threshold(mistake):
        for file, each in _calls(mistake, *_SQUASHES):
            if (logits := _operand(file, each)) is not None:
                yield [reduce_to(file, each, logits)]
            elif edits := _renamed(file, each, "Identity"):
                yield [*edits, Alter(file, each, lambda old: old.with_changes(args=()))]


def _has_a_threshold(mistake: Mistake) -> bool:
    """Whether the script may cut a probability at 0.5, which would be wrong for a logit."""
    fraction = m.Float(m.MatchIfTrue(lambda text: 0 < float(text) < 1))
    cut = m.ComparisonTarget(comparator=fraction) | m.Call(m.Attribute(attr=m.Name("round")))
    is_sigmoid = mistake.event(ev.Loss).input_kind == "sigmoid"
    return is_sigmoid and any(m.findall(f.module, cut) for f in mistake.script.files_with(b""))


@repairs("wrong-loss-input", "rows-mixed", "future-tokens-seen", "padding-has-effect")
def _normalise_over_another_axis(mistake: Mistake) -> Candidates:
    is_about_the_loss = mistake.finding.rule == "wrong-loss-input"
    if is_about_the_loss and mistake.event(ev.Loss).input_kind != "wrong-axis":
        return
    for file, call in _calls(mistake, *_SOFTMAXES):
        position = int(_operand(file, call) not in (None, receiver(call)))
        yield from ([set_keyword(file, call, "dim", axis, position)] for axis in ("-1", "1"))


@repairs("rows-mixed")
def _set_batch_first(mistake: Mistake) -> Candidates:
    layers = _calls(mistake, *_SEQUENCE_LAYERS)
    for value in ("True", "False"):
        edits = [
            set_keyword(file, call, "batch_first", value)
            for file, call in layers
            if (dotted(argument(call, "batch_first")) or ("False",)) != (value,)
        ]
        yield edits
        yield from ([edit] for edit in edits)


@repairs("loss-broadcast")
def _give_both_sides_one_shape(mistake: Mistake) -> Candidates:
    pairs = [(path.file, pair) for path in mistake.paths for pair in _operand_pairs(path)]
    for template in ("{old}.squeeze(-1)", "{old}.reshape(-1, 1)"):
        for side in (0, 1):
            yield [rewrite_as(file, pair[side], template) for file, pair in pairs]


def _operand_pairs(path: CallPath) -> Iterator[tuple[cst.BaseExpression, cst.BaseExpression]]:
    """The two sides of the innermost operation that starts at this place, if there is one."""
    for node in path.file.outward(path.frame.node):
        if isinstance(node, cst.BinaryOperation):
            yield node.left, node.right
        elif isinstance(node, cst.Comparison):
            yield node.left, node.comparisons[0].comparator
        elif isinstance(node, cst.Call) and node in path.frame.calls and len(node.args) > 1:
            yield node.args[0].value, node.args[1].value
        else:
            continue
        return


@repairs("loss-term-detached", "parameter-without-gradient")
def _keep_the_graph(mistake: Mistake) -> Candidates:
    call = mistake.path.frame.call("detach", "item")
    if call and (tensor := receiver(call)):
        yield [reduce_to(mistake.path.file, call, tensor)]


@repairs("graph-kept")
def _keep_numbers(mistake: Mistake) -> Candidates:
    script, run = mistake.script, mistake.run
    holders = script.by_path(
        [*(e for e in run.of(ev.Sum) if not e.consumed), *run.of(ev.GraphHeld)]
    )
    outputs = script.by_path([*run.training, *run.of(ev.Loss)])
    names = set().union(
        *(bound_in(each.file, each.statement) for each in outputs),
        *(
            variables_read(each.file, each.statement)
            for each in script.by_path(run.of(ev.Backward))
        ),
    )
    for method in ("item", "detach"):
        for paths in ([mistake.path], holders):
            kept = {(each.file, node) for each in paths for node in _kept_tensors(each, names)}
            yield [rewrite_as(file, node, f"{{old}}.{method}()") for file, node in kept]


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
    name = dotted(argument(next(iter(path.frame.calls), None), "parameters", 0))[-1:]
    for found in m.findall(path.file.module, m.Assign(value=_GENERATOR)):
        if name and dotted(target_of(found))[-1:] == name:
            yield [rewrite_as(path.file, cst.ensure_type(found, cst.Assign).value, "list({old})")]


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
        yield [*imports, replace(file, layers, template.with_changes(args=[cst.Arg(layers)]))]


@repairs("checkpoint-aliased", "copy-is-the-model")
def _make_a_real_copy(mistake: Mistake) -> Candidates:
    file, statement = mistake.path.file, mistake.path.statement
    calls = calls_within(file, statement)
    if shallow := next((call for call in calls if imported_name(file, call) == "copy.copy"), None):
        yield _renamed(file, shallow, "deepcopy")
        return
    states = (call for call in calls if called_name(call) == "state_dict")
    kept: list[cst.BaseExpression] = [
        call for call in states if not isinstance(file.parent(call), cst.Attribute)
    ]
    if not kept and isinstance(statement, cst.Assign):
        kept = [statement.value]
    imports = (
        [] if bindings(file.scope_of(statement), "copy") else [add_import(file, "import copy")]
    )
    function = cst.parse_expression("copy.deepcopy")
    if kept:
        yield [*imports, *(replace(file, e, cst.Call(function, [cst.Arg(e)])) for e in kept)]


@repairs("dropout-ignores-mode")
def _follow_the_modules_mode(mistake: Mistake) -> Candidates:
    file, frame = mistake.path.file, mistake.path.frame
    if not (frame.function and frame.function.params.params and frame.calls):
        return
    call, training = frame.calls[0], f"{frame.function.params.params[0].name.value}.training"
    if share := argument(call, "dropout_p"):
        yield [rewrite_as(file, share, f"{{old}} if {training} else 0.0")]
    elif called_name(call)[:1].isupper():
        yield [rewrite_as(file, call, f"{{old}}.train({training})")]
    else:
        yield [set_keyword(file, call, "training", training, 2)]


@repairs("evaluation-drops-rows")
def _keep_the_last_batch(mistake: Mistake) -> Candidates:
    for call in mistake.path.frame.calls[:1]:
        yield [drop_keyword(mistake.path.file, call, "drop_last")]


@repairs("plateau-wrong-direction")
def _set_the_plateaus_mode(mistake: Mistake) -> Candidates:
    mode = '"max"' if mistake.event(ev.ScheduleBuilt).wants == "min" else '"min"'
    for call in mistake.path.frame.calls[:1]:
        yield [set_keyword(mistake.path.file, call, "mode", mode, 1)]


@repairs("schedule-stalled")
def _step_with_no_argument(mistake: Mistake) -> Candidates:
    if call := mistake.path.frame.call("step"):
        yield [replace(mistake.path.file, call, call.with_changes(args=()))]


@repairs("optimizer-write-lost")
def _write_to_the_optimizers_own_groups(mistake: Mistake) -> Candidates:
    file, frame = mistake.path.file, mistake.path.frame
    for node in m.findall(frame.function or file.module, _GROUPS_OF_A_COPY):
        if optimizer := receiver(cst.ensure_type(node, cst.Subscript).value):
            yield [replace(file, node, from_template("{it}.param_groups", it=optimizer))]
