"""Where the user's code was when a worker crashed or hung in native code and wrote no trace."""

import contextlib
import re
import tokenize
from pathlib import Path

from buglab.errors import UsageError
from buglab.execution.job import Job
from buglab.source.notebook import flatten, is_notebook
from buglab.trace.sites import Site, Stack

# As `faulthandler` writes a frame, with everything but ASCII escaped.
_FRAME = re.compile(rb'^  File "(.*)", line (\d+) in (.*)$', re.MULTILINE)


def read(dump: Path, job: Job) -> Stack:
    sites = []
    with contextlib.suppress(OSError, ValueError, LookupError, SyntaxError, UsageError):
        for file, line, function in reversed(_FRAME.findall(dump.read_bytes())):
            name = job.target.project.relative(file.decode("unicode_escape"))
            if name is not None:
                sites.append(_site(job, name, int(line), function.decode("unicode_escape")))
    return tuple(sites)


def _site(job: Job, name: str, line: int, function: str) -> Site:
    data = job.contents_of(name) or b""
    if is_notebook(name):
        notebook = flatten(data, name)
        return Site(name, line, 0, function, notebook.lines[line - 1], *notebook.origins[line - 1])
    lines = data.splitlines()
    encoding, _ = tokenize.detect_encoding(iter(lines).__next__)
    return Site(name, line, 0, function, lines[line - 1].decode(encoding).rstrip()[:200])
