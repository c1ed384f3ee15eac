"""Most of these tests need no training, so their project is a sum, and its mutants are typed."""

import shlex
import sys
import tempfile
import textwrap

import pytest

from buglab.execution.target import script_target
from buglab.mutation.catalogue import CATALOGUE
from buglab.mutation.mutant import Mutant
from buglab.suite.suite import Suite

SOURCE = """\
def total():
    value = 1 + 1
    return value


def unused():
    return 5


if __name__ == "__main__":
    print(total())
"""


class Project:
    python = shlex.quote(sys.executable)

    def __init__(self, root, scratch):
        self.root, self.scratch = root, scratch
        self.write("pyproject.toml", "")
        self.write("src/loop.py", SOURCE)

    def write(self, name, text):
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(text if isinstance(text, bytes) else textwrap.dedent(text).encode())
        return path

    def mutant(self, old="1 + 1", new="1 + 2", setup=None):
        base = SOURCE.replace(*setup) if setup else SOURCE
        line = base[: base.index(old)].count("\n") + 1
        return Mutant(
            new,
            next(iter(CATALOGUE.values())),
            setup={"src/loop.py": base.encode()} if setup else {},
            files={"src/loop.py": base.replace(old, new).encode()},
            witnesses=(("src/loop.py", line),),
        )

    def suite(self, command, jobs=2, **options):
        target = script_target(self.root / "src/loop.py")
        return Suite(command, target, self.root / "out", jobs, **options)

    def checking(self, source, prefix=""):
        """A command that runs this source."""
        self.write("check.py", source)
        return f"{prefix}{self.python} check.py"

    def statuses(self, command, *mutants, **options):
        return [outcome.status for outcome in self.suite(command, **options).judge(mutants)]

    def snapshot(self):
        users = (
            path for path in self.root.rglob("*") if not path.is_relative_to(self.root / "out")
        )
        return {path: path.is_file() and path.read_bytes() for path in users}


@pytest.fixture(params=["overlay", "landlock"])
def either_way(request, monkeypatch):
    """Runs the tests in place if this machine has overlays, and then in a copy."""
    monkeypatch.setenv("BUGLAB_ISOLATION", request.param)


@pytest.fixture
def in_a_copy(monkeypatch):
    monkeypatch.setenv("BUGLAB_ISOLATION", "landlock")


@pytest.fixture
def project(tmp_path, monkeypatch):
    made = Project(tmp_path / "my project", tmp_path / "scratch")
    made.scratch.mkdir()
    monkeypatch.chdir(made.root)
    monkeypatch.setattr(tempfile, "tempdir", str(made.scratch))
    monkeypatch.delenv("PYTHONPATH", raising=False)
    yield made
    assert not list(made.scratch.glob("buglab-*"))
