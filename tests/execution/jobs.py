"""What the tests of running jobs share."""

import dataclasses
import time

import psutil

SETUP = """\
import os, sys, time, torch
model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
def step(inputs=None):
    optimizer.zero_grad()
    loss = model(torch.randn(8, 4) if inputs is None else inputs).square().mean()
    loss.backward()
    optimizer.step()
    return loss.item()
"""
FIRST_LINE = SETUP.count("\n") + 1


def without_measurements(trace):
    peers = list(map(without_measurements, trace.peers))
    return dataclasses.replace(trace, seconds=0.0, peak_rss=0, peers=peers)


def eventually(test, seconds=120):
    deadline = time.monotonic() + seconds
    while not (found := test()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return found


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def let_write(project, *files):
    """Make these empty files, and let the project's jobs really write them."""
    project.mkdir(exist_ok=True)
    for file in files:
        file.touch()
    (project / "pyproject.toml").write_text(f"[tool.buglab]\nwritable = {list(map(str, files))}\n")


def tell(log, text="os.getpid()"):
    """A line of a script that appends to a real file, after `let_write`."""
    return f"os.system(f\"echo {{{text}}} >> '{log}'\")\n"


def told(log):
    return [int(word) for word in log.read_text().split()] if log.exists() else []


def snapshot(folder):
    return {
        path: (path.lstat().st_mode, path.is_file() and path.read_bytes())
        for path in folder.rglob("*")
    }
