"""Renders a result or an error for other programs: as JSON, GitHub annotations or JUnit XML."""

import json
import os
from collections.abc import Iterator, Sequence
from dataclasses import fields
from typing import Any, NamedTuple
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from buglab.commands.details import (
    NEVER_RAN,
    Finding,
    Location,
    blame_text,
    edit_lines,
    finding_text,
    headline,
)
from buglab.commands.results import (
    CheckResult,
    DiffResult,
    RecordResult,
    Result,
    differences_text,
    summary_text,
)
from buglab.report.printable import printable

_IN_MESSAGE = {"%": "%25", "\n": "%0A"}
_IN_PROPERTY = _IN_MESSAGE | {":": "%3A", ",": "%2C"}
_DERIVED = ("clean", "same", "first_step", "cause")  # a result's properties that JSON has too
_MOST_SHOWN = 10  # GitHub drops a step's further annotations of each level


class _Annotation(NamedTuple):
    level: str
    title: str
    message: str
    location: Location | None = None


def render(result: Result, format: str) -> str:
    return (
        str(result)
        if format == "text"
        else {"json": _json, "github": _github, "junit": _junit}[format](result)
    )


def render_error(message: str, exit_code: int, format: str) -> str:
    if format == "text":
        return printable(f"buglab: {message}")
    if format == "json":
        return json.dumps({"error": message, "exit_code": exit_code}, indent=2)
    if format == "github":
        return _command("error", "buglab", message)
    case = _case("error", "buglab")
    _add(case, "error", message, type=f"exit {exit_code}", message=message.partition("\n")[0])
    return _document([case], "")


def _json(result: Result) -> str:
    """One JSON document, whose keys are the result's public fields. Other programs read them."""
    derived = {name: getattr(result, name) for name in _DERIVED if hasattr(result, name)}
    return json.dumps(derived | _as_object(result), indent=2, default=_as_object)


def _as_object(value: Any) -> dict[str, Any]:
    """A dataclass's public fields, with those of its `location` in place of that."""
    found: dict[str, Any] = {}
    for name in (field.name for field in fields(value) if not field.name.startswith("_")):
        item = getattr(value, name)
        found |= _as_object(item) if name == "location" else {name: item}
    if isinstance(value, Finding):
        del found["world_size"]
    elif isinstance(value, Location) and value.cell is None:
        del found["cell"]
    return found


def _github(result: Result) -> str:
    """Workflow commands, which GitHub Actions shows on the lines of a pull request."""
    annotations = list(_annotations(result))
    for level in ("error", "warning"):
        alike = [each for each in annotations if each.level == level]
        if len(alike) > _MOST_SHOWN:
            rest = alike[_MOST_SHOWN - 1 :]
            messages = "\n\n".join(each.message for each in rest)
            annotations = [each for each in annotations if each.level != level]
            annotations += alike[: _MOST_SHOWN - 1]
            annotations.append(_Annotation(level, f"buglab: {len(rest)} more", messages))
    annotations.append(_Annotation("notice", "buglab", summary_text(result)))
    return "\n".join(_command(*each) for each in annotations)


def _annotations(result: Result) -> Iterator[_Annotation]:
    if isinstance(result, RecordResult):
        return
    if isinstance(result, DiffResult) and result.differences:
        title = f"buglab: training differs at step {result.first_step}"
        # A line inside a library is in no pull request.
        lines = result.differences[0].new_location, *(edit.location for edit in result.edits)
        location = next((each for each in lines if each and not os.path.isabs(each.file)), None)
        yield _Annotation("error", title, differences_text(result), location)
        for group in result.blame:
            title = f"buglab: this edit {'changes' if group.effect else 'may change'} the run"
            yield _Annotation("error", title, blame_text(group), group.edits[0].location)
    for found in result.findings:
        # Findings alone do not fail a diff.
        level = "warning" if isinstance(result, DiffResult) else found.severity
        yield _Annotation(level, f"buglab: {found.rule}", finding_text(found), found.location)
    for edit in result.unexercised if isinstance(result, DiffResult) else ():
        message = "\n".join([NEVER_RAN, *edit_lines([edit])])
        yield _Annotation("warning", "buglab: this edit never ran", message, edit.location)


def _command(level: str, title: str, message: str, location: Location | None = None) -> str:
    properties = {}
    if location is not None:
        # GitHub resolves names against the checkout, whatever the step's working directory.
        checkout = os.path.realpath(os.environ.get("GITHUB_WORKSPACE") or os.curdir)
        properties["file"] = os.path.relpath(location.file, checkout)
        if location.line is not None and location.cell is None:
            properties["line"] = str(location.line)
    properties["title"] = title
    listed = ",".join(f"{key}={_escape(value, _IN_PROPERTY)}" for key, value in properties.items())
    return f"::{level} {listed}::{_escape(message, _IN_MESSAGE)}"


def _escape(text: str, replacements: dict[str, str]) -> str:
    return printable(text).translate(str.maketrans(replacements))


def _junit(result: Result) -> str:
    """A case for each finding of `check`, or for a diff and each edit that never ran.

    It keeps to the strictest schema in use, `junit-10.xsd` of Jenkins's xUnit plugin. That allows
    no properties, file or line on a case, so the case's name and text hold them.
    """
    if isinstance(result, CheckResult):
        cases = [_case("check", f"{each.location}: {each.rule}") for each in result.findings]
        for case, each in zip(cases, result.findings, strict=True):
            if result.fails_on(each):
                _add(case, "failure", finding_text(each), type=each.rule, message=each.message)
            else:
                _add(case, "system-out", finding_text(each))
        cases = cases or [_case("check", result.target)]
    elif isinstance(result, DiffResult):
        cases = [_case("diff", f"{result.new} against {result.old}")]
        for first in result.differences[:1]:
            message = headline(first)
            _add(cases[0], "failure", str(result), type=first.cause, message=message)
        for edit in result.unexercised:
            cases.append(_case("diff", f"{edit.location}: edited, and never ran"))
            _add(cases[-1], "skipped", "\n".join([NEVER_RAN, *edit_lines([edit])]))
    else:
        cases = [_case("record", result.target)]
    findings = result.findings if isinstance(result, CheckResult) else ()
    ranks = [",".join(map(str, each.ranks)) for each in findings if each.world_size > 1]
    return _document(cases, str(result), ranks)


def _case(command: str, name: str) -> Element:
    return Element("testcase", classname=f"buglab.{command}", name=printable(name))


def _add(parent: Element, tag: str, text: str, **attributes: str) -> None:
    safe = {name: printable(value) for name, value in attributes.items()}
    ElementTree.SubElement(parent, tag, safe).text = printable(text)


def _document(cases: list[Element], output: str, ranks: Sequence[str] = ()) -> str:
    totals = {
        "name": "buglab",
        "tests": str(len(cases)),
        "failures": str(sum(case.find("failure") is not None for case in cases)),
        "errors": str(sum(case.find("error") is not None for case in cases)),
    }
    root = Element("testsuites", totals)
    suite = ElementTree.SubElement(root, "testsuite", totals)
    suite.set("skipped", str(sum(case.find("skipped") is not None for case in cases)))
    if ranks:
        properties = ElementTree.SubElement(suite, "properties")
        properties.extend(Element("property", name="ranks", value=each) for each in ranks)
    suite.extend(cases)
    _add(suite, "system-out", output)
    ElementTree.indent(root)
    # ASCII with character references is valid UTF-8, whatever encoding standard output has.
    body = ElementTree.tostring(root, encoding="us-ascii").decode("ascii")
    return f'<?xml version="1.0" encoding="utf-8"?>\n{body}'
