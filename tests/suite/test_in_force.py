"""However the tests get at the code, they get the mutant."""

import os
import py_compile
import shlex
import subprocess
import venv

import pytest

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("either_way")]
IMPORTS = "import loop; assert loop.total() == 2"
STARTS = "import subprocess, sys; assert subprocess.check_output({}) == b'2\\n'"
WAYS = {
    "a relative import path": f"import sys; sys.path.insert(0, 'src'); {IMPORTS}",
    "an absolute import path": f"import sys; sys.path.insert(0, ROOT + '/src'); {IMPORTS}",
    "a subprocess": STARTS.format("[sys.executable, 'src/loop.py']"),
    "a subprocess by absolute path": STARTS.format("[sys.executable, ROOT + '/src/loop.py']"),
    "a subprocess with no environment": STARTS.format(
        "[sys.executable, '-m', 'loop'], env={'PYTHONPATH': ROOT + '/src'}"
    ),
    "a subprocess in the original": STARTS.format("[sys.executable, 'src/loop.py'], cwd=ROOT"),
    "a shell": STARTS.format("""f'"{sys.executable}" "{ROOT}/src/loop.py"', shell=True"""),
    "an isolated Python": STARTS.format("[sys.executable, '-I', 'src/loop.py']"),
    "runpy": "import runpy; assert runpy.run_path(ROOT + '/src/loop.py')['total']() == 2",
    "exec": "names = {}; exec(open('src/loop.py').read(), names); assert names['total']() == 2",
}


@pytest.mark.parametrize("way", WAYS)
def test_the_mutant_is_caught_through(project, way):
    command = project.checking(f"ROOT = {str(project.root)!r}\n{WAYS[way]}")
    before = project.snapshot()
    assert project.statuses(command, project.mutant()) == ["caught"]
    assert project.snapshot() == before


def test_pythonpath_may_point_at_the_original(project, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(project.root / "src"))
    assert project.statuses(project.checking(IMPORTS), project.mutant()) == ["caught"]


def test_the_command_may_set_pythonpath_and_name_the_original(project):
    project.write("check.py", f"{IMPORTS}; open(__file__ + '.log', 'w')")
    root = shlex.quote(str(project.root))
    command = f"A=1 PYTHONPATH={root}/src {project.python} {root}/check.py"
    assert project.statuses(command, project.mutant()) == ["caught"]
    assert not (project.root / "check.py.log").exists()


FINDER = """\
import sys
from importlib.util import spec_from_file_location

class Finder:
    def find_spec(name, *_):
        return spec_from_file_location(name, {!r}) if name == "loop" else None

sys.meta_path.append(Finder)
"""


@pytest.mark.parametrize("kind", ["path", "finder"])
def test_an_editable_install_in_the_projects_environment_gives_the_mutant(project, kind):
    venv.create(project.root / "env", symlinks=True)
    [packages] = project.root.glob("env/lib/*/site-packages")
    (packages / "finder.py").write_text(FINDER.format(str(project.root / "src/loop.py")))
    (packages / "loop.pth").write_text(f"{project.root}/src" if kind == "path" else "import finder")
    is_not_copied = f"os.path.realpath('env') == {str(project.root / 'env')!r}"
    project.write("check.py", f"{IMPORTS}; import os; assert {is_not_copied}")
    assert project.statuses("env/bin/python check.py", project.mutant()) == ["caught"]


def test_stale_bytecode_does_not_win(project, monkeypatch):
    unchecked = py_compile.PycInvalidationMode.UNCHECKED_HASH
    py_compile.compile(project.root / "src/loop.py", invalidation_mode=unchecked)
    monkeypatch.setenv("PYTHONPATH", str(project.root / "src"))
    assert project.statuses(project.checking(IMPORTS), project.mutant()) == ["caught"]


def test_the_users_sitecustomize_still_runs(project, tmp_path, monkeypatch):
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").write_text("import builtins; builtins.answer = 2")
    monkeypatch.setenv("PYTHONPATH", f"{tmp_path / 'site'}{os.pathsep}src")
    command = project.checking("import loop; assert loop.total() == answer")
    assert project.statuses(command, project.mutant()) == ["caught"]


@pytest.mark.parametrize(("start", "source"), [("src", "."), ("..", "my project/src")])
def test_the_command_starts_where_buglab_did(project, monkeypatch, start, source):
    monkeypatch.chdir(start)
    command = f'test "$({project.python} "{source}/loop.py")" = 2 && touch made'
    assert project.statuses(command, project.mutant()) == ["caught"]
    assert not os.path.exists("made")


def test_a_main_script_cannot_tell_that_the_hook_runs_it(project):
    source = """\
import atexit, sys
atexit.register(print, "at exit")
print(sorted(globals()), sys.argv, __name__, __spec__, __file__ == sys.path[0] + "/loop.py")
sys.exit(7)
"""
    project.write("src/loop.py", source)
    command = f"{project.python} src/loop.py x; echo $?"
    plain = subprocess.check_output(command, shell=True, text=True)
    mutant = project.mutant()
    mutant.files["src/loop.py"] = source.encode()
    [outcome] = project.suite(command).judge([mutant])
    assert (outcome.status, outcome.output) == ("missed", plain.rstrip())
