import os
import pickle
import signal
import subprocess
import sys
import time

import psutil
import pytest
from execution.jobs import eventually, let_write

from buglab.errors import CannotJudge
from buglab.execution.target import script_target

IMPORT = "import sys; sys.path.insert(0, 'src'); import loop\n"


def test_mutants_are_caught_missed_or_not_reached(either_way, project):
    command = project.checking(f"{IMPORT}assert loop.total() > 0")
    mutants = [project.mutant(new="-1"), project.mutant(), project.mutant("return 5", "return 6")]
    assert project.statuses(command, *mutants) == ["caught", "missed", "not reached"]


@pytest.mark.slow
def test_a_command_that_fails_on_the_unmutated_code_is_refused_with_its_output(project):
    with pytest.raises(CannotJudge, match=r"(?s)unmutated.*code 4.*it broke"):
        project.suite("echo it b''roke; exit 4")


@pytest.mark.slow
def test_a_failure_that_does_not_reach_the_mutant_is_no_catch(project):
    [outcome] = project.suite("grep -q '1 + 1' src/loop.py").judge([project.mutant()])
    assert outcome.status == "not reached"
    assert "exited with code 1" in outcome.output


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flag", "status"), [("", "missed"), ("-I", "not judged")], ids=["hook", "no hook"]
)
def test_a_test_that_reads_the_source_is_not_failed_by_a_marker(either_way, project, flag, status):
    size = (project.root / "src/loop.py").stat().st_size
    command = f"test $(wc -c <src/loop.py) = {size} && {project.python} {flag} src/loop.py"
    assert project.statuses(command, project.mutant()) == [status]


@pytest.mark.slow
def test_a_failure_on_the_set_up_alone_is_no_catch(project):
    command = project.checking(f"{IMPORT}assert loop.total() == 2")
    harmless = project.mutant(setup=("return value", "return +value"))
    harmful = project.mutant(setup=("return value", "return -value"))
    first, second = project.suite(command).judge([harmless, harmful])
    assert (first.status, second.status) == ("caught", "not judged")
    assert "set-up alone" in second.output


def hanging(project, pids):
    """The mutant starts a child that leaves the process group, and then both wait."""
    let_write(project.root, pids)
    return project.checking(
        f"{IMPORT}import os, subprocess, time\n"
        "if loop.total() != 2:\n"
        "    child = subprocess.Popen(['sleep', '300'], start_new_session=True)\n"
        f"    print(os.getpid(), child.pid, file=open({str(pids)!r}, 'w'), flush=True)\n"
        "    time.sleep(300)\n"
    )


def still_running(pids):
    def runs(pid):
        try:
            return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    for _ in range(100):
        if not (left := [pid for pid in pids.read_text().split() if runs(int(pid))]):
            break
        time.sleep(0.05)
    return left


@pytest.mark.slow
def test_a_time_out_is_no_catch_and_leaves_no_process(project, tmp_path):
    command = hanging(project, tmp_path / "pids")
    assert project.statuses(command, project.mutant(), timeout=4) == ["timeout"]
    assert not still_running(tmp_path / "pids")


JUDGING = """
import pickle, signal, sys
from buglab.suite.suite import Suite
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
arguments, mutant = pickle.load(sys.stdin.buffer)
Suite(*arguments).judge([mutant] * 3)
"""


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_signal_leaves_nothing_behind(project, tmp_path, number):
    pids = tmp_path / "pids"
    arguments = hanging(project, pids), script_target("src/loop.py"), project.root / "out", 2
    environment = os.environ | {"TMPDIR": str(project.scratch)}
    with subprocess.Popen(
        [sys.executable, "-c", JUDGING], stdin=subprocess.PIPE, env=environment
    ) as buglab:
        with buglab.stdin as pipe:
            pickle.dump((arguments, project.mutant()), pipe)
        eventually(lambda: pids.read_text().endswith("\n") or buglab.poll())
        buglab.send_signal(number)
    assert buglab.returncode == -number
    assert not still_running(pids)
    eventually(lambda: not list(project.scratch.iterdir()), 30)


@pytest.mark.slow
def test_runs_overlap_and_each_has_its_own_copy(project, tmp_path):
    project.write("pyproject.toml", "[tool.buglab]\nwritable = ['../meeting']")
    command = project.checking(
        f"{IMPORT}import os, time\n"
        "open('mine', 'x').write(str(loop.total()))\n"
        f"meeting = {str(tmp_path / 'meeting')!r}\n"
        "os.mkdir(f'{meeting}/{loop.total()}')\n"
        "while loop.total() != 2 and len(os.listdir(meeting)) < 3:\n"
        "    time.sleep(0.02)\n"
        "assert open('mine').read() == str(loop.total())\n"
    )
    mutants = project.mutant(new="3"), project.mutant(new="4")
    assert project.statuses(command, *mutants, jobs=2) == ["missed", "missed"]


@pytest.mark.slow
def test_finished_runs_are_kept_until_a_test_changes(project):
    (project.root / "out/.jobs").mkdir(parents=True)
    command = project.checking(f"{IMPORT}loop.total()")
    assert project.statuses(command, project.mutant()) == ["missed"]
    project.write("out/report.html", "written meanwhile")
    resumed = project.suite(command)
    assert (resumed.judge([project.mutant()])[0].status, resumed.reused) == ("missed", 1)
    project.checking(f"{IMPORT}assert loop.total() == 2")
    assert project.statuses(command, project.mutant()) == ["caught"]
