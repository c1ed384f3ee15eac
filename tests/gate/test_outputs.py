"""Everything that a run makes is compared, and what is not is named."""

from dataclasses import replace
from pathlib import Path

import pytest

import buglab
from buglab.trace import storage
from buglab.trace.events import LoggedScalar, SavedArray

ARRAYS = """\
import numpy as np
out = model(x).detach().numpy()
np.save("samples", out)
np.savez_compressed("both.npz", inputs=x, errors=out - y.numpy())
"""
LOGGING = """\
import time
from torch.utils.tensorboard import SummaryWriter
writer = SummaryWriter("tb")
writer.add_scalar("layer.0/score", score, 6)
writer.add_scalar("accuracy", 0.5, 6, new_style=True)
writer.add_scalar("seconds", time.perf_counter() - start, 6)
writer.close()
"""
START = "import json, sys, time\nstart = time.perf_counter()\n"


@pytest.fixture
def diff(loop):
    """Compare a loop that ends with `after` with the same loop after one edit to its text."""

    def run(after, edit, before=START, **options):
        loop(name="old.py", before=before, after=after)
        assert edit[0] in before + after
        loop(name="new.py", before=before.replace(*edit), after=after.replace(*edit))
        return buglab.diff("old.py", "new.py", **options)

    return run


@pytest.mark.parametrize(
    ("edit", "detail"),
    [
        (('"samples", out', '"samples", out[::-1]'), "the array saved in samples.npy"),
        (('np.save("samples", out)', ""), "the array saved in samples.npy"),
        (("out - y", "out + y"), "the array saved as 'errors' in both.npz"),
        (('"samples", out', '"other", out.astype(float) * (1 + 1e-7)'), None),
    ],
)
def test_saved_arrays_are_compared_up_to_rounding(diff, edit, detail):
    result = diff(ARRAYS, edit)
    assert [each.detail for each in result.differences] == ([detail] if detail else [])
    assert result.uncompared == ()


def test_a_logged_scalar_is_compared_and_a_logged_timing_is_not(diff):
    [difference] = diff(LOGGING, ("0.5", "0.53")).differences
    assert "TensorBoard" in difference.detail and difference.new == "accuracy = 0.53"
    assert "add_scalar" in difference.new_location.source


def test_a_safetensors_file_is_a_checkpoint(diff):
    save = "from safetensors.torch import save_file\nsave_file({'x': x}, 'w.safetensors')\n"
    assert "w.safetensors" in diff(save, ("'x': x", "'x': -x")).differences[0].detail


def test_a_file_is_named_and_holds_no_metric_from_before_the_model_ran(diff):
    early = START + "open('results.txt', 'w').write('keep 2\\n')\n"
    late = "open('results.txt', 'a').write('accuracy 0.9\\n')\n"
    result = diff(late, ("keep 2", "keep 3"), early)
    assert result.same and result.notes[0].endswith("no metric: results.txt")
    assert diff(late, ("0.9", "0.93"), early).differences[0].detail == "a line of results.txt"


def test_an_argument_that_is_shown_again_is_no_metric_but_an_equal_number_is(loop):
    dump = "json.dump({'%s': int(sys.argv[2])}, open('run.json', 'w'))\n"
    sides = {"old_args": ["--num-workers", "0"], "new_args": ["--num-workers", "2"]}
    assert buglab.diff(loop(before=START, after=dump % "num_workers"), **sides).same
    assert not buglab.diff(loop(before=START, after=dump % "errors"), **sides).same


def test_what_was_left_out_is_named(diff):
    after = "open('plot.png', 'wb').write(b'one')\nprint('one more', 0.25)\n"
    result = diff(after, ("one", "two"))
    assert result.same and len(result.uncompared) == 2
    assert '"one more 0.25"' in result.uncompared[0] and "plot.png" in result.uncompared[1]


def test_a_file_that_a_stopped_run_was_writing_is_named(loop):
    write = "    optimizer.step()\n    print('loss', loss.item() * %d, file=open('log.txt', 'a'))\n"
    old, new = (loop(("    optimizer.step()\n", write % n), name=f"{n}.py") for n in (1, 2))
    assert "log.txt" in buglab.diff(old, new, steps=3).uncompared[0]


def test_a_baseline_of_format_1_lacks_arrays_and_that_is_no_difference(loop):
    buglab.record(loop(after=ARRAYS), "old.trace")
    assert buglab.diff("old.trace", "train.py").uncompared == ()
    trace = storage.load(Path("old.trace"))
    events = [event for event in trace.events if not isinstance(event, SavedArray | LoggedScalar)]
    Path("old.trace").write_text(storage.dumps(replace(trace, events=events, format=1)))
    result = buglab.diff("old.trace", "train.py")
    assert result.same and "samples.npy, both.npz" in result.uncompared[0]
