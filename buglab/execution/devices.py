"""Finding GPUs without touching CUDA in this process, which could then no longer fork safely."""

import functools
import json
import os
import subprocess
import sys
from dataclasses import dataclass

_DRIVER_FILES = ("/dev/nvidiactl", "/proc/driver/nvidia", "/dev/dxg", "/dev/kfd")
_LIST_GPUS = """
import json, torch
gpus = []
for index in range(torch.cuda.device_count() if torch.cuda.is_available() else 0):
    with torch.cuda.device(index):
        gpus.append([torch.cuda.get_device_name(), torch.cuda.is_bf16_supported(False)])
built = bool(torch.version.cuda or torch.version.hip)
print(json.dumps({"gpus": gpus, "built": built, "torch": torch.__version__}))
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
    """Whether a GPU driver is present and not hidden. False means that there is surely no GPU."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return False
    return any(os.path.exists(path) for path in _DRIVER_FILES)


@functools.cache
def list_gpus() -> Gpus:
    inherited = os.environ.get("CUDA_VISIBLE_DEVICES")
    if inherited in ("", "-1"):
        return Gpus(why_none="CUDA_VISIBLE_DEVICES hides every GPU")
    if not may_have_gpu():
        return Gpus(why_none="no CUDA device: this machine has no GPU driver")
    try:
        command = [sys.executable, "-P", "-c", _LIST_GPUS]
        done = subprocess.run(command, capture_output=True, text=True, timeout=300, check=True)
        answer = json.loads(done.stdout.splitlines()[-1])
    except (subprocess.SubprocessError, ValueError, IndexError) as error:
        detail = str(getattr(error, "stderr", "") or error).strip().rpartition("\n")[2]
        return Gpus(why_none=f"no CUDA device: torch could not list the GPUs ({detail})")
    if not answer["built"]:
        return Gpus(why_none=f"no CUDA device: torch {answer['torch']} is built without CUDA")
    count = len(answer["gpus"])
    entries = inherited.split(",") if inherited else [str(index) for index in range(count)]
    found = tuple(
        Gpu(entry.strip(), name, has_bf16)
        for entry, (name, has_bf16) in zip(entries, answer["gpus"], strict=False)
    )
    return Gpus(found, "" if found else "no CUDA device: torch finds no GPU")
