"""Comparing a run's outputs with those in a baseline of format 1 or 2, which holds less of them.

Such a baseline has a few text files by base name, fingerprints of NumPy's arrays, and sums of each
checkpoint's tensors. Its dates and times are masked. The other run is cut down to the same.
"""

import os
import re
import time
from dataclasses import replace

from buglab.analysis.evaluations import Evaluation
from buglab.analysis.printed_lines import shown_lines
from buglab.analysis.run import Run
from buglab.analysis.wording import some_of
from buglab.comparison.written_files import files_of
from buglab.trace.events import LoggedScalar, Printed, SavedArray
from buglab.trace.model import RETURNED, Contents, Fingerprint, Trace, Write

_TIMESTAMP = re.compile(
    r"""(?<![\d.])(?:
        20\d\d([-/_])[01]\d\1[0-3]\d (?:[T_/-][0-2]\d[-_][0-5]\d(?:[-_][0-5]\d)?)?
      | [0-3]\d/[0-3]\d/(?:20)?\d\d
      | 20\d\d[01]\d[0-3]\d[-_T][0-2]\d[0-5]\d(?:[0-5]\d)?
      | \d\d?:[0-5]\d:[0-5]\d(?:,\d{3}(?![\d.])|\.\d+)?
    )(?!\d)""",
    re.VERBOSE,
)
_UNIX_TIME = re.compile(r"(?<![\d.])\d{10}(?:\.\d+)?(?!\d)")
_LONGEST_FILE = 120_000  # characters; a longer one may have been cut off
_YEARS = 2 * 365 * 86_400  # a ten-digit number this close to now is taken for a Unix time


def is_older(run: Run) -> bool:
    return run.trace.format < 3


def cut_down(run: Run, baseline: Run) -> Run:
    """The run, reduced to the outputs that the baseline's format can hold."""
    return Run(_cut_down(run.trace, baseline.trace)) if is_older(baseline) else run


def with_older_losses(evaluation: Evaluation) -> Evaluation:
    """These formats divide a summed loss by all of its targets, including the ignored ones."""
    losses = [
        replace(loss, value=loss.value and loss.value * loss.counted, counted=1.0)
        for loss in evaluation.losses
    ]
    return replace(evaluation, losses=losses)


def too_old_for(run: Run, baseline: Run) -> list[str]:
    """A note on the outputs of `run` that the baseline has no full record of."""
    kept = _cut_down(run.trace, baseline.trace)
    names = [os.path.basename(path) for path in (*run.trace.files, *run.trace.contents)]
    names = [name for name in names if name not in (*kept.files, *kept.contents)]
    if baseline.trace.format == 1:
        names += [f"TensorBoard's {scalar.tag}" for scalar in run.of(LoggedScalar)]
    why = f"which a baseline of format {baseline.trace.format} is too old to hold in full"
    return [f"{some_of(names)}, {why}; record it again"] if names else []


def fractions_in(run: Run) -> set[str]:
    """The keys of the decimal numbers that a run prints or writes after its first update."""
    files = files_of(run)
    lines = [line for rank in run.ranks for line in shown_lines(rank) if line.step]
    lines += (line for file in files for line in file.lines)
    keys = {line.key(i) for line in lines for i, token in enumerate(line.tokens) if "." in token}
    columns = ((file, *column) for file in files for column in file.contents.cells.items())
    return keys | {file.key(key) for file, key, cells in columns if "." in cells[-1]}


def _cut_down(trace: Trace, baseline: Trace) -> Trace:
    events = [
        replace(event, text=_masked(event.text)) if isinstance(event, Printed) else event
        for event in trace.events
        if baseline.format > 1 or not isinstance(event, LoggedScalar)
    ]
    files: dict[str, str] = {}
    for path, text in sorted(trace.files.items()):
        name = _masked(os.path.basename(path))
        if name in baseline.files and len(baseline.files[name]) < _LONGEST_FILE:
            files[name] = files.get(name, "") + _masked(text)
    writes = {name: Write(is_named=True, is_log=name != RETURNED) for name in files}
    contents: dict[str, Contents] = {}
    for path, held in trace.contents.items():
        if path.endswith((".npy", ".npz")) and baseline.format > 1:
            arrays = {
                key: tuple(replace(each, is_discrete=False) for each in column)
                for key, column in held.arrays.items()
            }
            contents[os.path.basename(path)] = Contents(arrays=arrays)
    for saved in (event for rank in trace.ranks for event in rank.of(SavedArray)):
        if saved.shape:
            array = Fingerprint(
                saved.shape, saved.digest, saved.not_finite, saved.norm, saved.projections
            )
            contents.setdefault(saved.name, Contents()).arrays[saved.key] = (array,)
    writes |= {name: Write(trace.steps, is_named=True) for name in contents}
    return replace(
        trace,
        events=events,
        files=files,
        contents=contents,
        writes=writes,
        deleted=[],
        partial_lines=[],
        format=baseline.format,
        peers=[_cut_down(peer, baseline) for peer in trace.peers],
    )


def _masked(text: str) -> str:
    def unless_long_ago(number: re.Match[str]) -> str:
        return "<time>" if abs(float(number[0]) - time.time()) < _YEARS else number[0]

    return _UNIX_TIME.sub(unless_long_ago, _TIMESTAMP.sub("<time>", text))
