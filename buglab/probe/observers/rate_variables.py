"""The variable from which an optimizer took its learning rate, and those computed from it."""

import ast
import sys
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import CodeType
from typing import Any

from torch.optim import Optimizer

from buglab.probe.context import Context
from buglab.probe.frames import Scope, last_name, statements_around, tree_of, variables_in
from buglab.probe.observers.optimizers import learning_rates
from buglab.probe.parameters import ParameterSet
from buglab.probe.recorder import Observation
from buglab.probe.updates import UpdateListener
from buglab.trace.events import RateVariableChanged, Update

_Assignment = ast.Assign | ast.AnnAssign | ast.AugAssign | ast.For


@dataclass
class _Watch:
    rates: tuple[float, ...]
    names: set[str]
    files: set[str]
    # By its text, each variable that may change: its expression, and the file that changes it.
    variables: dict[str, tuple[ast.expr, str]] | None = None
    held: dict[tuple[CodeType, str], float] = field(default_factory=dict)  # seen at a rate


class RateVariableObserver(UpdateListener):
    def __init__(self, context: Context) -> None:
        self._context = context
        self._by_place: dict[int, _Watch] = {}
        self._by_optimizer: dict[int | None, _Watch] = {}
        context.updates.listeners.append(self)
        context.recorder.patch(Optimizer, "__init__", self._built)

    def _built(self, optimizer: Optimizer, /, *args: Any, **kwargs: Any) -> Observation:
        yield None
        stacks = self._context.recorder.stacks
        if not (frames := stacks.user_frames(sys._getframe())):
            return
        if (place := id(stacks.current())) not in self._by_place:
            rates, scope = learning_rates(optimizer), Scope(frames[0])
            given = (v for each in statements_around(frames[0])[-1:] for v in variables_in(each))
            names = {last_name(each) for each in given if scope.number(each) in rates}
            self._by_place[place] = _Watch(rates, names, {f.f_code.co_filename for f in frames})
        if self._by_place[place].names:
            self._by_optimizer[self._context.optimizer_number(optimizer)] = self._by_place[place]

    def update_recorded(self, event: Update, trained: ParameterSet) -> None:
        watch = self._by_optimizer.get(event.optimizer)
        if watch is None or watch.variables == {}:
            return
        if event.lrs != watch.rates:
            watch.variables = {}
            return
        recorder = self._context.recorder
        frames = recorder.stacks.user_frames(sys._getframe())
        if watch.variables is None:
            files = watch.files | {frame.f_code.co_filename for frame in frames}
            watch.variables = _changing_variables(watch.names, sorted(files))
        for frame in frames:
            scope = Scope(frame)
            for text, (node, file) in watch.variables.items():
                value, key = scope.number(node), (frame.f_code, text)
                if value is not None and value in watch.rates:
                    watch.held[key] = value
                elif value is not None and key in watch.held:
                    stack = recorder.stacks.at_line(file, node.lineno, node.col_offset)
                    has_other_use = last_name(node) not in watch.names and _is_used(text, file)
                    fields = event.optimizer, text, watch.held[key], value, has_other_use
                    recorder.events.append(RateVariableChanged(recorder.step, stack, *fields))
                    watch.variables = {}
                    return


def _targets(node: ast.AST) -> Iterator[ast.expr]:
    if isinstance(node, _Assignment):
        for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
            yield from filter(last_name, target.elts if isinstance(target, ast.Tuple) else [target])


def _reads(node: ast.AST, names: set[str]) -> bool:
    return any(last_name(each) in names for each in ast.walk(node))


def _is_used(variable: str, file: str) -> bool:
    """Whether anything reads the variable, apart from formatting, `print` and its own update."""
    nodes = list(ast.walk(tree_of(file)))
    passive = (
        node
        for node in nodes
        if isinstance(node, ast.JoinedStr)
        or (isinstance(node, ast.Call) and last_name(node.func) in ("print", "format"))
        or variable in map(ast.unparse, _targets(node))
    )
    others = set(nodes).difference(*map(ast.walk, passive))
    return any(last_name(node) and ast.unparse(node) == variable for node in others)


def _related_names(names: set[str], nodes: list[ast.AST]) -> set[str]:
    """Add the names that these were copied from, and then those that are computed from them."""
    keywords = (node for node in nodes if isinstance(node, ast.keyword))
    assignments = [node for node in nodes if isinstance(node, ast.Assign)]
    copies = [(node.arg, last_name(node.value)) for node in keywords]
    copies += [(last_name(node.targets[0]), last_name(node.value)) for node in assignments]
    names = names | {source for target, source in copies if source and target in names}
    returning = {
        function.name
        for function in nodes
        if isinstance(function, ast.FunctionDef)
        and any(isinstance(each, ast.Return) and _reads(each, names) for each in ast.walk(function))
    }
    computed = (node for node in assignments if _reads(node.value, names | returning))
    return names | {last_name(target) for node in computed for target in node.targets} - {""}


def _changing_variables(names: set[str], files: list[str]) -> dict[str, tuple[ast.expr, str]]:
    """Find the rate's variables that are assigned in a loop or twice, and where that is done."""
    nodes = {node: file for file in files for node in ast.walk(tree_of(file))}
    names = _related_names(names, list(nodes))
    loops = (node for node in nodes if isinstance(node, ast.For | ast.While))
    repeated = {node for loop in loops for node in ast.walk(loop)}
    assigned = [(n, target) for n in nodes for target in _targets(n) if last_name(target) in names]
    times = Counter(ast.unparse(target) for _, target in assigned)

    def likelihood(pair: tuple[ast.AST, ast.expr]) -> tuple[bool, bool, int]:
        """Rank a variable's assignments: the one that changes it comes last."""
        node, target = pair
        value = node.value if isinstance(node, ast.Assign) else None
        is_from_itself = isinstance(node, ast.AugAssign) or (
            value is not None and not last_name(value) and _reads(value, {last_name(target)})
        )
        return is_from_itself, node in repeated, target.lineno

    return {
        text: (target, nodes[node])
        for node, target in sorted(assigned, key=likelihood)
        if times[text := ast.unparse(target)] > 1 or any(likelihood((node, target))[:2])
    }
