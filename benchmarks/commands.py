"""`check` and `diff` against running the script, and the commands that must not import torch."""

import os
import re
import shutil
import statistics
import tempfile
from pathlib import Path

from benchmarks.processes import python
from benchmarks.tables import RATIO_COLUMNS, at_most, table, yes_or_no
from buglab.lab.loops import LOOPS


def measure(quick: bool) -> str:
    rounds = 1 if quick else 3
    commands = {
        "plain": ("old.py",),
        "check": ("-m", "buglab", "check", "old.py"),
        "diff": ("-m", "buglab", "diff", "old.py", "new.py"),
    }
    times: dict[str, list[float]] = {name: [] for name in commands}
    one_thread = os.environ | {"OMP_NUM_THREADS": "1"}  # as a job has
    rows = []
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for copy in ("old.py", "new.py"):
            shutil.copy(LOOPS["spiral"].target().file, folder / copy)
        for _ in range(rounds):
            for command, arguments in commands.items():
                times[command].append(
                    python(*arguments, cwd=folder, environment=one_thread).seconds
                )
        plain = f"`python script.py`, {statistics.median(times['plain']):.1f} s"
        for command, target in (("check", 1.4), ("diff", 2.0)):
            pairs = zip(times[command], times["plain"], strict=True)
            ratio = statistics.median(ours / theirs for ours, theirs in pairs)
            what = f"`{command}`, {statistics.median(times[command]):.1f} s"
            rows.append([what, plain, *at_most(ratio, target)])
        for words in (["--help"], ["explain", "zero-grad-missing"]):
            cost = python("-X", "importtime", "-m", "buglab", *words, cwd=folder)
            is_light = not re.search(r"\| +torch$", cost.output, re.MULTILINE)
            what = f"`{words[0]}`, {cost.seconds:.2f} s"
            rows.append([what, "", "", "no torch import", yes_or_no(is_light)])
    method = (
        f"wall time of whole one-thread processes on the spiral loop, median of {rounds} "
        "interleaved rounds; `diff` compares two copies of it."
    )
    return table("Commands", method, RATIO_COLUMNS, rows)
