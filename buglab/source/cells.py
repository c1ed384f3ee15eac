"""Replacing the source of a notebook's cells, and no other byte of its JSON."""

import codecs
import json
import re
from collections.abc import Iterator, Mapping, Sequence

_decode = json.JSONDecoder().raw_decode
_BETWEEN = re.compile(r"[\s,:]*")


def with_sources(data: bytes, sources: Mapping[int, Sequence[str]]) -> bytes:
    """`sources` holds lines without their ends, by the number of the cell, counted from 1."""
    text = data.decode("utf-8-sig")
    cells = list(_items(text, _member(text, text.index("{"), "cells")[0]))
    for number in sorted(sources, reverse=True):
        start, end = _member(text, cells[number - 1][0], "source")
        text = text[:start] + _respelt(text[start:end], sources[number]) + text[end:]
    return text.encode("utf-8-sig" if data.startswith(codecs.BOM_UTF8) else "utf-8")


def _items(text: str, opening: int) -> Iterator[tuple[int, int]]:
    """Where each value of an array lies, or each key and value of an object."""
    end = opening + 1
    while (gap := _BETWEEN.match(text, end)) and text[gap.end()] not in "]}":
        _, end = _decode(text, gap.end())
        yield gap.end(), end


def _member(text: str, opening: int, key: str) -> tuple[int, int]:
    items = list(_items(text, opening))
    pairs = zip(items[::2], items[1::2], strict=True)
    return {json.loads(text[slice(*name)]): value for name, value in pairs}[key]


def _respelt(old: str, lines: Sequence[str]) -> str:
    value = json.loads(old)
    ending = "\r\n" if "\r\n" in "".join(value) else "\n"
    if isinstance(value, str):
        return json.dumps(ending.join(lines), ensure_ascii=old.isascii())
    spans = list(_items(old, 0)) or [(1, 1)]
    spelling = {line: old[slice(*span)] for line, span in zip(value, spans, strict=False)}
    before, after = old[: spans[0][0]], old[spans[-1][1] :]
    between = old[spans[0][1] : spans[1][0]] if len(spans) > 1 else f",{before[1:]}"
    ended = [*(line + ending for line in lines[:-1]), *filter(None, lines[-1:])]
    spelt = (spelling.get(line) or json.dumps(line, ensure_ascii=old.isascii()) for line in ended)
    return before + between.join(spelt) + after if ended else "[]"
