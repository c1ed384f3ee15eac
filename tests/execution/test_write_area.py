"""What any process of a job does to files: under overlays, and under Landlock alone."""

import os
import socket
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path

import pytest
from execution.jobs import is_gone, snapshot

from buglab.errors import CannotJudge, UsageError
from buglab.execution.isolation.paths import MOST_DATA_FILES

IMPORTS = "import os, shutil, sqlite3, subprocess, tempfile, torch\nfrom pathlib import Path\n"
only_overlays = pytest.mark.parametrize("isolation", ["overlay"], indirect=True)
only_landlock = pytest.mark.parametrize("isolation", ["landlock"], indirect=True)
CHANGES = {
    "rm": "os.system('rm -rf out 2>/dev/null')",
    "a redirection": "os.system('echo newer >out/best.pt')",
    "chmod": "os.system('chmod 0 out/best.pt')",
    "mv": "os.system('mv out/best.pt out/old.pt')",
    "a link that leaves the project": "os.system('echo newer >disk/kept')",
    "a new folder": "os.mkdir('out/new'); os.system('echo new >out/new/file')",
    "sqlite3": "sqlite3.connect('out/runs.db').execute('create table runs (loss)')",
}


@pytest.fixture
def run(trace_of, write_script, tmp_path, monkeypatch):
    """Runs a script in a project with old results, and checks that no file has changed."""
    for name in ("project/out/best.pt", "elsewhere/kept"):
        write_script("mine", name)
    (tmp_path / "project/disk").symlink_to(tmp_path / "elsewhere")
    monkeypatch.chdir(tmp_path / "project")

    def run_script(source, writable=(), status="finished", **options):
        write_script(f"[tool.buglab]\nwritable = {list(writable)}", "project/pyproject.toml")
        source = IMPORTS + textwrap.dedent(source)
        write_script(source, "project/train.py")
        before = snapshot(tmp_path)
        try:
            trace = trace_of(source, "project/train.py", **options)
        finally:
            assert writable or snapshot(tmp_path) == before
        assert trace.outcome.status == status, trace.outcome.traceback + trace.output
        return trace

    return run_script


@pytest.mark.parametrize("change", CHANGES)
@only_overlays
def test_overlays_make_a_change_private(isolation, run, change):
    state = "subprocess.check_output('ls -lRL out disk || :', shell=True)"
    run(f"before = {state}\n{CHANGES[change]}\nassert {state} != before")


@pytest.mark.parametrize("change", CHANGES)
@only_landlock
def test_landlock_alone_refuses_it_by_name_although_the_error_is_swallowed(isolation, run, change):
    with pytest.raises(CannotJudge, match=r"a write to /\S+/(out|elsewhere)/\S+, .*`writable`"):
        run(f"try:\n    {CHANGES[change]}\nexcept Exception:\n    pass")


@pytest.mark.parametrize(
    "change",
    ["os.fchmod(file, 0)", "os.utime(file, (1, 1))", "os.setxattr('out/best.pt', 'user.a', b'')"],
)
@only_landlock
def test_a_program_cannot_change_a_files_attributes(isolation, run, tmp_path, change):
    before = os.stat(path := tmp_path / "project/out/best.pt")
    program = f"import os; file = os.open('out/best.pt', os.O_RDONLY); {change}"
    with pytest.raises(CannotJudge, match=r"a write to \S+/out/best.pt"):
        run(f"subprocess.run([{sys.executable!r}, '-I', '-c', {program!r}])")
    assert os.stat(path).st_ctime_ns == before.st_ctime_ns


@only_landlock
def test_landlock_stops_a_write_that_the_watcher_lets_by(isolation, run):
    run("assert os.system('echo new >/proc/self/cwd/out/best.pt')")


def test_an_error_that_a_plain_run_would_meet_is_no_refusal(isolation, run):
    run("os.system('mkdir -p out; rm -f missing; echo x >missing/file')")


def test_python_writes_privately_outside_the_project(isolation, run, tmp_path):
    name = f"/tmp/buglab-test-{os.urandom(8).hex()}"
    run(f"""
        for path in ({name!r}, {str(tmp_path / "elsewhere/kept")!r}):
            torch.save(5, path)
            assert torch.load(path) == 5
    """)
    assert not os.path.exists(name)


def test_folders_and_temporary_files_can_be_renamed(isolation, run):
    trace = run("""
        Path("out/log.txt").write_text("loss 1")
        Path("out").rename("old")
        assert not os.path.exists("out") and Path("old/best.pt").read_text() == "mine"
        try:
            os.rename("old", "../elsewhere")
        except OSError as error:
            print(error.strerror)
        with tempfile.NamedTemporaryFile(delete=False) as file:
            file.write(b"new")
        os.replace(file.name, "old/best.pt")
        assert Path("old/best.pt").read_text() == "new"
    """)
    assert trace.output == "Directory not empty\n"
    assert trace.files == {"old/best.pt": "new", "old/log.txt": "loss 1"}


@only_overlays
def test_native_code_follows_a_renamed_folder_under_overlays(isolation, run):
    run("os.rename('out', 'old'); assert not os.system('grep mine old/best.pt && mkdir out')")


def test_a_data_folder_is_renamed_without_a_copy(isolation, run, tmp_path):
    for number in range(MOST_DATA_FILES + 1):
        (tmp_path / f"project/out/{number}").touch()
    run("inode = os.stat('out/0').st_ino; os.rename('out', 'b'); assert os.stat('b/0')[1] == inode")


def test_only_the_appended_text_is_a_result(isolation, run, write_script):
    for name in ("log.txt", "moved.txt"):
        os.utime(write_script("old\n", f"project/{name}"), (1, 1))
    trace = run("open('log.txt', 'a').write('new'); os.rename('moved.txt', 'b.txt')")
    assert trace.files == {"log.txt": "new"}


@pytest.mark.slow
@pytest.mark.parametrize("start_method", ["fork", "spawn"])
def test_dataloader_workers_share_the_area(isolation, run, start_method):
    run(f"""
        def collate(batch):
            torch.save(batch, "out/best.pt")
            return torch.tensor(batch)

        if __name__ == "__main__":
            loader = torch.utils.data.DataLoader(
                [7], num_workers=1, collate_fn=collate, multiprocessing_context="{start_method}"
            )
            assert [int(batch) for batch in loader] == torch.load("out/best.pt") == [7]
    """)


def test_writable_paths_and_caches_are_really_written(isolation, run, tmp_path, monkeypatch):
    caches = {"TORCH_HOME": "torch", "HF_HOME": "hf", "TORCHINDUCTOR_CACHE_DIR": "torchinductor_a"}
    for switch, name in caches.items():
        monkeypatch.setenv(switch, str(tmp_path / name))
    folders = ["project/cache", "elsewhere", "torch/hub", "hf/datasets", "torchinductor_a"]
    source = f"""
        for folder in {folders}:
            Path("..", folder, "python").write_text("a")
            subprocess.run(["cp", f"../{{folder}}/python", f"../{{folder}}/shell"], check=True)
        Path("../hf/token").write_text("private")
    """
    run(source, writable=["cache", "disk"])
    assert [(tmp_path / folder / "shell").read_text() for folder in folders] == ["a"] * 5
    assert not (tmp_path / "hf/token").exists()


def test_a_cache_in_the_project_stays_private(isolation, run, monkeypatch):
    monkeypatch.setenv("TORCH_HOME", "out")
    run("os.makedirs(torch.hub.get_dir())")


def test_a_mutant_is_never_written_to_a_writable_folder(run, write_script):
    module = write_script("mine", "project/lib/a.py")
    with pytest.raises(UsageError, match=r"writable holds .*a\.py"):
        run("", writable=["lib"], files={"lib/a.py": b"mutant"})
    assert module.read_text() == "mine"


def test_devices_shared_memory_and_a_servers_socket_stay_usable(isolation, run, tmp_path_factory):
    address = str(tmp_path_factory.mktemp("s") / "s")
    with socket.socket(socket.AF_UNIX) as server:
        server.bind(address)
        server.listen()
        run(f"""
            import socket
            socket.socket(socket.AF_UNIX).connect({address!r})
            os.close(os.open("/dev/zero", os.O_RDWR))
            assert torch.ones(2).share_memory_().is_shared()
            assert not os.system("echo a >/dev/shm/buglab-$$ && rm /dev/shm/buglab-$$ >/dev/stdout")
        """)


@pytest.fixture
def in_memory():
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        for name in ("best.pt", "old.pt"):
            Path(folder, name).write_text("mine")
        before = snapshot(Path(folder))
        yield folder
        assert snapshot(Path(folder)) == before


@pytest.mark.parametrize("level", ["overlay", "landlock", "python"])
def test_files_in_shared_memory_are_private(run, in_memory, level, monkeypatch):
    monkeypatch.setenv("BUGLAB_ISOLATION", level)
    run(f"""
        os.chdir({in_memory!r})
        torch.save(5, "best.pt")
        os.remove("old.pt")
        assert os.listdir({in_memory!r}) == ["best.pt"] and torch.load("best.pt") == 5
        os.chdir("/")
        shutil.rmtree({in_memory!r})
        Path({in_memory!r} + ".new").write_text("new")
        assert [int(row) for row in torch.utils.data.DataLoader([7], num_workers=1)] == [7]
    """)
    assert not os.path.exists(f"{in_memory}.new")


@only_landlock
def test_a_program_cannot_delete_a_file_in_shared_memory(isolation, run, in_memory):
    with pytest.raises(CannotJudge, match="a write to /dev/shm/"):
        run(f"os.system('rm -r {in_memory}')")


@only_landlock
def test_openmp_can_remove_the_mark_of_an_earlier_process(isolation, run):
    (mark := Path(f"/dev/shm/__KMP_REGISTERED_LIB_0_{os.getpid()}")).touch()
    try:
        run(f"assert not os.system('rm {mark}')")
    finally:
        mark.unlink(missing_ok=True)


def test_a_project_in_shared_memory_is_private(isolation, trace_of, in_memory):
    script = Path(in_memory, "train.py")
    trace = trace_of(f"import os; os.remove('{in_memory}/best.pt')", script)
    script.unlink()
    assert trace.outcome.status == "finished"


@pytest.mark.parametrize("variable", ["TRANSFORMERS_CACHE", "HF_HUB_CACHE"])
def test_a_checkpoint_beside_downloads_is_private(isolation, run, tmp_path, variable, monkeypatch):
    monkeypatch.setenv(variable, str(tmp_path / "elsewhere"))
    run("torch.save(5, '../elsewhere/kept'); torch.save(5, '../elsewhere/new')")


@only_landlock
def test_native_code_can_write_to_torchs_kernel_cache(isolation, run):
    run("assert not os.system('cd $PYTORCH_KERNEL_CACHE_PATH && touch kernel && rm kernel')")


def test_writable_expands_variables(isolation, run, tmp_path, monkeypatch):
    monkeypatch.setenv("SCRATCH", str(tmp_path / "elsewhere"))
    run("Path('../elsewhere/features/a').write_text('a')", writable=["${SCRATCH}/features"])
    assert (tmp_path / "elsewhere/features/a").exists()
    monkeypatch.delenv("SCRATCH")
    with pytest.raises(UsageError, match=r"\$SCRATCH is not set"):
        run("", writable=["$SCRATCH/features"])


@pytest.mark.parametrize("table", ["tools.buglab", "buglab", "tool.BugLab", "tool.bugLabs"])
def test_a_misspelt_table_is_an_error(trace_of, write_script, table):
    write_script(f"[{table}]\nignore = []\n[tool.other]\nignore = []", "pyproject.toml")
    with pytest.raises(UsageError, match=rf"\[{table}\] is not read"):
        trace_of("pass")


def test_the_result_says_when_the_kernel_gave_no_help(run, monkeypatch):
    monkeypatch.setenv("BUGLAB_ISOLATION", "python")
    notes = run("torch.save(1, 'out/best.pt')").notes
    assert any("may have changed real files" in note for note in notes)


@pytest.mark.parametrize(("end", "status"), [("", "finished"), ("os.kill(os.getpid(), 9)", "died")])
def test_a_daemon_does_not_outlive_its_job(isolation, run, end, status):
    trace = run(f"os.system('setsid sleep 99 & echo $!'); {end}", status=status)
    assert is_gone(int(trace.output))


@only_landlock
def test_torch_saves_in_an_accented_folder_under_an_ascii_locale(isolation, write_script):
    source = "import os, torch\nos.chdir(os.path.dirname(__file__))\ntorch.save(7, 'a.pt')\n"
    script = write_script(f"{source}print(torch.load('a.pt', mmap=True))", "modèle/train.py")
    ascii_only = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    assert run_job_in_new_process(script, env=os.environ | ascii_only) == "7"


def run_job_in_new_process(script, prefix=(), **options):
    source = """
import sys
from buglab.execution.job import Job
from buglab.execution.runner import LocalRunner
from buglab.execution.target import script_target
with LocalRunner(1) as runner:
    trace = runner.run(Job(script_target(sys.argv[1])))
print(trace.output, trace.outcome.traceback)
"""
    command = [*prefix, sys.executable, "-c", source, script]
    done = subprocess.run(command, capture_output=True, text=True, **options)
    return (done.stdout + done.stderr).strip()


@only_overlays
def test_a_temporary_folder_with_no_attributes_gets_no_overlay(isolation, write_script, tmp_path):
    write_script("mine", "project/out/best.pt")
    script = write_script("import shutil; shutil.rmtree('out'); print('gone')", "project/train.py")
    (tmp_path / "ram").mkdir()
    mount = f'mount -t ramfs none {tmp_path}/ram && TMPDIR={tmp_path}/ram exec "$@"'
    on_ramfs = ["unshare", "--map-root-user", "--mount", "sh", "-c", mount, "sh"]
    assert run_job_in_new_process(script, on_ramfs, cwd=script.parent) == "gone"
    assert (tmp_path / "project/out/best.pt").exists()


def test_a_script_started_from_a_terminal_gets_its_size_and_no_input(write_script):
    script = write_script("""
        import os, sys
        print(os.popen("stty size").read().split(), os.get_terminal_size()[0], [sys.stdin.read()])
    """)
    far_end, terminal = os.openpty()
    with open(far_end), open(terminal) as stdin:
        assert run_job_in_new_process(script, stdin=stdin) == "['24', '80'] 80 ['']"


def test_running_out_of_memory_at_start_up_says_so(write_script):
    limited = ["sh", "-c", 'ulimit -v 300000; exec "$@"', "sh"]
    assert "out of memory" in run_job_in_new_process(write_script("pass"), limited)


@only_overlays
def test_a_user_with_no_privileges_gets_overlays_and_keeps_none(isolation, write_script, tmp_path):
    write_script("mine", "out/best.pt")
    write_script("mine", "read-only").chmod(0o444)
    source = """
        os.rename("out", "old")
        assert not os.system("rm -r old") and not os.access("read-only", os.W_OK)
        print(os.getuid(), *torch.utils.data.DataLoader([7], num_workers=1))
    """
    script = write_script(IMPORTS + textwrap.dedent(source))
    before = snapshot(tmp_path)
    as_user = ["unshare", "--map-user=1000", "--map-group=1000"]
    assert run_job_in_new_process(script, as_user, cwd=tmp_path) == "1000 tensor([7])"
    assert snapshot(tmp_path) == before
