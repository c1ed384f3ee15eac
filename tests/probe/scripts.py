"""Parts of the scripts that the probe's tests run."""

import textwrap
from pathlib import Path

from findings import find

import buglab.loops
from buglab.analysis.run import Run
from buglab.lab.plan import LOOPS as IN_THE_LAB

LOOPS = sorted(Path(buglab.loops.__file__).parent.glob("[!_]*.py"))

_START = """\
import copy, gc, hashlib, io, pickle, warnings, weakref
import torch
import torch.nn.functional as F
from torch import nn

X, Y = torch.randn(96, 4), torch.randint(3, (96,))
BATCHES = list(zip(X.split(8), Y.split(8)))

def mlp():
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 3))

def show(*tensors):
    values = repr([tensor.detach().tolist() for tensor in tensors])
    print(hashlib.sha256(values.encode()).hexdigest(), torch.rand(()).item())

def fit(model, optimizer=None, run=None):
    optimizer = optimizer or torch.optim.Adam(model.parameters(), lr=0.01)
    for x, y in BATCHES:
        optimizer.zero_grad()
        F.cross_entropy((run or model)(x), y).backward()
        optimizer.step()
    show(*model.parameters())

"""
FIT_STEPS = 12

# Runs the file named first, then prints a digest of all that it trained and saved.
LOOP_DRIVER = """\
import glob, hashlib, runpy, sys
import torch
from torch.nn.modules.module import register_module_module_registration_hook
from torch.optim.optimizer import register_optimizer_step_post_hook

owners = {}
register_module_module_registration_hook(lambda owner, *_: owners.update({id(owner): owner}))
register_optimizer_step_post_hook(lambda owner, *_: owners.update({id(owner): owner}))
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")

tensors = [torch.get_rng_state()]
for owner in owners.values():
    if isinstance(owner, torch.nn.Module):
        tensors += [*owner.parameters(), *owner.buffers()]
    else:
        tensors += [p for group in owner.param_groups for p in group["params"]]
digest = hashlib.sha256()
for tensor in tensors:
    digest.update(tensor.detach().cpu().reshape(-1).view(torch.uint8).numpy())
for name in sorted(glob.glob("*.pt")):
    digest.update(open(name, "rb").read())
print(len(tensors), "tensors end as", digest.hexdigest())
"""


def script(*parts):
    """The parts can use twelve `BATCHES`, `mlp()`, `fit(model)` and `show(*tensors)`."""
    return _START + "\n".join(map(textwrap.dedent, parts))


def loop_variants():
    """Each loop of one process with its arguments: once for each precision, if it takes one."""
    for loop in (each for each in LOOPS if not IN_THE_LAB[each.stem].nproc):
        if "--precision" in loop.read_text(encoding="utf-8"):
            for precision in ("fp32", "bf16", "fp16"):
                yield f"{loop.stem}-{precision}", loop, ("--precision", precision)
        else:
            yield loop.stem, loop, ()


def rules_broken(trace):
    return [finding.rule for finding in find(Run(trace))]
