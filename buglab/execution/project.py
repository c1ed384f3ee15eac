"""Which files are the user's own code."""

import os
import sysconfig
from dataclasses import dataclass
from pathlib import Path

PACKAGE_FOLDER = Path(__file__).resolve().parents[1]
# The code that runs around a script, as prefixes of the file names in its stack frames.
HARNESS_FOLDERS = (f"{PACKAGE_FOLDER}/execution/", f"{PACKAGE_FOLDER}/probe/")
_LOOPS = PACKAGE_FOLDER / "loops"
_ROOT_MARKS = ("pyproject.toml", "setup.py", ".git")
_LIBRARY_FOLDERS = ("site-packages", "dist-packages")
_STANDARD_LIBRARY = Path(sysconfig.get_path("stdlib")).resolve()


@dataclass(frozen=True)
class Project:
    root: Path  # file names in traces and patches are relative to this
    scope: Path  # the user's code lies under this; it differs for an installed package

    @classmethod
    def around(cls, file: Path) -> "Project":
        for folder in file.parents:
            if folder.name in _LIBRARY_FOLDERS:
                return cls(folder, folder / file.relative_to(folder).parts[0])
        # A home directory that is under version control is not one project.
        too_wide = (Path(os.path.realpath(os.path.expanduser("~"))), Path(file.anchor))
        for folder in file.parents:
            if folder not in too_wide and any(os.path.exists(folder / m) for m in _ROOT_MARKS):
                return cls(folder, folder)
        folder = file.parent
        while (folder / "__init__.py").exists() and folder != folder.parent:
            folder = folder.parent
        # A script started as `python tools/train.py` often imports from where it was started.
        here = Path.cwd().resolve()
        if here in folder.parents and here not in too_wide:
            folder = here
        return cls(folder, folder)

    def relative(self, filename: str) -> str | None:
        """The name that traces give this file, or None if it is not the user's."""
        if filename.startswith(("<", *HARNESS_FOLDERS)) or "/site-packages/torch/" in filename:
            return None
        if not os.path.isabs(filename) and not os.path.isfile(filename):
            return None  # compiled extensions name their frames after sources that are not here
        real = os.path.realpath(filename)
        if not f"{real}/".startswith(os.path.join(self.scope, "")):
            return None
        path = Path(real)
        if path.is_relative_to(PACKAGE_FOLDER) and not path.is_relative_to(_LOOPS):
            return None
        relative = path.relative_to(self.root)
        if any(part in _LIBRARY_FOLDERS for part in relative.parts):
            return None
        if self.root == self.scope and path.is_relative_to(_STANDARD_LIBRARY):
            return None
        return relative.as_posix()
