"""Reads checkpoints, pickles, arrays and tables by key, inside the job that wrote them.

The script's own classes are never instantiated. A placeholder keeps the state of each object.
"""

import contextlib
import copyreg
import ctypes
import gzip
import importlib
import io
import mmap
import os
import pickle
import sqlite3
import struct
import sys
import types
import warnings
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from xxhash import xxh3_64_hexdigest

from buglab.comparison.contents import columns_in, contents_of, fingerprint, table_in
from buglab.probe import tensors
from buglab.probe.observers.output import scalar_in
from buglab.trace.model import Contents, Fingerprint

_TRUSTED = ("torch", "numpy", "pandas", "collections", "copyreg", "_codecs", "datetime", "pathlib")
_LARGEST_LOADED = 2**29  # bytes, of a format that cannot be read one array at a time
_MODULE_PARTS = ("_parameters", "_buffers", "_modules")


def read(path: str) -> Contents | None:
    """Return the file's contents, or None if its format cannot be read."""
    with contextlib.suppress(Exception), warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")
        with open(path, "rb") as file:
            start = file.read(16)
        if start.startswith(b"\x1f\x8b"):
            with gzip.open(path) as packed:
                text = packed.read(_LARGEST_LOADED + 1)
            if len(text) <= _LARGEST_LOADED:
                return _unpacked(path.removesuffix(".gz"), text)
        elif (value := _load(path, start)) is not None:
            return contents_of(value)
    return None


def _unpacked(path: str, data: bytes) -> Contents:
    try:
        return table_in(path, data.decode()) or columns_in(data.decode())
    except UnicodeDecodeError:
        return contents_of(data)  # without gzip's header, which holds the time


def _load(path: str, start: bytes) -> object:
    if start.startswith(b"PK"):
        return _archive(path)
    if start.startswith(b"\x93NUMPY"):
        with contextlib.suppress(ValueError):  # an array of objects is a pickle
            return _array(np.load(path, mmap_mode="r"))
        with open(path, "rb") as file:
            return _pickled_array(file)
    if start[8:9] == b"{":
        with sys.modules["safetensors"].safe_open(path, "pt") as file:
            return {key: _ToPlainData()(file.get_tensor(key)) for key in file.keys()}  # noqa: SIM118
    if start.startswith(b"\x89HDF"):
        return _hdf5(path)
    if os.path.getsize(path) > _LARGEST_LOADED:
        return None
    if start.startswith((b"PAR1", b"ARROW1")):
        module = importlib.import_module(
            f"pyarrow.{'parquet' if start[0] == ord('P') else 'feather'}"
        )
        return module.read_table(path).to_pydict()
    if start.startswith(b"SQLite format 3"):
        return _sqlite(path)
    if start.startswith(b"\x80"):
        return _pickles(path)
    return None


def _archive(path: str) -> object:
    with zipfile.ZipFile(path) as archive:
        names = [os.path.basename(name) for name in archive.namelist()]
        if "constants.pkl" in names:
            return _ToPlainData()(torch.jit.load(path, "cpu").state_dict())
        if "data.pkl" in names:
            loaded = torch.load(path, "cpu", _PICKLE, weights_only=False, mmap=True)
            return _ToPlainData(is_mapped=True)(loaded)
        found: dict[str, object] = {}
        for member in archive.infolist():
            if not member.filename.endswith(".npy") or member.file_size > _LARGEST_LOADED:
                found[member.filename] = Fingerprint((member.file_size,), member.CRC)
                continue
            try:
                value = _ToPlainData()(np.lib.format.read_array(archive.open(member)))
            except ValueError:
                value = _pickled_array(archive.open(member))
            found[member.filename.removesuffix(".npy")] = value
        return found


def _pickled_array(file: Any) -> object:
    is_short = np.lib.format.read_magic(file) == (1, 0)
    (np.lib.format.read_array_header_1_0 if is_short else np.lib.format.read_array_header_2_0)(file)
    return _ToPlainData()(_Unpickler(file).load())


def _pickles(path: str) -> object:
    """Load one pickle, several in a row, or a checkpoint in torch's legacy format."""
    found = []
    with open(path, "rb") as file:
        while file.peek(1):
            found.append(_Unpickler(file).load())
            if isinstance(found[0], int) and found[0] == torch.serialization.MAGIC_NUMBER:
                return _ToPlainData()(torch.load(path, "cpu", _PICKLE, weights_only=False))
    return _ToPlainData()(found if found[1:] else found[0])


def _hdf5(path: str) -> object:
    found: dict[str, object] = {}

    def add(name: str, item: Any) -> None:
        found.update({f"{name}@{key}": value for key, value in item.attrs.items()})
        if hasattr(item, "shape"):
            if item.nbytes > _LARGEST_LOADED:
                raise MemoryError
            found[name] = _ToPlainData()(item[()])

    with sys.modules["h5py"].File(path, locking=False) as file:
        add("", file)
        file.visititems(add)
    return found


def _sqlite(path: str) -> object:
    """The rows of each table, by column name."""
    with contextlib.closing(sqlite3.connect(f"{Path(path).as_uri()}?mode=ro", 0, uri=True)) as db:
        db.row_factory = sqlite3.Row
        tables = db.execute("select name from sqlite_master where type = 'table'").fetchall()
        select = {name: 'select * from "{}"'.format(name.replace('"', '""')) for [name] in tables}
        return {name: list(map(dict, db.execute(query))) for name, query in select.items()}


def _array(array: Any) -> object:
    return fingerprint(array) if array.ndim and array.dtype.kind in "biufc" else array.tolist()


class _Placeholder:
    """Replaces an untrusted class or function that a pickle names, and keeps its arguments."""

    parts: dict[Any, Any]

    def __new__(cls, *args: Any, **kwargs: Any) -> "_Placeholder":
        made = super().__new__(cls)
        made.parts = {"class": cls.__name__, **dict(enumerate(args)), **kwargs}
        return made

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        self.parts |= state if isinstance(state, dict) else {"state": state}

    def __setitem__(self, key: Any, value: Any) -> None:
        self.parts[key] = value

    def append(self, item: Any) -> None:
        self.parts.setdefault("items", []).append(item)


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) in (("copyreg", "_reconstructor"), ("copy_reg", "_reconstructor")):
            return _reconstructed
        if module.partition(".")[0] in _TRUSTED:
            return super().find_class(module, name)
        is_built_in = module in ("builtins", "__builtin__")
        if is_built_in and isinstance(found := super().find_class(module, name), type):
            return found
        return type(name, (_Placeholder,), {})


def _reconstructed(kind: Any, base: Any, state: Any) -> Any:
    rebuild = kind if issubclass(kind, _Placeholder) else vars(copyreg)["_reconstructor"]
    return rebuild(state) if rebuild is kind else rebuild(kind, base, state)


_PICKLE: Any = types.SimpleNamespace(
    __name__="pickle", Unpickler=_Unpickler, load=lambda file, **_: _Unpickler(file).load()
)


class _ToPlainData:
    """Turns a loaded object into mappings, lists, scalars and fingerprints."""

    def __init__(self, *, is_mapped: bool = False) -> None:
        self._is_mapped = is_mapped
        self._within: set[int] = set()

    def __call__(self, value: Any) -> object:
        if value is None or isinstance(value, str | int | float | bytes | np.generic):
            return value
        if id(value) in self._within:
            return None
        self._within.add(id(value))
        try:
            return self._converted(value)
        finally:
            self._within.remove(id(value))

    def _converted(self, value: Any) -> object:
        if isinstance(value, Tensor):
            return self._tensor(value)
        if isinstance(value, np.ndarray):
            return self(value.tolist()) if value.dtype.hasobject else _array(value)
        if isinstance(value, Mapping):
            return {key: self(part) for key, part in value.items()}
        if isinstance(value, set | frozenset):
            return sorted(map(str, value))
        if type(value).__module__.startswith("pandas") and hasattr(value, "reset_index"):
            return self(value.reset_index().to_dict("list"))
        if isinstance(value, list | tuple) or type(value).__name__ == "deque":
            return (tuple if isinstance(value, tuple) else list)(map(self, value))
        if isinstance(value, type | types.FunctionType | types.BuiltinFunctionType):
            return value.__name__
        parts = value.parts if isinstance(value, _Placeholder) else getattr(value, "__dict__", None)
        if parts and (isinstance(value, nn.Module) or "_modules" in parts):  # keys as in state_dict
            public = {key: part for key, part in parts.items() if not str(key).startswith("_")}
            parts = public | {
                key: part for name in _MODULE_PARTS for key, part in parts[name].items()
            }
        return self(parts) if parts else str(value)

    def _tensor(self, tensor: Tensor) -> object:
        if not tensors.has_local_values(tensor):
            return str(tuple(tensor.shape))
        local = tensors.plain(tensor)
        values = tensors.values_of(local.to_dense() if local.is_sparse else local)
        found = _array(
            values.reshape(*local.shape, *[2] * local.is_complex())
            if local.ndim
            else values.squeeze()
        )
        if self._is_mapped and type(tensor) in (Tensor, nn.Parameter) and not local.is_quantized:
            _release(local)
        return found


def _release(tensor: Tensor) -> None:
    """Drop a mapped tensor's pages, or a large checkpoint would count as the job's memory."""
    if tensor.layout is torch.strided and tensor.is_contiguous():
        start = -(-tensor.data_ptr() // mmap.PAGESIZE) * mmap.PAGESIZE
        size = (tensor.data_ptr() + tensor.nbytes - start) // mmap.PAGESIZE * mmap.PAGESIZE
        if size > 0:
            madvise = ctypes.CDLL(None).madvise
            madvise(ctypes.c_void_p(start), ctypes.c_size_t(size), mmap.MADV_DONTNEED)


def is_tensorboard_log(path: str) -> bool:
    with open(path, "rb") as file:
        return b"brain.Event:" in file.read(64)


def summaries_in(path: str) -> Iterator[tuple[str, str]]:
    """The histograms, images and texts in a TensorBoard log. The probe has seen its scalars."""
    names = ("tensorboard.compat.proto.event_pb2", "tensorboardX.proto.event_pb2")
    module = next((sys.modules[name] for name in names if name in sys.modules), None)
    with open(path, "rb") as file, contextlib.suppress(Exception):  # it may end mid-record
        while module and (header := file.read(12)):
            event = module.Event.FromString(file.read(struct.unpack("<Q", header[:8])[0]))
            file.seek(4, io.SEEK_CUR)
            for entry in event.summary.value:
                if entry.HasField("histo"):
                    yield entry.tag, f"{entry.histo.sum_squares:.7g}"
                elif scalar_in(entry) is None:
                    yield entry.tag, f"digest_{xxh3_64_hexdigest(entry.SerializeToString())}"
