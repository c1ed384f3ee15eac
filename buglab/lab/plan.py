"""What a lab run is asked to do: which loops, on which devices, in which precisions."""

import dataclasses
import importlib.metadata
import platform
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from buglab import loops
from buglab.errors import UsageError, unknown_name
from buglab.execution.devices import Gpus
from buglab.execution.job import Device, Job
from buglab.execution.target import Target, script_target
from buglab.experiment.options import RunOptions

DEVICES: tuple[Device, ...] = ("cpu", "cuda")
PRECISIONS = ("fp32", "bf16", "fp16")
REFERENCE_SEEDS = 5
MAX_SEEDS = 100


@dataclass(frozen=True)
class Loop:
    name: str
    takes_precision: bool = False
    # Arguments that make its evaluation large enough for a leak to exhaust a real limit.
    enlarged: tuple[str, ...] = ()

    def target(self, args: Sequence[str] = ()) -> Target:
        target = script_target(Path(loops.__file__).with_name(f"{self.name}.py"), args)
        return dataclasses.replace(target, label=f"buglab/loops/{self.name}.py")


LOOPS = {
    loop.name: loop
    for loop in (
        Loop("spiral"),
        Loop("amp", True, ("--width", "1024", "--validation-rows", "12800")),
        Loop("onecycle"),
        Loop("accumulation"),
        Loop("regression"),
    )
}


@dataclass(frozen=True)
class Subject:
    """One target on one device in one precision."""

    name: str
    target: Target
    loop: Loop | None = None  # None for a user's script
    # A user's script may choose these itself, and then they are observed.
    device: Device | None = None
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

    def __post_init__(self) -> None:
        for kind, given, known in (
            ("loop", self.loops, LOOPS),
            ("device", self.devices, DEVICES),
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
        if self.target is not None and len(set(self.devices)) > 1:
            raise UsageError("a script runs on one device: give --device once")

    @property
    def is_partial(self) -> bool:
        return any((self.loops, self.only, self.devices, self.precisions, self.shard))

    @property
    def command(self) -> str:
        return self.command_with()

    def command_with(self, *more: tuple[str, object]) -> str:
        return command_line(
            "run",
            self.target,
            ("--loop", ",".join(self.loops)),
            ("--only", ",".join(self.only)),
            ("--device", ",".join(self.devices)),
            ("--precision", ",".join(self.precisions)),
            ("--seeds", self.seeds),
            ("--steps", self.options.steps),
            ("--shard", self.shard and "/".join(map(str, self.shard))),
            *more,
        )

    @property
    def conditions(self) -> dict[str, str]:
        """What must not change if a run is to be resumed. The source is checked file by file."""
        versions = {name: importlib.metadata.version(name) for name in ("torch", "numpy", "buglab")}
        return {"the arguments": self.command, "Python": platform.python_version(), **versions}

    def reference_job(self, subject: Subject) -> Job:
        job = self.options.job(subject.target)
        return dataclasses.replace(job, device=subject.device, measure_memory=True)

    @property
    def reference_seeds(self) -> range:
        return range(self.seeds or REFERENCE_SEEDS)

    @property
    def mutant_seeds(self) -> range:
        return range(self.seeds or 1)


def command_line(name: str, target: Target | None, *options: tuple[str, object]) -> str:
    """An option without a value is left out."""
    words = ["python -m buglab", name, *([] if target is None else [target.command])]
    for flag, value in options:
        words += [flag, shlex.quote(str(value))] if value else []
    if target is not None and target.args:
        words += ["--", shlex.join(target.args)]
    return " ".join(words)


def subjects_of(request: Request, gpus: Gpus) -> list[Subject]:
    if "cuda" in request.devices and not gpus.found:
        raise UsageError(f"cannot run on cuda: {gpus.why_none}")
    devices = [device for device in DEVICES if device in (request.devices or DEVICES)]
    if request.target is not None:
        device = devices[0] if request.devices else None
        return [Subject(request.target.label, request.target, device=device)]
    subjects = [
        _built_in(loop, device, precision, gpus)
        for device in devices
        for loop in LOOPS.values()
        if loop.name in (request.loops or LOOPS)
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


def _built_in(loop: Loop, device: Device, precision: str, gpus: Gpus) -> Subject:
    skipped = ""
    if device == "cuda" and not gpus.found:
        skipped = gpus.why_none
    elif device == "cuda" and precision == "bf16" and not gpus.found[0].has_bf16:
        skipped = f"{gpus.found[0].name} has bf16 only by emulation"
    args = ["--device", device, *(["--precision", precision] if loop.takes_precision else [])]
    return Subject(loop.name, loop.target(args), loop, device, precision, skipped)
