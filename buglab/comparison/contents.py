"""Turn a file's contents into values by key. Nothing here unpickles or runs anything."""

import contextlib
import csv
import functools
import io
import itertools
import json
import math
import numbers
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64, xxh3_64_intdigest

from buglab.analysis.printed_lines import MASK, Line
from buglab.analysis.wording import told_apart
from buglab.trace.model import Contents, Fingerprint

MOST_CELLS = 5_000  # a longer column becomes one fingerprint
_MOST_ITEMS = 5_000  # a larger mapping is a column of keys and a column of values
_MOST_KEYS = 20_000
_LONGEST_CELL = 1_000
_LONGEST_ROW = 16  # a short list inside a list is a row, whose positions are columns
_DEEPEST = 32
_ALL_ARRAYS = "all arrays"
_PROJECTIONS = 8
_BLOCK = 2**14  # values that are projected at a time, so that a large array is never copied

Leaf = str | Fingerprint
T = TypeVar("T")
Columns: TypeAlias = dict[str, tuple[T, ...]]


def contents_of(value: object) -> Contents:
    """`value` is a tree of mappings and lists that hold arrays, fingerprints and scalars."""
    return _gathered(_leaves(value, "", _DEEPEST))


def table_in(path: str, text: str) -> Contents | None:
    """Read JSON, JSON Lines, CSV or TSV. None for any other text."""
    with contextlib.suppress(ValueError, RecursionError, csv.Error):
        if path.lower().endswith((".csv", ".tsv")):
            return _as_text(_gathered(_cells(text, "\t" if path.lower()[-3] == "t" else ",")))
        if text.lstrip().startswith(("{", "[")):
            with contextlib.suppress(ValueError):
                # One record alone is still a list, so that a second changes no key.
                is_list = path.lower().endswith(".jsonl")
                return _as_text(contents_of([json.loads(text)] if is_list else json.loads(text)))
            rows = [json.loads(row) for row in text.splitlines() if row.strip()]
            return _as_text(contents_of(rows))
    return None


def columns_in(text: str) -> Contents:
    """Reduce text that is too long to keep to columns: one for each number in each kind of line."""

    def leaves() -> Iterator[tuple[str, Leaf]]:
        for line in (Line(0, row) for row in text.splitlines()):
            if not line.numbers:
                yield "lines", line.text
            for index, word in enumerate(line.words):
                if word == MASK:
                    yield f"{line.template[:80]} ({line.key(index)})", line.tokens[index]

    return _as_text(_gathered(leaves()))


def _as_text(contents: Contents) -> Contents:
    contents.is_text = True
    return contents


def _cells(text: str, delimiter: str) -> Iterator[tuple[str, Leaf]]:
    rows: Iterator[list[str]] = filter(None, csv.reader(io.StringIO(text), delimiter=delimiter))
    header = next(rows, [])
    if any(as_number(cell) is not None for cell in header):
        rows, header = itertools.chain([header], rows), []
    yield from ((f"{name} (header)", name) for name in header)
    for row in rows:
        for number, cell in enumerate(row):
            name = header[number] if number < len(header) else ""
            yield name or f"column {number + 1}", cell.strip()


def _leaves(value: Any, key: str, depth: int) -> Iterator[tuple[str, Leaf]]:
    if isinstance(value, np.ndarray | np.generic) and not (value.ndim and _is_numeric(value)):
        value = value.tolist()
    if isinstance(value, np.ndarray):
        yield key, fingerprint(value)
    elif isinstance(value, Fingerprint):
        yield key, value
    elif isinstance(value, bytes | bytearray):
        yield key, unread([bytes(value)])
    elif not isinstance(value, Mapping | list | tuple):
        text = str(value)
        yield key, text if len(text) <= _LONGEST_CELL else unread([_encoded(text)])
    elif depth:
        for part_key, part in _parts(value, key):
            yield from _leaves(part, part_key, depth - 1)


def _parts(value: Mapping[Any, Any] | Sequence[Any], key: str) -> Iterator[tuple[str, Any]]:
    if isinstance(value, Mapping) and len(value) > _MOST_ITEMS:
        yield from _parts({"keys": list(value), "values": list(value.values())}, key)
    elif isinstance(value, Mapping):
        yield from ((f"{key}.{name}" if key else str(name), part) for name, part in value.items())
    elif len(value) <= _LONGEST_ROW and (isinstance(value, tuple) or key.endswith("[]")):
        yield from ((f"{key}[{index}]", part) for index, part in enumerate(value))
    elif len(value) > MOST_CELLS and all(isinstance(part, numbers.Real) for part in value):
        yield f"{key}[]", np.array(value)
    else:
        yield from ((f"{key}[]", part) for part in value)


def _is_numeric(array: NDArray[Any] | np.generic) -> bool:
    return array.dtype.kind in "biufc"


def _gathered(leaves: Iterable[tuple[str, Leaf]]) -> Contents:
    cells: dict[str, list[str]] = defaultdict(list)
    arrays: dict[str, list[Fingerprint]] = defaultdict(list)
    for key, leaf in leaves:
        if len(cells) + len(arrays) >= _MOST_KEYS and key not in cells and key not in arrays:
            key = "the remaining keys"
        cells[key].append(leaf) if isinstance(leaf, str) else arrays[key].append(leaf)
    for key in [key for key, column in cells.items() if len(column) > MOST_CELLS]:
        arrays[key].append(column_fingerprint(cells.pop(key)))
    return Contents(
        {key: tuple(column) for key, column in cells.items()},
        {
            key: (joined(each),) if each[MOST_CELLS:] else tuple(each)
            for key, each in arrays.items()
        },
    )


def as_number(text: str) -> float | None:
    try:
        return float(text.replace(",", ""))
    except ValueError:
        return None


def column_fingerprint(cells: Sequence[str]) -> Fingerprint:
    for kind in (np.int64, np.float64):
        with contextlib.suppress(ValueError, OverflowError):
            return fingerprint(np.array(cells, kind))
    return Fingerprint((len(cells),), xxh3_64_intdigest(_encoded("\0".join(cells))))


def _encoded(text: str) -> bytes:
    return text.encode(errors="backslashreplace")


def unread(chunks: Iterable[bytes]) -> Fingerprint:
    """Fingerprint bytes whose format is unknown."""
    digest, size = xxh3_64(), 0
    for chunk in chunks:
        digest.update(chunk)
        size += len(chunk)
    return Fingerprint((size,), digest.intdigest())


def joined(parts: Sequence[Fingerprint]) -> Fingerprint:
    """Combine fingerprints into one, which changes if two of them are swapped."""
    signs = np.random.RandomState(0).choice((-1.0, 1.0), (len(parts), _PROJECTIONS))
    rows = [row * p.projections for row, p in zip(signs, parts, strict=True) if p.projections]
    return Fingerprint(
        (sum(math.prod(part.shape) for part in parts),),
        xxh3_64_intdigest(_encoded(str([(part.shape, part.digest) for part in parts]))),
        sum(part.not_finite for part in parts),
        math.hypot(*(part.norm for part in parts)),
        tuple(np.sum(rows, axis=0).tolist()) if len(rows) == len(parts) else (),
        all(part.is_discrete for part in parts),
    )


def folded(contents: Contents) -> Contents:
    """The same contents, with one fingerprint for all the arrays."""
    parts = [part for _, column in sorted(contents.arrays.items()) for part in column]
    if len(parts) < 2:
        return contents
    return Contents(contents.cells, {_ALL_ARRAYS: (joined(parts),)}, contents.is_text)


def keyed_like(old: Contents, new: Contents) -> Contents:
    """Undo renames: give each key that only `new` has the name of the closest missing key."""

    def renamed(mine: Columns[T], theirs: Columns[T], gap: Callable[[T, T], float]) -> Columns[T]:
        found, spare = dict(theirs), [key for key in theirs if key not in mine]
        for key in (key for key in mine if key not in theirs and spare):
            spare.remove(nearest := min(spare, key=lambda k: gap(mine[key][-1], theirs[k][-1])))
            found[key] = found.pop(nearest)
        return found

    def cell_gap(a: str, b: str) -> float:
        x, y = as_number(a), as_number(b)
        return 0.0 if a == b else math.inf if x is None or y is None else abs(x - y)

    arrays = renamed(old.arrays, new.arrays, array_gap)
    return Contents(renamed(old.cells, new.cells, cell_gap), arrays, new.is_text)


def is_folded(contents: Contents) -> bool:
    return _ALL_ARRAYS in contents.arrays


def arrays_at(contents: Contents, key: str) -> Sequence[Fingerprint]:
    """A list that has become an array, or has grown too long to keep, is compared as an array."""
    return contents.arrays.get(key) or [column_fingerprint(contents.cells[key])]


def array_gap(a: Fingerprint, b: Fingerprint, least_norm: float = 0.0) -> float:
    """Estimate the distance between two arrays, relative to the larger."""
    if (a.shape, a.not_finite, len(a.projections)) != (b.shape, b.not_finite, len(b.projections)):
        return math.inf
    if a.digest == b.digest or not a.projections:
        return 0.0 if a.digest == b.digest else math.inf
    distance = math.dist(a.projections, b.projections) / math.sqrt(len(a.projections))
    size = distance / (max(a.norm, b.norm, least_norm * (not a.is_discrete)) or 1.0)
    return math.inf if math.isnan(size) else size


def described(a: Fingerprint, b: Fingerprint) -> list[str]:
    def describe(each: Fingerprint, norm: str) -> str:
        digest = f"digest {each.digest % 2**32:08x}"
        if not each.projections:
            return f"length {each.shape[0]:,}, {digest}"
        not_finite = f", {each.not_finite:,} not finite" * bool(each.not_finite)
        return f"shape {each.shape}{not_finite}, norm {norm}, {digest}"

    return list(map(describe, (a, b), told_apart(a.norm, b.norm)))


@np.errstate(all="ignore")
def fingerprint(array: NDArray[Any]) -> Fingerprint:
    """Baselines store the result, so this must never change."""
    flat = np.ascontiguousarray(array).reshape(-1)
    flat = flat.view(flat.real.dtype)  # a complex number is two
    signs, state = _signs(min(flat.size, _BLOCK))
    _GENERATOR.set_state(state)
    projections, squares, not_finite = np.zeros(_PROJECTIONS), 0.0, 0
    for start in range(0, flat.size, _BLOCK):
        block = flat[start : start + _BLOCK].astype(np.float64)
        left_out = ~np.isfinite(block)
        block[left_out] = 0
        not_finite += int(left_out.sum())
        squares += float(block @ block)
        projections += block @ signs[: block.size] * _GENERATOR.choice((-1.0, 1.0), _PROJECTIONS)
    return Fingerprint(
        array.shape,
        xxh3_64_intdigest(flat.view(np.uint8).data),
        not_finite,
        float(f"{math.sqrt(squares):.9g}"),
        tuple(float(f"{each:.9g}") for each in projections),
        array.dtype.kind in "biu",
    )


_GENERATOR = np.random.RandomState(0)  # unlike `Generator`, it is the same in every NumPy


@functools.lru_cache(maxsize=16)
def _signs(count: int) -> tuple[NDArray[Any], Any]:
    _GENERATOR.seed(0)
    return _GENERATOR.choice((-1.0, 1.0), (count, _PROJECTIONS)), _GENERATOR.get_state()
