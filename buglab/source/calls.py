"""Follows calls into the user's own code: what is called, with which arguments, and what ran."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from weakref import WeakKeyDictionary

import libcst as cst
from libcst.metadata import ClassScope

from buglab.source.edits import Alter, Edit, keyword_argument
from buglab.source.file import SourceFile, Statement, statements_in
from buglab.source.script import CallPath, Frame, Script, path_to
from buglab.source.syntax import (
    bindings,
    called_name,
    chain_of,
    dotted,
    imported_name,
    reads,
    receiver,
)
from buglab.trace.events import LoaderPass

_MOST_HOPS = 5  # through re-exports and base classes, which may form a cycle
_CONDITIONAL = cst.IfExp | cst.BooleanOperation | cst.Lambda
_found: WeakKeyDictionary[Script, list[CallPath]] = WeakKeyDictionary()


@dataclass(frozen=True)
class Definition:
    """A class or function that the user wrote."""

    file: SourceFile
    node: cst.ClassDef | cst.FunctionDef

    def method(self, name: str) -> cst.FunctionDef | None:
        methods = (s for s in statements_in(self.node.body) if isinstance(s, cst.FunctionDef))
        return next((method for method in methods if method.name.value == name), None)


def definition_of(script: Script, file: SourceFile, node: cst.CSTNode) -> Definition | None:
    """The user's class or function that a name stands for, in any of their files."""
    found = bindings(file.scope_of(node), node.value) if isinstance(node, cst.Name) else []
    for _ in range(_MOST_HOPS if dotted(node) else 0):
        if len(found) == 1 and isinstance(found[0].node, cst.ClassDef | cst.FunctionDef):
            return Definition(file, found[0].node)
        module, _, name = imported_name(file, node).lstrip(".").rpartition(".")
        source = _module_file(script, module)
        if source is None or not source.named(name):
            break
        file, node = source, source.named(name)[-1]
        found = bindings(file.scope_of(node).globals, name)
    return None


def library_bases(script: Script, definition: Definition, hops: int = _MOST_HOPS) -> set[str]:
    """The imported classes that a class derives from, directly or through the user's own."""
    found = set()
    for argument in getattr(definition.node, "bases", ()):
        base = argument.value.value if isinstance(argument.value, cst.Subscript) else argument.value
        if (own := definition_of(script, definition.file, base)) is None:
            found.add(imported_name(definition.file, base))
        elif hops:
            found |= library_bases(script, own, hops - 1)
    return found


def is_module_class(script: Script, definition: Definition | None) -> bool:
    bases = library_bases(script, definition) if definition else ()
    return any(base.startswith("torch.nn.") for base in bases)


def class_around(file: SourceFile, node: cst.CSTNode) -> Definition | None:
    classes = (outer for outer in file.outward(node) if isinstance(outer, cst.ClassDef))
    return next((Definition(file, each) for each in classes), None)


def _module_file(script: Script, module: str) -> SourceFile | None:
    path = "/" + module.replace(".", "/")
    endings = f"{path}.py", f"{path}/__init__.py"
    names = (name for name in script.run.trace.user_files if f"/{name}".endswith(endings))
    name = min(names, key=len, default=None)
    return None if name is None else script.file_named(name)


@dataclass(frozen=True)
class Link:
    """How one frame called the next: which argument became which parameter."""

    caller: Frame
    callee: Frame
    call: cst.Call
    function: cst.FunctionDef

    @property
    def arguments(self) -> dict[str, cst.BaseExpression]:
        """The arguments by parameter name, without parameters that the function reassigns."""
        parameters = self.function.params
        positional = [*parameters.posonly_params, *parameters.params]
        named = [*positional, *parameters.kwonly_params]
        unpacks = any(argument.star for argument in self.call.args)
        found = {p.name.value: p.default for p in named if p.default and not unpacks}
        if (instance := self._instance()) is not None and positional:
            found[positional.pop(0).name.value] = instance
        for parameter, argument in zip(positional, self.call.args, strict=False):
            if argument.star or argument.keyword:
                break
            found[parameter.name.value] = argument.value
        found |= {a.keyword.value: a.value for a in self.call.args if a.keyword}
        scope = self.callee.scope
        kept = (p.name.value for p in named if len(bindings(scope, p.name.value)) == 1)
        return {name: found[name] for name in kept if name in found}

    def passing(self, name: str, value: str) -> list[Edit]:
        """Edits that pass `value` as a new parameter. Its default of None suits other callers."""
        argument = keyword_argument(name, value)
        parameter = cst.Param(cst.Name(name), default=cst.Name("None"), equal=argument.equal)

        def declared(old: cst.Parameters) -> cst.Parameters:
            if old.kwonly_params or isinstance(old.star_arg, cst.Param):
                return old.with_changes(kwonly_params=[*old.kwonly_params, parameter])
            return old.with_changes(params=[*old.params, parameter])

        def given(old: cst.Call) -> cst.Call:
            return old.with_changes(args=[*old.args, argument])

        return [
            Alter(self.callee.file, self.function.params, declared, witnessed=False),
            Alter(self.caller.file, self.call, given, witnessed=False),
        ]

    def _instance(self) -> cst.BaseExpression | None:
        file, instance = self.callee.file, receiver(self.call)
        in_class = isinstance(file.scope_of(self.function), ClassScope)
        static = any(dotted(d.decorator) == ("staticmethod",) for d in self.function.decorators)
        if not in_class or static or instance is None:
            return None
        if called_name(instance) == "super" and self.caller.function is not None:
            return next((each.name for each in self.caller.function.params.params), None)
        scope = self.caller.file.scope_of(self.call)
        named = bindings(scope, instance.value) if isinstance(instance, cst.Name) else []
        return None if any(isinstance(b.node, cst.ClassDef) for b in named) else instance


def link(caller: Frame, callee: Frame) -> Link | None:
    """Match a frame to its caller's call. None if a library or a wrapper lies between."""
    function = None if callee.detached or caller.detached else callee.function
    call = caller.call(function.name.value) if function else None
    return Link(caller, callee, call, function) if call and function else None


def executed(script: Script) -> list[CallPath]:
    """The simple statements known to have run, each with one call path that leads to it.

    Most statements cause no event. One is known to have run if a later statement of its block did,
    or if it is in a function or constructor that such a statement always calls.
    """
    if script not in _found:
        built = [cohort.built_at for cohort in script.run.trace.cohorts]
        built += [start.built_at for start in script.run.of(LoaderPass)]
        found: dict[Statement, CallPath] = {}
        for path in filter(None, [*map(script.resolve, built), *script.all_paths]):
            for level in path.levels:
                siblings = level.file.siblings(level.statement)
                above = siblings[: siblings.index(level.statement) + 1]
                _follow(script, path.frames[: level.frame], level.file, above, found)
        _found[script] = list(found.values())
    return _found[script]


def search(
    script: Script, word: bytes, is_wanted: Callable[[SourceFile, Statement], bool]
) -> list[CallPath]:
    """Find the wanted statements in the files that contain `word`, and keep those that ran.

    If `executed` cannot tell, the script is run again with witnesses on those lines.
    """
    found = [
        path_to(file, node)
        for file in script.files_with(word)
        for node in file.walk(file.module)
        if isinstance(node, Statement) and is_wanted(file, node)
    ]
    known = {level.statement for p in (*script.all_paths, *executed(script)) for level in p.levels}
    lines = {
        path: (path.file.name, path.file.start(path.statement)[0])
        for path in found
        if path.statement not in known
    }
    ran = script.witness(tuple(lines.values())) if lines else ()
    return [path for path in found if path not in lines or lines[path] in ran]


def calls_in(path: CallPath) -> Iterator[cst.Call]:
    """The calls that the statement makes whenever it runs."""
    file = path.file
    for node in file.walk(path.statement):
        if isinstance(node, cst.Call) and not any(
            isinstance(outer, _CONDITIONAL) for outer in file.outward(node)
        ):
            yield node


def called_definitions(script: Script, path: CallPath) -> Iterator[Definition]:
    found = (definition_of(script, path.file, call.func) for call in calls_in(path))
    return filter(None, found)


def with_helpers(
    script: Script, file: SourceFile, code: cst.CSTNode, hops: int = 2
) -> Iterator[tuple[SourceFile, cst.CSTNode]]:
    """The code, then the body of each of the user's functions that it calls or passes on."""
    yield file, code
    for name in reads(file, code) if hops else ():
        chain = chain_of(file, name, code)
        owner = class_around(file, name) if len(dotted(chain)) == 2 else None
        if own := definition_of(script, file, chain):
            yield from with_helpers(script, own.file, own.node.body, hops - 1)
        elif owner and (method := owner.method(dotted(chain)[1])):
            yield from with_helpers(script, file, method.body, hops - 1)


def _follow(
    script: Script,
    callers: tuple[Frame, ...],
    file: SourceFile,
    statements: Sequence[Statement],
    found: dict[Statement, CallPath],
) -> None:
    for statement in statements:
        if isinstance(statement, cst.With):
            _follow(script, callers, file, _until_return(file, statement.body), found)
        if statement in found or not isinstance(statement, cst.BaseSmallStatement):
            continue
        path = found[statement] = CallPath((*callers, Frame(file, statement)))
        for called in called_definitions(script, path):
            is_class = isinstance(called.node, cst.ClassDef)
            if function := called.method("__init__") if is_class else called.node:
                body = _until_return(called.file, function.body)
                _follow(script, path.frames, called.file, body, found)


def _until_return(file: SourceFile, block: cst.BaseSuite) -> list[Statement]:
    statements = statements_in(block)
    for index, statement in enumerate(statements):
        leaves = any(isinstance(node, cst.Return | cst.Yield) for node in file.walk(statement))
        if leaves and not isinstance(statement, cst.FunctionDef | cst.ClassDef):
            return statements[: index + 1]
    return statements
