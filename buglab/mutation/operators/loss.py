"""Mistakes in what the loss is given: its predictions, its targets and its terms."""

from collections.abc import Callable

import libcst as cst

from buglab.mutation.mutant import Change, Entry
from buglab.source.edits import (
    Insert,
    NotApplicable,
    drop_keyword,
    parse_line,
    reduce_to,
    replace,
    rewrite_as,
    set_keyword,
    torch_at,
)
from buglab.source.script import CallPath, Script, Span, distinct, first_call, sites_of, span_at
from buglab.source.syntax import (
    argument,
    called_name,
    calls_within,
    imported_name,
    is_addition,
    latest_value,
    receiver,
)
from buglab.trace.events import Forward, Loss, Sum, TargetRows, TokenTargets

_ELEMENTWISE = (
    *("mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss", "poisson_nll_loss"),
    *("binary_cross_entropy", "binary_cross_entropy_with_logits"),
)
_DROPS_A_COLUMN = ("squeeze(1)", "squeeze(-1)")
_FLATTENS = ("squeeze()", "flatten()", "ravel()", "view(-1)", "reshape(-1)")
_MAKES_A_COLUMN = ("unsqueeze(1)", "unsqueeze(-1)", "view(-1,1)", "reshape(-1,1)")


def _loss_call(script: Script, span: Span) -> tuple[cst.Call, cst.BaseExpression]:
    """The script's own call of the loss, and the targets that it passes."""
    frame = span.path.frame
    if any(path.frame == frame for path in script.by_path(script.run.of(Forward))):
        raise NotApplicable("the loss is computed inside a library's model")
    for call in frame.calls:
        if target := argument(call, "target", 1):
            return call, target
    raise NotApplicable("the call of the loss has no separate argument for the targets")


def _cross_entropies(script: Script) -> list[Span]:
    losses = (e for e in script.run.of(Loss) if e.function == "cross_entropy" and e.consumed)
    return sites_of(script, losses, "training does not use a cross-entropy loss")


def _softmax(script: Script, span: Span) -> Change:
    if any(loss.input_kind == "probabilities" for loss in span.of(Loss)):
        raise NotApplicable("the loss is already given probabilities")
    return Change([rewrite_as(span.file, _predictions(script, span), "{old}.softmax(dim=1)")])


def _predictions(script: Script, span: Span) -> cst.BaseExpression:
    if (predictions := argument(_loss_call(script, span)[0], "input", 0)) is None:
        raise NotApplicable("the call of the loss has no separate argument for the logits")
    return predictions


def _logits_variable(script: Script, span: Span) -> str:
    if not isinstance(name := _predictions(script, span), cst.Name):
        raise NotApplicable("no variable holds the logits")
    return name.value


def _edit_data(script: Script, span: Span) -> Change:
    line = parse_line(span.file, f"{_logits_variable(script, span)}.data.mul_(2)")
    return Change([Insert(span.file, span.path.statement, [line])])


def _add_constant_term(script: Script, span: Span) -> Change:
    template = f"({{old}} + {_logits_variable(script, span)}.softmax(dim=1).mean())"
    return Change([rewrite_as(span.file, _loss_call(script, span)[0], template)])


def _last_term(path: CallPath) -> cst.BaseExpression | None:
    """The `c` of `a + b + c`. The trace gives all of these additions the same column."""
    file, statement, node = path.file, path.statement, path.frame.node
    if isinstance(statement, cst.AugAssign) and not file.holds(statement.value, node):
        return statement.value if isinstance(statement.operator, cst.AddAssign) else None
    term = None
    for outer in file.outward(node):
        if is_addition(outer):
            term = outer.right if file.start(outer) == file.start(node) else term
    return term


def _sums(script: Script) -> list[Span]:
    spans = (
        span_at(path, sums)
        for path, sums in script.by_path(script.run.of(Sum)).items()
        # If one side is a constant, detaching the other would leave no gradient at all.
        if any(each.in_loss for each in sums) and all(each.constant is None for each in sums)
        if _last_term(path) is not None
    )
    return distinct(spans, "no statement adds two terms of the loss")


def _detach(script: Script, span: Span) -> Change:
    term = _last_term(span.path)
    assert term is not None
    return Change([rewrite_as(span.file, term, "{old}.detach()")])


def _drop_term(script: Script, span: Span) -> Change:
    term = _last_term(span.path)
    if term is None or not is_addition(whole := span.file.parent(term)):
        raise NotApplicable("the term is added by a statement of its own")
    return Change([reduce_to(span.file, whole, whole.left)])


def _squared_errors(script: Script) -> list[Span]:
    losses = (e for e in script.run.of(Loss) if e.consumed and e.function == "mse_loss")
    return sites_of(script, losses, "training does not use torch's squared error")


def _elementwise_losses(script: Script) -> list[Span]:
    losses = (e for e in script.run.of(Loss) if e.consumed and e.function in _ELEMENTWISE)
    return sites_of(script, losses, "training calls none of torch's elementwise loss functions")


def _broadcast(script: Script, span: Span) -> Change:
    call = first_call(span.path)
    pair = [arg.value for arg in call.args[:2] if not arg.star and not arg.keyword] if call else []
    if len(pair) < 2:
        raise NotApplicable("the loss's predictions and targets are not positional arguments")
    predictions, targets = pair
    is_single = _one_value_per_row(script, span)
    flattening = _DROPS_A_COLUMN + (_FLATTENS if is_single else ())
    for operand, methods in ((predictions, flattening), (targets, _MAKES_A_COLUMN)):
        value = latest_value(span.file, operand) if isinstance(operand, cst.Name) else operand
        if value and (source := receiver(value)) and _method_of(span, value) in methods:
            return Change([replace(span.file, value, source)])
    if not is_single:
        raise NotApplicable("the model does not predict one value for each row")
    as_column = rewrite_as(span.file, predictions, "{old}.reshape(-1, 1)")
    return Change([as_column, rewrite_as(span.file, targets, "{old}.reshape(-1)")])


def _one_value_per_row(script: Script, span: Span) -> bool:
    loss = span.of(Loss)[0]
    forward = next((each for each in script.before(loss, Forward) if each.consumed), None)
    return bool(forward and forward.outputs and forward.outputs[1] == loss.rows > 1)


def _method_of(span: Span, call: cst.BaseExpression) -> str:
    arguments = (span.file.code(each.value) for each in getattr(call, "args", ()))
    return f"{called_name(call)}({','.join(arguments)})"


def _trained_tokens(script: Script) -> list[TokenTargets]:
    trained = {id(loss.stack) for loss in script.run.of(Loss) if loss.consumed}
    return [call for call in script.run.of(TokenTargets) if id(call.stack) in trained]


def _next_token_losses(script: Script) -> list[Span]:
    calls = (call for call in _trained_tokens(script) if call.offset == 1 and call.adjacent)
    return sites_of(script, calls, "no loss predicts the next token of batch-first sequences")


def _padded_losses(script: Script) -> list[Span]:
    calls = (call for call in _trained_tokens(script) if call.padded and not call.padded_counted)
    return sites_of(script, calls, "no loss ignores padding")


def _row_losses(script: Script) -> list[Span]:
    of_tokens = {id(call.stack) for call in _trained_tokens(script) if call.offset is not None}
    trained = {id(loss.stack) for loss in script.run.of(Loss) if loss.consumed} - of_tokens
    calls = (call for call in script.run.of(TargetRows) if id(call.stack) in trained)
    return sites_of(script, calls, "no loss has a target for each row")


def _rewrite_targets(template: str) -> Callable[[Script, Span], Change]:
    def edit(script: Script, span: Span) -> Change:
        _, targets = _loss_call(script, span)
        return Change([rewrite_as(span.file, targets, template)])

    return edit


def _count_padding(script: Script, span: Span) -> Change:
    call, targets = _loss_call(script, span)
    seen = span.of(TokenTargets)[0]
    if seen.ignore_index < 0:
        method = f"masked_fill({{old}}.lt(0), {seen.pad})" if seen.pad else "clamp(min=0)"
        return Change([rewrite_as(span.file, targets, "{old}." + method)])
    if argument(call, "ignore_index") is None:
        raise NotApplicable("`ignore_index` is not given in the call of the loss")
    return Change([drop_keyword(span.file, call, "ignore_index")])


def _average_over_padding(script: Script, span: Span) -> Change:
    call, targets = _loss_call(script, span)
    if argument(call, "reduction") is not None:
        raise NotApplicable("the script reduces the loss in its own way")
    if imported_name(span.file, call).startswith("torch.nn.functional."):
        each_position = set_keyword(span.file, call, "reduction", '"none"')
        return Change([each_position, rewrite_as(span.file, call, "{old}.mean()")])
    share = f"{{targets}}.ne({span.of(TokenTargets)[0].ignore_index}).float().mean()"
    return Change([rewrite_as(span.file, call, f"({{old}} * {share})", targets=targets)])


def _shuffle_separately(script: Script, span: Span) -> Change:
    predictions, targets = _predictions(script, span), _loss_call(script, span)[1]
    output = isinstance(predictions, cst.Name) and latest_value(span.file, predictions)
    models = set(map(first_call, script.by_path(script.run.training)))
    call = next((c for c in calls_within(span.file, output or predictions) if c in models), None)
    if call is None or len(call.args) != 1:
        raise NotApplicable("the loss is not given the output of a model that has one input")
    torch, imports = torch_at(span.file, call)
    shuffled = f"{{old}}[{torch}.randperm(len({{old}}))]"
    sides = call.args[0].value, targets
    return Change([*imports, *(rewrite_as(span.file, side, shuffled) for side in sides)])


def _next_token_example(before: str, after: str) -> str:
    return f"""
         tokens = torch.randint(1, 9, (8, 12)) * (torch.arange(12) < torch.arange(4, 12)[:, None])
         model = nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 9))
         optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
         logits, labels = model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten()
        -nn.functional.cross_entropy(logits, {before}).backward()
        +nn.functional.cross_entropy(logits, {after}).backward()
         optimizer.step()
    """


def _rows_example(after: str) -> str:
    return f"""
         model = nn.Linear(4, 3)
         optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
         for x, y in loader:
        -    criterion(model(x), y).backward()
        +    criterion({after}).backward()
             optimizer.step()
    """


def _loss_example(before: str, *after: str) -> str:
    added = "".join(f"+    {line}\n" for line in after)
    start = " for x, y in loader:\n     out = model(x)\n     penalty = out.square().mean()\n"
    return f"{start}-    {before}\n{added}     loss.backward()\n     optimizer.step()\n"


_PLAIN_LOSS = "loss = criterion(out, y)"
ENTRIES = (
    Entry(
        "softmax-before-loss",
        loops=("onecycle",),
        what="The cross-entropy of the training step is given probabilities, not logits.",
        why=(
            "Cross-entropy applies a softmax itself. After two, the loss cannot come near zero, "
            "and a confident mistake has almost no gradient."
        ),
        fix="Pass the logits. Apply `softmax` only where probabilities are reported.",
        find=_cross_entropies,
        edit=_softmax,
        example=_loss_example(_PLAIN_LOSS, "loss = criterion(out.softmax(dim=1), y)"),
    ),
    Entry(
        "loss-term-detached",
        loops=("accumulation",),
        what="The last term of the loss is detached from its graph.",
        why="The term still counts in the loss that is printed, but it gives no gradient.",
        fix="Add the term as a tensor with its graph. Detach only the copy that is logged.",
        find=_sums,
        edit=_detach,
        example=_loss_example(f"{_PLAIN_LOSS} + penalty", f"{_PLAIN_LOSS} + penalty.detach()"),
    ),
    Entry(
        "loss-term-dropped",
        loops=("accumulation",),
        what="The last term of the loss is still computed, but is not added.",
        why="Nothing reads the term, so it has no effect on training.",
        fix="Add the term to the loss.",
        find=_sums,
        edit=_drop_term,
        rule="result-unused",
        example=_loss_example(f"{_PLAIN_LOSS} + penalty", _PLAIN_LOSS),
    ),
    Entry(
        "loss-term-constant",
        loops=("accumulation",),
        what="The loss gains a term that is the mean of all the predicted probabilities.",
        why="Each row's probabilities add up to 1, so no weights can change the term.",
        fix="Average over the rows only, and then apply a penalty to the result.",
        find=_cross_entropies,
        edit=_add_constant_term,
        rule="loss-term-constant",
        example=_loss_example(
            _PLAIN_LOSS, "loss = (criterion(out, y) + out.softmax(dim=1).mean())"
        ),
    ),
    Entry(
        "logits-scaled-through-data",
        loops=("accumulation",),
        what="The logits are doubled in place, through `.data`.",
        why="Autograd does not see the edit, so the gradient is that of another function.",
        fix="Scale the tensor itself: `logits = 2 * logits`.",
        find=_cross_entropies,
        edit=_edit_data,
        rule="gradient-not-the-slope",
        example=_loss_example(_PLAIN_LOSS, "out.data.mul_(2)", _PLAIN_LOSS),
    ),
    Entry(
        "sigmoid-before-squared-error",
        loops=("regression",),
        what="A regression's predictions go through a sigmoid on their way to the loss.",
        why="They then lie between 0 and 1, and no weights can reach the targets beyond that.",
        fix="Leave a regression's last layer without an activation.",
        find=_squared_errors,
        edit=lambda script, span: Change(
            [rewrite_as(span.file, _predictions(script, span), "{old}.sigmoid()")]
        ),
        rule="targets-out-of-reach",
        example=_loss_example(
            "loss = nn.functional.mse_loss(out, x[:, :3])",
            "loss = nn.functional.mse_loss(out.sigmoid(), x[:, :3])",
        ),
    ),
    Entry(
        "target-broadcast",
        loops=("regression",),
        what="The loss compares predictions of shape (N, 1) with targets of shape (N,).",
        why="The two broadcast to (N, N), which compares each prediction with every target. The "
        "loss is then lowest for a constant prediction.",
        fix="Give both the same shape, with `squeeze(1)` on the predictions.",
        find=_elementwise_losses,
        edit=_broadcast,
        rule="loss-broadcast",
        example="""
             model = nn.Linear(4, 1)
             optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
             for x, y in loader:
                 optimizer.zero_grad()
            -    loss = nn.functional.mse_loss(model(x).squeeze(1), y.float())
            +    loss = nn.functional.mse_loss(model(x), y.float())
                 loss.backward()
                 optimizer.step()
        """,
    ),
    Entry(
        "labels-shifted-twice",
        loops=("transformer",),
        what="The labels of a next-token loss are shifted once more.",
        why="Each position is trained to predict the token after the next.",
        fix="Shift once. A model that shifts its own labels takes them unshifted.",
        find=_next_token_losses,
        edit=_rewrite_targets("{old}.roll(-1)"),
        example=_next_token_example("labels", "labels.roll(-1)"),
    ),
    Entry(
        "labels-unshifted",
        loops=("transformer",),
        what="The labels of a next-token loss are not shifted.",
        why="Each position is trained to predict the token that it was given.",
        fix="Make each label the token after the input's.",
        find=_next_token_losses,
        edit=_rewrite_targets("{old}.roll(1)"),
        rule="targets-in-inputs",
        example=_next_token_example("labels", "labels.roll(1)"),
    ),
    Entry(
        "padding-not-ignored",
        loops=("transformer",),
        what="Padding tokens count in the training loss.",
        why="Padding is trivial to predict, and takes its share of the loss from the real tokens.",
        fix="Set the labels of padding to the loss's `ignore_index`.",
        find=_padded_losses,
        edit=_count_padding,
        example=_next_token_example("labels, ignore_index=0", "labels"),
    ),
    Entry(
        "loss-averaged-over-padding",
        loops=("tagger",),
        what="The loss ignores padding, but is divided by all positions, padding included.",
        why="A batch's loss and gradient shrink with the padding that its longest row causes.",
        fix="Divide by the number of targets that are not ignored.",
        find=_padded_losses,
        edit=_average_over_padding,
        rule="loss-depends-on-padding",
        example=_next_token_example(
            "labels, ignore_index=0", 'labels, ignore_index=0, reduction="none").mean('
        ),
    ),
    Entry(
        "shuffled-separately",
        loops=("onecycle",),
        what="A batch's inputs and its targets are each shuffled with a `randperm` of their own.",
        why="The two draws differ, so each input is paired with another row's target.",
        fix="Draw one permutation, and index both with it.",
        find=_row_losses,
        edit=_shuffle_separately,
        rule="targets-shuffled-apart",
        example=_rows_example("model(x[torch.randperm(len(x))]), y[torch.randperm(len(y))]"),
    ),
    Entry(
        "targets-in-another-order",
        loops=("onecycle",),
        what="The targets of each training batch are reversed.",
        why="Each input is paired with another row's target, as after two separate shuffles.",
        fix="Index the inputs and the targets with the same permutation.",
        find=_row_losses,
        edit=_rewrite_targets("{old}.flip(0)"),
        example=_rows_example("model(x), y.flip(0)"),
    ),
)
