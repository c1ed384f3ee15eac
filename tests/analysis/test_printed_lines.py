import random

import pytest
from trace_builder import Loop

from buglab.analysis.compare import compare, noisy_lines
from buglab.analysis.printed_lines import lines_of
from buglab.analysis.rules import RULES


def printing(*lines, files=None):
    loop = Loop()
    loop.train_steps(2)
    for line in lines:
        loop.print(line)
    loop.train_steps(2)
    loop.trace.files = files or {}
    return loop.run()


def test_a_printed_hash_does_not_crash_the_rule_that_reads_the_log():
    assert list(RULES["printed-loss-miscounted"].detect(printing("# 1 2", "0 5 6"))) == []


@pytest.mark.parametrize(("old", "new"), [("# 1 2", "0 5 6"), ("0 5 6", "# 1 2")])
def test_a_printed_hash_is_not_compared_with_a_number(old, new):
    assert compare(printing(old), printing(new)).same
    assert noisy_lines(printing(old), printing(new))


def test_a_number_after_a_printed_hash_is_compared():
    old, new = printing("0 5 6", "# 1 2"), printing("0 5 6", "# 1 9")
    assert [(each.old, each.new) for each in compare(old, new).differences] == [("# 1 2", "# 1 9")]


def test_a_printed_hash_does_not_count_as_a_field_of_a_line_that_grew():
    # One number is too little to say that the longer line is the same one.
    assert compare(printing("# of rows 5"), printing("# of rows 7 in 2 files")).same
    assert not compare(printing("fold 1 rows 5"), printing("fold 1 rows 7 in 2 files")).same


def test_lines_with_one_template_have_as_many_numbers_whatever_is_printed():
    rng = random.Random(0)
    words = ["#", "1", "2.5", "nan", "~", ":", ",", " ", " ", "\n", "\r", "\0", "file"]
    for _ in range(50):
        texts = ["".join(rng.choices(words, k=rng.randint(1, 5))) for _ in range(300)]
        files = {f"{number}.csv": "\n".join(rng.sample(texts, 5)) for number in range(20)}
        for by_step in lines_of(printing(*texts, files=files)).values():
            assert len({len(line.numbers) for lines in by_step.values() for line in lines}) == 1


@pytest.mark.parametrize(
    "bar",
    ["4 examples [00:00, {speed} examples/s, {loss}]", "2/2 [00:01<00:00,  {speed}s/it, {loss}]"],
)
def test_a_progress_bars_speed_is_no_metric_but_its_loss_is(bar):
    old = printing(bar.format(speed=2.31, loss=0.512))
    assert compare(old, printing(bar.format(speed=507.63, loss=0.512))).same
    assert not compare(old, printing(bar.format(speed=2.31, loss=0.934))).same
