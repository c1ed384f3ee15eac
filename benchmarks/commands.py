"""`check` and `diff` against the script as its user runs it, and the commands that are instant."""

import re
import shutil
import tempfile
from pathlib import Path
from statistics import median

from benchmarks.processes import python
from benchmarks.tables import RATIO_COLUMNS, at_most, table, yes_or_no
from benchmarks.turns import WORKLOAD

ROUNDS = 5  # the plain script's own time varies by a third from one run to the next


def check(quick: bool) -> str:
    return _against_plain(("check", "old.py"), quick, 550, 1.15)


def diff(quick: bool) -> str:
    return _against_plain(("diff", "old.py", "new.py"), quick, 450, 2.1)


def _against_plain(command: tuple[str, ...], quick: bool, updates: int, target: float) -> str:
    rounds, updates = (1, 20) if quick else (ROUNDS, updates)
    args = "convolutional", 32, updates, 50
    plain, ours = [], []
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for copy in ("old.py", "new.py"):
            shutil.copy(WORKLOAD, folder / copy)
        for _ in range(rounds):
            plain.append(python("old.py", *args, cwd=folder).seconds)
            ours.append(python("-m", "buglab", *command, "--", *args, cwd=folder).seconds)
    row = [
        f"`{command[0]}`, {spread(ours)}",
        f"`python script.py`, {spread(plain)}",
        *at_most(median(ours) / median(plain), target),
    ]
    method = (
        f"median wall time of whole processes, {rounds} of each in turn, on {updates} updates of "
        "a convolutional net, with no limit on the script's threads."
    )
    return table(f"`{command[0]}`", method, RATIO_COLUMNS, [row])


def spread(seconds: list[float]) -> str:
    return f"{median(seconds):.1f} s ({min(seconds):.1f} to {max(seconds):.1f})"


def instant(quick: bool) -> str:
    rows = []
    for words in (["--help"], ["explain", "zero-grad-missing"]):
        cost = python("-X", "importtime", "-m", "buglab", *words, cwd=Path.cwd())
        is_light = not re.search(r"\| +torch$", cost.output, re.MULTILINE)
        rows.append([f"`{words[0]}`", f"{cost.seconds:.2f} s", yes_or_no(is_light)])
    columns = "command", "time", "without importing torch"
    return table("Commands that run nothing", "wall time of one process.", columns, rows)
