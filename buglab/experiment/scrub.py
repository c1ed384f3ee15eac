"""Removes this machine's folder names from a trace, so that runs compare across machines."""

import os
import re
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

from buglab.analysis.ranks import make_norms_whole
from buglab.analysis.run import Run
from buglab.execution.target import Target
from buglab.trace.events import Printed, Warned
from buglab.trace.model import Trace

_ROOT = "<root>"


def portable_run(trace: Trace, target: Target) -> Run:
    """Replace folder names in what the script printed or wrote. Tracebacks keep them."""
    scrub = _Scrubber(target)
    for rank in trace.ranks:
        for event in (*rank.of(Printed), *rank.partial_lines):
            event.text = scrub(event.text)
        for held in rank.contents.values():
            held.cells = {scrub(key): tuple(map(scrub, cells)) for key, cells in held.cells.items()}
        rank.files = {_from_home(path): scrub(text) for path, text in rank.files.items()}
        rank.contents = {_from_home(path): held for path, held in rank.contents.items()}
        rank.writes = {_from_home(path): write for path, write in rank.writes.items()}
        rank.deleted = list(map(_from_home, rank.deleted))
        rank.notes = [scrub(note) for note in rank.notes]
        rank.probe_faults = [scrub(fault) for fault in rank.probe_faults]
    make_norms_whole(trace)
    return Run(trace)


def for_storage(trace: Trace, target: Target) -> Trace:
    """The trace as a baseline stores it: without timings, raw output or absolute paths."""
    label = target.label
    if target.module is None and target.function is None:
        label = os.path.relpath(target.file, target.project.root)
    scrub = _Scrubber(target)
    events = [
        replace(event, message=scrub(event.message)) if isinstance(event, Warned) else event
        for event in trace.events
    ]
    root = _whole_path(target.project.root)
    args = tuple(root.sub(_ROOT, word) for word in target.args)
    setup = replace(trace.setup, target=label, args=args)
    peers = [for_storage(peer, target) for peer in trace.peers]
    trace = replace(trace, gpu_share=0.0, library_files={}, peers=peers)
    return replace(
        trace, setup=setup, events=events, output="", user_files={}, seconds=0.0, peak_rss=0
    )


def stored_args(trace: Trace, target: Target) -> tuple[str, ...]:
    return tuple(word.replace(_ROOT, str(target.project.root)) for word in trace.setup.args)


class _Scrubber:
    def __init__(self, target: Target) -> None:
        folders = {
            Path.home(): "<home>",
            Path(sys.prefix): "<python>",
            target.cwd: "<cwd>",
            target.project.root: _ROOT,
        }
        longest_first = sorted(folders, key=lambda folder: -len(str(folder)))
        temporary = _whole_path(Path(tempfile.gettempdir()).resolve())
        self._patterns = [
            *((_whole_path(folder), folders[folder]) for folder in longest_first),
            (re.compile(temporary.pattern + r"""[^\s'",]*"""), "<temporary>"),
            (re.compile(rf"(?<![\w.-]){re.escape(target.file.name)}\b"), "<script>"),
        ]

    def __call__(self, text: str) -> str:
        for pattern, placeholder in self._patterns:
            text = pattern.sub(placeholder, text)
        return text


def _whole_path(folder: Path) -> re.Pattern[str]:
    if folder == folder.parent:
        return re.compile(r"(?!)")  # never replace "/", which also occurs outside paths
    return re.compile(rf"(?<![\w.>-]){re.escape(str(folder))}(?![\w-]|\.\w)")


def _from_home(path: str) -> str:
    return _whole_path(Path.home()).sub("<home>", path)
