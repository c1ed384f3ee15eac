"""Reads `[tool.buglab]` from the project's `pyproject.toml`."""

import difflib
import os
import re
import tomllib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from buglab.errors import UsageError, unknown_name
from buglab.execution.network.policy import split_entry
from buglab.execution.target import Target

_LISTS = {"ignore": "rule names", "writable": "paths", "reachable": "hosts", "ship": "paths"}


@dataclass(frozen=True)
class Settings:
    origin: str = ""
    ignore: tuple[str, ...] = ()
    writable: tuple[str, ...] = ()  # absolute, with no symlink
    reachable: tuple[str, ...] = ()
    ship: tuple[str, ...] = ()  # absolute paths that go to a Ray cluster although Git ignores them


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
        # An error in a file that says nothing about buglab is for other tools to report.
        is_ours = re.search(rb"buglab|^\s*(writable|reachable)\s*=", data, re.I | re.M)
        document = tomllib.loads(data.decode("utf-8-sig")) if is_ours else {}
    except (OSError, ValueError) as error:
        raise UsageError(f"cannot read {name}: {error}") from None
    if misspelt := next(_misspelt_tables(document), None):
        raise UsageError(f"{name}: [{misspelt}] is not read; buglab's table is [tool.buglab]")
    tools = document.get("tool")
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
    return Settings(
        origin,
        tuple(table.get("ignore", ())),
        tuple(_writable_path(item, path.parent, origin) for item in table.get("writable", ())),
        tuple(_checked_host(item, origin) for item in table.get("reachable", ())),
        tuple(os.path.normpath(path.parent / item) for item in table.get("ship", ())),
    )


def _misspelt_tables(document: dict[str, object]) -> Iterator[str]:
    """Tables that hold buglab's settings under a slightly wrong name, such as [tools.buglab]."""
    tables = dict(document)
    for outer, table in document.items():
        if isinstance(table, dict):
            tables |= {f"{outer}.{inner}": value for inner, value in table.items()}
    for name, table in tables.items():
        is_near = difflib.get_close_matches(name.lower().rpartition(".")[2], ["buglab"], cutoff=0.8)
        if name != "tool.buglab" and is_near and isinstance(table, dict) and table.keys() & _LISTS:
            yield name


def _writable_path(item: str, folder: Path, origin: str) -> str:
    for variable in re.findall(r"\$\{?(\w+)", item):
        if not os.environ.get(variable):
            raise UsageError(f"{origin}: writable names {item}, but ${variable} is not set")
    return os.path.realpath(folder / os.path.expanduser(os.path.expandvars(item)))


def _checked_host(item: str, origin: str) -> str:
    try:
        split_entry(item)
    except ValueError:
        raise UsageError(
            f"{origin}: reachable takes a host, as in example.com, *.example.com or "
            f"localhost:9000, and not {item!r}"
        ) from None
    return item
