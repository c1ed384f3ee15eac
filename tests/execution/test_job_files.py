"""What a job sees in place of the user's files, and what it tells about the code that ran."""

import dataclasses
import hashlib
import py_compile
import shutil

import pytest

from buglab.execution.job import Carry, Job
from buglab.execution.target import script_target
from buglab.trace.watch import Cuts, Watch


def test_replaced_files_are_run_imported_and_read(trace_of, write_script):
    helper = write_script("VALUE = 1\n", "helper.py")
    # Python trusts this kind of bytecode whatever its source says.
    py_compile.compile(helper, invalidation_mode=py_compile.PycInvalidationMode.UNCHECKED_HASH)
    write_script("rate = 1\n", "config.py")
    script = b"import helper, new.part\nexec(open('config.py').read())\nprint(helper.VALUE, rate)\n"
    files = {
        "train.py": script,
        "helper.py": b"VALUE = 2\n",
        "config.py": b"rate = 3\n",
        "new/part.py": b"",
    }
    trace = trace_of("print('old')\n", files=files)
    assert (trace.output, helper.read_text()) == ("2 3\n", "VALUE = 1\n")
    assert trace.events[0].stack[0].text == "print(helper.VALUE, rate)"
    assert trace.user_files == {k: hashlib.sha256(v).hexdigest() for k, v in files.items()}


def test_a_hidden_module_cannot_be_imported(trace_of, write_script):
    helper = write_script("", "helper.py")
    py_compile.compile(helper)
    assert trace_of("import helper\n", files={"helper.py": None}).outcome.error == (
        "ModuleNotFoundError"
    )
    assert helper.exists()


def test_a_file_outside_the_root_is_replaced_and_is_no_result(trace_of, write_script):
    write_script("", "project/pyproject.toml")
    outside = write_script("old", "common/rate.txt")
    files = {"../common/rate.txt": b"new"}
    trace = trace_of("print(open('common/rate.txt').read())\n", "project/train.py", files=files)
    assert (trace.output, trace.files, outside.read_text()) == ("new\n", {}, "old")


def test_a_read_only_project_can_be_replaced(trace_of, write_script):
    module = write_script("VALUE = 1\n", "lib/a.py")
    module.chmod(0o444)
    module.parent.chmod(0o555)
    files = {"lib/a.py": b"VALUE = 2\n", "lib/b.py": b""}
    assert trace_of("from lib import a, b\nprint(a.VALUE)\n", files=files).output == "2\n"


def test_witnesses_name_the_statements_that_ran_and_change_nothing(trace_of, write_script):
    helper = '''
        """Module."""
        from __future__ import annotations
        @staticmethod
        def used():
            """Function."""
            if False:
                return 1
            elif True:
                return 2
    '''
    write_script(helper, "helper.py")
    source = "import helper\nprint(helper.__doc__, helper.used.__doc__, helper.used())\n"
    witnesses = (("train.py", 2), *(("helper.py", line) for line in (1, 2, 3, 5, 7, 8, 9)))
    trace = trace_of(source, witnesses=witnesses)
    assert trace.witnessed == [*(f"helper.py:{n}" for n in (1, 2, 3, 5, 8, 9)), "train.py:2"]
    assert trace.output == "Module. Function. 2\n"
    assert trace.events == trace_of(source).events


def test_a_stored_trace_tells_which_code_has_changed(runner, write_script, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    py_compile.compile(write_script("", "used.py"))
    write_script("", "unused.py")
    source = "open('made.py', 'w').close()\nimport used, made, json\n"
    job = Job(script_target(write_script(source)))
    trace = runner.run(job)
    write_script("x = 1\n", "unused.py")
    assert (list(trace.user_files), job.changed_files(trace)) == (["train.py", "used.py"], [])
    write_script("x = 1\n", "used.py")
    assert job.changed_files(trace) == ["used.py"]


@pytest.fixture
def job(write_script, tmp_path, monkeypatch):
    monkeypatch.chdir(write_script("pass\n", "a/train.py").parent)
    return Job(script_target("train.py"))


def test_every_field_but_the_limits_decides_the_key(job):
    changes = {
        "target": script_target("train.py", ["--fast"]),
        "files": {"x.py": b""},
        "witnesses": (("train.py", 1),),
        "witness_until": ("Update", 1),
        "seed": None,
        "threads": 2,
        "nproc": 2,
        "as_rank": True,
        "max_steps": 3,
        "timeout": 1.0,
        "memory_limit": 1,
        "device": "cpu",
        "compile": True,
        "short": True,
        "cuts": Cuts(3),
        "stand_in": True,
        "as_gpu": True,
        "hosts_closed": True,
        "measure_memory": True,
        "experiments": True,
        "fast_clock": True,
        "reverse_sets": True,
        "watch": Watch(state=True),
        "carry": Carry("folder"),
        "attempt": 1,
    }
    assert list(changes) == [field.name for field in dataclasses.fields(Job)]
    keys = {name: dataclasses.replace(job, **{name: new}).key() for name, new in changes.items()}
    assert [name for name, key in keys.items() if key == job.key()] == ["timeout", "memory_limit"]
    assert dataclasses.replace(job, files={"x.py": None}).key() != keys["files"]


def test_the_key_follows_the_scripts_text_and_not_its_place(job, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(tmp_path / "a", tmp_path / "b"))
    moved = Job(script_target("train.py"))
    assert moved.key() == job.key()
    moved.target.file.write_text("x = 1\n")
    assert moved.key() != job.key()
