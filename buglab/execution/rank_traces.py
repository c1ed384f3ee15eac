"""Making one trace of those that a job's worker and its ranks have left."""

import re
from collections.abc import Sequence
from dataclasses import replace

from buglab.trace.events import Checkpoint, Event, Forward, LoggedScalar, Printed
from buglab.trace.model import OTHER_OUTPUT, RETURNED, Contents, Outcome, RankEnding, Trace
from buglab.trace.watch import BlindSpot

# As gloo and NCCL report that another rank has gone. Both raise a plain RuntimeError.
_PEER_LOST = re.compile(r"Connection (reset|closed) by peer|Broken pipe|remote process exited")


def job_trace(worker: Trace, launches: Sequence[Sequence[Trace]]) -> Trace:
    """Rank 0's trace of the launch that failed, or else of the first that trained."""
    failed = [ranks for ranks in launches if not _outcome(ranks).completed]
    trained = [ranks for ranks in launches if any(rank.steps for rank in ranks)]
    if not launches:
        return worker
    if worker.steps and not failed and not trained:
        _add_results(worker, [rank for ranks in launches for rank in ranks])
        _gather_files(worker, worker, [rank for ranks in launches for rank in ranks])
        return worker
    ranks = (*failed, *trained, *launches)[0]
    top, outcome = ranks[0], _outcome(ranks)
    if outcome.status == "stopped":  # with the worker, whose end is the cause
        outcome = replace(worker.outcome, ranks=outcome.ranks)
        outcome.stack = top.outcome.stack if outcome.status == "timeout" else outcome.stack
    elif outcome.completed:
        ends_early = any(_outcome(each).status == "capped" for each in launches)
        outcome = Outcome("capped", message=outcome.message) if ends_early else worker.outcome
        for rank in ranks:
            if rank.outcome.status == "waiting":  # for one that had reached the cap
                rank.outcome = Outcome("capped")
    if outcome.rank is not None:
        top.output = ranks[outcome.rank].output
    top.outcome, top.peers = outcome, list(ranks[1:])
    others = [*(rank for each in launches if each is not ranks for rank in each), worker]
    _add_results(top, others)
    _gather_files(top, worker, [rank for each in launches for rank in each])
    _add_what_worker_saw(top, worker)
    if worker.steps:
        note_unseen_training(top, "in the process that calls mp.spawn")
    elif any(other.steps for other in others):
        note_unseen_training(top, "in the ranks of another call of mp.spawn")
    elif any(next(other.of(Forward), None) for other in others):
        top.notes.append("a model also ran outside the ranks that trained, and was not examined")
    return top


def note_unseen_training(trace: Trace, where: str) -> None:
    trace.blind_spots = sorted({*trace.blind_spots, BlindSpot.OTHER_PROCESS})
    trace.notes.append(f"it trains {where}, and that was not examined")


def _outcome(ranks: Sequence[Trace]) -> Outcome:
    """The failure that came at the earliest update, or else why the ranks stopped."""
    outcomes = [_unless_peer_lost(rank.outcome) for rank in ranks]
    statuses = [outcome.status for outcome in outcomes]
    endings = tuple(RankEnding(outcome.status, outcome.stack) for outcome in outcomes)
    bystanders = ("finished", "capped", "waiting", "stopped")
    if failed := [number for number, status in enumerate(statuses) if status not in bystanders]:
        first = min(failed, key=lambda number: ranks[number].steps)
        return replace(outcomes[first], rank=first, ranks=endings)
    if "stopped" in statuses:
        return Outcome("stopped", message="was stopped", stack=outcomes[0].stack, ranks=endings)
    if "capped" in statuses:
        return outcomes[statuses.index("capped")]
    if "waiting" not in statuses:
        return Outcome()
    stack = outcomes[statuses.index("waiting")].stack
    if "finished" in statuses:
        message = "left another rank waiting in a collective, and ended"
        absent = statuses.index("finished")
        return Outcome("deadlock", message=message, stack=stack, rank=absent, ranks=endings)
    message = "hung in a collective that not every rank made"
    return Outcome("deadlock", message=message, stack=stack, rank=_odd_one(endings), ranks=endings)


def _unless_peer_lost(outcome: Outcome) -> Outcome:
    is_lost = outcome.status == "raised" and _PEER_LOST.search(outcome.message)
    is_collective = re.search("gloo|nccl", outcome.message, re.IGNORECASE)
    return Outcome("waiting", stack=outcome.stack) if is_lost and is_collective else outcome


def _odd_one(endings: Sequence[RankEnding]) -> int | None:
    """The one rank that stands elsewhere than all the others."""
    alone = [number for number, ending in enumerate(endings) if endings.count(ending) == 1]
    return alone[0] if len(alone) == 1 and len(set(endings)) == 2 else None


def _saved_name(event: Event) -> str | None:
    match event:
        case Checkpoint(action="save"):
            return event.name
    return None


def _add_results(top: Trace, others: Sequence[Trace]) -> None:
    """What the job's other processes print, log and save counts as rank 0's, after its last update.

    Of a file that the ranks save too, only a save after `mp.spawn` is known to be the later one.
    """
    taken = {None, *_saved_names(top)}
    for other in others:
        late_from = len(other.events) if other.launched_at is None else other.launched_at
        saves = [e for e in other.events[:late_from] if _saved_name(e) not in taken]
        saves += [e for e in other.events[late_from:] if _saved_name(e) is not None]
        shown = [e for e in other.events if isinstance(e, Printed | LoggedScalar)]
        top.events += [replace(event, step=top.steps) for event in (*shown, *saves)]
        top.partial_lines += [replace(line, step=top.steps) for line in other.partial_lines]


def _gather_files(top: Trace, worker: Trace, ranks: Sequence[Trace]) -> None:
    """The worker outlives the ranks, so it has the files as they were left. They saw the writes."""
    everyone = (*ranks, worker)
    texts = (each.files.pop(OTHER_OUTPUT, "") for each in everyone)
    files = {OTHER_OUTPUT: output} if (output := "\n".join(filter(None, texts))) else {}
    kept = (worker.files.keys() | worker.contents.keys()) - {*worker.deleted}
    contents: dict[str, Contents] = {}
    for each in everyone:
        files |= {path: text for path, text in each.files.items() if path != RETURNED}
        contents |= each.contents
    if top is not worker:
        worker.writes = {p: replace(w, step=top.steps) for p, w in worker.writes.items()}
    early = {path for each in ranks for path, write in each.writes.items() if write.is_early}
    seen = (pair for each in everyone for pair in each.writes.items())
    writes = dict(sorted(seen, key=lambda pair: (bool(pair[1].stack), pair[1].step)))
    writes |= {path: replace(writes[path], step=0, is_early=True) for path in early}
    deleted = sorted({path for each in everyone for path in each.deleted} - kept)
    settings = sorted({pair for each in everyone for pair in each.settings})
    for each in everyone:
        each.files = {path: text for path, text in each.files.items() if path == RETURNED}
        each.contents, each.writes, each.deleted, each.settings = {}, {}, [], []
    top.files |= files
    top.writes = {path: writes[path] for path in writes if path in files or path in contents}
    top.contents, top.deleted, top.settings = contents, deleted, settings


def _saved_names(job: Trace) -> set[str | None]:
    return {_saved_name(event) for rank in job.ranks for event in rank.events}


def _add_what_worker_saw(top: Trace, worker: Trace) -> None:
    ranks = top.ranks
    top.output += worker.output
    top.seconds = worker.seconds
    top.peak_rss = max(worker.peak_rss, sum(rank.peak_rss for rank in ranks))
    top.gpu_share = max(rank.gpu_share for rank in ranks)
    everyone = (*ranks, worker)
    top.notes = list(dict.fromkeys(note for each in everyone for note in each.notes))
    top.probe_faults = list(dict.fromkeys(f for each in everyone for f in each.probe_faults))
    top.blind_spots = sorted({spot for each in everyone for spot in each.blind_spots})
    top.witnessed = list(dict.fromkeys(line for each in everyone for line in each.witnessed))
    top.input_files = {k: v for each in everyone for k, v in each.input_files.items()}
    top.user_files = {k: v for each in everyone for k, v in each.user_files.items()}
