import pytest
from execution.jobs import is_gone

from buglab.errors import CannotJudge
from buglab.execution.target import script_target
from buglab.suite.layout import LARGE_FILE, MOST_DATA_FILES
from buglab.suite.suite import Suite

pytestmark = pytest.mark.slow

LARGE = b"x" * (LARGE_FILE + 1)
only_overlays = pytest.mark.parametrize("isolation", ["overlay"], indirect=True)


def test_a_shell_overwrites_only_copies_of_checkpoints(either_way, project):
    project.write("small.bin", b"mine")
    project.write("runs/best.pt", LARGE)
    (project.root / "latest").symlink_to(project.root / "small.bin")
    before = project.snapshot()
    project.suite("echo a >latest && grep a small.bin && echo b >runs/best.pt && rm -r src")
    assert project.snapshot() == before


def test_large_data_is_linked_and_python_writes_to_a_copy_of_it(in_a_copy, project, tmp_path):
    for name in ("replaced.bin", "appended.bin", ".git/HEAD"):
        project.write(name, LARGE)
    for number in range(MOST_DATA_FILES + 1):
        project.write(f"images/{number}.png", b"")
    (tmp_path / "disk").mkdir()
    (tmp_path / "disk/best.pt").write_text("mine")
    (project.root / "runs").symlink_to(tmp_path / "disk")
    command = project.checking("""
        import os, shutil
        assert all(map(os.path.islink, ["replaced.bin", "appended.bin", "images", ".git"]))
        assert open("../disk/best.pt").read() == "mine"
        open("replaced.bin", "w").write("new")
        open("appended.bin", "a").write("new")
        assert open("appended.bin").read().endswith("xnew")
        open("runs/best.pt", "w").write("new")
        open("../disk/other.pt", "w").write("new")
        os.remove("images/0.png")
        assert os.path.exists("images/1.png") and not os.path.exists("images/0.png")
        shutil.rmtree("images")
    """)
    before = project.snapshot()
    project.suite(command)
    assert project.snapshot() == before
    assert [(f.name, f.read_text()) for f in (tmp_path / "disk").iterdir()] == [("best.pt", "mine")]


@pytest.mark.parametrize("change", ["open(path, 'w')", "os.remove(path)", "os.rename(path, 'x')"])
def test_changing_the_original_by_its_absolute_path_is_refused(in_a_copy, project, change):
    path = project.write("best.pt", "mine")
    with pytest.raises(CannotJudge, match=r"refused a write to .*best\.pt.*`writable`"):
        project.suite(project.checking(f"import os; path = {str(path)!r}; {change}"))
    assert path.read_text() == "mine"


@only_overlays
def test_under_overlays_the_tests_run_in_the_project_and_change_nothing(isolation, project):
    path = project.write("best.pt", "mine")
    command = project.checking(f"""
        import os, sys; sys.path.insert(0, "src"); import loop
        assert os.getcwd() == {str(project.root)!r}
        os.remove({str(path)!r})
        assert loop.total() == 2
    """)
    before = project.snapshot()
    assert project.statuses(command, project.mutant()) == ["caught"]
    assert project.snapshot() == before


@only_overlays
@pytest.mark.parametrize("when", ["True", "loop.total() == 3"])
def test_what_an_overlay_cannot_do_runs_in_a_copy_and_is_no_catch(isolation, project, when):
    command = project.checking(f"""
        import os, sys; sys.path.insert(0, "src"); import loop
        loop.total()
        if {when}:
            os.rename("src", "old")
    """)
    before = project.snapshot()
    assert project.statuses(command, project.mutant()) == ["missed"]
    assert project.snapshot() == before


@only_overlays
def test_bytecode_that_no_overlay_covers_is_not_deleted(isolation, project):
    project.write("pyproject.toml", "[tool.buglab]\nwritable = ['cache']")
    kept = project.write("cache/loop.other.pyc", "mine")
    (project.root / "src/__pycache__").symlink_to(kept.parent)
    command = f"test $({project.python} src/loop.py) = 2"
    assert project.statuses(command, project.mutant()) == ["caught"]
    assert kept.read_text() == "mine"


def test_a_failure_that_a_refusal_caused_is_no_verdict(in_a_copy, project):
    command = project.checking(f"""
        import os, sys; sys.path.insert(0, "src"); import loop
        os.makedirs({str(project.root / "src")!r}, exist_ok=True)
        if loop.total() == 3:
            open({str(project.root / "best.pt")!r}, "w")
        assert loop.total() == 2
    """)
    suite = project.suite(command)
    assert [outcome.status for outcome in suite.judge([project.mutant(new="4")])] == ["caught"]
    with pytest.raises(CannotJudge, match=r"best\.pt"):
        suite.judge([project.mutant(new="3")])


def test_torch_saves_to_a_copy_and_compiles_marked_code_in_one_graph(in_a_copy, project):
    project.write("weights.bin", LARGE)
    command = project.checking("""
        import sys; sys.path.insert(0, "src"); import loop
        if "1 + 1" not in open(loop.__file__).read():
            import torch
            torch.save(torch.ones(1), "weights.bin")
            add = torch.compile(lambda x: x + loop.total(), backend="eager", fullgraph=True)
            assert add(torch.load("weights.bin")) == 4
    """)
    suite = project.suite(command)
    suite._timeout = 300  # the clean run has not had to import torch
    [outcome] = suite.judge([project.mutant()])
    assert outcome.status == "missed", outcome.output
    assert (project.root / "weights.bin").read_bytes() == LARGE


def test_the_folders_of_a_home_directory_are_linked_and_can_hold_the_mutant(
    in_a_copy, project, monkeypatch
):
    monkeypatch.setenv("HOME", str(project.root))
    target = script_target(project.write("train.py", "from src.loop import total; print(total())"))
    project.write("other/tool.py", "")
    before = project.snapshot()
    command = f"test -L other && test $({project.python} train.py) = 2"
    [outcome] = Suite(command, target, project.root / "out", 1).judge([project.mutant()])
    assert outcome.status == "caught"
    assert project.snapshot() == before


def test_a_shell_cannot_change_the_original(isolation, project):
    path = project.write("large.bin", LARGE)
    command = project.checking(f"import os; os.system('echo a >large.bin; rm \"{path}\"')")
    if isolation == "overlay":
        project.suite(command)
    else:
        with pytest.raises(CannotJudge, match=r"refused a write to .*large\.bin.*`writable`"):
            project.suite(command)
    assert path.read_bytes() == LARGE


def test_the_tests_really_write_what_is_writable(isolation, project):
    project.write("pyproject.toml", "[tool.buglab]\nwritable = ['cache']")
    project.suite(project.checking("open('cache/a', 'w')", prefix="touch cache/b && "))
    assert sorted(file.name for file in (project.root / "cache").iterdir()) == ["a", "b"]


def test_a_daemon_does_not_outlive_the_tests(project):
    with pytest.raises(CannotJudge) as failure:
        project.suite("setsid sleep 99 & echo $!; false")
    assert is_gone(int(str(failure.value).split()[-1]))
