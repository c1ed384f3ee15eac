"""Combines the traces of a job's worker and of its ranks into one."""

import re
from collections.abc import Sequence
from dataclasses import replace

from buglab.trace.events import Checkpoint, Event, Forward, LoggedScalar, Printed
from buglab.trace.model import OTHER_OUTPUT, RETURNED, Contents, Outcome, RankEnding, Trace
from buglab.trace.watch import BlindSpot

# How gloo and NCCL report that another rank has gone. Both raise a plain RuntimeError.
_PEER_LOST = re.compile(r"Connection (reset|closed) by peer|Broken pipe|remote process exited")


def job_trace(worker: Trace, launches: Sequence[Sequence[Trace]]) -> Trace:
    """The job's trace: rank 0's of the launch that failed, or else of the first that trained."""
    failed = [ranks for ranks in launches if not _outcome(ranks).completed]
    trained = [ranks for ranks in launches if any(rank.steps for rank in ranks)]
    if not launches:
        return worker
    if worker.steps and not failed and not trained:
        _add_results(worker, [rank for ranks in launches for rank in ranks])
        _gather_files(worker, worker, [rank for ranks in launches for rank in ranks])
        return worker
    ranks = (*failed, *trained, *launches)[0]
    first_rank, outcome = ranks[0], _outcome(ranks)
    if outcome.status == "stopped":  # they were stopped because the worker ended
        outcome = replace(worker.outcome, ranks=outcome.ranks)
        outcome.stack = first_rank.outcome.stack if outcome.status == "timeout" else outcome.stack
    elif outcome.completed:
        ends_early = any(_outcome(each).status == "capped" for each in launches)
        outcome = Outcome("capped", message=outcome.message) if ends_early else worker.outcome
        for rank in ranks:
            # It waited for a rank that had reached the step limit.
            if rank.outcome.status == "waiting":
                rank.outcome = Outcome("capped")
    if outcome.rank is not None:
        first_rank.output = ranks[outcome.rank].output
    first_rank.outcome, first_rank.peers = outcome, list(ranks[1:])
    others = [*(rank for each in launches if each is not ranks for rank in each), worker]
    _add_results(first_rank, others)
    _gather_files(first_rank, worker, [rank for each in launches for rank in each])
    _add_what_worker_saw(first_rank, worker)
    if worker.steps:
        note_unseen_training(first_rank, "in the process that calls mp.spawn")
    elif any(other.steps for other in others):
        note_unseen_training(first_rank, "in the ranks of another call of mp.spawn")
    elif any(next(other.of(Forward), None) for other in others):
        first_rank.notes.append(
            "a model also ran outside the ranks that trained, and was not examined"
        )
    return first_rank


def note_unseen_training(trace: Trace, where: str) -> None:
    trace.blind_spots = sorted({*trace.blind_spots, BlindSpot.OTHER_PROCESS})
    trace.notes.append(f"it trains {where}, and that was not examined")


def _outcome(ranks: Sequence[Trace]) -> Outcome:
    """The outcome of a launch: the failure at the earliest update, or else why it stopped."""
    outcomes = [_unless_peer_lost(rank.outcome) for rank in ranks]
    statuses = [outcome.status for outcome in outcomes]
    endings = tuple(RankEnding(outcome.status, outcome.stack) for outcome in outcomes)
    not_failures = ("finished", "capped", "waiting", "stopped")
    if failed := [number for number, status in enumerate(statuses) if status not in not_failures]:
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
    return Outcome("deadlock", message=message, stack=stack, rank=_outlier(endings), ranks=endings)


def _unless_peer_lost(outcome: Outcome) -> Outcome:
    is_lost = outcome.status == "raised" and _PEER_LOST.search(outcome.message)
    is_collective = re.search("gloo|nccl", outcome.message, re.IGNORECASE)
    return Outcome("waiting", stack=outcome.stack) if is_lost and is_collective else outcome


def _outlier(endings: Sequence[RankEnding]) -> int | None:
    """The one rank that ended differently from all the others, if there is one."""
    alone = [number for number, ending in enumerate(endings) if endings.count(ending) == 1]
    return alone[0] if len(alone) == 1 and len(set(endings)) == 2 else None


def _saved_name(event: Event) -> str | None:
    match event:
        case Checkpoint(action="save"):
            return event.name
    return None


def _add_results(first_rank: Trace, others: Sequence[Trace]) -> None:
    """Add what the other processes printed, logged and saved to rank 0, after its last update.

    If the ranks saved the same file, another process's save counts only if it came after
    `mp.spawn`.
    """
    taken = {None, *_saved_names(first_rank)}
    for other in others:
        late_from = len(other.events) if other.launched_at is None else other.launched_at
        saves = [e for e in other.events[:late_from] if _saved_name(e) not in taken]
        saves += [e for e in other.events[late_from:] if _saved_name(e) is not None]
        shown = [e for e in other.events if isinstance(e, Printed | LoggedScalar)]
        first_rank.events += [replace(event, step=first_rank.steps) for event in (*shown, *saves)]
        first_rank.partial_lines += [
            replace(line, step=first_rank.steps) for line in other.partial_lines
        ]


def _gather_files(first_rank: Trace, worker: Trace, ranks: Sequence[Trace]) -> None:
    """Take the files from the worker, which ended last, and the writes from the ranks."""
    everyone = (*ranks, worker)
    texts = (each.files.pop(OTHER_OUTPUT, "") for each in everyone)
    files = {OTHER_OUTPUT: output} if (output := "\n".join(filter(None, texts))) else {}
    kept = (worker.files.keys() | worker.contents.keys()) - {*worker.deleted}
    contents: dict[str, Contents] = {}
    for each in everyone:
        files |= {path: text for path, text in each.files.items() if path != RETURNED}
        contents |= each.contents
    if first_rank is not worker:
        worker.writes = {p: replace(w, step=first_rank.steps) for p, w in worker.writes.items()}
    early = {path for each in ranks for path, write in each.writes.items() if write.is_early}
    seen = (pair for each in everyone for pair in each.writes.items())
    writes = dict(sorted(seen, key=lambda pair: (bool(pair[1].stack), pair[1].step)))
    writes |= {path: replace(writes[path], step=0, is_early=True) for path in early}
    deleted = sorted({path for each in everyone for path in each.deleted} - kept)
    settings = sorted({pair for each in everyone for pair in each.settings})
    for each in everyone:
        each.files = {path: text for path, text in each.files.items() if path == RETURNED}
        each.contents, each.writes, each.deleted, each.settings = {}, {}, [], []
    first_rank.files |= files
    first_rank.writes = {path: writes[path] for path in writes if path in files or path in contents}
    first_rank.contents, first_rank.deleted, first_rank.settings = contents, deleted, settings


def _saved_names(job: Trace) -> set[str | None]:
    return {_saved_name(event) for rank in job.ranks for event in rank.events}


def _add_what_worker_saw(first_rank: Trace, worker: Trace) -> None:
    ranks = first_rank.ranks
    first_rank.output += worker.output
    first_rank.seconds = worker.seconds
    first_rank.peak_rss = max(worker.peak_rss, sum(rank.peak_rss for rank in ranks))
    first_rank.gpu_share = max(rank.gpu_share for rank in ranks)
    everyone = (*ranks, worker)
    first_rank.notes = list(dict.fromkeys(note for each in everyone for note in each.notes))
    first_rank.probe_faults = list(dict.fromkeys(f for each in everyone for f in each.probe_faults))
    first_rank.blind_spots = sorted({spot for each in everyone for spot in each.blind_spots})
    first_rank.witnessed = list(dict.fromkeys(line for each in everyone for line in each.witnessed))
    first_rank.input_files = {k: v for each in everyone for k, v in each.input_files.items()}
    first_rank.user_files = {k: v for each in everyone for k, v in each.user_files.items()}
