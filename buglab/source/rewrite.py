"""Applies edits to a file, and finds the witnesses: the lines that show whether an edit ran."""

import re
import warnings
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

import libcst as cst
from libcst.metadata import MetadataWrapper, PositionProvider

from buglab.source.edits import Alter, Edit, Insert, NotApplicable, Remove, Unwrap
from buglab.source.file import SourceFile, work_of
from buglab.source.formats import Written, lines_of, match_lines


def edited_files(edits: Sequence[Edit]) -> dict[str, bytes]:
    """The new contents of each file that these edits change."""
    require_not_skipped(edits)
    edited = {file: apply_edits(file, edits).data for file in {edit.file for edit in edits}}
    return {file.name: data for file, data in edited.items() if data != file.data}


def apply_edits(file: SourceFile, edits: Sequence[Edit], witnessed: Sequence[Edit] = ()) -> Written:
    """As `rewrite`, but raises `NotApplicable` unless the result is valid Python."""
    here = [edit for edit in edits if edit.file is file]
    if not here:
        return Written(file.data, file.format.text)
    try:
        written = rewrite(file, here, witnessed)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            compile(written.text, file.name, "exec", dont_inherit=True)
    except SyntaxError as error:
        raise NotApplicable(f"the edit would not be valid Python: {error.msg}") from None
    except UnicodeEncodeError as error:
        raise NotApplicable(f"the edit cannot be written in {error.encoding}") from None
    return written


def require_not_skipped(edits: Sequence[Edit]) -> None:
    for edit in edits:
        nodes = edit.file.walk(edit.node) if isinstance(edit, Remove) else [edit.node]
        if not isinstance(edit, Insert) and any(map(edit.file.is_skipped, nodes)):
            raise NotApplicable("the statement is marked `# buglab: skip`")


def rewrite(file: SourceFile, edits: Sequence[Edit], witnessed: Collection[Edit] = ()) -> Written:
    """Apply the edits. The result lists a witness line for each edit in `witnessed`."""
    rewriter = _Rewriter(file, edits, witnessed)
    module = file.module.visit(rewriter)
    code, lines = _generate_code(file, module, rewriter.witnesses)
    return file.format.write(_restored(file, code), sorted(lines))


def _generate_code(
    file: SourceFile, module: cst.Module, witnesses: Sequence[cst.CSTNode]
) -> tuple[str, set[int]]:
    """The new code, and the witnesses' lines. For speed, unedited top-level code is reused."""
    bare = module.with_changes(body=(), header=(), footer=(), has_trailing_newline=True)
    pieces, lines, above = [], set[int](), 0
    witnessed = {outer for each in witnesses for outer in file.outward(each)}
    for node in (*module.header, *module.body, *module.footer):
        piece = file.top_level_code.get(node)
        if piece is None or node in witnessed:
            piece, alone = module.code_for_node(node), bare.with_changes(body=[node])
            ranges = MetadataWrapper(alone, unsafe_skip_copy=True).resolve(PositionProvider)
            lines |= {above + ranges[each].start.line for each in witnesses if each in ranges}
        pieces.append(piece)
        above += len(lines_of(piece))
    code = "".join(pieces)
    return (code if module.has_trailing_newline else re.sub(r"(\r\n?|\n)\Z", "", code)), lines


def _restored(file: SourceFile, code: str) -> str:
    """Undo libcst's changes to lines with no edit. It drops a form feed, for example."""
    original, regenerated = lines_of(file.format.editable), file.regenerated
    if original == regenerated or len(original) != len(regenerated):
        return code
    lines = lines_of(code)
    for old, new, size in match_lines(regenerated, lines).get_matching_blocks():
        lines[new : new + size] = original[old : old + size]
    return "".join(lines)


@dataclass
class _Block:
    """A block's new lines, as they are gathered."""

    lines: list[Any] = field(default_factory=list)
    witnesses: set[int] = field(default_factory=set)  # indices; one past the end is the last line
    above: list[cst.EmptyLine] = field(default_factory=list)  # comments to put above the next line

    def add(self, line: Any) -> None:
        if self.above:
            line = line.with_changes(leading_lines=[*self.above, *line.leading_lines])
        self.lines.append(line)
        self.above = []

    def add_above_comment(self, line: Any) -> None:
        """Add a line above the pending comment, which stays with its own statement."""
        kept: list[cst.EmptyLine] = []
        while self.above and (comment := self.above[-1].comment) and comment.value[:4] != "# %%":
            kept.insert(0, self.above.pop())
        self.add(line)
        self.above = kept

    def witness_next(self) -> None:
        self.witnesses.add(len(self.lines))


class _Rewriter(cst.CSTTransformer):
    def __init__(self, file: SourceFile, edits: Sequence[Edit], witnessed: Collection[Edit]):
        self.witnesses: list[cst.CSTNode] = []
        self._edits: dict[cst.CSTNode, list[Edit]] = defaultdict(list)
        self._watched: set[cst.CSTNode] = set()
        self._witnessed = {edit for edit in witnessed if getattr(edit, "witnessed", True)}
        for edit in edits:
            self._edits[edit.node].append(edit)
            if isinstance(edit, Alter) and edit in self._witnessed:
                statement = file.statement_of(edit.node)
                if isinstance(statement, cst.FunctionDef):
                    self._watched.update(work_of(statement.body)[:1])
                else:
                    self._watched.add(statement)
        self._touched = {n for node in (*self._edits, *self._watched) for n in file.outward(node)}

    def on_visit(self, node: cst.CSTNode) -> bool:
        return node in self._touched

    def on_leave(self, original_node: Any, updated_node: Any) -> Any:
        if original_node not in self._touched:
            return updated_node
        if isinstance(original_node, cst.SimpleStatementSuite):
            return self._suite(original_node, updated_node)
        if isinstance(original_node, cst.IndentedBlock | cst.Module):
            block = _Block()
            for old, new in zip(original_node.body, updated_node.body, strict=True):
                self._line(block, old, new)
            footer = [*block.above, *updated_node.footer]
            return updated_node.with_changes(body=self._finish(block), footer=footer)
        for edit in self._edits.get(original_node, ()):
            if isinstance(edit, Alter):
                updated_node = edit.change(updated_node)
        return updated_node

    def _suite(self, old: cst.SimpleStatementSuite, new: cst.SimpleStatementSuite) -> cst.BaseSuite:
        block = _Block()
        line = cst.SimpleStatementLine(new.body, trailing_whitespace=new.trailing_whitespace)
        self._small_statements(block, old.body, line)
        first, *rest = lines = self._finish(block)
        if not rest and isinstance(first, cst.SimpleStatementLine):
            return new.with_changes(body=first.body)
        return cst.IndentedBlock(lines)

    def _line(self, block: _Block, old: Any, new: Any) -> None:
        if old not in self._touched:
            block.add(new)
            return
        block.above += new.leading_lines
        new = new.with_changes(leading_lines=())
        if isinstance(old, cst.SimpleStatementLine):
            self._small_statements(block, old.body, new)
            return
        self._insert(block, old, after=False)
        self._witness(block, old)
        if self._has(old, Unwrap):
            _unwrap(block, new)
        elif not self._has(old, Remove):
            block.add(new)
        self._insert(block, old, after=True)

    def _small_statements(self, block: _Block, olds: Any, line: cst.SimpleStatementLine) -> None:
        """The line is split only where something is inserted into it."""
        kept: list[cst.BaseSmallStatement] = []

        def close(ending: cst.TrailingWhitespace) -> None:
            if kept:
                if kept[-1] is not line.body[-1]:
                    kept[-1] = kept[-1].with_changes(semicolon=cst.MaybeSentinel.DEFAULT)
                block.add(cst.SimpleStatementLine(kept[:], trailing_whitespace=ending))
                kept.clear()

        plain = cst.TrailingWhitespace(newline=line.trailing_whitespace.newline)
        for old, new in zip(olds, line.body, strict=True):
            if self._inserts(old, after=False):
                close(plain)
                self._insert(block, old, after=False)
            self._witness(block, old)
            if not self._has(old, Remove):
                kept.append(new)
            if old is olds[-1] or self._inserts(old, after=True):
                close(line.trailing_whitespace if old is olds[-1] else plain)
                self._insert(block, old, after=True)

    def _has(self, node: cst.CSTNode, kind: type) -> bool:
        return any(isinstance(edit, kind) for edit in self._edits.get(node, ()))

    def _inserts(self, node: cst.CSTNode, after: bool) -> list[Insert]:
        edits = self._edits.get(node, ())
        return [edit for edit in edits if isinstance(edit, Insert) and edit.after == after]

    def _insert(self, block: _Block, node: cst.CSTNode, after: bool) -> None:
        for edit in self._inserts(node, after):
            if edit in self._witnessed:
                block.witness_next()
            for line in edit.lines:
                (block.add if after else block.add_above_comment)(line)

    def _witness(self, block: _Block, node: cst.CSTNode) -> None:
        edits = self._witnessed.intersection(self._edits.get(node, ()))
        if node in self._watched or any(isinstance(edit, Remove | Unwrap) for edit in edits):
            block.witness_next()

    def _finish(self, block: _Block) -> list[Any]:
        lines = block.lines or [cst.SimpleStatementLine([cst.Pass()])]
        for index in block.witnesses:
            line = lines[min(index, len(lines) - 1)]
            is_simple = isinstance(line, cst.SimpleStatementLine)
            self.witnesses.append(line.body[0] if is_simple else line)
        return lines


def _unwrap(block: _Block, statement: cst.With | cst.If) -> None:
    body = statement.body
    if isinstance(body, cst.SimpleStatementSuite):
        block.add(cst.SimpleStatementLine(body.body, trailing_whitespace=body.trailing_whitespace))
        return
    assert isinstance(body, cst.IndentedBlock)
    if body.header.comment:
        block.above.append(cst.EmptyLine(comment=body.header.comment))
    for line in body.body:
        block.add(line)
    block.above += body.footer
