"""Running scripts with no probe, to compare with."""

import contextlib
import json
import os
import subprocess
import sys
from pathlib import Path


@contextlib.contextmanager
def plain_runs(folder):
    """Give a function that runs a script and returns what it printed."""
    command = [sys.executable, "-P", Path(__file__).parent / "probe" / "plain_server.py"]
    environment = os.environ | {"PYTHONHASHSEED": "0", "CUDA_VISIBLE_DEVICES": ""}
    output = folder / "output"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=environment, **pipes) as server:

        def run(script, args=()):
            output.write_bytes(b"")
            print(json.dumps([str(script), args, str(output)]), file=server.stdin, flush=True)
            code, printed = server.stdout.readline(), output.read_text(encoding="utf-8")
            assert code == "0\n", printed
            return printed

        yield run
