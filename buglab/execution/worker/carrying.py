"""Copies the files that one job has written into the private write area of the next job."""

import json
import os
import shutil
from collections.abc import Iterable
from pathlib import Path

_LIST = "files.json"  # written last


def pack(written: Iterable[str], folder: str) -> None:
    """Copy these files, and the symlinks that lead to them, as the script sees them now."""
    files = sorted((path for path in written if os.path.isfile(path)), key=os.path.getmtime)
    # A link such as `latest` lies beside the checkpoint, or beside its folder.
    near = {parent for path in files for parent in Path(path).parents[:2]}
    links = {
        str(link): os.readlink(link)
        for parent in near
        for link in parent.glob("*")
        if link.is_symlink() and any(Path(file).is_relative_to(link.resolve()) for file in files)
    }
    for number, path in enumerate(files):
        shutil.copy2(path, f"{folder}/{number}")
    Path(folder, _LIST).write_text(json.dumps([files, links]), encoding="ascii")


def is_packed(folder: str) -> bool:
    return Path(folder, _LIST).exists()


def unpack(folder: str) -> None:
    """Write the files where they were. Call it once writes are private."""
    files, links = json.loads(Path(folder, _LIST).read_text(encoding="ascii"))
    for number, path in enumerate(files):
        os.makedirs(os.path.dirname(path), exist_ok=True)
        shutil.copy2(f"{folder}/{number}", path)
    for path, target in links.items():
        if not os.path.islink(path) or os.readlink(path) != target:
            Path(path).unlink(missing_ok=True)
            os.symlink(target, path)
