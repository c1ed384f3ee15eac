"""Runs at the start of each Python that a script or a test command starts, through PYTHONPATH.

That Python may be an old one, or may have no buglab or another version of it. So buglab's code is
loaded from beside this file, under the name `_buglab`. For a test command, PYTHONPATH has a folder
with a link to this file and the settings of `suite.hook`.
"""

import importlib
import os
import sys
import types


def _start_buglab(here: str) -> None:
    package = os.path.normpath(os.path.join(os.path.realpath(__file__), "../../.."))
    sys.modules.setdefault("_buglab", types.ModuleType("_buglab")).__path__ = [package]
    sys.dont_write_bytecode = True
    if os.path.exists(os.path.join(here, "settings.json")):
        importlib.import_module("_buglab.suite.hook").start(here)
    elif "BUGLAB_JOB_FOLDER" in os.environ:
        folder = os.environ["BUGLAB_JOB_FOLDER"]
        guard = importlib.import_module("_buglab.execution.network.guard")
        guard.install(folder)
        if "BUGLAB_PYTHON" not in os.environ:  # only a rank lacks it, which gets a probe
            return
        stale_reads = importlib.import_module("_buglab.execution.isolation.stale_reads")
        stale_reads.refuse_stale_reads(folder)
        if os.environ["BUGLAB_PYTHON"] == sys.prefix:  # the job's own Python can load all of it
            sys.path.insert(0, os.path.dirname(package))
            importlib.import_module("buglab")
            del sys.path[0]
            importlib.import_module("buglab.execution.worker.unprobed").watch_interpreter(folder)
        else:
            guard.report_training(folder)


def _start() -> None:
    here = os.path.dirname(__file__)
    sys.path[:] = [entry for entry in sys.path if entry != here]
    if sys.hexversion >= 0x03080000:
        _start_buglab(here)
    ours = sys.modules.pop(__name__)
    try:
        importlib.import_module(__name__)  # the user's own, which this one hides
    except ImportError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, ours)


_start()
