"""Pointing temporary files, compilers and experiment trackers at the area."""

import multiprocessing
import os
import tempfile
from pathlib import Path

# A unix socket's whole path must fit in 104 bytes, and libraries add up to 35 to this directory.
_LONGEST_SOCKET_DIRECTORY = 68


def tracker_switches(area: Path) -> dict[str, str]:
    """Environment variables that keep a job out of the user's experiment trackers."""
    return {
        "WANDB_MODE": "disabled",
        # For `Experiment()`, for `start()`, and the older switch that training frameworks read.
        "COMET_AUTO_LOG_DISABLE": "1",
        "COMET_START_ONLINE": "0",
        "COMET_MODE": "DISABLED",
        # The one mode that sends nothing and that every generation of Neptune's client accepts.
        "NEPTUNE_MODE": "offline",
        "CLEARML_OFFLINE_MODE": "1",
        "MLFLOW_TRACKING_URI": (area.absolute() / "mlruns").as_uri(),
        # Recent MLflow refuses a directory as its store without this.
        "MLFLOW_ALLOW_FILE_STORE": "true",
        "MLFLOW_DISABLE_TELEMETRY": "true",
    }


def compiler_switches(shared: str | None, private_directory: str) -> dict[str, str]:
    """Environment variables that keep compiled code where every process may write it."""
    cache = shared or os.path.join(private_directory, "compiled")
    os.makedirs(cache, exist_ok=True)
    return {
        "TORCHINDUCTOR_CACHE_DIR": cache,
        "TRITON_CACHE_DIR": os.path.join(cache, "triton"),
        "CUDA_CACHE_PATH": os.path.join(cache, "cuda"),
        "TORCH_EXTENSIONS_DIR": os.path.join(private_directory, "extensions"),
    }


def use_temp_directory(directory: str) -> None:
    """Call before the file functions are replaced."""
    tempfile.tempdir = directory
    is_short = len(os.fsencode(directory)) <= _LONGEST_SOCKET_DIRECTORY
    socket_directory = directory if is_short else _short_name_for(directory)
    os.environ["TMPDIR"] = socket_directory
    # DataLoader workers pass tensors over sockets made here. An inherited one is another job's.
    config = multiprocessing.current_process()._config  # type: ignore[attr-defined]
    config["tempdir"] = socket_directory


def _short_name_for(directory: str) -> str:
    # The descriptor stays open for the life of the job, and leaves nothing behind.
    through_proc = f"/proc/{os.getpid()}/fd/{os.open(directory, os.O_RDONLY)}"
    if os.path.isdir(through_proc) and os.path.samefile(through_proc, directory):
        return through_proc
    symlink = f"/tmp/buglab-{os.urandom(6).hex()}"
    os.symlink(directory, symlink)
    return symlink
