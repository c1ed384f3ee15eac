"""What the script reports: printed lines, warnings, and scalars that it logs to TensorBoard."""

import contextlib
import io
import os
import re
import sys
import warnings
from pathlib import Path
from threading import get_ident
from types import FrameType
from typing import Any, TextIO

import torch

from buglab.probe.context import Context
from buglab.probe.recorder import WRAPPER_FILE
from buglab.trace.events import LoggedScalar, Printed, Warned

_MOST_LINES, _MOST_CHARACTERS = 50_000, 8 * 2**20  # as events; the rest is kept as plain text
_MOST_WARNINGS = 200
_WORD = re.compile(r"[A-Za-z]{3,}")
_ESCAPE = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_MOST_SCALARS = 50_000
_WRITERS = ("torch.utils.tensorboard.writer", "tensorboardX.writer")


class _Tee(io.TextIOWrapper):
    """Hands on each line, and what a carriage return lets the next text overwrite.

    A library's progress bar redraws as the clock allows, so only its last state is kept.
    """

    def __init__(self, stream: TextIO, observer: "OutputObserver") -> None:
        super().__init__(stream.buffer, stream.encoding, stream.errors, line_buffering=True)
        self._original = stream  # collecting it would close the buffer
        self._observer = observer
        self._pieces: list[str] = []  # since the last line break or carriage return
        # Where they were written, and whether by the script itself. Then the same for the text
        # before that carriage return.
        self._begun = Printed(0, ()), False
        self._drawn: tuple[Printed, bool] | None = None
        self._bar_by: str | None = None  # the file whose code has written since a carriage return

    def write(self, text: str, /) -> int:
        observer = self._observer
        if not observer.is_scripts_thread():
            return super().write(text)
        observer.note_other_output()
        written = super().write(text)
        if observer.takes_all:
            self.flush()
            observer.end_of_own = os.fstat(1).st_size
        for piece in re.split(r"([\r\n])", text) if not observer.showing_warning else ():
            if piece == "\n":
                self._end_line()
                self._bar_by = None
            elif piece == "\r":
                self._overdraw()
                self._bar_by = ""
            elif piece:
                self._add(piece, sys._getframe().f_back)
        return written

    def _add(self, piece: str, writer: FrameType | None) -> None:
        file = writer.f_code.co_filename if writer else ""
        if self._pieces and self._bar_by not in (None, file):  # other code prints after a bar
            self._overdraw()
            self._bar_by = None
        elif self._bar_by == "":
            self._bar_by = file
        self._pieces.append(piece)
        self._begun = self._observer.origin(file)

    def _take(self) -> str:
        """Take the text since the last break. Keep what it overwrites, unless it is a redraw."""
        is_written, text = bool(self._pieces), _ESCAPE.sub("", "".join(self._pieces))
        self._pieces = []
        if self._drawn is not None and is_written:
            (drawn, is_own), self._drawn = self._drawn, None
            is_redrawn = set(_WORD.findall(drawn.text)) <= set(_WORD.findall(text))
            if is_own or not (is_redrawn and text.strip()):
                self._observer.keep_partial(drawn)
        return text

    def _end_line(self) -> None:
        text, drawn, self._drawn = self._take(), self._drawn, None
        self._observer.line_printed(text if drawn is None else drawn[0].text)

    def _overdraw(self) -> None:
        if (text := self._take()).strip():
            self._drawn, self._begun[0].text = self._begun, text

    def finish(self) -> None:
        self._overdraw()
        if self._drawn is not None:
            self._observer.keep_partial(self._drawn[0])


class OutputObserver:
    def __init__(self, context: Context, *, takes_all: bool) -> None:
        """With `takes_all`, also find what subprocesses, threads and native code write."""
        self._context, self._recorder, self.takes_all = context, context.recorder, takes_all
        self._lines = self._characters = self._warnings = 0
        self.showing_warning = False
        self.overflow: list[str] = []
        self.start_afresh()
        self._tees = sys.stdout, sys.stderr = _Tee(sys.stdout, self), _Tee(sys.stderr, self)
        # This is below the filters and above `showwarning`, which scripts replace.
        self._show = vars(warnings)["_showwarnmsg"]
        vars(warnings)["_showwarnmsg"] = self._warned

    def start_afresh(self) -> None:
        """Call when descriptors 1 and 2 have been sent to another file."""
        self.end_of_own = os.fstat(1).st_size
        self._others: list[tuple[int, int]] = []  # the spans of that file that others wrote

    def note_other_output(self) -> None:
        if self.takes_all and (size := os.fstat(1).st_size) > self.end_of_own:
            self._others.append((self.end_of_own, size))
            self.end_of_own = size

    def other_output(self, file: Path) -> str:
        """The output that is in no event. `file` is where descriptors 1 and 2 go."""
        for tee in self._tees:
            with contextlib.suppress(ValueError):  # the script has closed it
                tee.flush()
        self.note_other_output()
        parts = []
        with file.open("rb") as output:
            for start, end in self._others:
                output.seek(start)
                parts.append(_ESCAPE.sub("", output.read(end - start).decode(errors="replace")))
        lines = (line.rstrip("\r").rpartition("\r")[2] for line in "".join(parts).split("\n"))
        return "\n".join((*lines, *self.overflow))

    def finish(self) -> None:
        for tee in self._tees:
            tee.finish()

    def origin(self, file: str) -> tuple[Printed, bool]:
        """Where text is written. A library's bar gets no stack, since that depends on the clock."""
        is_own = self._recorder.stacks.owns(file)
        return Printed(self._recorder.step, self._recorder.stacks.current() * is_own), is_own

    def keep_partial(self, line: Printed) -> None:
        if self._has_room(line.text):
            self._context.trace.partial_lines.append(line)

    def _has_room(self, line: str) -> bool:
        self._lines, self._characters = self._lines + 1, self._characters + len(line)
        if self._lines <= _MOST_LINES and self._characters <= _MOST_CHARACTERS:
            return True
        if self.takes_all:
            self.overflow.append(line)
        else:
            self._recorder.note("it printed too much for all of it to be recorded")
        return False

    def is_scripts_thread(self) -> bool:
        """A device's backward pass, with the script's hooks, runs in a thread of its own."""
        thread = self._recorder.thread
        if thread is None or thread == get_ident():
            return thread is not None
        return self._context.in_backward and torch._C._current_graph_task_id() != -1

    def line_printed(self, line: str) -> None:
        if not line.strip() or not self._has_room(line):
            return
        if not self._recorder.muted and self._recorder.thread == get_ident():
            with self._recorder.own_work("a print"):
                self._context.updates.notice_hand_updates()
        self._recorder.emit(Printed, text=line)

    def _warned(self, warning: Any) -> None:
        if not self.is_scripts_thread():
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
        self.showing_warning = True
        try:
            self._show(warning)
        finally:
            self.showing_warning = False


class TensorBoardObserver:
    def __init__(self, context: Context, overflow: list[str]) -> None:
        """Scalars past the limit go to `overflow`, as lines of text."""
        self._context, self._recorder, self._overflow = context, context.recorder, overflow
        self._scalars = 0
        for name in _WRITERS:
            context.recorder.patch_on_import(name, "FileWriter.add_summary", self._logged)

    def _logged(self, writer: object, /, summary: Any, *args: Any, **kwargs: Any) -> None:
        self._context.updates.notice_hand_updates()
        for entry in summary.value:
            if (value := scalar_in(entry)) is None:
                continue
            self._scalars += 1
            if self._scalars > _MOST_SCALARS:
                self._overflow.append(f"{entry.tag} = {value:.7g}")
            else:
                self._recorder.emit(LoggedScalar, tag=entry.tag, value=value)


def scalar_in(entry: Any) -> float | None:
    """The number in one of a summary's values, or None for an image or the like."""
    if entry.HasField("simple_value"):
        return float(entry.simple_value)
    numbers = [*entry.tensor.float_val, *entry.tensor.double_val]  # as `new_style` writes it
    return numbers[0] if len(numbers) == 1 else None
