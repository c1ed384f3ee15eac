"""Workflow commands for GitHub Actions, which shows them on the lines of a pull request."""

import os

from buglab.gate.formats import as_text
from buglab.gate.results import DiffResult, Location, RecordResult, Result
from buglab.report.printable import printable

_IN_MESSAGE = {"%": "%25", "\n": "%0A"}
_IN_PROPERTY = _IN_MESSAGE | {":": "%3A", ",": "%2C"}


def result(result: Result) -> str:
    lines, level = [], None
    if isinstance(result, DiffResult):
        level = "warning"  # findings alone do not fail a diff
        if result.differences:
            title = f"buglab: training differs at step {result.first_step}"
            location = result.differences[0].new_location
            lines.append(_command("error", title, as_text.differences(result), location))
    if not isinstance(result, RecordResult):
        lines += (
            _command(
                level or each.severity, f"buglab: {each.rule}", as_text.finding(each), each.location
            )
            for each in result.findings
        )
    return "\n".join([*lines, _command("notice", "buglab", as_text.summary(result))])


def error(message: str, exit_code: int) -> str:
    return _command("error", "buglab", message)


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
