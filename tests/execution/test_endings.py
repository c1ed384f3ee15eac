"""However a script ends, its job gives a trace that says how."""

import pytest
from execution.jobs import FIRST_LINE, SETUP, eventually, is_gone

MIB = 2**20


def test_an_exception_has_the_scripts_own_traceback(trace_of):
    trace = trace_of(SETUP + "step()\nstep(torch.ones(2, 3))\n")
    outcome = trace.outcome
    assert (outcome.status, outcome.error, trace.steps) == ("raised", "RuntimeError", 1)
    assert [site.line for site in outcome.stack] == [FIRST_LINE + 1, 6]
    assert "step(torch.ones(2, 3))" in outcome.traceback
    assert "buglab/" not in outcome.traceback and "<buglab" not in outcome.traceback


def test_grouped_and_chained_exceptions_have_none_of_our_frames(trace_of, write_script):
    write_script("def broken(:\n", "helper.py")
    source = """
errors = []
for action in (lambda: step(torch.ones(2, 3)), lambda: __import__("helper"), lambda: open("no")):
    try:
        action()
    except Exception as error:
        errors.append(error)
raise ExceptionGroup("all", errors[1:]) from errors[0]
"""
    text = trace_of(SETUP + source).outcome.traceback
    assert all(name in text for name in ("RuntimeError", "SyntaxError", "FileNotFoundError"))
    assert not any(ours in text for ours in ("buglab/", "<buglab", "importlib"))


@pytest.mark.parametrize(
    ("ending", "status", "message"),
    [
        ("sys.exit(0)", "finished", ""),
        ("sys.exit()", "finished", ""),
        ("sys.exit(1)", "exited", "1"),
        ("sys.exit('loss is NaN')", "exited", "loss is NaN"),
        ("os._exit(0)", "finished", ""),
        ("os._exit(70)", "died", "ended abruptly, with code 70"),
        ("raise KeyboardInterrupt", "raised", ""),
    ],
)
def test_an_exit_keeps_what_was_seen(trace_of, ending, status, message):
    trace = trace_of(SETUP + f"step()\n{ending}\nstep()\n")
    assert (trace.outcome.status, trace.outcome.message, trace.steps) == (status, message, 1)


def test_a_segfault_names_the_signal_and_the_line(trace_of):
    trace = trace_of("import ctypes\nprint('before')\nctypes.string_at(0)\n", "entraîner.py")
    assert (trace.outcome.status, trace.outcome.message) == ("died", "was killed by SIGSEGV")
    (site,) = trace.outcome.stack
    assert (site.place, site.text) == ("entraîner.py:3", "ctypes.string_at(0)")
    assert trace.output == "before\n"


def test_a_hang_that_swallows_every_exception_times_out_with_its_steps(trace_of):
    source = """\
import signal
signal.signal(signal.SIGUSR1, lambda *_: None)
step()
while True:
    try: time.sleep(100)
    except BaseException: pass
"""
    trace = trace_of(SETUP + source, timeout=1.5)
    assert (trace.outcome.status, trace.outcome.message) == ("timeout", "ran for more than 1.5 s")
    assert (trace.steps, trace.outcome.stack[-1].line) == (1, FIRST_LINE + 4)


def test_a_hang_in_native_code_times_out_and_names_the_line(trace_of):
    outcome = trace_of("x = 1\nsum(range(10**15))\n", timeout=0.3).outcome
    assert (outcome.status, [site.line for site in outcome.stack]) == ("timeout", [2])


def test_a_time_out_holds_for_a_job_that_ends_between_two_looks(trace_of):
    assert trace_of("import time\ntime.sleep(0.005)\n", timeout=0.001).outcome.status == "timeout"


def test_the_step_cap_ends_an_endless_loop_that_catches_everything(trace_of):
    source = "while True:\n    try: step()\n    except BaseException: pass\n"
    trace = trace_of(SETUP + source, max_steps=7)
    assert (trace.outcome.status, trace.steps) == ("capped", 7)


def test_the_peak_counts_memory_that_was_held_for_a_moment(trace_of):
    idle = trace_of("pass\n").peak_rss
    spike = "len(b'x' * 100 * 2**20)\n"
    assert idle > 20 * MIB
    assert 90 * MIB < trace_of(spike).peak_rss - idle < 120 * MIB
    assert trace_of(spike, memory_limit=idle + 80 * MIB).outcome.status == "memory"


@pytest.mark.parametrize("workers", [0, 1])
def test_a_memory_blow_up_costs_that_job_alone(trace_of, workers):
    source = f"""
import time, torch
class Data(torch.utils.data.IterableDataset):
    def __iter__(self):
        kept = [b"x" * 2**20 for _ in range(300)]
        time.sleep(100)
next(iter(torch.utils.data.DataLoader(Data(), num_workers={workers})))
"""
    limit = trace_of("pass\n").peak_rss + 150 * MIB
    assert trace_of(source, memory_limit=limit, timeout=60).outcome.status == "memory"
    assert trace_of("pass\n").outcome.status == "finished"


def test_loader_workers_repeat_and_are_not_charged_for_shared_pages(trace_of):
    source = """
loader = torch.utils.data.DataLoader(torch.randn(32, 4), 8, shuffle=True, num_workers=2)
for batch in loader:
    print(step(batch))
    time.sleep(0.1)
"""
    limit = trace_of("pass\n").peak_rss + 200 * MIB
    first, second = (trace_of(SETUP + source, memory_limit=limit) for _ in range(2))
    assert (first.outcome.status, first.steps) == ("finished", 4)
    assert first.events == second.events


@pytest.mark.parametrize(
    "launch",
    [
        "torch.multiprocessing.spawn(step, nprocs=17)",
        "torch.distributed.init_process_group('gloo', 'tcp://localhost:9', world_size=2, rank=0)",
    ],
)
def test_a_launch_that_cannot_be_run_is_unsupported(trace_of, launch):
    assert trace_of(SETUP + launch).outcome.status == "unsupported"


@pytest.mark.parametrize("ending", ["pass", "step(); step()", "raise ValueError"])
def test_a_child_in_its_own_session_ends_with_the_job(trace_of, ending):
    source = (
        "import subprocess\nprint(subprocess.Popen(['sleep', '99'], start_new_session=True).pid)\n"
    )
    child = int(trace_of(SETUP + source + ending, max_steps=1).output)
    eventually(lambda: is_gone(child), 10)


def test_threads_exit_handlers_and_open_files_finish_as_under_python(trace_of):
    source = """
        import atexit, threading, time
        log = open("metrics.csv", "w")
        atexit.register(log.write, "last")
        threading.Thread(target=lambda: (time.sleep(0.1), log.write("thread,"))).start()
    """
    assert trace_of(source).files == {"metrics.csv": "thread,last"}
