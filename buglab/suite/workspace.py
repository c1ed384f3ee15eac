"""One throw-away copy of the project, with a mutant's files in place."""

import contextlib
import os
import pickle
import re
import shlex
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from buglab.execution import processes
from buglab.execution.isolation.environment import compiler_switches, keep_off_other_hosts
from buglab.execution.isolation.plan import plan_for
from buglab.execution.network.policy import Policy
from buglab.execution.target import PACKAGE_FOLDER, Target
from buglab.source.coverage_markers import marked
from buglab.source.formats import format_of
from buglab.suite.hook.code import MARKER
from buglab.suite.keeper import Order
from buglab.suite.layout import Layout

_HOOK_SOURCE = Path(__file__).with_name("hook")
_HOOK_PACKAGE = "_buglab_hook"
# Where a command such as `PYTHONPATH=src pytest` would drop the hook.
_SETS_PATH = re.compile(r"((?:^|[;&|\n])\s*(?:(?:export|env)\s+)?(?:\w+=\S*\s+)*?PYTHONPATH=)")


@dataclass(frozen=True)
class Variant:
    files: Mapping[str, bytes] = field(default_factory=dict)
    witnesses: tuple[tuple[str, int], ...] = ()
    # For a Python that ignores the hook. A test can see these markers, so its outcome is not used.
    marks_on_disk: bool = False


class Workspace:
    def __init__(self, scratch: Path, target: Target, layout: Layout) -> None:
        self._scratch, self._target, self._layout = scratch, target, layout
        self._tree, self._hook, self._temp = (scratch / name for name in ("copy", "hook", "tmp"))
        self._reached, self._refusals = scratch / "reached", scratch / "refusals"
        self._places = layout.places(self._tree)
        self.cwd = Path(f"{self._tree}{target.cwd.resolve()}")
        self.output = scratch / "output"

    def fill(self, variant: Variant) -> None:
        self._temp.mkdir()
        area, compiled = str(self._scratch / "area"), str(self._temp / "torchinductor_tests")
        environment = {"TORCHINDUCTOR_CACHE_DIR": compiled, **os.environ}
        self._plan = plan_for(self._target, variant.files, area, str(self._scratch), environment)
        self.network = Policy(self._plan.network)
        self._layout.build(self._tree)
        # A shell gets past the view of a job that a test has started.
        by_shell = f"mkdir -p {shlex.quote(str(self._reached))}"
        texts = {}
        for name, data in variant.files.items():
            original = self._target.project.root / name
            path = Path(f"{self._tree}{original}")
            lines = [line for file, line in variant.witnesses if file == name]
            if variant.marks_on_disk:
                data = marked(name, data, lines, f"__import__('os').system({by_shell!a})").data
                lines = []
            self._places.make_private(str(path), keep_contents=True)
            path.unlink(missing_ok=True)  # it may be read-only
            path.write_bytes(data)
            shutil.copymode(original, path)
            before, after = (format_of(name, each).text for each in (original.read_bytes(), data))
            texts[str(path)] = before, after, marked(name, data, lines, f"{MARKER}()").text
        self._write_hook(texts)

    def write_order(self, command: str) -> Path:
        """The file that tells a keeper to run this command here."""
        command, file = self._command(command), self._scratch / "order"
        order = Order(command, self.cwd, self._environment(), self._plan, self._refusals)
        file.write_bytes(pickle.dumps(order))
        return file

    def _command(self, text: str) -> str:
        hook = shlex.quote(str(self._hook))
        return _SETS_PATH.sub(lambda start: f"{start[0]}{hook}:", self._in_copy(text))

    def _environment(self) -> dict[str, str]:
        path = [str(self._hook), self._in_copy(os.environ.get("PYTHONPATH", ""))]
        inherited = dict(os.environ)
        keep_off_other_hosts(inherited, self._temp)
        return {
            **inherited,
            "PYTHONPATH": os.pathsep.join(filter(None, path)),
            "PYTHONDONTWRITEBYTECODE": "1",
            "PWD": str(self.cwd),
            "TMPDIR": str(self._temp),
            # A job that a test starts is confined already, and may write in this copy.
            "BUGLAB_ISOLATION": "python",
            **compiler_switches(self._plan.compile_cache, str(self._temp)),
            "GIT_OPTIONAL_LOCKS": "0",  # or `git status` would write to the linked repository
        }

    def was_reached(self) -> bool:
        return self._reached.exists()

    def refused_write(self) -> str:
        """The first path, if there was any."""
        logged = self._refusals.read_bytes() if self._refusals.exists() else b""
        return self.as_original(os.fsdecode(logged).partition("\n")[0])

    def as_original(self, text: str) -> str:
        return text.replace(str(self._tree), "")

    def _in_copy(self, text: str) -> str:
        """With the absolute paths into the project moved. A virtual environment's stay."""
        if shlex.quote(str(self._tree)) != str(self._tree):
            return text  # the hook still moves what Python runs
        folders = "|".join(map(re.escape, sorted(self._layout.copied, key=len, reverse=True)))
        path = re.compile(rf"""(?<![^\s'"=:<>(;&|])(?:{folders})(?=$|[/\s'":;&|)])[^\s'":;&|)]*""")
        return path.sub(
            lambda m: f"{self._tree}{m[0]}" if self._places.is_original(m[0]) else m[0], text
        )

    def _write_hook(self, texts: dict[str, tuple[str, str, str]]) -> None:
        package = self._hook / _HOOK_PACKAGE
        package.mkdir(parents=True)
        for source in _HOOK_SOURCE.glob("*.py"):
            shutil.copyfile(source, package / source.name)
        settings = {
            "hook": str(self._hook),
            "tree": str(self._tree),
            "copied": self._layout.copied,
            "shared": self._layout.shared,
            "writable": self._layout.writable,
            "texts": texts,
            "reached": str(self._reached),
            "refusals": str(self._refusals),
            "package": str(PACKAGE_FOLDER),
            "network": self._plan.network,
        }
        code = f"from {_HOOK_PACKAGE}.start import start\n\nstart(**{settings!a})\n"
        (self._hook / "sitecustomize.py").write_text(code, encoding="ascii")


@contextlib.contextmanager
def workspace_for(target: Target, layout: Layout, variant: Variant) -> Iterator[Workspace]:
    scratch = Path(tempfile.mkdtemp(prefix="buglab-tests-")).resolve()
    try:
        workspace = Workspace(scratch, target, layout)
        workspace.fill(variant)
        yield workspace
    finally:
        processes.remove_folder(scratch)
