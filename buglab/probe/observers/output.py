"""What the script shows: printed lines and warnings."""

import io
import re
import sys
import warnings
from threading import get_ident
from typing import Any, TextIO

import torch

from buglab.probe.context import Context
from buglab.probe.recorder import WRAPPER_FILE
from buglab.trace.events import Printed, Warned

MOST_LINES = 50_000
_MOST_WARNINGS = 200
_LONGEST_LINE = 400


class _Tee(io.TextIOWrapper):
    def __init__(self, stream: TextIO, observer: "OutputObserver") -> None:
        super().__init__(stream.buffer, stream.encoding, stream.errors, line_buffering=True)
        self._original = stream  # collecting it would close the buffer
        self._observer = observer
        self._unfinished = ""

    def write(self, text: str, /) -> int:
        written = super().write(text)
        if self._observer.is_listening():
            *lines, rest = (self._unfinished + text).split("\n")
            self._unfinished = rest[-8 * _LONGEST_LINE :]
            for line in lines:
                self._observer.line_printed(line)
        return written


class OutputObserver:
    def __init__(self, context: Context) -> None:
        self._context, self._recorder = context, context.recorder
        self._lines = self._warnings = 0
        self._showing_warning = False
        sys.stdout, sys.stderr = _Tee(sys.stdout, self), _Tee(sys.stderr, self)
        # This is below the filters and above `showwarning`, which scripts replace.
        self._show = vars(warnings)["_showwarnmsg"]
        vars(warnings)["_showwarnmsg"] = self._warned

    def is_listening(self) -> bool:
        return self._is_scripts_thread() and not self._showing_warning

    def _is_scripts_thread(self) -> bool:
        """A device's backward pass, with the script's hooks, runs in a thread of its own."""
        thread = self._recorder.thread
        if thread is None or thread == get_ident():
            return thread is not None
        return self._context.in_backward and torch._C._current_graph_task_id() != -1

    def line_printed(self, line: str) -> None:
        # A progress bar redraws itself as the clock allows, so only its last state repeats.
        line = re.sub(r"\x1b\[[0-9;?]*[A-Za-z]", "", line.rstrip("\r").rpartition("\r")[2])
        if not line.strip():
            return
        self._lines += 1
        if self._lines > MOST_LINES:
            self._recorder.note(f"only the first {MOST_LINES:,} printed lines were recorded")
            return
        if not self._recorder.muted and self._recorder.thread == get_ident():
            with self._recorder.own_work("a print"):
                self._context.updates.notice_hand_updates()
        self._recorder.emit(Printed, text=line[:_LONGEST_LINE])

    def _warned(self, warning: Any) -> None:
        if not self._is_scripts_thread():
            self._show(warning)
            return
        if warning.filename == WRAPPER_FILE:
            # Native code blames the nearest frame, whatever it is called.
            caller = self._recorder.caller()
            warning.filename, warning.lineno = caller.f_code.co_filename, caller.f_lineno
        self._warnings += 1
        if self._warnings <= _MOST_WARNINGS:
            message = str(warning.message)[:1000]
            self._recorder.emit(Warned, category=warning.category.__name__, message=message)
        self._showing_warning = True
        try:
            self._show(warning)
        finally:
            self._showing_warning = False
