"""`check --fix` and `check --diff`: says what each proven fix changes, and writes the edits."""

import os
import statistics
from collections.abc import Iterator
from dataclasses import replace

from buglab.analysis.wording import count, size_in_bytes, told_apart
from buglab.commands.details import Finding
from buglab.commands.presenting import Presenter, shown_path
from buglab.commands.results import CheckResult
from buglab.errors import CannotJudge
from buglab.experiment.runs import LiveRun
from buglab.fixing.mistake import REPAIRS
from buglab.fixing.proof import MEMORY_RULES, Examined, train_alike
from buglab.fixing.search import Attempt, Mending
from buglab.lab.measures import final_loss, leak_fit, metric_of, paired_effect
from buglab.lab.memory_growth import evaluation_peak
from buglab.output_files import write_files
from buglab.report.script_pages import ShownFix
from buglab.source.versions import git_patch
from buglab.trace.events import Checkpoint

_FURTHER_SEEDS = (1, 2)


def with_fixes(
    result: CheckResult, original: Examined, mending: Mending, presenter: Presenter, *, write: bool
) -> CheckResult:
    """Add the fixes to the result, which is the mended script's if they are to be written."""
    attempts = [*mending.fixed, *mending.left]
    described = [_described(attempt, presenter) for attempt in attempts]
    fixes, findings = described[: len(mending.fixed)], described[len(mending.fixed) :]
    # Earlier fixes have moved the lines of later ones, so name those of the file as it was.
    as_found = []
    unmatched = dict(enumerate(attempts))
    for finding in original.results.findings:
        shown = presenter.finding(finding)
        index = next((i for i, each in unmatched.items() if finding.is_like(each.finding)), None)
        if index is not None:
            del unmatched[index]
            shown = replace(described[index], location=shown.location, related=shown.related)
            if index < len(fixes):
                fixes[index] = shown
        as_found.append(shown)
    patch = _patch(original, mending.mended) or None
    return replace(
        result, findings=tuple(findings if write else as_found), fixes=tuple(fixes), patch=patch
    )


def require_unchanged(original: Examined, result: CheckResult, mended: Examined) -> None:
    """Raise CannotJudge if a file that the fixes edit is no longer the one that was run."""
    job = original.live.job
    if changed := mended.live.job.files.keys() & job.changed_files(original.run.trace):
        raise CannotJudge(
            f"{shown_path(job.target.project.root / min(changed))} has changed since it was run, "
            f"so nothing was written; run this again. The fixes were:\n\n{result.patch}"
        )


def write_fixes(mended: Examined) -> tuple[str, ...]:
    """Replace the edited files, all or none, and return their names."""
    job = mended.live.job
    files = {job.target.project.root / name: data for name, data in job.files.items() if data}
    for path in files:
        if not os.access(path, os.W_OK):
            raise CannotJudge(f"{shown_path(path)} is read-only; --diff prints the fixes")
    write_files(files)
    return tuple(map(shown_path, files))


def fixes_for_the_page(mending: Mending, result: CheckResult) -> list[ShownFix]:
    """Each fix, and then each of the proven edits that are left for the user to choose from."""
    effects = [*(each.effect for each in result.fixes), *map(_why_not_fixed, mending.left)]
    return [
        ShownFix(each.finding, each.before.run, after.run, _patch(each.before, after), effect)
        for each, effect in zip([*mending.fixed, *mending.left], effects, strict=True)
        for after in each.proven
    ]


def _described(attempt: Attempt, presenter: Presenter) -> Finding:
    found = presenter.finding(attempt.finding)
    patches = tuple(_patch(attempt.before, each) for each in attempt.proven)
    if attempt.is_fixed:
        return replace(found, patch=patches[0], effect="; ".join(_effects(attempt)))
    return replace(found, alternatives=patches, not_fixed=_why_not_fixed(attempt))


def _why_not_fixed(attempt: Attempt) -> str:
    if attempt.proven:
        doubt = attempt.doubt or "several edits mend it and train differently"
        return f"{doubt}, so the choice is yours"
    if reasons := "; ".join(dict.fromkeys(attempt.rejected)):
        return f"{count(len(attempt.rejected), 'edit')} tried, and none proven: {reasons}"
    if attempt.finding.rule in REPAIRS:
        return "no edit that buglab knows fits this code"
    return "buglab knows no edit for this kind of mistake"


def _patch(before: Examined, after: Examined) -> str:
    old, new = before.live.job, after.live.job
    root, here = old.target.project.root, old.target.cwd
    # `git apply` and `patch` refuse a name with `..` in it.
    folder = here if all((root / name).is_relative_to(here) for name in new.files) else root
    patches = (
        git_patch(os.path.relpath(root / name, folder), old.contents_of(name) or b"", data or b"")
        for name, data in sorted(new.files.items())
    )
    return b"".join(patches).decode(errors="surrogateescape")


def _effects(attempt: Attempt) -> Iterator[str]:
    before, after = attempt.before, attempt.proven[0]
    digests = [[step.digest for step in side.run.steps] for side in (before, after)]
    is_same = digests[0] == digests[1] and any(digests[0])
    kept = [[each.contents for each in side.run.of(Checkpoint)] for side in (before, after)]
    if is_same and kept[0] == kept[1]:
        yield "the weights are the same"
    elif is_same:
        yield "the updates are the same, and other weights are saved or loaded"
    if attempt.finding.rule in MEMORY_RULES:
        yield from _memory_freed(before.live, after.live)
    elif not train_alike(before.run, after.run):
        yield _change_in_loss(before, after, () if is_same else _FURTHER_SEEDS)


def _change_in_loss(before: Examined, after: Examined, seeds: tuple[int, ...]) -> str:
    """Compare the final losses. Where training changes, one seed could differ by luck."""
    metric = metric_of(before.run)
    sides = [[side.live, *map(side.live.on_seed, seeds)] for side in (before, after)]
    runs = ((a.run, b.run) for a, b in zip(*sides, strict=True))
    ended = (pair for pair in runs if all(run.trace.outcome.completed for run in pair))
    losses = ((final_loss(a, metric), final_loss(b, metric)) for a, b in ended)
    pairs = [(a, b) for a, b in losses if a is not None and b is not None]
    if not pairs:
        return f"the run changes, and buglab sees no {metric} to compare"
    old, new = zip(*pairs, strict=True)
    if old == new:
        return f"the {metric} is the same"
    was, now = told_apart(statistics.fmean(old), statistics.fmean(new))
    sentence = f"{metric} {was}, and {now} with the fix"
    if len(pairs) == 1:
        return sentence
    effect = paired_effect(old, new)
    is_luck = effect is not None and effect.low <= 0 <= effect.high
    doubt = ", too few to rule out luck" if is_luck else ""
    return f"{sentence} (means of {len(old)} paired seeds{doubt})"


def _memory_freed(before: LiveRun, after: LiveRun) -> Iterator[str]:
    old, new = (
        each.run for each in [side.variant({}, measure_memory=True) for side in (before, after)]
    )
    peaks = evaluation_peak(old), evaluation_peak(new)
    if (leak := leak_fit(old)) is not None and leak_fit(new) is None:
        yield f"{size_in_bytes(leak.slope)} is freed for each {leak.per}"
    elif peaks[0] is not None and peaks[1] is not None and peaks[0] > peaks[1]:
        yield f"evaluation takes {size_in_bytes(peaks[0] - peaks[1])} less memory at its peak"
