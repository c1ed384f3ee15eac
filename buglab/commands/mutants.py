"""`mutants`: list a target's mutants, and write their patches."""

from collections.abc import Callable
from pathlib import Path

from buglab.errors import UsageError
from buglab.execution.runner import Runner
from buglab.experiment.runs import LiveRun, open_runner
from buglab.lab import selection
from buglab.lab.plan import LOOPS, Request, Subject
from buglab.mutation.generate import generate
from buglab.mutation.mutant import Mutant
from buglab.output_files import require_writable, write_files


def list_mutants(
    request: Request, out: Path | None, noted: Callable[[list[str]], None]
) -> tuple[dict[str, list[Mutant]], list[Path]]:
    """Returns each loop's mutants, and the patches that were written."""
    if out is not None:
        require_writable(out / "mutant.patch")
    with open_runner() as runner:
        found = mutants_by_loop(request, runner, noted)
    written: list[Path] = []
    if out is not None:
        for loop, mutants in found.items():
            folder = out if request.target else out / loop
            written += write_patches(mutants, folder, remove_stale=not request.only)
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
        found[subject.name] = generate(subject.target, reference)
    selection.check_all_found(request.only, (m for mutants in found.values() for m in mutants))
    return {name: selection.chosen(mutants, request.only) for name, mutants in found.items()}


def write_patches(mutants: list[Mutant], folder: Path, remove_stale: bool) -> list[Path]:
    """Write a patch for each mutant. Only a patch that is named after a mutant is ever removed."""
    patches = {folder / f"{m.name}.patch": m.patch for m in mutants if not m.not_applicable}
    write_files(patches)
    for path in folder.glob("*.patch") if remove_stale else ():
        if path not in patches and selection.could_name_a_mutant(path.stem):
            try:
                path.unlink()
            except OSError as error:
                raise UsageError(f"cannot remove the stale {path}: {error.strerror}") from None
    return list(patches)
