"""Keeps the files that a job uploads in its own folder, for it to read back and for `diff`."""

from __future__ import annotations

import contextlib
import datetime
import hashlib
import os
import shutil
import tempfile
from typing import IO

from ..status import Topic
from .policy import Policy

HUB = "hub://"


class Uploads:
    """Each upload is known by its URL, such as s3://bucket/key."""

    def __init__(self, policy: Policy) -> None:
        self.policy, self._status = policy, policy.status

    def files(self) -> dict[str, str]:
        """The local file for each URL that the job has written and not deleted."""
        return {url: self.location(url) for url in self.changed("") if self.exists(url)}

    def location(self, url: str) -> str:
        name = hashlib.sha256(url.encode()).hexdigest() + os.path.splitext(url)[1][:16]
        return f"{self._status.folder}/upload-{name}"

    def changed(self, prefix: str) -> list[str]:
        """The URLs under a prefix that the job has written or deleted."""
        uploaded = self._status.values(Topic.UPLOADED)
        return sorted({url for url in uploaded if url.startswith(prefix)})

    def is_changed(self, url: str) -> bool:
        return url in self._status.values(Topic.UPLOADED)

    def exists(self, url: str) -> bool:
        return os.path.exists(self.location(url))

    def size(self, url: str) -> int:
        return os.path.getsize(self.location(url))

    def time(self, url: str) -> datetime.datetime:
        return datetime.datetime.fromtimestamp(os.path.getmtime(self.location(url))).astimezone()

    def open(self, url: str, mode: str) -> IO[bytes]:
        if mode != "rb":
            self._record(url)
        return open(self.location(url), mode)

    def write(self, url: str, source: IO[bytes]) -> None:
        """The URL changes only at the end, since `source` may be reading from it."""
        with tempfile.NamedTemporaryFile(dir=self._status.folder, delete=False) as file:
            shutil.copyfileobj(source, file)
        os.replace(file.name, self.location(url))
        self._record(url)

    def delete(self, url: str) -> None:
        self._record(url)
        with contextlib.suppress(FileNotFoundError):
            os.unlink(self.location(url))

    def _record(self, url: str) -> None:
        self._status.add(Topic.UPLOADED, url)
        if not url.startswith(HUB):  # `hub` adds its own note, which names the repository
            self.policy.note_upload("/".join(url.split("/")[:3]))
