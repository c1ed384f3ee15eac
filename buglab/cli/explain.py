"""`buglab explain`"""

import argparse
import json
import shutil
import textwrap
from collections.abc import Mapping
from typing import Any

from buglab.cli import arguments
from buglab.cli.output import OK
from buglab.errors import unknown_name

_HEADINGS = {"rule": "Rules, which `check` applies", "mutant": "Mutants, which `run` plants"}
_PARTS = ("what", "why", "fix")
_WIDEST = 100


def add_explain(subparsers: arguments.Subparsers) -> None:
    parser = subparsers.add_parser(
        "explain",
        help="describe a rule or a mutant: what, why, the fix",
        description="Describe a rule or a mutant. With no name, list them all.",
    )
    parser.add_argument("name", nargs="?", metavar="NAME", help="a rule or a mutant")
    arguments.add_format(parser, ("text", "json"))
    parser.set_defaults(handler=_explain)


def _explain(options: argparse.Namespace) -> int:
    from buglab.mutation.catalogue import CATALOGUE
    from buglab.rules import RULES

    known: dict[str, Mapping[str, Any]] = {"rule": RULES, "mutant": CATALOGUE}
    entries = [
        {"kind": kind, "name": name}
        | {part: getattr(entry, part) for part in _PARTS}
        | ({"severity": entry.severity} if kind == "rule" else {})
        for kind, by_name in known.items()
        for name, entry in by_name.items()
        if options.name in (None, name)
    ]
    if not entries:
        raise unknown_name("rule or mutant", options.name, {*RULES, *CATALOGUE})
    if options.format == "json":
        print(json.dumps({"entries": entries}, indent=2))
    elif options.name is None:
        print(_listing(entries))
    else:
        print("\n\n".join(map(_description, entries)))
    return OK


def _listing(entries: list[dict[str, str]]) -> str:
    width = max(len(entry["name"]) for entry in entries)
    lines = []
    for kind, heading in _HEADINGS.items():
        rows = [_wrap(f"  {e['name']:{width}}  ", e["what"]) for e in entries if e["kind"] == kind]
        lines += [f"{heading}:", *rows, ""]
    return "\n".join([*lines, "`buglab explain NAME` says why it matters, and gives the fix."])


def _description(entry: dict[str, str]) -> str:
    parts = [_wrap(f"  {part + ':':6}", entry[part]) for part in _PARTS]
    severity = f" [{entry['severity']}]" if "severity" in entry else ""
    return "\n".join([f"{entry['name']} ({entry['kind']}){severity}", *parts])


def _wrap(label: str, text: str) -> str:
    width = max(min(shutil.get_terminal_size((_WIDEST, 0)).columns, _WIDEST), len(label) + 30)
    indent = " " * len(label)
    return textwrap.fill(
        text, width, initial_indent=label, subsequent_indent=indent, break_on_hyphens=False
    )
