"""`check --nproc 2` against the same script under torchrun."""

import shutil
import tempfile
from pathlib import Path
from statistics import median

from benchmarks.commands import ROUNDS, spread
from benchmarks.processes import python
from benchmarks.tables import RATIO_COLUMNS, at_most, table

SCRIPT = """\
import sys

import torch
import torch.distributed as dist
from workload import convolutional


def train(updates):
    torch.manual_seed(dist.get_rank())
    model, shape = convolutional(32)
    model = torch.nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(updates):
        optimizer.zero_grad()
        labels = torch.randint(10, shape[:1])
        torch.nn.functional.cross_entropy(model(torch.randn(shape)), labels).backward()
        optimizer.step()


dist.init_process_group("gloo")
train(int(sys.argv[1]))
dist.destroy_process_group()
"""
# torchrun's store listens on every interface, so both sides run where there is only loopback.
_IN_NAMESPACE = """\
import os, sys
os.execvp("unshare", ["unshare", "--map-root-user", "--net", sys.executable, "-c", *sys.argv[1:]])
"""
_WITH_LOOPBACK = """\
import fcntl, os, socket, struct, sys
SET_FLAGS, UP = 0x8914, 1
fcntl.ioctl(socket.socket(), SET_FLAGS, struct.pack("16sH22x", b"lo", UP))
os.execv(sys.executable, [sys.executable, *sys.argv[1:]])
"""


def measure(quick: bool) -> str:
    rounds, lengths = (1, [20]) if quick else (ROUNDS, [20, 300])
    rows = []
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        shutil.copy(Path(__file__).with_name("workload.py"), folder)
        (folder / "train.py").write_text(SCRIPT, encoding="utf-8")

        def seconds(command: str) -> float:
            words = "-c", _IN_NAMESPACE, _WITH_LOOPBACK, "-m", *command.split()
            return python(*words, cwd=folder).seconds

        for updates in lengths:
            plain, ours = [], []
            for _ in range(rounds):
                plain.append(
                    seconds(f"torch.distributed.run --nproc-per-node 2 train.py {updates}")
                )
                ours.append(seconds(f"buglab check --nproc 2 train.py -- {updates}"))
            what = f"`check --nproc 2`, {updates} updates, {spread(ours)}"
            ratio = median(ours) / median(plain)
            rows.append([what, f"`torchrun`, {spread(plain)}", *at_most(ratio, 1)])
    method = (
        f"median wall time of whole processes, {rounds} of each in turn, on a convolutional net "
        "under DDP, in a network namespace that has only loopback."
    )
    return table("Two ranks", method, RATIO_COLUMNS, rows)
