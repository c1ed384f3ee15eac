"""Runs scripts with no probe, each in a fork of this process, which never imports buglab.

A request is a line of JSON on standard input, and the reply is the script's exit code.
"""

import json
import os
import random
import runpy
import sys
import traceback

import numpy as np
import torch
import torch._dynamo


def run(script, args, output):
    os.chdir(os.path.dirname(script))
    for descriptor in (1, 2):
        os.dup2(os.open(output, os.O_WRONLY | os.O_APPEND), descriptor)
    sys.stdout.reconfigure(line_buffering=True)
    # The set-up that every job gets, which is no part of the probe.
    for seed in (torch.manual_seed, np.random.seed, random.seed):
        seed(0)
    torch.set_num_threads(1)
    if hasattr(torch.compiler, "set_stance"):
        torch.compiler.set_stance("force_eager")
    else:
        torch.compile = lambda model=None, **options: torch.compiler.disable(model)
    sys.argv = [script, *args]
    sys.path.insert(0, os.path.dirname(script))
    runpy.run_path(script, run_name="__main__")


def serve():
    for line in sys.stdin:
        if child := os.fork():
            print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
            continue
        code = 0
        try:
            run(*json.loads(line))
        except BaseException:
            traceback.print_exc()
            code = 1
        sys.stdout.flush()
        os._exit(code)


if __name__ == "__main__":
    serve()
