"""Scripts, modules and functions start as Python would start them."""

import functools

import pytest
import torch
from execution.jobs import SETUP

from buglab.errors import CannotJudge, UsageError
from buglab.execution.job import Job
from buglab.execution.target import Project, function_target, module_target, script_target


def test_a_script_gets_its_arguments_name_and_folder(trace_of, write_script, tmp_path):
    write_script("NAME = 'voisin'\n", "mes modèles/helper.py")
    source = "import os, sys, helper\nprint(__name__, sys.argv, helper.NAME, os.getcwd())\n"
    trace = trace_of(source, "mes modèles/été 1.py", args=["--to", "a é"])
    argv = [str(tmp_path / "mes modèles/été 1.py"), "--to", "a é"]
    assert trace.output == f"__main__ {argv} voisin {tmp_path}\n"
    assert trace.events[0].stack[0].file == "mes modèles/été 1.py"


@pytest.mark.parametrize(
    "data",
    [
        "# one\r\nprint('é')\r\n".encode(),
        "# one\nprint('é')".encode("utf-8-sig"),
        "# coding: latin-1\nprint('é')\n".encode("latin-1"),
    ],
)
def test_source_is_decoded_as_python_decodes_it(runner, tmp_path, data):
    (tmp_path / "train.py").write_bytes(data)
    trace = runner.run(Job(script_target(tmp_path / "train.py"), witnesses=(("train.py", 2),)))
    (printed,) = trace.events
    assert (printed.text, printed.stack[0].text) == ("é", "print('é')")
    assert trace.witnessed == ["train.py:2"]


def test_a_neighbour_wins_over_a_module_that_torch_has_imported(trace_of, write_script):
    write_script("OURS = True\n", "queue.py")
    assert trace_of("import queue\nprint(queue.OURS)\n").output == "True\n"


def test_a_job_gets_the_environment_as_it_is_now(trace_of, write_script, monkeypatch):
    trace_of("pass\n")
    write_script("", "lib/elsewhere.py")
    monkeypatch.setenv("PYTHONPATH", "lib")
    monkeypatch.setenv("BATCH", "8")
    assert trace_of("import os, elsewhere\nprint(os.environ['BATCH'])\n").output == "8\n"


@pytest.mark.parametrize(
    ("name", "file"), [("pkg", "__main__"), ("pkg.space.train", "space/train")]
)
def test_a_module_runs_inside_its_package(runner, write_script, tmp_path, monkeypatch, name, file):
    monkeypatch.chdir(tmp_path)
    write_script("", "pkg/__init__.py")
    write_script(SETUP, "pkg/engine.py")
    dots = "." * (1 + file.count("/"))
    source = f"import sys\nfrom {dots}engine import step\nstep()\nprint(__name__, sys.argv[1:])\n"
    write_script(source, f"pkg/{file}.py")
    trace = runner.run(Job(module_target(name, ["-x"])))
    assert (trace.output, trace.steps) == ("__main__ ['-x']\n", 1)
    assert set(trace.user_files) == {"pkg/__init__.py", "pkg/engine.py", f"pkg/{file}.py"}


def train(steps):
    weight = torch.nn.Parameter(torch.ones(1))
    optimizer = torch.optim.SGD([weight], lr=0.25)
    for _ in range(steps):
        optimizer.zero_grad()
        weight.sum().backward()
        optimizer.step()
    return {"weight": weight.item()}


def closure_over(steps):
    def run():
        return train(steps)

    return run


@pytest.mark.parametrize(
    "function", [lambda: train(3), closure_over(3), functools.partial(train, 3)]
)
def test_a_function_of_a_test_module_runs(runner, function):
    trace = runner.run(Job(function_target(function)))
    assert (trace.steps, trace.files) == (3, {"<returned>": "result['weight'] = 0.25"})
    assert trace.events[-1].stack[-1].file.endswith("test_targets.py")


def test_what_cannot_run_is_refused_before_any_job(write_script, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_script("", "pkg/__init__.py")
    batches = (batch for batch in range(3))
    for make, argument, cause in [
        (script_target, "missing.py", "cannot read missing.py"),
        (script_target, "pkg", "is a directory"),
        (script_target, write_script("x = 1\ndef (:\n").name, "train.py:2: syntax error"),
        (script_target, write_script("a\0b", "data.py"), "null bytes"),
        (module_target, "pkg", "no __main__.py"),
        (module_target, "pkg.none", "no module named"),
        (module_target, "../x", "no module named"),
        (function_target, len, "not a function that is defined in a file"),
        (function_target, lambda: batches, "cannot be sent"),
    ]:
        with pytest.raises(UsageError, match=cause):
            make(argument)
    with pytest.raises(CannotJudge, match="starts the ranks itself"):
        module_target("torch.distributed.run")


@pytest.mark.parametrize(
    ("marks", "script", "cwd", "root"),
    [
        (["a/pyproject.toml"], "a/b/c/t.py", "", "a"),
        (["a/.git", "a/b/setup.py"], "a/b/c/t.py", "", "a/b"),
        (["a/b/__init__.py", "a/b/c/__init__.py"], "a/b/c/t.py", "", "a"),
        ([], "a/tools/t.py", "a", "a"),
        ([".git"], "a/t.py", "", "a"),
        (["a/.git"], "a/env/site-packages/pkg/t.py", "a", "a/env/site-packages"),
    ],
)
def test_the_project_around_a_script(write_script, tmp_path, monkeypatch, marks, script, cwd, root):
    for name in (*marks, script):
        write_script("", name)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path / cwd)
    assert Project.around(tmp_path / script).root == tmp_path / root


def test_libraries_and_generated_code_are_not_the_users(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    project = Project(tmp_path, tmp_path)
    assert project.relative(f"{tmp_path}/a/../b/c.py") == "b/c.py"
    for name in (
        f"{tmp_path}/.venv/lib/site-packages/x.py",
        f"{tmp_path}-copy/x.py",
        "<eval_with_key>.0",
        "numpy/random/mtrand.pyx",
    ):
        assert project.relative(name) is None


@pytest.mark.parametrize(("name", "text"), [("run.sh", "ls\n"), ("run", "#!/usr/bin/env bash\nls")])
def test_a_shell_script_is_named_as_one(write_script, name, text):
    with pytest.raises(UsageError, match="is a shell script; name the Python script"):
        script_target(write_script(text, name))


def test_a_crash_under_hydra_has_the_users_frames(trace_of):
    source = "import hydra\n@hydra.main(version_base=None)\ndef main(config):\n    1 / 0\nmain()\n"
    outcome = trace_of(source).outcome
    assert outcome.error == "ZeroDivisionError"
    assert "1 / 0" in [site.text.strip() for site in outcome.stack]
