"""Runs at the start of each Python process of a test command, from buglab's `sitecustomize.py`.

It guards the network, and compiles the mutated statement with a marker that shows whether it ran.
If the tests run in a copy of the project, it also leads their imports and scripts to that copy.

That Python may be as old as 3.8 and may lack buglab, so use only the standard library and relative
imports of modules that do the same.
"""

from __future__ import annotations

import builtins
import functools
import io
import json
import os
import sys
import tokenize
from collections.abc import Callable
from importlib.machinery import SourceFileLoader
from typing import Any

from ..execution.network import guard as network
from ..execution.network.patching import patch_on_import, wrap
from ..execution.status import Status, Topic
from .write_guard import EVENTS, CopyPaths, WriteGuard

MARKER = "__buglab_reached__"
_ONLY_AST = 0x400
_FUTURE_FLAGS = 0x1FE0000


def start(hook_folder: str) -> None:
    with open(os.path.join(hook_folder, "settings.json"), "rb") as file:
        settings = json.load(file)
    status, texts = Status(settings["folder"]), settings["texts"]
    paths = CopyPaths(**settings["paths"])
    guard = WriteGuard(paths, status)
    network.install(settings["folder"])
    network.on_training(functools.lru_cache(lambda: status.add(Topic.TRAINING)))
    _define_marker(status)
    _replace_compile(paths, texts)
    _redirect_imports(paths)
    _patch_libraries(paths, guard, hook_folder)

    def audit(event: str, args: tuple[object, ...]) -> None:
        if event in EVENTS:
            guard.audit(event, args)
        elif event == "cpython.run_file":
            given = str(args[0])
            script = paths.in_copy(given)
            if script != given:
                sys.argv[0], sys.path[0] = script, paths.in_copy(sys.path[0])
            if script != given or os.path.realpath(script) in texts:
                _run_script(script)

    audit.__cantrace__ = True  # type: ignore[attr-defined]  # or coverage would not see the script
    sys.addaudithook(audit)


def _define_marker(status: Status) -> None:
    report = functools.lru_cache(lambda: status.add(Topic.WITNESSED))

    def reached() -> bool:
        report()
        return True

    # torch.compile then calls it while tracing, and does not break the graph.
    reached._dynamo_marked_constant = True  # type: ignore[attr-defined]
    setattr(builtins, MARKER, reached)


def _replace_compile(paths: CopyPaths, texts: dict[str, tuple[str, str, str]]) -> None:
    """Make `compile` add the markers, so that they are in no file that a test could read.

    `texts` has the original, the mutated and the marked text of each mutated file, by its path.
    """
    plain = builtins.compile
    names = {os.path.basename(path) for path in texts}

    def compile(
        source: Any,
        filename: Any,
        mode: str,
        flags: int = 0,
        dont_inherit: bool = False,
        *rest: Any,
        **options: Any,
    ) -> Any:
        if not dont_inherit:
            flags |= sys._getframe(1).f_code.co_flags & _FUTURE_FLAGS
        if isinstance(source, (str, bytes)) and not flags & _ONLY_AST:
            name = os.fsdecode(filename)
            if os.path.basename(name) in names or os.path.islink(name):
                known = texts.get(os.path.realpath(paths.in_copy(name)))
                if known and _text_of(source) in map(_text_of, known[:2]):
                    source = known[2]
        return plain(source, filename, mode, flags, True, *rest, **options)

    builtins.compile = compile


def _run_script(path: str) -> None:
    """Run the main script here, because the interpreter would compile it without `compile`."""
    main = sys.modules["__main__"]
    loader = SourceFileLoader("__main__", path)
    vars(main).update(__file__=path, __cached__=None, __loader__=loader)
    exec(builtins.compile(loader.get_data(path), path, "exec", dont_inherit=True), vars(main))
    sys.exit()


def _text_of(source: str | bytes) -> str:
    if isinstance(source, bytes):
        source = source.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        source = source.decode(tokenize.detect_encoding(io.BytesIO(source).readline)[0])
    return source.lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def _redirect_imports(paths: CopyPaths) -> None:
    """Make every import that leads to the original load the copy."""

    def finder_in_copy(entry: str) -> Any:
        if (moved := paths.in_copy(entry)) != entry:
            for hook in sys.path_hooks:
                try:
                    if hook is not finder_in_copy:
                        return hook(moved)
                except ImportError:
                    continue
        raise ImportError(entry)

    # An editable install's finder names a file, and so never asks the hook above.
    def create_module(loader: Any, spec: Any) -> Any:
        if (moved := paths.in_copy(loader.path)) != loader.path:
            loader.path = spec.origin = moved
            spec.cached = None
            if spec.submodule_search_locations:
                folders = spec.submodule_search_locations
                spec.submodule_search_locations = [paths.in_copy(folder) for folder in folders]
        return create(loader, spec)

    create = SourceFileLoader.create_module
    SourceFileLoader.create_module = create_module  # type: ignore[method-assign, assignment]
    sys.path_hooks.insert(0, finder_in_copy)
    sys.path_importer_cache.clear()


def _patch_libraries(paths: CopyPaths, guard: WriteGuard, hook_folder: str) -> None:
    """Patch the few libraries that would otherwise drop this hook or reach the original."""

    def moved(path: Any) -> Any:
        name = os.fspath(path) if isinstance(path, os.PathLike) else path
        if isinstance(name, str) and os.path.isabs(name) and paths.in_copy(name) != name:
            return paths.in_copy(name)
        return path

    def start_child(execute: Callable[..., Any], popen: Any, args: Any, *rest: Any) -> Any:
        executable, before, close, keep, cwd, env, *others = rest
        if isinstance(args, (list, tuple)):
            args = [moved(word) for word in args]
        # A test that gives its child an environment often leaves the hook out of it.
        variables = os.environ if env is None else env
        path = os.fsdecode(variables.get("PYTHONPATH", ""))
        if path.split(os.pathsep)[0] != hook_folder:
            env = {**variables, "PYTHONPATH": os.pathsep.join(filter(None, (hook_folder, path)))}
        return execute(popen, args, executable, before, close, keep, moved(cwd), env, *others)

    def guard_save(owner: Any, name: str, keyword: str) -> None:
        """Guard a function whose native code opens the file that its second argument names."""

        def save(original: Callable[..., Any], *args: Any, **options: Any) -> Any:
            guard.before_writing(args[1] if len(args) > 1 else options.get(keyword))
            return original(*args, **options)

        if hasattr(owner, name):
            wrap(owner, name, save)

    def guard_torch_save(module: Any) -> None:
        if hasattr(module, "_open_zipfile_writer_file"):
            guard_save(module._open_zipfile_writer_file, "__init__", "name")

    # A job takes only the files in its script's project for the user's code.
    def script_target(original: Callable[..., Any], path: Any, *rest: Any, **options: Any) -> Any:
        return original(moved(path), *rest, **options)

    def install_write_area(original: Callable[..., Any], *args: Any) -> Any:
        guard.is_on = False  # a job that a test starts has a private write area of its own
        return original(*args)

    patch_on_import("subprocess", lambda module: wrap(module.Popen, "_execute_child", start_child))
    patch_on_import("torch.serialization", guard_torch_save)
    patch_on_import("torch.jit._serialization", guard_save, "save", "f")
    patch_on_import("safetensors.torch", guard_save, "save_file", "filename")
    patch_on_import("buglab.execution.target", wrap, "script_target", script_target)
    patch_on_import("buglab.execution.isolation.installation", wrap, "install", install_write_area)
