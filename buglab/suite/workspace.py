"""Runs the test command once, with a mutant's files in place of the user's.

Under overlays the command runs in the project itself, exactly as a job does. Without them a shell
would not see the mutant, so the command runs in a throw-away copy of the project.
"""

import contextlib
import dataclasses
import json
import os
import re
import shlex
import shutil
import time
from collections.abc import Callable, Mapping
from pathlib import Path

from buglab.errors import CannotJudge
from buglab.execution.isolation import environment
from buglab.execution.isolation.plan import CannotMount, WriteRefused, plan_for
from buglab.execution.processes import read_tail
from buglab.execution.server import Launcher, SendRefused, ShellCommand, Worker
from buglab.execution.status import OUTPUT_FILE, Status, Topic, entry
from buglab.execution.target import START_UP_FOLDER, Target
from buglab.source.coverage_markers import marked
from buglab.source.formats import format_of
from buglab.suite.hook import MARKER
from buglab.suite.layout import Layout
from buglab.suite.write_guard import CopyPaths

_POLL_SECONDS = 0.2
_OUTPUT_BYTES, _OUTPUT_LINES = 8_000, 60
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
# Where a command such as `PYTHONPATH=src pytest` would drop the hook.
_SETS_PATH = re.compile(r"((?:^|[;&|\n])\s*(?:(?:export|env)\s+)?(?:\w+=\S*\s+)*?PYTHONPATH=)")


@dataclasses.dataclass(frozen=True)
class Variant:
    files: Mapping[str, bytes] = dataclasses.field(default_factory=dict)
    witnesses: tuple[tuple[str, int], ...] = ()
    # Put the markers in the files, for a Python that ignores the hook. A test can see them there,
    # so only whether they ran is used.
    marks_on_disk: bool = False


@dataclasses.dataclass(frozen=True)
class Attempt:
    code: int | None  # None if it was stopped
    reached: bool  # the mutated code ran
    output: str
    seconds: float
    notes: list[str]


class Workspace(contextlib.AbstractContextManager["Workspace"]):
    """The server and the scratch folder of one run. With no `layout`, no copy is made."""

    def __init__(self, target: Target, layout: Layout | None) -> None:
        self._target, self._layout = target, layout
        self._launcher = Launcher("spawn", os.environ)
        self._folder = folder = self._launcher.scratch
        self._hook, self._temp, self._tree = folder / "hook", folder / "tmp", f"{folder}/copy"
        self._prefix = self._tree if layout else ""  # before each of the project's absolute paths
        self._folders = {
            "copied": layout.copied if layout else [],
            "shared": layout.shared if layout else [],
            "writable": layout.writable if layout else [],
        }
        self._paths = CopyPaths(self._tree, **self._folders)

    def __exit__(self, *exception: object) -> None:
        self._launcher.close()

    def run(
        self,
        command: str,
        variant: Variant,
        timeout: float,
        should_stop: Callable[[], bool],
        *,
        overlays: bool,
    ) -> Attempt:
        worker = self._start(command, variant, overlays=overlays)
        began, status, is_stopped = time.monotonic(), worker.status, False
        while not worker.ended.wait(_POLL_SECONDS):
            is_answered = variant.marks_on_disk and status.has(Topic.WITNESSED)
            is_late = time.monotonic() - began > timeout
            if is_stopped := is_stopped or is_answered or is_late or should_stop():
                worker.kill()
        try:
            worker.raise_if_invalid()
        except SendRefused as error:
            raise CannotJudge(f"in the tests, {error}") from None
        except WriteRefused as error:
            raise WriteRefused(error.path.replace(self._tree, "")) from None
        output = read_tail(self._folder / OUTPUT_FILE, _OUTPUT_BYTES).replace(self._tree, "")
        lines = _COLOUR.sub("", output).splitlines()[-_OUTPUT_LINES:]
        code = None if is_stopped else worker.code
        return Attempt(
            128 - code if code and code < 0 else code,  # as a shell reports a signal
            status.has(Topic.WITNESSED),
            "\n".join(lines).strip("\n"),
            time.monotonic() - began,
            status.notes(),
        )

    def _start(self, command: str, variant: Variant, *, overlays: bool) -> Worker:
        self._temp.mkdir()
        variables = {"TORCHINDUCTOR_CACHE_DIR": f"{self._temp}/torchinductor_tests", **os.environ}
        plan = plan_for(self._target, variant.files, variables)
        plan = dataclasses.replace(plan, use_overlays=overlays and plan.use_overlays)
        if self._layout is None and not plan.use_overlays:
            raise CannotMount
        plan = plan.placed_in(self._folder, self._folder)
        files = self._write_hook(variant)
        if self._layout is not None:
            self._layout.build(self._paths)
            while files:
                self._write_in_copy(*files.popitem())
        cwd = Path(f"{self._prefix}{self._target.cwd.resolve()}")
        environment.prepare(variables, plan, str(self._temp))
        python_path = [str(self._hook), self._in_copy(os.environ.get("PYTHONPATH", ""))]
        variables.update(
            PYTHONPATH=os.pathsep.join(filter(None, python_path)),
            PWD=str(cwd),
            TMPDIR=str(self._temp),
            BUGLAB_ISOLATION="python",  # a job that a test starts is confined already
        )
        hook = shlex.quote(str(self._hook))
        command = _SETS_PATH.sub(lambda start: f"{start[0]}{hook}:", self._in_copy(command))
        return self._launcher.start(plan, variables, ShellCommand(command, cwd, files))

    def _write_hook(self, variant: Variant) -> dict[str, bytes]:
        """Write the folder that goes on PYTHONPATH. Returns the mutant's files, by their paths."""
        log = shlex.quote(Status(self._folder).file)
        by_shell = f"echo {shlex.quote(entry(Topic.WITNESSED))} >>{log}"
        files, texts = {}, {}
        for name, data in variant.files.items():
            original = self._target.project.root / name
            lines = [line for file, line in variant.witnesses if file == name]
            if variant.marks_on_disk:
                data = marked(name, data, lines, f"__import__('os').system({by_shell!a})").data
                lines = []
            before, after = (format_of(name, each).text for each in (original.read_bytes(), data))
            files[path := f"{self._prefix}{original}"] = data
            texts[path] = before, after, marked(name, data, lines, f"{MARKER}()").text
        paths = {"tree": self._tree, **self._folders}
        settings = {"folder": str(self._folder), "paths": paths, "texts": texts}
        self._hook.mkdir()
        (self._hook / "settings.json").write_text(json.dumps(settings), encoding="ascii")
        (self._hook / "sitecustomize.py").symlink_to(START_UP_FOLDER / "sitecustomize.py")
        return files

    def _write_in_copy(self, path: str, data: bytes) -> None:
        self._paths.make_private(path, keep_contents=True)
        Path(path).unlink(missing_ok=True)  # it may be read-only
        Path(path).write_bytes(data)
        shutil.copymode(path.removeprefix(self._tree), path)

    def _in_copy(self, text: str) -> str:
        """Point the text's absolute paths into the project at the copy, apart from a venv's."""
        if self._layout is None or shlex.quote(self._tree) != self._tree:
            return text  # the hook still redirects what Python runs
        folders = "|".join(map(re.escape, sorted(self._layout.copied, key=len, reverse=True)))
        path = re.compile(rf"""(?<![^\s'"=:<>(;&|])(?:{folders})(?=$|[/\s'":;&|)])[^\s'":;&|)]*""")
        return path.sub(
            lambda m: f"{self._tree}{m[0]}" if self._paths.is_original(m[0]) else m[0], text
        )
