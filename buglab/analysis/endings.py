"""How a run ended, in words. Every command and page takes these from here."""

import re
import textwrap

from buglab.analysis.wording import count
from buglab.trace.model import Outcome, RankEnding, Status, Trace
from buglab.trace.sites import Site

_OUTPUT_LINES = 15
_LONGEST_MESSAGE = 300
_RANK_ENDINGS: dict[Status, str] = {
    "finished": "had finished",
    "capped": "had reached the cap on updates",
    "waiting": "waited",
    "stopped": "was running",
}
# As Python and torch report these, in exceptions of no class of their own.
_NO_LAUNCHER = re.compile(
    r"^'(LOCAL_)?(RANK|WORLD_SIZE)'$|environment variable (RANK|WORLD_SIZE) expected"
)
_NO_GPU = re.compile(
    r"_cuda_setDevice|not compiled with CUDA|no NVIDIA driver|No CUDA GPUs|ATen_cuda"
    r"|Cannot access accelerator|accelerator support|not linked with support for cuda"
    r"|device_ids and output_device arguments only work|only work with GPU modules"
)
_NO_SUCH_GPU = re.compile(r"invalid device ordinal|device_id \S+ is out of range")
_ADDRESS = re.compile(r"0x[0-9a-f]+")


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
    ranks = [_where_it_stood(*numbered) for numbered in enumerate(trace.outcome.ranks)]
    if trace.outcome.status == "raised":
        shown = filter(None, (trace.outcome.traceback.rstrip(), _advice_on_ranks(trace)))
        return "".join(f"\n{line}" for line in (*ranks, *shown))
    lines = ranks or [f"  {_at(site)}" for site in trace.outcome.stack[-1:]]
    # A progress bar has drawn over all but the last part of its line.
    drawn = (line.rstrip().rpartition("\r")[2] for line in trace.output.split("\n"))
    if output := [line for line in drawn if line][-_OUTPUT_LINES:]:
        lines += ["  its last output:", *(f"    {line}" for line in output)]
    return "".join(f"\n{line}" for line in lines)


def _advice_on_ranks(trace: Trace) -> str:
    """What to do about an error that comes from how the script was started, or where."""
    message, is_rank = trace.outcome.message, bool(trace.peers or trace.setup.nproc)
    if not is_rank:
        advice = "It expects to be started by torchrun. Add --nproc 2, and buglab starts two ranks."
        return advice if _NO_LAUNCHER.search(message) else ""
    if _NO_GPU.search(message):
        return (
            "It needs a GPU for this, and there is none here. Give it a way round this line where "
            "torch.cuda.is_available() is false."
        )
    if _NO_SUCH_GPU.search(message):
        return (
            "It asks for a GPU for each rank, and there are fewer here. Ranks share a GPU, with "
            "gloo for NCCL, if each takes number local_rank % torch.cuda.device_count()."
        )
    return ""


def _where_it_stood(rank: int, ending: RankEnding) -> str:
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
    return notes + trace.notes
