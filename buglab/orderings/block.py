"""Find the statements of a training step, and write the source with them in another order."""

import itertools
import math
import re
import textwrap
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import libcst as cst

from buglab.errors import CannotJudge, UsageError
from buglab.mutation.dormancy import clip_has_no_effect, scaler_disabled
from buglab.orderings import results
from buglab.orderings.orders import Order
from buglab.source.file import Position, SourceFile, Statement
from buglab.source.formats import Written, lines_of
from buglab.source.roles import COMPUTING, ROLES, Roles, applies_gradient, wipes_gradient
from buglab.source.script import Script
from buglab.trace.events import Backward, Event, Update

MOST_STATEMENTS = 8
_REST_OF_LINE = re.compile(r"[^\r\n]*")


@dataclass(frozen=True)
class Unit:
    """Neighbouring statements that move as one."""

    name: str
    statements: tuple[Statement, ...]
    roles: frozenset[str]
    lines: range  # as people see them: in a notebook, within the cell
    idle: str = ""  # why it has no effect in this loop, if it has none


@dataclass(frozen=True)
class Block:
    file: SourceFile
    statements: list[Statement]
    units: list[Unit]
    outside: tuple[str, ...] = ()  # parts of the step that are in another block, with file and line


def find_block(script: Script, chosen: Sequence[str] = ()) -> Block:
    """`chosen` names the statements to move, by name or line. Lines can choose another block."""
    roles = Roles(script)
    usual = _training_block(script, roles)
    if not chosen:
        _check_size(usual)
        return replace(usual, outside=_outside(usual, script, roles))
    for block in (usual, *_deepest_first(roles)):
        found = [_units_named(block, word) for word in chosen]
        units = [unit for unit in block.units if any(unit in each for each in found)]
        if all(found) and len(units) > 1:
            _check_size(block := replace(block, units=units))
            return block
        if not all(word.isdecimal() for word in chosen):
            break
    unknown = [word for word in chosen if not _units_named(usual, word)]
    fault = f"has no statement {unknown[0]!r}" if unknown else "needs two statements to reorder"
    raise UsageError(
        f"--statements: the step {fault}. Line numbers can choose another block. "
        f"In this one, these can move:\n{_listing(usual)}"
    )


def _outside(block: Block, script: Script, roles: Roles) -> tuple[str, ...]:
    # A schedule that steps once an epoch is no part of the step.
    known = {"schedule", "loss"}.union(*(unit.roles for unit in block.units))
    inside = {id(event) for statement in block.statements for event in roles.events[statement]}
    places: dict[str, str] = {}
    for event in script.run.trace.events:
        if (role := roles.of(event)) and role not in known and id(event) not in inside:
            places.setdefault(role, f" ({event.stack[-1].place})" if event.stack else "")
    return tuple(f"`{role}`{place}" for role, place in places.items())


def _training_block(script: Script, roles: Roles) -> Block:
    run = script.run
    # With a closure, `backward` runs inside `step`, and is separate only from the forward pass.
    for others in (run.of(Update), run.training):
        for block in _blocks_separating(script, roles, run.of(Backward), others):
            if len(block.units) > 1:
                return block
    place = next((u.stack[-1].place for u in run.of(Update) if u.stack), "a library")
    raise CannotJudge(
        f"the training step (at {place}) is not made of separate statements, so there is nothing "
        "to reorder; `buglab check` and `buglab diff` still work on it"
    )


def _blocks_separating(
    script: Script, roles: Roles, first: Sequence[Event], second: Sequence[Event]
) -> Iterator[Block]:
    """The blocks in which two kinds of event come from separate statements, the busiest first."""
    scores: dict[Statement, tuple[bool, int, int]] = {}
    seconds = script.by_path(second)
    for a, its in script.by_path(first).items():
        for b, theirs in seconds.items():
            depth = a.shared(b)
            if depth in (len(a.levels), len(b.levels)):
                continue
            one, other = a.levels[depth], b.levels[depth]
            if other.statement in one.file.siblings(one.statement):
                score = bool(a.shared_loops(b)), min(len(its), len(theirs)), depth
                scores[one.statement] = max(score, scores.get(one.statement, score))
    for statement in sorted(scores, key=scores.__getitem__, reverse=True):
        yield _block_of(roles, statement)


def _deepest_first(roles: Roles) -> Iterator[Block]:
    def depth(statement: Statement) -> int:
        return len(roles.files[statement].statements_around(statement))

    one_of_each = {file.block_of(each): each for each, file in roles.files.items()}
    for statement in sorted(one_of_each.values(), key=depth, reverse=True):
        yield _block_of(roles, statement)


def _block_of(roles: Roles, member: Statement) -> Block:
    file = roles.files[member]
    statements = file.siblings(member)
    groups: list[tuple[list[Statement], set[str]]] = []
    previous = None
    for statement, own in zip(statements, roles.in_block(file, statements), strict=True):
        if not own or isinstance(statement, cst.Return) or file.is_skipped(statement):
            previous = None
            continue
        if previous is not None and _belong_together(
            file, (previous, statement), groups[-1][1], own
        ):
            groups[-1][0].append(statement)
            groups[-1][1].update(own)
        else:
            groups.append(([statement], own))
        previous = statement

    names = [_name(own) for _, own in groups]
    units, seen = [], Counter[str]()
    for name, (members, own) in zip(names, groups, strict=True):
        seen[name] += 1
        first = file.site_of(members[0]).shown_line
        lines = range(first, first + file.end(members[-1])[0] - file.start(members[0])[0] + 1)
        name += f"-{seen[name]}" if names.count(name) > 1 else ""
        units.append(Unit(name, tuple(members), frozenset(own), lines, _why_idle(roles, members)))
    return Block(file, statements, units)


def _why_idle(roles: Roles, statements: Sequence[Statement]) -> str:
    """Why the statements had no effect, if they only clip or call the scaler. Otherwise empty."""
    events = [event for each in statements for event in roles.events[each] if roles.of(event)]
    played = set(map(roles.of, events))
    if not played or not played <= {"clip", "unscale", "update"}:
        return ""
    disabled = scaler_disabled(events)
    return (clip_has_no_effect(events) if disabled and "clip" in played else disabled) or ""


def _belong_together(
    file: SourceFile, pair: Sequence[Statement], first: set[str], second: set[str]
) -> bool:
    if first | second <= COMPUTING:
        return True
    is_by_hand = all(
        wipes_gradient(s) or applies_gradient(file, s) or isinstance(s, cst.AugAssign) for s in pair
    )
    return is_by_hand and first == second


def _name(roles: set[str]) -> str:
    shown = roles - {"loss"} or roles
    return "+".join(role for role in ROLES if role in shown)


def _units_named(block: Block, word: str) -> list[Unit]:
    if word.isdecimal():
        return [unit for unit in block.units if word in map(str, unit.lines)]
    return [unit for unit in block.units if word in (unit.name, unit.name.partition("-")[0])]


def _check_size(block: Block) -> None:
    if (size := len(block.units)) > MOST_STATEMENTS:
        example = ",".join(unit.name for unit in block.units[:4])
        raise UsageError(
            f"the step has {size} statements, which make {math.factorial(size):,} orders; the "
            f"limit is {MOST_STATEMENTS}. Choose fewer by name or line, as in --statements "
            f"{example}; the others stay in place.\n{_listing(block)}"
        )


def _listing(block: Block) -> str:
    width = max(len(unit.name) for unit in block.units)
    sites = (block.file.site_of(unit.statements[0]) for unit in block.units)
    return "\n".join(
        f"  {unit.name:{width}}  {site.place}  {site.text.strip()}"
        for unit, site in zip(block.units, sites, strict=True)
    )


class Layout:
    """Cuts up the source once, since walking a syntax tree for each order would be slow."""

    def __init__(self, block: Block) -> None:
        self._block, self._file = block, block.file
        text = self._file.format.editable
        self._offsets = [0, *itertools.accumulate(map(len, lines_of(text)))]
        self._indent = self._indentation(block.statements[0])

        # Alternately gaps and statements. Each statement gets its own line, and keeps its comment.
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
        """The source in this order. Each moved statement's first line is to report when it runs."""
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
        """The statements that stay in place, with neighbouring ones joined."""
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
