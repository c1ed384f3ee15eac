import os
import signal
import subprocess
import sys
import time
from xml.etree import ElementTree

import pytest

from buglab.mutation.catalogue import CATALOGUE
from buglab.rules import RULES

BUGLAB = [sys.executable, "-m", "buglab"]


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["chek", "train.py"], "unknown command 'chek'; the nearest is check"),
        (["check"], "name a script"),
        (["check", "absent.py"], "cannot read absent.py"),
        (["check", "broken.py"], "broken.py:2: syntax error"),
        (["check", "."], "is a directory"),
        (["check", "old.trace"], "is a baseline"),
        (["check", "-m", "absent"], "no module named 'absent'"),
        (["check", "train.py", "broken.py"], "takes one script"),
        (["check", "train.py", "--epochs", "1"], "go after --"),
        (["check", "train.py", "--steps", "0"], "from 1 to"),
        (["check", "train.py", "--steps", "1000000000"], "from 1 to"),
        (["check", "train.py", "--timeout", "nan"], "above 0"),
        (["diff", "train.py"], "takes OLD and NEW"),
        (["diff", "train.py", "broken.py"], "syntax error"),
        (["record", "train.py"], "--out"),
        (["explain", "clip-afterstep"], "clip-after-step"),
    ],
)
def test_bad_usage_is_exit_2_in_one_json_document(cli, write_script, jobs, words, said):
    write_script("pass\n")
    write_script("a = 1\nif a\n", "broken.py")
    done = cli(*words, "--format", "json")
    assert (done.code, jobs) == (2, [])
    assert said in done.json["error"] and said in done.err


def test_an_error_comes_in_the_other_formats_too(cli):
    assert ElementTree.fromstring(cli("check", "no.py", "--format=junit").out).get("errors") == "1"
    done = cli("check", "no.py", "--format=github")
    assert (done.out.startswith("::error "), done.err) == (True, "")


def test_a_fault_in_buglab_is_never_taken_for_a_finding(cli, write_script, monkeypatch):
    write_script("pass\n")
    monkeypatch.setattr("buglab.commands.check.check_target", None)
    assert cli("check", "train.py").code == 3


def test_explain_lists_every_name_and_describes_each_meaning_of_one(cli):
    listed = cli("explain").out.split()
    for name in {*RULES, *CATALOGUE}:
        assert name in listed
        described = cli("explain", name).out
        assert (f"{name} (rule)" in described) == (name in RULES)
        assert (f"{name} (mutant)" in described) == (name in CATALOGUE)


def test_help_explain_and_the_api_import_nothing_heavy():
    code = (
        "import sys, buglab, buglab.cli\n"
        "assert buglab.cli.main(['--help']) == buglab.cli.main(['explain']) == 0\n"
        "from buglab import *\n"
        "assert not {'torch', 'pandas', 'plotly'} & set(sys.modules)\n"
    )
    subprocess.run([sys.executable, "-c", code], check=True, stdout=subprocess.DEVNULL)


def test_a_closed_pipe_ends_quietly_and_local_files_hide_no_module(write_script):
    write_script("raise RuntimeError\n", "argparse.py")
    reading, writing = os.pipe()
    os.close(reading)
    done = subprocess.run([*BUGLAB, "explain"], stdout=writing, stderr=subprocess.PIPE)
    os.close(writing)
    assert (done.returncode, done.stderr) == (141, b"")


def test_ctrl_c_ends_quietly_and_leaves_nothing_behind(write_script, tmp_path):
    write_script("import time\ntime.sleep(600)\n")
    scratch = tmp_path / "scratch"
    scratch.mkdir()
    with subprocess.Popen(
        [*BUGLAB, "check", "train.py", "--timeout", "60"],
        env=os.environ | {"TMPDIR": str(scratch)},
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        while process.poll() is None and not any(scratch.glob("*/*/job")):
            time.sleep(0.05)
        process.send_signal(signal.SIGINT)
        assert process.communicate()[1] == b"buglab: interrupted\n"
    # Interrupted inside `exec`, Python ends by the signal itself. A shell shows 130 for both.
    assert process.returncode in (130, -signal.SIGINT)
    assert not any(scratch.glob("buglab-*"))
