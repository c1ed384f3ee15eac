"""How a run ended, or was cut short by `--short` or a time-out, and the notes that say so."""

import re
import textwrap
from dataclasses import replace
from fractions import Fraction

from buglab.analysis.run import Run
from buglab.analysis.wording import count, some_of
from buglab.trace.events import Backward, Batch, Event, Forward, LoaderPass, ScalerCall, Update
from buglab.trace.model import STAND_IN, Outcome, RankEnding, Status, Trace
from buglab.trace.sites import Site

_OUTPUT_LINES = 15
_LONGEST_MESSAGE = 300
_RANK_ENDINGS: dict[Status, str] = {
    "finished": "had finished",
    "capped": "had reached the cap on updates",
    "waiting": "waited",
    "stopped": "was running",
}
# Python and torch raise generic exceptions for these, so only the message identifies them.
_NO_LAUNCHER = re.compile(
    r"^'(LOCAL_)?(RANK|WORLD_SIZE)'$|environment variable (RANK|WORLD_SIZE) expected"
)
_ADDRESS = re.compile(r"0x[0-9a-f]+")
# The same holds for a missing GPU, and each build of torch words it differently.
_NO_GPU = re.compile(
    r"(not compiled with|compiled without|Stream requires) CUDA|no NVIDIA driver|No CUDA GPUs"
    r"|CUDA driver version is insufficient|no CUDA-capable device|no attribute '_cuda_"
    r"|Cannot access accelerator|accelerator support|not linked with support for cuda"
    r"|dummy base class|NVTX functions|pin_memory=True requires|argument to reset_peak_memory"
    r"|ATen_cuda|deserialize object on a CUDA device"
    r"|device_ids and output_device arguments only work|only work with GPU modules"
)
_TOO_FEW_GPUS = re.compile(
    r"invalid device ordinal|device_id \S+ is out of range|NCCL needs a GPU for each"
)
_MENTIONS_GPU = re.compile(r"cuda|gpu", re.IGNORECASE)


def notes_on_shortening(trace: Trace) -> list[str]:
    if (cuts := trace.setup.cuts) is None:
        return []
    notes = []
    if cut := [start for start in trace.of(LoaderPass) if start.cut]:
        lengths = some_of(_length(start.full_length) for start in cut)
        notes.append(
            f"--short cut each pass over a loader to {cuts.batches:,} batches, from {lengths}"
        )
    if cuts.whole:
        lengths = some_of(map(_length, cuts.whole))
        notes.append(
            f"--short left loaders whole, because the script fails if they are cut: {lengths}"
        )
    if trace.intervals:
        scaled = (f"{each.was:,} to {each.now:,} at {each.place}" for each in trace.intervals)
        notes.append(f"--short scaled down intervals: {'; '.join(dict.fromkeys(scaled))}")
    return notes or ["--short found no long loader and no long interval, and shortened nothing"]


def _length(batches: int | None) -> str:
    return "an unknown length" if batches is None else f"{batches:,}"


def why_shortened_apart(old: Run, new: Run, differs_at: int | None) -> str | None:
    """Say how `--short` may have made the runs differ at that step, or hidden a difference."""
    return _different_cuts(old, new, differs_at) or _different_intervals(old, new, differs_at)


def _different_cuts(old: Run, new: Run, differs_at: int | None) -> str | None:
    before, after = _cut_passes(old), _cut_passes(new)
    different = [(before | after)[share] for share in before.keys() ^ after.keys()]
    if different and differs_at is None:
        return "their loaders differ in length, which --short hides"
    if differs_at is not None and any(_end_of(*each) <= differs_at for each in different):
        return "the runs differ only after --short kept another share of a loader"
    return None


def _different_intervals(old: Run, new: Run, differs_at: int | None) -> str | None:
    before, after = ({each.was: each for each in run.trace.intervals} for run in (old, new))
    gone, added = before.keys() - after.keys(), after.keys() - before.keys()
    if gone and added:
        changed = f"an interval has changed from {min(gone):,} to {min(added):,}"
        return f"{changed}, which --short hides" if differs_at is None else None
    # The other script may keep the same interval in a way that is not scaled, as with a counter.
    for lone in ((before | after)[was] for was in sorted(gone | added)):
        if differs_at is not None and lone.first_due is not None and lone.first_due <= differs_at:
            return f"the runs differ only after --short scaled {lone.place} in one of them alone"
    return None


def _cut_passes(run: Run) -> dict[Fraction, tuple[Run, LoaderPass]]:
    """The first pass that kept each share of its loader. An unknown share counts as none."""
    return {
        Fraction(start.length or 0, start.full_length or 1): (run, start)
        for start in reversed(run.of(LoaderPass))
        if start.cut
    }


def _end_of(run: Run, start: LoaderPass) -> int:
    """The update in which a pass gave its last batch."""
    assert run.trace.setup.cuts is not None
    fetched = [batch for batch in run.of(Batch) if batch.loader == start.loader]
    return fetched[: run.trace.setup.cuts.batches][-1].step if fetched else run.trace.steps


def without_unfinished_step(run: Run) -> Run:
    """End the run as the step limit would have: between two steps, with no event half recorded.

    A step is known to be whole only once a later pass has begun, since a second optimizer might
    have been about to share it. The last forward pass may not have returned.
    """
    events = run.trace.events
    passes = [event for event in events if isinstance(event, Forward | Backward)]
    whole = passes[-1].step if passes else 0

    def is_unfinished(event: Event) -> bool:
        if isinstance(event, Update):
            return event.step > whole
        is_training = isinstance(event, Backward) or id(event) in run.training_ids
        return event.step == whole and (is_training or event is passes[-1])

    kept = events[: next(at for at, e in enumerate(events) if is_unfinished(e))] if passes else []
    last_pass = max((event.number for event in kept if isinstance(event, Backward)), default=0)
    kept = [
        replace(e, backward=None) if isinstance(e, Forward) and (e.backward or 0) > last_pass else e
        for e in kept
    ]
    peers = [without_unfinished_step(peer).trace for peer in run.ranks[1:]]
    return Run(replace(run.trace, events=kept, peers=peers))


def ending(outcome: Outcome) -> str:
    """What a run that did not complete did, to follow the script's name: "raised KeyError"."""
    if outcome.status == "raised":
        return f"raised {outcome.error}"
    if outcome.status == "exited":
        is_code = outcome.message.lstrip("-").isdigit()
        return f"exited with {f'code {outcome.message}' if is_code else repr(outcome.message)}"
    return outcome.message


def error_line(outcome: Outcome) -> str:
    """The failure in one line that is the same in every run. Empty for a run that completed."""
    if outcome.completed:
        return ""
    line = f"it {ending(outcome)}"
    if outcome.status == "raised":
        first_line = outcome.message.strip().partition("\n")[0]
        line = f"{outcome.error}: {first_line}".removesuffix(": ")
    line = _ADDRESS.sub("0x…", line)
    if len(line) <= _LONGEST_MESSAGE:
        return line
    return textwrap.shorten(line, _LONGEST_MESSAGE, placeholder=" …")


def last_words(trace: Trace) -> str:
    """The script's own traceback, or else where it was and the end of its output."""
    ranks = [_rank_ending(*numbered) for numbered in enumerate(trace.outcome.ranks)]
    if trace.outcome.status == "raised":
        shown = filter(None, (trace.outcome.traceback.rstrip(), *_advice(trace)))
        return "".join(f"\n{line}" for line in (*ranks, *shown))
    lines = ranks or [f"  {_at(site)}" for site in trace.outcome.stack[-1:]]
    # A progress bar overwrites its line, so keep only the text after the last carriage return.
    drawn = (line.rstrip().rpartition("\r")[2] for line in trace.output.split("\n"))
    if output := [line for line in drawn if line][-_OUTPUT_LINES:]:
        lines += ["  its last output:", *(f"    {line}" for line in output)]
    if trace.outcome.status == "exited":
        lines += _advice(trace)
    return "".join(f"\n{line}" for line in lines)


def _advice(trace: Trace) -> list[str]:
    """What to do about an error that may come from how the script was started, or where."""
    advice = [advice_on_gpu(trace)]
    if _NO_LAUNCHER.search(trace.outcome.message) and not (trace.peers or trace.setup.nproc):
        advice.append(
            "It expects to be started by torchrun. Add --nproc 2, and buglab starts two ranks."
        )
    if trace.intervals or any(start.cut for start in trace.of(LoaderPass)):
        advice.append(f"This may be the cause: {'; '.join(notes_on_shortening(trace))}.")
    return list(filter(None, advice))


def _rank_ending(rank: int, ending: RankEnding) -> str:
    did = _RANK_ENDINGS.get(ending.status, ending.status)
    return " ".join([f"  rank {rank} {did}", *map(_at, ending.stack[-1:])])


def _at(site: Site) -> str:
    return f"at {site.place} | {site.text.strip()}"


def notes_on(trace: Trace) -> list[str]:
    """What a reader should know about a run that completed, or timed out."""
    notes = []
    if trace.outcome.status == "timeout":
        notes.append(f"it {trace.outcome.message}, and the rest was not checked; --timeout sets it")
    if trace.outcome.status == "capped":
        cap = f"stopped at the cap of {count(trace.steps, 'update')}; --steps sets it"
        notes.append(trace.outcome.message or cap)
    if trace.asked_to_compile and not trace.setup.compile:
        notes.append("code under torch.compile ran eagerly; --compile really compiles it")
    elif trace.asked_to_compile:
        notes.append("torch.compile really compiled; calls inside compiled code were not observed")
    elif trace.setup.compile:
        notes.append("nothing was compiled: the script does not call torch.compile")
    return [*notes, *notes_on_shortening(trace), *unexamined_mixed_precision(trace), *trace.notes]


def stood_in(trace: Trace) -> bool:
    """Whether the CPU stood in for a GPU."""
    return STAND_IN in trace.environment


def lacked_gpu(trace: Trace) -> bool:
    return bool(_NO_GPU.search(_failure(trace)))


def lacked_gpu_for_each_rank(trace: Trace) -> bool:
    return bool(trace.peers and _TOO_FEW_GPUS.search(_failure(trace)))


def _failure(trace: Trace) -> str:
    """The traceback, or the output of a script that may have caught the error and printed it."""
    if trace.outcome.status == "raised":
        return trace.outcome.traceback
    gave_up = trace.outcome.status == "exited" or (trace.outcome.completed and not trace.steps)
    return "\n".join([trace.outcome.message, *(r.output for r in trace.ranks)]) if gave_up else ""


def advice_on_gpu(trace: Trace) -> str:
    """What to do about a failure that comes from a missing GPU."""
    if lacked_gpu_for_each_rank(trace):
        return (
            "It asks for a GPU for each rank, and there are fewer here. Ranks share a GPU, with "
            "gloo for NCCL, if each takes number local_rank % torch.cuda.device_count(). With "
            "--as-gpu in place of --device cuda, the CPU stands in for them all."
        )
    if stood_in(trace) and lacked_gpu(trace):
        return "This needs a real GPU: --as-gpu cannot run it on the CPU."
    line = "".join(site.text for site in trace.outcome.stack[-1:])
    if _could_use_as_gpu(trace) and _MENTIONS_GPU.search(f"{trace.outcome.message} {line}"):
        return "If it stopped because there is no GPU: --as-gpu tells it that it has one."
    return ""


def unexamined_mixed_precision(trace: Trace) -> list[str]:
    """Note a GradScaler or an autocast block that the script has, and that was disabled."""
    calls = {call.enabled for call in trace.of(ScalerCall)}
    off = ["the GradScaler"] if calls == {False} else []
    if trace.autocast_disabled and not any(forward.autocast for forward in trace.of(Forward)):
        off.append("autocast")
    if not off:
        return []
    subject = f"{' and '.join(off)} {'were' if len(off) > 1 else 'was'} disabled"
    path = "loss scaling" if off == ["the GradScaler"] else "mixed precision"
    advice = "; --as-gpu runs the script's path for a GPU" if _could_use_as_gpu(trace) else ""
    return [f"{subject}, so {path} was not examined{advice}"]


def _could_use_as_gpu(trace: Trace) -> bool:
    return not (trace.setup.as_gpu or "cuda" in trace.environment)
