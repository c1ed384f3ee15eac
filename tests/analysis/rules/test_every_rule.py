"""Every rule reports a faulty loop, and stays quiet on a correct one that looks like it.

`examples/FAMILY.py` holds one function for each rule, named after it, and further ones as
`rule_name__what_differs`. It takes `faulty` and returns the run of a built trace. The line that
the finding must name ends in `# blamed`.
"""

import inspect
import runpy
from pathlib import Path

import pytest
from findings import find

from buglab.rules import RULES
from buglab.rules.findings import Sighting

EXAMPLES = [
    function
    for path in sorted(Path(__file__).with_name("examples").glob("*.py"))
    for name, function in runpy.run_path(str(path)).items()
    if inspect.isfunction(function) and function.__code__.co_filename == str(path)
    if not name.startswith("_")
]
each_example = pytest.mark.parametrize("example", EXAMPLES, ids=lambda example: example.__name__)


def rule_of(example):
    return example.__name__.partition("__")[0].replace("_", "-")


def test_every_rule_has_an_example():
    """A rule that only words an experiment's evidence is tested on real scripts instead."""
    scripts = "".join(map(Path.read_text, Path(__file__).parents[2].glob("probe/test_*.py")))
    worded = {
        name
        for name, rule in RULES.items()
        if {"evidence_for", "Experiment"} & set(rule.detect.__code__.co_names)
    }
    tried = {name for name in worded if f'"{name}"' in scripts}
    assert set(map(rule_of, EXAMPLES)) | tried == set(RULES)


@each_example
def test_the_faulty_loop_gives_one_finding_on_the_blamed_line(example):
    findings = find(example(faulty=True))
    assert [finding.rule for finding in findings] == [rule_of(example)]
    assert findings[0].site.text.endswith("# blamed")


@each_example
def test_the_correct_look_alike_trains_and_has_no_finding(example):
    run = example(faulty=False)
    assert run.steps
    # Not through `find`, which would fold one rule's false alarm under another's.
    said = [each for rule in RULES.values() for each in rule.detect(run)]
    assert [each for each in said if isinstance(each, Sighting)] == []
