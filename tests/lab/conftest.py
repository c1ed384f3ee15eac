import pytest
from small_loop import LOOP


@pytest.fixture
def project(tmp_path, monkeypatch, write_script):
    monkeypatch.chdir(tmp_path)
    return write_script(LOOP)


@pytest.fixture
def cli(cli, runner, run_commands_on):
    run_commands_on(runner)
    return cli
