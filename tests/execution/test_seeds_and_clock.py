import time

import pytest

DRAW = "print(torch.rand(1).item(), np.random.rand(), random.random(), rng.random())\n"
IMPORTS = "import random, numpy as np, torch\n"


def seeded(seed):
    calls = f"torch.manual_seed({seed}); np.random.seed({seed}); random.seed({seed})\n"
    return IMPORTS + calls + f"rng = np.random.default_rng({seed})\n" + DRAW


def differ_everywhere(first, second):
    pairs = list(zip(first.output.split(), second.output.split(), strict=True))
    return len(pairs) == 4 and all(one != other for one, other in pairs)


def test_seed_k_adds_k_to_the_scripts_seeds(trace_of):
    as_written = trace_of(seeded(10), seed=None)
    assert trace_of(seeded(10)).output == trace_of(seeded(7), seed=3).output == as_written.output
    assert differ_everywhere(trace_of(seeded(7)), as_written)


def test_an_unseeded_script_repeats_unless_seeding_is_off(trace_of):
    source = IMPORTS + "rng = np.random.default_rng()\n" + DRAW
    assert trace_of(source).output == trace_of(source).output
    assert differ_everywhere(trace_of(source), trace_of(source, seed=1))
    assert differ_everywhere(trace_of(source, seed=None), trace_of(source, seed=None))


def test_the_fast_clock_stretches_the_scripts_durations_and_not_its_time_out(trace_of):
    source = """
        import datetime, threading, time
        from timeit import default_timer
        clocks = (time.time, time.perf_counter, default_timer)
        starts, then = [clock() for clock in clocks], datetime.datetime.now()
        threading.Event().wait(0.1)
        print(*(clock() - start for clock, start in zip(clocks, starts)))
        print((datetime.datetime.now() - then).total_seconds())
        assert type(then) is datetime.datetime is type(datetime.datetime.min)
    """
    trace = trace_of(source, fast_clock=True, timeout=60)
    assert trace.outcome.status == "finished"
    assert [float(seconds) > 100 for seconds in trace.output.split()] == [True] * 4


@pytest.mark.slow
@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_loader_workers_that_are_new_interpreters_are_seeded(trace_of, method):
    source = f"""
        import numpy as np, torch
        OFFSETS = np.random.rand(1)  # drawn again as each worker imports the script
        def draw(rows):
            return np.random.default_rng().random() + OFFSETS.item()
        if __name__ == "__main__":
            options = dict(num_workers=1, collate_fn=draw, multiprocessing_context="{method}")
            loader = torch.utils.data.DataLoader([0], **options)
            print(*loader, *loader)
    """
    first, again = (trace_of(source).output for _ in range(2))
    assert first == again and len(set(map(float, first.split()))) == 2


def test_the_fast_clock_changes_every_date_and_a_progress_bars_time(trace_of):
    source = """\
import datetime, logging, time, tqdm
stamps = datetime.datetime.now(), datetime.date.today(), logging.makeLogRecord({}).created
print(stamps[0].year, stamps[1].year, time.localtime(stamps[2]).tm_year, time.strftime("%Y"))
bar = tqdm.tqdm(total=1, disable=False, leave=False, file=open("bar", "w"))
time.sleep(0.02)
print(bar.format_dict["elapsed"] > 15)
"""
    *years, is_fast = trace_of(source, fast_clock=True).output.split()
    assert is_fast == "True" and len(years) == 4 and str(time.localtime().tm_year) not in years
