"""`mutants`: list a target's mutants, and write their patches."""

import re
from collections.abc import Callable
from functools import partial
from pathlib import Path

from buglab.errors import UsageError
from buglab.execution.runner import Runner
from buglab.experiment.runs import LiveRun, open_runner
from buglab.lab import plan
from buglab.lab.loops import LOOPS
from buglab.lab.plan import Request, Subject
from buglab.mutation.catalogue import CATALOGUE
from buglab.mutation.generate import generate
from buglab.mutation.mutant import Mutant
from buglab.output_files import Output, require_replaceable, write_files

_MUTANT_NAME = re.compile(r"(?P<entry>[a-z0-9-]+)(@[\w.]+(-\d+)?)?")


def list_mutants(
    request: Request, out: Path | None, noted: Callable[[list[str]], None]
) -> tuple[dict[str, list[Mutant]], list[Path]]:
    """Returns each loop's mutants, and the patches that were written."""
    if out is None:
        folders = {}
    elif request.target is None:
        folders = {name: out / name for name in request.loops or LOOPS}
    else:
        folders = {request.target.label: out}
    # Which patches there will be is known only after training, so any that could be is checked.
    for folder in folders.values():
        named = (path for path in _named_as_patches(folder) if _is_wanted(path, request))
        require_replaceable(dict.fromkeys([folder / ".patch", *named], Output.PATCH))
    with open_runner() as runner:
        found = mutants_by_loop(request, runner, noted)
    written: list[Path] = []
    for name, folder in folders.items():
        written += write_patches(found[name], folder, remove_stale=not request.only)
    return found, written


def mutants_by_loop(
    request: Request, runner: Runner, noted: Callable[[list[str]], None] = lambda notes: None
) -> dict[str, list[Mutant]]:
    """Each loop's mutants. The sites come from a run of the reference, so this trains once."""
    if request.target is not None:
        subjects = [Subject(request.target.label, request.target)]
    else:
        loops = (loop for loop in LOOPS.values() if loop.name in (request.loops or LOOPS))
        subjects = [Subject(loop.name, loop.target(), loop, "cpu") for loop in loops]
    started = [LiveRun(request.reference_job(each), runner, each.name) for each in subjects]
    found = {}
    for subject, live in zip(subjects, started, strict=True):
        reference = live.require_training()
        noted(reference.trace.notes)
        covered = partial(request.covers, subject.loop)
        found[subject.name] = generate(live, covered)
    plan.check_all_found(request.only, (m for mutants in found.values() for m in mutants))
    return {name: plan.chosen(mutants, request.only) for name, mutants in found.items()}


def write_patches(mutants: list[Mutant], folder: Path, remove_stale: bool) -> list[Path]:
    """Write a patch for each mutant, and remove those of buglab's that no longer have one."""
    patches = {folder / f"{m.name}.patch": m.patch for m in mutants if not m.not_applicable}
    require_replaceable(dict.fromkeys(patches, Output.PATCH))
    write_files(patches)
    for path in _named_as_patches(folder) if remove_stale else ():
        if path not in patches and Output.PATCH.describes(path):
            try:
                path.unlink()
            except OSError as error:
                raise UsageError(f"cannot remove the stale {path}: {error.strerror}") from None
    return list(patches)


def _named_as_patches(folder: Path) -> list[Path]:
    """The files in `folder` that have exactly the name of some mutant's patch."""
    names = ((path, _MUTANT_NAME.fullmatch(path.stem)) for path in folder.glob("*.patch"))
    return [path for path, name in names if name and name["entry"] in CATALOGUE]


def _is_wanted(patch: Path, request: Request) -> bool:
    return not request.only or bool({patch.stem, patch.stem.partition("@")[0]} & {*request.only})
