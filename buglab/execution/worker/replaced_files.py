"""Inside a worker: putting a job's files in place of the user's, in the private write area."""

import os
import stat
import sys
from pathlib import Path

from buglab.execution.job import Job


def replace_files(job: Job) -> set[str]:
    """Returns their real paths."""
    replaced = set()
    for name, contents in job.files.items():
        path = Path(os.path.normpath(job.target.project.root / name))
        try:
            _replace(path, contents)
        except PermissionError:
            # The script may not write there, as in a package that root installed, but buglab may.
            nearest = (path,) if contents is not None else ()
            obstacle = next(place for place in (*nearest, *path.parents) if place.exists())
            mode = stat.S_IMODE(obstacle.stat().st_mode)
            obstacle.chmod(mode | stat.S_IWUSR)
            _replace(path, contents)
            obstacle.chmod(mode)
        for folder in path.parents:
            sys.path_importer_cache.pop(str(folder), None)
        replaced.add(os.path.realpath(path))
    return replaced


def _replace(path: Path, contents: bytes | None) -> None:
    if contents is None:
        path.unlink(missing_ok=True)
    else:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(contents)
