"""Answering a pasted `torchrun` or `accelerate launch` line with the matching buglab command."""

import contextlib
import re
import shlex
from collections.abc import Sequence

from buglab.errors import UsageError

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
