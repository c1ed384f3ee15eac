from pathlib import Path

import pytest
from repositories import commit_all, git

pytestmark = pytest.mark.slow


def snapshot():
    return {p: (p.read_bytes(), p.stat().st_mtime_ns) for p in Path().rglob("*") if p.is_file()}


@pytest.fixture
def project(loop, write_script):
    """A committed project, in a folder of its repository, that reads a file from outside it."""
    loop(("lr=0.1", "lr=rate()"), name="app/train.py", before="from réglages import rate\n")
    write_script("def rate():\n    return float(open('rate.txt').read())\n", "app/réglages.py")
    write_script("", "app/pyproject.toml")
    write_script("0.1", "rate.txt")
    commit_all()


def test_a_change_to_any_tracked_file_is_seen_and_nothing_is_touched(cli, project):
    Path("rate.txt").write_text("0.2")
    Path("app/train.py").touch()
    before = snapshot()
    done = cli("diff", "--against", "HEAD", "app/train.py")
    assert done.code == 1
    assert "app/train.py differs from app/train.py at HEAD" in done.out
    assert snapshot() == before


@pytest.mark.parametrize(
    "start",
    [
        "sys.executable, 'rate.py'",
        "sys.executable, '-c', 'import rate'",
        "sys._base_executable, 'rate.py'",
    ],
)
def test_a_subprocess_that_cannot_see_the_old_version_is_no_pass(
    cli, loop, write_script, monkeypatch, start
):
    rate = f"float(subprocess.check_output([{start}]))"
    loop(("lr=0.1", f"lr={rate}"), before="import subprocess, sys\n")
    write_script("print(0.1)", "rate.py")
    write_script("first", "README")
    commit_all()
    monkeypatch.setenv("BUGLAB_ISOLATION", "landlock")
    write_script("second", "README")
    assert cli("diff", "--against", "HEAD", "train.py").code == 0
    write_script("print(0.2)", "rate.py")
    done = cli("diff", "--against", "HEAD", "train.py")
    assert done.code == 3 and "sees only the new version" in done.err


def test_each_side_sees_its_own_files_after_a_rename(cli, project):
    git("mv", "app/réglages.py", "app/settings.py")
    script = Path("app/train.py")
    script.write_text(script.read_text("utf-8").replace("réglages", "settings"))
    assert cli("diff", "--against", "HEAD", "app/train.py").code == 0


def test_a_file_added_since_is_hidden_from_old(cli, project, write_script):
    override = "import os\ndef rate():\n    return 0.2 if os.path.exists('fast') else 0.1\n"
    write_script(override, "app/réglages.py")
    git("commit", "-qam", "look for an override")
    write_script("", "fast")
    git("add", "fast")
    assert cli("diff", "--against", "HEAD", "app/train.py").code == 1


@pytest.mark.parametrize(
    ("revision", "script", "said"),
    [
        ("nowhere", "app/train.py", "'nowhere' is not a revision"),
        ("--output=x", "app/train.py", "is not a revision"),
        ("HEAD", "fresh.py", "fresh.py does not exist in HEAD"),
    ],
)
def test_a_bad_revision_is_a_usage_error(cli, project, loop, revision, script, said):
    loop(name="fresh.py")
    git("add", "fresh.py")
    done = cli("diff", f"--against={revision}", script)
    assert done.code == 2
    assert said in done.err


def test_an_untracked_script_drives_the_tracked_modules(cli, project, write_script):
    write_script("import train\n", "app/drive.py")
    done = cli("diff", "--against", "HEAD", "app/drive.py")
    assert done.code == 0 and "app/drive.py is untracked" in done.out
    write_script("def rate():\n    return 0.3\n", "app/réglages.py")
    assert cli("diff", "--against", "HEAD", "app/drive.py").code == 1


def test_a_script_outside_any_repository_is_a_usage_error(cli, loop, tmp_path, monkeypatch):
    monkeypatch.setenv("GIT_CEILING_DIRECTORIES", str(tmp_path.parent))
    loop()
    assert "needs a git repository" in cli("diff", "--against", "HEAD", "train.py").err


def test_old_follows_a_link_to_where_it_pointed(cli, project, write_script, isolation):
    for folder, rate in (("slow", "0.1"), ("fast", "0.2")):
        write_script(rate, f"{folder}/rate.txt")
    Path("rate.txt").unlink()
    Path("rate.txt").symlink_to("chosen/rate.txt")
    Path("chosen").symlink_to("slow")
    git("add", ".")
    git("commit", "-qm", "links")
    Path("chosen").unlink()
    Path("chosen").symlink_to("fast")
    before = snapshot()
    done = cli("diff", "--against", "HEAD", "app/train.py", "--format=json")
    assert [done.json["differences"][0][side] for side in ("old", "new")] == ["0.1", "0.2"]
    assert snapshot() == before and Path("chosen").readlink() == Path("fast")
    # Where a file became a link, OLD's version must not be written through it.
    assert cli("diff", "--against", "HEAD^", "app/train.py").code == 1


def test_a_script_that_is_a_link_is_followed_as_it_was(cli, project, loop):
    loop(name="slow.py")
    loop(("lr=0.1", "lr=0.2"), name="fast.py")
    Path("run.py").symlink_to("slow.py")
    git("add", ".")
    git("commit", "-qm", "link")
    Path("run.py").unlink()
    Path("run.py").symlink_to("fast.py")
    assert cli("diff", "--against", "HEAD", "run.py", "--format=json").json["cause"] == "LR"


@pytest.mark.parametrize("committed", [True, False])
def test_a_changed_submodule_is_part_of_the_change(cli, loop, write_script, committed):
    loop(("lr=0.1", "lr=RATE"), before="from vendor.rates import RATE\n")
    write_script("RATE = 0.1\n", "vendor/rates.py")
    for folder in ("vendor", "."):
        git("-C", folder, "init", "-q")
        git("-C", folder, "add", ".")
        git("-C", folder, "commit", "-qm", "start")
    write_script("RATE = 0.2\n", "vendor/rates.py")
    if committed:
        git("-C", "vendor", "commit", "-qam", "faster")
    before = snapshot()
    done = cli("diff", "--against", "HEAD", "train.py")
    assert done.code == 1 and "vendor/rates.py:1" in done.out
    assert snapshot() == before
