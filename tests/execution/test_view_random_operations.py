"""Random file operations must give the same results under the overlay as on a plain copy.

The test runs this file as a script, once each way. Every seed gets a forked process.
"""

import glob
import json
import os
import random
import shutil
import stat
import subprocess
import sys
import traceback
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

SEEDS = range(40)
STEPS = 70
NAMES = ["a", "b", "d", "e", "to_a", "to_d"]


def make_project(root):
    for directory in ("d/d", "d/e", "e"):
        (root / directory).mkdir(parents=True)
    for file in ("a", "b", "d/a", "d/b", "d/d/a", "e/b"):
        (root / file).write_text(f"the user's {file}")
    (root / "to_a").symlink_to("a")
    (root / "to_d").symlink_to(root / "d")
    (root / "e/to_a").symlink_to(root / "d/d/a")
    (root / "d/to_d").symlink_to("d")


def describe(root, *, with_times=False):
    found = {}
    for directory, directories, files in os.walk(root):
        for path in (os.path.join(directory, name) for name in directories + files):
            status = os.lstat(path)
            facts = [stat.filemode(status.st_mode)]
            if stat.S_ISLNK(status.st_mode):
                facts.append(os.readlink(path))
            elif stat.S_ISREG(status.st_mode):
                facts.append(Path(path).read_text())
            if with_times:
                facts += [status.st_mtime_ns, status.st_ctime_ns, status.st_nlink]
            found[path] = facts
    return dict(sorted(found.items()))


def write(path, mode, text):
    with open(path, mode) as file:
        file.write(text)
        return file.name


def through_descriptor(directory, act):
    descriptor = os.open(directory, os.O_RDONLY | os.O_DIRECTORY)
    try:
        return act(descriptor)
    finally:
        os.close(descriptor)


def visit(directory, text):
    before = os.getcwd()
    os.chdir(directory)
    try:
        return os.getcwd(), write("b", "a", text), sorted(os.listdir())
    finally:
        os.chdir(before)


def scan(directory):
    return sorted(
        (entry.path, entry.is_symlink(), entry.is_dir(follow_symlinks=False))
        for entry in os.scandir(directory)
    )


def set_times(path):
    try:
        os.utime(path, (5, 7))
    except OSError as error:
        return error.errno  # Whether the real message names the file depends on Python's version.
    return os.path.getmtime(path)


def copy_tree(source, target):
    # A copy into itself depends on the order of the listing.
    if not (os.path.realpath(target) + "/").startswith(os.path.realpath(source) + "/"):
        shutil.copytree(source, target, symlinks=True)


def remove_tree(path):
    # So does a removal through a symlink that it may itself remove.
    shutil.rmtree(os.path.join(os.path.realpath(Path(path).parent), Path(path).name))


def via_temp_directory(source, target, text):
    parked = os.path.join(os.environ["PARKING"], text)
    os.rename(source, parked)
    os.rename(parked, target)


OPERATIONS = {
    "write": lambda p, q, text: write(p, "w", text),
    "append": lambda p, q, text: write(p, "a", text),
    "update": lambda p, q, text: write(p, "r+", text),
    "create": lambda p, q, text: write(p, "x", text),
    "read": lambda p, q, text: Path(p).read_text(),
    "truncate": lambda p, q, text: os.truncate(p, 3),
    "touch": lambda p, q, text: Path(p).touch(),
    "chmod": lambda p, q, text: os.chmod(p, 0o750),
    "utime": lambda p, q, text: set_times(p),
    "mkdir": lambda p, q, text: os.mkdir(p),
    "makedirs": lambda p, q, text: os.makedirs(p, exist_ok=True),
    "remove": lambda p, q, text: os.remove(p),
    "rmdir": lambda p, q, text: os.rmdir(p),
    "rmtree": lambda p, q, text: remove_tree(p),
    "rename": lambda p, q, text: os.rename(p, q),
    "replace": lambda p, q, text: Path(p).replace(q),
    "park": via_temp_directory,
    "copy": lambda p, q, text: shutil.copy2(p, q),
    "copytree": lambda p, q, text: copy_tree(p, q),
    "symlink": lambda p, q, text: os.symlink(p, q),
    "link": lambda p, q, text: os.link(p, q),
    "readlink": lambda p, q, text: os.readlink(os.fsencode(p)),
    "realpath": lambda p, q, text: os.path.realpath(p),
    "exists": lambda p, q, text: (os.path.exists(p), os.path.lexists(p), os.access(p, os.R_OK)),
    "samefile": lambda p, q, text: os.path.samefile(p, q),
    "listdir": lambda p, q, text: sorted(os.listdir(os.fsencode(p))),
    "scandir": lambda p, q, text: scan(p),
    "glob": lambda p, q, text: (sorted(glob.glob("*/*")), sorted(Path(p).glob("*"))),
    "chdir": lambda p, q, text: visit(p, text),
    "unlink_at": lambda p, q, text: through_descriptor(p, lambda fd: os.unlink("a", dir_fd=fd)),
    "mkdir_at": lambda p, q, text: through_descriptor(p, lambda fd: os.mkdir("e", dir_fd=fd)),
    "scan_at": lambda p, q, text: through_descriptor(p, scan),
}


def random_path(rng, root):
    parts = rng.choices(["d", "e", "to_d"], k=rng.choice([0, 0, 1, 1, 2]))
    path = "/".join([*parts, rng.choice(NAMES)])
    return f"{root}/{path}" if rng.random() < 0.3 else path


def play(seed, root):
    rng = random.Random(seed)
    log = []
    for step in range(STEPS):
        name = rng.choice(list(OPERATIONS))
        first, second = random_path(rng, root), random_path(rng, root)
        try:
            outcome = repr(OPERATIONS[name](first, second, f"step {step}"))
        except OSError as error:
            outcome = f"{type(error).__name__}: {error}"
        log.append([name, first, second, outcome])
    return [*log, describe(root)]


def play_in_child(seed, folder, overlaid):
    from buglab.execution.isolation.installation import install
    from buglab.execution.isolation.kernel import Confinement
    from buglab.execution.isolation.plan import Plan

    root, job = folder / f"project{seed}", folder / f"job{seed}"
    if child := os.fork():
        assert os.waitpid(child, 0)[1] == 0
        return
    try:
        os.chdir(root)
        os.environ["PARKING"] = str(job)
        if overlaid:
            plan = Plan(str(job), (), (), None, use_overlays=False, use_kernel=False, reachable=())
            install(plan, Confinement())
        (job / "log.json").write_text(json.dumps(play(seed, root)))
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


def play_all(folder, way):
    """Both ways use the same paths, so even error messages can be compared."""
    for seed in SEEDS:
        make_project(folder / f"project{seed}")
        (folder / f"job{seed}/area").mkdir(parents=True)
    before = [describe(folder / f"project{seed}", with_times=True) for seed in SEEDS]
    subprocess.run([sys.executable, __file__, folder, way, str(len(SEEDS))], check=True)
    after = [describe(folder / f"project{seed}", with_times=True) for seed in SEEDS]
    logs = [json.loads((folder / f"job{seed}/log.json").read_text()) for seed in SEEDS]
    shutil.rmtree(folder)
    return logs, before, after


def test_random_operations_behave_as_on_a_plain_copy_and_leave_the_original_alone(tmp_path):
    expected, plain_before, plain_after = play_all(tmp_path / "play", "plain")
    obtained, before, after = play_all(tmp_path / "play", "overlaid")

    assert plain_after != plain_before
    assert after == before
    for seed in SEEDS:
        for step, (got, wanted) in enumerate(zip(obtained[seed], expected[seed], strict=True)):
            assert got == wanted, f"seed {seed}, step {step}: {got} is not {wanted}"


if __name__ == "__main__":
    for each_seed in range(int(sys.argv[3])):
        play_in_child(each_seed, Path(sys.argv[1]), sys.argv[2] == "overlaid")
