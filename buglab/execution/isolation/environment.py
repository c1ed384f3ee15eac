"""Points temporary files, compiler caches and experiment trackers at the job's area."""

import multiprocessing
import os
import tempfile
from collections.abc import MutableMapping
from pathlib import Path

from buglab.execution.isolation.plan import Plan

# A unix socket's whole path must fit in 104 bytes, and libraries add up to 35 to this directory.
_LONGEST_SOCKET_DIRECTORY = 68
_OFF_SWITCHES = {
    "WANDB_MODE": "disabled",
    "WANDB_ERROR_REPORTING": "false",
    # For `Experiment()`, for `start()`, and the older switch that training frameworks read.
    "COMET_AUTO_LOG_DISABLE": "1",
    "COMET_START_ONLINE": "0",
    "COMET_MODE": "DISABLED",
    # The one mode that sends nothing and that every generation of Neptune's client accepts.
    "NEPTUNE_MODE": "offline",
    "CLEARML_OFFLINE_MODE": "1",
    "SWANLAB_MODE": "disabled",
    # Recent MLflow refuses a directory as its store without this.
    "MLFLOW_ALLOW_FILE_STORE": "true",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "YOLO_OFFLINE": "true",
    "RAY_USAGE_STATS_ENABLED": "0",
    # Loading a model with no safetensors file would ask the Hub to open a pull request on it.
    "DISABLE_SAFETENSORS_CONVERSION": "1",
    # Xet transfers in native code, where a download cannot be told from an upload.
    "HF_HUB_DISABLE_XET": "1",
}
# These name runs or servers of a tracker, which the local store does not have.
_REMOTE_RUNS = ("MLFLOW_RUN_ID", "MLFLOW_EXPERIMENT_ID", "TRACKIO_SPACE_ID", "TRACKIO_SERVER_URL")


def prepare(environment: MutableMapping[str, str], plan: Plan, temp: str) -> None:
    """Set the variables with which a job or a test command runs. `temp` is its temporary folder."""
    for name in _REMOTE_RUNS:
        environment.pop(name, None)
    local_store = Path(plan.area, "mlruns").as_uri()
    cache = plan.compile_cache or f"{temp}/compiled"
    os.makedirs(f"{cache}/kernels", exist_ok=True)  # torch uses this cache only if it exists
    environment.update(
        _OFF_SWITCHES,
        MLFLOW_TRACKING_URI=local_store,
        MLFLOW_REGISTRY_URI=local_store,
        TRACKIO_DIR=f"{plan.area}/trackio",
        TORCHINDUCTOR_CACHE_DIR=cache,
        TRITON_CACHE_DIR=f"{cache}/triton",
        CUDA_CACHE_PATH=f"{cache}/cuda",
        PYTORCH_KERNEL_CACHE_PATH=f"{cache}/kernels",
        TORCH_EXTENSIONS_DIR=f"{temp}/extensions",
        PYTHONDONTWRITEBYTECODE="1",
        GIT_OPTIONAL_LOCKS="0",  # or `git status` would write to the repository
    )


def use_temp_directory(directory: str) -> None:
    """Make this the temporary folder. Call it before the file functions are replaced."""
    tempfile.tempdir = directory
    is_short = len(os.fsencode(directory)) <= _LONGEST_SOCKET_DIRECTORY
    socket_directory = directory if is_short else _short_name_for(directory)
    # By default joblib uses /dev/shm, where its workers would not see this job's private files.
    os.environ["TMPDIR"] = os.environ["JOBLIB_TEMP_FOLDER"] = socket_directory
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
