import pytest
from small_loop import LOOP

from buglab.cli import main


@pytest.fixture
def project(tmp_path, monkeypatch, write_script):
    monkeypatch.chdir(tmp_path)
    return write_script(LOOP)


@pytest.fixture
def cli(runner, run_commands_on, capsys):
    """The real command line, in this process and on the session's workers."""
    run_commands_on(runner)

    def run(*words):
        code = main([str(word) for word in words])
        captured = capsys.readouterr()
        return code, captured.out, captured.err

    return run
