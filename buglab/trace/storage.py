"""The trace's file format: a header line, a line for each event, and a closing line."""

import contextlib
import gc
import json
import re
import zlib
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from buglab.errors import UsageError
from buglab.trace import events, ranks
from buglab.trace.codec import Convert, Decoder, Encoder, UnknownName, field_types
from buglab.trace.model import FORMAT, Cohort, Model, Outcome, Setup, Trace
from buglab.trace.sites import Site

MAX_BYTES = 512 * 2**20
_SIGNATURE = '{"buglab":"trace"'
_KINDS: dict[str, Any] = {
    name: kind
    for name, kind in (vars(events) | vars(ranks)).items()
    if isinstance(kind, type) and issubclass(kind, events.Event)
}
_dump = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode
_LINES_AT_ONCE = 4096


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
