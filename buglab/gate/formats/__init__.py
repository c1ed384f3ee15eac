"""Private. The results of `check`, `diff` and `record` as text, JSON, annotations and JUnit XML."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from buglab.gate.results import Result

# Each has a module here, `as_<format>`, with `result` and `error`.
FORMATS = ("text", "json", "github", "junit")


def render(result: "Result", format: str) -> str:
    return str(importlib.import_module(f"{__name__}.as_{format}").result(result))


def render_error(message: str, exit_code: int, format: str) -> str:
    return str(importlib.import_module(f"{__name__}.as_{format}").error(message, exit_code))
