"""What training scripts do with files, under the view that stands in for overlays."""

import hashlib
import json
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from buglab.execution.isolation.environment import prepare
from buglab.execution.isolation.plan import Plan

pytestmark = pytest.mark.slow

# Reads one request a line, and runs each script in a forked child with the overlay installed.
PARENT = """
import json, os, runpy, sys, traceback
from pathlib import Path

import numpy, torch, torch._dynamo

from buglab.execution.isolation.installation import install, prepare
from buglab.execution.isolation.kernel import Confinement
from buglab.execution.isolation.plan import Plan

prepare()
for line in sys.stdin:
    project, job, before_install = json.loads(line)
    if child := os.fork():
        print(os.waitpid(child, 0)[1], flush=True)
        continue
    log = os.open(f"{job}/log", os.O_WRONLY | os.O_CREAT)
    os.dup2(log, 1), os.dup2(log, 2)
    try:
        os.chdir(project)
        sys.path.insert(0, project)
        exec(before_install)
        plan = Plan(job, (), (), None, use_overlays=False, use_kernel=False, reachable=())
        overlay = install(plan, Confinement())
        runpy.run_path(f"{project}/train.py", run_name="__main__")
        Path(job, "written.json").write_text(json.dumps(overlay.written()))
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)
"""

IMPORTS = """
import os, shutil
from pathlib import Path
import numpy as np, torch
"""


@pytest.fixture(scope="module")
def parent():
    environment = {**os.environ, "OMP_NUM_THREADS": "1"}
    for name in ("PYTHONDONTWRITEBYTECODE", "TORCHINDUCTOR_CACHE_DIR"):
        environment.pop(name, None)
    with subprocess.Popen(
        [sys.executable, "-c", PARENT],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        env=environment,
    ) as process:
        yield process


@pytest.fixture
def project(tmp_path):
    import torch
    from safetensors.torch import save_file

    root = tmp_path.resolve() / "project"
    for directory in ("checkpoints/old", "data"):
        (root / directory).mkdir(parents=True)
    for name in ("checkpoints/best.pt", "checkpoints/old/1.pt"):
        torch.save({"w": torch.zeros(3)}, root / name)
    save_file({"w": torch.zeros(3)}, root / "checkpoints/best.safetensors")
    for index in range(4):
        (root / f"data/{index}.txt").write_text(str(index))
    (root / "results.csv").write_text("loss\n0.5\n")
    (root / "train.log").write_text("the user's run\n")
    return root


@pytest.fixture
def job(tmp_path):
    (tmp_path / "jobs/job/area").mkdir(parents=True)
    return tmp_path.resolve() / "jobs/job"


@pytest.fixture
def run(parent, project, job):
    """Runs a script, checks that the project is untouched, and gives what the script wrote."""

    def run_script(source, before_install=""):
        (project / "train.py").write_text(IMPORTS + textwrap.dedent(source))
        before = fingerprint(project)
        request = [str(project), str(job), before_install]
        print(json.dumps(request), file=parent.stdin, flush=True)
        assert parent.stdout.readline() == "0\n", (job / "log").read_text()
        assert fingerprint(project) == before
        written = json.loads((job / "written.json").read_text())
        return {os.path.relpath(path, project): Path(real) for path, real in written.items()}

    return run_script


def fingerprint(root):
    return {
        path: (
            path.stat().st_mode,
            path.stat().st_mtime_ns,
            path.is_file() and hashlib.sha256(path.read_bytes()).hexdigest(),
        )
        for path in (root, *root.rglob("*"))
    }


@pytest.mark.parametrize(
    "path", ["'checkpoints/best.pt'", "Path(__file__).parent / 'checkpoints/best.pt'"]
)
@pytest.mark.parametrize("mmap", [False, True])
def test_torch_load_reads_the_users_checkpoint_until_torch_save_replaces_it(run, path, mmap):
    written = run(f"""
        assert torch.load({path}, mmap={mmap})["w"].sum() == 0
        torch.save(dict(w=torch.ones(3)), {path})
        assert torch.load({path}, mmap={mmap})["w"].sum() == 3
    """)
    assert set(written) == {"checkpoints/best.pt"}


def test_torch_save_works_in_new_folders_in_the_old_format_and_with_any_name(run):
    written = run("""
        os.makedirs("runs/1")
        os.chdir("runs/1")
        for name, zipped in [("new.pt", True), ("old.pt", False), ("modèle.pt", True)]:
            torch.save(torch.ones(2), name, _use_new_zipfile_serialization=zipped)
            assert torch.load(name).sum() == 2
    """)
    assert set(written) == {"runs/1/new.pt", "runs/1/old.pt", "runs/1/modèle.pt"}


def test_torch_save_into_a_missing_folder_fails_and_names_the_scripts_folder(run):
    written = run("""
        try:
            torch.save(1, "missing/a.pt")
        except RuntimeError as error:
            Path("error").write_text(str(error))
    """)
    assert "Parent directory missing does not exist" in written["error"].read_text()


def test_a_shared_mapping_writes_to_a_private_copy(run):
    written = run("""
        import mmap
        with torch.serialization.set_default_mmap_options(mmap.MAP_SHARED):
            torch.load("checkpoints/best.pt", mmap=True)["w"].add_(1)
        assert torch.load("checkpoints/best.pt")["w"].sum() == 3
    """)
    assert set(written) == {"checkpoints/best.pt"}


def test_a_jit_module_is_saved_privately_and_loaded_back(run):
    written = run("""
        model, x = torch.nn.Linear(2, 2), torch.ones(2)
        torch.jit.save(torch.jit.trace(model, x), "checkpoints/best.pt")
        assert torch.equal(torch.jit.load("checkpoints/best.pt")(x), model(x))
    """)
    assert set(written) == {"checkpoints/best.pt"}


@pytest.mark.parametrize("before_install", ["", "import safetensors.torch"])
def test_safetensors_is_redirected_whenever_it_was_imported(run, before_install):
    source = """
        from safetensors import safe_open
        from safetensors.torch import load_file, save_file
        path = "checkpoints/best.safetensors"
        assert load_file(path)["w"].sum() == 0
        save_file({"w": torch.ones(3)}, path)
        assert load_file(path)["w"].sum() == 3
        with safe_open(path, framework="pt") as file:
            assert file.get_tensor("w").sum() == 3
    """
    assert set(run(source, before_install)) == {"checkpoints/best.safetensors"}


def test_numpy_reads_back_what_it_saved_in_each_of_its_formats(run):
    written = run("""
        x = np.arange(4.0)
        np.save("a.npy", x)
        np.savez_compressed("a.npz", x=x)
        np.savetxt("results.csv", x)
        x.tofile("a.bin")
        for back in (
            np.load("a.npy", mmap_mode="r"),
            np.load("a.npz")["x"],
            np.loadtxt("results.csv"),
            np.fromfile("a.bin"),
        ):
            assert (back == x).all()
        mapped = np.memmap("data/0.txt", mode="r+")
        mapped[0] = ord("9")
        mapped.flush()
    """)
    assert set(written) == {"a.npy", "a.npz", "a.bin", "results.csv", "data/0.txt"}
    assert written["data/0.txt"].read_text() == "9"


def test_a_logging_handler_appends_to_and_rotates_a_private_log(run):
    written = run("""
        import logging.handlers
        handler = logging.handlers.RotatingFileHandler("train.log", backupCount=1)
        logging.getLogger("run").addHandler(handler)
        logging.getLogger("run").error("first")
        handler.doRollover()
        logging.getLogger("run").error("second")
    """)
    assert written["train.log.1"].read_text() == "the user's run\nfirst\n"
    assert written["train.log"].read_text() == "second\n"


def test_appending_to_a_results_file_keeps_the_users_rows_in_the_private_copy(run):
    written = run("""
        with open("results.csv", "a") as file:
            file.write("0.25\\n")
        assert open("results.csv").read().split() == ["loss", "0.5", "0.25"]
    """)
    assert written["results.csv"].read_text() == "loss\n0.5\n0.25\n"


def test_pathlib_sees_its_own_writes_renames_and_deletes(run):
    written = run("""
        Path("data/4.txt").write_text("4")
        Path("data/0.txt").unlink()
        Path("data/1.txt").rename("data/5.txt")
        assert sorted(path.stem for path in Path().rglob("*.txt")) == ["2", "3", "4", "5"]
        assert Path("data/5.txt").read_text() == "1"
    """)
    assert set(written) == {"data/4.txt"}


def test_clearing_old_checkpoints_hides_them_from_the_script_only(run):
    written = run("""
        shutil.rmtree("checkpoints")
        assert not os.path.exists("checkpoints")
        os.mkdir("checkpoints")
        torch.save(1, "checkpoints/new.pt")
        assert os.listdir("checkpoints") == ["new.pt"]
    """)
    assert set(written) == {"checkpoints/new.pt"}


def test_a_checkpoint_can_be_saved_atomically_through_a_temporary_file(run):
    written = run("""
        import tempfile
        for folder in ("checkpoints", None):
            with tempfile.NamedTemporaryFile(dir=folder, delete=False) as file:
                torch.save(folder, file.name)
            os.replace(file.name, "checkpoints/best.pt")
            assert torch.load("checkpoints/best.pt") == folder
    """)
    assert set(written) == {"checkpoints/best.pt"}


def test_a_data_folder_is_not_copied_when_it_is_read_added_to_and_renamed(run, project, job):
    (project / "data/large.bin").write_bytes(bytes(2_000_000))
    run("""
        Path("data/cache").write_text("x")
        os.rename("data", "moved")
        assert len(Path("moved/large.bin").read_bytes()) == 2_000_000
    """)
    assert sum(path.lstat().st_size for path in job.rglob("*") if not path.is_dir()) < 10_000


@pytest.mark.parametrize("start_method", ["fork", "spawn"])
def test_dataloader_workers_share_the_scripts_view(run, start_method):
    written = run(f"""
        class Caching(torch.utils.data.Dataset):
            def __len__(self):
                return 4

            def __getitem__(self, index):
                value = int(Path(f"data/{{index}}.txt").read_text())
                torch.save(value, f"data/{{index}}.pt")
                return value

        if __name__ == "__main__":
            Path("data/0.txt").write_text("7")
            loader = torch.utils.data.DataLoader(
                Caching(), num_workers=1, multiprocessing_context="{start_method}", timeout=60
            )
            assert [int(batch) for batch in loader] == [7, 1, 2, 3]
            assert torch.load("data/0.pt") == 7
    """)
    assert set(written) == {"data/0.txt", *(f"data/{index}.pt" for index in range(4))}


def test_importing_modules_leaves_no_bytecode_in_the_project(run, project):
    (project / "model.py").write_text("WIDTH = 8")
    written = run("""
        import importlib, model
        Path("generated.py").write_text("DEPTH = 2")
        importlib.invalidate_caches()
        import generated
        assert (model.WIDTH, generated.DEPTH) == (8, 2)
        assert os.path.exists(model.__cached__)
    """)
    assert set(written) == {"generated.py"}


@pytest.mark.parametrize("also", ["pass", "del sys.modules['runpy']"])
def test_a_function_bound_between_prepare_and_install_is_redirected(run, project, also):
    (project / "early.py").write_text("from os import remove")
    written = run(
        """
        import early
        early.remove("results.csv")
        assert not os.path.exists("results.csv")
        """,
        f"sys.dont_write_bytecode = True; {also}; import early",
    )
    assert written == {}


def test_lightning_saves_prunes_and_reloads_its_checkpoints(run):
    written = run("""
        import lightning
        from lightning.pytorch.callbacks import ModelCheckpoint
        from lightning.pytorch.loggers import CSVLogger

        class Model(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.layer = torch.nn.Linear(2, 1)

            def training_step(self, batch):
                loss = self.layer(batch).square().mean()
                self.log("loss", loss)
                return loss

            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters(), lr=0.1)

        model, saver = Model(), ModelCheckpoint("checkpoints", filename="{epoch}")
        lightning.Trainer(
            accelerator="cpu", max_epochs=2, log_every_n_steps=1,
            callbacks=[saver], logger=CSVLogger("logs"),
        ).fit(model, torch.utils.data.DataLoader(torch.ones(2, 2)))
        loaded = Model.load_from_checkpoint(saver.best_model_path, map_location="cpu")
        assert torch.equal(loaded.layer.weight, model.layer.weight)
    """)
    assert [name for name in written if name.endswith(".ckpt")] == ["checkpoints/epoch=1.ckpt"]
    assert "logs/lightning_logs/version_0/metrics.csv" in written


def test_trackers_are_switched_off_or_pointed_into_the_area(tmp_path):
    plan = Plan(str(tmp_path / "job"), (), (), None, False, False, ())
    prepare(switches := {}, plan, str(tmp_path / "temp"))
    assert switches["WANDB_MODE"] == "disabled"
    assert switches["COMET_AUTO_LOG_DISABLE"] == "1"
    assert switches["MLFLOW_TRACKING_URI"] == (tmp_path / "job/area/mlruns").as_uri()
    assert not (tmp_path / "job").exists()
