"""The pytest plugin. Every pytest session loads it, so it imports the rest only when it is used."""

# pytest 6 has no public names for the types below.
from __future__ import annotations

import itertools
import re
import textwrap
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from buglab.commands.fixture import Gate
    from buglab.execution.runner import Runner

_TOLD = "buglab"
_LONGEST_NAME = 100


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("buglab").addoption(
        "--buglab-update",
        action="store_true",
        help="write the baselines of the selected tests, instead of comparing with them",
    )


@pytest.fixture(scope="session")
def _buglab_runner() -> Iterator[Runner]:
    """One for each pytest process, so that torch is imported once."""
    from buglab.execution.hardware import usable_cores
    from buglab.experiment.runs import open_runner

    with open_runner(min(2, usable_cores())) as runner:
        yield runner


@pytest.fixture
def buglab_gate(request: pytest.FixtureRequest, _buglab_runner: Runner) -> Gate:
    """Guards a training loop, with `assert_clean`, `assert_matches_baseline` and `assert_same`."""
    from buglab.commands.fixture import Gate

    return Gate(
        _buglab_runner,
        request.config.rootpath,
        _baselines_of(request.node),
        update=request.config.getoption("buglab_update"),
        # Properties travel with the report, so the summary also hears from xdist's workers.
        tell=lambda result: request.node.user_properties.append((_TOLD, str(result))),
    )


def pytest_terminal_summary(terminalreporter: Any) -> None:
    """Show what the commands would have printed beside a pass: a green dot does not say it."""
    told = [
        (report.nodeid, value)
        for outcome in ("passed", "failed")
        for report in terminalreporter.stats.get(outcome, ())
        for name, value in getattr(report, "user_properties", ())
        if name == _TOLD
    ]
    if told:
        terminalreporter.section("buglab")
        for test, text in sorted(told):
            terminalreporter.write_line(f"{test}\n{textwrap.indent(text, '  ')}")


def _baselines_of(test: pytest.Item) -> Iterator[Path]:
    """A file for each time that the test asks for one."""
    classes = [node.name for node in test.listchain() if isinstance(node, pytest.Class)]
    name = ".".join([*classes, test.name])
    safe = re.sub(r"[^A-Za-z0-9_.\[\]-]", "_", name)[:_LONGEST_NAME]
    if safe != name:
        safe += f"-{zlib.crc32(name.encode(errors='replace')):08x}"
    file = test.path if hasattr(test, "path") else Path(test.fspath)
    folder = file.parent / "baselines" / file.stem
    yield folder / f"{safe}.trace"
    for number in itertools.count(2):
        yield folder / f"{safe}.{number}.trace"
