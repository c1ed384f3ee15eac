"""Stops a job whose Python subprocess reads a file that is replaced only in the job's view.

That Python may be an old one with no buglab, so this needs only the standard library.
"""

from __future__ import annotations

import os
import sys
from typing import Any

from ..status import Status, Topic

_VIEW = "buglab.execution.isolation.view"


def refuse_stale_reads(folder: str) -> None:
    status = Status(folder)

    def audit(event: str, args: tuple[Any, ...]) -> None:
        path = getattr(args[0], "co_filename", args[0]) if event in ("open", "exec") else None
        # A worker that multiprocessing has spawned does use the view.
        if isinstance(path, str) and os.path.realpath(path) in stale and _VIEW not in sys.modules:
            why = f"a subprocess reads {path}, and without overlays sees only the new version"
            status.abort(Topic.UNSUPPORTED, why)

    if stale := set(status.first(Topic.ONLY_IN_VIEW) or ()):
        sys.addaudithook(audit)
