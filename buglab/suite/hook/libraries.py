"""Changes to the few libraries that would otherwise find their way back to the original."""

from __future__ import annotations

import os

from .guard import Guard
from .places import Places

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any


def patches_for(places: Places, guard: Guard, hook: str) -> dict[str, Callable[[Any], None]]:
    def moved(path: Any) -> Any:
        name = os.fspath(path) if isinstance(path, os.PathLike) else path
        if isinstance(name, str) and os.path.isabs(name) and places.moved(name) != name:
            return places.moved(name)
        return path

    def subprocess(module: Any) -> None:
        execute = module.Popen._execute_child

        def in_copy(self: Any, args: Any, *rest: Any) -> Any:
            executable, before, close, keep, cwd, env, *others = rest
            if isinstance(args, (list, tuple)):
                args = [moved(word) for word in args]
            # A test that gives its child an environment often leaves the hook out of it.
            variables = os.environ if env is None else env
            path = os.fsdecode(variables.get("PYTHONPATH", ""))
            if path.split(os.pathsep)[0] != hook:
                env = {**variables, "PYTHONPATH": os.pathsep.join(filter(None, (hook, path)))}
            return execute(self, args, executable, before, close, keep, moved(cwd), env, *others)

        module.Popen._execute_child = in_copy

    def guarded(owner: Any, name: str, keyword: str) -> None:
        """For a function whose native code opens the file that its second argument names."""
        import functools

        if (write := getattr(owner, name, None)) is not None:

            @functools.wraps(write)
            def after_guard(*args: Any, **options: Any) -> Any:
                guard.before_writing(args[1] if len(args) > 1 else options.get(keyword))
                return write(*args, **options)

            setattr(owner, name, after_guard)

    def torch_save(module: Any) -> None:
        guarded(getattr(module, "_open_zipfile_writer_file", None), "__init__", "name")

    def buglab_target(module: Any) -> None:
        # A worker takes only the files under its script's project for the user's code.
        script_target = module.script_target
        module.script_target = lambda path, *rest: script_target(moved(path), *rest)

    def buglab_overlay(module: Any) -> None:
        install = module.install

        def install_alone(*args: Any) -> Any:
            guard.is_on = False  # a job has a private write area of its own
            return install(*args)

        module.install = install_alone

    return {
        "subprocess": subprocess,
        "torch.serialization": torch_save,
        "torch.jit._serialization": lambda module: guarded(module, "save", "f"),
        "safetensors.torch": lambda module: guarded(module, "save_file", "filename"),
        "buglab.execution.target": buglab_target,
        "buglab.execution.isolation.installation": buglab_overlay,
    }
