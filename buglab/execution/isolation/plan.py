"""Decides which paths a job may really write, and which kind of isolation it gets."""

import contextlib
import functools
import getpass
import importlib.util
import os
import re
import sys
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from buglab.errors import CannotJudge, UsageError
from buglab.execution.isolation.paths import is_within
from buglab.execution.settings import Settings, settings_for
from buglab.execution.target import Target

_SWITCH, _LEVELS = "BUGLAB_ISOLATION", ("overlay", "landlock", "python")
_COMPILE_CACHE_PREFIX = "torchinductor_"
# The folders of HF_HOME that hold downloads, and the variables that move them.
_HUGGING_FACE_CACHES = {
    "hub": ("HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"),
    "datasets": ("HF_DATASETS_CACHE",),
    "modules": ("HF_MODULES_CACHE",),
    "xet": ("HF_XET_CACHE",),
    "assets": ("HF_ASSETS_CACHE",),
}
_HUB_ENTRY = re.compile(r"\w+s--.+|blobs|\.locks|\.DS_Store|CACHEDIR\.TAG|version\w*\.txt")


class CannotMount(Exception):
    """Overlays cannot be used here. Try again without them, in a new process."""


class NeedsView(Exception):
    """The script asked for something that overlays cannot do, and that the view can."""


class WriteRefused(CannotJudge):
    def __init__(self, path: str) -> None:
        super().__init__(path)
        self.path = path

    def __str__(self) -> str:
        return (
            f"buglab refused a write to {self.path}, because on this machine it would have changed "
            "the real file. To allow that, add its folder to `writable` under [tool.buglab] in "
            "pyproject.toml"
        )


@dataclass(frozen=True)
class Plan:
    """Every path is absolute, with no symlink in it."""

    folder: str  # the job's own; empty until `placed_in` is called
    project: tuple[str, ...]  # the project and the working directory; overlays must cover these
    writable: tuple[str, ...]  # really written; the scratch folder comes first
    compile_cache: str | None  # one of `writable`, or None if each job gets its own
    use_overlays: bool
    use_kernel: bool
    reachable: tuple[str, ...]

    @property
    def area(self) -> str:
        """The folder that takes the private writes."""
        return f"{self.folder}/area"

    def placed_in(self, folder: Path, scratch: Path, *also_writable: str) -> "Plan":
        writable = (str(scratch), *self.writable, *also_writable)
        return replace(self, folder=str(folder), writable=writable)


def plan_for(target: Target, replaced: Iterable[str], environment: Mapping[str, str]) -> Plan:
    """`replaced` names the files that buglab itself will overwrite, from the project's root."""
    level = environment.get(_SWITCH) or _LEVELS[0]
    if level not in _LEVELS:
        raise UsageError(f"{_SWITCH} is {level!r}; it must be one of {', '.join(_LEVELS)}")
    scope = os.path.realpath(target.project.scope)
    code = [str(target.file), *(os.path.realpath(target.project.root / name) for name in replaced)]
    try:
        settings, compile_cache = settings_for(target), _compile_cache(environment)
        candidates = [compile_cache, *_download_caches(environment)]
    except OSError as error:
        raise CannotJudge(f"cannot prepare the private write area: {error}") from None
    chosen = make_writable(settings, code)
    caches = []
    for given in filter(None, candidates):
        path = os.path.realpath(target.cwd / os.path.expanduser(given))
        is_apart = not is_within(path, scope) and not any(is_within(file, path) for file in code)
        if is_apart or given == compile_cache:
            with contextlib.suppress(OSError):  # then the script cannot make it either
                os.makedirs(path, exist_ok=True)
                caches.append(path)
    use_kernel = sys.platform == "linux" and level != "python"
    return Plan(
        "",
        (scope if os.path.isdir(scope) else os.path.dirname(scope), os.path.realpath(target.cwd)),
        (*caches, *chosen),
        compile_cache if compile_cache in caches else None,
        use_kernel and level == "overlay",
        use_kernel,
        settings.reachable,
    )


def make_writable(settings: Settings, edited: Sequence[str]) -> tuple[str, ...]:
    """Check the paths in the `writable` setting, and create each missing one as a folder."""
    for path in settings.writable:
        if held := next((file for file in edited if is_within(file, path)), None):
            raise UsageError(
                f"{settings.origin}: writable holds {held}, and buglab must be able to edit that "
                "privately; name only folders for data"
            )
        try:
            if not os.path.exists(path):
                os.makedirs(path, exist_ok=True)
        except OSError as error:
            raise UsageError(f"{settings.origin}: cannot make {path}: {error.strerror}") from None
    return settings.writable


def _compile_cache(environment: Mapping[str, str]) -> str | None:
    """The default inductor cache, or None for a custom folder, which may hold the user's files."""
    cache = environment.get("TORCHINDUCTOR_CACHE_DIR")
    if not cache:
        try:
            user = getpass.getuser()
        except (KeyError, OSError):  # a container's user may have no name
            user = f"uid_{os.getuid()}"
        cache = os.path.join(tempfile.gettempdir(), _COMPILE_CACHE_PREFIX + user)
    cache = os.path.realpath(cache)
    return cache if os.path.basename(cache).startswith(_COMPILE_CACHE_PREFIX) else None


def _download_caches(environment: Mapping[str, str]) -> Iterator[str]:
    base = environment.get("XDG_CACHE_HOME") or "~/.cache"
    yield os.path.join(environment.get("TORCH_HOME") or f"{base}/torch", "hub")
    if _has_hugging_face():
        home = environment.get("HF_HOME") or f"{base}/huggingface"
        for folder, switches in _HUGGING_FACE_CACHES.items():
            moved = [environment[name] for name in switches if environment.get(name)]
            for cache in moved or [os.path.join(home, folder)]:
                yield from _downloads_in(cache) if moved and folder == "hub" else [cache]


def _downloads_in(cache: str) -> list[str]:
    """A whole Hub cache, or only its repositories if the user keeps other files there too."""
    cache = os.path.expanduser(cache)
    names = os.listdir(cache) if os.path.isdir(cache) else []
    downloads = [name for name in names if _HUB_ENTRY.fullmatch(name)]
    return [cache] if downloads == names else [os.path.join(cache, name) for name in downloads]


@functools.cache
def _has_hugging_face() -> bool:
    return importlib.util.find_spec("huggingface_hub") is not None
