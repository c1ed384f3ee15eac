"""`check` and `diff` against the script as its user runs it, and the commands that are instant."""

import re
import shutil
import tempfile
from pathlib import Path

from benchmarks.processes import python
from benchmarks.tables import RATIO_COLUMNS, at_most, table, yes_or_no
from benchmarks.turns import WORKLOAD


def check(quick: bool) -> str:
    return _against_plain(("check", "old.py"), 20 if quick else 550, 1.15)


def diff(quick: bool) -> str:
    return _against_plain(("diff", "old.py", "new.py"), 20 if quick else 450, 2.1)


def _against_plain(command: tuple[str, ...], updates: int, target: float) -> str:
    plain, ours = [], []
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for copy in ("old.py", "new.py"):
            shutil.copy(WORKLOAD, folder / copy)
        for count in (1, updates):
            args = "convolutional", 32, count, 50
            plain.append(python("old.py", *args, cwd=folder).seconds)
            ours.append(python("-m", "buglab", *command, "--", *args, cwd=folder).seconds)
    rows = [
        [
            f"`{command[0]}`{part}, {a:.1f} s",
            f"`python script.py`, {b:.1f} s",
            *at_most(a / b, target),
        ]
        for part, a, b in (
            ("", ours[1], plain[1]),
            (" less its start-up", ours[1] - ours[0], plain[1] - plain[0]),
        )
    ]
    method = (
        f"wall time of whole processes, once each, on {updates} updates of a convolutional net, "
        "with no limit on the script's threads. Start-up is the time of a run of one update."
    )
    return table(f"`{command[0]}`", method, RATIO_COLUMNS, rows)


def instant(quick: bool) -> str:
    rows = []
    for words in (["--help"], ["explain", "zero-grad-missing"]):
        cost = python("-X", "importtime", "-m", "buglab", *words, cwd=Path.cwd())
        is_light = not re.search(r"\| +torch$", cost.output, re.MULTILINE)
        rows.append([f"`{words[0]}`", f"{cost.seconds:.2f} s", yes_or_no(is_light)])
    columns = "command", "time", "without importing torch"
    return table("Commands that run nothing", "wall time of one process.", columns, rows)
