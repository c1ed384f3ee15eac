"""Makes torch and the Hugging Face libraries, which open files in native code, use the view."""

import contextlib
import functools
import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from types import ModuleType
from typing import Any

import torch

from buglab.probe.imports import when_imported

Locate = Callable[[str], str]

# safetensors hands its path on to torch, and a real location must not be looked up again.
_already_located: ContextVar[bool] = ContextVar("already_located", default=False)


def redirect_native_files(
    for_reading: Locate, for_writing: Locate, for_overwriting: Locate
) -> None:
    """Each argument turns the script's path into a real location.

    `for_overwriting` is for saves that replace a whole file.
    """
    _redirect_archives(for_reading, for_overwriting)
    _redirect_mapped_files(_for_torch(for_reading), _for_torch(for_writing))
    when_imported("safetensors", lambda: _redirect_safetensors(for_reading, for_overwriting))
    when_imported("tokenizers", lambda: _redirect_tokenizers(for_reading, for_overwriting))
    when_imported("pyarrow", lambda: _redirect_arrow_caches(for_reading))


def _for_torch(locate: Locate) -> Locate:
    """torch encodes a path as UTF-8, whatever the locale by which Python has decoded it."""
    return lambda path: os.fsencode(locate(path)).decode(errors="surrogateescape")


def _redirect_archives(for_reading: Locate, overwrite: Locate) -> None:
    native: Any = torch._C
    keeping_name = functools.partial(_under_own_name, overwrite)
    for owner, name, position, keyword, locate in (
        # Used by torch.save, torch.export and torch.package.
        (native.PyTorchFileWriter, "__init__", 1, None, keeping_name),
        (native.PyTorchFileReader, "__init__", 1, None, for_reading),
        # Used by torch.jit.
        (native.ScriptModule, "save", 1, "filename", keeping_name),
        (native.ScriptModule, "_save_for_mobile", 1, "filename", keeping_name),
        (native.ScriptFunction, "save", 1, "filename", keeping_name),
        (native, "import_ir_module", 1, None, for_reading),
    ):
        redirected = _redirected(getattr(owner, name), position, keyword, _for_torch(locate))
        setattr(owner, name, redirected)


def _redirect_mapped_files(for_reading: Locate, for_writing: Locate) -> None:
    """Redirect what `torch.load(mmap=True)` uses. A shared mapping counts as a write."""

    def redirect(from_file: Callable[..., Any]) -> Callable[..., Any]:
        private = _redirected(from_file, 0, "filename", for_reading)
        shared = _redirected(from_file, 0, "filename", for_writing)

        @functools.wraps(from_file)
        def map_file(*args: Any, **options: Any) -> Any:
            is_shared = args[1] if len(args) > 1 else options.get("shared")
            return (shared if is_shared else private)(*args, **options)

        return map_file

    storage: Any = torch.UntypedStorage
    storage.from_file = staticmethod(redirect(storage.from_file))
    torch.from_file = redirect(torch.from_file)


def _redirect_safetensors(for_reading: Locate, overwrite: Locate) -> None:
    package = sys.modules["safetensors"]
    replacements = {
        "serialize_file": _redirected(package.serialize_file, 1, "filename", overwrite),
        "safe_open": _redirected_class(package.safe_open, for_reading),
    }
    originals = {name: getattr(package, name) for name in replacements}
    # If it was imported earlier, other modules hold the original functions too.
    for module in list(sys.modules.values()):
        if type(module) is ModuleType:
            for name, original in originals.items():
                if vars(module).get(name) is original:
                    setattr(module, name, replacements[name])


def _redirect_tokenizers(for_reading: Locate, overwrite: Locate) -> None:
    tokenizer = sys.modules["tokenizers"].Tokenizer
    tokenizer.save = _redirected(tokenizer.save, 1, "path", overwrite)
    tokenizer.from_file = staticmethod(_redirected(tokenizer.from_file, 0, "path", for_reading))


def _redirect_arrow_caches(for_reading: Locate) -> None:
    """`datasets` writes its cache through Python, and reads it back with these two."""
    arrow: Any = sys.modules["pyarrow"]
    arrow.input_stream = _redirected(arrow.input_stream, 0, "source", for_reading)
    map_file = arrow.memory_map
    map_to_read = _redirected(map_file, 0, "path", for_reading)

    def memory_map(path: Any, mode: str = "r") -> Any:
        return (map_to_read if mode in ("r", "rb") else map_file)(path, mode)

    arrow.memory_map = memory_map


def _redirected_class(original: type, locate: Locate) -> type:
    """Wrap a class that cannot be subclassed, so that annotations and `isinstance` still work."""
    construct = _redirected(original, 0, "filename", locate)

    class Replacement(type):
        def __call__(cls, *args: Any, **options: Any) -> Any:
            return construct(*args, **options)

        def __instancecheck__(cls, instance: object) -> bool:
            return isinstance(instance, original)

    return Replacement(original.__name__, (), {"__doc__": original.__doc__})


def _redirected(
    function: Callable[..., Any], position: int, keyword: str | None, locate: Locate
) -> Callable[..., Any]:
    @functools.wraps(function, updated=())
    def call(*args: Any, **options: Any) -> Any:
        is_positional = position < len(args)
        given = args[position] if is_positional else options.get(keyword or "")
        if _already_located.get() or not isinstance(given, str | os.PathLike):
            return function(*args, **options)
        path = os.fsdecode(given)
        location = locate(path)
        if is_positional:
            args = (*args[:position], location, *args[position + 1 :])
        else:
            options[keyword or ""] = location
        with _errors_naming(path, location):
            return function(*args, **options)

    return call


@contextlib.contextmanager
def _errors_naming(path: str, location: str) -> Iterator[None]:
    token = _already_located.set(True)
    try:
        yield
    except Exception as error:
        if len(error.args) == 1 and isinstance(message := error.args[0], str):
            if location in message:
                error.args = (message.replace(location, path),)
            elif directory := os.path.dirname(location):
                error.args = (message.replace(directory, os.path.dirname(path) or "."),)
        raise
    finally:
        _already_located.reset(token)


def _under_own_name(overwrite: Locate, path: str) -> str:
    """A location with the script's file name, because torch writes that into the archive."""
    location = overwrite(path)
    name = os.path.basename(path)
    if not name or os.path.basename(location) == name:
        return location
    alias = os.path.join(tempfile.mkdtemp(), name)
    os.symlink(location, alias)
    return alias
