import json
import re
import resource
import signal
import subprocess
import sys
import time

import psutil
import pytest
from small_loop import LOOP

from buglab.execution.job import Job
from buglab.execution.target import script_target
from buglab.lab.job_store import JobStore

pytestmark = pytest.mark.slow

WORDS = ["run", "train.py", "--only", "zero-grad-missing,clip-after-step,eval-mode-missing"]
# While `hold` exists, one mutant never ends. So the run is certain to be stopped half-way.
HELD = (
    "import os\n"
    + LOOP
    + "while model.training and os.path.exists('hold'):\n    time.sleep(0.05)\n"
)


def start(**options):
    command = [sys.executable, "-m", "buglab", *WORDS, "--out", "out", "--jobs", "1"]
    return subprocess.Popen(command, stderr=subprocess.PIPE, text=True, **options)


def wait_for(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def verdicts(out):
    return [(row["mutant"], row["sentence"]) for row in json.loads(out)["results"]]


def is_running(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL], ids=["ctrl-c", "kill-9"])
def test_a_stopped_run_leaves_no_process_and_resumes_to_the_same_results(cli, project, number):
    project.write_text(HELD)
    hold, jobs = project.with_name("hold"), project.parent / "out" / ".jobs"
    hold.touch()
    with start() as process:
        wait_for(lambda: len(list(jobs.glob("*.gz"))) >= 8)
        code, _, err = cli(*WORDS, "--out", "out")
        assert code == 2 and "another run is writing" in err
        children = psutil.Process(process.pid).children(recursive=True)
        process.send_signal(number)
        assert "Traceback" not in process.communicate()[1]
    assert children
    wait_for(lambda: not any(map(is_running, children)))
    assert not (project.parent / "out" / "report.html").exists()

    hold.unlink()
    code, out, err = cli(*WORDS, "--out", "out", "--resume", "--format", "json")
    assert code == 0 and "resumed: 8 of " in err
    assert verdicts(out) == verdicts(cli(*WORDS, "--out", "fresh", "--format", "json")[1])


def test_a_run_that_cannot_write_says_so_and_resumes(cli, project):
    # Traces fit under this limit on a file's size, and the report does not.
    limit = (2**20, 2**20)
    with start(preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, limit)) as process:
        err = process.communicate()[1]
    assert process.returncode in (2, 3) and "File too large" in err and "Traceback" not in err
    assert not list((project.parent / "out").glob("[!.]*"))

    damaged = next((project.parent / "out" / ".jobs").glob("*.gz"))
    damaged.write_bytes(damaged.read_bytes()[:100])
    code, _, err = cli(*WORDS, "--out", "out", "--resume")
    done, known = map(int, re.search(r"(\d+) of (\d+) jobs were done", err).groups())
    assert code == 0 and done == known - 1 >= 8


def test_resuming_is_refused_with_the_cause_when_something_has_changed(cli, project, write_script):
    helper = write_script("RATE = 0.05\n", "settings.py")
    project.write_text("from settings import RATE\n" + LOOP.replace("0.05", "RATE"))
    words = "run", "train.py", "--only", "zero-grad-missing", "--seeds", 1, "--out", "out"
    assert cli(*words)[0] == 0

    code, _, err = cli(*words, "--resume", "--", "--fast")
    assert code == 2 and re.search("the arguments changed, .* -- --fast", err)

    manifest = project.parent / "out" / ".jobs" / "manifest.json"
    original = manifest.read_text()
    manifest.write_text(re.sub(r'"torch": "[^"]*"', '"torch": "2.0.0"', original))
    code, _, err = cli(*words, "--resume")
    assert code == 2 and "torch changed, from 2.0.0" in err

    manifest.write_text(original)
    helper.write_text("RATE = 0.01\n")
    code, _, err = cli(*words, "--resume")
    assert code == 2 and "the source of settings.py changed" in err


@pytest.mark.parametrize("size", [1, 2**21])
def test_it_does_not_resume_on_other_data(cli, project, size):
    (data := project.with_name("labels.txt")).write_text("1" * size)
    project.write_text(f"open('labels.txt').read()\n{LOOP}")
    words = *WORDS, "--seeds", 1, "--out", "out", "--resume"
    assert cli(*words)[0] == cli(*words)[0] == 0
    data.write_text("2" * size)
    code, _, err = cli(*words)
    assert code == 2 and "the data in labels.txt changed" in err

    manifest = project.parent / "out" / ".jobs" / "manifest.json"
    manifest.write_text(manifest.read_text().replace('"inputs"', '"unknown"'))
    code, _, err = cli(*words)
    assert code == 2 and "an older buglab wrote it" in err


def test_a_fix_that_restores_the_references_source_needs_no_job(cli, project):
    words = "run", "train.py", "--only", "clip-after-step", "--seeds", 1, "--format", "json"
    (row,) = json.loads(cli(*words, "--out", "out")[1])["results"]
    assert row["mended"] == "as the reference"
    assert len(list(project.with_name("out").glob(".jobs/*.gz"))) == 3  # two are the reference's


@pytest.mark.parametrize(
    "write",
    [
        "os.write(full, b'x')",
        "torch.save(torch.zeros(10**5), open(full, 'wb', buffering=0))",
    ],
)
def test_a_job_that_runs_out_of_space_is_no_crash_and_is_done_again(cli, project, write):
    # Only the mutant that leaves the model in train mode writes, to a device that is always full.
    project.write_text(
        f"import os\n{LOOP}if model.training and os.path.exists('hold'):\n"
        f"    full = os.open('/dev/full', os.O_WRONLY)\n    {write}\n"
    )
    project.with_name("hold").touch()
    code, _, err = cli(*WORDS, "--seeds", 1, "--out", "out")
    assert code == 3 and "ran out of space" in err

    project.with_name("hold").unlink()
    code, out, _ = cli(*WORDS, "--seeds", 1, "--out", "out", "--resume", "--format", "json")
    assert code == 0 and {row["verdict"] for row in json.loads(out)["results"]} == {"silent"}


def test_a_reference_that_failed_is_run_again(cli, project):
    project.write_text("open('data.txt').close()\n" + LOOP)
    words = "run", "train.py", "--only", "zero-grad-missing", "--seeds", 1, "--out", "out"
    assert cli(*words)[0] == 3
    project.with_name("data.txt").touch()
    assert cli(*words, "--resume")[0] == 0


def test_a_stored_job_is_a_finished_future(project, runner, tmp_path):
    job = Job(script_target(project), max_steps=2)
    JobStore(runner, tmp_path, {}, False, lambda *_: None).submit(job).result()
    resumed, landed = JobStore(runner, tmp_path, {}, True, lambda *_: None), []
    resumed.submit(job).add_done_callback(lambda done: landed.append(done.result().steps))
    assert (resumed.reused, landed) == (1, [2])
