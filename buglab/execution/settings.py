"""`[tool.buglab]` in the project's `pyproject.toml`."""

import os
import tomllib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from buglab.errors import UsageError, unknown_name
from buglab.execution.target import Target

_LISTS = {"ignore": "rule names", "writable": "paths"}


@dataclass(frozen=True)
class Settings:
    origin: str = ""
    ignore: tuple[str, ...] = ()
    writable: tuple[str, ...] = ()  # absolute, with no symlink


def settings_for(target: Target) -> Settings:
    """The nearest table above the script, or failing that, above the working directory."""
    for start in (target.file.parent, target.cwd):
        for folder in _up_to_the_repository(start):
            if (found := _read(folder / "pyproject.toml")) is not None:
                return found
    return Settings()


def _up_to_the_repository(start: Path) -> Iterator[Path]:
    for folder in (start, *start.parents):
        yield folder
        if (folder / ".git").exists():
            return


def _read(path: Path) -> Settings | None:
    name = os.path.relpath(path)
    try:
        data = path.read_bytes() if path.is_file() else b""
        # A fault in a file that says nothing about buglab is for other tools to report.
        tools = tomllib.loads(data.decode("utf-8-sig")).get("tool") if b"buglab" in data else None
    except (OSError, ValueError) as error:
        raise UsageError(f"cannot read {name}: {error}") from None
    if not isinstance(tools, dict) or "buglab" not in tools:
        return None
    table, origin = tools["buglab"], f"{name}: [tool.buglab]"
    if not isinstance(table, dict):
        raise UsageError(f"{origin} must be a table, not {table!r}")
    for key, value in table.items():
        if key not in _LISTS:
            raise unknown_name("setting", key, _LISTS, origin)
        if not isinstance(value, list) or not all(isinstance(item, str) for item in value):
            raise UsageError(f"{origin}: {key} must be a list of {_LISTS[key]}, not {value!r}")
    writable = (path.parent / os.path.expanduser(item) for item in table.get("writable", ()))
    return Settings(origin, tuple(table.get("ignore", ())), tuple(map(os.path.realpath, writable)))
