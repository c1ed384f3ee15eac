"""Compiling a mutated file with its markers, which are in no file that a test could read."""

from __future__ import annotations

import builtins
import io
import os
import sys
from importlib.machinery import SourceFileLoader

from .places import Places

TYPE_CHECKING = False  # importing `typing` would slow every process down
if TYPE_CHECKING:
    from typing import Any

MARKER = "__buglab_reached__"
_ONLY_AST = 0x400
_FUTURE_FLAGS = 0x1FE0000


def define_marker(file: str) -> None:
    # Held here, where neither a test's mocks nor a job's private write area can replace it.
    waiting = [os.mkdir]

    def reached() -> bool:
        try:  # noqa: SIM105
            waiting and waiting.pop()(file)
        except (OSError, IndexError):
            pass
        return True

    # torch.compile then calls it while tracing, and does not break the graph.
    reached._dynamo_marked_constant = True  # type: ignore[attr-defined]
    setattr(builtins, MARKER, reached)


def replace_compile(places: Places, texts: dict[str, tuple[str, str, str]]) -> None:
    """`texts` has the original, the mutated and the marked text, by the path in the copy."""
    plain = builtins.compile
    names = {os.path.basename(path) for path in texts}

    def compile(
        source: Any,
        filename: Any,
        mode: str,
        flags: int = 0,
        dont_inherit: bool = False,
        *rest: Any,
        **options: Any,
    ) -> Any:
        if not dont_inherit:
            flags |= sys._getframe(1).f_code.co_flags & _FUTURE_FLAGS
        if isinstance(source, (str, bytes)) and not flags & _ONLY_AST:
            name = os.fsdecode(filename)
            if os.path.basename(name) in names or os.path.islink(name):
                known = texts.get(os.path.realpath(places.moved(name)))
                if known and _text_of(source) in map(_text_of, known[:2]):
                    source = known[2]
        return plain(source, filename, mode, flags, True, *rest, **options)

    builtins.compile = compile


def run_script(path: str) -> None:
    """In place of the interpreter, which would compile the main script without `compile`."""
    main = sys.modules["__main__"]
    loader = SourceFileLoader("__main__", path)
    vars(main).update(__file__=path, __cached__=None, __loader__=loader)
    exec(builtins.compile(loader.get_data(path), path, "exec", dont_inherit=True), vars(main))
    sys.exit()


def _text_of(source: str | bytes) -> str:
    if isinstance(source, bytes):
        import tokenize

        source = source.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        source = source.decode(tokenize.detect_encoding(io.BytesIO(source).readline)[0])
    return source.lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
