"""The pytest plugin. Every pytest session loads it, so it imports the rest only when it is used."""

import itertools
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from buglab.execution.runner import Runner
    from buglab.gate.fixture import Gate

_RECORDED = "buglab_recorded"
_LONGEST_NAME = 100


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("buglab").addoption(
        "--buglab-update",
        action="store_true",
        help="write the baselines of the selected tests, instead of comparing with them",
    )


@pytest.fixture(scope="session")
def _buglab_runner() -> Iterator["Runner"]:
    """One for each pytest process, so that torch is imported once."""
    from buglab.execution.runner import usable_cores
    from buglab.experiment.runs import open_runner

    with open_runner(min(2, usable_cores())) as runner:
        yield runner


@pytest.fixture
def buglab_gate(request: pytest.FixtureRequest, _buglab_runner: "Runner") -> "Gate":
    """Guards a training loop, with `assert_clean(loop)` and `assert_matches_baseline(loop)`."""
    from buglab.gate.fixture import Gate

    return Gate(
        _buglab_runner,
        request.config.rootpath,
        _baselines_of(request.node),
        update=request.config.getoption("buglab_update"),
        # Properties travel with the report, so the summary also hears from xdist's workers.
        recorded=lambda result: request.node.user_properties.append((_RECORDED, str(result))),
    )


def pytest_terminal_summary(terminalreporter: Any) -> None:
    lines = [
        value
        for outcome in ("passed", "failed")
        for report in terminalreporter.stats.get(outcome, ())
        for name, value in getattr(report, "user_properties", ())
        if name == _RECORDED
    ]
    if lines:
        terminalreporter.section("buglab baselines")
        for line in sorted(lines):
            terminalreporter.write_line(line)


def _baselines_of(test: pytest.Item) -> Iterator[Path]:
    """A file for each time that the test asks for one."""
    classes = [node.name for node in test.listchain() if isinstance(node, pytest.Class)]
    name = ".".join([*classes, test.name])
    safe = re.sub(r"[^A-Za-z0-9_.\[\]-]", "_", name)[:_LONGEST_NAME]
    if safe != name:
        safe += f"-{zlib.crc32(name.encode(errors='replace')):08x}"
    folder = test.path.parent / "baselines" / test.path.stem
    yield folder / f"{safe}.trace"
    for number in itertools.count(2):
        yield folder / f"{safe}.{number}.trace"
