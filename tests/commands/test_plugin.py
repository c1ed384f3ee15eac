import subprocess
import sys
from pathlib import Path

import pytest

from buglab import pytest_plugin


@pytest.fixture
def run_pytest(capsys, tmp_path, monkeypatch):
    """In this process, so that the inner session's jobs go through the shared runner."""
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    (tmp_path / "pytest.ini").touch()

    def run(*words):
        before = set(sys.modules)
        code = pytest.main(["--import-mode=importlib", "--capture=no", *words], [pytest_plugin])
        for name in set(sys.modules) - before:
            if name.endswith("test_loop"):
                del sys.modules[name]
        return code, capsys.readouterr().out

    return run


def test_a_baseline_is_demanded_then_written_then_guarded(run_pytest, loop, write_script):
    loop()
    source = "def test_it(buglab_gate):\n    buglab_gate.assert_matches_baseline('train.py')\n"
    write_script(source, "test_loop.py")
    code, output = run_pytest()
    assert code == 1 and "`pytest --buglab-update` writes it" in output
    code, output = run_pytest("--buglab-update")
    assert code == 0 and "baselines/test_loop/test_it.trace: recorded 6 updates" in output
    assert run_pytest()[0] == 0
    loop(("lr=0.1", "lr=0.2"))
    code, output = run_pytest()
    assert code == 1 and "first at step 1" in output


def test_a_pass_says_what_the_command_would(run_pytest, loop, write_script):
    loop(name="old.py")
    loop(("loss.backward()", "(loss * 3).div(7).mul(7 / 3 + 3e-7).backward()"), name="new.py")
    source = """
        def test_rounded(buglab_gate):
            buglab_gate.assert_same("old.py", "new.py", steps=4, ignore=["memory"])

        def test_identical(buglab_gate):
            buglab_gate.assert_same("old.py", new_args=["--unused"])
    """
    write_script(source, "test_loop.py")
    code, output = run_pytest("-q")
    assert code == 0 and "test_identical" not in output
    assert "test_loop.py::test_rounded\n  new.py trains the same as old.py, apart from" in output
    assert "stopped at the cap of 4 updates" in output


def test_failures_show_the_script_and_none_of_buglab(run_pytest, faulty, write_script, monkeypatch):
    faulty()
    write_script("1 / 0\n", "crash.py")
    source = """
        import pytest

        @pytest.mark.parametrize("script", ["train.py", "crash.py"])
        def test_it(buglab_gate, script):
            buglab_gate.assert_clean(script)
    """
    monkeypatch.chdir(write_script(source, "checks/test_loop.py").parent)
    code, output = run_pytest()
    assert code == 1 and "2 failed" in output
    assert "../train.py:13: clip-after-step" in output and "ZeroDivisionError" in output
    assert "buglab/commands" not in output


@pytest.mark.slow
def test_under_xdist_each_test_writes_a_baseline_of_its_own(loop, write_script):
    pytest.importorskip("xdist")
    loop()
    source = """
        import sys
        import pytest

        def test_an_unused_plugin_imports_little():
            loaded = {name for name in sys.modules if name.startswith(("torch", "buglab"))}
            assert loaded == {"buglab", "buglab.errors", "buglab.pytest_plugin"}

        @pytest.mark.parametrize("name", ["a/b", "a:b"])
        def test_it(buglab_gate, name):
            buglab_gate.assert_matches_baseline("train.py", steps=2)
    """
    write_script(source, "test_loop.py")
    command = [sys.executable, "-m", "pytest", "-n", "2", "--buglab-update"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
    assert done.stdout.count("recorded 2 updates") == 2
    assert len(list(Path("baselines/test_loop").glob("*.trace"))) == 2
