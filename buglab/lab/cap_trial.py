"""Showing that a leak really exhausts memory, under a limit that its reference stays within."""

import dataclasses

from buglab.lab.references import References
from buglab.lab.results import CapTrial, Row
from buglab.mutation.mutant import Mutant

_HEADROOM = 128 * 2**20


def suits_a_cap(row: Row, references: References) -> bool:
    """A leak of activations, in a loop that can be made large."""
    loop, leak = references.subject.loop, row.runs[0].measures.leak if row.runs else None
    if loop is None or not loop.enlarged or leak is None or leak.per != "evaluation batch":
        return False
    return (row.device, row.precision) == ("cpu", "fp32")


def run_under_cap(mutant: Mutant, references: References) -> CapTrial:
    loop = references.subject.loop
    assert loop is not None
    target = loop.target((*references.subject.target.args, *loop.enlarged))
    steps = next(
        evaluation.step for evaluation in references.runs[0].evaluations if evaluation.step
    )
    job, runner = references.first.job, references.first.runner
    base = dataclasses.replace(job, target=target, files=mutant.setup, max_steps=steps)
    limit = runner.submit(base).result().peak_rss + _HEADROOM

    capped = dataclasses.replace(base.repeated(), memory_limit=limit)
    futures = runner.submit(capped), runner.submit(dataclasses.replace(capped, files=mutant.files))
    reference, mutated = (future.result() for future in futures)
    return CapTrial(
        limit_bytes=limit,
        description=f"{loop.name} with {' '.join(loop.enlarged)}, up to its first evaluation; a "
        "process is killed when its resident memory passes the limit",
        reference_completed=reference.outcome.completed,
        reference_peak_bytes=reference.peak_rss,
        mutant_ran_out=mutated.outcome.status == "memory",
        mutant_message=mutated.outcome.message,
    )
