"""Runs as each Python starts that a script has started: see `worker.unprobed`.

That Python may be an old one, or another installation, which is then left alone.
"""

import importlib
import os
import sys


def _start() -> None:
    here = os.path.dirname(__file__)
    sys.path[:] = [entry for entry in sys.path if entry != here]
    if os.environ.get("BUGLAB_PYTHON") == sys.prefix:
        sys.path.insert(0, os.path.normpath(os.path.join(here, "../../../..")))
        importlib.import_module("buglab")
        del sys.path[0]
        importlib.import_module("buglab.execution.worker.unprobed").enter_new_interpreter()
    ours = sys.modules.pop(__name__)
    try:
        importlib.import_module(__name__)  # the user's own, which this one hides
    except ImportError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, ours)


_start()
