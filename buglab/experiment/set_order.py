"""The experiment that shows whether the ranks depend on the order of a set."""

import os
import re
from dataclasses import replace

from buglab.analysis.run import Run
from buglab.execution.worker import rewrites
from buglab.experiment.noise import Noise
from buglab.experiment.runs import LiveRun
from buglab.trace.experiments import Evidence
from buglab.trace.watch import SET_ORDER

_MAY_MAKE_SET = re.compile(rb"(?<!sorted\()\b(frozen)?set\(|(?<!sorted\()\{[^{}:]*(,|\sfor\s)")
_UPDATES_WITH_SETS = 4


def examine_set_order(first: LiveRun, run: Run) -> None:
    """See whether training changes if the ranks iterate over their sets in different orders."""
    sources = [first.job.contents_of(name) or b"" for name in run.trace.user_files]
    if not (run.trace.peers and any(map(_MAY_MAKE_SET.search, sources))):
        return
    # Python reads the seed as it starts, so a script can set it only for the ranks that it spawns.
    script_sets_seed = first.job.nproc == 1 and any(b"PYTHONHASHSEED" in each for each in sources)
    if script_sets_seed or os.environ.get("PYTHONHASHSEED", "").isdecimal():
        return
    job = first.variant_job({}, seed=first.job.seed)
    job = replace(job, max_steps=min(run.trace.steps, _UPDATES_WITH_SETS), experiments=False)
    changed = LiveRun(replace(job, reverse_sets=True), first.runner).run
    iterated = (each.stack for rank in changed.other_ranks for each in rank.evidence_for(SET_ORDER))
    stacks = [stack for stack in iterated if stack and "sorted(" not in stack[-1].text]
    if stacks and rewrites.REVERSED not in changed.trace.outcome.traceback:
        control = LiveRun(job, first.runner)
        effect = Noise.between(control.run, changed, exact=False).first
        if effect and control.measure_noise(exact=False).comes_after(effect):
            names = {"what": effect.detail}
            run.trace.evidence.append(Evidence(SET_ORDER, stacks[0], {}, names, (*stacks[1:4],)))
