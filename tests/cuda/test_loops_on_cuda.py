import json
import subprocess
import sys

import pytest
from probe.scripts import LOOP_DRIVER, loop_variants, rules_broken

from buglab.analysis.run import Run
from buglab.comparison import compare
from buglab.trace.events import Update

pytestmark = pytest.mark.cuda


@pytest.mark.parametrize(
    ("loop", "args"), [pytest.param(loop, args, id=name) for name, loop, args in loop_variants()]
)
def test_a_loop_repeats_and_ends_as_it_does_with_no_probe(
    loop, args, gpu, write_script, gpu_trace_of, run_plainly_on_gpu, tmp_path
):
    if "bf16" in args and not gpu.has_bf16:
        pytest.skip(f"{gpu.name} has bf16 only by emulation")
    copy = write_script(loop.read_text(encoding="utf-8"), "loop.py")
    args = (str(copy), "--device", "cuda", *args)
    # A job reads from the GPU in batches unless it measures memory.
    first, again = (gpu_trace_of(LOOP_DRIVER, args=args, measure_memory=m) for m in (False, True))
    assert (first.outcome.status, first.notes) == ("finished", [])
    assert first.output == again.output == run_plainly_on_gpu(tmp_path / "train.py", args)
    assert [u.sketch for u in first.of(Update)] == [u.sketch for u in again.of(Update)]
    assert compare(Run(first), Run(again)).same
    assert rules_broken(first) == []


def test_the_lab_judges_mutants(tmp_path):
    expected = {
        "zero-grad-missing": "silent",
        "zero-grad-after-backward": "crash",
        "zero-grad-after-step": "equivalent",
    }
    command = [sys.executable, "-m", "buglab", "run", "--device", "cuda", "--format", "json"]
    command += ["--loop", "amp", "--precision", "fp16", "--seeds", "1"]
    command += ["--only", ",".join(expected)]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    rows = json.loads(done.stdout)["results"]
    assert {row["mutant"]: row["verdict"] for row in rows} == expected
    assert {row["device"] for row in rows} == {"cuda"}
