import json
from dataclasses import replace
from xml.etree import ElementTree

import pytest

from buglab import CheckResult, Difference, DiffResult, Finding, Location, RecordResult
from buglab.cli.output import FORMATS
from buglab.commands.formats import render, render_error

AWKWARD = 'a,b: 100%0A <é&"]]> \x00\x1b[2J\udcff\r\n::error::second line'
PLACE = Location(file=f"{AWKWARD}.py", line=3, source=AWKWARD)
FINDING = Finding(rule="some-rule", location=PLACE, message=AWKWARD, seen=AWKWARD, fix=AWKWARD)
CHANGE = Difference(step=2, cause="lr", detail=AWKWARD, old=AWKWARD, new="", new_location=PLACE)
SEEN = {"steps": 5, "evaluations": 1, "notes": (AWKWARD,)}
CHECK = CheckResult(target=AWKWARD, findings=(FINDING, FINDING), **SEEN)
DIFF = DiffResult(old=AWKWARD, new=AWKWARD, differences=(CHANGE,), findings=(FINDING,), **SEEN)
PASSING = [
    CheckResult(target=AWKWARD, **SEEN),
    DiffResult(old=AWKWARD, new=AWKWARD, findings=(FINDING,), **SEEN),
    RecordResult(target=AWKWARD, out=AWKWARD, changed=True, **SEEN),
]


def outputs(format):
    results = [render(result, format) for result in (CHECK, DIFF, *PASSING)]
    return [*results, render_error(AWKWARD, 3, format)]


@pytest.mark.parametrize("format", FORMATS)
def test_no_format_passes_control_characters_on(format):
    for output in outputs(format):
        assert output.replace("\n", "").isprintable()


def test_json_keeps_text_as_it_was():
    assert json.loads(render(CHECK, "json"))["findings"][0]["message"] == AWKWARD


def test_junit_counts_failures_and_errors():
    suites = [ElementTree.fromstring(output)[0] for output in outputs("junit")]
    assert [suite.get("failures") for suite in suites] == ["2", "1", "0", "0", "0", "0"]
    assert [suite.get("errors") for suite in suites] == ["0", "0", "0", "0", "0", "1"]
    assert '<é&"]]>' in suites[0].find("testcase/failure").get("message")


def test_github_gets_one_command_for_each_thing_to_say():
    levels = [[line.split()[0] for line in output.splitlines()] for output in outputs("github")]
    assert levels == [
        ["::error", "::error", "::notice"],
        ["::error", "::warning", "::notice"],
        ["::notice"],
        ["::warning", "::notice"],
        ["::notice"],
        ["::error"],
    ]
    assert render(CHECK, "github").startswith("::error file=a%2Cb%3A 100%250A ")


def test_github_names_files_from_the_top_of_the_checkout(tmp_path, monkeypatch):
    monkeypatch.setenv("GITHUB_WORKSPACE", str(tmp_path.parent))
    found = Finding(rule="r", location=Location(file="a.py", line=7), message="", seen="", fix="")
    output = render(CheckResult(target="a.py", findings=(found,), **SEEN), "github")
    assert output.startswith(f"::error file={tmp_path.name}/a.py,line=7,")


def test_github_drops_no_finding_past_its_limit_of_ten():
    findings = tuple(replace(FINDING, rule=f"rule-{n}") for n in range(12))
    lines = render(replace(CHECK, findings=findings), "github").splitlines()
    assert [line.split()[0] for line in lines] == ["::error"] * 10 + ["::notice"]
    assert all(f"rule-{n}:" in lines[min(n, 9)] for n in range(12))


def test_junit_has_the_ranks_of_each_finding():
    findings = tuple(replace(FINDING, ranks=ranks, world_size=3) for ranks in ((0,), (1, 2)))
    suite = ElementTree.fromstring(render(replace(CHECK, findings=findings), "junit"))[0]
    assert [each.get("value") for each in suite.findall("properties/*[@name='ranks']")] == [
        "0",
        "1,2",
    ]


def test_junit_keeps_to_the_strict_schema():
    for case in (
        c for text in outputs("junit") for c in ElementTree.fromstring(text).iter("testcase")
    ):
        assert set(case.keys()) <= {"name", "classname", "time"}
        assert {child.tag for child in case} <= {"failure", "error", "skipped", "system-out"}
