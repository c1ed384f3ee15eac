"""Mistakes in a model class, and in how the training loop calls it."""

from collections.abc import Callable, Iterable, Iterator, Sequence

import libcst as cst

from buglab.analysis.run import Run
from buglab.mutation.mutant import STEP_EXAMPLE, Change, Entry, example_from, remove_statement
from buglab.source.calls import (
    Definition,
    class_around,
    definition_of,
    executed,
    is_module_class,
    library_bases,
)
from buglab.source.dataflow import parameter_listing
from buglab.source.edits import (
    Edit,
    Insert,
    NotApplicable,
    Remove,
    drop_keyword,
    parse_line,
    replace,
    rewrite_as,
    set_keyword,
    torch_at,
)
from buglab.source.file import SourceFile, Statement, work_of
from buglab.source.script import (
    CallPath,
    Script,
    Span,
    block_around,
    distinct,
    first_call,
    grouped,
    path_to,
    sites_of,
    span_at,
)
from buglab.source.syntax import (
    argument,
    called_name,
    calls_within,
    dotted,
    dotted_name,
    imported_name,
    reads,
    receiver,
    unused_name,
)
from buglab.trace.events import Checkpoint, Conversion, Forward, OptimizerBuilt

_MODULE_METHODS = ("parameters", "named_parameters", "train", "eval", "state_dict")
_CONVERTING = ("to", "cuda", "type", "float", "double", "half", "bfloat16", "long")
# The functional dropouts whose `training` defaults to True.
_DROPOUTS = {f"torch.nn.functional.dropout{ending}" for ending in ("", "1d", "2d", "3d")}
# torch's own keywords.
_PADDING_MASKS = tuple(f"{of}key_padding_mask" for of in ("", "src_", "tgt_", "memory_"))
_CallTest = Callable[[SourceFile, cst.Call], bool]


def _in_model_classes(script: Script) -> Iterator[CallPath]:
    for path in executed(script):
        if is_module_class(script, class_around(path.file, path.statement)):
            yield path


def _stored_call(path: CallPath, kind: str) -> cst.Call | None:
    """The call in `self.name = nn.Kind(...)`."""
    match path.statement:
        case (
            cst.Assign(targets=[cst.AssignTarget(cst.Attribute()), *_], value=cst.Call() as call)
            | cst.AnnAssign(target=cst.Attribute(), value=cst.Call() as call)
        ):
            name = imported_name(path.file, call)
            return call if name.startswith("torch.nn.") and name.endswith(f".{kind}") else None
    return None


def _module_lists(script: Script) -> list[Span]:
    paths = (path for path in _in_model_classes(script) if _stored_call(path, "ModuleList"))
    return distinct(map(span_at, paths), "no model keeps an `nn.ModuleList` as an attribute")


def _plain_list(script: Script, span: Span) -> Change:
    call = _stored_call(span.path, "ModuleList")
    assert call is not None
    layers = call.args[0].value if call.args else cst.List([])
    if isinstance(layers, cst.GeneratorExp):
        layers = cst.ListComp(layers.elt, layers.for_in)
    if not isinstance(layers, cst.List | cst.ListComp):
        layers = cst.Call(cst.Name("list"), [cst.Arg(layers)])
    elif call.args and "\n" in span.file.code(call) and "\n" not in span.file.code(layers):
        inside = call.whitespace_before_args, call.args[0].whitespace_after_arg
        layers = layers.with_changes(
            lbracket=cst.LeftSquareBracket(inside[0]), rbracket=cst.RightSquareBracket(inside[1])
        )
    return Change([replace(span.file, call, layers)])


def _as_attribute(path: CallPath) -> cst.BaseSmallStatement | None:
    """The statement as a plain assignment, if it registers a buffer."""
    statement = path.statement
    if (buffer := _stored_call(path, "Buffer")) and buffer.args:
        assert isinstance(statement, cst.Assign | cst.AnnAssign)
        return statement.with_changes(value=_standing_alone(path, buffer.args[0].value))
    if not isinstance(statement, cst.Expr) or not isinstance(call := statement.value, cst.Call):
        return None
    owner = receiver(call)
    if called_name(call) != "register_buffer" or owner is None or len(call.args) < 2:
        return None
    name, tensor = (argument.value for argument in call.args[:2])
    if not isinstance(name, cst.SimpleString) or not name.raw_value.isidentifier():
        return None
    target = cst.AssignTarget(cst.Attribute(owner, cst.Name(name.raw_value)))
    return cst.Assign([target], _standing_alone(path, tensor), statement.semicolon)


def _standing_alone(path: CallPath, argument: cst.BaseExpression) -> cst.BaseExpression:
    """Put brackets around an argument whose line breaks needed those of its call."""
    try:
        compile(f"_ = {path.file.code(argument)}", "", "exec")
    except SyntaxError:
        return argument.with_changes(lpar=[cst.LeftParen()], rpar=[cst.RightParen()])
    return argument


def _buffers(script: Script) -> list[Span]:
    """Find registered buffers. All those of one constructor are one site."""
    paths = filter(_as_attribute, _in_model_classes(script))
    spans = grouped(paths, key=lambda path: path.frame.function)
    return distinct(spans, "no model class registers a buffer")


def _plain_attributes(script: Script, span: Span) -> Change:
    plain = {each: _as_attribute(span.path.at(each)) for each in span.statements}
    return Change([replace(span.file, old, new) for old, new in plain.items() if new])


def _never_moved_or_saved(run: Run) -> str | None:
    if any(conversion.changed for conversion in run.of(Conversion)):
        return None
    saves = any(checkpoint.action == "save" for checkpoint in run.of(Checkpoint))
    saved = "no checkpoint holds the buffer" if saves else "no checkpoint is saved"
    return f"the model never changes its device or dtype, and {saved}"


def _base_constructor(script: Script) -> list[Span]:
    """Find one `super().__init__()`, preferring a whole model's class to a layer's."""
    models = {model.name for model in script.run.trace.models}

    def is_part(path: CallPath) -> bool:
        owner = class_around(path.file, path.statement)
        return owner is None or owner.node.name.value not in models

    paths = sorted(filter(_calls_base_constructor, _in_model_classes(script)), key=is_part)
    if not paths:
        raise NotApplicable("the script defines no model class")
    return [span_at(paths[0])]


def _calls_base_constructor(path: CallPath) -> bool:
    call = path.statement.value if isinstance(path.statement, cst.Expr) else None
    base = receiver(call)
    return called_name(call) == "__init__" and (called_name(base) == "super" or bool(dotted(base)))


_NET_EXAMPLE = """
    class Net(nn.Module):
        def __init__(self, mean):
            super().__init__()
            self.register_buffer("mean", mean)
            self.layers = nn.ModuleList([nn.Linear(4, 4), nn.Linear(4, 4)])
            self.head = nn.Linear(4, 3)
        def forward(self, x):
            x = nn.functional.dropout(x, 0.1, training=self.training)
            return self.head(self.layers[1](self.layers[0](x - self.mean)))
    model = Net(torch.ones(4))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
"""
REGISTRATION = (
    Entry(
        "layers-in-plain-list",
        loops=("regression",),
        what="Layers are kept in a Python list, not in an `nn.ModuleList`.",
        why="A module does not look inside a list, so `parameters()`, `to()`, `train()` and "
        "`state_dict()` all miss those layers.",
        fix="Wrap the list in `nn.ModuleList`.",
        find=_module_lists,
        edit=_plain_list,
        example=example_from(
            _NET_EXAMPLE, {"ModuleList": "self.layers = [nn.Linear(4, 4), nn.Linear(4, 4)]"}
        ),
    ),
    Entry(
        "buffer-as-attribute",
        loops=("regression",),
        what="A model's buffers become plain tensor attributes.",
        why="`state_dict()` leaves a plain attribute out, and `to()` leaves it where it is.",
        fix="Use `register_buffer` for a tensor that belongs to the model and is not trained.",
        find=_buffers,
        edit=_plain_attributes,
        dormant=_never_moved_or_saved,
        example=example_from(_NET_EXAMPLE, {"register_buffer": "self.mean = mean"}),
    ),
    Entry(
        "super-init-missing",
        loops=("regression",),
        what="The model's constructor does not call `super().__init__()`.",
        why="`nn.Module.__init__` creates the dicts that register layers and parameters.",
        fix="Call `super().__init__()` before setting any attribute.",
        find=_base_constructor,
        edit=remove_statement,
        example=example_from(_NET_EXAMPLE, {"super()": ""}),
    ),
)


def _module_call(script: Script, path: CallPath) -> cst.Call | None:
    """The script's own call of a module. None if a library calls it, as `checkpoint` does."""
    call = first_call(path)
    if call is None or not (callee := dotted(call.func)) or callee[-1] == "forward":
        return None
    files = list(script.files.values())
    uses = ((file, name) for file in files for name in file.named(callee[-1]))
    return call if any(_shows_a_module(script, *use) for use in uses) else None


def _shows_a_module(script: Script, file: SourceFile, name: cst.Name) -> bool:
    """Whether this use of the name shows that it holds an `nn.Module`."""
    parent = file.parent(name)
    whole = parent if isinstance(parent, cst.Attribute) and parent.attr is name else name
    user = file.parent(whole)
    if isinstance(user, cst.Attribute):
        return user.attr.value in _MODULE_METHODS
    value = getattr(file.parent(user), "value", None)
    if not isinstance(user, cst.AssignTarget) or not isinstance(value, cst.Call):
        return False
    is_torchs = imported_name(file, value).startswith("torch.nn.")
    return is_torchs or is_module_class(script, definition_of(script, file, value.func))


def _model_calls(script: Script) -> list[Span]:
    """Find one training call for each model. Of several submodules, take the largest."""
    spans: dict[int, Span] = {}
    paths = script.by_path(script.run.training).items()
    for path, forwards in sorted(paths, key=lambda item: -item[1][0].params.bit_count()):
        if forwards[0].consumed and _module_call(script, path):
            spans.setdefault(forwards[0].model, span_at(path, forwards))
    return distinct(spans.values(), "the script itself calls no module for training")


def _call_forward(script: Script, span: Span) -> Change:
    call = _module_call(script, span.path)
    assert call is not None
    return Change([rewrite_as(span.file, call.func, "{old}.forward")])


def _conversions(statement: Statement) -> list[cst.BaseExpression]:
    """The calls of `x = x.to(...)`, or of `x, y = x.to(...), y.to(...)`."""
    if not isinstance(statement, cst.Assign) or len(statement.targets) > 1:
        return []
    targets, calls = (
        [item.value for item in side.elements] if isinstance(side, cst.Tuple) else [side]
        for side in (statement.targets[0].target, statement.value)
    )
    converts = len(targets) == len(calls) and all(map(_converts, calls, targets))
    return calls if converts else []


def _converts(call: cst.CSTNode, target: cst.CSTNode) -> bool:
    source = receiver(call)
    if source is None or called_name(call) not in _CONVERTING:
        return False
    return source.deep_equals(target) or _converts(source, target)


def _batch_conversions(script: Script) -> list[Span]:
    """Find `x = x.to(...)` in the training loop. All those in one block are one site."""
    forwards = script.by_path(script.run.training)
    paths = (
        path
        for path in executed(script)
        if _conversions(path.statement) and Conversion not in script.kinds_at(path.statement)
        if any(_feeds(path, forward) for forward in forwards)
    )
    return distinct(grouped(paths, block_around), "the training loop has no `x = x.to(...)`")


def _feeds(path: CallPath, forward: CallPath) -> bool:
    loops = path.shared_loops(forward)
    return bool(loops) and loops == path.loops and path.precedes(forward)


def _discard_results(script: Script, span: Span) -> Change:
    edits: list[Edit] = []
    for statement in span.statements:
        bare = [cst.Expr(call) for call in _conversions(statement)]
        if len(bare) == 1:
            edits.append(replace(span.file, statement, bare[0]))
        else:
            lines = [cst.SimpleStatementLine([each]) for each in bare]
            edits += [Remove(span.file, statement), Insert(span.file, statement, lines, after=True)]
    return Change(edits)


FORWARD_CALL = (
    Entry(
        "forward-called-directly",
        loops=("regression",),
        what="Training calls `model.forward(x)`, not `model(x)`.",
        why="A module's hooks are run by `__call__`, so a direct call of `forward` skips them.",
        fix="Call the module itself.",
        find=_model_calls,
        edit=_call_forward,
        # Skipping the hooks is all that the edit does, so no change means no hook that matters.
        dormant=lambda run: "the module has no hook that affects the run",
        example=example_from(STEP_EXAMPLE, {"criterion": "loss = criterion(model.forward(x), y)"}),
    ),
    Entry(
        "to-result-discarded",
        loops=("regression",),
        what="The batch is converted with `x.to(...)`, and the result is thrown away.",
        why="`Module.to` changes the module, but `Tensor.to` returns another tensor.",
        fix="Write `x = x.to(...)`.",
        find=_batch_conversions,
        edit=_discard_results,
        dormant=lambda run: "the batch needs no conversion to another device or dtype",
        example="""
             for x, y in loader:
            -    x = x.to("cpu", torch.float32)
            +    x.to("cpu", torch.float32)
                 optimizer.zero_grad()
                 criterion(model(x), y).backward()
                 optimizer.step()
        """,
    ),
)


def model_classes(script: Script) -> Iterator[Definition]:
    """The script's classes that are models, or that built parameters which ran in training."""
    trace = script.run.trace
    for cohort in trace.cohorts_in(trace.ran_in_train_mode):
        path = script.resolve(cohort.built_at)
        for frame in path.frames if path else ():
            if owner := class_around(frame.file, frame.node):
                yield owner
    for model in trace.models:
        for file in list(script.files.values()):
            parents = map(file.parent, file.named(model.name))
            yield from (
                Definition(file, each) for each in parents if isinstance(each, cst.ClassDef)
            )


def _calls_in_models(
    script: Script,
    is_wanted: _CallTest,
    missing: str,
    search_in: Callable[[Definition], Sequence[cst.CSTNode]] = lambda owner: [owner.node],
) -> list[Span]:
    """Find such calls in the script's model classes. All those of one class are one site."""
    spans = []
    for owner in dict.fromkeys(model_classes(script)):
        calls = _wanted_calls(owner.file, search_in(owner), is_wanted)
        spans += grouped((path_to(owner.file, call) for call in calls), key=lambda _: None)
    return distinct(spans, missing)


def _wanted_calls(
    file: SourceFile, code: Sequence[cst.CSTNode], is_wanted: _CallTest
) -> list[cst.Call]:
    calls = dict.fromkeys(call for node in code for call in calls_within(file, node))
    return [call for call in calls if is_wanted(file, call)]


def _each_call(
    is_wanted: _CallTest, edit: Callable[[SourceFile, cst.Call], Iterable[Edit]]
) -> Callable[[Script, Span], Change]:
    """An operator's `edit` that makes the same change to every such call of a site."""

    def edit_all(script: Script, span: Span) -> Change:
        calls = _wanted_calls(span.file, span.statements, is_wanted)
        return Change([each for call in calls for each in edit(span.file, call)])

    return edit_all


def _forward_methods(owner: Definition) -> list[cst.FunctionDef]:
    """`forward`, and the methods that it calls."""
    found = [forward] if (forward := owner.method("forward")) else []
    for method in found:
        own = [(each.name.value,) for each in method.params.params[:1]]
        called = (called_name(n) for n in owner.file.walk(method) if dotted(receiver(n)) in own)
        found += dict.fromkeys(m for m in map(owner.method, called) if m and m not in found)
    return found


def _dropouts(script: Script) -> list[Span]:
    missing = "no model that ran passes `training=` to a functional dropout"
    if not any(forward.dropout_on for forward in script.run.of(Forward)):
        raise NotApplicable(missing)
    return _calls_in_models(script, _is_dropout_with_flag, missing, search_in=_forward_methods)


def _is_dropout_with_flag(file: SourceFile, call: cst.Call) -> bool:
    flag = argument(call, "training", 2) if imported_name(file, call) in _DROPOUTS else None
    return flag is not None and dotted_name(flag) not in ("True", "False")


def _drop_training_flag(file: SourceFile, call: cst.Call) -> list[Edit]:
    if any(not each.keyword and not each.star for each in call.args[3:]):
        raise NotApplicable("a positional argument follows the dropout's `training`")
    return [drop_keyword(file, call, "training", 2)]


def _never_switched_off(run: Run) -> str | None:
    if any(forward.dropout_off for forward in run.of(Forward)):
        return None
    return "no dropout runs in eval mode"


def _is_triangular_mask(file: SourceFile, call: cst.Call) -> bool:
    return called_name(call) in ("triu", "tril")


def _raise_diagonal(file: SourceFile, call: cst.Call) -> list[Edit]:
    position = 1 if imported_name(file, call) in ("torch.triu", "torch.tril") else 0
    diagonal = argument(call, "diagonal", position) or cst.Integer("0")
    if not isinstance(diagonal, cst.Integer):
        raise NotApplicable("the mask's `diagonal` is not a literal number")
    return [set_keyword(file, call, "diagonal", str(diagonal.evaluated_value + 1), position)]


def _padding_masks(file: SourceFile, call: cst.Call) -> list[cst.BaseExpression]:
    masks = filter(None, (argument(call, keyword) for keyword in _PADDING_MASKS))
    return [mask for mask in masks if file.code(mask) != "None"]


def _has_padding_mask(file: SourceFile, call: cst.Call) -> bool:
    return bool(_padding_masks(file, call))


def _invert_padding_masks(file: SourceFile, call: cst.Call) -> Iterator[Edit]:
    for mask in _padding_masks(file, call):
        match mask:
            case cst.UnaryOperation(operator=cst.BitInvert(), expression=uninverted):
                yield replace(file, mask, uninverted)
            case _:
                yield rewrite_as(file, mask, "~{old}")


def _is_batch_first(file: SourceFile, call: cst.Call) -> bool:
    flag, name = argument(call, "batch_first"), imported_name(file, call)
    is_layer = name.startswith("torch.nn.") and not name.startswith("torch.nn.utils.")
    return is_layer and flag is not None and file.code(flag) == "True"


def _start_alike(script: Script, span: Span) -> Change:
    if (listing := parameter_listing(span.path)) is None:
        raise NotApplicable("the optimizer is not given a module's `parameters()`")
    file, statement = listing.path.file, listing.path.statement
    (torch, imports), name = torch_at(file, statement), unused_name(file, "weights")
    loop = f"for {name} in {file.code(listing.model)}.parameters():\n{file.module.default_indent}"
    line = parse_line(file, f"{loop}{torch}.nn.init.constant_({name}, 0.01)")
    return Change([*imports, Insert(file, statement, [line])])


def _custom_backwards(script: Script) -> list[Span]:
    spans = (
        span_at(path_to(file, work_of(method.body)[0]))
        for file in script.files_with(b"Function")
        for owner in {class_around(file, name) for name in file.named("backward")}
        if owner and (method := owner.method("backward"))
        if any(base.startswith("torch.autograd.") for base in library_bases(script, owner))
    )
    return distinct(spans, "the script defines no `autograd.Function`")


def _ignore_incoming_gradient(script: Script, span: Span) -> Change:
    file, method = span.file, span.path.frame.function
    if method is None or len(method.params.params) < 2:
        raise NotApplicable("`backward` has no parameter for the incoming gradient")
    torch, imports = torch_at(file, span.path.statement)
    uses = reads(file, method.body, method.params.params[1].name.value)
    return Change([*imports, *(rewrite_as(file, n, f"{torch}.ones_like({{old}})") for n in uses)])


_ATTENTION_EXAMPLE = """
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.attend = nn.TransformerEncoderLayer(2, 1, 4, batch_first=True)
        def forward(self, x):
            x, padding = x.view(-1, 2, 2), x[:, :2] == 0
            future = torch.ones(2, 2).triu(1).bool()
            return self.attend(x, future, src_key_padding_mask=padding).flatten(1)
    model = Net()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
"""
LAYERS = (
    Entry(
        "weights-start-alike",
        loops=("spiral",),
        what="Every parameter is initialised to the same constant.",
        why="A layer's units then get the same gradient, so they stay copies of each other.",
        fix="Initialise weights at random, as torch's layers do by default.",
        find=lambda script: sites_of(
            script, script.run.of(OptimizerBuilt)[:1], "no optimizer is built"
        ),
        edit=_start_alike,
        rule="units-all-alike",
        example="""
            +for weights in model.parameters():
            +    torch.nn.init.constant_(weights, 0.01)
             optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        """,
    ),
    Entry(
        "backward-without-chain-rule",
        loops=("tagger",),
        what="A custom `backward` ignores the gradient that it is given.",
        why="It returns its own derivative alone, so earlier layers learn nothing about the loss.",
        fix="Multiply by the incoming gradient, and test with `torch.autograd.gradcheck`.",
        find=_custom_backwards,
        edit=_ignore_incoming_gradient,
        rule="custom-backward-wrong",
        example="""
             class Double(torch.autograd.Function):
                 forward = staticmethod(lambda ctx, x: 2 * x)
                 @staticmethod
                 def backward(ctx, gradient):
            -        return 2 * gradient
            +        return 2 * torch.ones_like(gradient)
             Double.apply(model(loader[0][0])).sum().backward()
        """,
    ),
    Entry(
        "dropout-without-training-flag",
        loops=("accumulation",),
        what="`F.dropout` is called without `training=self.training`.",
        why="Its `training` defaults to true, so `eval()` does not switch it off.",
        fix="Pass `training=self.training`, or use an `nn.Dropout` layer.",
        find=_dropouts,
        edit=_each_call(_is_dropout_with_flag, _drop_training_flag),
        dormant=_never_switched_off,
        example=example_from(_NET_EXAMPLE, {"dropout": "x = nn.functional.dropout(x, 0.1)"}),
    ),
    Entry(
        "causal-mask-late",
        loops=("transformer",),
        what="The diagonal of the causal mask is off by one.",
        why="Each position can attend to the next one, which holds its target.",
        fix="Mask everything above the diagonal, with `triu(1)` or `tril()`.",
        find=lambda script: _calls_in_models(
            script, _is_triangular_mask, "no model builds a triangular mask"
        ),
        edit=_each_call(_is_triangular_mask, _raise_diagonal),
        rule="future-tokens-seen",
        example=example_from(
            _ATTENTION_EXAMPLE, {"triu": "future = torch.ones(2, 2).triu(2).bool()"}
        ),
    ),
    Entry(
        "padding-mask-inverted",
        loops=("transformer",),
        what="Attention's `key_padding_mask` is inverted.",
        why="In `key_padding_mask`, True means ignore, so the model attends only to padding.",
        fix="Pass a mask that is true on the padding.",
        find=lambda script: _calls_in_models(
            script, _has_padding_mask, "no model passes a padding mask to torch's attention"
        ),
        edit=_each_call(_has_padding_mask, _invert_padding_masks),
        rule="padding-has-effect",
        example=example_from(
            _ATTENTION_EXAMPLE,
            {"return": "return self.attend(x, future, src_key_padding_mask=~padding).flatten(1)"},
        ),
    ),
    Entry(
        "batch-first-missing",
        loops=("recurrent",),
        what="A recurrent or attention layer is built without `batch_first=True`.",
        why="It then treats the batch axis as time, and mixes examples instead of following "
        "each sequence. The output's shape does not change.",
        fix="Pass `batch_first=True`, or transpose the input.",
        find=lambda script: _calls_in_models(
            script, _is_batch_first, "no model builds a layer with `batch_first=True`"
        ),
        edit=_each_call(
            _is_batch_first, lambda file, call: [drop_keyword(file, call, "batch_first")]
        ),
        rule="rows-mixed",
        example=example_from(
            _ATTENTION_EXAMPLE, {"batch_first": "self.attend = nn.TransformerEncoderLayer(2, 1, 4)"}
        ),
    ),
)
