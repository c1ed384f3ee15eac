"""Listing a target's mutants, and writing their patches."""

from collections.abc import Callable
from pathlib import Path

from buglab.errors import UsageError
from buglab.execution.runner import Runner
from buglab.lab import selection
from buglab.lab.jobs import reference_job
from buglab.lab.plan import LOOPS, Request, Subject
from buglab.lab.references import require_training
from buglab.mutation.generate import generate
from buglab.mutation.mutant import Mutant
from buglab.output_files import replacing


def mutants_by_loop(
    request: Request, runner: Runner, noted: Callable[[list[str]], None] = lambda notes: None
) -> dict[str, list[Mutant]]:
    """The sites come from a run of the reference, so this trains once."""
    if request.target is not None:
        subjects = [Subject(request.target.label, request.target)]
    else:
        loops = (loop for loop in LOOPS.values() if loop.name in (request.loops or LOOPS))
        subjects = [Subject(loop.name, loop.target(), loop, "cpu") for loop in loops]
    futures = [runner.submit(reference_job(subject, request)) for subject in subjects]
    found = {}
    for subject, future in zip(subjects, futures, strict=True):
        reference = require_training(future.result(), subject.name)
        noted(reference.trace.notes)
        found[subject.name] = generate(subject.target, reference)
    selection.check_all_found(request.only, (m for mutants in found.values() for m in mutants))
    return {name: selection.chosen(mutants, request.only) for name, mutants in found.items()}


def write_patches(mutants: list[Mutant], folder: Path, remove_stale: bool) -> list[Path]:
    """Only a patch that is named after a mutant is ever removed."""
    patches = {folder / f"{m.name}.patch": m.patch for m in mutants if not m.not_applicable}
    for path, patch in patches.items():
        with replacing(path) as unfinished:
            unfinished.write_bytes(patch)
    for path in folder.glob("*.patch") if remove_stale else ():
        if path not in patches and selection.could_name_a_mutant(path.stem):
            try:
                path.unlink()
            except OSError as error:
                raise UsageError(f"cannot remove the stale {path}: {error.strerror}") from None
    return list(patches)
