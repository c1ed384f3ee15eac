"""What a lab run is asked to do: which mutants, on which loops, devices and precisions.

The default run holds:
- every core mistake and every control on the tutorial loops, in each of their precisions;
- every core mistake of `zero_grad`, clipping or scheduling on each variant of a tutorial loop;
- every mistake on the loops that its catalogue entry names.

`--all` adds the other core mistakes on the variants, and every mistake that is not about ranks
on the tutorial and general loops.
"""

import dataclasses
import importlib.metadata
import platform
import re
import shlex
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from pathlib import Path
from types import MappingProxyType

from buglab import loops
from buglab.errors import UsageError, unknown_name
from buglab.execution.hardware import Gpus
from buglab.execution.job import DEVICES, Job
from buglab.execution.target import Target, script_target
from buglab.experiment.options import RunOptions
from buglab.lab.results import MOST_SHARDS
from buglab.mutation.catalogue import CATALOGUE, FOR_RANKS
from buglab.mutation.mutant import Entry, Group, Mutant
from buglab.mutation.operators import gradients, optimizer
from buglab.version import VERSION

_OF_THE_UPDATE = (*gradients.ZERO_GRAD, *gradients.CLIPPING, *optimizer.SCHEDULING)
PRECISIONS = ("fp32", "bf16", "fp16")
REFERENCE_SEEDS = 5
MAX_SEEDS = 100


class Purpose(Enum):
    TUTORIAL = auto()  # one of the three loops that the tutorials teach
    VARIANT = auto()  # a tutorial loop with another optimizer, or without clipping
    GENERAL = auto()  # a complete loop of another kind, which many mistakes apply to
    SPECIAL = auto()  # written for the few mistakes that name it


@dataclass(frozen=True)
class Loop:
    name: str
    purpose: Purpose
    takes_precision: bool = False
    # Arguments that make its evaluation large enough for a leak to exhaust a real limit.
    enlarged: tuple[str, ...] = ()
    variant_of: str = ""  # the loop whose script it runs, with `args`
    args: tuple[str, ...] = ()
    nproc: int | None = None  # its ranks, if it has several
    oldest_torch: tuple[int, ...] = ()

    def why_unavailable(self) -> str:
        installed = importlib.metadata.version("torch")
        if tuple(map(int, installed.split(".")[:2])) >= self.oldest_torch:
            return ""
        return f"it needs torch {'.'.join(map(str, self.oldest_torch))}, and this is {installed}"

    def runs_by_default(self, entry: Entry) -> bool:
        if self.name in entry.loops:
            return True
        if self.purpose is Purpose.VARIANT:
            return entry.group is Group.CORE and entry in _OF_THE_UPDATE
        return self.purpose is Purpose.TUTORIAL and entry.group is not Group.FURTHER

    def runs_under_all(self, entry: Entry) -> bool:
        if self.name in entry.loops:
            return True
        if self.purpose is Purpose.VARIANT:
            return entry.group is Group.CORE
        return self.purpose is not Purpose.SPECIAL and entry not in FOR_RANKS

    def left_to_all(self) -> list[str]:
        """The entries that `--all` runs on this loop and the default run does not."""
        return [
            name
            for name, entry in CATALOGUE.items()
            if self.runs_under_all(entry) and not self.runs_by_default(entry)
        ]

    def target(self, args: Sequence[str] = ()) -> Target:
        file = f"{self.variant_of or self.name}.py"
        target = script_target(Path(loops.__file__).with_name(file), (*self.args, *args))
        return dataclasses.replace(target, label=f"buglab/loops/{file}")


def _spiral(name: str, *args: str) -> Loop:
    return Loop(name, Purpose.VARIANT, variant_of="spiral", args=args)


_IN_ORDER = (
    Loop("spiral", Purpose.TUTORIAL),
    Loop(
        "amp",
        Purpose.TUTORIAL,
        takes_precision=True,
        enlarged=("--width", "1024", "--validation-rows", "12800"),
    ),
    Loop("onecycle", Purpose.TUTORIAL),
    Loop("accumulation", Purpose.GENERAL),
    Loop("regression", Purpose.GENERAL),
    Loop("transformer", Purpose.GENERAL),
    Loop("recurrent", Purpose.GENERAL),
    Loop("averaged", Purpose.SPECIAL),
    Loop("distributed", Purpose.SPECIAL, nproc=2),
    _spiral("spiral-unclipped", "--max-norm", "inf"),
    _spiral("spiral-sgd", "--optimizer", "sgd"),
    _spiral("spiral-sgd-unclipped", "--optimizer", "sgd", "--max-norm", "inf"),
    Loop(
        "transformer-resumed",
        Purpose.SPECIAL,
        variant_of="transformer",
        args=("--restart-after", "2"),
    ),
    Loop(
        "distributed-fsdp",
        Purpose.SPECIAL,
        variant_of="distributed",
        args=("--shard",),
        nproc=2,
        oldest_torch=(2, 6),
    ),
    Loop("tagger", Purpose.SPECIAL),
)
# Read-only, because results and shards follow this order.
LOOPS = MappingProxyType({loop.name: loop for loop in _IN_ORDER})


@dataclass(frozen=True)
class Subject:
    """One target on one device in one precision."""

    name: str
    target: Target
    loop: Loop | None = None  # None for a user's script
    # None if a user's script chooses these itself. They are then read from its run.
    device: str | None = None
    precision: str | None = None
    skipped: str = ""


@dataclass(frozen=True)
class Request:
    target: Target | None = None
    loops: tuple[str, ...] = ()
    only: tuple[str, ...] = ()
    devices: tuple[str, ...] = ()
    precisions: tuple[str, ...] = ()
    seeds: int | None = None
    options: RunOptions = field(default_factory=RunOptions)
    shard: tuple[int, int] | None = None
    all_trials: bool = False
    known_devices: tuple[str, ...] = DEVICES  # the tests add a stand-in

    def __post_init__(self) -> None:
        for kind, given, known in (
            ("loop", self.loops, LOOPS),
            ("device", self.devices, self.known_devices),
            ("precision", self.precisions, PRECISIONS),
        ):
            for name in given:
                if name not in known:
                    raise unknown_name(kind, name, known)
        if self.seeds is not None and not 1 <= self.seeds <= MAX_SEEDS:
            raise UsageError(f"--seeds must be from 1 to {MAX_SEEDS}, not {self.seeds}")
        if self.target is not None and (self.loops or self.precisions):
            flag = "--loop" if self.loops else "--precision"
            raise UsageError(f"{flag} is for the built-in loops; a script's arguments go after --")
        if self.target is None and self.options.nproc:
            raise UsageError("--nproc is for your own script; the built-in loops set their own")
        if self.target is None and (self.options.short or self.options.as_gpu):
            flag = "--short" if self.options.short else "--as-gpu"
            raise UsageError(f"{flag} is for your own script; the built-in loops do not need it")
        if self.target is not None and len(set(self.devices)) > 1:
            raise UsageError("a script runs on one device: give --device once")

    @property
    def is_partial(self) -> bool:
        return any((self.loops, self.only, self.devices, self.precisions, self.shard))

    def covers(self, loop: Loop | None, mutant: str) -> bool:
        """Whether this mutant runs on that loop. It always does if the user has named both."""
        if loop is None or (self.loops and self.only):
            return True
        entry = CATALOGUE.get(mutant.partition("@")[0])
        return entry is not None and loop.runs_under_all(entry)

    def left_out(self, loop: Loop | None) -> list[str]:
        """The catalogue entries that only `--all` would run on this loop."""
        if loop is None or self.all_trials or self.loops or self.only:
            return []
        return loop.left_to_all()

    @property
    def command(self) -> str:
        return self.command_with()

    def command_with(self, *more: tuple[str, object]) -> str:
        return command_line(
            "run",
            self.target,
            ("--all", self.all_trials),
            ("--loop", ",".join(self.loops)),
            ("--only", ",".join(self.only)),
            ("--device", ",".join(self.devices)),
            ("--precision", ",".join(self.precisions)),
            ("--seeds", self.seeds),
            ("--steps", self.options.steps),
            ("--nproc", self.options.nproc),
            ("--threads", self.options.threads),
            ("--compile", self.options.compile),
            ("--short", self.options.short),
            ("--as-gpu", self.options.as_gpu),
            ("--shard", self.shard and "/".join(map(str, self.shard))),
            *more,
        )

    @property
    def conditions(self) -> dict[str, str]:
        """What must stay the same for `--resume`. Source files are checked separately."""
        versions = {name: importlib.metadata.version(name) for name in ("torch", "numpy")}
        versions["buglab"] = VERSION
        return {"the arguments": self.command, "Python": platform.python_version(), **versions}

    def reference_job(self, subject: Subject) -> Job:
        device = subject.device if subject.device in DEVICES else None
        nproc = subject.loop.nproc if subject.loop else self.options.nproc
        options = dataclasses.replace(self.options, device=device, nproc=nproc)
        job = options.job(subject.target, threads=1)
        return dataclasses.replace(job, measure_memory=True, experiments=True)

    @property
    def reference_seeds(self) -> range:
        return range(self.seeds or REFERENCE_SEEDS)

    @property
    def mutant_seeds(self) -> range:
        return range(self.seeds or 1)


def command_line(name: str, target: Target | None, *options: tuple[str, object]) -> str:
    """An option without a value is left out, and one that is True is a bare flag."""
    words = ["python -m buglab", name, *([] if target is None else [target.command])]
    for flag, value in options:
        if value:
            words += [flag] if value is True else [flag, shlex.quote(str(value))]
    if target is not None and target.args:
        words += ["--", shlex.join(target.args)]
    return " ".join(words)


def subjects_of(request: Request, gpus: Gpus) -> list[Subject]:
    if "cuda" in request.devices and not gpus.found:
        raise UsageError(f"cannot run on cuda: {gpus.why_none}")
    devices = [each for each in request.known_devices if each in (request.devices or DEVICES)]
    if request.target is not None:
        device = devices[0] if request.devices else None
        return [Subject(request.target.label, request.target, device=device)]
    subjects = [
        _built_in(loop, device, precision, gpus)
        for device in devices
        for loop in LOOPS.values()
        if loop.name in (request.loops or LOOPS)
        if not request.only or any(request.covers(loop, name) for name in request.only)
        for precision in (PRECISIONS if loop.takes_precision else PRECISIONS[:1])
        if precision in (request.precisions or PRECISIONS)
    ]
    if not subjects:
        mixed = ", ".join(loop.name for loop in LOOPS.values() if loop.takes_precision)
        asked = ", ".join(request.precisions)
        raise UsageError(
            f"{', '.join(request.loops)} runs in fp32 only; {mixed} also runs in {asked}"
        )
    return subjects


def _built_in(loop: Loop, device: str, precision: str, gpus: Gpus) -> Subject:
    skipped = loop.why_unavailable()
    if device == "cuda" and not gpus.found:
        skipped = gpus.why_none
    elif device != "cpu" and loop.nproc:
        skipped = f"a loop of {loop.nproc} ranks needs a GPU for each, and the lab gives a job one"
    elif device == "cuda" and precision == "bf16" and not gpus.found[0].has_bf16:
        skipped = f"{gpus.found[0].name} has bf16 only by emulation"
    args = ["--device", device, *(["--precision", precision] if loop.takes_precision else [])]
    return Subject(loop.name, loop.target(args), loop, device, precision, skipped)


def check_early(only: Sequence[str]) -> None:
    """Refuse unknown mutant names before any training. Suffixes after `@` are checked later."""
    for name in only:
        if not could_name_a_mutant(name):
            raise unknown_name("mutant", name, CATALOGUE)


def could_name_a_mutant(name: str) -> bool:
    return any(re.match(rf"{known}($|[^a-z-]|--)", name) for known in CATALOGUE)


def check_all_found(only: Sequence[str], mutants: Iterable[Mutant]) -> None:
    names = {name for mutant in mutants for name in (mutant.name, mutant.entry.name)}
    for name in only:
        if name not in names:
            for loop in CATALOGUE[name].loops if name in CATALOGUE else ():
                if why := LOOPS[loop].why_unavailable():
                    raise UsageError(f"{name} runs on {loop}, but {why}")
            raise unknown_name("mutant", name, sorted(names))


def chosen(mutants: Sequence[Mutant], only: Sequence[str]) -> list[Mutant]:
    return [m for m in mutants if not only or m.name in only or m.entry.name in only]


def parse_shard(text: str) -> tuple[int, int]:
    found = re.fullmatch(r"(\d{1,9})/(\d{1,9})", text)
    if found is None or not 1 <= int(found[1]) <= int(found[2]) <= MOST_SHARDS:
        raise UsageError(f"--shard takes I/N with I from 1 to N, such as 2/4, not {text!r}")
    return int(found[1]), int(found[2])


def in_shard(mutants: Sequence[Mutant], shard: tuple[int, int] | None, offset: int) -> list[Mutant]:
    """Deal out the mutants in turn, runnable ones first, so that shards get equal work."""
    if shard is None:
        return list(mutants)
    dealt = sorted(mutants, key=lambda mutant: bool(mutant.not_applicable))
    mine = {m.name for turn, m in enumerate(dealt, offset) if turn % shard[1] == shard[0] - 1}
    return [mutant for mutant in mutants if mutant.name in mine]
