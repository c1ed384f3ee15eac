import textwrap

import pytest

from buglab.execution.job import Job
from buglab.execution.runner import LocalRunner
from buglab.execution.target import script_target


@pytest.fixture(scope="session")
def runner():
    """One fork server for the whole session, so that torch is imported once."""
    with LocalRunner() as shared:
        yield shared


@pytest.fixture
def write_script(tmp_path):
    def write(source, name="train.py"):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(source).lstrip("\n"), encoding="utf-8")
        return path

    return write


@pytest.fixture
def trace_of(runner, write_script, tmp_path, monkeypatch):
    """Run source text as `train.py` in a temporary project. Options are those of `Job`."""
    monkeypatch.chdir(tmp_path)

    def run(source, name="train.py", args=(), **options):
        return runner.run(Job(script_target(write_script(source, name), args), **options))

    return run
