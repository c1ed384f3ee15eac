"""One JSON document. Other programs read these keys."""

import json
from dataclasses import asdict
from typing import Any

from buglab.gate.results import (
    Blame,
    CheckResult,
    Difference,
    DiffResult,
    Edit,
    Finding,
    Location,
    Result,
)


def result(result: Result) -> str:
    document: dict[str, Any]
    if isinstance(result, CheckResult):
        document = {
            "target": result.target,
            "clean": result.clean,
            "findings": [_finding(each) for each in result.findings],
            "suppressed": result.suppressed,
            "not_reached": result.not_reached,
            "fail_on": result.fail_on,
            "summary": None if result.summary is None else asdict(result.summary),
            "fixes": [_finding(each) for each in result.fixes],
            "patch": result.patch,
            "written": result.written,
        }
    elif isinstance(result, DiffResult):
        document = {
            "old": result.old,
            "new": result.new,
            "same": result.same,
            "first_step": result.first_step,
            "cause": result.cause,
            "differences": [_difference(each) for each in result.differences],
            "findings": [_finding(each) for each in result.findings],
            "suppressed": result.suppressed,
            "rounding_from": result.rounding_from,
            "uncompared": result.uncompared,
            "edits": [_edit(each) for each in result.edits],
            "unexercised": [_edit(each) for each in result.unexercised],
            "blame": [_blame(each) for each in result.blame],
        }
    else:
        document = {"target": result.target, "out": result.out, "changed": result.changed}
    document |= {"steps": result.steps, "evaluations": result.evaluations, "notes": result.notes}
    return json.dumps(document, indent=2)


def error(message: str, exit_code: int) -> str:
    return json.dumps({"error": message, "exit_code": exit_code}, indent=2)


def _location(location: Location) -> dict[str, Any]:
    cell = {} if location.cell is None else {"cell": location.cell}
    return {"file": location.file, "line": location.line, **cell, "source": location.source}


def _edit(edit: Edit) -> dict[str, Any]:
    return {**_location(edit.location), "lines": list(map(asdict, edit.lines))}


def _blame(blame: Blame) -> dict[str, Any]:
    return {
        "edits": [_edit(each) for each in blame.edits],
        "effect": None if blame.effect is None else _difference(blame.effect),
        "undecided": blame.undecided,
    }


def _finding(finding: Finding) -> dict[str, Any]:
    return {
        "rule": finding.rule,
        "severity": finding.severity,
        "ranks": finding.ranks,
        **_location(finding.location),
        "message": finding.message,
        "seen": finding.seen,
        "fix": finding.fix,
        "patch": finding.patch,
        "effect": finding.effect,
        "not_fixed": finding.not_fixed,
        "alternatives": finding.alternatives,
        "related": [_location(each) for each in finding.related],
        "consequences": [_finding(each) for each in finding.consequences],
    }


def _difference(difference: Difference) -> dict[str, Any]:
    old, new = difference.old_location, difference.new_location
    return {
        "step": difference.step,
        "cause": difference.cause,
        "detail": difference.detail,
        "old": difference.old,
        "new": difference.new,
        "old_location": None if old is None else _location(old),
        "new_location": None if new is None else _location(new),
        "layer": difference.layer,
        "parameter": difference.parameter,
        "ranks": difference.ranks,
    }
