"""The arguments that several commands share, and the answer to a pasted `torchrun` line."""

import argparse
import contextlib
import re
import shlex
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

from buglab.cli.output import FORMATS
from buglab.errors import UsageError
from buglab.execution.defaults import DEFAULT_STEPS, DEFAULT_TIMEOUT, SHORT_STEPS

if TYPE_CHECKING:
    from buglab.execution.target import Target
    from buglab.experiment.options import RunOptions
    from buglab.lab.plan import Request

Subparsers: TypeAlias = "argparse._SubParsersAction[Any]"

_MOST_JOBS = 4096
_LAUNCHERS = re.compile(
    r"(\S*/)?(torchrun|accelerate-launch|accelerate launch)"
    r"|((\S*/)?python[\d.]* (-u )?)?"
    r"-m (torch\.distributed\.(run|launch)|accelerate\.commands\.launch)"
)
_SCRIPTS = (".py", ".ipynb")
_LONGEST_LAUNCHER = 4  # in words
_ASSIGNMENT = re.compile(r"[A-Z_][A-Z\d_]*=.*")
_COUNTS = ("nproc-per-node", "num-processes")
# The launchers' options that take no value.
_SWITCHES = re.compile(
    r"m|q|module|standalone|no-python|run-path|virtual-local-rank|cpu|multi-gpu|tpu|ipex|debug"
    r"|quiet|same-network|enable-cpu-affinity|use-.*|dynamo-use-.*"
)


class _AddTargets(argparse.Action):
    """Scripts and modules go into one list, in the order in which they were given."""

    def __call__(self, parser: Any, options: Any, values: Any, flag: str | None = None) -> None:
        if values is not self.default:
            options.targets = [*options.targets, *([f"-m {values}"] if flag else values)]


def add_target(
    parser: argparse.ArgumentParser,
    *,
    metavar: str = "SCRIPT",
    help: str = "a script or a notebook; arguments after -- go to it",
) -> None:
    parser.add_argument(
        "targets", nargs="*", action=_AddTargets, default=(), metavar=metavar, help=help
    )
    parser.add_argument(
        "-m",
        dest="targets",
        action=_AddTargets,
        default=(),
        metavar="MODULE",
        help="run a module in place of a script, as `python -m` does",
    )


def add_run_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--steps",
        type=int,
        metavar="N",
        help=f"stop after N updates (default: the script's end, or {DEFAULT_STEPS:,})",
    )
    parser.add_argument(
        "--timeout",
        type=float,
        metavar="SECONDS",
        help=f"give up on a run that takes longer (default: {DEFAULT_TIMEOUT:g})",
    )


def add_compile(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--compile",
        action="store_true",
        help="let torch.compile really compile (default: compiled code runs eagerly)",
    )


def add_short_and_as_gpu(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--short",
        action="store_true",
        help="cut the passes over loaders and scale down long intervals, so that a long run soon "
        f"evaluates and saves (--steps then defaults to {SHORT_STEPS})",
    )
    parser.add_argument(
        "--as-gpu",
        action="store_true",
        help="tell the script that it has a GPU, and run that path on the CPU",
    )


def add_threads(parser: argparse.ArgumentParser, default: str) -> None:
    parser.add_argument(
        "--threads", type=int, metavar="N", help=f"torch's threads in each run (default: {default})"
    )


def add_nproc(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--nproc",
        type=int,
        metavar="N",
        help="start N ranks, as `torchrun --nproc-per-node N` would; mp.spawn needs no flag",
    )


def add_device(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--device",
        dest="one_device",
        metavar="D",
        help="cpu hides the GPUs from the script; cuda gives it one (default: it sees them all)",
    )


def add_format(parser: argparse.ArgumentParser, formats: Sequence[str] = FORMATS) -> None:
    parser.add_argument(
        "--format", choices=formats, default="text", help="the form of the output (default: text)"
    )


def optional_target(options: argparse.Namespace) -> "Target | None":
    """SCRIPT or `-m MODULE`, with what followed `--`."""
    if not options.targets:
        if options.script_args:
            raise UsageError("arguments after -- need a script: give SCRIPT or -m MODULE before --")
        return None
    return required_target(options)


def required_target(options: argparse.Namespace) -> "Target":
    from buglab.commands.targets import resolve

    if not options.targets:
        raise UsageError(f"name a script, or a module with -m: buglab {options.command} train.py")
    if len(options.targets) > 1:
        raise UsageError(
            f"{options.command} takes one script, but got {', '.join(options.targets)} "
            "(arguments for the script go after --)"
        )
    return resolve(options.targets[0], options.script_args or ())


def run_options(options: argparse.Namespace) -> "RunOptions":
    """The options that every run takes, checked."""
    from buglab.experiment.options import RunOptions

    return RunOptions(
        options.steps,
        options.timeout,
        compile=getattr(options, "compile", False),
        threads=getattr(options, "threads", None),
        device=getattr(options, "one_device", None),
        nproc=getattr(options, "nproc", None),
        short=getattr(options, "short", False),
        as_gpu=getattr(options, "as_gpu", False),
    )


def add_workers(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--jobs", type=int, metavar="N", help="run N jobs at a time (default: one for each core)"
    )
    parser.add_argument(
        "--ray",
        nargs="?",
        const="",
        metavar="ADDRESS",
        help="run the jobs on a Ray cluster, or with no address on a local instance",
    )


def check_workers(options: argparse.Namespace) -> None:
    if options.jobs is not None and not 1 <= options.jobs <= _MOST_JOBS:
        raise UsageError(f"--jobs must be from 1 to {_MOST_JOBS:,}, not {options.jobs}")
    if options.ray is not None and options.ray.endswith((".py", ".ipynb")):
        raise UsageError(f"--ray took {options.ray} for an address; put the script before --ray")


def add_names(parser: argparse.ArgumentParser, flag: str, metavar: str, help: str) -> None:
    parser.add_argument(
        flag,
        action="extend",
        type=lambda text: [name.strip() for name in text.split(",")],
        default=[],
        metavar=metavar,
        help=f"{help}; may be repeated, or separated by commas",
    )


def add_subject(parser: argparse.ArgumentParser) -> None:
    add_target(parser, help="a script or a notebook (default: the reference loops)")
    add_names(parser, "--loop", "NAME", "only this reference loop")
    add_names(parser, "--only", "MUTANT", "only this mutant")


def request_of(options: argparse.Namespace) -> "Request":
    from buglab.lab import plan
    from buglab.lab.plan import Request

    shard = getattr(options, "shard", None)
    plan.check_early(options.only)
    return Request(
        target=optional_target(options),
        loops=tuple(options.loop),
        only=tuple(options.only),
        devices=tuple(getattr(options, "device", ())),
        precisions=tuple(getattr(options, "precision", ())),
        seeds=getattr(options, "seeds", None),
        options=run_options(options),
        all_trials=getattr(options, "all", False),
        shard=None if shard is None else plan.parse_shard(shard),
    )


def words(text: str) -> list[str]:
    try:
        return shlex.split(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"cannot split {text!r} into words: {error}") from None


def refuse_launcher(words: Sequence[str]) -> None:
    """Raise a UsageError that holds the command to run, if a launcher stands for the script."""
    found = _find_launcher(words := _unquoted(words))
    if found is None:
        return
    start, end = found
    ours = [word for word in words[:start] if word != "--"]
    variables = [word for word in ours if _ASSIGNMENT.fullmatch(word)]
    ours = [word for word in ours if word not in variables] or ["check"]
    options, rest = _options_of([word for word in words[end:] if word != "--"])
    count = next((options[name] for name in _COUNTS if name in options), "")
    # torchrun starts one rank unless told otherwise, and Accelerate asks its configuration.
    default = "2" if "accelerate" in words[end - 1] or words[end - 1] == "launch" else "1"
    nproc = count if count.isdecimal() else "2" if count else default
    module = ["-m"] if options.keys() & {"m", "module"} else []
    script, args = rest[:1] or ["train.py"], ["--", *rest[1:]] if rest[1:] else []
    command = shlex.join([*variables, "buglab", *ours, "--nproc", nproc, *module, *script, *args])
    message = f"buglab starts the ranks itself, on this machine. Run:\n\n  {command}"
    if left_out := sorted(options.keys() - {*_COUNTS, "m", "module", "standalone"}):
        message += f"\n\nThat leaves out the launcher's --{', --'.join(left_out)}."
    raise UsageError(message)


def _unquoted(words: Sequence[str]) -> list[str]:
    """The words, with a launcher's line that was pasted in quotes split into its own."""
    for at, word in enumerate(words):
        is_value = at > 0 and words[at - 1].startswith("-") and words[at - 1] != "--"
        with contextlib.suppress(ValueError):  # a quotation is not closed
            if not is_value and " " in word and _find_launcher(parts := shlex.split(word)):
                return [*words[:at], *words[at + 1 :], *parts]
        if word.endswith(_SCRIPTS):
            break
    return list(words)


def _find_launcher(words: Sequence[str]) -> tuple[int, int] | None:
    """Where its name starts and ends. What follows a script or a module is its own affair."""
    for start, word in enumerate(words):
        if word.endswith(_SCRIPTS) or word == "--tests":
            break
        for end in range(start + 1, start + _LONGEST_LAUNCHER + 1):
            if _LAUNCHERS.fullmatch(" ".join(words[start:end])):
                return start, min(end, len(words))
        if word == "-m":
            break
    return None


def _options_of(words: list[str]) -> tuple[dict[str, str], list[str]]:
    """A launcher's options, by their names with dashes, and the script with its arguments."""
    options = {}
    while words and words[0].startswith("-"):
        name, equals, value = words.pop(0).lstrip("-").partition("=")
        name = name.replace("_", "-")
        if words and not (equals or _SWITCHES.fullmatch(name) or words[0].endswith(_SCRIPTS)):
            value = words.pop(0)
        options[name] = value
    return options, words
