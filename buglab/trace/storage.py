"""The trace's file format: a header line, a line for each event, and a closing line.

Dataclasses become JSON values by their annotations. A field may hold numbers, text, bytes, enums,
stacks and other dataclasses, alone or nested in tuples, lists, dicts and `X | None`.
"""

import base64
import contextlib
import dataclasses
import functools
import gc
import json
import re
import zlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from enum import EnumType
from pathlib import Path
from typing import Any, get_args, get_origin, get_type_hints

from buglab.errors import UsageError
from buglab.trace import events, ranks
from buglab.trace.model import FORMAT, Cohort, Model, Outcome, Setup, Trace
from buglab.trace.sites import Site, Stack

Convert = Callable[[Any], Any]
MAX_BYTES = 512 * 2**20
_SIGNATURE = '{"buglab":"trace"'
_KINDS: dict[str, Any] = {
    name: kind
    for name, kind in (vars(events) | vars(ranks)).items()
    if isinstance(kind, type) and issubclass(kind, events.Event)
}
_dump = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode
_LINES_AT_ONCE = 4096


class UnknownName(Exception):
    """The file names an event, a field or an enum's value that this version does not have."""


@functools.cache
def field_types(kind: Any) -> dict[str, Any]:
    hints = get_type_hints(kind)
    return {field.name: hints[field.name] for field in dataclasses.fields(kind)}


def _unchanged(value: Any) -> Any:
    return value


def _converter(hint: Any, for_leaf: Callable[[Any], Convert | None]) -> Convert:
    """Build the conversion for a type, applying `for_leaf` to the types inside its containers."""
    if convert := for_leaf(hint):
        return convert
    origin, arguments = get_origin(hint), get_args(hint)
    parts = [_converter(argument, for_leaf) for argument in arguments]
    if origin is dict:
        key = int if arguments[0] is int else parts[0]  # JSON's keys are text
        return lambda values: {key(name): parts[1](value) for name, value in values.items()}
    if all(part is _unchanged for part in parts):
        return tuple if origin is tuple else _unchanged
    if type(None) in arguments:
        return lambda value: None if value is None else parts[0](value)
    if origin is list or ... in arguments:
        return lambda values: origin(map(parts[0], values))
    return lambda values: tuple(part(value) for part, value in zip(parts, values, strict=True))


class Encoder:
    """Turns records into JSON values. Stacks repeat on every step, so they become numbers."""

    def __init__(self) -> None:
        self._sites: dict[Site, int] = {}
        self._numbers: dict[int, int] = {}
        self._numbered: list[Stack] = []  # keeps each id above in use
        self._fields: dict[type, list[tuple[str, Convert]]] = {}
        self.stacks: list[list[int]] = []

    @property
    def sites(self) -> list[dict[str, Any]]:
        return [self.mapping(site) for site in self._sites]

    def row(self, record: Any) -> list[Any]:
        kind: type = type(record)
        if kind not in self._fields:
            hints = field_types(kind).items()
            self._fields[kind] = [(name, _converter(hint, self._for_leaf)) for name, hint in hints]
        return [convert(getattr(record, name)) for name, convert in self._fields[kind]]

    def mapping(self, record: Any) -> dict[str, Any]:
        kind: type = type(record)
        return dict(zip(field_types(kind), self.row(record), strict=True))

    def _for_leaf(self, hint: Any) -> Convert | None:
        if hint == Stack:
            return self._stack_number
        if hint is bytes:
            return lambda value: base64.b64encode(value).decode("ascii")
        if isinstance(hint, EnumType):
            return lambda member: member.value
        return self.mapping if dataclasses.is_dataclass(hint) else None

    def _stack_number(self, stack: Stack) -> int:
        number = self._numbers.get(id(stack))
        if number is None:
            number = self._numbers[id(stack)] = len(self.stacks)
            self._numbered.append(stack)
            self.stacks.append([self._sites.setdefault(site, len(self._sites)) for site in stack])
        return number


class Decoder:
    """Turns JSON values into records. It trusts numbers and text: the file has a checksum.

    `migrations` has a reader for each type that the file's format stored in another way.
    """

    def __init__(
        self, sites: list[dict[str, Any]], stacks: list[list[int]], migrations: dict[Any, Convert]
    ) -> None:
        self._stacks: list[Stack] = []
        self._leaves = {Stack: self._stacks.__getitem__, bytes: base64.b64decode, **migrations}
        self._readers: dict[tuple[type, tuple[str, ...]], Convert] = {}
        known = [self.record(Site, site) for site in sites]
        # Equal stacks become one object, which analysis then groups by identity.
        unique: dict[Stack, Stack] = {}
        for numbers in stacks:
            stack = tuple(known[number] for number in numbers)
            self._stacks.append(unique.setdefault(stack, stack))

    def record(self, kind: type, mapping: dict[str, Any]) -> Any:
        key = kind, tuple(mapping)
        if key not in self._readers:
            self._readers[key] = self.reader(kind, list(mapping))
        return self._readers[key](mapping.values())

    def reader(self, kind: type, names: list[str]) -> Convert:
        """Make the function that reads a row of these fields. The others get their defaults."""
        hints = field_types(kind)
        if unknown := [name for name in names if name not in hints]:
            raise UnknownName(f"{kind.__name__}.{unknown[0]}")
        converters = [_converter(hints[name], self._for_leaf) for name in names]
        return lambda row: kind(
            **{name: read(value) for name, read, value in zip(names, converters, row, strict=True)}
        )

    def _for_leaf(self, hint: Any) -> Convert | None:
        if hint in self._leaves:
            return self._leaves[hint]
        if isinstance(hint, EnumType):
            return functools.partial(_member, hint)
        return (
            functools.partial(self.record, hint) if hasattr(hint, "__dataclass_fields__") else None
        )


def _member(kind: Any, value: Any) -> Any:
    try:
        return kind(value)
    except ValueError:
        raise UnknownName(f"{kind.__name__} {value!r}") from None


def _settings_from_text(text: str) -> events.OptimizerSettings | None:
    """Read format 1's "betas=0.9,0.999 weight_decay=0|0.1", where "?" stands for no number."""

    def setting(numbers: str) -> events.Setting:
        return tuple(None if part == "?" else float(part) for part in numbers.split(",") if part)

    pairs = re.findall(r"(\S.*?)=(\S*)", text)
    values = {name: tuple(map(setting, groups.split("|"))) for name, groups in pairs}
    return events.OptimizerSettings(values) if values else None


_MIGRATIONS: dict[int, dict[Any, Convert]] = {1: {events.OptimizerSettings: _settings_from_text}}


def prepare() -> None:
    """Make the first `dumps` cheap in the processes forked from this one."""
    for kind in (Trace, Setup, Outcome, Cohort, Model, Site, *_KINDS.values()):
        field_types(kind)


def dumps(trace: Trace) -> str:
    encoder = Encoder()
    all_events = [event for rank in trace.ranks for event in rank.events]
    rows = [_dump([type(event).__name__, *encoder.row(event)]) for event in all_events]
    used = set(map(type, all_events))
    peers = [replace(peer, events=[]) for peer in trace.peers]
    run = encoder.mapping(replace(trace, events=[], peers=peers))
    del run["events"]
    header = {
        "buglab": "trace",
        "format": FORMAT,
        "run": run,
        "peer_events": [len(peer.events) for peer in trace.peers],
        "fields": {name: list(field_types(kind)) for name, kind in _KINDS.items() if kind in used},
        "sites": encoder.sites,
        "stacks": encoder.stacks,
    }
    lines = [_dump(header), *rows]
    return "\n".join([*lines, _dump({"events": len(rows), "crc32": _checksum(lines)}), ""])


def is_trace(path: Path) -> bool:
    """Tell a trace by how the file starts, so that a damaged one is never run as a script."""
    try:
        with path.open(encoding="utf-8-sig", errors="replace") as file:
            start = file.read(len(_SIGNATURE))
    except OSError:
        return False
    return bool(start) and _SIGNATURE.startswith(start)


def load(path: Path) -> Trace:
    try:
        if (size := path.stat().st_size) > MAX_BYTES:
            raise UsageError(
                f"{path} has {size / 2**20:,.0f} MiB, and a baseline may have "
                f"{MAX_BYTES // 2**20} MiB; record fewer steps with --steps"
            )
        text = path.read_text(encoding="utf-8-sig", errors="replace")
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    return loads(text, str(path))


def loads(text: str, name: str = "the trace") -> Trace:
    # Git may have changed the line ends.
    lines = [line for line in text.replace("\r\n", "\n").split("\n") if line]
    if not lines or not _SIGNATURE.startswith(lines[0][: len(_SIGNATURE)]):
        raise UsageError(f"{name} is not a buglab baseline; `buglab record` writes one")
    try:
        header = json.loads(lines[0])
        if header["format"] > FORMAT:
            raise UsageError(
                f"{name} has format {header['format']}, and this buglab reads formats up to "
                f"{FORMAT}; upgrade buglab"
            )
        footer = json.loads(lines[-1])
        if footer["events"] != len(lines) - 2 or footer["crc32"] != _checksum(lines[:-1]):
            raise ValueError
        decoder = Decoder(header["sites"], header["stacks"], _MIGRATIONS.get(header["format"], {}))
        trace: Trace = decoder.record(Trace, {"format": header["format"]} | header["run"])
        with _collector_paused():
            trace.events = list(_read_events(lines[1:-1], header["fields"], decoder))
        _hand_out_events(trace, header.get("peer_events", []))
    except UnknownName as error:
        raise UsageError(
            f"{name} holds {error}, which this buglab does not know; upgrade buglab"
        ) from None
    except (ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError):
        raise UsageError(f"{name} is truncated or damaged; record it again") from None
    return trace


def _hand_out_events(trace: Trace, counts: list[int]) -> None:
    """Give each peer its events, which follow rank 0's in the file."""
    for peer, count in reversed(list(zip(trace.peers, counts, strict=True))):
        start = len(trace.events) - count
        trace.events, peer.events = trace.events[:start], trace.events[start:]


def _read_events(lines: list[str], fields: dict[str, Any], decoder: Decoder) -> Iterator[Any]:
    if unknown := [name for name in fields if name not in _KINDS]:
        raise UnknownName(unknown[0])
    readers = {name: decoder.reader(_KINDS[name], names) for name, names in fields.items()}
    for start in range(0, len(lines), _LINES_AT_ONCE):
        for row in json.loads(f"[{','.join(lines[start : start + _LINES_AT_ONCE])}]"):
            yield readers[row[0]](row[1:])


@contextlib.contextmanager
def _collector_paused() -> Iterator[None]:
    """Pause garbage collection, which would walk the events again and again as they pile up."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _checksum(lines: list[str]) -> int:
    total = 0
    for line in lines:
        total = zlib.crc32(line.encode(), total)
    return total
