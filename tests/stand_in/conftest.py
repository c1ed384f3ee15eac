"""Here `runner` and `run_plainly` have the device "standin". It is no GPU.

It uses the CPU's memory and kernels, but refuses mixed devices, has autograd's device thread, and
counts the host's waits. It shows nothing about a GPU's kernels, streams, allocator or speed.
"""

import os
from unittest import mock

import pytest
from plain_runs import plain_runs
from stand_in.build import environment

from buglab.execution.runner import LocalRunner


@pytest.fixture(scope="module", autouse=True)
def with_stand_in():
    with mock.patch.dict(os.environ, environment()):
        yield


@pytest.fixture(scope="module")
def runner(with_stand_in):
    with LocalRunner() as shared:
        yield shared


@pytest.fixture(scope="module")
def run_plainly(with_stand_in, tmp_path_factory):
    with plain_runs(tmp_path_factory.mktemp("plain")) as run:
        yield run
