import random

import pytest
from trace_builder import Loop

from buglab.analysis.printed_lines import Line, lines_of
from buglab.comparison import compare
from buglab.comparison.series import Value, series_clash
from buglab.comparison.variation import noisy_outputs


def printing(*lines):
    loop = Loop()
    loop.train_steps(2)
    for line in lines:
        loop.print(line)
    loop.train_steps(2)
    return loop.run()


@pytest.mark.parametrize(
    ("text", "numbers"),
    [
        ("top1:89.06", ["89.06"]),
        ("14:02:59 loss=-1e-3, nan", ["14", "02", "59", "-1e-3", "nan"]),
        ("1,024 rows, 0.5,0.25 info", ["1,024", "0.5", "0.25"]),
    ],
)
def test_every_number_in_a_line_is_found(text, numbers):
    assert list(Line(0, text).numbers) == numbers


def test_a_number_after_a_printed_hash_is_compared():
    old, new = printing("0 5 6", "# 1 2"), printing("0 5 6", "# 1 9")
    assert [(each.old, each.new) for each in compare(old, new).differences] == [("# 1 2", "# 1 9")]


def test_lines_with_one_template_have_as_many_numbers_whatever_is_printed():
    rng = random.Random(0)
    words = ["#", "1", "2.5", "nan", "~", ":", ",", " ", " ", "\n", "\r", "\0", "file"]
    for _ in range(50):
        texts = ["".join(rng.choices(words, k=rng.randint(1, 5))) for _ in range(300)]
        for by_step in lines_of(printing(*texts)).values():
            assert len({len(line.numbers) for lines in by_step.values() for line in lines}) == 1


def test_a_series_agrees_with_any_thinning_of_it_and_with_no_wrong_last_value():
    rng = random.Random(0)
    for _ in range(300):
        size, period = rng.randint(1, 5), rng.randint(2, 6)
        numbers = [rng.uniform(1, 2) for _ in range(size * period + rng.randrange(period))]
        ends = range(period, len(numbers) + 1, period)
        means = [sum(numbers[end - period : end]) / period for end in ends]
        for few in (numbers[period - 1 :: period], numbers[::period], means):
            old, new, wrong = (
                [Value(f"{number:.5f}", 0) for number in side]
                for side in (numbers, few, [*few[:-1], 2.5])
            )
            assert series_clash(old, new) is None and series_clash(new, old) is None
            assert series_clash(old, wrong) and series_clash(wrong, old)


def test_a_time_is_noise_as_a_whole_although_one_field_repeats_by_chance():
    old, rerun = printing("14:02:59 top1:0.5"), printing("03:02:10 top1:0.5")
    noisy = noisy_outputs(old, rerun)
    assert compare(old, printing("14:03:00 top1:0.5"), noisy=noisy).same
    assert not compare(old, printing("14:03:00 top1:0.4"), noisy=noisy).same


def test_a_progress_bars_speed_is_noise_and_its_loss_is_not():
    bar = "2/2 [00:01<00:00, {}, loss={}]"
    old, rerun = (printing(bar.format(speed, 0.512)) for speed in ("2.31it/s", "437.2s/it"))
    noisy = noisy_outputs(old, rerun)
    assert compare(old, printing(bar.format("1.05s/it", 0.512)), noisy=noisy).same
    assert not compare(old, printing(bar.format("1.05s/it", 0.934)), noisy=noisy).same
