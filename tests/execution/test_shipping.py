"""What goes to a Ray node, and what stays."""

import io
import os
import tarfile

import pytest
from repositories import commit_all, git

from buglab.errors import UsageError
from buglab.execution.cluster import shipping
from buglab.execution.hardware import NodeKind, most_plentiful
from buglab.execution.target import function_target, script_target
from buglab.loops import __file__ as loops_file


def test_code_and_data_travel_and_environments_and_history_do_not(write_script, tmp_path):
    for name in ("train.py", "data/é.csv", ".git/HEAD", ".env", "env/pyvenv.cfg", "env/bin/pip"):
        write_script("text", f"project/{name}")
    project = tmp_path / "project"
    (project / "latest").symlink_to(project / "data")
    (project / "config.py").symlink_to(write_script("shared", "elsewhere/config.py"))
    (project / "corpus").symlink_to(tmp_path / "elsewhere")
    os.mkfifo(project / "pipe")
    for _ in range(2):  # as by two workers of one node
        shipping.unpack(shipping.pack(project)[0], tmp_path / "node/copy")
    copy = tmp_path / f"node/copy{project}"
    assert sorted(os.listdir(copy)) == ["config.py", "corpus", "data", "latest", "train.py"]
    assert (copy / "latest/é.csv").resolve() == copy / "data/é.csv"
    assert (copy / "config.py").read_text() == "shared" and not (copy / "config.py").is_symlink()
    assert (copy / "corpus").readlink() == tmp_path / "elsewhere"
    assert os.listdir(tmp_path / "node") == ["copy"]


def test_a_large_project_is_refused_with_its_largest_part(write_script, tmp_path, monkeypatch):
    os.truncate(write_script("", "weights/model.pt"), 2**30)
    with pytest.raises(UsageError, match=r"more than the 256 MiB .* in weights; "):
        shipping.pack(tmp_path)
    monkeypatch.setenv(shipping.LIMIT_SWITCH, "lots")
    with pytest.raises(UsageError, match="whole number"):
        shipping.pack(tmp_path)


def test_a_reference_loop_travels_without_the_checkout():
    folder = os.path.dirname(os.path.realpath(loops_file))
    assert str(shipping.folder_to_ship(script_target(f"{folder}/spiral.py"))) == folder


def test_a_function_is_refused():
    with pytest.raises(UsageError, match="only scripts and modules"):
        shipping.folder_to_ship(function_target(lambda: None))


def test_the_kind_with_the_most_room_is_chosen_whatever_the_order():
    old, new = NodeKind(("old",), ()), NodeKind(("new",), ())
    assert most_plentiful([(old, 4), (new, 6), (old, 4)]) == old
    assert most_plentiful([(old, 4), (new, 4)]) == most_plentiful([(new, 4), (old, 4)])
    assert most_plentiful([]) is None


def test_an_installed_module_of_one_file_travels(write_script, tmp_path):
    script = write_script("text", "site-packages/train.py")
    packed, _ = shipping.pack(shipping.folder_to_ship(script_target(script)))
    shipping.unpack(packed, tmp_path / "copy")
    assert (tmp_path / f"copy{script}").read_text() == "text"


def test_what_git_ignores_stays_behind_unless_it_is_wanted(write_script, tmp_path, monkeypatch):
    names = (
        "train.py keys.json data/rows data/token runs/a/w.pt lib/code.py lib/own.pem env/pkg/a.py"
    )
    for name in names.split():
        write_script("text", f"project/{name}")
    write_script("keys.json\ndata/\nruns\nenv\n", "project/.gitignore")
    monkeypatch.chdir(project := tmp_path / "project")
    commit_all()
    git("rm", "-rq", "--cached", "lib")
    git("init", "-q", "lib")
    write_script("*.pem\n", "project/lib/.gitignore")
    write_script("not added yet", "project/new/new.py")
    write_script("secret", "project/new/keys.json")

    def shipped(folder, *wanted):
        packed, note = shipping.pack(folder, wanted)
        with tarfile.open(fileobj=io.BytesIO(packed)) as archive:
            files = (f"/{entry.name}" for entry in archive if entry.isfile())
            return {os.path.relpath(file) for file in files if ".gitignore" not in file}, note

    code = {"train.py", "new/new.py", "lib/code.py"}
    files, note = shipped(project)
    assert files == code and "data" in note and "`ship`" in note
    files, _ = shipped(project, project / "data/rows", project / "runs")
    assert files == {*code, "data/rows", "runs/a/w.pt"}
    assert shipped(project / "env/pkg") == ({"env/pkg/a.py"}, "")  # an installed package


def test_a_project_inside_a_repository_is_not_shipped_if_git_fails(
    write_script, tmp_path, monkeypatch
):
    write_script("keys.json\n", ".gitignore")
    write_script("secret", "ml/keys.json")
    monkeypatch.chdir(tmp_path)
    commit_all()
    write_script("damaged", ".git/index")
    with pytest.raises(UsageError, match=r"`git ls-files` fails: .*index"):
        shipping.pack(tmp_path / "ml")
    monkeypatch.setenv("PATH", "")
    with pytest.raises(UsageError, match="git does not start"):
        shipping.pack(tmp_path / "ml")
