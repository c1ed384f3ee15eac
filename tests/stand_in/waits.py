"""Count what the probe adds to each reference loop on the stand-in, after the first updates.

Run it from `tests/`, as `python -m stand_in.waits`.
"""

import os
import re
import tempfile
from dataclasses import dataclass
from pathlib import Path

from plain_runs import plain_runs
from stand_in.build import environment

from buglab.execution.job import Job
from buglab.execution.runner import LocalRunner
from buglab.execution.target import script_target
from buglab.lab.plan import LOOPS
from buglab.trace.model import Trace

# Runs a script for at most so many updates, and counts from the end of the ninth optimizer step.
_DRIVER = """\
import runpy, sys
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

def counters():
    return torch.standin.waits(), torch.standin.bytes_to_host()

def stepped(*_):
    marks.append(counters())
    if len(marks) > most:
        sys.exit()

marks, most, sys.argv = [], int(sys.argv[1]), sys.argv[2:]
register_optimizer_step_post_hook(stepped)
try:
    runpy.run_path(sys.argv[0], run_name="__main__")
except SystemExit:
    pass
print("counted", len(marks[9:]), *(now - then for now, then in zip(counters(), marks[8])))
"""


@dataclass
class Added:
    waits: float  # for each update
    bytes_to_host: float
    trace: Trace
    prints_the_same: bool


def loop_commands():
    """Each reference loop's file and arguments, by a name that has its precision."""
    return {
        f"{loop.name} {precision}".strip(): (
            loop.target().file,
            ["--device", "standin", *(["--precision", precision] if precision else [])],
        )
        for loop in LOOPS.values()
        if not loop.variant_of and not loop.nproc
        for precision in (("fp32", "bf16", "fp16") if loop.takes_precision else ("",))
    }


def added_by_probe(source, args, folder, runner, run_plainly, most_updates=10**6, check=True):
    driver, script = folder / "driver.py", folder / "counted.py"
    driver.write_text(_DRIVER)
    script.write_text(source)
    args = [str(most_updates), str(script), *args]
    trace = runner.run(Job(script_target(driver, args), experiments=check))
    assert trace.outcome.status == "finished", trace.outcome.traceback
    (printed, updates, *probed), (expected, _, *plain) = (
        re.fullmatch(r"(?s)(.*)counted (\d+) (\d+) (\d+)\n", output).groups()
        for output in (trace.output, run_plainly(driver, args))
    )
    each = ((int(a) - int(b)) / int(updates) for a, b in zip(probed, plain, strict=True))
    return Added(*each, trace, printed == expected)


def main():
    os.environ.update(environment())
    print("On the stand-in device, which is no GPU. Added to each update:")
    with tempfile.TemporaryDirectory() as name, LocalRunner() as runner:
        os.chdir(name)
        with plain_runs(Path(name)) as run_plainly:
            for label, (file, args) in loop_commands().items():
                added = added_by_probe(file.read_text(), args, Path(name), runner, run_plainly)
                figures = f"{added.waits:6.2f} waits {added.bytes_to_host:9,.0f} bytes"
                print(f"{label:14}{added.trace.steps:4} updates {figures}", *added.trace.notes)


if __name__ == "__main__":
    main()
