"""`make mutants` writes again what these tests compare against."""

import shutil
import subprocess
from pathlib import Path

import pytest

from buglab.commands.check import check_target
from buglab.commands.lab import mutants_by_loop, write_patches
from buglab.execution.target import script_target
from buglab.experiment.options import RunOptions
from buglab.lab import expectations
from buglab.lab.plan import LOOPS, Request
from buglab.mutation.catalogue import CATALOGUE
from buglab.output_files import replace_outputs

pytestmark = pytest.mark.slow

ROOT = Path(__file__).resolve().parents[2]


@pytest.fixture(scope="module")
def generated(runner):
    return mutants_by_loop(Request(), runner)


def test_no_committed_patch_is_stale_or_missing(generated):
    committed = {(p.parent.name, p.stem): p.read_bytes() for p in ROOT.glob("mutants/*/*.patch")}
    assert committed == {
        (loop, mutant.name): mutant.patch
        for loop, mutants in generated.items()
        for mutant in mutants
        if not mutant.not_applicable
    }


def test_every_committed_patch_applies_from_the_projects_root():
    patches = sorted(ROOT.glob("mutants/*/*.patch"))
    assert patches
    for patch in patches:
        subprocess.run(["git", "apply", "--check", patch], cwd=ROOT, check=True)


def test_every_mutant_has_a_patch_and_an_expected_verdict(generated):
    applicable = {m.entry.name for each in generated.values() for m in each if not m.not_applicable}
    assert applicable == set(CATALOGUE)
    expected = expectations.read(ROOT / "mutants" / "verdicts.csv").verdicts
    assert {key[:2] for key in expected} == {
        (loop, mutant.name) for loop, mutants in generated.items() for mutant in mutants
    }


def test_writing_patches_removes_only_stale_ones_of_buglabs_own(generated, tmp_path):
    patch = next(mutant.patch for mutant in generated["spiral"] if mutant.patch)
    stale, edited, mine = (
        tmp_path / f"{name}.patch" for name in ("unscale-missing", "average-in-bfloat16", "mine")
    )
    replace_outputs(dict.fromkeys((stale, edited, mine), patch))
    edited.write_bytes(patch + b"my note\n")
    written = write_patches(generated["spiral"], tmp_path, remove_stale=True)
    assert set(tmp_path.iterdir()) == {*written, mine, tmp_path / f"kept-1.{edited.name}"}


def test_a_mistake_applies_to_each_loop_that_its_entry_names(generated):
    applicable = {
        (loop, m.entry.name)
        for loop, each in generated.items()
        for m in each
        if not m.not_applicable
    }
    assert {(loop, name) for name, entry in CATALOGUE.items() for loop in entry.loops} <= applicable


@pytest.mark.parametrize("name", [name for name, entry in CATALOGUE.items() if entry.rule])
def test_check_finds_a_mistake_by_the_rule_that_its_entry_names(name, runner, tmp_path):
    entry = CATALOGUE[name]
    hosts = [patch.parent.name for patch in sorted(ROOT.glob(f"mutants/*/{name}.patch"))]
    loop = LOOPS[entry.loops[0] if entry.loops else hosts[0]]
    # The committed patch, which the first test shows to be the one that the lab runs.
    patch = next(ROOT.glob(f"mutants/{loop.name}/{name}.patch"), None)
    patch = patch or min(ROOT.glob(f"mutants/{loop.name}/{name}@*.patch"))
    target = loop.target()
    script = Path(shutil.copy(target.file, tmp_path))
    subprocess.run(["git", "apply", "-p3", patch], cwd=tmp_path, check=True)
    assert script.read_bytes() != target.file.read_bytes()

    options = RunOptions(nproc=loop.nproc, device="cpu")
    found = check_target(script_target(script, target.args), options, runner=runner).findings
    assert entry.rule in {each.rule for root in found for each in (root, *root.consequences)}
