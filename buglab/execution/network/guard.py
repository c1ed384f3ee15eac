"""Switches the network guard on in one Python process, and checks what that process sends.

The check sits below every HTTP client and above the encryption. An HTTP request is judged by its
method. Any other protocol is judged by its host, because buglab cannot read it.
"""

from __future__ import annotations

import contextlib
import fcntl
import functools
import os
import re
import socket
import sys
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..status import Status, Topic
from . import hub, s3
from .patching import patch_on_import, wrap
from .policy import DNS_PORT, READ_BY_PYTHON, Policy, host_name, only_reads, split_entry
from .uploads import Uploads

_REQUEST = re.compile(rb"([A-Z]+) (\S+) HTTP/1\.[01]\r\n((?:.+\r\n)*)")
_HOST = re.compile(rb"^host:\s*(\S+)", re.IGNORECASE | re.MULTILINE)
_UPGRADE = re.compile(rb"^upgrade:", re.IGNORECASE | re.MULTILINE)
_TLS_HANDSHAKE = re.compile(rb"\x16\x03")
_SAFE_METHODS = (b"GET", b"HEAD", b"OPTIONS", b"PROPFIND", b"CONNECT")
# Requests that downloads need, and that change nothing: the Hub's queries, and access tokens.
_QUERIES = re.compile(
    r"POST [^/]+/api/((models|datasets|spaces|buckets)/.+/paths-info(/.*)?|validate-yaml)"
    r"|POST ((oauth2|sts)\.googleapis\.com:443(/v1)?|.+/oauth2(/v[\d.]+)?)/token"
    r"|POST (sts(\.[\w-]+)?\.amazonaws\.com:443/|oidc\.[\w-]+\.amazonaws\.com:443/token)"
    r"|PUT [^/]+/latest/api/token"
)


def install(folder: str) -> None:
    """Guard this process permanently. A library is patched only once the script imports it."""
    # Kept in `sys`, since a process may load this package twice, under two names.
    installed = vars(sys).setdefault("_buglab_network_guards", set())
    if folder in installed:
        return
    installed.add(folder)
    policy = Policy(folder)
    policy.status.mark_process()
    sockets, uploads = SocketGuard(policy), Uploads(policy)
    sockets.guard_sockets()
    patch_on_import("ssl", sockets.guard_ssl)
    patch_on_import("OpenSSL.SSL", sockets.guard_pyopenssl)
    patch_on_import("huggingface_hub.hf_api", hub.skip_hub_changes, uploads)
    patch_on_import("huggingface_hub.file_download", hub.refuse_stale_downloads, policy)
    patch_on_import("huggingface_hub.hf_file_system", hub.refuse_stale_files, policy)
    patch_on_import("huggingface_hub.utils._http", hub.answer_for_new_repositories, policy)
    patch_on_import("boto3.s3.transfer", s3.transfer_in_python)
    patch_on_import("botocore.client", s3.keep_s3_private, uploads)
    patch_on_import("fsspec.spec", _keep_remote_files_private, uploads)
    patch_on_import("wandb", _keep_wandb_disabled, policy)


def on_training(action: Callable[[], None]) -> None:
    """In a process with no probe, call `action` at each backward pass and each optimizer step."""

    def backward(original: Callable[..., Any], *args: Any, **options: Any) -> Any:
        action()
        return original(*args, **options)

    def watch(torch: Any) -> None:
        wrap(torch.autograd, "backward", backward)
        with contextlib.suppress(ImportError):  # another Python may have torch 1
            from torch.optim.optimizer import register_optimizer_step_post_hook

            register_optimizer_step_post_hook(lambda *_: action())

    patch_on_import("torch", watch)


def report_training(folder: str | Path, has_probe: Callable[[], bool] = lambda: False) -> None:
    """A backward pass counts as training, but not in a DataLoader's worker, which makes data."""

    @functools.lru_cache
    def report() -> None:
        if not has_probe() and sys.modules["torch"].utils.data.get_worker_info() is None:
            Status(folder).add(Topic.TRAINING)
            Status(folder).add(Topic.TRAINED_UNSEEN)

    on_training(report)


def _keep_remote_files_private(spec: Any, uploads: Uploads) -> None:
    from .remote_files import keep_remote_files_private

    keep_remote_files_private(uploads)


def _keep_wandb_disabled(wandb: Any, policy: Policy) -> None:
    """Override `mode="online"`, because wandb sends from a process that buglab cannot read."""

    def init(original: Callable[..., Any], *args: Any, **options: Any) -> Any:
        if not policy.may_change_url(os.environ.get("WANDB_BASE_URL", "https://api.wandb.ai")):
            options["mode"] = "disabled"
        return original(*args, **options)

    if hasattr(wandb, "init"):  # otherwise it is only a folder of logs named wandb
        wrap(wandb, "init", init)


class SocketGuard:
    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self._judged: weakref.WeakSet[Any] = weakref.WeakSet()

    def guard_sockets(self) -> None:
        for name in ("connect", "connect_ex"):
            wrap(socket.socket, name, self._connect)
        for name in ("send", "sendall"):
            wrap(socket.socket, name, self._send)
        wrap(socket.socket, "sendmsg", self._send_parts)
        wrap(socket.socket, "sendto", self._send_datagram)
        wrap(socket.socket, "listen", self._listen)

    def guard_ssl(self, ssl: Any) -> None:
        for name in ("send", "write"):
            wrap(ssl.SSLSocket, name, self._send)
        wrap(ssl.SSLObject, "write", self._write_to_tls_buffer)

    def guard_pyopenssl(self, ssl: Any) -> None:
        for name in ("send", "sendall", "write"):
            wrap(ssl.Connection, name, self._send)

    def _connect(self, connect: Callable[..., Any], sock: socket.socket, address: Any) -> Any:
        if sock.family in (socket.AF_INET, socket.AF_INET6):
            fcntl.fcntl(sock, fcntl.F_SETFL, fcntl.fcntl(sock, fcntl.F_GETFL) | READ_BY_PYTHON)
        return connect(sock, address)

    def _listen(self, listen: Callable[..., Any], sock: socket.socket, *args: Any) -> None:
        listen(sock, *args)
        if sock.family in (socket.AF_INET, socket.AF_INET6):
            self._policy.status.add(Topic.LISTENING, sock.getsockname()[1])

    def _send(self, send: Callable[..., Any], sock: Any, data: Any, *args: Any, **kw: Any) -> Any:
        self._judge_on_socket(sock, data)
        return send(sock, data, *args, **kw)

    def _send_parts(self, send: Callable[..., Any], sock: Any, parts: Any, *args: Any) -> Any:
        parts = list(parts)
        self._judge_on_socket(sock, parts[0] if parts else b"")
        return send(sock, parts, *args)

    def _send_datagram(self, send: Callable[..., Any], sock: Any, *args: Any) -> Any:
        if sock.family in (socket.AF_INET, socket.AF_INET6):
            self._judge_by_host(*args[-1][:2])
        return send(sock, *args)

    def _write_to_tls_buffer(self, write: Callable[..., Any], tls: Any, data: Any) -> Any:
        """Check what asyncio and anyio send over TLS. Only the server's name is known here."""
        if not tls.server_side:
            self._judge(tls, data, tls.server_hostname or "", 443, default_port=443)
        return write(tls, data)

    def _judge_on_socket(self, sock: Any, data: Any) -> None:
        try:
            if not fcntl.fcntl(sock, fcntl.F_GETFL) & READ_BY_PYTHON:
                return  # a local socket, or the server's end of a connection
            address, port = sock.getpeername()[:2]
        except (OSError, ValueError):
            return  # it is closed, and sending will say so
        is_tls = hasattr(sock, "do_handshake")
        host = getattr(sock, "server_hostname", None) or address
        self._judge(sock, data, host, port, default_port=443 if is_tls else 80)

    def _judge(self, channel: Any, data: Any, host: str, port: int, default_port: int) -> None:
        if request := _REQUEST.match(data):
            method, target, headers = map(bytes, request.groups())
            if named := _HOST.search(headers):  # the peer may be a proxy
                host, given_port = split_entry(named[1].decode("latin-1"))
                port = given_port or default_port
            if method not in _SAFE_METHODS:
                self._judge_request(method.decode(), target.decode("latin-1"), host, port)
            elif _UPGRADE.search(headers):
                self._judge_by_host(host, port)
        elif channel not in self._judged and not _TLS_HANDSHAKE.match(data):
            self._judge_by_host(host, port)
        self._judged.add(channel)  # what follows is a body, or more of what was allowed

    def _judge_request(self, method: str, target: str, host: str, port: int) -> None:
        name = host_name(host, port)
        path = re.sub(r"^\w+://[^/]*|\?.*", "", target)  # a query may hold a secret
        is_query = only_reads.get() or _QUERIES.fullmatch(f"{method} {name}{path}")
        if not is_query and not self._policy.may_change(host, port):
            # Do not name the path either, because a webhook's path is its password.
            raise self._policy.refuse(f"a {method} request to {name}, which could change it")

    def _judge_by_host(self, host: str, port: int) -> None:
        if port != DNS_PORT and not self._policy.may_connect("Python", host, port):
            raise PermissionError(self._policy.status.first(Topic.REFUSED_SEND))
