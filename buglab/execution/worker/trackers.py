"""Keeping a job's short runs out of the user's experiment tracker."""

from pathlib import Path


def tracker_switches(area: Path) -> dict[str, str]:
    """Environment variables that turn trackers off, or keep their records in the job's area."""
    return {
        "WANDB_MODE": "disabled",
        # Comet's own switch, then the older one that training frameworks still read.
        "COMET_START_ONLINE": "0",
        "COMET_MODE": "DISABLED",
        # The one mode that sends nothing and that every generation of Neptune's client accepts.
        "NEPTUNE_MODE": "offline",
        "CLEARML_OFFLINE_MODE": "1",
        "MLFLOW_TRACKING_URI": (area.absolute() / "mlruns").as_uri(),
        # Recent MLflow refuses a directory as its store without this.
        "MLFLOW_ALLOW_FILE_STORE": "true",
    }
