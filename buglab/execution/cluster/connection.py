"""Joining a Ray cluster, or starting an instance that talks to nothing but this machine."""

import contextlib
import importlib
import importlib.metadata
import importlib.util
import logging
import os
import signal
import socket
import tempfile
import threading
from collections.abc import Iterator
from typing import Any
from unittest import mock

from buglab.errors import CannotJudge, UsageError
from buglab.execution import processes
from buglab.execution.project import PACKAGE_FOLDER

_OBJECT_STORE_BYTES = 2**30
_LOCAL_ONLY = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # Despite its name, this is Ray's switch for loopback on every system.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    # Keeps this machine's other users out, and Ray from saving a token in the home directory.
    "RAY_AUTH_MODE": "token",
    "RAY_AUTH_TOKEN": os.urandom(32).hex(),
}
_FIRST_WITH_TOKEN = (2, 52)
_CONNECT_SECONDS = 10


def require_ray() -> None:
    if importlib.util.find_spec("ray") is None:
        raise UsageError(
            "Ray is not installed; it comes with buglab's `ray` extra: "
            "run `pip install '.[ray]'` in buglab's folder"
        )


@contextlib.contextmanager
def local_only() -> Iterator[None]:
    """Keep a Ray instance on loopback. The instance must start and end inside this block."""
    release = importlib.metadata.version("ray")
    if tuple(map(int, release.split(".")[:2])) < _FIRST_WITH_TOKEN:
        raise UsageError(
            f"a local instance of Ray {release} would be open to this machine's other users; "
            "upgrade to Ray 2.52 or later, or leave out --ray"
        )
    with mock.patch.dict(os.environ, _LOCAL_ONLY):
        importlib.import_module("ray")
        with (
            mock.patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False),
            # With the dashboard and usage statistics off, Ray still starts the dashboard's
            # process, whose one act is to ask the clouds' metadata servers where it is.
            mock.patch("ray._private.node.Node.start_api_server", _no_dashboard),
        ):
            yield


def _no_dashboard(node: Any, **options: object) -> None:
    node._webui_url = ""


def _require_listener(address: str) -> None:
    """Fail at once on a wrong address, which Ray would retry for minutes."""
    if address == "auto":
        return
    host, _, port = address.removeprefix("ray://").rpartition(":")
    if not (host and port.isdecimal() and int(port) < 2**16):
        raise UsageError(f"{address!r} is not a Ray address; give HOST:PORT or auto")
    try:
        socket.create_connection((host.strip("[]"), int(port)), _CONNECT_SECONDS).close()
    except (OSError, UnicodeError) as error:
        raise UsageError(f"cannot connect to Ray at {address}: {error}") from None


@contextlib.contextmanager
def connected(address: str | None, cpus: int) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        options: dict[str, Any] = {"address": address}
        if address is None:
            stack.enter_context(local_only())
            # Not the usual temporary folder: Ray's sockets need a short path.
            folder = tempfile.mkdtemp(prefix="buglab-", dir="/tmp")
            stack.callback(processes.remove_folder, folder)
            options = {
                "address": "local",
                "num_cpus": cpus,
                "include_dashboard": False,
                "object_store_memory": _OBJECT_STORE_BYTES,
                "_temp_dir": folder,
            }
        else:
            _require_listener(address)
        import ray

        if ray.is_initialized():
            raise UsageError("this process is connected to Ray already; buglab needs its own")
        if threading.current_thread() is threading.main_thread():
            stack.callback(signal.signal, signal.SIGTERM, signal.getsignal(signal.SIGTERM))
        stack.callback(ray.shutdown)
        try:
            # Always this buglab: another version on a node would record differently.
            shipped = {"py_modules": [str(PACKAGE_FOLDER)], "excludes": ["__pycache__"]}
            ray.init(
                **options, runtime_env=shipped, log_to_driver=False, logging_level=logging.ERROR
            )
        except Exception as error:
            cause = str(error).strip().partition("\n")[0] or type(error).__name__
            if address is None:
                raise CannotJudge(f"cannot start a local Ray instance: {cause}") from None
            raise UsageError(f"cannot connect to Ray at {address}: {cause}") from None
        yield
