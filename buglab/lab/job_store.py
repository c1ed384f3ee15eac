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
# By the manifest's key: what a message calls such a file, and how its digest is made.
_KINDS_OF_FILE: dict[str, tuple[str, Callable[[Path], str]]] = {
    "files": ("the source of", lambda path: digest(path.read_bytes())),
    "inputs": ("the data in", lambda path: _dated(path, input_digest(path))),
}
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
        # For each kind of file, the digests of those that jobs have read, by absolute name.
        self._digests: dict[str, dict[str, str]] = {kind: {} for kind in _KINDS_OF_FILE}
        self._submitted: set[Path] = set()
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
        """A job that has finished is not run again, and each caller gets a trace of its own."""
        path = self._folder / f"{job.key()}.gz"
        if (stored := _read(path)) is not None and not job.changed_files(stored):
            if path not in self._submitted:
                self._submitted.add(path)
                self.reused += 1
                self._count(done=1, known=1)
            return _Stored(path)
        result: Future[Trace] = Future()
        self._submitted.add(path)
        self._count(known=1)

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
        inputs = {name: _dated(root / name, was) for name, was in trace.input_files.items()}
        with self._lock:
            for kind, read in (("files", trace.user_files), ("inputs", inputs)):
                own = {str(root / n): was for n, was in read.items() if n not in job.files}
                if own.keys() - self._digests[kind].keys():
                    self._digests[kind] = own | self._digests[kind]
                    self._write_manifest()
        _write(path, gzip.compress(storage.dumps(trace).encode(), compresslevel=1))

    def _count(self, done: int = 0, known: int = 0) -> None:
        with self._lock:
            self._done, self.known = self._done + done, self.known + known
            self._progress(self._done, self.known)

    def _write_manifest(self) -> None:
        manifest = {"conditions": self._conditions, **self._digests}
        _write(self._manifest, json.dumps(manifest, indent=1).encode())

    def _check_unchanged(self) -> None:
        refusal = "cannot resume: {}; run without --resume to start again"
        try:
            manifest = json.loads(self._manifest.read_bytes())
            conditions = dict(manifest["conditions"])
            self._digests = {kind: dict(manifest[kind]) for kind in _KINDS_OF_FILE}
        except (ValueError, LookupError, TypeError):
            why = f"{self._manifest} is damaged, or an older buglab wrote it"
            raise UsageError(refusal.format(why)) from None
        for name, now in self._conditions.items():
            if (was := conditions.get(name, "")) != now:
                change = f"{name} changed, from {was or 'none'} to {now or 'none'}"
                raise UsageError(refusal.format(change))
        for kind, (what, digest_of) in _KINDS_OF_FILE.items():
            for name, was in self._digests[kind].items():
                if not Path(name).is_file() or digest_of(Path(name)) != was:
                    raise UsageError(refusal.format(f"{what} {os.path.relpath(name)} changed"))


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
