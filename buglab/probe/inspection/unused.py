"""Everything counts: the results and layers that the script prepares have some effect.

The tape shows that nothing read a result in a few updates. The script's bytecode then shows that
nothing could, in a later update or through NumPy: no line uses the variable that holds it.
"""

import dis
import functools
import inspect
import itertools
import linecache
import re
import sys
from collections import defaultdict
from collections.abc import Iterator
from types import CodeType
from typing import Any

import torch
from torch import nn

from buglab.probe.context import Context
from buglab.probe.frames import reachable, subclasses
from buglab.probe.inspection.experiment import Scene, When, experiment
from buglab.probe.inspection.tape import MOVES, Measure, Operation, Value, ancestors, same_line
from buglab.probe.recorder import WRAPPER_FILE, outward
from buglab.trace.experiments import Evidence, Experiment
from buglab.trace.sites import Stack

_MODULE_CALL = nn.Module._call_impl.__code__
# What may lie between the script and an operator in a call that has no purpose but its result.
_PURE_CALLS = re.compile(
    r"/torch/(nn/functional|functional|_tensor|_jit_internal)\.py:"
    r"|/torch/nn/modules/.*(forward|_call_impl)$"
)
_SPLITS = ("split", "split_with_sizes", "unbind")
_STEP_FUNCTIONS = ("round", "floor", "ceil", "trunc", "sign", "sgn")
_ENDS_AN_EXPRESSION = re.compile("STORE|POP|CALL|RETURN|YIELD|JUMP|UNPACK|APPEND")


@Measure
def _dropped(
    context: Context, operation: Operation, args: Any, result: Any
) -> tuple[str, bool, bool] | None:
    """For a dropped result: its variable, if a module is running, and if gradients are on."""
    frames = context.recorder.stacks.user_frames() if operation.outputs else ()
    if not frames or (name := _dead_variable(frames[0].f_code, frames[0].f_lasti)) is None:
        return None
    calls = list(outward(sys._getframe()))
    dispatch = max(n for n, each in enumerate(calls) if each.f_code.co_name == "__torch_dispatch__")
    user = calls.index(frames[0])
    for frame in calls[dispatch + 1 : user]:
        where = f"{frame.f_code.co_filename}:{frame.f_code.co_name}"
        if not (_PURE_CALLS.search(where) or _is_plumbing(frame.f_code.co_filename)):
            return None
    return name, any(each.f_code is _MODULE_CALL for each in calls[user:]), torch.is_grad_enabled()


def _is_plumbing(filename: str) -> bool:
    return filename == WRAPPER_FILE or filename.endswith(("/_compile.py", "/eval_frame.py"))


@functools.cache
def _dead_variable(code: CodeType, offset: int) -> str | None:
    """The never-read variable that takes this instruction's result, or "" if nothing takes it."""
    steps = _steps_of(code)
    following = [each for each in steps if each[0] > offset]
    if any(at <= offset and kind == "PRECALL" for at, kind, _ in steps[: -len(following)][-1:]):
        del following[0]  # Python 3.11 may make a call one instruction early
    if following and following[0][1] == "POP_TOP":
        return ""
    rest = list(
        itertools.dropwhile(lambda each: not _ENDS_AN_EXPRESSION.search(each[1]), following)
    )
    if rest and rest[0][1] == "UNPACK_SEQUENCE":
        del rest[0]
    for index, (_, _, name) in enumerate(itertools.takewhile(lambda e: e[1] == "STORE", rest)):
        later = (kind for _, kind, other in rest[index + 1 :] if other == name or "JUMP" in kind)
        is_read = any(step[1:] == ("LOAD", name) for step in steps)
        is_dead = not is_read or next(later, None) == "STORE"
        is_shared = any(name in _names_in(each) for each in code.co_consts)
        if is_dead and not is_shared and not name.startswith("_"):
            return name
    return None


@functools.cache
def _steps_of(code: CodeType) -> list[tuple[int, str, str]]:
    """Its instructions, with each use of a variable as a plain LOAD or STORE."""
    steps = []
    for each in dis.get_instructions(code):
        if kinds := re.findall("(LOAD|STORE)_(?:FAST|NAME)", each.opname):
            names = each.argval if isinstance(each.argval, tuple) else (each.argval,)
            steps += [(each.offset, kind, name) for kind, name in zip(kinds, names, strict=True)]
        else:
            steps.append((each.offset, "JUMP" if each.opname == "FOR_ITER" else each.opname, ""))
    return steps


def _names_in(code: object) -> set[str]:
    if not isinstance(code, CodeType):
        return set()
    return set(code.co_names).union(*map(_names_in, code.co_consts))


@experiment(Experiment.UNUSED, When.UPDATE)
def unused(scene: Scene) -> Iterator[Evidence]:
    yield from _unused_results(scene)
    yield from _unused_averages(scene)
    yield from _unused_layers(scene)
    yield from _used_without_gradient(scene)
    yield from _behind_step_functions(scene)
    yield from _ignored_arguments(scene)


def _used_without_gradient(scene: Scene) -> Iterator[Evidence]:
    """Show that the loss depends on a parameter that no gradient reaches, so its graph is cut."""
    context = scene.context
    idle = context.parameters.among(context.updates.in_optimizers & ~context.gradients.ever_reached)
    members = set(map(id, idle.members))
    for operation in ancestors(scene.tape.losses if members else ()):
        if any(each.requires_grad and id(each.parameter) in members for each in operation.inputs):
            yield Evidence("parameter-without-gradient", operation.stack)
            return


def _behind_step_functions(scene: Scene) -> Iterator[Evidence]:
    """Name the parameters that reach the loss through a function whose slope is zero."""
    for step in reachable(scene.tape.losses[-1:], _parents_in_graph):
        if step.name in _STEP_FUNCTIONS:
            earlier = reachable([step], _parents_in_graph)
            weights = (v.parameter.name for each in earlier for v in each.inputs if v.parameter)
            for name in dict.fromkeys(weights):
                names = {"operator": step.name, "weights": name}
                yield Evidence("gradient-always-zero", step.stack, names=names)


def _parents_in_graph(operation: Operation) -> list[Operation]:
    results = (each for each in operation.inputs if each.requires_grad and not each.parameter)
    return [each.made_by for each in results if each.made_by]


def _unused_results(scene: Scene) -> Iterator[Evidence]:
    forward = (each for each in scene.tape.operations if not each.in_backward)
    calls = defaultdict(list)
    for _, operations in itertools.groupby(forward, lambda each: id(each.stack)):
        call = list(operations)
        if not call[0].in_evaluation and (dropped := _dropped.among(call[-1:])):
            calls[call[0].stack].append((call, dropped[call[-1]]))
    for stack, made in calls.items():
        # A line that runs once may be a notebook's way to show a value.
        if len({call[0].step for call, _ in made}) < 2:
            continue
        call, (name, in_module, with_graph) = made[0]
        inputs, result = [v for each in call for v in each.inputs], call[-1].outputs[0]
        if call[-1].name in _SPLITS and name and in_module:
            parts = zip(*(each[-1].outputs for each, _ in made), strict=False)
            kind = "part" if any(not any(v.read_by for v in part) for part in parts) else ""
        elif any(_has_effect(each) for each, _ in made):
            continue
        elif all(each.name in MOVES for each in call):
            kind = "features" if in_module and _are_unread_features(call[-1]) else ""
        elif _wastes_a_layer(call) and any(v.shape for v in call[-1].outputs):
            kind = "layer" if in_module else ""
        elif in_module and _wastes_a_buffer(call, scene):
            kind = "buffer"
        elif not name:
            kind = "discarded" if inputs else ""
        else:
            has_graph = with_graph and any(each.requires_grad for each in inputs)
            kind = (
                "term" if has_graph and not result.shape and result.dtype.is_floating_point else ""
            )
        if kind:
            yield Evidence("result-unused", stack, names={"kind": kind, "variable": name})


def _unused_averages(scene: Scene) -> Iterator[Evidence]:
    """Find a line that keeps averaging trained weights with a copy, and stores no result."""
    trained, lines = scene.context.gradients.ever_reached, defaultdict(list)
    for each in scene.tape.operations:
        if each.name in ("add", "lerp") and not (each.in_place or each.is_internal):
            terms = [_unweighted(value) for value in each.inputs]
            copies = [v for v in terms if not (v.parameter and v.parameter.bit & trained)]
            if len(terms) == 2 and len(copies) == 1 and terms[0].shape == terms[1].shape:
                lines[each.stack].append((copies[0], each.outputs[0]))
    for stack, pairs in lines.items():
        if len(dict(pairs)) < len(pairs) and not any(result.read_by for _, result in pairs):
            yield Evidence("copy-never-updated", stack)


def _unweighted(value: Value) -> Value:
    while (by := value.made_by) and by.name in ("mul", "detach") and len(by.inputs) == 1:
        value = by.inputs[0]
    return value


def _has_effect(call: list[Operation]) -> bool:
    """Whether another line reads what it made, or it writes to what another line made."""
    own = set(call)
    if any(not own.issuperset(value.read_by) for each in call for value in each.outputs):
        return True
    is_batch_norm = any("batch_norm" in each.name for each in call)  # it counts its calls
    written = (value for each in call if each.in_place for value in each.inputs)
    return not is_batch_norm and any(value.made_by not in own for value in written)


def _wastes_a_layer(call: list[Operation]) -> bool:
    """Whether weights go into this dropped call, or into one on its line that feeds only it."""
    wasted = list(call)
    for operation in wasted:
        for parent in operation.parents:
            readers = (reader for value in parent.outputs for reader in value.read_by)
            is_wasted = all(each in wasted or _is_saved_for_backward(each) for each in readers)
            # What another line made may be kept in a variable, for a later update or for NumPy.
            if is_wasted and parent not in wasted and same_line(parent, operation):
                wasted.append(parent)
    return any(value.parameter for each in wasted for value in each.inputs)


def _wastes_a_buffer(call: list[Operation], scene: Scene) -> bool:
    """Whether this dropped call alone reads one of a module's buffers, such as its positions."""
    read = {value.source for each in call for value in each.inputs}
    buffers = (each for module in scene.structure.modules() for each in module.buffers(False))
    return any(
        all(same_line(reader, call[0]) for reader in value.read_by if reader.step)
        for value in map(scene.tape.value_of, buffers)
        if value.source in read
    )


def _is_saved_for_backward(operation: Operation) -> bool:
    return operation.name == "detach" and not operation.outputs[0].read_by


def _are_unread_features(cut: Operation) -> bool:
    """Whether it takes columns of the data that nothing else reads."""
    whole = cut.inputs[0]
    while whole.made_by and whole.made_by.name in MOVES and _keeps_shape(whole.made_by):
        whole = whole.made_by.inputs[0]
    if whole.requires_grad or not (own := _columns(cut)):
        return False
    others = [_columns(each) for each in _readers(whole) if each.stack != cut.stack]
    return all(other and other[0] == own[0] and other[1].isdisjoint(own[1]) for other in others)


def _keeps_shape(operation: Operation) -> bool:
    return (
        operation.name in ("slice", "alias")
        and operation.inputs[0].shape == operation.outputs[0].shape
    )


def _readers(value: Value) -> Iterator[Operation]:
    for each in value.read_by:
        yield from _readers(each.outputs[0]) if _keeps_shape(each) else [each]


def _columns(cut: Operation) -> tuple[int, set[int]] | None:
    if cut.name not in ("slice", "select") or not cut.constants:
        return None
    shape, (axis, *bounds) = cut.inputs[0].shape, cut.constants
    every = range(shape[axis])
    chosen = (
        {every[bounds[0]]}
        if cut.name == "select"
        else set(every[slice(*[*bounds, None, None][:3])])
    )
    return (axis % len(shape), chosen) if axis % len(shape) else None


def _ignored_arguments(scene: Scene) -> Iterator[Evidence]:
    """Find a tensor that is passed to a `forward` which never reads it, and that nothing reads."""
    stacks, tape = scene.context.recorder.stacks, scene.tape
    methods = {kind: vars(kind).get("forward") for kind in subclasses(nn.Module)}
    codes = {k: _code_of(method) for k, method in methods.items() if inspect.isfunction(method)}
    own = {kind: code for kind, code in codes.items() if stacks.owns(code.co_filename)}
    if not any(
        _unread_arguments(own[type(m)]) for m in scene.structure.modules() if type(m) in own
    ):
        return

    def change(measured: dict[str, Any]) -> None:
        passed: dict[tuple[type, str], list[tuple[Value, Stack]]] = defaultdict(list)

        def called(module: nn.Module, /, *args: Any, **kwargs: Any) -> None:
            if (code := own.get(type(module))) is None or not torch.is_grad_enabled():
                return
            # Another model, which could take this one's place, may need the argument.
            held = set(map(type, module.modules()))
            others = [
                c
                for kind, c in own.items()
                if kind not in held and _arguments(c) == _arguments(code)
            ]
            for name, value in (dict(zip(_arguments(code), args, strict=False)) | kwargs).items():
                is_unread = all(name in _unread_arguments(each) for each in (code, *others))
                if is_unread and isinstance(value, torch.Tensor) and value.ndim:
                    passed[type(module), name].append((tape.value_of(value), stacks.current()))

        def note_unread(step: int) -> None:
            for (kind, name), values in passed.items():
                if not any(value.read_by for value, _ in values):
                    line = stacks.at_line(own[kind].co_filename, own[kind].co_firstlineno, 0)
                    names = {"kind": "argument", "variable": name}
                    measured[name] = Evidence("result-unused", line, {}, names, (values[0][1],))

        scene.context.recorder.patch(nn.Module, "__call__", called)
        scene.context.after_each_update.insert(0, note_unread)

    yield from scene.trials.run(change).unless_failed().measured.values()


def _code_of(method: Any) -> CodeType:
    code: CodeType = getattr(inspect.unwrap(method), "__code__", method.__code__)
    return code


def _arguments(method: CodeType) -> tuple[str, ...]:
    return method.co_varnames[1 : method.co_argcount + method.co_kwonlyargcount]


def _unread_arguments(method: CodeType) -> set[str]:
    """`del name` and a leading underscore both say that an argument is not needed."""
    used = [
        each.argval
        for each in dis.get_instructions(method)
        if "LOAD" in each.opname or "DELETE" in each.opname
    ]
    read = {name for each in used for name in (each if isinstance(each, tuple) else (each,))}
    if "locals" in read:
        return set()
    return {name for name in _arguments(method) if name not in read and name[0] != "_"}


def _unused_layers(scene: Scene) -> Iterator[Evidence]:
    """A layer that some line names may be optional, and a library's may serve other tasks."""
    context, owns = scene.context, scene.context.recorder.stacks.owns
    reached, mask = context.gradients.ever_reached, context.parameters.mask
    idle = context.parameters.among(context.updates.in_optimizers & ~reached)
    files = filter(owns, context.recorder.stacks.files_seen) if idle.mask else ()
    source = "".join(line for file in files for line in linecache.getlines(file))
    for parent in scene.structure.modules() if source else ():
        forward = getattr(type(parent).forward, "__code__", None)
        if not (forward and owns(forward.co_filename)):
            continue
        named = _attributes_used_by(type(parent))
        if not mask(parent.parameters()) & reached:
            continue
        used = [each for each in parent.modules() if mask(each.parameters(False)) & reached]
        for name, layer in parent.named_children():
            own = mask(each for each in layer.parameters() if each.requires_grad)
            is_named = name in named or re.search(rf"(?<!self)[.\"']{re.escape(name)}\b", source)
            if own and not own & ~idle.mask and not is_named and name.isidentifier():
                numbers, names = {"idle": float(len(idle.members))}, {"layer": name}
                names["model"], numbers["is_head"] = type(parent).__name__, _is_head(layer, used)
                yield Evidence(
                    "layer-never-called", scene.structure.built_at(layer), numbers, names
                )


def _is_head(layer: nn.Module, called: list[nn.Module]) -> bool:
    """Whether it is as wide as a head that is used, and its output fits none of the used layers."""
    own, used = ([m for m in ms if isinstance(m, nn.Linear)] for ms in (layer.modules(), called))
    taken = {each.in_features for each in used}
    heads = {each.in_features for each in used if each.out_features not in taken}
    return bool(own) and own[0].in_features in heads and own[-1].out_features not in taken


def _attributes_used_by(kind: type) -> set[str]:
    members = (item for base in kind.__mro__ for item in vars(base).items())
    methods = (getattr(each, "fget", each) for name, each in members if name != "__init__")
    functions = (inspect.unwrap(each) for each in methods if inspect.isfunction(each))
    return set().union(*(_names_in(getattr(each, "__code__", None)) for each in functions))
