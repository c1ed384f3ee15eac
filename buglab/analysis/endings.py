"""How a run ended, in words: its error, advice on a missing GPU or launcher, and notes."""

import re
import textwrap

from buglab.analysis.shortening import notes_on_shortening
from buglab.analysis.wording import count
from buglab.trace.events import Forward, LoaderPass, ScalerCall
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
