"""Build the stand-in device, once for each version of its source and of torch.

It prints a folder. With that on PYTHONPATH, `import torch` brings the device "standin".
"""

import fcntl
import hashlib
import importlib.metadata
import importlib.util
import os
import shutil
import subprocess
from pathlib import Path

_HERE = Path(__file__).resolve().parent
_CACHE = _HERE.parents[1] / "build" / "stand-in"


def build():
    source, torch = _HERE / "device.cpp", Path(importlib.util.find_spec("torch").origin).parent
    inputs = f"{source.read_text()} {torch} {importlib.metadata.version('torch')}"
    folder = _CACHE / hashlib.sha256(inputs.encode()).hexdigest()[:16]
    package = folder / "stand_in_backend-0.dist-info"
    package.mkdir(parents=True, exist_ok=True)
    with open(folder / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / "device.so").exists():
            _compile(source, torch, folder / "unfinished.so")
            (package / "METADATA").write_text("Name: stand-in-backend\nVersion: 0\n")
            (package / "entry_points.txt").write_text(
                "[torch.backends]\nstandin = stand_in_backend:register\n"
            )
            (folder / "unfinished.so").rename(folder / "device.so")
        shutil.copy(_HERE / "backend.py", folder / "unfinished.py")
        (folder / "unfinished.py").rename(folder / "stand_in_backend.py")
    return folder


def environment():
    """The variables under which a new process has the stand-in, and no GPU."""
    path = os.pathsep.join(filter(None, [str(build()), os.environ.get("PYTHONPATH")]))
    return {"PYTHONPATH": path, "CUDA_VISIBLE_DEVICES": ""}


def _compile(source, torch, output):
    headers, libraries = torch / "include", torch / "lib"
    linking = [f"-L{libraries}", "-lc10", "-ltorch_cpu", f"-Wl,-rpath,{libraries}"]
    command = ["g++", "-std=c++20", "-fPIC", "-shared", f"-I{headers}", source, *linking]
    subprocess.run([*command, "-o", output], check=True)


if __name__ == "__main__":
    print(build())
