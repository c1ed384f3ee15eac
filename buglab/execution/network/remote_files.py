"""Sends fsspec's changes to remote file systems into the job's `Uploads`, and reads them back.

This module imports fsspec, so import it only once the script has.
"""

from __future__ import annotations

import functools
import io
import os
from collections.abc import Callable
from typing import Any

from fsspec.spec import AbstractFileSystem

from .patching import wrap
from .uploads import Uploads

_LOCAL = {"file", "local", "memory"}
_CHANGING = (
    *("open", "pipe", "pipe_file", "put", "put_file", "touch", "copy", "cp_file", "mv"),
    *("rm", "rm_file", "mkdir", "makedirs", "rmdir"),
)
_READING = (
    *("info", "ls", "exists", "isfile", "isdir", "size", "find", "glob", "walk"),
    *("cat", "cat_file", "cat_ranges", "get", "get_file", "sizes", "du", "modified"),
)
_DEFAULT_ENDPOINTS = {"s3": "https://s3.amazonaws.com", "gs": "https://storage.googleapis.com"}


def keep_remote_files_private(uploads: Uploads) -> None:
    def construct(original: Callable[..., Any], kind: type, *args: Any, **options: Any) -> Any:
        system = original(kind, *args, **options)
        # An archive or a cache writes through another file system, which is judged by itself.
        is_wrapper = {"fs", "fo", "sync_fs", "_buglab_view"} & vars(system).keys()
        is_remote = kind is not _View and not is_wrapper and not _LOCAL & set(_protocols(system))
        if is_remote and not uploads.policy.may_change_url(_endpoint(system)):
            system._buglab_view = _View(system, uploads)
        return system

    wrap(type(AbstractFileSystem), "__call__", construct)


class _View(AbstractFileSystem):  # type: ignore[misc]
    """A remote file system with the job's changes applied. It replaces that system's methods.

    fsspec derives every other operation from the few that are defined here.
    """

    cachable = False

    def __init__(self, remote: Any, uploads: Uploads) -> None:
        super().__init__()
        self._uploads, self._scheme = uploads, f"{_protocols(remote)[0]}://"
        self._strip_protocol, self._parent = remote._strip_protocol, remote._parent
        self._remote = {name: getattr(remote, name) for name in _READING + _CHANGING}
        for name in _CHANGING:
            setattr(remote, name, getattr(self, name))
        for name in _READING:
            setattr(remote, name, functools.partial(self._read, name))

    def _read(self, name: str, *args: Any, **options: Any) -> Any:
        """Use the remote's own, faster methods for as long as the job has changed nothing."""
        method = getattr(self, name) if self._uploads.changed(self._scheme) else self._remote[name]
        return method(*args, **options)

    def _url(self, path: Any) -> str:
        path = self._strip_protocol(path)
        return str(path if "://" in path else self._scheme + path)

    def _path(self, url: str, like: Any) -> str:
        return url if "://" in self._strip_protocol(like) else url[len(self._scheme) :]

    def open(self, path: Any, mode: str = "rb", *args: Any, **options: Any) -> Any:
        if set(mode) <= set("rbt") and not self._uploads.is_changed(self._url(path)):
            return self._remote["open"](path, mode, *args, **options)
        return super().open(path, mode, *args, **options)

    def _open(self, path: str, mode: str = "rb", **options: Any) -> Any:
        url = self._url(path)
        keeps_contents = "w" not in mode and not self._uploads.is_changed(url)
        if keeps_contents and self._remote["exists"](path):
            with self._remote["open"](path, "rb") as original:
                self._uploads.write(url, original)
        file: Any = self._uploads.open(url, mode)
        # Lightning saves in a transaction, which ends by calling one of these.
        file.commit, file.discard = file.close, functools.partial(self._uploads.delete, url)
        file.size = os.fstat(file.fileno()).st_size
        return file

    def info(self, path: Any, **options: Any) -> Any:
        url = self._url(path)
        if self._uploads.exists(url):
            return {"name": self._path(url, path), "type": "file", "size": self._uploads.size(url)}
        if any(map(self._uploads.exists, self._uploads.changed(url.rstrip("/") + "/"))):
            return {"name": self._path(url, path), "type": "directory", "size": 0}
        if self._uploads.is_changed(url):
            raise FileNotFoundError(path)
        return self._remote["info"](path, **options)

    def modified(self, path: Any, **options: Any) -> Any:
        if not self._uploads.is_changed(url := self._url(path)):
            return self._remote["modified"](path, **options)
        return self._uploads.time(url)

    def ls(self, path: Any, detail: bool = False, **options: Any) -> Any:
        uploads, url = self._uploads, self._url(path).rstrip("/")
        if uploads.exists(url):
            entries = [self.info(path)]
        else:
            inside = filter(uploads.exists, uploads.changed(f"{url}/"))
            own = {f"{url}/{each[len(url) + 1 :].partition('/')[0]}" for each in inside}
            entries = [self.info(self._path(each, path)) for each in own]
            try:
                listed = self._remote["ls"](path, detail=True, **options)
            except FileNotFoundError:
                if not own:
                    raise
                listed = []
            hidden = own.union(uploads.changed(url))
            entries += [entry for entry in listed if self._url(entry["name"]) not in hidden]
        entries.sort(key=lambda entry: entry["name"])
        return entries if detail else [entry["name"] for entry in entries]

    def cp_file(self, path1: str, path2: str, **options: Any) -> None:
        if not self.isdir(path1):
            self._uploads.write(self._url(path2), io.BytesIO(self.cat_file(path1)))

    def _rm(self, path: str) -> None:
        self._uploads.delete(self._url(path))


def _protocols(system: Any) -> tuple[str, ...]:
    return (system.protocol,) if isinstance(system.protocol, str) else tuple(system.protocol)


def _endpoint(system: Any) -> str:
    """The URL of the server, which each file system keeps under a name of its own."""
    options = {**vars(system), **system.storage_options, **getattr(system, "client_kwargs", {})}
    if options.get("host"):
        return f"//{options['host']}:{options.get('port') or ''}"
    given = [options.get(name) for name in ("endpoint_url", "endpoint", "_endpoint")]
    if "s3" in _protocols(system):
        given += [os.environ.get("AWS_ENDPOINT_URL_S3"), os.environ.get("AWS_ENDPOINT_URL")]
    given += map(_DEFAULT_ENDPOINTS.get, _protocols(system))
    return next((url for url in given if url and isinstance(url, str)), "")
