import re

import pytest
import torch
from probe.scripts import LOOP_DRIVER, LOOPS, loop_variants

from buglab.execution.job import Job
from buglab.execution.target import script_target
from buglab.loops import transformer
from buglab.trace.events import Clip, Update

BY_NAME = {loop.stem: loop for loop in LOOPS}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("loop", "args"), [pytest.param(loop, args, id=name) for name, loop, args in loop_variants()]
)
def test_a_loop_ends_with_the_same_weights_output_and_warnings_under_the_probe(
    loop, args, write_script, unchanged_trace_of
):
    copy = write_script(loop.read_text(encoding="utf-8"), "loop.py")
    # Measuring memory also draws decision boundaries, which is the most that the probe ever does.
    trace = unchanged_trace_of(LOOP_DRIVER, (str(copy), *args), measure_memory=True)
    assert int(re.search(r"(\d+) tensors end as", trace.output)[1]) > 2
    assert trace.steps > 0
    assert all(update.stack[-1].file == "loop.py" for update in trace.of(Update))


def test_onecycle_gives_the_losses_that_its_tutorial_prints(runner):
    output = runner.run(Job(script_target(BY_NAME["onecycle"]))).output
    losses = [float(n) for pair in re.findall(r"train (\S+)  val (\S+)", output) for n in pair]
    assert losses == pytest.approx([2.1851, 1.6358, 1.2142, 0.7937, 0.6738, 0.6691], abs=0.02)
    assert "204,042 parameters" in output


@pytest.mark.slow
def test_amp_in_fp16_overflows_and_skips_and_its_clip_binds(runner):
    trace = runner.run(Job(script_target(BY_NAME["amp"], ("--precision", "fp16"))))
    updates = list(trace.of(Update))
    skipped = [index for index, update in enumerate(updates[:-1]) if update.skipped]
    assert 0 < len(skipped) < len(updates) / 4
    for index in skipped:
        assert not updates[index].grad_norm < float("inf")
        assert updates[index].size == 0
        assert updates[index + 1].scale == updates[index].scale / 2
    bound = [clip for clip in trace.of(Clip) if clip.limit < clip.before < float("inf")]
    assert len(bound) > len(updates) / 10
    assert [clip.after for clip in bound] == pytest.approx([1.0] * len(bound), abs=1e-4)


def test_the_transformer_sees_neither_the_future_nor_the_padding():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = transformer.LanguageModel().eval()
    short, other = model(torch.tensor([[1, 3, 5, 0, 0], [1, 3, 6, 4, 3]]))
    assert torch.allclose(short[:2], other[:2], atol=1e-6)
    assert not torch.allclose(short[2], other[2], atol=1e-3)
    assert torch.allclose(short[:3], model(torch.tensor([[1, 3, 5]]))[0], atol=1e-5)


@pytest.mark.slow
def test_the_transformer_resumes_to_the_very_same_weights(runner):
    target = BY_NAME["transformer"]
    jobs = [runner.submit(Job(script_target(target, a))) for a in ((), ("--restart-after", "2"))]
    whole, resumed = (job.result() for job in jobs)
    assert list(whole.of(Update))[-1].digest == list(resumed.of(Update))[-1].digest is not None
    assert whole.output == resumed.output
    assert len({update.optimizer for update in resumed.of(Update)}) == 2
