"""Finds the cores, memory and GPUs of this machine.

Nothing here touches CUDA in this process, because a fork of it could then not use the GPU.
"""

import collections
import contextlib
import ctypes
import functools
import importlib.metadata
import importlib.util
import json
import os
import platform
import subprocess
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import psutil

from buglab.errors import UsageError

_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
_GPU_MEMORY_NODE = "/dev/nvidia-uvm"
_DRIVER_FILES = ("/dev/nvidiactl", "/proc/driver/nvidia", "/dev/dxg", "/dev/kfd")
_NOT_INITIALIZED = 3  # the driver's CUDA_ERROR_NOT_INITIALIZED
_LIST_GPUS = """
import json, torch
gpus = []
for index in range(torch.cuda.device_count() if torch.cuda.is_available() else 0):
    with torch.cuda.device(index):
        gpus.append([torch.cuda.get_device_name(), torch.cuda.is_bf16_supported(False)])
print(json.dumps(gpus))
"""
_CPU_FACTS = ("model name", "flags", "CPU part", "Features")


def usable_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def threads_for_each(jobs: int) -> int:
    """An equal share of the cores for each job, and no more than a plain script would take."""
    cores = min(usable_cores(), psutil.cpu_count(logical=False) or usable_cores())
    share = cores // (jobs * xdist_workers())
    return max(1, min(share, _count_in("OMP_NUM_THREADS") or share))


def xdist_workers() -> int:
    """How many of pytest-xdist's workers share this machine. 1 outside them."""
    return _count_in("PYTEST_XDIST_WORKER_COUNT") or 1


def _count_in(variable: str) -> int:
    value = os.environ.get(variable, "")
    return int(value) if value.isdecimal() else 0


@dataclass(frozen=True)
class Gpu:
    visible_as: str  # its entry in CUDA_VISIBLE_DEVICES
    name: str
    has_bf16: bool  # without emulation


@dataclass(frozen=True)
class Gpus:
    found: tuple[Gpu, ...] = ()
    why_none: str = ""


def free_memory() -> int:
    """The bytes that are available now, within the container's limit if there is one."""
    available = psutil.virtual_memory().available
    for path in _CONTAINER_LIMITS:
        with contextlib.suppress(OSError, ValueError):
            available = min(available, int(Path(path).read_text()))
    return available


def gpus_for(device: str | None) -> list[str]:
    """The GPUs that a job on this device could be given, or the one that it would take itself."""
    if device == "cuda":
        if not (gpus := list_gpus()).found:
            raise UsageError(gpus.why_none)
        # A mutant must run on the same kind of hardware as its reference.
        return [gpu.visible_as for gpu in gpus.found if gpu.name == gpus.found[0].name]
    if device == "cpu" or not may_have_gpu():
        return []
    if not os.path.exists(_GPU_MEMORY_NODE):
        list_gpus()  # the driver makes it on first use, with a setuid helper that no job can run
    return [os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0].strip()]


def may_have_gpu() -> bool:
    """False only if torch certainly has no GPU. This is quick, and starts no process."""
    return not _why_surely_none()


def driver_is_untouched() -> bool:
    """Whether a fork of this process could still use a GPU. Only NVIDIA's driver can be asked."""
    if _torch_build().get("hip"):
        return False
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return True
    return bool(driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) == _NOT_INITIALIZED)


def _why_surely_none() -> str:
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return "CUDA_VISIBLE_DEVICES hides every GPU"
    if not any(os.path.exists(path) for path in _DRIVER_FILES):
        return "no CUDA device: this machine has no GPU driver"
    if (build := _torch_build()) and not (build.get("cuda") or build.get("hip")):
        return f"no CUDA device: torch {build['__version__']} is built without CUDA"
    return ""


@functools.cache
def _torch_build() -> dict[str, object]:
    """`torch.version`, without importing torch. Empty if there is no such file."""
    origin = getattr(importlib.util.find_spec("torch"), "origin", None)
    file = Path(origin).with_name("version.py") if origin else None
    build: dict[str, object] = {}
    if file is not None and file.is_file():
        exec(file.read_bytes(), build)
    return build


@functools.cache
def list_gpus() -> Gpus:
    inherited = os.environ.get("CUDA_VISIBLE_DEVICES")
    if reason := _why_surely_none():
        return Gpus(why_none=reason)
    try:
        command = [sys.executable, "-P", "-c", _LIST_GPUS]
        done = subprocess.run(command, capture_output=True, text=True, timeout=300, check=True)
        answer = json.loads(done.stdout.splitlines()[-1])
    except (subprocess.SubprocessError, ValueError, IndexError) as error:
        detail = str(getattr(error, "stderr", "") or error).strip().rpartition("\n")[2]
        return Gpus(why_none=f"no CUDA device: torch could not list the GPUs ({detail})")
    count = len(answer)
    entries = inherited.split(",") if inherited else [str(index) for index in range(count)]
    found = tuple(
        Gpu(entry.strip(), name, has_bf16)
        for entry, (name, has_bf16) in zip(entries, answer, strict=False)
    )
    return Gpus(found, "" if found else "no CUDA device: torch finds no GPU")


@dataclass(frozen=True)
class NodeKind:
    """What decides how a machine rounds. A mutant and its reference must run on the same kind."""

    cpu: tuple[str, ...]
    software: tuple[str, ...]
    gpu: str = ""
    has_bf16: bool = False


def kind_here(with_gpu: bool) -> NodeKind:
    facts: dict[str, str] = {}
    with contextlib.suppress(OSError), open("/proc/cpuinfo", encoding="utf-8") as lines:
        for name, _, value in (line.partition(":") for line in lines):
            if name.strip() in _CPU_FACTS:
                facts.setdefault(name.strip(), value.strip())
    cpu = (platform.machine(), *facts.values(), os.environ.get("ATEN_CPU_CAPABILITY", ""))
    software = tuple(map(importlib.metadata.version, ("torch", "numpy")))
    if not with_gpu:
        return NodeKind(cpu, software)
    gpus = list_gpus()
    if not gpus.found:
        raise LookupError(gpus.why_none)
    return NodeKind(cpu, software, gpus.found[0].name, gpus.found[0].has_bf16)


def most_plentiful(nodes: Iterable[tuple[NodeKind, int]]) -> NodeKind | None:
    """The kind with the most job slots in all, given each node's kind and number of slots."""
    slots: collections.Counter[NodeKind] = collections.Counter()
    for kind, count in nodes:
        slots[kind] += count
    # Ties go the same way in every run.
    return max(slots, key=lambda kind: (slots[kind], repr(kind)), default=None)
