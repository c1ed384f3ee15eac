"""Where the user's files are in the copy, which holds each under its own absolute path."""

from __future__ import annotations

import os


def is_under(path: str, folder: str) -> bool:
    return path == folder or path.startswith(os.path.join(folder, ""))


class Places:
    def __init__(
        self, tree: str, copied: list[str], shared: list[str], writable: list[str]
    ) -> None:
        self.tree, self._writable = tree, writable
        self._copied, self._shared = copied, [*shared, *writable, os.path.dirname(tree)]

    def is_original(self, real: str) -> bool:
        """A virtual environment is not, although it may lie in the project."""
        holders = [f for f in (*self._copied, *self._shared) if is_under(real, f)]
        return bool(holders) and max(holders, key=len) in self._copied

    def moved(self, path: str) -> str:
        """In the copy if it names one of the user's files, and otherwise as it was given."""
        try:
            real = os.path.realpath(path)
        except (OSError, ValueError):
            return path
        return self.tree + real if self.is_original(real) else path

    def make_private(self, path: str, keep_contents: bool = False) -> None:
        """Replace each link out of the copy on the way to `path`, so that it can be written."""
        place = self.tree
        for part in path[len(self.tree) + 1 :].split(os.sep):
            place = os.path.join(place, part)
            if not os.path.islink(place):
                continue
            real = os.path.realpath(place)
            if is_under(real, self.tree) or not self._is_ours(place):
                place = real
            elif os.path.isdir(real):
                names = os.listdir(real)
                os.unlink(place)
                os.mkdir(place)
                for name in names:
                    os.symlink(os.path.join(real, name), os.path.join(place, name))
            elif os.path.isfile(real) or not os.path.exists(real):
                os.unlink(place)
                if keep_contents and os.path.exists(real):
                    import shutil

                    shutil.copy2(real, place)

    def _is_ours(self, link: str) -> bool:
        # A link that a test has made, to its temporary folder say, must keep its meaning.
        kept, real = (os.path.dirname(self.tree), *self._writable), os.path.realpath(link)
        return is_under(link, self.tree) and not any(is_under(real, place) for place in kept)
