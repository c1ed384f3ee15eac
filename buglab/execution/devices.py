"""Finding GPUs without touching CUDA in this process, which could then no longer fork safely."""

import ctypes
import functools
import importlib.util
import json
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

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


@dataclass(frozen=True)
class Gpu:
    visible_as: str  # its entry in CUDA_VISIBLE_DEVICES
    name: str
    has_bf16: bool  # without emulation


@dataclass(frozen=True)
class Gpus:
    found: tuple[Gpu, ...] = ()
    why_none: str = ""


def may_have_gpu() -> bool:
    """False means that torch can surely use no GPU. It is quick, and starts no process."""
    return not _why_surely_none()


def first_visible() -> str:
    return os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0].strip()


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
