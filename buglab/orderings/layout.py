"""The source with a block's statements in another order.

The text is cut up once. Walking a syntax tree for each order would cost as much as a short run.
"""

import itertools
import re
import textwrap

import libcst as cst

from buglab.orderings import results
from buglab.orderings.block import Block
from buglab.orderings.orders import Order
from buglab.source.file import Position, Statement
from buglab.source.formats import Written, lines_of

_REST_OF_LINE = re.compile(r"[^\r\n]*")


class Layout:
    def __init__(self, block: Block) -> None:
        self._block, self._file = block, block.file
        text = self._file.format.editable
        self._offsets = [0, *itertools.accumulate(map(len, lines_of(text)))]
        self._indent = self._indentation(block.statements[0])

        # Gaps and statements take turns. Each statement gets a line of its own, and its comment.
        self._pieces: list[str] = []
        done = 0
        new_line = self._file.module.default_newline + self._indent
        for statement, following in zip(
            block.statements, [*block.statements[1:], None], strict=True
        ):
            start, end = map(self._offset, (self._file.start(statement), self._file.end(statement)))
            gap = text[done:start]
            if self._shares_line(statement):
                gap = new_line if done else gap.rstrip(" \t") + new_line
            if following is None or not self._shares_line(following):
                end += len(_REST_OF_LINE.findall(text, end, self._line_end(statement))[0])
            self._pieces += [gap, text[start:end]]
            done = end
        self._pieces.append(text[done:])
        self._spans = [
            slice(self._piece(unit.statements[0]), self._piece(unit.statements[-1]) + 1)
            for unit in block.units
        ]

    def write(self, order: Order) -> Written:
        """Its witnesses are the first lines of the statements that move, from the top."""
        text, witnesses, done = "", [], 0
        for slot, index in zip(self._spans, order, strict=True):
            text += "".join(self._pieces[done : slot.start])
            witnesses.append(len(lines_of(text + "#")))
            text += "".join(self._pieces[self._spans[index]])
            done = slot.stop
        return self._file.format.write(text + "".join(self._pieces[done:]), witnesses)

    def moving(self) -> list[results.Statement]:
        return [
            results.Statement(unit.name, unit.lines[0], self._code(span), idle=unit.idle)
            for unit, span in zip(self._block.units, self._spans, strict=True)
        ]

    def fixed(self) -> list[results.Statement]:
        """Neighbours that stay in place are given as one."""
        moving = {statement for unit in self._block.units for statement in unit.statements}
        found = []
        for moves, group in itertools.groupby(self._block.statements, moving.__contains__):
            if not moves:
                members = list(group)
                span = slice(self._piece(members[0]), self._piece(members[-1]) + 1)
                line = self._file.site_of(members[0]).shown_line
                above = sum(each.start < span.start for each in self._spans)
                found.append(results.Statement(f"line {line}", line, self._code(span), above))
        return found

    def _code(self, span: slice) -> str:
        lines = lines_of(self._indent + "".join(self._pieces[span]))
        return textwrap.dedent("\n".join(line.rstrip() for line in lines))

    def _piece(self, statement: Statement) -> int:
        return 2 * self._block.statements.index(statement) + 1

    def _offset(self, position: Position) -> int:
        return self._offsets[position[0] - 1] + position[1]

    def _line_end(self, statement: Statement) -> int:
        return self._offsets[self._file.end(statement)[0]]

    def _shares_line(self, statement: Statement) -> bool:
        """Does it follow a semicolon, or its block's colon?"""
        line = self._file.parent(statement)
        if isinstance(line, cst.SimpleStatementLine):
            return statement is not line.body[0]
        return isinstance(line, cst.SimpleStatementSuite)

    def _indentation(self, first: Statement) -> str:
        block = self._file.block_of(first)
        is_inline = isinstance(block, cst.SimpleStatementSuite)
        line = self._file.lines[
            self._file.start(self._file.parent(block) if is_inline else first)[0] - 1
        ]
        indent = line[: len(line) - len(line.lstrip())]
        return indent + self._file.module.default_indent if is_inline else indent
