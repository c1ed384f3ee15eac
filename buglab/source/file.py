"""A parsed source file, with lookups by position, parent and scope."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import TypeAlias

import libcst as cst
from libcst.metadata import MetadataWrapper, PositionProvider, Scope, ScopeProvider

from buglab.errors import CannotJudge
from buglab.source.formats import format_of, lines_of
from buglab.trace.sites import Site

# Each of `a(); b()` is a statement of its own, and an `elif` belongs to its `if`.
Statement: TypeAlias = cst.BaseSmallStatement | cst.BaseCompoundStatement
Position: TypeAlias = tuple[int, int]

_PRAGMA = re.compile(r"#\s*buglab:\s*skip\b")


class SourceFile:
    def __init__(self, name: str, data: bytes) -> None:
        self.name, self.data = name, data
        try:
            self.format = format_of(name, data)
            self.module = cst.parse_module(self.format.editable)
        except (cst.ParserSyntaxError, SyntaxError, ValueError) as error:
            reason = str(error).splitlines()[0]
            raise CannotJudge(f"{name} cannot be parsed for rewriting: {reason}") from None
        self.lines = lines_of(self.format.text)
        self.regenerated = lines_of(self.module.code)  # the same lines, as libcst writes them
        self._metadata = MetadataWrapper(self.module, unsafe_skip_copy=True)
        self._ranges = self._metadata.resolve(PositionProvider)
        self.module.visit(links := _Links())
        self._parents, self._children = links.parents, links.children

    def parent(self, node: cst.CSTNode) -> cst.CSTNode:
        return self._parents[node]

    def outward(self, node: cst.CSTNode) -> Iterator[cst.CSTNode]:
        """The node, then each of its ancestors."""
        yield node
        while node in self._parents:
            yield (node := self._parents[node])

    def walk(self, node: cst.CSTNode) -> Iterator[cst.CSTNode]:
        """The node and all its descendants, in source order."""
        pending = [node]
        while pending:
            yield (node := pending.pop())
            pending += reversed(self._children.get(node, ()))

    def named(self, name: str) -> list[cst.Name]:
        return self._names[name]

    def holds(self, outer: cst.CSTNode, inner: cst.CSTNode) -> bool:
        return outer in self.outward(inner)

    def start(self, node: cst.CSTNode) -> Position:
        return self._ranges[node].start.line, self._ranges[node].start.column

    def end(self, node: cst.CSTNode) -> Position:
        return self._ranges[node].end.line, self._ranges[node].end.column

    def code(self, node: cst.CSTNode) -> str:
        return self.module.code_for_node(node)

    def node_at(self, site: Site) -> cst.CSTNode | None:
        """The smallest piece of code that begins at the site, or else the next on its line."""
        line = self.lines[site.line - 1] if site.line <= len(self.lines) else ""
        if site.text and line.rstrip()[:200] != site.text:
            raise CannotJudge(f"{site.place} has changed since the reference run; run it again")
        column = len(line.encode()[: site.column].decode(errors="ignore"))
        found = [node for node in self._by_line[site.line] if self.start(node)[1] >= column]
        return min(reversed(found), key=self.start, default=None)

    def site_of(self, node: cst.CSTNode) -> Site:
        line, column = self.start(node)
        text, function = self.lines[line - 1], self.function_of(node)
        name = function.name.value if function else "<module>"
        cell, cell_line = self.format.cell_of(line)
        column = len(text[:column].encode())
        return Site(self.name, line, column, name, text.rstrip()[:200], cell, cell_line)

    def statements_around(self, node: cst.CSTNode) -> list[Statement]:
        """The statements that contain the node, innermost first, within its function."""
        found: list[Statement] = []
        for outer in self.outward(node):
            if isinstance(outer, cst.FunctionDef | cst.ClassDef) and self.holds(outer.body, node):
                break
            if isinstance(outer, Statement) and not isinstance(self.parent(outer), cst.If):
                found.append(outer)
        return found

    def statement_of(self, node: cst.CSTNode) -> Statement:
        return self.statements_around(node)[0]

    def function_of(self, node: cst.CSTNode) -> cst.FunctionDef | None:
        functions = (outer for outer in self.outward(node) if isinstance(outer, cst.FunctionDef))
        return next((each for each in functions if self.holds(each.body, node)), None)

    def block_of(self, statement: Statement) -> cst.CSTNode:
        parent = self.parent(statement)
        return self.parent(parent) if isinstance(parent, cst.SimpleStatementLine) else parent

    def siblings(self, statement: Statement) -> list[Statement]:
        return statements_in(self.block_of(statement))

    def scope_of(self, node: cst.CSTNode) -> Scope:
        scopes = (self._scopes.get(outer) for outer in self.outward(node))
        return next(scope for scope in scopes if scope is not None)

    def is_skipped(self, node: cst.CSTNode) -> bool:
        """Whether `# buglab: skip` marks this code, or a statement that contains it."""
        return not self._skipped.isdisjoint(self.outward(node))

    @cached_property
    def top_level_code(self) -> dict[cst.CSTNode, str]:
        return {node: self.code(node) for node in self._children[self.module]}

    @cached_property
    def _scopes(self) -> Mapping[cst.CSTNode, Scope | None]:
        return self._metadata.resolve(ScopeProvider)

    @cached_property
    def _names(self) -> dict[str, list[cst.Name]]:
        names = defaultdict(list)
        for node in self.walk(self.module):
            if isinstance(node, cst.Name):
                names[node.value].append(node)
        return names

    @cached_property
    def _by_line(self) -> dict[int, list[cst.CSTNode]]:
        nodes: dict[int, list[cst.CSTNode]] = defaultdict(list)
        for node in self.walk(self.module):
            if isinstance(node, cst.BaseExpression | cst.LeftParen | Statement):
                nodes[self.start(node)[0]].append(node)
        return nodes

    @cached_property
    def _skipped(self) -> set[cst.CSTNode]:
        owners: set[cst.CSTNode] = set()
        for node in self._parents:
            if not isinstance(node, cst.Comment) or not _PRAGMA.search(node.value):
                continue
            line = self.parent(node)
            if line in self.module.header:
                owners.update(self.module.body[:1])
            elif line not in getattr(self.parent(line), "footer", ()):
                kinds = Statement | cst.SimpleStatementLine | cst.Else
                owners.add(next(n for n in self.outward(line) if isinstance(n, kinds)))
        return owners


def statements_in(block: cst.CSTNode) -> list[Statement]:
    assert isinstance(block, cst.BaseSuite | cst.Module)
    return [
        statement
        for line in block.body
        for statement in (line.body if isinstance(line, cst.SimpleStatementLine) else [line])
        if isinstance(statement, Statement)
    ]


def work_of(block: cst.CSTNode) -> list[Statement]:
    """The statements of a block, without its docstring."""
    first, *rest = statements_in(block)
    is_text = isinstance(first, cst.Expr) and isinstance(first.value, cst.BaseString)
    return rest if is_text else [first, *rest]


def earlier_statements(file: SourceFile, statement: Statement) -> Iterator[Statement]:
    """The statements of the same function that lead up to this one, latest first."""

    def opened(statements: list[Statement]) -> Iterator[Statement]:
        for each in reversed(statements):
            yield from opened(statements_in(each.body)) if isinstance(each, cst.With) else [each]

    for outer in file.statements_around(statement):
        siblings = file.siblings(outer)
        yield from opened(siblings[: siblings.index(outer)])


class _Links(cst.CSTVisitor):
    def __init__(self) -> None:
        self.parents: dict[cst.CSTNode, cst.CSTNode] = {}
        self.children: dict[cst.CSTNode, list[cst.CSTNode]] = defaultdict(list)
        self._open: list[cst.CSTNode] = []

    def on_visit(self, node: cst.CSTNode) -> bool:
        if self._open:
            self.parents[node] = self._open[-1]
            self.children[self._open[-1]].append(node)
        self._open.append(node)
        return True

    def on_leave(self, original_node: cst.CSTNode) -> None:
        self._open.pop()
