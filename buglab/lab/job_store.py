"""Store each job's trace on disk as it finishes, so that `--resume` runs only the rest."""

import gzip
import json
import os
import re
import threading
import zlib
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path

from buglab.errors import CannotJudge, UsageError
from buglab.execution.hardware import Gpus
from buglab.execution.job import Job, digest, input_digest
from buglab.execution.runner import Runner
from buglab.output_files import write_files
from buglab.trace import storage
from buglab.trace.model import Trace

FOLDER = ".jobs"
# Traces, the outcomes of `--tests`, and what a killed run left unfinished.
_STORED = re.compile(
    r"([0-9a-f]{64}\.gz|tests-[0-9a-f]{64}\.json)(\.\d+\.part)?|\.buglab-[0-9a-f]{32}"
)
Progress = Callable[[int, int], None]  # jobs done, jobs known


def manifest_in(out: Path) -> Path:
    return out / FOLDER / "manifest.json"


class JobStore:
    """A runner that stores what another runs. The caller must hold the output folder's lock."""

    def __init__(
        self,
        runner: Runner,
        out: Path,
        conditions: dict[str, str],
        resume: bool,
        progress: Progress,
    ) -> None:
        self._folder, self._progress = out / FOLDER, progress
        self._manifest, self._conditions = manifest_in(out), conditions
        self._files: dict[str, str] = {}  # absolute name to digest, of the code that has run
        self._inputs: dict[str, str] = {}  # the same for the data files that jobs read
        self._lock = threading.Lock()
        self._done = self.known = 0
        self.reused = 0
        self._runner = runner
        if resume and self._manifest.exists():
            self._check_unchanged()
        else:
            for path in self._folder.glob("*"):
                if _STORED.fullmatch(path.name):
                    path.unlink()
            self._write_manifest()

    def gpus(self) -> Gpus:
        return self._runner.gpus()

    def submit(self, job: Job) -> Future[Trace]:
        path = self._folder / f"{job.key()}.gz"
        self._count(known=1)
        if (stored := _read(path)) is not None and not job.changed_files(stored):
            self.reused += 1
            self._count(done=1)
            return _Stored(path)
        result: Future[Trace] = Future()

        def store(finished: Future[Trace]) -> None:
            try:
                self._keep(path, job, finished.result())
            except BaseException as error:
                result.set_exception(error)
            else:
                self._count(done=1)
                result.set_result(finished.result())

        self._runner.submit(job).add_done_callback(store)
        return result

    def _keep(self, path: Path, job: Job, trace: Trace) -> None:
        if not job.files and not (trace.outcome.completed and trace.steps):
            return  # a failed reference is not stored, since it may work on the next try
        root = job.target.project.root
        files = {str(root / n): was for n, was in trace.user_files.items() if n not in job.files}
        inputs = {str(root / n): _dated(root / n, was) for n, was in trace.input_files.items()}
        with self._lock:
            if files.keys() - self._files.keys() or inputs.keys() - self._inputs.keys():
                self._files, self._inputs = files | self._files, inputs | self._inputs
                self._write_manifest()
        _write(path, gzip.compress(storage.dumps(trace).encode(), compresslevel=1))

    def _count(self, done: int = 0, known: int = 0) -> None:
        with self._lock:
            self._done, self.known = self._done + done, self.known + known
            self._progress(self._done, self.known)

    def _write_manifest(self) -> None:
        manifest = {"conditions": self._conditions, "files": self._files, "inputs": self._inputs}
        _write(self._manifest, json.dumps(manifest, indent=1).encode())

    def _check_unchanged(self) -> None:
        refusal = "cannot resume: {}; run without --resume to start again"
        try:
            manifest = json.loads(self._manifest.read_bytes())
            conditions, self._files = dict(manifest["conditions"]), dict(manifest["files"])
            self._inputs = dict(manifest.get("inputs", {}))
        except (ValueError, LookupError, TypeError):
            raise UsageError(refusal.format(f"{self._manifest} is damaged")) from None
        for name, now in self._conditions.items():
            if (was := conditions.get(name, "")) != now:
                change = f"{name} changed, from {was or 'none'} to {now or 'none'}"
                raise UsageError(refusal.format(change))
        for name, was in self._files.items():
            if not Path(name).is_file() or digest(Path(name).read_bytes()) != was:
                raise UsageError(refusal.format(f"the source of {os.path.relpath(name)} changed"))
        for name, was in self._inputs.items():
            if not Path(name).is_file() or _dated(Path(name), input_digest(Path(name))) != was:
                raise UsageError(refusal.format(f"the data in {os.path.relpath(name)} changed"))


class _Stored(Future[Trace]):
    """A finished job whose trace is read when asked for, so that resuming holds few at a time."""

    def __init__(self, path: Path) -> None:
        super().__init__()
        self._path = path
        self.set_result(Trace())  # done from the start, so that callbacks run and waits end

    def result(self, timeout: float | None = None) -> Trace:
        trace = _read(self._path)
        if trace is None:
            raise CannotJudge(f"{self._path} was removed during the run")
        return trace


def _dated(path: Path, digest: str) -> str:
    """A large file's digest is only its size, so add the time at which it last changed."""
    return f"{digest} {path.stat().st_mtime_ns}" if " " in digest and path.exists() else digest


def _read(path: Path) -> Trace | None:
    """None for a missing or damaged file, whose job then runs again."""
    try:
        return storage.loads(gzip.decompress(path.read_bytes()).decode())
    except (OSError, EOFError, ValueError, zlib.error, UsageError):
        return None


def _write(path: Path, data: bytes) -> None:
    try:
        write_files({path: data})
    except UsageError as error:
        raise CannotJudge(
            f"{error}; the finished jobs are kept, and --resume goes on from them"
        ) from None
