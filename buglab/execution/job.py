"""`Job`: one run of one target, with its seed, its limits and any replaced files."""

import dataclasses
import functools
import hashlib
import importlib.metadata
import json
import os
import platform
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from pathlib import Path
from typing import Literal

from buglab.execution.defaults import DEFAULT_STEPS, DEFAULT_TIMEOUT
from buglab.execution.target import PACKAGE_FOLDER, Target
from buglab.trace.model import Setup, Trace
from buglab.trace.watch import Cuts, Watch

Device = Literal["cpu", "cuda"]
DEVICES: tuple[Device, ...] = ("cpu", "cuda")
_MOST_HASHED_BYTES = 2**20
# torch raises a plain RuntimeError, so only its message identifies this error.
NOT_DETERMINISTIC = re.compile(r"([^:\n]{1,100}?) does not have a deterministic implementation")
_SPAWNING_WORDS = (b"spawn", b"start_processes")


class Determinism(Enum):
    """How strictly a job that can see a GPU is held to torch's deterministic kernels."""

    STRICT = auto()
    WHERE_POSSIBLE = auto()


@dataclass(frozen=True)
class Carry:
    """A folder through which one job hands the files that it wrote to the next job."""

    folder: str
    after_step: int | None = None  # fill it after this step; None: start with the files in it


class Link(bytes):
    """In `Job.files`, a symbolic link. The bytes are the path that it points to."""


@dataclass(frozen=True)
class Job:
    target: Target
    # Files that the job sees in place of the user's, by path from the project root. None hides one.
    files: Mapping[str, bytes | None] = field(default_factory=dict)
    # Statements, as file and first line. `Trace.witnessed` gets "file:line" for each that runs.
    witnesses: tuple[tuple[str, int], ...] = ()
    # An event type and a count. Witnessing stops at that event, and the latest statement comes
    # first.
    witness_until: tuple[str, int] | None = None
    seed: int | None = 0  # None: no seeding by buglab
    threads: int | None = 1  # shared among its ranks; None: what the script would take itself
    nproc: int = 1  # how many ranks buglab starts, as `torchrun --nproc-per-node` would
    as_rank: bool = False  # a single process gets torchrun's variables too
    max_steps: int | None = DEFAULT_STEPS
    timeout: float = DEFAULT_TIMEOUT
    memory_limit: int | None = None  # resident bytes; by default what the other jobs leave free
    device: Device | None = None  # "cpu" hides the GPUs, "cuda" is given one, None sees them all
    compile: bool = False  # otherwise what the script compiles runs eagerly
    short: bool = False  # cut each pass over a loader short, and scale down long intervals
    cuts: Cuts | None = None  # with `short`; if None, the runner fits them to the script
    stand_in: bool = False  # the CPU stands in for a GPU; the runner sets it where that is needed
    as_gpu: bool = False  # the CPU stands in, and the script is told that it has a GPU
    hosts_closed: bool = False  # refuse unreadable connections even before training begins
    measure_memory: bool = False
    experiments: bool = False  # the probe also gathers the evidence that only the rules read
    fast_clock: bool = False  # speed up the clock, to find the printed numbers that come from it
    reverse_sets: bool = False  # the user's sets of strings iterate backwards on all ranks but 0
    watch: Watch = field(default_factory=Watch)
    carry: Carry | None = None
    attempt: int = 0  # distinguishes a repeat from the first run, whose result may be stored

    @property
    def setup(self) -> Setup:
        return Setup(
            self.target.label,
            self.target.args,
            self.seed,
            self.threads,
            self.max_steps,
            world_size=self.nproc,
            nproc=self.nproc if self.as_rank or self.nproc > 1 else None,
            compile=self.compile,
            device=self.device,
            short=self.short,
            as_gpu=self.as_gpu,
            cuts=self.cuts,
        )

    @property
    def may_spawn(self) -> bool:
        """Whether the script's source mentions spawning. A wrong answer only costs time."""
        file = os.path.relpath(self.target.file, self.target.project.root)
        return any(word in (self.contents_of(file) or b"") for word in _SPAWNING_WORDS)

    def repeated(self) -> "Job":
        return dataclasses.replace(self, attempt=self.attempt + 1)

    def key(self) -> str:
        """A hash that is equal for jobs that give the same trace, wherever the project lies.

        It does not cover the modules that the script imports, which are known only after a run.
        Check those by giving a stored trace to `changed_files`.
        """
        target, root = self.target, self.target.project.root
        file, cwd, scope = (
            os.path.relpath(path, root) for path in (target.file, target.cwd, target.project.scope)
        )
        facts = {part.name: getattr(self, part.name) for part in dataclasses.fields(self)}
        del facts["timeout"], facts["memory_limit"]
        facts |= {
            "target": [target.label, file, cwd, scope, target.args, target.module],
            "function": [digest(target.function), target.import_path],
            "script": digest(self.contents_of(file)),
            "files": {name: digest(contents) for name, contents in self.files.items()},
            "witnesses": sorted(set(self.witnesses)),
            "watch": dataclasses.asdict(self.watch),
            "carry": self.carry and dataclasses.asdict(self.carry),
            "cuts": self.cuts and dataclasses.asdict(self.cuts),
            "software": _software(),
        }
        return hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()

    def changed_files(self, trace: Trace) -> list[str]:
        """The source files that an earlier run of this job used, and that have changed since."""
        return [
            name for name, was in trace.user_files.items() if digest(self.contents_of(name)) != was
        ]

    def contents_of(self, name: str) -> bytes | None:
        """A file under the root, as this job would find it."""
        root = self.target.project.root
        if name not in self.files or isinstance(self.files[name], Link):
            name = os.path.relpath(self.resolve(root / name), root)
        if name in self.files:
            return self.files[name]
        try:
            return (root / name).read_bytes()
        except OSError:
            return None

    def resolve(self, path: Path, most_links: int = 40) -> Path:
        """Follow the symbolic links in an absolute path, as this job would find them."""
        found = Path(path.anchor)
        for part in path.parts[1:]:
            found = found.parent if part == ".." else found / part
            name = os.path.relpath(found, self.target.project.root)
            link = self.files.get(name)
            if name not in self.files and os.path.islink(found):
                link = Link(os.readlink(bytes(found)))
            if isinstance(link, Link) and most_links:
                found = self.resolve(found.parent / os.fsdecode(link), most_links - 1)
        return found


def digest(contents: bytes | None) -> str:
    return "" if contents is None else hashlib.sha256(contents).hexdigest()


def input_digest(path: Path) -> str:
    """A digest of a small data file, or the size of a large one."""
    size = path.stat().st_size
    return f"{size} B" if size > _MOST_HASHED_BYTES else digest(path.read_bytes())


@functools.cache
def _software() -> list[str]:
    """The versions of what computes a trace, and a hash of the code that records it."""
    parts = ("execution", "probe", "source", "trace")
    sources = sorted(file for part in parts for file in (PACKAGE_FOLDER / part).rglob("*.py"))
    return [
        platform.python_version(),
        *map(importlib.metadata.version, ("torch", "numpy")),
        digest(b"".join(file.read_bytes() for file in sources)),
    ]
