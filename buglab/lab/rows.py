"""From a mutant's traces to its row of results."""

import dataclasses
import re
from collections.abc import Sequence
from pathlib import Path

from buglab.analysis.rules import find
from buglab.analysis.run import Run
from buglab.experiment.verdicts import Judgement, judge
from buglab.lab.curves import gaps_between
from buglab.lab.loss_spread import looks_of, paired_effect
from buglab.lab.measures import final_loss, observe
from buglab.lab.plan import Request, Subject
from buglab.lab.references import References
from buglab.lab.results import Experiment, Row
from buglab.lab.sentences import sentence_of, telling_curve
from buglab.lab.timeline import timeline_of
from buglab.mutation.mutant import Mutant
from buglab.trace.model import Outcome

# What one seed shows stands, whatever the others do.
_GRAVEST_FIRST = ("crash", "warning", "silent", "inconclusive", "equivalent")
_FAULTS_OF_A_PATCH = ("NameError", "UnboundLocalError", "SyntaxError", "IndentationError")
_IN_THE_STEP = ("gradient", "LR", "update", "mode", "forward")


def skipped_row(mutant: Mutant, experiment: Experiment, reason: str) -> Row:
    row = _described(mutant, experiment)
    row.verdict, row.reason = "skipped", reason
    row.sentence = sentence_of(row, experiment)
    return row


def judged_row(
    mutant: Mutant,
    references: References,
    request: Request,
    pairs: Sequence[tuple[Run, Run]],
    judgements: Sequence[Judgement] = (),
) -> Row:
    """Each pair is a reference and the mutant, on one seed."""
    experiment, metric = references.experiment, references.experiment.metric
    root = references.subject.target.project.root
    if reason := _why_not_judged(pairs):
        return skipped_row(mutant, experiment, _without_folders(reason, root))
    judgements = judgements or [judge(base, run, references.noise) for base, run in pairs]
    worst = min(range(len(pairs)), key=lambda i: _GRAVEST_FIRST.index(judgements[i].verdict))
    judgement, (base, run) = judgements[worst], pairs[worst]
    # The seed that decided the verdict is the one shown in full.
    pairs = [pairs[worst], *pairs[:worst], *pairs[worst + 1 :]]

    row = _described(mutant, experiment)
    row.verdict, row.first_step = judgement.verdict, judgement.first_step
    row.changes, row.warnings = judgement.changes, judgement.warnings
    row.command = _command(references.subject, mutant, request, run)
    row.runs = [observe(r, metric, keep=row.first_step, brief=r is not run) for _, r in pairs]
    row.runs[0].curves |= gaps_between(base, run, row.first_step)
    if base is not references.runs[0]:
        row.reference = observe(base, metric, keep=row.first_step)

    if row.verdict == "crash":
        outcome = run.trace.outcome
        row.error, row.reason = outcome.traceback or _cause(outcome), _cause(outcome)
    elif row.verdict == "inconclusive":
        row.reason = "the reference's own noise hides the answer"
        notes = [note for note in experiment.notes if "not repeat" in note]
        row.reason += f" ({(*notes, 'it does not repeat without buglab seeding it')[0]})"
    elif row.verdict == "equivalent":
        row.reason = mutant.entry.dormant(base) or ""
        row.verdict = "dormant" if row.reason else "equivalent"
        row.runs[0].boundary = None  # it is the reference's
    if row.verdict != "crash":
        known = {finding.rule for finding in find(base)}
        row.rules = list(dict.fromkeys(f.rule for f in find(run) if f.rule not in known))
    if row.verdict in ("silent", "warning"):
        _add_evidence(row, references, pairs)
    _drop_machine_paths(row, root)
    row.telling_curve, row.sentence = telling_curve(row), sentence_of(row, experiment)
    return row


def _add_evidence(row: Row, references: References, pairs: Sequence[tuple[Run, Run]]) -> None:
    metric = references.experiment.metric
    before, after = ([final_loss(run, metric) for run in side] for side in zip(*pairs, strict=True))
    row.effect = paired_effect(before, after)
    if row.verdict == "silent" and references.spread is not None:
        row.looks = looks_of([run for _, run in pairs], references.spread, metric)
    if row.changes and row.changes[0].cause in _IN_THE_STEP:
        row.timeline_step = row.changes[0].step
        row.reference_timeline, row.timeline = (timeline_of(r, row.timeline_step) for r in pairs[0])


def _drop_machine_paths(row: Row, root: Path) -> None:
    row.error, row.reason = _without_folders(row.error, root), _without_folders(row.reason, root)
    row.warnings = [_without_folders(warning, root) for warning in row.warnings]
    for observation in filter(None, (*row.runs, row.reference)):
        observation.output = _without_folders(observation.output, root)


def _without_folders(text: str, root: Path) -> str:
    """Reports get published, and a traceback names every folder above the project."""
    above = rf"""/[^\s"']*/(?:site|dist)-packages/|{re.escape(str(root))}/(?=\w)"""
    return re.sub(above, "", text)


def _why_not_judged(pairs: Sequence[tuple[Run, Run]]) -> str:
    for base, run in pairs:
        if not base.trace.outcome.completed:
            return f"not applicable: the set-up for it fails here ({_cause(base.trace.outcome)})"
        if run.trace.outcome.error in _FAULTS_OF_A_PATCH:
            return f"invalid patch: buglab's edit does not fit here ({_cause(run.trace.outcome)})"
    if all(run.trace.outcome.completed and not run.trace.witnessed for _, run in pairs):
        return "not applicable: the mutated code never ran"
    return ""


def _cause(outcome: Outcome) -> str:
    message = outcome.message.strip().partition("\n")[0][:300]
    if outcome.status == "exited":
        return f"it exits with {message}"
    return f"{outcome.error}: {message}".removesuffix(": ") if outcome.error else f"it {message}"


def _described(mutant: Mutant, experiment: Experiment) -> Row:
    entry, site = mutant.entry, mutant.site
    return Row(
        loop=experiment.loop,
        mutant=mutant.name,
        device=experiment.device,
        precision=experiment.precision,
        file=site.file if site else None,
        line=site.shown_line if site else None,
        cell=site.cell if site else None,
        entry=entry.name,
        group=entry.group,
        what=entry.what,
        why=entry.why,
        fix=entry.fix,
        patch=mutant.diff,
        setup_patch=mutant.setup_diff,
    )


def _command(subject: Subject, mutant: Mutant, request: Request, run: Run) -> str:
    alone = dataclasses.replace(request, only=(mutant.name,), shard=None)
    if subject.loop is not None:
        alone = dataclasses.replace(
            alone,
            loops=(subject.name,),
            devices=(str(subject.device),),
            precisions=(str(subject.precision),),
        )
    seed = run.trace.setup.seed
    seeding = "not seeded by buglab" if seed is None else f"seed {seed}"
    return f"{alone.command}  # {seeding}, 1 thread"
