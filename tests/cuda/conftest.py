"""Every test here runs its CUDA work in other processes, so that pytest can still fork."""

import os
import subprocess
import sys

import pytest

from buglab.execution.hardware import list_gpus
from buglab.execution.isolation.kernel import Confinement

# These depend on the kernel, and say nothing about the GPU.
_ISOLATION_NOTES = {*Confinement().notes, *Confinement(has_landlock=True).notes}
# What a seeded job on a GPU is given, which is no part of the probe.
_PLAIN = """
import runpy, sys
from buglab.probe import setup
setup.seed_everything(0), setup.make_cuda_repeat(), setup.use_threads(1), setup.run_eagerly()
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


@pytest.fixture(autouse=True)
def gpu():
    gpus = list_gpus()
    if not gpus.found:
        pytest.skip(gpus.why_none)
    return gpus.found[0]


@pytest.fixture
def gpu_trace_of(trace_of):
    def run(source, **options):
        trace = trace_of(source, device="cuda", **options)
        assert "gpu" in trace.environment, trace.output
        trace.notes = [note for note in trace.notes if note not in _ISOLATION_NOTES]
        return trace

    return run


@pytest.fixture
def run_plainly_on_gpu(gpu):
    def run(script, args=()):
        return subprocess.run(
            [sys.executable, "-u", "-c", _PLAIN, script, *args],
            cwd=script.parent,
            env=os.environ | {"CUDA_VISIBLE_DEVICES": gpu.visible_as, "PYTHONHASHSEED": "0"},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            check=True,
        ).stdout

    return run
